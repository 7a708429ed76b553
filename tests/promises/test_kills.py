"""Promise 4: a kill before or after any side effect of a repartition is repaired."""

import itertools

import pytest

from tests.promises.hardware import CREATE, CREATE_COMPUTE, DESTROY, DESTROY_COMPUTE, SET_MODE
from tests.promises.world import MEDIUM, SMALL, installed

BEFORE, AFTER = "1g.6gb@0 2g.12gb@2", "2g.12gb@0 2g.12gb@2"


def killed_in_repartition(who, after, **options):
    """Yields a world for each side effect, just after the kill, with its pod and that effect."""
    for step in itertools.count(1):
        with installed([BEFORE], **options) as world:
            bystander = world.running(MEDIUM)
            uuid = world.node.hardware.uuid(0, "2g.12gb@2")
            victim = (world.node.agent if who == "agent" else world.planner).process
            victim.kill_at(step, after)
            pod = world.submit(MEDIUM)
            if not world.run(6, lambda victim=victim: not victim.alive):
                return
            yield world, pod, victim.effects[-1]
            assert world.node.kubelet.holders_of(uuid) == [bystander]


def half_made(world):
    return [name for name, uuid in world.node.hardware.machine.instances(0).items() if not uuid]


def was_bound_in_the_gap(world, pod):
    return any(refusal.pod == pod for refusal in world.node.kubelet.refusals)


@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
def test_an_agent_killed_at_any_step_is_followed_by_one_that_finishes(after):
    steps, halves = [], []
    for world, pod, step in killed_in_repartition("agent", after):
        steps.append(step)
        halves += half_made(world)
        world.run(2)
        if was_bound_in_the_gap(world, pod):
            assert world.node.hardware.layout(0) == AFTER
            pod = world.submit(MEDIUM)
        world.until(lambda w=world, pod=pod: w.runs(pod) and not w.placeholders())
        world.settle(quiet=2)
        assert world.places_of(pod) == ["n1 GPU 0 2g.12gb@0"]

    assert halves == ["1g.6gb@0", "2g.12gb@0"]
    expected = {DESTROY_COMPUTE, DESTROY, CREATE, CREATE_COMPUTE, "answer Allocate"}
    assert expected | {"write state.json", "PATCH /api/v1/nodes/n1/status"} <= set(steps)
    assert {"POST", "DELETE", "list"} <= {step.split()[0] for step in steps}


@pytest.mark.parametrize(("after", "planners"), [(False, 1), (True, 1), (True, 2)])
def test_a_planner_killed_at_any_step_is_followed_by_one_that_carves_only_once(after, planners):
    steps = []
    for world, pod, step in killed_in_repartition("planner", after, planners=planners):
        steps.append(step)
        if planners == 2:
            world.planner.restart_seconds = None
        world.until(lambda w=world, pod=pod: w.runs(pod), within=20)
        world.settle(quiet=2)
        assert [attempt.instance for attempt in world.node.hardware.done(CREATE)] == ["2g.12gb@0"]

    assert all(any(kind in step for step in steps) for kind in ("/nodes/", "/pods/", "/events"))


@pytest.mark.parametrize("call", [DESTROY_COMPUTE, CREATE])
def test_a_half_made_instance_is_dealt_with_also_if_its_pod_has_gone(call):
    with installed([BEFORE]) as world:
        world.running(MEDIUM)
        pod = world.submit(MEDIUM)
        world.until(lambda: world.node.hardware.done(call))
        world.node.agent.kill()
        assert half_made(world)
        world.delete(pod)

        world.settle(quiet=2)

        assert not half_made(world)
        world.running(SMALL)


def test_a_kill_at_any_step_after_a_reboot_still_restores_mode_and_layout():
    steps = []
    for step in itertools.count(1):
        with installed([BEFORE], forgets_mode=True) as world:
            node = world.node
            node.reboot(seconds=0.5, new_uuids=True)
            assert node.hardware.layout(0) == "whole"
            world.until(lambda node=node: node.agent.alive)
            victim = node.agent.process
            victim.kill_at(step, after=True)
            if not world.run(5, lambda victim=victim: not victim.alive):
                break
            steps.append(victim.effects[-1])
            world.settle(quiet=2)
            assert node.hardware.layout(0) == BEFORE

    assert {SET_MODE, CREATE, CREATE_COMPUTE} <= set(steps)


def test_the_placeholder_of_an_agent_that_never_returns_ends_by_itself():
    with installed([BEFORE]) as world:
        world.node.order("")
        world.until(lambda: world.saw("admits reslice-placeholder"))
        world.node.agent.restart_seconds = None
        world.node.agent.kill()

        world.until(lambda: not world.placeholders(), within=125)
