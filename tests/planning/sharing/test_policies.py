"""Which SharingPolicies apply on a node, and why the others are refused."""

import re
from dataclasses import replace

import pytest

from reslice.model.annotations import Spec
from reslice.model.limits import MAX_SHARED_RESOURCES
from reslice.model.nodes import parse_node
from reslice.model.shares import MAX_RULES
from reslice.model.sharing import parse_sharing
from reslice.planning.sharing.policies import sharing_on
from tests.support.builders import RELEASED_STATUS, node, sharing

SHARED = "nvidia.com/gpu.shared"
EIGHT = parse_node(node("n1", *["whole"] * 8))


def applied(*policies, on=EIGHT):
    return sharing_on(on, map(parse_sharing, policies))


def after(found):
    spec = Spec(sharing=found.rules, shared_resources=found.resources)
    return replace(EIGHT, spec=spec)


@pytest.mark.parametrize(
    ("devices", "gpus"),
    [
        ({}, [tuple(range(8))]),
        ({"gpus": [7, 1, 9]}, [(1, 7)]),
        ({"models": ["h100-80gb hbm3"], "gpus": [2]}, [(2,)]),
        ({"uuids": ["GPU-N1-3", "GPU-n2-4"]}, [(3,)]),
        ({"uuids": ["GPU-n1-3"], "gpus": [4]}, []),
        ({"models": ["A30"]}, []),
        ({"profiles": ["1g.6gb"]}, []),
    ],
)
def test_a_gpu_must_match_every_field(devices, gpus):
    found = applied(sharing(replicas=2, devices=devices))
    assert ([rule.gpus for rule in found.rules], found.refusals) == (gpus, {})


def test_the_oldest_policy_comes_first_and_gpus_and_their_slices_do_not_overlap():
    found = applied(
        sharing("all", age=1, replicas=2),
        sharing("first", age=3, replicas=4, devices={"gpus": [0]}),
        sharing("slices", age=1, replicas=2, devices={"profiles": ["1g.10gb"]}),
    )
    assert ([rule.policy for rule in found.rules], found.refusals) == (
        ["first", "all", "slices"],
        {},
    )


FIRST_TWO = sharing("old", age=9999, shareMiB=1024, devices={"gpus": [0, 1]})


@pytest.mark.parametrize(
    ("spec", "refusal"),
    [
        ({"replicas": 2, "devices": {"gpus": [1]}}, "Overlapped: older policies share all"),
        ({"replicas": 2}, f"ResourceConflict: policy old offers {SHARED} in another unit"),
        ({"shareMiB": 512}, "ResourceConflict"),
        (
            {"shareMiB": 1024, "reservedMiB": 81000},
            "NoShareFits: GPU 2 has 81920 MiB, of which 81000 are reserved, so no share fits",
        ),
        (
            {"shareMiB": 16384, "resourceName": "a.b/c", "devices": {"profiles": ["1g.10gb"]}},
            "NoShareFits: a 1g.10gb of GPU 0 has",
        ),
        (
            {"shareMiB": 1, "resourceName": "a.b/c"},
            "TooManyShares: its list of a.b/c would take 32.8 MiB, and the kubelet accepts 4; "
            "shareMiB: 128 fits",
        ),
    ],
)
def test_a_refused_policy_has_no_rule_and_is_told_why(spec, refusal):
    found = applied(FIRST_TWO, sharing("new", **spec))
    assert ([rule.policy for rule in found.rules], found.resources) == (["old"], (SHARED,))
    assert ": ".join(found.refusals["new"]).startswith(refusal)


@pytest.mark.parametrize("devices", [{}, {"gpus": [0]}, {"profiles": ["1g.10gb", "7g.80gb"]}])
@pytest.mark.parametrize("unit", [{"shareMiB": 1}, {"replicas": 1 << 20}])
def test_the_unit_that_a_refusal_names_fits_and_the_next_finer_one_does_not(unit, devices):
    (refusal,) = applied(sharing(**unit, devices=devices)).refusals.values()
    field, value = re.search(r"; (\w+): (\d+) fits$", refusal.message).groups()
    finer = int(value) * 2 if field == "replicas" else int(value) // 2

    assert applied(sharing(**{field: int(value)}, devices=devices)).refusals == {}
    assert applied(sharing(**{field: finer}, devices=devices)).refusals != {}


def test_no_unit_is_named_that_would_conflict_with_an_older_policys():
    old = sharing("old", age=9999, shareMiB=4, devices={"gpus": [0]}) | {"status": RELEASED_STATUS}
    found = applied(old, sharing(shareMiB=4))
    assert found.refusals["shared"].message.endswith("; use another resourceName")


def test_a_refused_edit_leaves_the_former_terms_in_force():
    before = applied(sharing(shareMiB=1024))
    found = applied(sharing(shareMiB=1), on=after(before))
    assert (found.rules, found.refusals["shared"].reason) == (before.rules, "TooManyShares")


def test_a_node_takes_only_so_many_policies():
    many = parse_node(node("n1", *["whole"] * (MAX_RULES + 1)))
    each = (
        sharing(f"p{gpu}", age=99 - gpu, replicas=2, devices={"gpus": [gpu]})
        for gpu in range(MAX_RULES + 1)
    )
    found = applied(*each, on=many)
    assert len(found.rules) == MAX_RULES
    assert {name: r.reason for name, r in found.refusals.items()} == {"p16": "TooManyPolicies"}


def test_old_names_make_way_for_those_in_force_and_those_that_the_node_still_counts():
    old = tuple(f"a.b/{number:03}" for number in range(MAX_SHARED_RESOURCES))
    full = replace(EIGHT, spec=Spec(shared_resources=old), capacity={old[-1]: 4})
    assert applied(sharing(replicas=2), on=full).resources == (*old[:-2], old[-1], SHARED)
