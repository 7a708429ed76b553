"""The agent's metrics about its driver: calls, errors, waits and the health of each GPU."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import pynvml
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reslice.agent.answers import ABSENT
from reslice.agent.devices import Reading
from reslice.agent.driver import Driver
from reslice.kube.metrics import labelled, zeros
from reslice.model.faults import Fault

_CHANGES = {
    "nvmlDeviceSetMigMode": "set_mig_mode",
    "nvmlDeviceCreateGpuInstanceWithPlacement": "create_instance",
    "nvmlGpuInstanceDestroy": "destroy_instance",
    "nvmlGpuInstanceCreateComputeInstance": "create_compute_instance",
    "nvmlComputeInstanceDestroy": "destroy_compute_instance",
}
_QUERY = "query"
"""One label for some forty functions: each would be a series on every node."""
_ANSWERS = (
    *ABSENT,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_INSUFFICIENT_SIZE,
    pynvml.NVML_ERROR_TIMEOUT,
)
"""How a sound driver says no such thing, bring a larger buffer, or no event yet."""

_log = logging.getLogger(__name__)
# NVML is one per process, and so are its counts.
_calls = zeros([_QUERY, *_CHANGES.values()])
_errors = zeros(_calls)
_counting = threading.Lock()


@cache
def count_nvml_calls() -> None:
    """From now on. pynvml fetches every C function through one look-up, which is wrapped here."""
    look_up = getattr(pynvml, "_nvmlGetFunctionPointer", None)
    if look_up is None:
        _log.warning("NVML calls cannot be counted with this release of nvidia-ml-py")
        return

    def counting_look_up(name: str) -> Any:
        function = look_up(name)
        # The only one that returns no status. pynvml sets its result type on the object itself.
        return function if name == "nvmlErrorString" else counted(name, function)

    pynvml._nvmlGetFunctionPointer = counting_look_up


def counted(name: str, function: Callable[..., int]) -> Callable[..., int]:
    call = _CHANGES.get(name, _QUERY)

    def call_and_count(*arguments: object) -> int:
        status = function(*arguments)
        is_answer = not status or (call == _QUERY and status in _ANSWERS)
        with _counting:
            _calls[call] += 1
            _errors[call] += not is_answer
        return status

    return call_and_count


class DriverMetrics(Collector):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._healthy: dict[str, bool] = {}

    def note(self, readings: Mapping[int, Reading], faults: Iterable[Fault]) -> None:
        faulty = {fault.gpu for fault in faults}
        self._healthy = {str(g): not (r.error or g in faulty) for g, r in readings.items()}

    def collect(self) -> Iterator[Metric]:
        text = "NVML calls that have returned."
        yield labelled(CounterMetricFamily, "reslice_nvml_calls", text, "call", _calls)
        text = "NVML calls that have failed."
        yield labelled(CounterMetricFamily, "reslice_nvml_errors", text, "call", _errors)
        text = "For how long the slowest GPU's current reading or change has lasted."
        yield GaugeMetricFamily("reslice_nvml_wait_seconds", text, self._driver.longest_wait)
        text = "1 if a GPU can be read, and neither it nor one of its instances has a fault."
        yield labelled(GaugeMetricFamily, "reslice_gpu_healthy", text, "gpu", self._healthy)
