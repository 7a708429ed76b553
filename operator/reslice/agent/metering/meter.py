"""Metering's own loop: attribute, sum, tell, enforce. The agent's passes only hand it samples."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from signal import Signals
from typing import NamedTuple

from reslice.agent.background import in_thread
from reslice.agent.hardware.devices import Reading
from reslice.agent.metering.accounts import (
    Charge,
    MemoryUse,
    device_samples,
    limits_of,
    memory_use,
    running_in,
)
from reslice.agent.metering.dcgm import Reloader
from reslice.agent.metering.enforcement import (
    EXCEEDED,
    KILLED,
    Excess,
    Excesses,
    PodNotices,
    Sent,
    excesses,
    signals_due,
)
from reslice.agent.metering.exporter import Exporter
from reslice.agent.metering.processes import ForeignNamespaceError, Sighting, pin, send, sight
from reslice.agent.state.usage import Allowance
from reslice.kube.api import Api
from reslice.kube.events import EventRecorder
from reslice.kube.kubeconfig import uses_pod_account
from reslice.model.records import Json

_log = logging.getLogger(__name__)


class Sample(NamedTuple):
    readings: Mapping[int, Reading]
    pods: Sequence[Json]
    allowances: Sequence[Allowance]


class Meter:
    def __init__(
        self, api: Api, node: str, address: str | None = None, *, reloads_dcgm: bool = True
    ) -> None:
        self.exporter = Exporter()
        self._address = address
        # Outside a pod, the agent may not even run on the node whose pods it reads.
        self._reloader = Reloader() if reloads_dcgm and uses_pod_account() else None
        self._sample = Sample({}, (), ())
        self._sampled = asyncio.Event()
        self._excesses: Excesses = {}
        self._exceeded, self._killed = PodNotices(EXCEEDED), PodNotices(KILLED)
        # An EventRecorder holds one notice for each pod.
        self._recorders = {b: EventRecorder(api, node) for b in (self._exceeded, self._killed)}
        self._complaints: dict[str, str] = {}

    def note(
        self,
        readings: Mapping[int, Reading],
        pods: Sequence[Json],
        allowances: Callable[[], Sequence[Allowance]],
    ) -> None:
        """Neither waits nor raises."""
        try:
            self._sample = Sample(dict(readings), pods, allowances())
        except Exception as error:
            self._sample = Sample(dict(readings), pods, ())
            self._complain("Cannot determine the allowances", error)
        self._sampled.set()
        if self._reloader:
            self._reloader.note(readings, pods)

    async def run(self) -> None:
        tasks = [asyncio.create_task(recorder.run()) for recorder in self._recorders.values()]
        if self._reloader:
            tasks.append(asyncio.create_task(self._reloader.run()))
        if self._address:
            tasks.append(asyncio.create_task(self.exporter.serve(self._address)))
        try:
            while True:
                await self._sampled.wait()
                await self.measure()
        finally:
            for task in tasks:
                task.cancel()

    async def measure(self) -> None:
        """One round, on the latest sample."""
        self._sampled.clear()
        try:
            use = self.exporter.use = await self._memory_use(self._sample)
            self._excesses = excesses(self._excesses, use.accounts, time.monotonic())
            for excess in list(self._excesses.values()):
                self._exceeded.note_excess(excess, time.monotonic())
                await self._enforce(excess)
        except Exception as error:
            self._excesses = {}
            self._complain("Cannot meter the GPUs", error)
        for kind, recorder in self._recorders.items():
            recorder.record(kind.notices(time.monotonic()))

    async def _memory_use(self, sample: Sample) -> MemoryUse:
        devices = device_samples(sample.readings.values())
        containers = [container for pod in sample.pods for container in running_in(pod)]
        pids = {figure.pid for device in devices for figure in device.figures or ()}
        identifiable = any(container.origin.container_id for container in containers)
        sightings = await self._sight(pids) if pids and identifiable else {}
        return memory_use(devices, sightings, containers, limits_of(sample.pods, sample.allowances))

    async def _sight(self, pids: Iterable[int]) -> dict[int, Sighting]:
        try:
            return await in_thread(partial(sight, pids))
        except ForeignNamespaceError as error:
            self._complain("No GPU process is attributed to a container, or ended", error)
            return {}

    async def _enforce(self, excess: Excess) -> None:
        sent = {p: last for other in self._excesses.values() for p, last in other.sent.items()}
        for charge, signal in signals_due(excess, sent):
            try:
                with await in_thread(partial(pin, charge.sighting.process)) as pidfd:
                    # /proc can keep a thread waiting, while the reading ages or a policy changes.
                    if self._sampled.is_set():
                        return
                    if not excess.account.device.is_fresh(time.monotonic()):
                        return
                    send(pidfd, signal)
            except ProcessLookupError:
                continue  # It has ended by itself, which frees as much.
            except OSError as error:
                # No fallback on kill(2), which could hit the heir of a PID.
                self._exceeded.note_failure(excess, error, time.monotonic())
                return
            self._record(excess, charge, signal)

    def _record(self, excess: Excess, charge: Charge, signal: Signals) -> None:
        now, account, process = time.monotonic(), excess.account, charge.sighting.process
        sent = {**self._excesses[account.key].sent, process: Sent(signal, now)}
        self._excesses[account.key] = replace(excess, sent=sent)
        self.exporter.signals[signal] += 1
        self._killed.note_signal(excess, signal, now)
        pod, name, _ = account.container
        culprit = f"process {process.pid} of {pod.namespace}/{pod.name}, container {name}"
        fields = {"pod": f"{pod.namespace}/{pod.name}", "gpu": account.device.place.gpu}
        words = signal.name, culprit, charge.mib
        _log.warning("Sent %s to %s, which holds %d MiB", *words, extra=fields)

    def _complain(self, consequence: str, error: Exception) -> None:
        """Once, and not at every pass."""
        if self._complaints.get(consequence) != repr(error):
            unforeseen = not isinstance(error, ForeignNamespaceError)
            _log.warning("%s: %s", consequence, error, exc_info=unforeseen)
        self._complaints[consequence] = repr(error)
