"""The node's GPUs for the event loop: each in its own worker, so that none waits for another."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pynvml
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from reslice.agent.background import BackgroundCall, in_thread
from reslice.agent.hardware import DriverError, LibraryReplacedError
from reslice.agent.hardware.devices import Job, JobFailure, Reading, Xid
from reslice.agent.hardware.indices import Indices, indexed, updated
from reslice.agent.hardware.nvml.calls import if_answered, nvml
from reslice.agent.hardware.nvml.descriptions import DescriptionWatch
from reslice.agent.hardware.nvml.links import Paths, link_scores
from reslice.agent.hardware.nvml.worker import HUNG_SECONDS, GpuWorker
from reslice.agent.hardware.nvml.xids import XidWatch
from reslice.agent.hardware.selection import EVERY_GPU, Selection
from reslice.kube.serving import labelled
from reslice.model.text import listed

PATIENCE_SECONDS = 0.5
"""For how long a pass waits for a GPU, before it goes on with the last reading."""
FIRST_PATIENCE_SECONDS = 3
"""For how long serving is put off for a GPU that has not answered yet."""
POLL_SECONDS = 0.5
DISPLAY_ADAPTERS = ("DGX Display", "NVIDIA DGX Display")
"""NVML counts the card that drives a DGX Station's monitor. NVIDIA's plugin does not offer it."""
MISMATCH = (
    "its library and its kernel module are of different versions, "
    "as after an upgrade that awaits a reboot"
)
_MAPS = Path("/proc/self/maps")

_log = logging.getLogger(__name__)


class Driver:
    """Implements `Hardware`."""

    def __init__(
        self,
        load: Callable[[], None],
        wake: Callable[[], None],
        selection: Selection = EVERY_GPU,
        describing_from: Path | None = None,
    ) -> None:
        """`load` is called before each nvmlInit, off the event loop. It may raise OSError.

        With `describing_from`, which holds the kernel's sys/, each reading has a description.
        """
        self._describing_from = describing_from
        self.xids: list[Xid] = []
        self.failures: list[JobFailure] = []
        self.hidden: frozenset[int] = frozenset()
        self.version: str | None = None
        self.indices: Indices = {}
        self._last: dict[int, Reading] = {}
        self._selection = selection
        self._unmatched: list[str] = []
        self._load = load
        self._opener = Opener()
        self._replaced: LibraryReplacedError | None = None
        self._wake = wake
        self._workers: list[GpuWorker] = []
        self._handles: dict[int | None, int] = {}
        self._counting: BackgroundCall | None = None
        self._paths = Paths()
        self._tracing: BackgroundCall | None = None
        self._count = 0
        self._error: str | None = None
        self._open = False

    @property
    def is_open(self) -> bool:
        return self._open

    @property
    def busy(self) -> bool:
        return any(worker.busy for worker in self._workers)

    @property
    def working(self) -> bool:
        return any(worker.working for worker in self._workers)

    @property
    def longest_wait(self) -> float:
        return max((worker.waited for worker in self._workers), default=0)

    def forget(self, before: float) -> None:
        for worker in self._workers:
            worker.forget(before)

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                for worker in self._workers:
                    worker.poll()
        finally:
            for task in (task for worker in self._workers for task in worker.tasks):
                task.cancel()
            for call in filter(None, (self._counting, self._tracing)):
                call.task.cancel()

    async def read(self, *, thorough: bool = False) -> dict[int, Reading]:
        known = len(self._workers)
        if self._counting is None or self._counting.is_over:
            self._counting = BackgroundCall(self._recount, self._wake)
            await self._counting.wait(PATIENCE_SECONDS if known else HUNG_SECONDS)
        if self._replaced:
            raise LibraryReplacedError(f"ending, to load the new NVIDIA driver: {self._replaced}")
        if not known and (self._error or not self._count):
            raise DriverError(self._error or f"NVML has not answered in {HUNG_SECONDS} s")
        if self._error:
            return self._linked([worker.unreadable(self._error) for worker in self._workers])
        for index in range(known, self._count):
            watch = XidWatch(index, self._handles)
            root = self._describing_from
            descriptions = DescriptionWatch(index, root) if root else None
            worker = GpuWorker(index, self._selects, watch, self._wake, self._report, descriptions)
            self._workers.append(worker)
        workers = self._workers[: self._count]
        first = HUNG_SECONDS if thorough else FIRST_PATIENCE_SECONDS
        # Slow readings would overlap for ever, and leave no moment to reopen NVML.
        paused = any(worker.suspects_nvml for worker in workers) and any(
            worker.busy and not worker.working and not worker.hung for worker in workers
        )
        reads = (worker.read(PATIENCE_SECONDS, first, paused=paused) for worker in workers)
        readings = await asyncio.gather(*reads)
        await self._trace_paths(readings)
        return self._linked(readings)

    async def close(self) -> None:
        """Does nothing while a call is under way."""
        if self._open and (self._counting is None or self._counting.is_over):
            self._counting = BackgroundCall(self._let_go, self._wake)
            await self._counting.wait(FIRST_PATIENCE_SECONDS)

    def start(self, job: Job) -> None:
        if reading := self._last.get(job.gpu):
            self._workers[reading.nvml_index].start(job, reading.uuid, self.failures.append)

    def collect(self) -> Iterator[Metric]:
        """For Prometheus."""
        text = "NVML calls that have returned."
        yield labelled(CounterMetricFamily, "reslice_nvml_calls", text, "call", nvml.calls)
        text = "NVML calls that have failed."
        yield labelled(CounterMetricFamily, "reslice_nvml_errors", text, "call", nvml.errors)
        text = "For how long the slowest GPU's current reading or change has lasted."
        yield GaugeMetricFamily("reslice_nvml_wait_seconds", text, self.longest_wait)

    @property
    def _is_tracing(self) -> bool:
        return self._tracing is not None and not self._tracing.is_over

    async def _trace_paths(self, readings: list[Reading]) -> None:
        if self._is_tracing or any(worker.reopening for worker in self._workers):
            return
        sound = [r.gpu for r in readings if r.gpu and not r.error and r.doomed is None]
        if pairs := self._paths.due(sound):
            trace = partial(self._paths.trace, pairs)
            self._tracing = BackgroundCall(lambda: in_thread(trace), self._wake)
            await self._tracing.wait(PATIENCE_SECONDS)

    def _linked(self, readings: list[Reading]) -> dict[int, Reading]:
        wirings = [worker.wiring.known for worker in self._workers[: len(readings)]]
        rows = link_scores(wirings, self._paths.scores)
        linked = [
            replace(reading, gpu=replace(reading.gpu, links=row)) if reading.gpu else reading
            for reading, row in zip(readings, rows, strict=True)
        ]
        self._last = indexed(linked, self.indices)
        self.indices = updated(self.indices, {r.uuid: i for i, r in self._last.items() if r.uuid})
        self.hidden = self._selection.hidden(self._last)
        self._note_unmatched()
        return {
            index: reading
            for index, reading in self._last.items()
            if index not in self.hidden
            and not (reading.gpu and reading.gpu.model in DISPLAY_ADAPTERS)
        }

    def _selects(self, nvml_index: int, uuid: str) -> bool:
        return self._selection.has(self.indices.get(uuid, nvml_index), uuid)

    def _note_unmatched(self) -> None:
        """No error: one list may serve nodes that differ."""
        if all(reading.uuid for reading in self._last.values()):
            unmatched = self._selection.unmatched(self._last)
            if unmatched and unmatched != self._unmatched:
                _log.warning("--gpus names %s, which this node does not have", listed(unmatched, 8))
            self._unmatched = unmatched

    def _report(self, xids: list[Xid]) -> None:
        indices = {reading.nvml_index: index for index, reading in self._last.items()}
        for xid in xids:
            gpu = indices.get(xid.gpu, xid.gpu)
            fields = {"gpu": gpu, "reason": "Xid"}
            _log.warning("GPU %d reports XID %d", gpu, xid.number, extra=fields)
            self.xids.append(xid._replace(uuid=self._workers[xid.gpu].uuid))
            self._wake()

    async def _recount(self) -> bool:
        before = self._count, self._error
        try:
            if (
                self._error
                or not self._open
                or any(worker.suspects_nvml for worker in self._workers)
            ):
                await self._reopen()
            self._count = await in_thread(nvml.nvmlDeviceGetCount)
            self._error = None if self._count else "the NVIDIA driver finds no GPU"
        except LibraryReplacedError as error:
            self._replaced = error
            return True
        except (pynvml.NVMLError, OSError) as error:
            self._error = f"cannot use the NVIDIA driver: {error}"
        return (self._count, self._error) != before

    async def _let_go(self) -> bool:
        await self._reopen(only_close=True)
        return False

    async def _reopen(self, *, only_close: bool = False) -> None:
        """Does nothing while a call is under way, whose handles would become invalid."""
        if not self.busy and (polls := [task for worker in self._workers for task in worker.tasks]):
            await asyncio.wait(polls, timeout=PATIENCE_SECONDS)
        if self._is_tracing:
            return
        if any(worker.tasks for worker in self._workers):
            return
        async with contextlib.AsyncExitStack() as turns:
            for worker in self._workers:
                await turns.enter_async_context(worker.turn)
                worker.suspects_nvml, worker.reopening = False, True
                turns.callback(setattr, worker, "reopening", False)
            self._report(await in_thread(self._close))
            for worker in self._workers:
                worker.uuid = None
            if not only_close:
                await in_thread(self._initialize)

    def _close(self) -> list[Xid]:
        xids = [xid for worker in self._workers for xid in worker.watch.close()]
        if self._open:
            self._open = False
            with contextlib.suppress(pynvml.NVMLError):
                nvml.nvmlShutdown()
        return xids

    def _initialize(self) -> None:
        self._load()
        self._opener.open()
        self._open = True
        self.version = if_answered(nvml.nvmlSystemGetDriverVersion) or self.version


class Opener:
    """Calls nvmlInit, and judges whether a restart could cure a mismatch of versions.

    A process cannot swap a library that it has loaded, so after an upgrade the agent must end.

    A host's packages can be newer than its loaded module for weeks. A new agent gets the same
    error there, and must stay to report it. So a mismatch ends the agent only if something has
    changed since the library first answered: the answer, or the library's file.
    """

    def __init__(self) -> None:
        self._first: tuple[bool, set[str]] | None = None

    def open(self) -> None:
        """Blocks. Raises LibraryReplacedError if a restart may help, else NVMLError or OSError."""
        try:
            nvml.nvmlInit()
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                raise
            if error.value != pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
                self._first = self._first or (False, set())
                raise
            now = True, loaded_files()
            self._first = self._first or now
            if now != self._first:
                raise LibraryReplacedError("the loaded NVML no longer fits its module") from error
            raise OSError(MISMATCH) from error
        self._first = False, set()


def loaded_files() -> set[str]:
    """The paths of this process's NVML. The kernel adds "(deleted)" to one that was replaced."""
    try:
        lines = _MAPS.read_text(errors="replace").splitlines()
    except OSError:
        return set()
    return {line.split(maxsplit=5)[-1] for line in lines if "/libnvidia-ml.so" in line}
