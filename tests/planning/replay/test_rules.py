"""The replay's rules, one at a time, under a planner that follows a script."""

import random
from types import SimpleNamespace

import pytest

from reslice.agent.deviceplugin.choosing.steering import ranking
from reslice.model.annotations import Spec, decode_layout
from reslice.model.layouts import Instance, Slice
from reslice.model.reservations import Phase, Reservation
from reslice.model.traces import Job
from reslice.planning.replay.fleet import fleet_of
from reslice.planning.replay.machines import Machine, ReplayError, Tracker
from reslice.planning.replay.timeline import replay
from reslice.planning.retries import NO_RETRIES

SMALL, HALF, FULL = "1g.10gb", "3g.40gb", "7g.80gb"
HALVES = "3g.40gb@0,3g.40gb@4"


def spec(*gpus, drain="", reserved=()):
    layouts = {gpu: decode_layout(text) for gpu, text in enumerate(gpus)}
    drains = {0: decode_layout(drain)} if drain else {}
    return Spec("1-1", layouts, reservations=reserved, drains=drains)


def reservation(name, *instances, gpu=0, held=False):
    slices = tuple(Slice(gpu, Instance.parse(text)) for text in instances)
    return (Reservation(f"trace/{name}", name, slices, 1000, Phase.HELD if held else Phase.PLACED),)


class Script:
    """From each given time on, the nodes are to have the given specs."""

    def __init__(self, steps):
        self.steps, self.seen = steps, []

    def __call__(self, snapshot):
        self.seen.append(snapshot)
        specs = self.steps[max(at for at in self.steps if at <= snapshot.now)]
        return SimpleNamespace(
            specs={node.name: one for node, one in zip(snapshot.nodes, specs, strict=True)},
            retries={"plans": len(self.seen)},
            releases=(),
            review_at=min((at for at in self.steps if at > snapshot.now), default=None),
        )


def starts(jobs, decide, nodes=1, gpus=1):
    return {
        start.job.name: (start.start_s, start.node, *(f"{g}:{i.start}" for g, i in start.slices))
        for start in replay(jobs, fleet_of(nodes, gpus, "H100-80GB"), decide)
    }


def test_a_freed_slice_goes_to_its_oldest_waiter_before_the_planner_can_recarve():
    def prefers_large(snapshot):
        idle = not any(pod.node for pod in snapshot.pods)
        large_waits = any(pod.name == "large" for pod in snapshot.pods)
        specs = {"node-0000": spec("7g.80gb@0" if large_waits else "3g.40gb@4")} if idle else {}
        return SimpleNamespace(specs=specs, retries=NO_RETRIES, releases=(), review_at=None)

    jobs = [
        Job("first", 0, 100, HALF),
        Job("large", 1, 100, FULL),
        Job("a-young", 3, 100, HALF),
        Job("b-old", 2, 100, HALF),
    ]

    times = {name: start[0] for name, start in starts(jobs, prefers_large).items()}

    assert times == {"first": 0, "b-old": 100, "a-young": 200, "large": 300}


def test_a_pod_that_arrives_as_another_ends_gets_its_slice_without_a_plan():
    script = Script({0: [spec("7g.80gb@0")]})

    found = starts([Job("a", 0, 10, FULL), Job("b", 10, 10, FULL)], script)

    assert found["b"] == (10, 0, "0:0")
    assert [snapshot.now for snapshot in script.seen] == [0]


def test_the_scheduler_spreads_pods_over_nodes():
    jobs = [Job(name, 0, 100, HALF) for name in "abcd"]

    found = starts(jobs, Script({0: [spec(HALVES), spec(HALVES)]}), nodes=2)

    assert [found[name][1] for name in "abcd"] == [0, 1, 0, 1]


def test_a_pod_takes_all_its_slices_on_one_node_and_a_smaller_one_may_overtake_it():
    jobs = [Job("pair", 0, 100, HALF, 2), Job("single", 1, 100, HALF)]
    script = Script({0: [spec("3g.40gb@4")] * 2, 50: [spec("3g.40gb@4"), spec(HALVES)]})

    assert starts(jobs, script, nodes=2) == {"single": (1, 0, "0:4"), "pair": (50, 1, "0:4", "0:0")}


def test_a_draining_slice_is_not_handed_on_until_the_drain_ends():
    jobs = [Job("a", 0, 100, HALF), Job("b", 5, 100, HALF)]
    one = "3g.40gb@4"
    script = Script({0: [spec(one)], 5: [spec(one, drain=one)], 300: [spec(one)]})

    assert starts(jobs, script)["b"] == (300, 0, "0:4")


@pytest.mark.parametrize(
    ("spare", "expected"), [("3g.40gb@4", (100, 0, "1:4")), (HALVES, (5, 0, "1:4"))]
)
@pytest.mark.parametrize("nominated", [False, True])
def test_the_holder_of_a_draining_slice_hides_one_idle_slice(spare, expected, nominated):
    jobs = [Job("a", 0, 100, HALF), Job("b", 5, 100, HALF)]
    reserved = reservation("b", "3g.40gb@4", gpu=1) if nominated else ()
    draining = spec("3g.40gb@4", spare, drain="3g.40gb@4", reserved=reserved)
    script = Script({0: [spec("3g.40gb@4", "")], 5: [draining], 100: [spec("", spare)]})

    assert starts(jobs, script, gpus=2)["b"] == expected


