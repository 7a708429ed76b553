"""The administrator's settings: policies and the geometry ConfigMap."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Generic, TypeVar

from reslice.kube.api import (
    GEOMETRIES_ONLY,
    OUR_CONFIGMAPS,
    POLICIES,
    SHARING_POLICIES,
    Api,
    ApiError,
)
from reslice.kube.events import Subject
from reslice.kube.timing import Retry
from reslice.model.backoff import RECONNECTING
from reslice.model.names import GEOMETRY_CONFIGMAP, NAMESPACE
from reslice.model.policies import Policy, parse_policy
from reslice.model.records import Json, cause_of
from reslice.model.sharing import Sharing, parse_sharing
from reslice.model.tables import Table, TableError, files_of, parse_table

RELIST_SECONDS = 30
"""kopf does not report a policy or ConfigMap that was deleted while its watch was broken."""

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Geometries:
    table: Table | None = None
    """The last good one."""
    error: str | None = None
    configmap: Subject | None = None
    version: str | None = None


@dataclass(frozen=True, slots=True)
class Policies(Generic[_T]):
    """Those of one kind."""

    values: tuple[_T, ...] = ()
    stored: dict[str, Json] = field(default_factory=dict)
    """Each policy's object, by name."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Policies that another release's CRD let in, with the cause."""
    installed: bool = True


@dataclass(frozen=True, slots=True)
class Settings:
    partitioning: Policies[Policy] = field(default_factory=Policies)
    sharing: Policies[Sharing] = field(default_factory=Policies)
    geometries: Geometries = Geometries()


class SettingsReader:
    """Lists the settings when they are said to have changed, and every `RELIST_SECONDS`."""

    def __init__(self, api: Api) -> None:
        self.current = Settings()
        self._api = api
        self._fresh_until = 0.0
        self._retry = Retry(RECONNECTING)

    def invalidate(self) -> None:
        self._fresh_until = self._retry.not_before = 0

    @property
    def seconds_left(self) -> float:
        """Until the next list."""
        return max(self._fresh_until - time.monotonic(), self._retry.seconds_left)

    async def refresh(self) -> bool:
        """Returns whether `current` can be relied on."""
        if self.seconds_left <= 0:
            self._fresh_until = time.monotonic() + RELIST_SECONDS
            try:
                self.current = await read_settings(self._api, self.current)
            except ApiError as error:
                _log.warning("Cannot read the policies and the ConfigMap: %s", error)
                self._fresh_until = 0
                self._retry.fail(error.retry_after)
            else:
                self._retry.reset()
        return not self._retry.failures


async def read_settings(api: Api, before: Settings) -> Settings:
    partitioning = _parsed(await api.list(POLICIES), parse_policy, before.partitioning)
    found = await api.list(OUR_CONFIGMAPS, fieldSelector=GEOMETRIES_ONLY)
    # A megabyte of YAML would keep the event loop from the Lease for seconds.
    geometries = await asyncio.to_thread(reloaded, before.geometries, found[0] if found else None)
    return Settings(partitioning, await _read_sharing(api, before.sharing), geometries)


async def _read_sharing(api: Api, before: Policies[Sharing]) -> Policies[Sharing]:
    """Only a removed CRD means that there is none. Any other error would end all sharing."""
    try:
        return _parsed(await api.list(SHARING_POLICIES), parse_sharing, before)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        if before.installed:
            _log.warning("The SharingPolicy CRD is missing, so nothing is shared; apply crds/")
        return Policies(installed=False)


def _parsed(
    objects: Iterable[Json], parse: Callable[[Json], _T], before: Policies[_T]
) -> Policies[_T]:
    stored = {raw["metadata"]["name"]: raw for raw in objects}
    if before.installed and stored == before.stored:
        return before
    values, unreadable = [], {}
    for name, raw in stored.items():
        try:
            values.append(parse(raw))
        except Exception as error:  # A fault in the parser, too, must cost only this policy.
            unreadable[name] = cause_of(error) if isinstance(error, ValueError) else repr(error)
    return Policies(tuple(values), stored, unreadable)


def reloaded(before: Geometries, configmap: Json | None) -> Geometries:
    if configmap is None:
        return Geometries(Table())
    metadata = configmap["metadata"]
    subject = Subject("ConfigMap", NAMESPACE, GEOMETRY_CONFIGMAP, metadata["uid"])
    version = metadata["resourceVersion"]
    if version == before.version:
        return before
    try:
        return Geometries(parse_table(files_of(configmap)), None, subject, version)
    except TableError as error:
        return Geometries(
            before.table, f"ConfigMap {GEOMETRY_CONFIGMAP}, {error}", subject, version
        )
