"""A list-and-watch cache.

kopf's index takes quadratic time to fill, and keeps what was deleted during a gap in the watch.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Generic, NamedTuple, TypeVar

from reslice.kube.api import Api, ApiError
from reslice.kube.timing import Retry
from reslice.model.backoff import RECONNECTING
from reslice.model.records import Json, cause_of

BACKLOG_SECONDS = 1
"""For a resumed watch to bring what it has missed. The server does not mark the end of that."""
STEADY_SECONDS = 15
"""After a watch that has lasted so long, the pauses start small again."""
_TURN_SECONDS = 0.01
"""For how long parsing may keep the event loop from other tasks, such as renewing a Lease."""

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


class Unreadable(NamedTuple):
    """An object that could not be parsed."""

    namespace: str | None
    name: str
    cause: str


class Informer(Generic[_T]):
    """Keeps `parse(object)` for each object, except where that is None."""

    def __init__(
        self,
        api: Api,
        path: str,
        parse: Callable[[Json], _T | None],
        on_change: Callable[[], None],
        on_update: Callable[[_T | None, _T | None], None] = lambda *_: None,
        /,
        **query: object,
    ) -> None:
        """`on_update` gets the old and the new value of each object, for an index to be kept."""
        self.unreadable: dict[str, Unreadable] = {}
        """By UID."""
        self.is_forbidden = False
        """Whether the API server has refused it with a 403 since its last list."""
        self._api = api
        self._path = path
        self._parse = parse
        self._on_change = on_change
        self._on_update = on_update
        self._query = query
        self._entries: dict[str, tuple[int, _T]] = {}
        self._values: tuple[_T, ...] | None = None
        self._parsing_seconds = 0.0
        """Since the other tasks were last let run."""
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
        """The very same tuple, for as long as nothing changes."""
        if self._values is None:
            self._values = tuple([value for _, value in self._entries.values()])
        return self._values

    def update(self, raw: Json) -> None:
        """Take in the answer to a write of ours, so that the next decision builds on it."""
        if raw["metadata"]["uid"] in self._entries:
            self._apply("MODIFIED", raw)

    async def run(self, on_break: Callable[[], None] = lambda: None) -> None:
        """Lists only when the watch cannot be resumed: a list is what costs the server most."""
        must_list, outage, expiries = True, Retry(RECONNECTING), Retry(RECONNECTING)
        while True:
            self._opened_at = None
            try:
                if must_list:
                    await self._list()
                    must_list = False
                await self._watch()
                outage.reset()
                expiries.reset()
            except ApiError as error:
                self._watching = False
                on_break()
                if error.status == HTTPStatus.FORBIDDEN and not self.is_forbidden:
                    self.is_forbidden = True
                    self._on_change()
                must_list |= not _is_passing(error)
                if self._opened_at and time.monotonic() - self._opened_at >= STEADY_SECONDS:
                    outage.reset()
                    expiries.reset()
                if error.status == HTTPStatus.GONE:
                    outage.reset()  # The server answers again.
                    await asyncio.sleep(expiries.fail(error.retry_after))
                else:
                    _log.warning("Cannot watch %s: %s", self._path, error)
                    await asyncio.sleep(outage.fail(error.retry_after))

    async def _list(self) -> None:
        entries, self._awaited, listed = {}, 0, set()
        async for page in self._api.pages(self._path, **self._query):
            version: str = page["metadata"]["resourceVersion"]
            for raw in page["items"]:
                listed.add(uid := raw["metadata"]["uid"])
                if (value := self._parsed(raw)) is not None:
                    entries[uid] = int(raw["metadata"]["resourceVersion"]), value
                await self._let_others_run()
        before, self._entries, self._values = self._entries, entries, None
        for uid, (_, value) in entries.items():
            self._on_update(before.pop(uid, (0, None))[1], value)
        for _, value in before.values():
            self._on_update(value, None)
        self.unreadable = {uid: entry for uid, entry in self.unreadable.items() if uid in listed}
        self._watching, self._reached, self.is_forbidden = True, int(version), False
        self._on_change()

    async def _let_others_run(self) -> None:
        if self._parsing_seconds > _TURN_SECONDS:
            self._parsing_seconds = 0
            await asyncio.sleep(0)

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
                await self._let_others_run()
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
        if version <= known_version and kind != "DELETED":
            return
        was_unreadable = self.unreadable.pop(uid, None)
        value = None if kind == "DELETED" else self._parsed(raw)
        if value is None:
            self._entries.pop(uid, None)
        else:
            self._entries[uid] = version, value
        if value is not known:
            self._values = None
            self._on_update(known, value)
        if value != known or was_unreadable != self.unreadable.get(uid):
            self._on_change()

    def _parsed(self, raw: Json) -> _T | None:
        metadata, began = raw["metadata"], time.monotonic()
        try:
            value = self._parse(raw)
        except Exception as error:  # A fault in the parser, too, must cost only this object.
            _log.warning("Ignoring %s in %s: %s", metadata["name"], self._path, error)
            cause = cause_of(error) if isinstance(error, ValueError) else repr(error)
            about = metadata.get("namespace"), metadata["name"]
            self.unreadable[metadata["uid"]] = Unreadable(*about, cause)
            return None
        finally:
            self._parsing_seconds += time.monotonic() - began
        self.unreadable.pop(metadata["uid"], None)
        return value


def _is_passing(error: ApiError) -> bool:
    """Whether the same watch may work later."""
    if "Too large resource version" in str(error):  # etcd was restored from a backup.
        return False
    return error.status in (0, HTTPStatus.TOO_MANY_REQUESTS) or (
        error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
    )
