"""Nothing is carved, held or evicted for a pod that cannot mount its claims."""

import pytest

from tests.support.builders import node, placed, pod, policy, reasons, running
from tests.support.evicting import EvictingWorld, movable, urgent, victims
from tests.support.gating import gated
from tests.support.storage import EPHEMERAL, ONE_POD, claim, mounting, stored

SMALL, HALF, FULL = "1g.10gb", "3g.40gb", "7g.80gb"
PREEMPT = policy(eviction="Preempt")
DATA, SCRATCH = mounting("data"), {"volumes": [EPHEMERAL]}
EXCLUSIVE = stored(claim("data", mode=ONE_POD))
UNMOUNTABLE = {
    "does not exist": (DATA, [claim("data", namespace="other")]),
    "is bound to the missing volume gone": (DATA, [claim("data", "gone")]),
    "is not bound": (DATA, [claim("data", None, of_class="now")]),
    "is not bound, and names the missing StorageClass x": (
        DATA,
        [claim("data", None, of_class="x")],
    ),
    "has yet to be made for its ephemeral volume": (SCRATCH, []),
    "was not made for this pod's ephemeral volume": (SCRATCH, [claim("p-scratch", owner="old")]),
}
MOUNTABLE = {
    "bound": (DATA, [claim("data")]),
    "exclusive and unused": (DATA, [claim("data", mode=ONE_POD)]),
    "waiting for the pod": (DATA, [claim("data", None, of_class="late")]),
    "ephemeral": (SCRATCH, [claim("p-scratch", None, of_class="late", owner="uid-p")]),
}


def messages(decided):
    return {waiting.pod.name: waiting.message for waiting in decided.waiting}


def occupied():
    return node("n1", f"{SMALL}@0=team/victim")


@pytest.mark.parametrize("cause", UNMOUNTABLE)
@pytest.mark.parametrize("make", [pod, gated])
def test_a_pod_that_cannot_start_gets_nothing_and_is_told_why(cause, make):
    spec, claims = UNMOUNTABLE[cause]
    rules = policy(eviction="Preempt", ordered=make is gated)
    waiting = make("p", FULL, priority=1000, age=7200, **spec)
    for gpus in (node("n1", ""), occupied()):
        decided = EvictingWorld(rules, gpus, waiting, **stored(*claims)).plan()

        assert decided.placements + decided.changes + decided.holds + decided.evictions == ()
        assert reasons(decided) == {"p": "NodeFiltered"}
        assert messages(decided)["p"].endswith(f", which {cause}.")


@pytest.mark.parametrize("state", MOUNTABLE)
def test_a_pod_that_can_start_has_room_made(state):
    spec, claims = MOUNTABLE[state]
    world = EvictingWorld(PREEMPT, occupied(), urgent("p", FULL, **spec), **stored(*claims))
    assert victims(world.plan()) == {"p": ["victim"]}


def test_the_claim_is_named_although_another_node_comes_nearer():
    broken = node("n2", notes={"status-error": "no driver"})
    decided = EvictingWorld(node("n1", ""), broken, pod("p", SMALL, **DATA)).plan()
    assert messages(decided)["p"] == (
        "No place for 1g.10gb: no node can mount the pod's claim data, which does not exist."
    )


def test_a_gated_pod_is_released_to_its_slice_once_its_claim_is_made():
    world = EvictingWorld(policy(ordered=True), node("n1", ""), gated("p", SMALL, age=0, **SCRATCH))
    world.settle()
    assert world.is_gated("p")

    world.fields |= stored(*MOUNTABLE["ephemeral"][1])
    world.settle()
    assert world.where("p") == "n1"


def test_a_set_is_called_off_when_the_claim_goes():
    world = EvictingWorld(PREEMPT, occupied(), urgent("p", FULL, **DATA), **stored(claim("data")))
    assert victims(world.settle()) == {"p": ["victim"]}

    world.fields |= stored()
    world.run(120)
    assert (world.gone, world.note("n1", "spec-drain-0")) == ([], None)


def test_with_claims_unread_a_pod_is_carved_for_but_evicts_nothing():
    waiting = urgent("p", FULL, **DATA)
    assert placed(EvictingWorld(PREEMPT, node("n1", ""), waiting, claims=None).plan())

    plain = urgent("plain", FULL, age=1)
    decided = EvictingWorld(PREEMPT, occupied(), waiting, plain, claims=None).plan()
    assert victims(decided) == {"plain": ["victim"]}
    assert (
        "Nothing is evicted: PersistentVolumeClaims were not read"
        in (messages(EvictingWorld(PREEMPT, occupied(), waiting, claims=None).plan())["p"])
    )


