"""Promise 2 for the pods of other schedulers, which the placeholder does not ask.

The world fails a test at any refused pod. One scheduler here is a second kube-scheduler. The
other, like Volcano, says nothing that the agent understands.
"""

import json

import pytest

from reslice.agent.deviceplugin.other_schedulers import MAX_CHARACTERS, REFUSED_BINDS
from tests.promises.hardware import resource
from tests.promises.scheduler import DEFAULT
from tests.promises.world import LARGE, SMALL, World, installed, polling_every
from tests.support.apiserver import EPOCH

ONE = f"{SMALL}@0"


def second(world, explains=True):
    scheduler = world.scheduler.beside("second")
    scheduler.explains = explains
    return scheduler


def submit(world, name="theirs", scheduler="second", profile=SMALL):
    asking = [{"name": "gpu", "resources": {"limits": {resource(profile): "1"}}}]
    spec = {"schedulerName": scheduler, "containers": asking}
    world.api.create("pods", {"metadata": {"name": name}, "spec": spec}, "team")
    return name


def placed(world, scheduler, name="theirs"):
    """A pod for which the scheduler has chosen the node. Its bind waits."""
    scheduler.hold_binds()
    submit(world, name)
    world.until(lambda: name in scheduler.in_flight)
    return name


def refused(world):
    entries = (world.node.annotation("refused-binds") or "").split(",")
    names = [entry.partition("/")[2].partition("@")[0] for entry in entries if entry]
    assert (REFUSED_BINDS in world.node.raw["metadata"]["labels"]) == bool(names)
    return names


def test_a_pod_that_a_second_kube_scheduler_binds_late_keeps_its_slice():
    with installed([ONE]) as world:
        pod = placed(world, scheduler := second(world))
        world.node.order("")
        world.run(20)
        error = world.node.annotation("status-error-0")

        scheduler.release_binds()

        world.until(lambda: world.runs(pod))
        assert "second has promised them to a pod" in error
        assert not scheduler.refused_binds


@pytest.mark.parametrize("late", [0.5, 20, 500])
def test_a_late_bind_to_a_slice_that_is_gone_is_refused_and_the_pod_gets_the_next(late):
    with installed([ONE]) as world, polling_every(5):
        pod = placed(world, scheduler := second(world, explains=False))
        world.node.order("")
        world.until(lambda: not world.node.hardware.layout(0))
        world.run(late)

        scheduler.release_binds()
        world.run(10)
        world.node.order(ONE)

        world.until(lambda: world.runs(pod), within=2)
        assert (scheduler.refused_binds, refused(world)) == ([pod], [])


@pytest.mark.parametrize("bind_seconds", [0, 0.1])
def test_a_pod_that_arrives_at_any_moment_of_a_withdrawal_wins_or_waits(bind_seconds):
    """At some, it and the placeholder are both bound for the one slice."""
    outcomes = set()
    for delay in range(0, 100, 4):
        with installed([ONE]) as world:
            scheduler = second(world)
            scheduler.hold_binds()
            world.node.order("")
            world.run(delay / 1000)
            pod = submit(world)
            world.run(bind_seconds)
            scheduler.release_binds()
            world.run(5)
            outcomes.add(world.runs(pod))
    assert outcomes == {True, False}


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_placeholder_gives_way_to_a_pod_that_is_bound_behind_it(is_killed):
    with World([ONE]) as world:
        world.node.separate_keeper()
        second(world.install())
        world.api.lag["second's pods"] = 0.02
        world.node.order("")
        world.until(lambda: any(p["spec"].get("nodeName") for p in world.placeholders().values()))
        if is_killed:
            world.node.agent.kill()
        pod = submit(world)
        world.api.patch("pods", pod, {"spec": {"nodeName": world.node.name}})

        world.until(lambda: world.runs(pod))

        assert world.saw("another scheduler has bound a pod for them")


