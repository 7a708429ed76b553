"""One GPU's NVML calls, one after another and off the event loop. Any of them may hang."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TypeVar

import pynvml

from reslice.agent.devices import CANCELLING, Reading
from reslice.agent.links import WiringWatch
from reslice.agent.nvml import Card, RefusedError
from reslice.agent.work import Job
from reslice.agent.xids import Xid, XidWatch
from reslice.model.layouts import WHOLE, Instance, in_order

HUNG_SECONDS = 10
"""Under load, a real driver can take as long. So a GPU that has been slow is given longer."""
PASSING_SECONDS = 30
"""A GPU that stays unreadable for longer counts as lost, whatever the error."""
_UNANSWERED = "NVML has not answered yet"
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


async def in_thread(function: Callable[[], _T]) -> _T:
    """Not in an executor, whose threads would keep the process from ending while one hangs."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Callable[[], _T]] = loop.create_future()

    def deliver(outcome: Callable[[], _T]) -> None:
        if not future.cancelled():
            future.set_result(outcome)

    def run() -> None:
        outcome: Future[_T] = Future()
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(deliver, outcome.result)

    threading.Thread(target=run, daemon=True).start()
    return (await future)()


class Errand:
    """Work that a pass waits for only briefly. It returns whether it has found any news.

    Only late news wakes the loop, or slow readings would set each other off for ever.
    """

    def __init__(self, work: Callable[[], Awaitable[bool]], wake: Callable[[], None]) -> None:
        async def run() -> None:
            if await work() and not self._awaited:
                wake()

        self.task = asyncio.create_task(run())
        self.moved_at = time.monotonic()
        self._awaited = False

    @property
    def is_over(self) -> bool:
        if self.task.done():
            self.task.result()
        return self.task.done()

    async def wait(self, seconds: float) -> None:
        self._awaited = True
        await asyncio.wait([self.task], timeout=seconds)
        self._awaited = False


class Lane:
    def __init__(
        self,
        index: int,
        watch: XidWatch,
        wake: Callable[[], None],
        report: Callable[[list[Xid]], None],
    ) -> None:
        self.watch = watch
        self.wiring = WiringWatch()
        self.turn = asyncio.Lock()
        self.suspects_nvml = False
        """After a mode switch, an error or another process's change, NVML can go on describing
        the GPUs as they were."""
        self.reopening = False
        self._index = index
        self._wake = wake
        self._report = report
        self._last = Reading(error=_UNANSWERED)
        self._trusted_from = -math.inf
        self._durations = deque([0.0], maxlen=20)
        self._failing_since: float | None = None
        self._suspect_at = -math.inf
        self._reading: Errand | None = None
        self._working: Errand | None = None
        self._polling: asyncio.Task[None] | None = None
        self._job: Job | None = None
        """From its start until the GPU has been read again."""
        self._step = "read it"

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        errands = (errand.task for errand in (self._reading, self._working) if errand)
        return [task for task in (*errands, self._polling) if task and not task.done()]

    @property
    def busy(self) -> bool:
        return any(task is not self._polling for task in self.tasks)

    @property
    def working(self) -> bool:
        return self._working is not None and not self._working.task.done()

    @property
    def waited(self) -> float:
        """For how long the current reading or step has lasted."""
        errand = self._working or self._reading
        return time.monotonic() - errand.moved_at if errand and not errand.is_over else 0

    @property
    def hung(self) -> bool:
        return self.busy and self.waited >= self._limit

    @property
    def _limit(self) -> float:
        slow = math.inf if self.reopening else 2 * max(self._durations)
        return max(HUNG_SECONDS, min(slow, 3 * HUNG_SECONDS))

    def forget(self, before: float) -> None:
        """Until then, another agent could change the GPU."""
        self._trusted_from = before
        if self._last.begun_at < before:
            # With `gpu`, the next reading counts as a change from outside, and NVML is reopened.
            self._last = Reading(gpu=self._last.gpu, error=_UNANSWERED)

    def poll(self) -> None:
        async def drain() -> None:
            async with self.turn:
                self._report(await in_thread(self.watch.drain))

        if self.watch.is_open and self._polling not in self.tasks:
            self._polling = asyncio.create_task(drain())

    def start(self, job: Job, failed: Callable[[str], None]) -> None:
        sets_mode = job.switch is not None or job.cancels

        async def work() -> bool:
            async with self.turn:
                if sets_mode:
                    # An open event set may block the reset that the switch needs.
                    self._report(await in_thread(self.watch.close))
                cause = await in_thread(partial(self._perform, job))
                self._step = "read it"
            self.suspects_nvml |= bool(cause) or sets_mode
            if cause:
                failed(cause)
            return True

        self._job, self._working = job, Errand(work, self._wake)

    async def read(self, patience: float, first_patience: float, *, paused: bool) -> Reading:
        """The newest reading. While a call lasts, that is the one from before it."""
        if self._working and self._working.is_over:
            self._working = None
        idle = not self._working and (self._reading is None or self._reading.is_over)
        if idle and (self._job or self._last.error or not paused):
            self._reading = Errand(self._refresh, self._wake)
            await self._reading.wait(patience)
        if self._reading and self._last.error == _UNANSWERED:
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
        # What a job may have destroyed, though, must never be offered again on hearsay.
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
        self.watch.open()
        return self.wiring.complete(Card(self._index).read())

    def _perform(self, job: Job) -> str | None:
        """Returns why the job fell short, if it did. The next reading shows how far it got."""
        try:
            self._begin("open it")
            card = Card(self._index)
            switch = "turn MIG on" if job.switch else "turn MIG off"
            if job.switch is False:
                # No slice is given up for a switch that a process in another would stop.
                self._begin(switch)
                card.require_idle()
            for instance in in_order(job.destroy - job.target - {WHOLE}):
                self._begin(f"destroy {instance}")
                card.destroy(instance)
                self._tell("Destroyed", f"destroyed {instance}")
            if job.switch is not None:
                self._begin(switch)
                card.set_mig(job.switch)
                self._tell("ModeSwitched", "MIG is now on" if job.switch else "MIG is now off")
                return None
            uncancelled = self._cancel(card) if job.cancels else None
            card = Card(self._index) if job.cancels else card  # A reset would end its handles.
        except (pynvml.NVMLError, RefusedError) as error:
            return f"cannot {self._step}: {error}"
        # One placement that keeps failing must not keep the others' pods waiting.
        causes = [self._create(card, instance) for instance in in_order(job.create)]
        return next(filter(None, causes), uncancelled)

    def _cancel(self, card: Card) -> str | None:
        done = "cancelled the pending switch"
        return self._attempt(CANCELLING, card.cancel_switch, "SwitchCancelled", done)

    def _create(self, card: Card, instance: Instance) -> str | None:
        create = partial(card.create, instance)
        return self._attempt(f"create {instance}", create, "Created", f"created {instance}")

    def _attempt(self, step: str, change: Callable[[], None], reason: str, done: str) -> str | None:
        self._begin(step)
        try:
            change()
        except (pynvml.NVMLError, RefusedError) as error:
            return f"cannot {step}: {error}"
        self._tell(reason, done)
        return None

    def _tell(self, reason: str, done: str) -> None:
        _log.info("GPU %d: %s", self._index, done, extra={"gpu": self._index, "reason": reason})

    def _begin(self, step: str) -> None:
        self._step = step
        if self._working:
            self._working.moved_at = time.monotonic()
