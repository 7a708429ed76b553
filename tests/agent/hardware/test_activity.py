"""Processes, memory and utilisation in readings, through the real pynvml."""

import os

import pynvml
import pytest

from reslice.agent.hardware.devices import ProcessMemory
from reslice.sandbox.driver import SimulatedGpu
from tests.agent.hardware.test_nvml import HALVES, UNKNOWN, UNSUPPORTED, read

WHOLE = SimulatedGpu.without_mig()


def test_each_slice_has_its_own_processes_and_no_utilisation(boot, driver):
    machine = boot(HALVES)
    left, right = machine.instances(0).values()
    machine.start_process(left, pid=os.getpid(), memory_mib=3000)
    unknown = machine.start_process(right, memory_mib=None)
    machine.set_utilisation(0, 80)
    reading = read(driver)[0]
    assert {device.uuids[0]: device.memory for device in reading.devices} == {
        left: (ProcessMemory(os.getpid(), 3000, None),),
        right: (ProcessMemory(unknown, None, None),),
    }
    assert reading.utilisation is None


def test_a_process_in_several_lists_counts_once(boot, driver):
    machine = boot(WHOLE)
    for kind, mib in (("compute", 700), ("graphics", 700), ("mps", None)):
        machine.start_process(machine.gpu_uuid(0), kind, pid=41, memory_mib=mib)
    (device,) = read(driver)[0].devices
    assert (device.processes, device.memory) == (1, (ProcessMemory(41, 700, 0),))


def test_figures_that_change_are_read_but_are_no_news(boot, driver):
    machine = boot(WHOLE)
    busy, idle = (machine.start_process(machine.gpu_uuid(0)) for _ in range(2))
    before = read(driver)[0]
    machine.set_process_memory(busy, 9000)
    machine.set_process_utilisation(busy, 55)
    machine.set_utilisation(0, 60)
    after = read(driver)[0]
    assert after.devices[0].memory == (ProcessMemory(busy, 9000, 55), ProcessMemory(idle, 512, 0))
    assert (before.utilisation, after.utilisation) == (0, 60)
    assert after == before


@pytest.mark.parametrize("code", [UNKNOWN, UNSUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION])
def test_a_reading_does_without_utilisation(boot, driver, code):
    machine = boot(WHOLE)
    pid = machine.start_process(machine.gpu_uuid(0))
    machine.trouble.fail("nvmlDeviceGetUtilizationRates", code)
    machine.trouble.fail("nvmlDeviceGetProcessUtilization", code)
    reading = read(driver)[0]
    assert (reading.error, reading.utilisation) == (None, None)
    assert reading.devices[0].memory == (ProcessMemory(pid, 512, None),)


@pytest.mark.parametrize("call", ["nvmlDeviceGetName", "nvmlDeviceGetComputeRunningProcesses"])
def test_no_old_figure_outlives_an_error(boot, driver, call):
    machine = boot(WHOLE)
    machine.start_process(machine.gpu_uuid(0))
    assert read(driver)[0].devices[0].memory
    machine.trouble.fail(call, UNKNOWN)
    assert read(driver)[0].devices[0].memory == ()
