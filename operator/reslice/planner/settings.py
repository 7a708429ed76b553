"""The administrator's settings: policies and the geometry ConfigMap."""

import base64
from dataclasses import dataclass, field

from reslice.kube.api import POLICIES, Api, namespaced
from reslice.kube.events import Subject
from reslice.model.names import GEOMETRY_CONFIGMAP, NAMESPACE
from reslice.model.policies import Policy, parse_policy
from reslice.model.records import Json, cause_of
from reslice.model.tables import Table, TableError, parse_table

CONFIGMAP_SELECTOR = f"metadata.name={GEOMETRY_CONFIGMAP}"


@dataclass(frozen=True, slots=True)
class Geometries:
    table: Table | None = None
    """The last good one."""
    error: str | None = None
    configmap: Subject | None = None
    version: str | None = None


@dataclass(frozen=True, slots=True)
class Settings:
    policies: tuple[Policy, ...] = ()
    stored: dict[str, Json] = field(default_factory=dict)
    """Each policy's object, by name."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Policies that another release's CRD let in, with the cause."""
    geometries: Geometries = Geometries()


async def read_settings(api: Api, before: Settings) -> Settings:
    stored = {raw["metadata"]["name"]: raw for raw in await api.list(POLICIES)}
    policies, unreadable = [], {}
    for name, raw in stored.items():
        try:
            policies.append(parse_policy(raw))
        except ValueError as error:
            unreadable[name] = cause_of(error)
    found = await api.list(namespaced(NAMESPACE, "configmaps"), fieldSelector=CONFIGMAP_SELECTOR)
    geometries = reloaded(before.geometries, found[0] if found else None)
    return Settings(tuple(policies), stored, unreadable, geometries)


def reloaded(before: Geometries, configmap: Json | None) -> Geometries:
    if configmap is None:
        return Geometries(Table())
    metadata = configmap["metadata"]
    subject = Subject("ConfigMap", NAMESPACE, GEOMETRY_CONFIGMAP, metadata["uid"])
    version = metadata["resourceVersion"]
    if version == before.version:
        return before
    # kubectl files whatever is not UTF-8, such as PowerShell's UTF-16, under binaryData.
    binary = {k: base64.b64decode(v) for k, v in (configmap.get("binaryData") or {}).items()}
    try:
        return Geometries(
            parse_table(binary | (configmap.get("data") or {})), None, subject, version
        )
    except TableError as error:
        return Geometries(
            before.table, f"ConfigMap {GEOMETRY_CONFIGMAP}, {error}", subject, version
        )
