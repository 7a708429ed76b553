"""What becomes of a set once it is chosen."""

import pytest

from reslice.planning.preemption.limits import SETS_PER_POD, SETS_PER_WINDOW
from tests.support.builders import START, node, pod, policy, reasons, running, told
from tests.support.evicting import EvictingWorld, budget, movable, owned, urgent, victims
from tests.support.gating import gated

pytestmark = pytest.mark.usefixtures("released_agent")

SMALL, HALF, FULL = "1g.10gb", "3g.40gb", "7g.80gb"
PREEMPT, DEFRAGMENT = policy(eviction="Preempt"), policy(eviction="Defragment")


def pair(*more, **options):
    """The set is a and b. Without them, it would be c."""
    gpus = node("n1", f"{SMALL}@0=team/a,{SMALL}@1=other/b", f"{HALF}@4=team/c")
    c = running("team/c", "n1", HALF, priority=1)
    return EvictingWorld(PREEMPT, gpus, c, urgent("p", FULL), *more, **options)


def test_nothing_is_evicted_before_the_scheduler_has_lost_sight_of_the_slices():
    world = pair()
    world.nodes["n1"]["status"]["allocatable"][f"nvidia.com/mig-{SMALL}"] = "2"
    world.deaf.add(("n1", 0))

    world.run(20)
    assert (world.gone, world.note("n1", "spec-drain-0")) == ([], f"{SMALL}@0,{SMALL}@1")
    world.nodes["n1"]["status"]["allocatable"][f"nvidia.com/mig-{SMALL}"] = "0"
    world.deaf.clear()
    world.run(5)

    assert world.evicted == [(START + 22, "b", "p"), (START + 22, "a", "p")]


def test_a_count_that_is_low_for_another_cause_passes_for_a_drain_only_unreported(released_agent):
    world = pair()
    world.nodes["n1"]["status"]["allocatable"][f"nvidia.com/mig-{SMALL}"] = "0"
    world.deaf.add(("n1", 0))

    world.run(20)

    assert world.gone == (["b", "a"] if released_agent else [])


def test_the_wait_begins_anew_if_the_agent_offers_the_slices_again():
    world = pair()
    world.run(1)
    for is_offered in True, False:
        world.nodes["n1"]["status"]["allocatable"][f"nvidia.com/mig-{SMALL}"] = str(2 * is_offered)
        world.deaf = {("n1", 0)} if is_offered else set()
        world.comply()
        world.run(5)

    assert world.evicted == [(START + 8, "b", "p"), (START + 8, "a", "p")]


def test_the_pod_is_told_of_its_victims_but_not_the_names_of_another_namespace():
    assert told(pair().plan()) == (
        "Evicting: Node n1 holds 7g.80gb@0 on GPU 0 for it. Evicting 2 pods "
        "(one of another namespace on 1g.10gb@1 on GPU 0; a on 1g.10gb@0 on GPU 0)."
    )


def test_a_new_planner_carries_on_although_another_set_has_become_cheaper():
    world = pair()
    world.settle()
    world.pods["c"]["spec"]["priority"] = -1
    world.fields.clear()

    world.run(30)

    assert (world.gone, world.where("p")) == (["b", "a"], "n1")


def test_the_space_goes_neither_to_a_replacement_nor_to_another_pod():
    gpus = node("n1", f"{SMALL}@0=team/a,{SMALL}@1=team/b")
    pods = [movable(f"team/{name}", "n1", SMALL) for name in "ab"]
    world = EvictingWorld(PREEMPT, gpus, *pods, urgent("p", FULL), grace=3000)
    world.run(5)
    world.add(pod("next", SMALL, priority=100))
    world.terminate("a", 1)

    assert reasons(world.run(2900))["p"] == "Evicting"
    world.run(200)

    assert [name for name in world.pods if world.where(name)] == ["p"]


def test_the_drain_does_not_pause_for_a_replacement_on_the_same_node():
    gpus = node("n1", f"{SMALL}@6=team/a", f"{SMALL}@6=team/b")
    world = EvictingWorld(DEFRAGMENT, gpus, movable("team/a", "n1", SMALL), pod("p", FULL))
    world.settle()
    world.now += 2
    world.write()

    assert [placed.pod.name for placed in world.write().placements] == ["a+"]
    assert world.note("n1", "spec-drain-0") == f"{SMALL}@6"


