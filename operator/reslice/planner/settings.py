"""The administrator's settings: policies and the geometry ConfigMap."""

import logging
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
from reslice.model.names import GEOMETRY_CONFIGMAP, NAMESPACE
from reslice.model.policies import Policy, parse_policy
from reslice.model.records import Json, cause_of
from reslice.model.sharing import Sharing, parse_sharing
from reslice.model.tables import Table, TableError, files_of, parse_table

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


async def read_settings(api: Api, before: Settings) -> Settings:
    partitioning = _parsed(await api.list(POLICIES), parse_policy)
    found = await api.list(OUR_CONFIGMAPS, fieldSelector=GEOMETRIES_ONLY)
    geometries = reloaded(before.geometries, found[0] if found else None)
    return Settings(partitioning, await _read_sharing(api, before.sharing), geometries)


async def _read_sharing(api: Api, before: Policies[Sharing]) -> Policies[Sharing]:
    """Only a missing CRD means that there is none. Any other error would end all sharing."""
    try:
        return _parsed(await api.list(SHARING_POLICIES), parse_sharing)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        if before.installed:
            _log.warning("The SharingPolicy CRD is missing, so nothing is shared; apply crds/")
        return Policies(installed=False)


def _parsed(objects: Iterable[Json], parse: Callable[[Json], _T]) -> Policies[_T]:
    stored = {raw["metadata"]["name"]: raw for raw in objects}
    values, unreadable = [], {}
    for name, raw in stored.items():
        try:
            values.append(parse(raw))
        except ValueError as error:
            unreadable[name] = cause_of(error)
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
