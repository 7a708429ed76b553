"""Events that say a thing once, and again only when it changes or would expire."""

import asyncio
import hashlib
import heapq
import itertools
import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple

from reslice.kube.api import Api, ApiError, namespaced
from reslice.kube.timing import sleep_until_set
from reslice.model.backoff import Backoff
from reslice.model.records import Json
from reslice.model.text import printable

REFRESH_SECONDS = 30 * 60
"""The API server drops an Event after an hour."""
_REPEATING = Backoff(first=1, cap=300)
"""After a failure, and between new messages for one reason on anything but a pod."""
_REWORDING = Backoff(first=1, factor=8, cap=REFRESH_SECONDS)
"""Between new messages for one reason on a pod, whose numbers change all day."""

_log = logging.getLogger(__name__)


class Subject(NamedTuple):
    kind: str
    namespace: str | None
    name: str
    uid: str


class Notice(NamedTuple):
    subject: Subject
    reason: str
    message: str
    warning: bool = True
    once: bool = False
    """Never refreshed, and left as it is if another process has posted it."""
    refreshed: bool = True
    """Whether a pod's Event is posted again before it expires."""


@dataclass(frozen=True, slots=True)
class Told:
    notice: Notice
    at: float
    attempts: int
    """For this reason."""
    failed: bool

    @property
    def pause_ends(self) -> float:
        is_pods = self.notice.subject.kind == "Pod" and not self.failed
        return self.at + (_REWORDING if is_pods else _REPEATING).delay(self.attempts)


def due_at(notice: Notice, told: Told | None) -> float:
    """A new reason is told at once. Retries and new messages wait ever longer."""
    if told is None or told.notice.reason != notice.reason:
        return 0
    if told.notice == notice and not told.failed:
        # Only a pod has no status in which the cause would outlast the Event.
        refreshed = notice.subject.kind == "Pod" and notice.refreshed and not notice.once
        return told.at + REFRESH_SECONDS if refreshed else math.inf
    return told.pause_ends


def _log_fields(notice: Notice) -> dict[str, str]:
    kind, namespace, name, _ = notice.subject
    return {kind.lower(): f"{namespace}/{name}" if namespace else name, "reason": notice.reason}


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class EventRecorder:
    """Posts in the background, so that a thousand waiting pods delay no carve."""

    def __init__(self, api: Api, host: str | None = None) -> None:
        """An agent may only write Events that name its node as their `host`."""
        self._api = api
        self._source = {"component": "reslice"} | ({"host": host} if host else {})
        self._standing: dict[Subject, Notice] = {}
        self._news: dict[Subject, Notice] = {}
        self._told: dict[Subject, Told] = {}
        self._queue: list[tuple[float, int, Subject]] = []
        """A heap, by when each is due. Only a subject's entry with its latest ticket counts."""
        self._tickets: dict[Subject, int] = {}
        self._counter = itertools.count()
        self._changed = asyncio.Event()
        self.caught_up = asyncio.Event()
        """Set while no new reason waits to be posted."""

    def record(self, notices: Iterable[Notice], news: Iterable[Notice] = ()) -> None:
        """Replace all that holds now. `news` is posted first, whether it is over or not."""
        self._news |= {notice.subject: notice for notice in news}
        standing = {notice.subject: notice for notice in notices}
        for subject in self._standing.keys() - standing.keys():
            self.withdraw(subject)
        for notice in standing.values():
            self.put(notice)
        self._changed.set()

    def put(self, notice: Notice) -> None:
        """Replace what holds for one subject. What is no warning is posted even if it ends."""
        subject = notice.subject
        if self._standing.get(subject) != notice:
            self._standing[subject] = notice
            if not notice.warning and not due_at(notice, self._told.get(subject)):
                self._news[subject] = notice
            self._enqueue(subject)
            self.caught_up.clear()
            self._changed.set()

    def withdraw(self, subject: Subject) -> None:
        """A warning that ends before it is posted is dropped."""
        for by_subject in self._standing, self._told, self._tickets:
            by_subject.pop(subject, None)

    def pause_ends(self, subject: Subject) -> float:
        """Before when a new message for the same reason would not be posted."""
        return told.pause_ends if (told := self._told.get(subject)) else 0

    async def run(self) -> None:
        while True:
            await self._post_news()
            self._changed.clear()
            while self._queue and self._tickets.get(self._queue[0][2]) != self._queue[0][1]:
                heapq.heappop(self._queue)
            due = self._queue[0][0] if self._queue else math.inf
            if due > 0:
                self.caught_up.set()
            if due <= time.monotonic():
                await self._post(self._standing[heapq.heappop(self._queue)[2]])
            else:
                await sleep_until_set(self._changed, min(due - time.monotonic(), REFRESH_SECONDS))

    def _enqueue(self, subject: Subject) -> None:
        ticket = self._tickets[subject] = next(self._counter)
        if (due := due_at(self._standing[subject], self._told.get(subject))) < math.inf:
            heapq.heappush(self._queue, (due, ticket, subject))

    async def _post_news(self) -> None:
        while self._news:
            subject, notice = next(iter(self._news.items()))
            await self._post(notice)
            if self._news[subject] == notice:
                del self._news[subject]

    async def _post(self, notice: Notice) -> None:
        """One attempt, so that an Event that keeps failing holds up no other."""
        subject, told = notice.subject, self._told.get(notice.subject)
        attempts = told.attempts + 1 if told and told.notice.reason == notice.reason else 1
        try:
            await self._write(notice)
        except ApiError as error:
            about = subject.kind, subject.name, error
            _log.warning("Cannot post an Event on %s %s: %s", *about, extra=_log_fields(notice))
            failed = True
        else:
            words = subject.kind, subject.name, notice.reason, notice.message
            _log.info("%s %s: %s: %s", *words, extra=_log_fields(notice))
            failed = False
        if subject in self._standing:
            self._told[subject] = Told(notice, time.monotonic(), attempts, failed)
            self._enqueue(subject)

    async def _write(self, notice: Notice) -> None:
        subject, now = notice.subject, timestamp()
        # One Event per subject and reason, also across restarts.
        digest = hashlib.sha256(f"{subject.uid} {notice.reason}".encode()).hexdigest()[:16]
        name = f"{subject.name[:200].rstrip('.-')}.{digest}"
        path = namespaced(subject.namespace or "default", "events")
        update: Json = {"message": printable(notice.message, 1000), "lastTimestamp": now}
        event: Json = {
            "metadata": {"name": name},
            "involvedObject": {"apiVersion": "v1", **subject._asdict()},
            "type": "Warning" if notice.warning else "Normal",
            "reason": notice.reason,
            "source": self._source,
            "firstTimestamp": now,
            "count": 1,
        }
        try:
            await self._api.create(path, event | update)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            if not notice.once:
                stored = await self._api.get(f"{path}/{name}")
                update["count"] = stored.get("count", 1) + 1
                metadata = {"resourceVersion": stored["metadata"]["resourceVersion"]}
                await self._api.patch(f"{path}/{name}", update | {"metadata": metadata})
