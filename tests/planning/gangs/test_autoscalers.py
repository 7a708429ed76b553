"""What the planner does for Karpenter and for the Cluster Autoscaler."""

import pytest

from reslice.model.names import SCALE_DOWN_DISABLED
from tests.planning.gangs.gang_world import GangWorld
from tests.support.builders import node, pod, policy, running
from tests.support.gangs import node_claim

NEW = {"karpenter.sh/nodepool": "gpu"}
SCALED = {"labels": {"k8s.amazonaws.com/accelerator": "h100"}, "providerID": "aws:///i-1"}
MIG = "nvidia.com/mig-"


def test_a_launched_node_offers_one_of_each_kind_before_keep_ready_gets_the_rest():
    world = GangWorld(node("n1", "", labels=NEW), policy(keepReady={"7g.80gb": 1, "1g.10gb": 2}))
    world.settle()

    world.add(node_claim("n1", f"{MIG}3g.40gb", f"{MIG}1g.10gb"))
    world.settle()

    assert world.idle("n1") == ["1g.10gb", "1g.10gb", "3g.40gb"]


def test_a_slice_in_use_counts_and_an_initialized_node_is_left_alone():
    claims = [node_claim(name, f"{MIG}3g.40gb") for name in ("n1", "n2")]
    done = NEW | {"karpenter.sh/initialized": "true"}
    nodes = node("n1", "3g.40gb@4=team/a", labels=NEW), node("n2", "", labels=done)

    assert GangWorld(*nodes, *claims).plan().changes == ()


def test_under_auto_it_keeps_a_whole_gpu_beside_the_slices():
    world = GangWorld(node("n1", "whole", "whole", labels=NEW), policy(migMode="Auto"))
    world.add(node_claim("n1", "nvidia.com/gpu", f"{MIG}2g.20gb"))

    world.settle()

    assert world.idle("n1") == ["2g.20gb", "whole"]


def test_kinds_that_exclude_each_other_are_a_problem_of_the_node():
    claim = node_claim("n1", f"{MIG}7g.80gb", f"{MIG}1g.10gb")
    world = GangWorld(node("n1", "", labels=NEW), claim)

    (problem,) = world.settle().problems["n1"]

    assert "cannot offer those at once" in problem


def protection(world):
    return world.nodes["n1"]["metadata"]["annotations"].get(SCALE_DOWN_DISABLED)


def test_a_node_is_kept_from_scale_down_while_half_of_it_is_in_use():
    world = GangWorld(node("n1", "7g.80gb@0=team/a", "1g.10gb@0=team/b", **SCALED))
    world.settle()
    assert protection(world) == "true"

    world.delete("a")
    world.settle()

    assert (protection(world), world.note("n1", "spec-busy")) == (None, None)


def test_the_administrators_own_setting_stays():
    world = GangWorld(node("n1", "7g.80gb@0=team/a", **SCALED))
    world.nodes["n1"]["metadata"]["annotations"][SCALE_DOWN_DISABLED] = "true"
    world.settle()

    world.delete("a")
    world.settle()

    assert protection(world) == "true"


@pytest.mark.parametrize(
    "objects",
    [
        [node("n1", "7g.80gb@0=team/a")],
        [node("n1", "7g.80gb@0=team/a", **SCALED), policy(dryRun=True)],
        [node("n1", "7g.80gb@0=team/a", **SCALED | {"labels": SCALED["labels"] | NEW})],
    ],
    ids=["no autoscaler", "dry run", "Karpenter"],
)
def test_other_nodes_are_not_marked(objects):
    world = GangWorld(*objects)

    world.settle()

    assert protection(world) is None


PROTECTIONS = [
    {"karpenter.sh/do-not-disrupt": "true"},
    {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"},
]


@pytest.mark.parametrize("notes", PROTECTIONS)
def test_a_protected_pod_is_preempted_last_even_among_many(notes):
    nodes = [node(f"n{at:02}", f"7g.80gb@0=team/p{at}") for at in range(60)]
    marks = {"annotations": notes}
    pods = [running(f"p{at}", f"n{at:02}", "7g.80gb", metadata=marks) for at in range(59)]
    plain = running("p59", "n59", "7g.80gb", priority=5)
    world = GangWorld(*nodes, *pods, plain, policy(eviction="Preempt"))
    world.add(pod("first", "3g.40gb", priority=10, age=99), pod("second", "4g.40gb", priority=9))

    victims = {it.pod.name: it.victims[0].pod.name for it in world.plan().evictions}

    assert victims == {"first": "p59", "second": "p0"}


@pytest.mark.parametrize("notes", [{}, *PROTECTIONS])
def test_a_protected_pod_is_never_moved(notes):
    owner = {"kind": "ReplicaSet", "controller": True}
    marks = {"annotations": {"reslice.dev/movable": "true", **notes}, "ownerReferences": [owner]}
    pods = [running(name, "n1", "1g.10gb", metadata=marks) for name in "ab"]
    spread = node("n1", "1g.10gb@0=team/a", "1g.10gb@0=team/b")
    world = GangWorld(spread, *pods, policy(eviction="Defragment"), pod("large", "7g.80gb"))

    assert bool(world.plan().evictions) == (not notes)