@pytest.mark.parametrize(("explains", "within"), [(True, 6), (False, 40)])
def test_of_two_pods_on_their_way_to_the_one_slice_that_is_left_one_runs(explains, within):
    with installed([ONE, ONE]) as world:
        scheduler = second(world, explains=False)
        pods = [placed(world, scheduler, name) for name in ("a", "b")]
        world.node.order("", ONE)
        world.until(lambda: not world.node.hardware.layout(0))
        world.run(6)
        scheduler.explains = explains

        scheduler.release_binds()

        world.until(lambda: any(map(world.runs, pods)), within)
        world.run(5)
        assert sum(map(world.runs, pods)) == 1


def test_a_pod_of_a_scheduler_that_does_not_exist_holds_up_no_carve_and_is_forgotten():
    with installed([ONE]) as world, polling_every(5):
        pod = submit(world, scheduler="nobody")
        world.node.order(f"{LARGE}@0")
        world.until(lambda: world.node.allocatable(LARGE), within=4)
        world.run(10)
        assert (refused(world), world.placeholders()) == ([pod], {})
        writes = len(world.writes)

        world.run(700)

        assert (refused(world), len(world.writes)) == ([], writes + 1)


def test_the_next_agent_keeps_a_refusal_until_its_pod_is_gone():
    with installed([ONE]) as world:
        pod = submit(world, scheduler="nobody")
        world.node.order("")
        world.until(lambda: not world.node.hardware.layout(0))
        world.node.agent.kill()
        world.run(20)
        assert refused(world) == [pod]

        world.delete(pod)

        world.until(lambda: not refused(world), within=40)


def test_a_long_queue_neither_fills_the_node_nor_crowds_out_a_pod_that_has_no_verdict():
    with installed([ONE]) as world:
        world.node.order(ONE)
        unschedulable = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        for number in range(100):
            name = submit(world, f"{number}-{'x' * 200}", "nobody")
            world.api.patch("pods", name, {"status": {"conditions": [unschedulable]}})
        pod = submit(world, scheduler="nobody")
        world.node.order("")

        world.until(lambda: not world.node.hardware.layout(0))

        assert pod in refused(world)
        assert MAX_CHARACTERS - 300 < len(world.node.annotation("refused-binds")) <= MAX_CHARACTERS


def test_a_scheduler_that_sees_a_drained_slices_pod_end_before_the_lower_count_fails_no_pod():
    with installed([ONE]) as world:
        scheduler, holder = second(world), world.running(SMALL)
        pod = submit(world)
        world.api.lag["second's nodes"] = 10
        world.node.order("", drain=ONE)
        world.until(lambda: '"offered":false' in world.node.annotation("status-devices"))

        world.finish(holder)

        world.until(lambda: pod in scheduler.refused_binds)
        world.until(lambda: not world.node.hardware.layout(0))


def test_a_bind_that_comes_while_no_agent_runs_waits_for_the_next():
    with installed([ONE]) as world:
        pod = placed(world, scheduler := second(world))
        agent = world.node.agent
        agent.restart_seconds = None
        agent.stop()
        world.run(20)
        scheduler.release_binds()
        world.until(lambda: scheduler.refused_binds)

        agent.start()

        world.until(lambda: world.runs(pod))


def meddle_with_lists(world, answer):
    usual = world.api.meddle

    def meddle(request):
        is_list = "schedulerName" in request.query.get("fieldSelector", "")
        return (is_list and answer()) or usual(request)

    world.api.meddle = meddle


def test_a_queue_that_takes_long_to_list_is_refused_and_stops_no_withdrawal():
    with installed([ONE]) as world:
        pod = submit(world, scheduler="nobody")
        meddle_with_lists(world, lambda: 8.0)
        world.node.order("")

        world.until(lambda: not world.node.hardware.layout(0), within=15)

        assert refused(world) == [pod]


