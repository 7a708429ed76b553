"""Runs the planner's writes side by side, so that a slow or refused one holds up no other."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus

from reslice.kube.api import ApiError

PATIENCE_SECONDS = 0.5
"""A pass goes on once none of its writes has ended for this long."""
SLOW_SECONDS = 5
RETRY_SECONDS = 1
CONFLICT_SECONDS = 0.05
LONGEST_SHUN_SECONDS = 60
AT_ONCE = 64
"""Fewer than the client's 100 connections, or the Lease's renewal would queue behind a burst."""

_log = logging.getLogger(__name__)

Write = Callable[[], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class _Failure:
    cause: str
    count: int
    at: float

    @property
    def shunned_until(self) -> float:
        """Plans avoid an object from its second failure in a row, for ever longer."""
        pause = (
            min(SLOW_SECONDS << min(self.count - 2, 8), LONGEST_SHUN_SECONDS)
            if self.count > 1
            else 0
        )
        return self.at + pause


class Writer:
    """Objects go by a name such as `node gpu-1`. Each has at most one write under way."""

    def __init__(self, tasks: asyncio.TaskGroup, wake: Callable[[], None]) -> None:
        self._tasks = tasks
        self._wake = wake
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._under_way: dict[str, float] = {}
        """When each write was sent. Infinite while it waits for a slot."""
        self._failures: dict[str, _Failure] = {}
        self._retry_at = math.inf

    async def write(self, writes: Mapping[str, Write]) -> set[str]:
        """Returns the objects that are not written, or not yet. The next pass decides afresh."""
        fresh = [what for what in writes if what not in self._under_way]
        self._under_way |= dict.fromkeys(fresh, math.inf)
        started = {
            what: self._tasks.create_task(self._attempt(what, writes[what])) for what in fresh
        }
        pending = set(started.values())
        while pending:
            done, pending = await asyncio.wait(pending, timeout=PATIENCE_SECONDS)
            if not done:
                break
        for task in pending:
            task.add_done_callback(lambda _: self._wake())
        return set(writes) - {w for w, task in started.items() if task.done() and task.result()}

    def begin_pass(self) -> dict[str, str]:
        """Returns the objects that a plan should not count on for now, each with the cause."""
        now = time.monotonic()
        self._failures = {
            what: failure
            for what, failure in self._failures.items()
            if now < failure.shunned_until + LONGEST_SHUN_SECONDS
        }
        shunned = {w: f for w, f in self._failures.items() if now < f.shunned_until}
        slow = [what for what, sent in self._under_way.items() if now >= sent + SLOW_SECONDS]
        self._retry_at = min((f.shunned_until for f in shunned.values()), default=math.inf)
        causes = {what: failure.cause for what, failure in shunned.items()}
        return causes | dict.fromkeys(slow, f"no answer in {SLOW_SECONDS} s")

    @property
    def rest(self) -> float:
        """Seconds until a write calls for another pass."""
        now = time.monotonic()
        turning_slow = (min(sent, now) + SLOW_SECONDS - now for sent in self._under_way.values())
        return min([self._retry_at - now, *(wait for wait in turning_slow if wait > 0)])

    async def _attempt(self, what: str, write: Write) -> bool:
        try:
            async with self._slots:
                self._under_way[what] = time.monotonic()
                await write()
        except ApiError as error:
            self._note(what, error)
            return False
        finally:
            del self._under_way[what]
        self._failures.pop(what, None)
        return True

    def _note(self, what: str, error: ApiError) -> None:
        now = time.monotonic()
        outdated = error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
        self._retry_at = min(
            self._retry_at, now + (CONFLICT_SECONDS if outdated else RETRY_SECONDS)
        )
        if not outdated:
            kind, _, name = what.partition(" ")
            fields = {kind: name} if kind in ("node", "pod") else {}
            _log.warning("Cannot write %s: %s", what, error, extra=fields)
            count = self._failures[what].count if what in self._failures else 0
            self._failures[what] = _Failure(str(error), count + 1, now)
