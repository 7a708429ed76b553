"""How a loop rests between passes, and shows that it is alive."""

import asyncio
import contextlib
import time

STALL_SECONDS = 90
"""Above the longest rest, and above a pass in which several requests in a row time out."""


async def sleep_until_set(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(max(seconds, 0)):
            await event.wait()


class Pulse:
    """kopf's liveness answers 200 even while nothing moves, so the loop reports each pass."""

    def __init__(self) -> None:
        self.obstacle: str | None = None
        """Why the process must not count as started."""
        self.beat()

    def beat(self) -> None:
        self._last = time.monotonic()

    @property
    def stalled(self) -> bool:
        return time.monotonic() - self._last > STALL_SECONDS
