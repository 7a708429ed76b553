"""Runs the planner's writes side by side, so that a slow or refused one holds up no other."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus

from reslice.kube.api import ApiError
from reslice.kube.timing import Retry
from reslice.model.backoff import Backoff

PATIENCE_SECONDS = 0.5
"""A pass goes on once none of its writes has ended for this long."""
SLOW_SECONDS = 5
RETRY_SECONDS = 1
CONFLICT_SECONDS = 0.05
AVOIDING = Backoff(first=SLOW_SECONDS / 2, cap=60)
"""For how long plans avoid an object that cannot be written, from its second failure in a row."""
AT_ONCE = 64
"""Fewer than the client's 100 connections, or the Lease's renewal would queue behind a burst."""

_log = logging.getLogger(__name__)

Write = Callable[[], Awaitable[None]]


class Writer:
    """Objects go by a name such as `node gpu-1`. Each has at most one write under way."""

    def __init__(self, tasks: asyncio.TaskGroup, wake: Callable[[], None]) -> None:
        self._tasks = tasks
        self._wake = wake
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._under_way: dict[str, float] = {}
        """When each write was sent. Infinite while it waits for a slot."""
        self._failures: dict[str, tuple[Retry, str]] = {}
        """With the last cause."""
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
        avoided, self._retry_at = {}, math.inf
        for what, (retry, cause) in list(self._failures.items()):
            if now >= retry.not_before + AVOIDING.cap:
                del self._failures[what]
            elif retry.failures > 1 and retry.seconds_left:
                avoided[what] = cause
                self._retry_at = min(self._retry_at, retry.not_before)
        slow = [what for what, sent in self._under_way.items() if now >= sent + SLOW_SECONDS]
        return avoided | dict.fromkeys(slow, f"no answer in {SLOW_SECONDS} s")

    @property
    def next_pass_in(self) -> float:
        """Seconds until a write calls for another pass."""
        now = time.monotonic()
        turning_slow = (min(sent, now) + SLOW_SECONDS - now for sent in self._under_way.values())
        return min([self._retry_at - now, *(wait for wait in turning_slow if wait > 0)])

    async def _attempt(self, what: str, write: Write) -> bool:
        try:
            async with self._slots:
                self._under_way[what] = time.monotonic()
                await write()
        except Exception as error:  # A fault in one object's patch must not end the process.
            self._note(what, error)
            return False
        finally:
            del self._under_way[what]
        self._failures.pop(what, None)
        return True

    def _note(self, what: str, error: Exception) -> None:
        status = error.status if isinstance(error, ApiError) else None
        outdated = status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
        pause = CONFLICT_SECONDS if outdated else RETRY_SECONDS
        self._retry_at = min(self._retry_at, time.monotonic() + pause)
        if not outdated:
            kind, _, name = what.partition(" ")
            fields = {kind: name} if kind in ("node", "pod") else {}
            _log.warning("Cannot write %s: %s", what, error, extra=fields, exc_info=status is None)
            retry = self._failures[what][0] if what in self._failures else Retry(AVOIDING)
            retry.fail()
            self._failures[what] = retry, str(error)