def test_a_holder_hides_nothing_of_another_profile_or_on_another_node():
    jobs = [Job("a", 0, 100, HALF), Job("small", 5, 100, SMALL), Job("half", 5, 100, HALF)]
    draining = spec("1g.10gb@0,3g.40gb@4", drain="3g.40gb@4")
    script = Script({0: [spec("3g.40gb@4"), spec("")], 5: [draining, spec("3g.40gb@0")]})

    found = starts(jobs, script, nodes=2)

    assert (found["small"], found["half"]) == ((5, 0, "0:0"), (5, 1, "0:0"))


@pytest.mark.parametrize(("held", "winner"), [(False, "young"), (True, "old")])
def test_a_reserved_pod_goes_first_on_its_node_unless_the_space_is_only_held(held, winner):
    jobs = [Job("old", 0, 100, FULL), Job("young", 1, 100, FULL)]
    carved = spec("7g.80gb@0", reserved=reservation("young", "7g.80gb@0", held=held))

    assert starts(jobs, Script({0: [spec("")], 5: [carved]}))[winner][0] == 5


def test_the_kubelet_takes_a_reserved_slice_then_the_fullest_gpu_then_the_highest_start():
    three = "1g.10gb@0,1g.10gb@1,1g.10gb@2"
    jobs = [Job(name, 0, 100, SMALL) for name in "abcd"]
    script = Script({0: [spec(three, three, reserved=reservation("a", "1g.10gb@1", gpu=1))]})

    found = starts(jobs, script, gpus=2)

    assert [found[name][2] for name in "abcd"] == ["1:1", "1:2", "1:0", "0:2"]


@pytest.mark.parametrize("seed", range(10))
def test_the_kubelet_picks_what_the_real_agent_would_advise(seed):
    rng = random.Random(seed)
    layout = decode_layout(",".join(f"1g.10gb@{start}" for start in range(7)))
    places = [Slice(gpu, instance) for gpu in range(3) for instance in sorted(layout)]
    reserved = Reservation("trace/x", "x", tuple(rng.sample(places, 3)), 1000)
    machine, used = Machine(0, [layout] * 3, Tracker()), {}
    machine.comply(Spec(reservations=(reserved,)), fleet_of(1, 3, "H100-80GB").grid)

    for step in range(60):
        idle = [SimpleNamespace(place=p, processes=()) for p in places if p not in used]
        if len(idle) > 1 and rng.random() < 0.5:
            count = rng.randint(1, 2)
            advice = ranking(machine.spec, idle, list(used))[:count]
            assert list(machine.admit(f"p{step}", SMALL, count)) == advice
            used |= dict.fromkeys(advice, f"p{step}")
        elif used:
            name = rng.choice(machine.pods)
            machine.release(name, [place for place in used if used[place] == name])
            used = {place: holder for place, holder in used.items() if holder != name}


def test_the_planner_sees_what_a_real_cluster_would_show():
    jobs = [Job("a", 0, 100, HALF), Job("b", 5, 100, FULL)]
    script = Script({0: [spec(HALVES), spec("")], 5: [spec(HALVES, drain="3g.40gb@4"), spec("")]})

    starts(jobs, script, nodes=2)

    before, seen = [snapshot for snapshot in script.seen if snapshot.now == 5]
    node = seen.nodes[0]
    assert [(p.key, p.created, p.node, p.admitted, p.unschedulable) for p in seen.pods] == [
        ("trace/a", 0, node.name, True, False),
        ("trace/b", 5, None, False, True),
    ]
    assert node.status.states == {0: {Instance(HALF, 0): "free", Instance(HALF, 4): "used"}}
    assert node.status.holders == {0: {Instance(HALF, 4): "trace/a"}}
    assert node.status.plan == node.spec.plan == "1-1"
    assert node.allocatable["nvidia.com/mig-3g.40gb"] == 1
    assert seen.retries == {"plans": script.seen.index(seen)}
    assert seen.nodes[1] is before.nodes[1]
    assert seen.pods.bound[node.name] is before.pods.bound[node.name]


def test_the_planner_is_woken_when_it_asked_to_be():
    script = Script({0: [spec("")], 77.5: [spec("7g.80gb@0")]})

    assert starts([Job("a", 0, 10, FULL)], script) == {"a": (77.5, 0, "0:0")}


def test_a_planner_that_reviews_for_ever_and_serves_nobody_does_not_hang_the_replay():
    def dithers(snapshot):
        return SimpleNamespace(
            releases=(), specs={}, retries=NO_RETRIES, review_at=snapshot.now + 60
        )

    assert starts([Job("a", 0, 10, FULL)], dithers) == {}


def test_plans_that_never_come_to_rest_are_a_fault():
    def flaps(snapshot):
        layout = "" if snapshot.nodes[0].status.states[0] else "1g.10gb@0"
        return SimpleNamespace(
            releases=(), specs={"node-0000": spec(layout)}, retries=NO_RETRIES, review_at=None
        )

    with pytest.raises(ReplayError, match="do not come to rest"):
        starts([Job("a", 0, 10, FULL)], flaps)


@pytest.mark.parametrize(
    ("layout", "complaint"),
    [("7g.80gb@0", "destroys 3g.40gb@4, which is in use"), ("3g.40gb@4,1g.10gb@5", "overlaps")],
)
def test_a_plan_that_no_agent_could_follow_is_a_fault(layout, complaint):
    script = Script({0: [spec("3g.40gb@4")], 5: [spec(layout)]})

    with pytest.raises(ReplayError, match=complaint):
        starts([Job("a", 0, 100, HALF), Job("b", 5, 100, FULL)], script)
