"""The cluster, kept up to date by one list and one watch for each kind."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Any

from kubernetes.aio import client

from reslice.cli.errors import ClusterError
from reslice.cli.inputs.cluster import Cluster, cluster_of
from reslice.cli.inputs.connection import refusal
from reslice.cli.inputs.inventory import KINDS, Inventory
from reslice.cli.inputs.live import OPTIONAL, RIGHTS
from reslice.kube.api import BUDGETS, NODES, PODS, UNFINISHED, Api, ApiError, namespaced
from reslice.kube.informer import Informer
from reslice.model.budgets import BUDGET_KIND
from reslice.model.names import GEOMETRY_CONFIGMAP, NAMESPACE
from reslice.model.policies import MigMode
from reslice.model.records import Json, cause_of

RETRY_SECONDS = 10

_REQUIRED = {"Node": NODES, "Pod": PODS}
_PATHS = {**_REQUIRED, **OPTIONAL, BUDGET_KIND: BUDGETS}
_PATHS["ConfigMap"] = namespaced(NAMESPACE, "configmaps")
_SELECTORS = {"Pod": UNFINISHED, "ConfigMap": f"metadata.name={GEOMETRY_CONFIGMAP}"}
_LASTING = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class _RefusedError(Exception):
    def __init__(self, error: ApiError) -> None:
        self.error = error


class _Impatient(Api):
    """An Informer would answer any refusal by trying again for ever."""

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
    def __init__(self, connection: client.ApiClient, on_change: Callable[[], None]) -> None:
        self._api, self._host = _Impatient(connection), connection.configuration.host
        self._on_change = on_change
        self._informers: dict[str, Informer[Any]] = {}
        self._refused: dict[str, int] = {}
        """The status with which each optional kind was last refused."""

    @property
    def synced(self) -> bool:
        informers = self._informers
        return all(k in self._refused or (k in informers and informers[k].synced) for k in _PATHS)

    async def run(self) -> None:
        # The screen says when the connection is lost.
        log = logging.getLogger(Informer.__module__)
        log.setLevel(logging.ERROR)
        try:
            await asyncio.gather(*map(self._keep, _PATHS))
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