def test_a_review_that_fails_keeps_no_new_slice_from_the_scheduler():
    with installed([ONE]) as world:
        submit(world, scheduler="nobody")
        world.node.order("")
        world.until(lambda: not world.node.hardware.layout(0))
        meddle_with_lists(world, lambda: 403)

        world.node.order(f"{LARGE}@0")

        world.until(lambda: world.node.allocatable(LARGE), within=1)


def test_without_a_list_of_their_pods_the_placeholder_gets_no_device():
    with installed([ONE]) as world:
        meddle_with_lists(world, lambda: world.placeholders() and 403)
        world.node.order("")

        world.until(lambda: "cannot shut out" in (world.node.annotation("status-error-0") or ""))

        assert (world.node.allocatable(SMALL), world.node.hardware.attempts) == (1, [])


def test_pods_for_other_profiles_or_of_the_placeholders_scheduler_cost_no_write():
    with installed([ONE]) as world:
        submit(world, scheduler="nobody", profile=LARGE)
        submit(world, "gkes", "gke.io/optimize-utilization-scheduler")
        submit(world, "yunikorns", "yunikorn")
        world.node.order("")

        world.until(lambda: not world.node.hardware.layout(0), within=1)

        assert not world.saw("refused-binds")


def test_of_two_refused_pods_the_one_for_which_a_slice_is_reserved_need_not_wait():
    with installed([f"{LARGE}@0"]) as world:
        second(world, explains=False)
        holder = world.running(LARGE)
        world.node.agent.restart_seconds = 1
        pods = [submit(world, name, profile=LARGE) for name in ("a", "b")]
        world.node.agent.stop()
        world.until(lambda: refused(world) == pods)
        world.run(3)

        world.finish(holder)

        world.until(lambda: world.runs("a"), within=4)


def test_a_pod_stays_refused_while_the_slice_that_is_left_is_reserved_for_another():
    with installed([ONE, ONE]) as world:
        scheduler = second(world, explains=False)
        for name in ("a", "b"):
            placed(world, scheduler, name)
        world.node.order("", ONE)
        uid, until = world.pods()["b"]["metadata"]["uid"], int(EPOCH + world.loop.now) + 20
        reservation = {"pod": "team/b", "uid": uid, "slices": [f"1:{ONE}"], "until": until}
        world.node.annotate("spec-reservations", json.dumps([reservation]))
        world.until(lambda: not world.node.hardware.layout(0))
        world.run(10)

        scheduler.release_binds()

        world.until(lambda: world.runs("b"))
        assert refused(world) == ["a"]


@pytest.mark.parametrize("order", [("second", DEFAULT), (DEFAULT, "second")])
@pytest.mark.parametrize("gpus", [1, 2])
def test_two_schedulers_pods_that_wait_for_a_carve_both_run(order, gpus):
    """The first slice comes alone, and would wake both schedulers."""
    profile = SMALL if gpus == 1 else LARGE
    for delay in (0, 0.05, 0.1, 0.2):
        with installed([""] * gpus) as world:
            second(world)
            submit(world, "a", order[0], profile)
            world.run(delay)
            submit(world, "b", order[1], profile)

            world.until(lambda world=world: world.runs("a") and world.runs("b"), within=4)

            world.until(lambda world=world: not refused(world))


@pytest.mark.parametrize("order", [("second", DEFAULT), (DEFAULT, "second")])
def test_the_only_slice_that_can_be_carved_goes_to_the_pod_that_it_is_for(order):
    with installed([""]) as world:
        second(world)
        submit(world, "a", order[0], LARGE)
        world.run(0.1)
        submit(world, "b", order[1], LARGE)

        world.until(lambda: world.runs("a"), within=2)

        assert world.saw("is refused the bind of b")
        world.until(lambda: not refused(world), within=60)


def test_a_slice_that_was_carved_for_a_dead_schedulers_pod_is_kept_from_others_only_briefly():
    with installed([""]) as world:
        submit(world, scheduler="nobody", profile=LARGE)
        world.run(0.1)
        pod = world.submit(LARGE)

        world.until(lambda: world.runs(pod), within=25)
