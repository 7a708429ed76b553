"""The limit on the shares of memory of one device, and the policies that are older than it."""

import pytest

from reslice.planner.sharing_status import SharingReview
from tests.planning.explain.test_messages import shown
from tests.support.builders import RELEASED_STATUS, World, node, sharing


def review(world):
    """Stores the status, as the planner does."""
    status = SharingReview().statuses(world.snapshot(), world.settle())["shared"]
    world.sharing["shared"]["status"] = status.model_dump(mode="json")
    return status


def units(world, name):
    return [rule.share_mib or rule.replicas for rule in world.node(name).spec.sharing]


@pytest.mark.parametrize(
    "unit",
    [
        {"shareMiB": 80},
        {"shareMiB": 64, "reservedMiB": 16384},
        {"shareMiB": 16, "devices": {"profiles": ["1g.10gb"]}},
        {"replicas": 5000},
    ],
)
def test_what_gives_no_container_too_many_shares_of_a_device_applies(unit):
    world = World(node("n", "whole", "1g.10gb@0"), sharing(**unit))
    assert shown(review(world), "Ready").startswith("True Sharing")


def test_a_new_policy_over_the_limit_is_refused_with_a_unit_that_fits_also_once_it_has_a_status():
    world = World(sharing(shareMiB=79))
    assert shown(review(world), "Ready").startswith("False NoNodes")
    world.add(node("n", "whole"))

    for _ in range(2):
        assert shown(review(world), "Ready") == (
            "False TooManyShares: Refused on n: a device has 1036 shares of 79 MiB, "
            "and the limit is 1024; shareMiB: 128 fits."
        )
        assert units(world, "n") == []


def test_an_older_policy_applies_on_nodes_that_join_later_too_and_only_warns():
    world = World(sharing(shareMiB=16) | {"status": RELEASED_STATUS})
    assert shown(review(world), "ShareLimit").startswith("False Exempt")

    for name in ("first", "second"):
        world.add(node(name, "whole"))
        status = review(world)
        assert units(world, name) == [16]

    assert shown(status, "Ready").startswith("True Sharing")
    assert shown(status, "ShareLimit").startswith("False Exceeded")
    assert shown(status, "ShareLimit").endswith(
        "On first, second: a device has 5120 shares of 16 MiB, and the limit is 1024; "
        "shareMiB: 128 fits."
    )


def test_an_older_policy_that_is_restored_without_its_status_keeps_its_nodes():
    world = World(node("n", "whole"), sharing(shareMiB=16) | {"status": RELEASED_STATUS})
    world.settle()

    world.add(sharing(shareMiB=16))

    assert shown(review(world), "Ready").endswith("Its former terms stay in force on 1 node.")
    assert units(world, "n") == [16]


@pytest.mark.parametrize("status", ["text", {"conditions": [1]}, {"conditions": []}])
def test_a_garbled_status_exempts_nothing(status):
    world = World(node("n", "whole"), sharing(shareMiB=16) | {"status": status})
    assert shown(review(world), "Ready").startswith("False TooManyShares")
