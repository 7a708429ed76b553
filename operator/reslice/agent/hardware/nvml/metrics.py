"""The agent's metrics about its driver: calls, errors, waits and the health of each GPU."""

from collections.abc import Iterable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reslice.agent.hardware.devices import Reading
from reslice.agent.hardware.nvml.calls import nvml
from reslice.agent.hardware.nvml.driver import Driver
from reslice.kube.serving import labelled
from reslice.model.faults import Fault


class DriverMetrics(Collector):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._healthy: dict[str, bool] = {}

    def note(self, readings: Mapping[int, Reading], faults: Iterable[Fault]) -> None:
        faulty = {fault.gpu for fault in faults}
        self._healthy = {str(g): not (r.error or g in faulty) for g, r in readings.items()}

    def collect(self) -> Iterator[Metric]:
        text = "NVML calls that have returned."
        yield labelled(CounterMetricFamily, "reslice_nvml_calls", text, "call", nvml.calls)
        text = "NVML calls that have failed."
        yield labelled(CounterMetricFamily, "reslice_nvml_errors", text, "call", nvml.errors)
        text = "For how long the slowest GPU's current reading or change has lasted."
        yield GaugeMetricFamily("reslice_nvml_wait_seconds", text, self._driver.longest_wait)
        text = "1 if a GPU can be read, and neither it nor one of its instances has a fault."
        yield labelled(GaugeMetricFamily, "reslice_gpu_healthy", text, "gpu", self._healthy)