def test_the_slice_of_a_victim_of_the_same_profile_is_kept_and_the_pod_steered_to_it():
    objects = node("n1", f"{FULL}@0=team/a"), movable("team/a", "n1", FULL), urgent("p", FULL)
    world = EvictingWorld(PREEMPT, *objects)
    world.run(5)
    world.now += 10

    world.write()

    assert world.pods["p"]["status"]["nominatedNodeName"] == "n1"
    world.run(5)
    assert (world.where("p"), world.destroyed) == ("n1", [])


def test_a_victim_that_a_limit_demands_drains_too():
    gpus = node("n1", f"{SMALL}+me@6=team/a,{SMALL}@0=used")
    world = EvictingWorld(PREEMPT, gpus, urgent("p", f"{SMALL}+me"))
    world.settle()

    assert f"{SMALL}+me@6" in world.note("n1", "spec-drain-0")
    world.run(30)
    assert (world.gone, world.where("p")) == (["a"], "n1")


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.delete("p"),
        lambda world: world.add(node("n2", "")),
        lambda world: world.add(policy()),
        lambda world: world.add(policy(eviction="Preempt", dryRun=True)),
        lambda world: world.add(budget(0)),
        lambda world: world.nodes["n1"]["spec"].update(unschedulable=True),
    ],
    ids=["pod gone", "served elsewhere", "Never", "dry run", "budget", "cordon"],
)
def test_a_set_is_called_off(change):
    world = pair()
    world.settle()
    assert world.note("n1", "spec-drain-0")

    change(world)
    world.settle()

    assert not world.note("n1", "spec-drain-0")
    world.run(120)
    assert (world.gone, world.note("n1", "spec-reservations")) == ([], None)


def test_a_set_is_chosen_anew_if_a_pod_gets_in_the_way():
    gpus = node("n1", f"{SMALL}@0=team/a,{SMALL}@1", f"{HALF}@4=team/c")
    world = EvictingWorld(
        PREEMPT, gpus, running("team/c", "n1", HALF, priority=1), urgent("p", FULL)
    )
    assert victims(world.write()) == {"p": ["a"]}

    world.add(running("team/quick", "n1", SMALL, priority=100))
    world.hold("n1", 0, f"{SMALL}@1", "team/quick")
    world.run(30)

    assert (world.gone, world.where("p")) == (["c"], "n1")


def test_nothing_is_evicted_while_an_unknown_holder_is_in_the_way():
    world = EvictingWorld(PREEMPT, node("n1", f"{SMALL}@0=team/a,{SMALL}@1"), urgent("p", FULL))
    world.write()

    world.hold("n1", 0, f"{SMALL}@1", "team/unseen")

    assert told(world.run(20)).endswith("held up: a slice whose pod is not known is in the way.")
    assert world.gone == []


def test_nothing_is_moved_once_the_place_of_its_replacement_is_gone():
    nodes = node("n1", f"{HALF}@4=team/a"), node("n2", f"{SMALL}@0=team/b")
    world = EvictingWorld(DEFRAGMENT, *nodes, movable("team/a", "n1", HALF), pod("p", FULL))
    assert victims(world.settle()) == {"p": ["a"]}

    world.add(pod("other", HALF))
    world.run(120)

    assert (world.gone, world.where("other")) == ([], "n2")


def test_a_refusal_of_the_first_victim_leads_to_another_set():
    world = pair()
    world.protected.add("b")

    world.run(30)

    assert (world.gone, world.where("p")) == (["c"], "n1")


def test_after_a_refusal_midway_the_rest_is_tried_again():
    world = pair()
    world.protected.add("a")

    assert told(world.run(20)).endswith("That is held up: status 429.")
    world.protected.clear()
    world.run(20)

    assert (world.gone, world.where("p")) == (["b", "a"], "n1")


def test_a_refusal_that_lasts_ends_the_hold():
    world = pair()
    world.protected.add("a")

    world.run(120)

    assert (world.gone, world.where("p")) == (["b", "c"], "n1")
    assert not world.note("n1", "spec-drain-0")


def test_an_eviction_that_the_watch_has_yet_to_show_is_not_taken_for_a_spent_budget():
    world = pair(budget(1))
    world.settle()

    world.add(budget(0))
    world.fields["evicted"] = {"uid-team/a"}

    assert victims(world.plan()) == {"p": ["b"]}


