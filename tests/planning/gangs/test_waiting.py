"""Space is held, and pods are evicted, for all of a gang or for none of it."""

import pytest

from reslice.model.budgets import Budget
from tests.planning.gangs.gang_world import GangWorld
from tests.support.builders import START, node, pod, policy, reasons, running, table
from tests.support.gangs import HOST, RACK, coscheduled

G3, G1 = "3g.40gb", "1g.10gb"
LONG_WAIT = 5 * 3600


def small_pods(prefix):
    return ",".join(f"1g.10gb@{at}=team/{prefix}{at}" for at in range(7))


def stream(world, minutes):
    """Each minute the oldest small pod ends, and another comes."""
    for minute in range(minutes):
        bound = [name for name in world.pods if name[0] != "g" and world.where(name)]
        if bound:
            world.delete(bound[0])
        world.add(pod(f"s{minute}", G1, age=START - world.now))
        world.run(60)
        if world.bound("g"):
            return minute
    return None


@pytest.mark.parametrize("geometries", [(), ("{1g.10gb: 7}", "{3g.40gb: 2}")], ids=["", "table"])
def test_a_large_gang_does_not_starve_behind_small_pods(geometries):
    def minutes_waited(may_hold):
        nodes = node("n1", small_pods("a"), small_pods("b")), node("n2", small_pods("c"))
        fields = {"table": table("H100-80GB-HBM3", *geometries)} if geometries else {}
        gang = coscheduled("g", 4, G3, age=LONG_WAIT)
        return stream(GangWorld(*nodes, *gang, sizes={"g": 4}, may_hold=may_hold, **fields), 25)

    assert minutes_waited(may_hold=False) is None
    assert minutes_waited(may_hold=True) <= 21


def test_holds_cover_every_pod_and_then_stand_still():
    world = GangWorld(node("n1", small_pods("a"), ""), *coscheduled("g", 4, G3, age=LONG_WAIT))

    decided, writes = world.settle(), world.writes

    assert len(decided.holds) == 4
    assert {it.message for it in decided.waiting} == {
        "Coscheduling PodGroup g needs 4 pods at once (4 x 3g.40gb). Other pods have overtaken it, "
        "so space for all of them is held on node n1. Still in the way: 7 pods."
    }
    assert (len(world.run(1000).holds), world.writes) == (4, writes)
    assert len(world.run(3000).holds) == 4


def test_only_one_of_two_gangs_gets_holds():
    gangs = [*coscheduled("g", 2, G3, age=LONG_WAIT + 1), *coscheduled("h", 2, G3, age=LONG_WAIT)]

    decided = GangWorld(node("n1", small_pods("a"), small_pods("b")), *gangs).settle()

    assert sorted(hold.pod.name for hold in decided.holds) == ["g-0", "g-1"]


def test_nothing_is_held_where_a_service_would_have_to_end():
    world = GangWorld(
        node("n1", "1g.10gb@0=team/service", ""), *coscheduled("g", 4, G3, age=LONG_WAIT)
    )
    assert world.settle().holds

    assert not world.run(6 * 3600).holds
    world.add(pod("later", "7g.80gb"))
    world.settle()
    assert world.where("later")


def test_holds_keep_to_one_domain():
    term = {"labelSelector": {"matchLabels": {"app": "g"}}, "topologyKey": RACK}
    together = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    nodes = [
        node(name, gpu, labels={HOST: name, RACK: name[0]})
        for name, gpu in {"a1": "", "b1": small_pods("x"), "b2": small_pods("y")}.items()
    ]
    gang = coscheduled("g", 3, G3, labels={"app": "g"}, affinity=together, age=LONG_WAIT)

    assert {hold.node[0] for hold in GangWorld(*nodes, *gang).settle().holds} == {"b"}


def evicting(gpus, size, profile=G3, holders=(), **options):
    gang = coscheduled("g", size, profile, priority=10, **options.pop("spec", {}))
    objects = node("n1", *gpus), policy(eviction="Preempt"), *holders, *gang
    return GangWorld(*objects, sizes={"g": size}, **options)


