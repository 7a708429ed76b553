"""The overview of the live cluster: once, or from informers whenever it changes."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

from kubernetes.aio import client

from reslice.cli.errors import ClusterError, warn
from reslice.cli.inputs.cluster import Cluster, cluster_of
from reslice.cli.inputs.connection import connected, refusal
from reslice.cli.inputs.inventory import KINDS, Inventory
from reslice.cli.inputs.live import OPTIONAL, RIGHTS, WITHOUT_CLUSTER, read_cluster
from reslice.cli.rendering.plans import time_text
from reslice.cli.rendering.screen import Screen
from reslice.cli.status.agents import read_usage
from reslice.cli.status.document import document
from reslice.cli.status.facts import Overview, Question, as_it_is, overview_of
from reslice.cli.status.showing import draw, show
from reslice.cli.status.usage import Reading
from reslice.kube.api import BUDGETS, NODES, PODS, UNFINISHED, Api, ApiError, namespaced
from reslice.kube.informer import Informer
from reslice.kube.neighbours import NeighbourInformers
from reslice.model.budgets import BUDGET_KIND
from reslice.model.names import GEOMETRY_CONFIGMAP, NAMESPACE
from reslice.model.policies import MigMode
from reslice.model.records import Json, cause_of
from reslice.planning.gc_pause import gc_paused

PAUSE_SECONDS = 0.2
"""Between two frames, so that a burst of changes makes few."""
PAUSE_FACTOR = 3
"""The pause is at least this many times what a frame took to work out."""
REFRESH_SECONDS = 5
"""As often as an agent meters. Time alone also ends holds, and makes an agent late."""

_LOST = "The connection to the cluster is lost. Trying again..."

RETRY_SECONDS = 10

_REQUIRED = {"Node": NODES, "Pod": PODS}
_PATHS = {**_REQUIRED, **OPTIONAL, BUDGET_KIND: BUDGETS}
_PATHS["ConfigMap"] = namespaced(NAMESPACE, "configmaps")
_SELECTORS = {"Pod": UNFINISHED, "ConfigMap": f"metadata.name={GEOMETRY_CONFIGMAP}"}
_LASTING = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


async def look(question: Question, kubeconfig: Path | None, context: str | None) -> None:
    async with connected(kubeconfig, context, WITHOUT_CLUSTER) as connection:
        with gc_paused():
            cluster = cluster_of(await read_cluster(connection), MigMode.KEEP, time.time())
            overview = overview_of(as_it_is(cluster), question)
            overview.check_names()
            show(overview, await read_usage(connection, overview))


async def follow(question: Question, kubeconfig: Path | None, context: str | None) -> None:
    changed = asyncio.Event()
    async with connected(kubeconfig, context, WITHOUT_CLUSTER) as connection:
        informers = Informers(connection, changed.set)
        with Screen().frames(in_place=not question.as_json) as put:
            frames = _Frames(put)
            redrawing = _redraw(connection, informers, changed, question, frames)
            await asyncio.gather(informers.run(), redrawing)


class _Frames:
    """Passes on only what differs from the frame before."""

    def __init__(self, put: Callable[[str], None]) -> None:
        self._put = put
        self._last: object = None

    def show(self, overview: Overview, readings: Mapping[str, Reading]) -> None:
        now = time_text(overview.cluster.snapshot.now)
        if overview.question.as_json:
            if self._is_new(state := document(overview, readings)):
                self._put(json.dumps(state | {"now": now}) + "\n")
        elif self._is_new(text := Screen.rendered(lambda s: draw(s, overview, readings))):
            self._put(f"--- {now}\n{text}")

    def lose(self) -> None:
        if self._is_new(_LOST):
            warn(_LOST)

    def _is_new(self, frame: object) -> bool:
        is_new, self._last = frame != self._last, frame
        return is_new


class _RefusedError(Exception):
    def __init__(self, error: ApiError) -> None:
        self.error = error


class _GivingUpApi(Api):
    """Raises a lasting refusal past the Informer, which would try again for ever."""

    has_answered = False

    async def pages(self, path: str, **query: object) -> AsyncIterator[Json]:
        async for page in self._unless_refused(super().pages(path, **query)):
            yield page

    async def watch(
        self,
        path: str,
        version: str,
        on_open: Callable[[], object] = lambda: None,
        /,
        **query: object,
    ) -> AsyncIterator[Json]:
        async for event in self._unless_refused(super().watch(path, version, on_open, **query)):
            yield event

    async def _unless_refused(self, answers: AsyncIterator[Json]) -> AsyncIterator[Json]:
        try:
            async for answer in answers:
                self.has_answered = True
                yield answer
        except ApiError as error:
            if error.status in _LASTING or not self.has_answered:
                raise _RefusedError(error) from None
            raise


class Informers:
    """The cluster, kept up to date by one list and one watch for each kind."""

    def __init__(self, connection: client.ApiClient, on_change: Callable[[], None]) -> None:
        self._api, self._host = _GivingUpApi(connection), connection.configuration.host
        self._on_change = on_change
        self._informers: dict[str, Informer[Any]] = {}
        self._neighbours = NeighbourInformers(Api(connection), on_change)
        self._refused: dict[str, int] = {}
        """The status with which each optional kind was last refused."""

    @property
    def synced(self) -> bool:
        informers = self._informers
        known = (k in self._refused or (k in informers and informers[k].synced) for k in _PATHS)
        return all(known) and self._neighbours.has_started

    async def run(self) -> None:
        # The screen says when the connection is lost.
        log = logging.getLogger("reslice.kube")
        log.setLevel(logging.ERROR)
        try:
            await asyncio.gather(*map(self._keep, _PATHS), self._neighbours.run())
        finally:
            log.setLevel(logging.NOTSET)

    async def _keep(self, kind: str) -> None:
        query = {"fieldSelector": _SELECTORS[kind]} if kind in _SELECTORS else {}
        while True:
            informer = Informer(self._api, _PATHS[kind], _lenient(kind), self._on_change, **query)
            self._informers[kind] = informer
            try:
                await informer.run()
            except _RefusedError as refused:
                if kind in _REQUIRED:
                    raise ClusterError(refusal(refused.error, self._host, RIGHTS)) from None
                self._refused[kind] = refused.error.status
                self._on_change()
            await asyncio.sleep(RETRY_SECONDS)

    def cluster(self) -> Cluster:
        inventory = Inventory()
        for kind, informer in self._informers.items():
            values = informer.values()
            inventory.warnings += [value for value in values if isinstance(value, str)]
            inventory.adopt(kind, [value for value in values if not isinstance(value, str)])
            if self._refused.get(kind) == HTTPStatus.FORBIDDEN and not informer.synced:
                inventory.note_forbidden(_PATHS[kind])
        inventory.neighbours = {(type(it), it.name): it for it in self._neighbours.values()}
        for kind, (_, name, cause) in self._neighbours.unreadable():
            inventory.warnings.append(f"Ignored {kind} {name}: {cause}.")
        for path in sorted(self._neighbours.forbidden):
            inventory.note_forbidden(path)
        inventory.listed = {kind for kind, informer in self._informers.items() if informer.synced}
        inventory.has_all_budgets = self._informers[BUDGET_KIND].synced
        return cluster_of(inventory, MigMode.KEEP, time.time())


def _lenient(kind: str) -> Callable[[Json], Any]:
    """A broken object becomes the warning about it."""
    parse = KINDS[kind.lower()].parse

    def value_or_warning(raw: Json) -> Any:
        try:
            return parse(raw)
        except ValueError as error:
            return f"Ignored {kind} {raw['metadata']['name']}: {cause_of(error)}."

    return value_or_warning


async def _redraw(
    connection: client.ApiClient,
    informers: Informers,
    changed: asyncio.Event,
    question: Question,
    frames: _Frames,
) -> None:
    overview: Overview | None = None
    readings: Mapping[str, Reading] = {}
    read_at = 0.0
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(changed.wait(), REFRESH_SECONDS)
        changed.clear()
        if not informers.synced:
            if overview:
                frames.lose()
            continue
        start, is_first = time.process_time(), overview is None
        with gc_paused():
            overview = overview_of(as_it_is(informers.cluster()), question)
        if is_first:
            overview.check_names()
        if not readings or time.monotonic() - read_at >= REFRESH_SECONDS:
            readings, read_at = await read_usage(connection, overview), time.monotonic()
        frames.show(overview, readings)
        await asyncio.sleep(max(PAUSE_SECONDS, PAUSE_FACTOR * (time.process_time() - start)))
