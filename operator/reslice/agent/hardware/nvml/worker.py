"""One GPU's NVML calls, one after another and off the event loop. Any of them may hang."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import pynvml

from reslice.agent.background import BackgroundCall, in_thread
from reslice.agent.hardware.devices import UNANSWERED, Job, JobFailure, Reading, Xid
from reslice.agent.hardware.nvml.actuator import Actuator
from reslice.agent.hardware.nvml.calls import nvml
from reslice.agent.hardware.nvml.card import Card, RefusedError
from reslice.agent.hardware.nvml.descriptions import DescriptionWatch
from reslice.agent.hardware.nvml.links import WiringWatch
from reslice.agent.hardware.nvml.readiness import ComputeModeWatch, FabricWatch
from reslice.agent.hardware.nvml.xids import XidWatch

HUNG_SECONDS = 10
"""Under load, a real driver can take as long. So a GPU that has been slow is given longer."""
PASSING_SECONDS = 30
"""A GPU that stays unreadable for longer counts as lost, whatever the error."""
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


class GpuWorker:
    def __init__(
        self,
        index: int,
        is_selected: Callable[[int, str], bool],
        watch: XidWatch,
        wake: Callable[[], None],
        report: Callable[[list[Xid]], None],
        descriptions: DescriptionWatch | None = None,
    ) -> None:
        self.watch = watch
        self.wiring = WiringWatch()
        self.turn = asyncio.Lock()
        self.suspects_nvml = False
        """After a mode switch, an error or another process's change, NVML can go on describing
        the GPUs as they were."""
        self.reopening = False
        self.uuid: str | None = None
        """None until it is known. When NVML is reopened, the index may come to mean another GPU."""
        self._index = index
        self._is_selected = is_selected
        self._fabric, self._compute_modes = FabricWatch(index), ComputeModeWatch()
        self._descriptions = descriptions
        self._wake = wake
        self._report = report
        self._last = Reading(error=UNANSWERED)
        self._trusted_from = -math.inf
        self._durations = deque([0.0], maxlen=20)
        self._failing_since: float | None = None
        self._suspect_at = -math.inf
        self._reading: BackgroundCall | None = None
        self._working: BackgroundCall | None = None
        self._polling: asyncio.Task[None] | None = None
        self._job: Job | None = None
        """Set from a job's start until the GPU has been read again."""
        self._step = "read it"

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        calls = (call.task for call in (self._reading, self._working) if call)
        return [task for task in (*calls, self._polling) if task and not task.done()]

    @property
    def busy(self) -> bool:
        return any(task is not self._polling for task in self.tasks)

    @property
    def working(self) -> bool:
        return self._working is not None and not self._working.task.done()

    @property
    def waited(self) -> float:
        """For how long the current reading or step has lasted."""
        call = self._working or self._reading
        return time.monotonic() - call.moved_at if call and not call.is_over else 0

    @property
    def hung(self) -> bool:
        return self.busy and self.waited >= self._limit

    @property
    def _limit(self) -> float:
        slow = math.inf if self.reopening else 2 * max(self._durations)
        return max(HUNG_SECONDS, min(slow, 3 * HUNG_SECONDS))

    def forget(self, before: float) -> None:
        """Drop readings that began `before`, when another agent could still change the GPU."""
        self._trusted_from = before
        if self._last.begun_at < before:
            # With `gpu`, the next reading counts as a change from outside, and NVML is reopened.
            self._last = Reading(gpu=self._last.gpu, error=UNANSWERED, hidden=self._last.hidden)

    def poll(self) -> None:
        async def drain() -> None:
            async with self.turn:
                self._report(await in_thread(self.watch.drain))

        if self.watch.is_open and self._polling not in self.tasks:
            self._polling = asyncio.create_task(drain())

    def start(self, job: Job, uuid: str | None, failed: Callable[[JobFailure], None]) -> None:
        """`uuid` is that of the GPU for which the job is meant."""
        actuator = Actuator(job, self._index, uuid or self.uuid, self._begin)
        sets_mode = job.switch is not None or job.cancels

        async def work() -> bool:
            async with self.turn:
                if sets_mode:
                    # An open event set may block the reset that the switch needs.
                    self._report(await in_thread(self.watch.close))
                failure = await in_thread(actuator.run)
                self._step = "read it"
            self.suspects_nvml |= bool(failure) or sets_mode
            if failure:
                failed(failure)
            return True

        self._job, self._working = job, BackgroundCall(work, self._wake)

    async def read(self, patience: float, first_patience: float, *, paused: bool) -> Reading:
        """The newest reading. While a call lasts, that is the one from before it."""
        if self._working and self._working.is_over:
            self._working = None
        idle = not self._working and (self._reading is None or self._reading.is_over)
        if idle and (self._job or self._last.error or not paused):
            self._reading = BackgroundCall(self._refresh, self._wake)
            await self._reading.wait(patience)
        if self._reading and self._last.error == UNANSWERED:
            await self._reading.wait(first_patience - self.waited)
        if self.hung:
            cause = f"cannot {self._step}: NVML has not answered in {HUNG_SECONDS} s"
            return self.unreadable(cause, since=time.monotonic() - self.waited)
        return self._current

    def unreadable(self, cause: str, *, since: float | None = None, lost: bool = False) -> Reading:
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now if since is None else since
        # A passing fault must not pull devices from under the pods that are being bound.
        # What a job may have destroyed, though, is not offered again from an old reading.
        gone = lost or now - self._failing_since >= PASSING_SECONDS
        doomed = self._job.destroy if self._job else frozenset()
        kept = (d for d in self._last.devices if not gone and d.place.instance not in doomed)
        unmetered = tuple(replace(device, memory=()) for device in kept)
        self._last = replace(self._last, devices=unmetered, error=cause, utilisation=None)
        return self._current

    @property
    def _current(self) -> Reading:
        return replace(self._last, doomed=self._job.destroy) if self._job else self._last

    async def _refresh(self) -> bool:
        async with self.turn:
            before = self._current
            try:
                self._last, self._failing_since = await self._fresh_reading(), None
                if before.gpu and not self._job and self._last.layout != before.layout:
                    self.suspects_nvml = True
            except (pynvml.NVMLError, RefusedError) as error:
                self._note_failure(error)
            if not self._working:
                self._job = None
            return self._current != before

    async def _fresh_reading(self) -> Reading:
        while True:
            begun_at = time.monotonic()
            if self._reading:
                self._reading.moved_at = begun_at
            reading = await in_thread(self._read)
            self._durations.append(time.monotonic() - begun_at)
            if begun_at >= self._trusted_from:
                return replace(reading, begun_at=begun_at)

    def _note_failure(self, error: Exception) -> None:
        """Reopening NVML hides every GPU's XIDs meanwhile, so it is tried ever less often."""
        now, since = time.monotonic(), self._failing_since
        lost = isinstance(error, pynvml.NVMLError) and error.value in _LOST
        if not lost and (since is None or now >= self._suspect_at):
            self.suspects_nvml = True
            self._suspect_at = now + max(HUNG_SECONDS, 0 if since is None else 4 * (now - since))
        self.unreadable(f"NVML cannot read it: {error}", lost=lost)

    def _read(self) -> Reading:
        if self.uuid is None:
            self.uuid = nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(self._index))
        if not self._is_selected(self._index, self.uuid):
            self.wiring = WiringWatch()
            return Reading(hidden=self.uuid)
        self.watch.open()
        card = Card(self._index)
        reading = self.wiring.complete(card.read())
        if self._descriptions:
            reading = self._descriptions.complete(reading, card)
        return self._compute_modes.complete(self._fabric.complete(reading))

    def _begin(self, step: str) -> None:
        self._step = step
        if self._working:
            self._working.moved_at = time.monotonic()