@pytest.mark.parametrize("ordered", [False, True])
def test_of_two_pods_for_one_exclusive_claim_only_the_first_is_carved_for(ordered):
    pods = pod("first", SMALL, age=90, **DATA), pod("second", SMALL, **DATA)
    world = EvictingWorld(policy(ordered=ordered), node("n1", ""), *pods, **EXCLUSIVE)
    assert "about to be used by pod first" in messages(world.plan())["second"]

    decided = world.settle()
    assert (len(world.created), world.where("first")) == (1, "n1")
    assert "ReadWriteOncePod and in use by pod first" in messages(decided)["second"]

    world.delete("first")
    world.settle()
    assert world.where("second") == "n1"


def test_of_two_pods_for_one_exclusive_claim_only_one_evicts():
    gpus = node("n1", f"{SMALL}@0=team/a", f"{SMALL}@0=team/b")
    pods = urgent("first", FULL, age=90, **DATA), urgent("second", FULL, **DATA)
    world = EvictingWorld(PREEMPT, gpus, *pods, **EXCLUSIVE)
    world.run(300)
    assert (len(world.gone), world.where("first"), world.where("second")) == (1, "n1", None)


@pytest.mark.parametrize("ordered", [False, True])
def test_of_two_pods_for_one_exclusive_claim_only_one_has_space_held(ordered):
    gpus = node("n1", *(f"{SMALL}@0=team/small-{n}" for n in range(8)))
    small = (running(f"team/small-{n}", "n1", SMALL, age=5) for n in range(8))
    pods = pod("first", FULL, age=7300, **DATA), pod("second", FULL, age=7200, **DATA)
    decided = EvictingWorld(policy(ordered=ordered), gpus, *small, *pods, **EXCLUSIVE).settle()
    assert reasons(decided) == {"first": "SpaceHeld", "second": "NodeFiltered"}


@pytest.mark.parametrize("make", [pod, gated])
def test_an_autoscaler_is_shown_a_pod_that_could_start(make):
    pods = make("stuck", FULL, age=90, **DATA), gated("next", FULL)
    decided = EvictingWorld(policy(ordered=True), occupied(), *pods).plan()
    assert [release.pod.name for release in decided.releases] == ["next"]


def test_a_claim_of_several_pods_keeps_nobody_waiting():
    pods = running("holder", "n1", **DATA), pod("a", SMALL, **DATA), pod("b", SMALL, **DATA)
    decided = EvictingWorld(node("n1", ""), *pods, **stored(claim("data"))).plan()
    assert len(decided.placements) == 2


@pytest.mark.parametrize(
    ("holder", "waiting", "where"),
    [
        ({}, {}, []),
        ({"metadata": {"deletionTimestamp": "2027-01-15T08:00:10Z"}}, {}, []),
        ({}, {"priority": 1, "preemptionPolicy": "Never"}, []),
        ({}, {"priority": 1}, ["n2"]),
    ],
    ids=["equal", "terminating", "may not preempt", "may preempt"],
)
def test_a_held_claim_leaves_only_a_node_where_the_scheduler_preempts(holder, waiting, where):
    pods = running("holder", "n2", **DATA, **holder), pod("p", SMALL, **DATA, **waiting)
    decided = EvictingWorld(node("n1", ""), node("n2", ""), *pods, **EXCLUSIVE).plan()
    assert [placement.node for placement in decided.placements] == where


def test_the_holder_of_the_claim_is_the_victim_rather_than_a_cheaper_pod():
    gpus = node("n1", f"{SMALL}@0=team/cheap", f"{SMALL}@0=team/holder")
    holder = running("team/holder", "n1", SMALL, priority=1, **DATA)
    world = EvictingWorld(PREEMPT, gpus, holder, urgent("p", FULL, **DATA), **EXCLUSIVE)

    world.run(120)
    assert (world.gone, world.where("p")) == (["holder"], "n1")


@pytest.mark.parametrize(("priority", "chosen"), [(0, {"p": ["victim"]}), (100, {})])
def test_a_holder_outside_the_set_must_be_one_that_the_scheduler_preempts(priority, chosen):
    pods = running("holder", "n1", priority=priority, **DATA), urgent("p", FULL, **DATA)
    assert victims(EvictingWorld(PREEMPT, occupied(), *pods, **EXCLUSIVE).plan()) == chosen


def test_a_moved_pod_leaves_its_claim_to_its_replacement():
    gpus = node("n1", f"{SMALL}@0=team/moved", f"{HALF}@4=team/fixed")
    pods = movable("team/moved", "n1", SMALL, **DATA), pod("p", FULL)
    decided = EvictingWorld(policy(eviction="Defragment"), gpus, *pods, **EXCLUSIVE).plan()
    assert victims(decided) == {"p": ["moved"]}
