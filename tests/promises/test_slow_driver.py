"""Under load, a real driver answers in seconds. A pass then works with old readings."""

import pynvml
import pytest

from tests.promises.hardware import LIST_PROCESSES, READ
from tests.promises.world import LARGE, SMALL, installed

ONE_IDLE = f"{SMALL}@0"


@pytest.mark.parametrize("seconds", [0.8, 11])
def test_slow_readings_cause_no_writes_and_pods_are_still_carved_for(seconds):
    with installed([ONE_IDLE]) as world:
        world.node.hardware.delays[READ] = [seconds]
        world.run(30)
        before = len(world.writes)

        world.run(60)

        assert {write.kind for write in world.writes[before:]} <= {"leases"}
        pod = world.submit(LARGE)
        world.until(lambda: world.runs(pod), within=60)


def test_an_xid_waits_for_no_more_than_the_reading_under_way():
    with installed([ONE_IDLE]) as world:
        hardware = world.node.hardware
        hardware.delays[READ] = [5.4]
        world.run(30)

        hardware.raise_xid(0, 79)

        world.until(lambda: not world.node.offered(SMALL), within=7)


def test_slow_readings_of_several_gpus_leave_a_moment_to_reopen_nvml():
    with installed([ONE_IDLE] * 4) as world:
        hardware = world.node.hardware
        hardware.delays |= {READ: [5.6, 6.8, 8.1, 9.3], "nvmlInit": [0]}
        world.run(20)

        hardware.add_instance(0, f"{SMALL}@1")

        world.until(lambda: hardware.delayed["nvmlInit"], within=30)


def test_a_gpu_that_keeps_failing_has_nvml_reopened_ever_less_often():
    with installed(["", ONE_IDLE]) as world:
        hardware = world.node.hardware
        hardware.delays["nvmlInit"] = [12]

        hardware.fail(READ, 0, pynvml.NVML_ERROR_UNKNOWN)
        world.run(200)

        assert 2 <= hardware.delayed["nvmlInit"] <= 3
        assert not world.saw("status-error-1")


def test_a_force_deleted_pods_slice_is_not_cleared_by_a_reading_from_before_its_process():
    with installed([f"{LARGE}@0"]) as world:
        hardware = world.node.hardware
        hardware.delays[LIST_PROCESSES] = [0.8]
        old, new = world.running(LARGE), world.submit(LARGE)
        world.run(10)
        hardware.start_process(hardware.uuid(0, f"{LARGE}@0"), old)

        world.delete(old, force=True)

        world.until(lambda: world.runs(new), within=30)


@pytest.mark.parametrize("api_down", [False, True])
def test_a_new_agent_waits_for_its_first_reading_before_it_says_anything_is_gone(api_down):
    with installed([ONE_IDLE]) as world:
        node = world.node
        node.hardware.delays[READ] = [5]
        world.api.set_down(api_down)
        node.agent.kill()
        world.run(1)

        world.until(lambda: node.offered(SMALL), within=8)

        assert not world.saw("status-error")
