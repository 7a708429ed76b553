"""The agent's side of `migMode: Auto`. The specs are written in the planner's place."""

import contextlib
import itertools
import json

import pynvml
import pytest

from tests.promises.hardware import CREATE, SET_MODE
from tests.promises.world import LARGE, MEDIUM, SMALL, World

CARVED = f"{SMALL}@0 {MEDIUM}@2"


@contextlib.contextmanager
def serving(*layouts, mode="Auto", vm=False, **options):
    with World(list(layouts), **options) as world:
        if vm:
            world.node.hardware.pass_through()
        world.install()
        world.node.order(*layouts)
        world.node.annotate("spec-policy", json.dumps({"name": "default", "migMode": mode}))
        world.run(1)
        yield world


def error(world):
    return world.node.annotation("status-error-0") or ""


def switches(world):
    return [attempt for attempt in world.node.hardware.attempts if attempt.call == SET_MODE]


def is_pending(world):
    machine = world.node.hardware.machine
    return machine.mig_pending(0) != machine.mig_enabled(0)


def is_on_offer(world, layout):
    profiles = [instance.partition("@")[0] for instance in layout.split()]
    return all(world.node.allocatable(profile) for profile in profiles)


def block_a_switch(world, layout):
    world.node.hardware.machine.attach_client(0)
    world.node.order(layout)
    world.until(lambda: "pending" in error(world))


@pytest.mark.parametrize("forgets_mode", [False, True], ids=["Ampere", "Hopper"])
def test_a_gpu_goes_back_and_forth_and_serves_pods_each_time(forgets_mode):
    with serving("whole", forgets_mode=forgets_mode) as world:
        for layout, profile in [(CARVED, SMALL), ("whole", "whole")] * 3:
            world.node.order(layout)
            world.until(lambda layout=layout: is_on_offer(world, layout), within=3)
            world.finish(world.running(profile))
            world.run(10)
        assert [attempt.status for attempt in switches(world)] == [0] * 6
        assert error(world) == ""


def test_a_blocked_switch_is_retried_ever_later_and_a_reset_ends_the_wait():
    with serving("whole") as world:
        block_a_switch(world, CARVED)
        world.until(lambda: len(switches(world)) == 8, within=120)
        pauses = [b.time - a.time for a, b in itertools.pairwise(switches(world))]
        assert pauses == sorted(pauses)
        assert pauses[-1] >= 32
        assert "monitoring client" in error(world)

        world.node.hardware.reset(0)

        world.until(lambda: is_on_offer(world, CARVED), within=8)
        assert error(world) == ""


def test_after_a_switch_off_has_failed_the_slices_come_back_with_nothing_pending():
    with serving(CARVED) as world:
        block_a_switch(world, "whole")
        assert (world.node.hardware.layout(0), world.node.allocatable("whole")) == ("", 0)

        world.node.order(f"{LARGE}@0")
        world.running(LARGE)

        assert (is_pending(world), error(world)) == (False, "")


def test_a_pending_switch_is_cancelled_only_once_the_pod_has_gone():
    with serving("whole") as world:
        pod = world.running("whole")
        world.node.hardware.leave_pending(0)
        tried = len(switches(world))
        world.node.order("whole")
        world.run(20)
        assert (len(switches(world)), "pending" in error(world)) == (tried, True)

        world.finish(pod)

        world.until(lambda: not is_pending(world) and not error(world))
        world.running("whole")
        assert len(switches(world)) == tried + 1


def test_idle_slices_are_withdrawn_for_a_cancellation_and_outlast_it():
    with serving(CARVED) as world:
        hardware, devices = world.node.hardware, world.node.hardware.devices()
        hang = hardware.hang(SET_MODE, 0)
        hardware.leave_pending(0)
        world.until(lambda: hang.callers)
        assert not world.node.offered(SMALL)
        assert not world.node.offered(MEDIUM)

        hardware.heal()

        world.until(lambda: not is_pending(world) and is_on_offer(world, CARVED))
        assert (hardware.devices(), len(hardware.attempts)) == (devices, 1)


def test_a_cancellation_that_keeps_failing_is_reported_and_no_pod_gets_the_gpu_meanwhile():
    with serving("") as world:
        world.node.hardware.fail(SET_MODE, 0, pynvml.NVML_ERROR_UNKNOWN)
        world.node.hardware.leave_pending(0)
        world.node.order(CARVED)
        world.until(lambda: "cannot cancel the pending switch" in error(world))
        pod = world.submit(SMALL)
        assert not world.run(60, until=lambda: world.runs(pod))
        assert "pending" in error(world)

        world.node.hardware.heal()

        world.until(lambda: world.runs(pod), within=70)
        assert not is_pending(world)


@pytest.mark.parametrize("vm", [True, False], ids=["in a VM", "under a client"])
def test_a_gpu_that_awaits_a_reset_stays_withheld_until_it_gets_one(vm):
    with serving("whole", mode="Enable", vm=vm) as world:
        block_a_switch(world, CARVED)
        world.submit("whole")

        def is_offered():
            return world.node.offered("whole") or world.node.allocatable("whole")

        assert not world.run(100, until=is_offered)
        assert len(switches(world)) > 5
        world.node.agent.kill()
        assert not world.run(30, until=is_offered)
        world.node.annotate("spec-policy", json.dumps({"name": "default", "migMode": "Keep"}))
        world.node.order("whole")
        assert not world.run(30, until=is_offered)
        assert "pending until the GPU is reset" in error(world)

        world.node.order(CARVED)
        world.node.reboot()

        world.until(lambda: is_on_offer(world, CARVED) and not error(world), within=30)


def test_another_error_does_not_hide_a_pending_switch():
    with serving("", mode="Keep") as world:
        world.node.hardware.leave_pending(0)
        world.node.hardware.fail(CREATE, 0, pynvml.NVML_ERROR_UNKNOWN)
        world.node.order(CARVED)
        world.until(lambda: "cannot create" in error(world))
        assert error(world).endswith("a switch of its MIG mode is pending")
        world.node.hardware.raise_xid(0, 79)
        world.until(lambda: "XID 79" in error(world))
        assert error(world).endswith("a switch of its MIG mode is pending")


def test_only_auto_cancels_a_pending_switch():
    with serving("whole", mode="Keep") as world:
        world.node.hardware.leave_pending(0)
        world.run(20)
        assert (switches(world), "pending" in error(world)) == ([], True)


@pytest.mark.parametrize(("layout", "wanted"), [(CARVED, "whole"), ("whole", CARVED)])
def test_a_gpu_that_would_need_a_reboot_is_left_as_it_is(layout, wanted):
    with serving(layout, vm=True) as world:
        world.node.order(wanted)
        world.run(20)
        assert "without a reboot" in error(world)
        assert world.node.annotation("status-plan") == world.node.annotation("spec-plan")
        assert world.node.hardware.attempts == []
        assert is_on_offer(world, layout)
