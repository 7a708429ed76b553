"""A node whose agent reports that a placeholder would be refused."""

from reslice.planner.policy_status import geometry_condition, policy_statuses
from reslice.planner.sharing_status import SharingReview
from tests.support.builders import World, node, pod, sharing

REFUSED = {"status-placeholder": "a placeholder may not have label team"}


def test_both_kinds_of_policy_say_so():
    world = World(node("n", "", "whole", notes=REFUSED), sharing(replicas=2))
    snapshot, decided = world.snapshot(), world.plan()

    statuses = policy_statuses(snapshot, decided, geometry_condition(snapshot, None))
    statuses |= SharingReview().statuses(snapshot, decided)

    assert statuses.keys() == {"default", "shared"}
    for ready in (status.conditions[0] for status in statuses.values()):
        assert (ready.status, ready.reason) == ("False", "NodeProblem")
        assert "pod would be refused: a placeholder may not have label team" in ready.message


def test_first_carves_go_on():
    world = World(node("n", "", notes=REFUSED), pod("first", "3g.40gb"))

    world.settle()

    assert world.where("first") == "n"
    assert world.note("n", "status-placeholder") == REFUSED["status-placeholder"]
