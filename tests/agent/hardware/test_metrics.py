import re
from pathlib import Path

import pynvml
import pytest

from reslice.agent.hardware.devices import Reading
from reslice.agent.hardware.nvml import calls
from reslice.agent.hardware.nvml.calls import if_answered
from reslice.agent.hardware.nvml.driver import Driver
from reslice.agent.metering.exporter import Exporter
from reslice.model.faults import Fault


def values(metrics, name):
    samples = (sample for family in metrics.collect() for sample in family.samples)
    return {" ".join(s.labels.values()): s.value for s in samples if s.name == f"reslice_{name}"}


@pytest.fixture
def metrics():
    return Driver(lambda: None, lambda: None)


@pytest.mark.parametrize(
    ("function", "status", "call", "errors"),
    [
        ("nvmlDeviceGetName", pynvml.NVML_SUCCESS, "query", 0),
        ("nvmlDeviceGetName", pynvml.NVML_ERROR_GPU_IS_LOST, "query", 1),
        ("nvmlDeviceGetMigMode", pynvml.NVML_ERROR_NOT_SUPPORTED, "query", 0),
        ("nvmlEventSetWait_v2", pynvml.NVML_ERROR_TIMEOUT, "query", 0),
        ("nvmlDeviceSetMigMode", pynvml.NVML_ERROR_NOT_SUPPORTED, "set_mig_mode", 1),
        ("nvmlGpuInstanceDestroy", pynvml.NVML_SUCCESS, "destroy_instance", 0),
    ],
)
def test_a_refused_change_is_an_error_and_a_routine_no_is_not(
    metrics, monkeypatch, function, status, call, errors
):
    def answer():
        if status:
            raise pynvml.NVMLError(status)
        return "an answer"

    monkeypatch.setattr(pynvml, function, answer)
    expected = [values(metrics, f"nvml_{name}_total") for name in ("calls", "errors")]
    expected[0][call] += 1
    expected[1][call] += errors
    assert if_answered(getattr(calls.nvml, function)) == (None if status else "an answer")
    assert [values(metrics, f"nvml_{name}_total") for name in ("calls", "errors")] == expected


def test_no_call_goes_past_the_count():
    sources = (path.read_text() for path in Path(calls.__file__).parents[1].rglob("*.py"))
    names = {name for source in sources for name in re.findall(r"pynvml[.](nvml\w+)", source)}
    assert [name for name in names if callable(getattr(pynvml, name))] == []


def test_a_gpu_is_unhealthy_while_it_is_unreadable_or_has_a_fault():
    metrics = Exporter()
    readings = {0: Reading(), 1: Reading(error="lost"), 2: Reading()}
    metrics.note_health(readings, [Fault(gpu=2, uuid="GPU-2", instance="1g.10gb@0", xid=94)])
    assert values(metrics, "gpu_healthy") == {"0": 1, "1": 0, "2": 0}
    metrics.note_health({0: Reading(), 1: Reading()}, [])
    assert values(metrics, "gpu_healthy") == {"0": 1, "1": 1}
