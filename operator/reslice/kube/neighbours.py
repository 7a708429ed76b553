"""Follows the objects of gang schedulers, batch queues, autoscalers and DRA, as APIs come and go.

Where a cluster has none of them, this costs one request for the list of APIs in each round.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus
from itertools import chain
from typing import NamedTuple

from reslice.kube.api import Api, ApiError
from reslice.kube.informer import Informer, Unreadable
from reslice.model.neighbours import APIS, Neighbour, NeighbourApi

DISCOVERY_SECONDS = 20

_log = logging.getLogger(__name__)


async def served_paths(api: Api) -> dict[NeighbourApi, str]:
    """Returns where to list each kind whose group is served. The kind may still be absent."""
    groups = (await api.get("/apis")).get("groups") or ()
    served = {version["groupVersion"] for group in groups for version in group["versions"]}
    return {each: path for each in APIS if (path := each.path(served))}


class _Followed(NamedTuple):
    path: str
    informer: Informer[Neighbour]
    task: asyncio.Task[None]


class NeighbourInformers:
    def __init__(self, api: Api, on_change: Callable[[], None]) -> None:
        self._api, self._on_change = api, on_change
        self._followed: dict[NeighbourApi, _Followed] = {}
        self._values: dict[bool, tuple[Neighbour, ...]] = {}
        self._broken: set[NeighbourApi] = set()
        self._has_looked = self._has_started = False
        self.forbidden: set[str] = set()
        """The paths that may not be listed."""

    @property
    def has_started(self) -> bool:
        """Whether each API has been listed once, or has failed. A broken one stops no plan."""
        if self._has_looked and not self._has_started:
            followed = self._followed.items()
            self._has_started = all(it.informer.synced or k in self._broken for k, it in followed)
        return self._has_started

    def values(self, *, of_dra: bool = False) -> tuple[Neighbour, ...]:
        """The very same tuple, for as long as nothing changes. Claims change far more often."""
        if of_dra not in self._values:
            followed = (it for kind, it in self._followed.items() if kind.is_dra == of_dra)
            self._values[of_dra] = tuple(chain.from_iterable(f.informer.values() for f in followed))
        return self._values[of_dra]

    def unreadable(self) -> Iterator[tuple[str, Unreadable]]:
        """Yields each object that is left out, after its kind."""
        for each, followed in self._followed.items():
            yield from ((each.kind, it) for it in followed.informer.unreadable.values())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                try:
                    paths = await served_paths(self._api)
                except ApiError as error:
                    _log.warning("Cannot list the cluster's APIs: %s", error)
                else:
                    await asyncio.gather(*(self._follow(it, paths.get(it), tasks) for it in APIS))
                if not self._has_looked:
                    self._has_looked = True
                    self._on_change()
                await asyncio.sleep(DISCOVERY_SECONDS)

    async def _follow(self, kind: NeighbourApi, path: str | None, tasks: asyncio.TaskGroup) -> None:
        old = self._followed.get(kind)
        if old and old.path == path and old.informer.synced:
            return
        path = path if path and await self._can_list(path) else None
        if old and old.path != path:
            self._followed.pop(kind).task.cancel()
            self._changed(kind)
        if path and kind not in self._followed:
            _log.info("Following %s", path)
            informer = Informer(self._api, path, kind.parse, partial(self._changed, kind))
            task = tasks.create_task(informer.run(lambda: self._note_broken(kind)))
            self._followed[kind] = _Followed(path, informer, task)

    async def _can_list(self, path: str) -> bool:
        try:
            await self._api.get(path, limit=1)
        except ApiError as error:
            if error.status == HTTPStatus.FORBIDDEN and path not in self.forbidden:
                _log.warning("Cannot list %s, and plans without it: %s", path, error)
                self.forbidden.add(path)
            return error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
        self.forbidden.discard(path)
        return True

    def _note_broken(self, kind: NeighbourApi) -> None:
        if kind not in self._broken:
            self._broken.add(kind)
            self._on_change()

    def _changed(self, kind: NeighbourApi) -> None:
        self._values.pop(kind.is_dra, None)
        self._on_change()