def evict_what_is_due(world):
    rounds = []
    for _ in range(5):
        due = [it for it in world.run(3).evictions if it.due]
        if victims := [victim.pod.name for it in due for victim in it.remaining]:
            rounds.append(len(victims))
        for name in victims:
            world.delete(name)
    return rounds


@pytest.mark.parametrize(
    ("gpus", "size", "profile", "victims"),
    [
        ([small_pods("a"), small_pods("b")], 4, G3, 14),
        ([small_pods("a"), ""], 3, G3, 3),
        (["7g.80gb@0=team/big"], 7, G1, 1),
        ([f"7g.80gb@0=team/big{n}" for n in range(8)], 16, G3, 8),
    ],
)
def test_all_victims_go_at_once_and_the_gang_runs(gpus, size, profile, victims):
    world = evicting(gpus, size, profile)
    assert set(reasons(world.plan()).values()) == {"Evicting"}

    assert evict_what_is_due(world) == [victims]
    assert world.bound("g") == size


def test_nobody_is_evicted_unless_that_makes_room_for_all():
    high = running("high", "n1", "7g.80gb", priority=10)
    world = evicting([small_pods("a"), "7g.80gb@0=team/high"], 3, holders=[high])

    assert world.settle().evictions == ()


def test_a_budget_counts_over_the_whole_gang():
    gpus = ["7g.80gb@0=team/a", "7g.80gb@0=team/b"]
    one, two = (evicting(gpus, 4, budgets=(Budget("team", "all", (), n),)) for n in (1, 2))

    assert (one.plan().evictions, len(two.plan().evictions)) == ((), 2)


def test_a_refusal_for_one_victim_spares_the_others():
    world = evicting(["7g.80gb@0=team/a", "7g.80gb@0=team/b"], 4)
    world.write()
    world.fields["refusals"] = {"uid-team/b": "a webhook has refused it"}

    assert evict_what_is_due(world) == []


def test_a_scheduler_of_its_own_does_its_own_preemption():
    world = evicting(["7g.80gb@0=team/a"], 2, spec={"schedulerName": "other"})

    assert world.plan().evictions == ()


@pytest.mark.parametrize(("seconds", "is_held"), [(30 * 86400, False), (7 * 3600, True)])
def test_a_long_job_is_waited_for_only_if_its_stated_end_is_near(seconds, is_held):
    job = running("job", "n1", G1, activeDeadlineSeconds=seconds)
    nodes = node("n1", "1g.10gb@0=team/job", "")
    world = GangWorld(nodes, job, *coscheduled("g", 4, G3, age=LONG_WAIT))

    assert bool(world.run(6 * 3600).holds) == is_held


def test_an_eviction_in_a_gangs_held_space_ends_all_of_its_holds():
    high = [running(f"b{at}", "n1", G1, priority=5) for at in range(7)]
    gang = coscheduled("g", 4, G3, priority=5, age=LONG_WAIT)
    objects = node("n1", small_pods("a"), small_pods("b")), policy(eviction="Preempt"), *high, *gang
    world = GangWorld(*objects)
    assert len(world.settle().holds) == 4

    world.add(pod("older", "7g.80gb", priority=5, age=3 * LONG_WAIT))

    assert [hold.pod.name for hold in world.plan().holds] == ["older"]


def test_gangs_that_cannot_fit_do_not_use_up_a_single_pods_search():
    nodes = [node(f"n{at}", small_pods(f"p{at}-")) for at in range(15)]
    high = [node(f"m{at}", f"7g.80gb@0=team/high{at}") for at in range(5)]
    holders = [running(f"high{at}", f"m{at}", "7g.80gb", priority=10) for at in range(5)]
    gangs = [
        raw
        for at in range(120)
        for raw in coscheduled(f"g{at}", 16, "7g.80gb", priority=10, requests={"cpu": f"{at + 1}m"})
    ]
    single = pod("single", G3, priority=10)

    decided = GangWorld(*nodes, *high, *holders, *gangs, single, policy(eviction="Preempt")).plan()

    assert [eviction.pod.name for eviction in decided.evictions] == ["single"]
