"""Events that say a thing once, and again only when it changes or would expire."""

import asyncio
import hashlib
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
from reslice.model.records import Json
from reslice.model.text import printable

REFRESH_SECONDS = 30 * 60
"""The API server drops an Event after an hour."""
LONGEST_PAUSE_SECONDS = 300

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
    repeats: int
    """Attempts for this reason, after the first."""
    failed: bool


def due_at(notice: Notice, told: Told | None) -> float:
    """A new cause is told at once. Retries wait ever longer, as do numbers: they change all day."""
    if told is None or told.notice.reason != notice.reason:
        return 0
    if told.notice == notice and not told.failed:
        # Only a pod has no status in which the cause would outlast the Event.
        refreshed = notice.subject.kind == "Pod" and notice.refreshed and not notice.once
        return told.at + REFRESH_SECONDS if refreshed else math.inf
    return told.at + _pause(told)


def _pause(told: Told) -> float:
    repeats = min(told.repeats, 16)
    if told.failed or told.notice.subject.kind != "Pod":
        return min(1 << repeats, LONGEST_PAUSE_SECONDS)
    return min(1 << 3 * repeats, REFRESH_SECONDS)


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
        self._changed = asyncio.Event()

    def record(self, notices: Iterable[Notice], news: Iterable[Notice] = ()) -> None:
        """Replace what holds now.

        A warning that ends before it is posted is dropped. `news` is posted first, over or not.
        """
        self._news |= {notice.subject: notice for notice in news}
        self._standing = {notice.subject: notice for notice in notices}
        self._told = {s: told for s, told in self._told.items() if s in self._standing}
        for subject, notice in self._standing.items():
            if not notice.warning and not due_at(notice, self._told.get(subject)):
                self._news[subject] = notice
        self._changed.set()

    async def run(self) -> None:
        while True:
            self._changed.clear()
            for subject in sorted(self._standing, key=self._due_at):
                await self._post_news()
                if self._due_at(subject) <= time.monotonic():
                    await self._post(self._standing[subject])
            await self._post_news()
            soonest = min(map(self._due_at, self._standing), default=math.inf)
            await sleep_until_set(self._changed, min(soonest - time.monotonic(), REFRESH_SECONDS))

    def _due_at(self, subject: Subject) -> float:
        notice = self._standing.get(subject)
        return due_at(notice, self._told.get(subject)) if notice else math.inf

    async def _post_news(self) -> None:
        while self._news:
            subject, notice = next(iter(self._news.items()))
            await self._post(notice)
            if self._news[subject] == notice:
                del self._news[subject]

    async def _post(self, notice: Notice) -> None:
        """One attempt, so that an Event that keeps failing holds up no other."""
        subject, told = notice.subject, self._told.get(notice.subject)
        repeats = told.repeats + 1 if told and told.notice.reason == notice.reason else 0
        try:
            await self._write(notice)
        except ApiError as error:
            about = subject.kind, subject.name, error
            _log.warning("Cannot post an Event on %s %s: %s", *about, extra=_log_fields(notice))
            self._told[subject] = Told(notice, time.monotonic(), repeats, failed=True)
        else:
            words = subject.kind, subject.name, notice.reason, notice.message
            _log.info("%s %s: %s: %s", *words, extra=_log_fields(notice))
            self._told[subject] = Told(notice, time.monotonic(), repeats, failed=False)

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
