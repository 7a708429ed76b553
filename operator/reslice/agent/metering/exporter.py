"""The agent's Prometheus endpoint."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from signal import Signals

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reslice.agent.hardware.devices import Reading
from reslice.agent.metering.accounts import Account, DeviceSample, MemoryUse
from reslice.kube.serving import labelled, serve_metrics
from reslice.model.faults import Fault

_DEVICE = ("gpu", "uuid")
_CONTAINER = ("namespace", "pod", "container", "resource", *_DEVICE)


class Exporter(Collector):
    """Each scrape is made from the latest figures, so no series outlives its container."""

    def __init__(self) -> None:
        self.use = MemoryUse()
        self.signals = Counter({Signals.SIGTERM: 0, Signals.SIGKILL: 0})
        self._healthy: dict[str, bool] = {}
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def note_health(self, readings: Mapping[int, Reading], faults: Iterable[Fault]) -> None:
        faulty = {fault.gpu for fault in faults}
        self._healthy = {str(g): not (r.error or g in faulty) for g, r in readings.items()}

    def render(self) -> bytes:
        return generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        now = time.monotonic()
        yield from _of_containers(self.use, now)
        yield from _of_devices(self.use, now)
        kills = CounterMetricFamily(
            "reslice_gpu_process_kills",
            "Signals sent to processes of containers above their allowance.",
            labels=["signal"],
        )
        for signal, count in self.signals.items():
            kills.add_metric([signal.name], count)
        yield kills
        text = "1 if a GPU can be read, and neither it nor one of its instances has a fault."
        yield labelled(GaugeMetricFamily, "reslice_gpu_healthy", text, "gpu", self._healthy)

    async def serve(self, address: str) -> None:
        async def render() -> bytes:
            return self.render()

        await serve_metrics(address, render)


def _of_containers(use: MemoryUse, now: float) -> Iterator[Metric]:
    memory = GaugeMetricFamily(
        "reslice_container_gpu_memory_bytes",
        "Memory that a container's processes hold on a device.",
        labels=_CONTAINER,
    )
    allowance = GaugeMetricFamily(
        "reslice_container_gpu_memory_allowance_bytes",
        "Memory that a container may hold on a shared device.",
        labels=_CONTAINER,
    )
    utilisation = GaugeMetricFamily(
        "reslice_container_gpu_utilization_ratio",
        "Part of the multiprocessors' time that a container's processes use. Not under MIG.",
        labels=_CONTAINER,
    )
    for account in use.accounts:
        labels, figures = _container_labels(account), [c.figure for c in account.charges]
        if account.limit:
            allowance.add_metric(labels, account.limit.mib << 20)
        if not account.device.is_fresh(now):
            continue
        if not figures or any(figure.mib is not None for figure in figures):
            memory.add_metric(labels, account.mib << 20)
        if percents := [f.utilisation for f in figures if f.utilisation is not None]:
            utilisation.add_metric(labels, min(sum(percents), 100) / 100)
    yield from (memory, allowance, utilisation)


def _of_devices(use: MemoryUse, now: float) -> Iterator[Metric]:
    unattributed = GaugeMetricFamily(
        "reslice_gpu_unattributed_memory_bytes",
        "Memory of a device's processes that belong to no known container.",
        labels=_DEVICE,
    )
    utilisation = GaugeMetricFamily(
        "reslice_gpu_utilization_ratio",
        "Part of the time in which a GPU ran a kernel. Not under MIG.",
        labels=_DEVICE,
    )
    for device, mib in use.unattributed:
        if device.is_fresh(now):
            unattributed.add_metric(_device_labels(device), mib << 20)
            if device.utilisation is not None:
                utilisation.add_metric(_device_labels(device), device.utilisation / 100)
    yield from (unattributed, utilisation)


def _device_labels(device: DeviceSample) -> list[str]:
    return [str(device.place.gpu), device.uuid]


def _container_labels(account: Account) -> list[str]:
    pod, name, _ = account.container
    resource = (account.limit or account.device).resource
    return [pod.namespace or "", pod.name, name, resource, *_device_labels(account.device)]
