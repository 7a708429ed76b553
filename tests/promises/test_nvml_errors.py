"""Every NVML error is read back, retried and reported, and holds up nothing else."""

import itertools

import pynvml
import pytest

from tests.promises.hardware import CREATE, CREATE_COMPUTE, DESTROY, DESTROY_COMPUTE, READ
from tests.promises.world import LARGE, MEDIUM, SMALL, installed

COMMANDS = [CREATE, CREATE_COMPUTE, DESTROY_COMPUTE, DESTROY]
ERRORS = {
    "In use": pynvml.NVML_ERROR_IN_USE,
    "Insufficient Resources": pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES,
    "Unknown Error": pynvml.NVML_ERROR_UNKNOWN,
}


def is_reported(world, words, gpu=0):
    in_status = words in (world.node.annotation(f"status-error-{gpu}") or "")
    return in_status and words in world.events("n1").get("NodeProblem", "")


@pytest.mark.parametrize("words", ERRORS)
@pytest.mark.parametrize("call", COMMANDS)
def test_a_failing_call_is_reported_and_retried_within_a_second_and_then_ever_later(call, words):
    with installed([f"{SMALL}@0"]) as world:
        hardware = world.node.hardware
        hardware.fail(call, 0, ERRORS[words], times=4)
        pod = world.submit(LARGE)

        world.until(lambda: is_reported(world, words), within=2)
        world.until(lambda: world.runs(pod), within=15)

        times = [attempt.time for attempt in hardware.attempts if attempt.call == call]
        pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
        assert pauses == pytest.approx([0.7, 1.2, 2.2, 4.2], abs=0.29)
        assert world.node.annotation("status-error-0") is None


def test_a_slice_that_cannot_be_destroyed_is_soon_on_offer_again():
    with installed([f"{SMALL}@0"]) as world:
        world.node.hardware.fail(DESTROY_COMPUTE, 0, pynvml.NVML_ERROR_IN_USE)
        world.node.order("")
        world.until(lambda: world.node.hardware.attempts)

        world.running(SMALL)


def test_what_an_error_left_half_made_is_dealt_with_also_if_its_pod_has_gone():
    with installed([f"{SMALL}@0"]) as world:
        world.node.hardware.fail(DESTROY, 0, pynvml.NVML_ERROR_UNKNOWN, times=1)
        pod = world.submit(LARGE)
        world.until(lambda: is_reported(world, "Unknown Error"))
        world.delete(pod)

        world.run(2)

        assert world.node.annotation("status-gpu-0") == f"{SMALL}@0=free"


@pytest.mark.parametrize("call", COMMANDS)
def test_a_call_that_took_effect_despite_its_error_is_read_back_and_not_repeated(call):
    with installed([f"{SMALL}@0"]) as world:
        hardware = world.node.hardware
        hardware.fail(call, 0, pynvml.NVML_ERROR_UNKNOWN, times=1, after_effect=True)
        pod = world.submit(LARGE)

        world.until(lambda: world.runs(pod), within=3)

        done = [attempt.call for attempt in hardware.attempts if not attempt.status]
        assert done == [DESTROY_COMPUTE, DESTROY, CREATE, CREATE_COMPUTE]
        # If only the last answer was wrong, the reading shows that nothing is amiss.
        assert ("NodeProblem" in world.events("n1")) == (call != CREATE_COMPUTE)
        world.settle(quiet=5)


def test_a_gpu_that_is_lost_in_mid_carve_is_reported_and_its_pod_gets_another():
    with installed([f"{SMALL}@0", f"{SMALL}@0"]) as world:
        hardware = world.node.hardware
        pod = world.submit(MEDIUM)
        world.until(lambda: hardware.done(CREATE))
        lost = hardware.attempts[0].gpu
        hardware.lose(lost)

        world.until(lambda: is_reported(world, "GPU is lost", lost), within=1)
        world.until(lambda: world.runs(pod), within=30)

        assert world.places_of(pod) == [f"n1 GPU {1 - lost} {MEDIUM}@2"]
        assert world.node.allocatable(SMALL) == 1


def test_a_pod_leaves_a_gpu_that_keeps_failing():
    with installed(["", ""]) as world:
        world.node.hardware.fail(CREATE, 0, pynvml.NVML_ERROR_UNKNOWN)
        pod = world.submit(LARGE)

        world.until(lambda: world.runs(pod), within=30)

        assert world.node.hardware.attempts[0].gpu == 0
        assert world.places_of(pod) == [f"n1 GPU 1 {LARGE}@0"]


@pytest.mark.parametrize("call", [*COMMANDS, READ])
def test_a_hung_call_is_reported_and_stalls_neither_allocate_nor_other_gpus(call):
    with installed([f"{SMALL}@0 {MEDIUM}@2", f"{SMALL}@0 {SMALL}@1"]) as world:
        node = world.node
        hang = node.hardware.hang(call, 0)
        node.order(f"{MEDIUM}@0 {MEDIUM}@2")
        world.until(lambda: hang.callers)
        world.planner.start()

        beside = world.submit(MEDIUM)
        world.until(lambda: world.runs(beside), within=1.1)
        assert world.places_of(beside) == [f"n1 GPU 0 {MEDIUM}@2"]
        world.until(lambda: is_reported(world, "has not answered"), within=12)
        carved = world.submit(LARGE)
        world.until(lambda: world.runs(carved), within=3)

        assert world.places_of(carved) == [f"n1 GPU 1 {LARGE}@0"]
        assert hang.callers == 1
        world.settle(quiet=5)
        assert node.annotation("status-error-0") is None


def test_an_error_beside_a_hung_gpu_is_retried_without_waiting_for_nvml_to_be_reopened():
    with installed(["", ""]) as world:
        hardware = world.node.hardware
        hardware.hang(CREATE, 1)
        hardware.fail(CREATE, 0, pynvml.NVML_ERROR_UNKNOWN, times=1)

        world.node.order(f"{SMALL}@0", f"{SMALL}@0")

        world.until(lambda: world.node.offered(SMALL), within=2)


@pytest.mark.parametrize("how", ["kill", "freeze"])
def test_a_dead_nodes_plan_expires_and_its_pod_goes_elsewhere(how):
    with installed([""], [""]) as world:
        dead = world.node
        dead.agent.restart_seconds = None
        getattr(dead.agent.process, how)()
        pod = world.submit(LARGE)
        world.until(lambda: dead.annotation("spec-gpu-0") == f"{LARGE}@0")

        world.until(lambda: world.runs(pod), within=35)

        assert world.places_of(pod) == [f"n2 GPU 0 {LARGE}@0"]
        assert dead.annotation("spec-reservations") is None
