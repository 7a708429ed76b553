"""Runs plans and reasons beside the event loop, which must go on renewing the Lease.

Python hands the GIL to the loop within 5 ms of its asking, however busy such a thread is.
"""

import asyncio
import ctypes
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

MOST_CPU_SECONDS = 60
"""Many times what the first plan for Kubernetes' largest cluster takes."""
CHECK_SECONDS = 1

_T = TypeVar("_T")


class TooSlowError(Exception):
    def __str__(self) -> str:
        return f"it took more than {MOST_CPU_SECONDS} s of CPU"


class _Cancelled(BaseException):
    pass


async def in_thread(work: Callable[[], _T], on_progress: Callable[[], None] = lambda: None) -> _T:
    """Like `asyncio.to_thread`, but `work` ends if it is cancelled, or gets a TooSlowError.

    `on_progress` is called each second in which the work has used the CPU.
    """
    job, used = _Job(work), 0.0
    result = asyncio.ensure_future(asyncio.to_thread(job.run))
    try:
        while not (await asyncio.wait([result], timeout=CHECK_SECONDS))[0]:
            before, used = used, job.cpu_seconds()
            if used > before:
                on_progress()
            if before <= MOST_CPU_SECONDS < used:
                job.interrupt(TooSlowError)
        return result.result()
    finally:
        result.cancel()
        job.interrupt(_Cancelled)  # Or the process could not exit before the work is done.


class _Job(Generic[_T]):
    def __init__(self, work: Callable[[], _T]) -> None:
        self._work = work
        self._lock = threading.Lock()
        """Keeps an interruption from reaching the thread's next job."""
        self._thread: int | None = None
        self._began = 0.0

    def run(self) -> _T:
        try:
            self._began, self._thread = time.thread_time(), threading.get_ident()
            return self._work()
        finally:
            with self._lock:
                self._thread = None

    def cpu_seconds(self) -> float:
        """0 unless it is running."""
        with self._lock:
            if self._thread is None:
                return 0
            return time.clock_gettime(time.pthread_getcpuclockid(self._thread)) - self._began

    def interrupt(self, error: type[BaseException]) -> None:
        """Raises `error` in the thread. The standard library has no other call for that."""
        with self._lock:
            if self._thread is not None:
                thread = ctypes.c_ulong(self._thread)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(error))
