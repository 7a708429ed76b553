"""Whole GPUs, mode switches and shared slices, with the real planner and agent."""

import itertools

import pytest

from reslice.planning.nodes.modes import AFTER_FAILURE, SETTLING_SECONDS
from tests.promises.hardware import CREATE, SET_MODE
from tests.promises.world import LARGE, MEDIUM, SMALL, World, installed

SHARED = "nvidia.com/gpu.shared"


def switches(world):
    return [attempt for attempt in world.node.hardware.attempts if attempt.call == SET_MODE]


def is_pending(world, gpu):
    machine = world.node.hardware.machine
    return machine.mig_pending(gpu) != machine.mig_enabled(gpu)


def share(world, **spec):
    world.api.create("sharingpolicies", {"metadata": {"name": "shared"}, "spec": spec})


def test_a_gpu_follows_demand_but_a_new_planner_does_not_switch_it_straight_back():
    with installed(["whole"], mig_mode="Auto") as world:
        assert world.node.hardware.attempts == []
        world.finish(world.running(SMALL))
        pod = world.submit("whole")
        world.planner.kill()
        world.until(lambda: "ModeSettling" in world.events(pod), within=40)
        world.until(lambda: world.runs(pod), within=SETTLING_SECONDS)
        on, off = switches(world)
        assert off.time - on.time > SETTLING_SECONDS - 2
        world.settle()


@pytest.mark.parametrize("delay", [0, 0.02, 0.05, 0.1, 0.2, 0.4])
def test_whole_gpu_pods_that_arrive_during_a_switch_get_a_real_gpu_or_wait(delay):
    """The world fails a test at any refused pod, and at any that starts without its device."""
    with installed(["whole", "whole"], mig_mode="Auto", forgets_mode=True) as world:
        pods = [world.submit(SMALL)]
        world.run(delay)
        pods += world.submit("whole"), world.submit("whole")
        world.run(15)
        (waiting,) = (pod for pod in pods if not world.runs(pod))
        assert list(world.events(waiting))[-1] == "Full"
        assert len(switches(world)) == world.runs(pods[0])


@pytest.mark.parametrize("mode", ["Keep", "Auto"])
def test_a_virtual_machine_keeps_its_mode_and_the_pod_is_told_of_the_reboot(mode):
    with World([f"{MEDIUM}@0 {MEDIUM}@2"], mig_mode=mode) as world:
        world.node.hardware.pass_through()
        pod = world.install().submit("whole")
        world.run(30)
        assert "would need a reboot" in world.events(pod)["NeedsReboot"]
        assert world.node.hardware.attempts == []


def test_a_monitoring_client_costs_a_few_seconds_and_leaves_nothing_pending():
    with installed(["whole"] * 4, mig_mode="Auto") as world:
        busy = world.running("whole", cuda=True)
        assert world.places_of(busy) == ["n1 GPU 0 whole"]
        world.node.hardware.machine.attach_client(1)
        pod = world.submit(LARGE)
        world.until(lambda: is_pending(world, 1) and world.node.annotation("status-error-1"))
        assert "pending" in world.node.annotation("status-error-1")
        world.until(lambda: world.runs(pod) and not is_pending(world, 1), within=30)
        assert "monitoring client" in world.events("n1")["NodeProblem"]
        assert {attempt.gpu for attempt in switches(world)} == {1, 2}
        world.until(lambda: world.node.allocatable("whole") == 3, within=30)


@pytest.mark.parametrize(("layout", "profile"), [("whole", SMALL), (f"{SMALL}@0", "whole")])
def test_a_blocked_switch_backs_off_and_succeeds_once_the_client_has_gone(layout, profile):
    with installed([layout], mig_mode="Auto") as world:
        world.node.hardware.machine.attach_client(0)
        pod = world.submit(profile)
        world.until(lambda: "2 attempts" in world.events(pod).get("SwitchFailed", ""), within=100)
        world.until(lambda: not is_pending(world, 0), within=20)
        pauses = [b.time - a.time for a, b in itertools.pairwise(switches(world))]
        assert max(pauses) > AFTER_FAILURE.first - 15
        world.node.hardware.machine.detach_client(0)
        world.until(lambda: world.runs(pod), within=2 * AFTER_FAILURE.first + 10)


def test_after_a_reboot_that_turns_mig_off_each_gpu_gets_its_mode_back():
    with installed(["whole", "whole"], mig_mode="Auto", forgets_mode=True) as world:
        world.finish(world.running(LARGE))
        world.node.reboot()
        world.settle()
        assert list(map(world.node.hardware.layout, (0, 1))) == [f"{LARGE}@0", "whole"]


def test_a_whole_gpu_is_drained_for_a_slice_that_has_starved(monkeypatch):
    monkeypatch.setattr("reslice.planning.strategies.overtaken.STARVING_SECONDS", 20)
    with installed(["whole"], mig_mode="Auto") as world:
        first = world.running("whole")
        starving = world.submit(SMALL)
        world.run(2)
        second, third = world.submit("whole"), world.submit("whole")
        world.run(2)
        world.finish(first)
        world.until(lambda: world.runs(second) and "SpaceHeld" in world.events(starving), 40)
        world.run(2)
        world.finish(second)
        world.until(lambda: world.runs(starving), within=30)
        assert not world.runs(third)


@pytest.mark.parametrize(
    ("resource", "replicas", "slices"), [(SHARED, 4, 2), ("nvidia.com/gpu", 1, 8)]
)
def test_a_burst_of_eight_pods_gets_as_few_shared_slices_as_it_needs(resource, replicas, slices):
    with installed(["", ""]) as world:
        share(world, devices={"profiles": [SMALL]}, replicas=replicas, resourceName=resource)
        world.until(lambda: world.node.annotation("spec-sharing"))
        pods = [world.submit(resource) for _ in range(8)]
        world.until(lambda: all(map(world.runs, pods)), within=15)
        world.run(30)
        assert len(world.node.hardware.done(CREATE)) == slices


def test_pods_for_a_shared_whole_gpu_turn_mig_off():
    with installed([f"{SMALL}@0"], mig_mode="Auto") as world:
        share(world, replicas=2)
        pods = [world.submit(SHARED) for _ in range(3)]
        world.until(lambda: sum(map(world.runs, pods)) == 2, within=15)
        world.until(lambda: "0 of 2 shares free" in world.events(pods[2]).get("Full", ""), 15)


def test_a_pending_switch_that_has_lost_its_spec_is_called_off():
    with World(["whole"], mig_mode="Auto") as world:
        machine = world.node.hardware.machine
        machine.attach_client(0)
        small = world.install().submit(SMALL)
        world.run(1)
        elsewhere = {"nodeSelector": {"matchLabels": {"pool": "other"}}}
        world.api.patch("partitionpolicies", "default", {"spec": elsewhere})
        world.delete(small)
        world.run(2)
        assert (machine.mig_pending(0), world.node.annotation("spec-gpu-0")) == (True, None)
        machine.detach_client(0)

        world.api.patch("partitionpolicies", "default", {"spec": {"nodeSelector": None}})
        whole = world.submit("whole")

        world.until(lambda: world.runs(whole), within=60)
        assert not machine.mig_pending(0)
