"""A list-and-watch cache.

kopf's index takes quadratic time to fill, and keeps what was deleted during a gap in the watch.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Generic, TypeVar

from reslice.kube.api import Api, ApiError
from reslice.model.backoff import RECONNECTING
from reslice.model.records import Json

BACKLOG_SECONDS = 1
"""For a resumed watch to bring what it has missed. The server does not mark the end of that."""
STEADY_SECONDS = 15
"""After a watch that has lasted so long, the pauses start small again."""

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


class Informer(Generic[_T]):
    """Keeps `parse(object)` for each object, except where that is None."""

    def __init__(
        self,
        api: Api,
        path: str,
        parse: Callable[[Json], _T | None],
        on_change: Callable[[], None],
        **query: object,
    ) -> None:
        self._api = api
        self._path = path
        self._parse = parse
        self._on_change = on_change
        self._query = query
        self._entries: dict[str, tuple[int, _T]] = {}
        self._watching = False
        self._opened_at: float | None = None
        # Resource versions. Within one kind of object, the API server's can be compared as numbers.
        self._reached = 0
        self._awaited = 0

    @property
    def synced(self) -> bool:
        """False until the first list, while the watch is broken, and while it is catching up."""
        return self._watching and self._reached >= self._awaited

    async def catch_up(self, **query: object) -> None:
        """Be unsynced until the watch has brought all that this list shows now.

        The list must select nothing that the informer does not, or its event would never come.
        """
        newest = 0
        async for page in self._api.pages(self._path, **query):
            newest = max([newest, *(int(r["metadata"]["resourceVersion"]) for r in page["items"])])
        self._awaited = newest

    def values(self) -> tuple[_T, ...]:
        return tuple(value for _, value in self._entries.values())

    def update(self, raw: Json) -> None:
        """Take in the answer to a write of ours, so that the next decision builds on it."""
        if raw["metadata"]["uid"] in self._entries:
            self._apply("MODIFIED", raw)

    async def run(self, on_break: Callable[[], None] = lambda: None) -> None:
        """Lists only when the watch cannot be resumed: a list is what costs the server most."""
        must_list, failures, expiries = True, 0, 0
        while True:
            self._opened_at = None
            try:
                if must_list:
                    await self._list()
                    must_list = False
                await self._watch()
                failures = expiries = 0
            except ApiError as error:
                self._watching = False
                on_break()
                must_list |= not _is_passing(error)
                if self._opened_at and time.monotonic() - self._opened_at >= STEADY_SECONDS:
                    failures = expiries = 0
                if error.status == HTTPStatus.GONE:
                    # The server answers again, so the pauses of an outage before this are over.
                    failures = expiries = expiries + 1
                else:
                    failures += 1
                    _log.warning("Cannot watch %s: %s", self._path, error)
                await asyncio.sleep(RECONNECTING.delay(failures, error.retry_after))

    async def _list(self) -> None:
        entries, self._awaited = {}, 0
        async for page in self._api.pages(self._path, **self._query):
            version: str = page["metadata"]["resourceVersion"]
            for raw in page["items"]:
                if (value := self._parsed(raw)) is not None:
                    entries[raw["metadata"]["uid"]] = int(raw["metadata"]["resourceVersion"]), value
        self._entries, self._watching, self._reached = entries, True, int(version)
        self._on_change()

    async def _watch(self) -> None:
        timers: list[asyncio.TimerHandle] = []

        def on_open() -> None:
            self._opened_at = time.monotonic()
            if not self._watching:
                timers.append(asyncio.get_running_loop().call_later(BACKLOG_SECONDS, self._resumed))

        try:
            events = self._api.watch(self._path, str(self._reached), on_open, **self._query)
            async for event in events:
                if event["type"] != "BOOKMARK":
                    self._apply(event["type"], event["object"])
                was_synced = self.synced
                self._reached = int(event["object"]["metadata"]["resourceVersion"])
                if self.synced and not was_synced:
                    self._on_change()
        finally:
            for timer in timers:
                timer.cancel()

    def _resumed(self) -> None:
        self._watching = True
        self._on_change()

    def _apply(self, kind: str, raw: Json) -> None:
        uid, version = raw["metadata"]["uid"], int(raw["metadata"]["resourceVersion"])
        known_version, known = self._entries.get(uid, (0, None))
        # What has left the selector gets no further event, however new our own write to it is.
        if version < known_version and kind != "DELETED":
            return
        value = None if kind == "DELETED" else self._parsed(raw)
        if value is None:
            self._entries.pop(uid, None)
        else:
            self._entries[uid] = version, value
        if value != known:
            self._on_change()

    def _parsed(self, raw: Json) -> _T | None:
        try:
            return self._parse(raw)
        except ValueError as error:
            _log.warning("Ignoring %s in %s: %s", raw["metadata"]["name"], self._path, error)
            return None


def _is_passing(error: ApiError) -> bool:
    """Whether the same watch may work later."""
    if "Too large resource version" in str(error):  # etcd was restored from a backup.
        return False
    return error.status in (0, HTTPStatus.TOO_MANY_REQUESTS) or (
        error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
    )
