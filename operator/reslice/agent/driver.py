"""The node's GPUs for the event loop: each NVML job runs in a thread, the GPUs side by side."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import pynvml

from reslice.agent.devices import Reading
from reslice.agent.driver_root import load_library
from reslice.agent.nvml import Card, RefusedError
from reslice.agent.work import Job
from reslice.model.hardware import MAX_GPUS
from reslice.model.layouts import WHOLE, in_order

PASSING_SECONDS = 30
"""A GPU that stays unreadable for longer counts as lost, whatever the error."""
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


class DriverError(Exception):
    pass


class Driver:
    """`read` and `perform` must not overlap: `read` may reopen NVML."""

    def __init__(self, driver_root: Path | None = None) -> None:
        self._root = driver_root
        self._threads = ThreadPoolExecutor(MAX_GPUS, "nvml")
        self._open = False
        self._stale = False
        self._readings: dict[int, Reading] = {}
        self._failing_since: dict[int, float] = {}

    async def read(self) -> dict[int, Reading]:
        """Raises DriverError only until the GPUs have been seen. After that, each has an error."""
        try:
            count = await self._in_thread(self._count)
        except DriverError as error:
            if not self._readings:
                raise
            readings = [self._unreadable(index, str(error), lost=False) for index in self._readings]
        else:
            readings = await asyncio.gather(*(self._in_thread(self._read, i) for i in range(count)))
        self._readings = dict(enumerate(readings))
        return dict(self._readings)

    async def perform(self, job: Job) -> str | None:
        """Returns why the job stopped short, if it did. The next reading shows how far it got."""
        # Should that reading fail, this one stands in, and must not offer what is gone.
        last = self._readings[job.gpu]
        kept = tuple(device for device in last.devices if device.place.instance not in job.destroy)
        self._readings[job.gpu] = replace(last, devices=kept)
        return await self._in_thread(self._perform, job)

    async def _in_thread(self, function: Callable[..., _T], *arguments: object) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    def _count(self) -> int:
        # After a mode switch or a fault, NVML can go on describing the GPUs as they were.
        if self._stale and self._open:
            self._open = False
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
        self._stale = False
        try:
            if not self._open:
                load_library(self._root)
                pynvml.nvmlInit()
                self._open = True
            count: int = pynvml.nvmlDeviceGetCount()
        except (pynvml.NVMLError, OSError) as error:
            self._stale = True
            raise DriverError(f"cannot use the NVIDIA driver: {error}") from None
        if not count:
            self._stale = True
            raise DriverError("the NVIDIA driver finds no GPU")
        return count

    def _read(self, index: int) -> Reading:
        try:
            reading = Card(index).read()
        except (pynvml.NVMLError, RefusedError) as error:
            lost = isinstance(error, pynvml.NVMLError) and error.value in _LOST
            self._stale |= not lost  # Reopening is slow, and brings no lost GPU back.
            return self._unreadable(index, f"NVML cannot read it: {error}", lost)
        self._failing_since.pop(index, None)
        return reading

    def _unreadable(self, index: int, cause: str, lost: bool) -> Reading:
        last, now = self._readings.get(index, Reading()), time.monotonic()
        lasting = now - self._failing_since.setdefault(index, now) >= PASSING_SECONDS
        # A passing fault must not pull devices from under the pods that are being bound.
        return replace(last, devices=() if lost or lasting else last.devices, error=cause)

    def _perform(self, job: Job) -> str | None:
        step = "open it"
        try:
            card = Card(job.gpu)
            for instance in in_order(job.destroy - {WHOLE}):
                step = f"destroy {instance}"
                card.destroy(instance)
                _log.info("GPU %d: destroyed %s", job.gpu, instance)
            if WHOLE in job.destroy | job.create:
                step = "turn MIG on" if WHOLE in job.destroy else "turn MIG off"
                self._stale = True
                card.set_mig(WHOLE in job.destroy)
                _log.info("GPU %d: MIG is now %s", job.gpu, step.split()[-1])
                return None
            for instance in in_order(job.create):
                step = f"create {instance}"
                card.create(instance)
                _log.info("GPU %d: created %s", job.gpu, instance)
        except (pynvml.NVMLError, RefusedError) as error:
            self._stale = True
            return f"cannot {step}: {error}"
        return None
