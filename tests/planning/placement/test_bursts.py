"""A burst is planned as a whole."""

from itertools import chain, combinations
from random import Random

import pytest

from tests.planning import oracle
from tests.support.builders import A30, H100, World, node, placed, pod, policy, reasons, running

PLAIN = [name for name in oracle.profiles_of(H100) if name.endswith("gb")]
GATE = [{"name": "kueue.x-k8s.io/admission"}]


def compute(profiles):
    return sum(int(profile[0]) for profile in profiles)


@pytest.mark.parametrize("seed", range(40))
def test_a_small_burst_gets_as_much_compute_as_brute_force_finds(seed):
    random = Random(seed)
    layouts = [one for one in oracle.every_layout(H100) if len(one) <= 2]
    gpus = [random.choice(layouts) for _ in range(2)]
    pods = [[random.choice(PLAIN[:5])] * random.choice([1, 1, 1, 2]) for _ in range(6)]
    texts = (",".join(f"{name}@{start}=used" for name, start in gpu) for gpu in gpus)
    world = World(node("n1", *texts), *(pod(f"p{n}", *wanted) for n, wanted in enumerate(pods)))

    served = [piece.instance.profile for p in world.plan().placements for piece in p.slices]

    choices = {
        tuple(sorted(chain(*some), reverse=True))
        for n in range(7)
        for some in combinations(pods, n)
    }
    rooms = [(gpu, frozenset(), True) for gpu in gpus]
    possible = (c for c in sorted(choices, key=compute, reverse=True) if compute(c) <= 14)
    assert compute(served) == compute(
        next(c for c in possible if oracle.can_serve(H100, None, rooms, c))
    )


HALF_FREE = node("n1", "3g.40gb@4=used")


def test_two_pods_displace_one_that_would_serve_less():
    world = World(HALF_FREE, pod("three", "3g.40gb"), pod("a", "2g.20gb"), pod("b", "2g.20gb"))
    assert placed(world.plan()).keys() == {"a", "b"}


@pytest.mark.parametrize("standing", [{"priority": 1}, {"age": 3600}])
def test_but_not_one_of_higher_priority_or_that_has_waited_much_longer(standing):
    pods = pod("three", "3g.40gb", **standing), pod("a", "2g.20gb"), pod("b", "2g.20gb")
    assert placed(World(HALF_FREE, *pods).plan()).keys() == {"three"}


@pytest.mark.parametrize(("age", "winner"), [(600, "large"), (3 * 3600, "small")])
def test_a_large_pod_goes_first_until_a_small_one_has_waited_for_hours(age, winner):
    world = World(node("n1", ""), pod("large", "7g.80gb"), pod("small", "1g.10gb", age=age))
    assert placed(world.plan()).keys() == {winner}


def test_the_search_overbooks_no_cpu():
    hungry = {"requests": {"cpu": "3"}}
    pods = pod("three", "3g.40gb"), pod("a", "2g.20gb", **hungry), pod("b", "2g.20gb", **hungry)
    assert placed(World(node("n1", "3g.40gb@4=used", cpu=4), *pods).plan()).keys() == {"three"}


def test_a_node_with_two_gpu_models_serves_the_profiles_of_both():
    mixed, other = node("n1", "", ""), node("n2", "", model=A30)
    world = World(mixed, other, pod("both", "7g.80gb", "2g.12gb"))
    hopper, ampere = world.node("n1").status.gpus, world.node("n2").status.gpus
    world.report("n1", gpus=(hopper[0], type(ampere[0])(1, "GPU-x", A30, 24576, ampere[0].grid)))

    assert placed(world.plan()) == {"both": "n1 0:7g.80gb@0 1:2g.12gb@0"}


def test_a_steady_demand_gives_a_steady_layout():
    demand = ["3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb", "4g.40gb", "1g.20gb"]
    world = World(node("n1", "", ""), *(pod(f"p{n}", p) for n, p in enumerate(demand)))
    world.settle()
    carved = list(world.created)

    for number in range(30):
        world.delete(f"p{number}")
        world.settle()
        world.add(pod(f"p{number + len(demand)}", demand[number % len(demand)]))
        assert not world.run(60).waiting

    assert (world.created, world.destroyed) == (carved, [])


def test_a_job_that_a_quota_keeps_gated_causes_no_repartition():
    admitted = [pod(f"small-{number}", "1g.10gb") for number in range(4)]
    world = World(node("n1", "", ""), *admitted, pod("queued", "7g.80gb", schedulingGates=GATE))

    decided = world.run(3600)

    assert [world.where(f"small-{number}") for number in range(4)] == ["n1"] * 4
    assert (len(world.created), world.destroyed, reasons(decided)) == (4, [], {})


def test_like_pods_get_one_place_each_if_only_some_places_may_be_repacked():
    world = World(
        node("n1", "1g.10gb@0=team/hit,3g.40gb@4=team/other"),
        node("n2", ""),
        *(pod(name, "2g.20gb") for name in "ab"),
    )
    world.fault("n1", 0, "1g.10gb@0")

    placements = world.plan().placements

    assert [(it.pod.name, it.node) for it in placements] == [("a", "n1"), ("b", "n2")]


@pytest.mark.parametrize("eviction", ["Never", "Preempt", "Defragment"])
@pytest.mark.parametrize("ordered", [False, True])
def test_a_pod_that_asks_for_billions_costs_the_others_nothing(ordered, eviction):
    billions = {"nvidia.com/mig-1g.10gb": "2000000000"}
    world = World(
        node("n1", "3g.40gb@4=team/other"),
        running("other", "n1", "3g.40gb", age=5),
        pod("huge", requests=billions, age=7200, priority=10),
        pod("ok", "2g.20gb"),
        policy(ordered=ordered, eviction=eviction),
    )

    decided = world.plan()

    assert (list(placed(decided)), reasons(decided)) == (["ok"], {"huge": "TooLarge"})
