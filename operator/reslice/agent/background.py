"""Work that may never end, and must hold up neither the event loop nor the process's exit."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


async def in_thread(function: Callable[[], _T]) -> _T:
    """Not in an executor, whose threads would keep the process from ending while one hangs."""
    outcome: Future[_T] = Future()
    outcome.set_running_or_notify_cancel()  # A cancelled caller cannot stop the call.

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)


class BackgroundCall:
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
