"""How a loop sleeps between passes, retries what has failed, and shows that it is alive."""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass

from reslice.model.backoff import Backoff

STALL_SECONDS = 90
"""Above the longest sleep, and above a pass in which several requests in a row time out."""
RECONNECTING_SECONDS = 30
"""For the scheduler's watches to come back after an outage. A long outage doubles that time."""


async def sleep_until_set(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(max(seconds, 0)):
            await event.wait()


@dataclass(slots=True)
class Retry:
    """Counts the failures in a row of one task, and says when it may be tried again."""

    backoff: Backoff
    failures: int = 0
    not_before: float = -math.inf
    """By the monotonic clock."""

    def fail(self, at_least: float = 0) -> float:
        """Returns the seconds until the next attempt."""
        self.failures += 1
        seconds = self.backoff.delay(self.failures, at_least)
        self.not_before = time.monotonic() + seconds
        return seconds

    def reset(self) -> None:
        self.failures, self.not_before = 0, -math.inf

    @property
    def seconds_left(self) -> float:
        return max(self.not_before - time.monotonic(), 0)


@dataclass(slots=True)
class SchedulerLag:
    """For how long the scheduler may be behind, after an outage of the API server.

    Its watches come back one by one, each after its own back-off. Until then it can see what has
    happened to a pod, and not what has happened to a Node before that.
    """

    ends_at: float = -math.inf
    """By the monotonic clock."""

    def note_outage(self) -> None:
        """Call about once a second while it lasts."""
        soonest = time.monotonic() + RECONNECTING_SECONDS
        self.ends_at = max(soonest, min(self.ends_at + 2, soonest + RECONNECTING_SECONDS))

    @property
    def seconds_left(self) -> float:
        return max(self.ends_at - time.monotonic(), 0)


class Liveness:
    """What the probe knows of a loop. A process whose loop hangs would still answer requests."""

    def __init__(self) -> None:
        self.obstacle: str | None = None
        """Why the process must not count as started."""
        self._last_beat: float | None = None

    def beat(self) -> None:
        """Report a pass of the loop."""
        self._last_beat = time.monotonic()

    @property
    def stalled(self) -> bool:
        return self._last_beat is not None and time.monotonic() - self._last_beat > STALL_SECONDS

    @property
    def failure(self) -> str | None:
        """Why the probe fails, if it does."""
        if self.stalled:
            return self.obstacle or f"the loop has made no pass in {STALL_SECONDS} s"
        return self.obstacle or ("the loop has yet to start" if self._last_beat is None else None)