def test_a_victim_that_never_ends_is_given_up():
    world = pair()
    world.run(5)
    world.stuck.add("a")

    world.run(120)

    assert (world.gone, world.where("p")) == (["b", "a", "c"], "n1")


def test_an_ordinary_hold_gives_way_to_an_eviction():
    gpus = node("n1", f"{SMALL}@0=team/a", f"{SMALL}@0=team/b,{SMALL}@1=team/c")
    world = EvictingWorld(
        gpus, running("team/a", "n1", SMALL, priority=1), urgent("p", FULL, age=600)
    )
    assert [hold.slices[0].gpu for hold in world.settle().holds] == [0]

    world.add(PREEMPT)

    assert [hold.slices[0].gpu for hold in world.settle().holds] == [1]
    assert not world.note("n1", "spec-drain-0")


def test_the_rate_is_limited_in_whole_sets_also_across_restarts():
    count = SETS_PER_WINDOW + 2
    gpus = node("n1", *(f"{SMALL}@0=team/a{n},{SMALL}@1=team/b{n}" for n in range(count)))
    world = EvictingWorld(PREEMPT, gpus, *(urgent(f"p{n}", FULL) for n in range(count)))

    world.run(30)
    world.fields.clear()
    decided = world.run(29)

    assert len(world.gone) == 2 * SETS_PER_WINDOW
    assert "has had its 5 sets of evictions" in decided.waiting[0].message
    world.run(30)
    assert len(world.gone) == 2 * count


def test_one_set_is_moved_at_a_time():
    nodes = [node(f"n{n}", f"{HALF}@4=team/a{n}") for n in (1, 2)]
    pods = [movable(f"team/a{n}", f"n{n}", HALF) for n in (1, 2)]
    spare = node("n3", f"{SMALL}@0=team/fixed")
    world = EvictingWorld(DEFRAGMENT, *nodes, spare, *pods, pod("p", FULL, age=90), pod("q", FULL))

    assert list(victims(world.plan())) == ["p"]


def test_a_pod_that_never_takes_its_slice_stops_evicting_even_if_the_planner_forgets():
    gpus = node("n1", f"{SMALL}@0=team/a")
    world = EvictingWorld(
        PREEMPT,
        gpus,
        movable("team/a", "n1", SMALL, metadata=owned(movable=False)),
        urgent("p", FULL),
    )
    world.picky.add("p")

    world.run(600)
    assert len(world.gone) == 1
    for _ in range(8):
        world.fields.clear()
        decided = world.run(600)

    assert len(world.gone) == SETS_PER_POD
    assert "evicted for it 3 times already" in told(decided)
    world.delete("p")
    world.run(1)
    assert not world.note("n1", "spec-reservations")


def test_a_replacement_may_go_where_the_pod_has_been_waiting_in_line():
    gpus = node("n1", f"{SMALL}@6=team/a", f"{SMALL}@6=team/b")
    ordered = policy(eviction="Defragment", ordered=True)
    world = EvictingWorld(ordered, gpus, movable("team/b", "n1", SMALL), gated("p", FULL))

    world.run(30)

    assert (world.gone, world.where("p"), world.where("b+")) == (["b"], "n1", "n1")


def test_the_hold_of_a_pod_further_back_gives_way():
    gpus = node("n1", f"{SMALL}@6=team/a", f"{SMALL}@6=team/b", *[f"{FULL}@0=used"] * 6)
    ordered, a = (
        policy(eviction="Preempt", ordered=True),
        running("team/a", "n1", SMALL, priority=9),
    )
    behind = gated("q", FULL, priority=9, age=10, preemptionPolicy="Never")

    decided = EvictingWorld(ordered, gpus, a, gated("p", FULL, priority=9), behind).plan()

    assert victims(decided) == {"p": ["b"]}
    assert [hold.pod.name for hold in decided.holds] == ["p"]


def test_the_planner_stands_back_when_the_scheduler_preempts():
    gpus = node("n1", f"{FULL}@0=team/a", f"{FULL}@0=team/b")
    world = EvictingWorld(PREEMPT, gpus, urgent("p", FULL))
    assert victims(world.settle()) == {"p": ["a"]}

    world.pods["p"]["status"]["nominatedNodeName"] = "n1"
    world.terminate("b", 600)

    assert (reasons(world.run(300)), world.gone) == ({"p": "Preempting"}, [])
