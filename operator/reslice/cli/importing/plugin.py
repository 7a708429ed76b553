"""A config of NVIDIA's device plugin."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, model_validator

from reslice.cli.importing.containers import leaves
from reslice.cli.importing.parted import is_profile
from reslice.cli.importing.settings import Setting, notes_on
from reslice.model.profiles import WHOLE_GPU, profile_of
from reslice.model.records import Json, Record
from reslice.model.text import quoted

LABEL = "nvidia.com/device-plugin.config"

_SECTIONS = {"flags", "sharing", "imex", "resources"}


class _Lenient(Record):
    """The plugin ignores what it does not know. Here it is kept, to be named."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, raw: Any) -> Any:
        return {k: v for k, v in raw.items() if v is not None} if isinstance(raw, dict) else raw


class _Resource(_Lenient):
    name: str
    replicas: int = Field(ge=1)
    rename: str = ""
    devices: Any = "all"


class _Replicated(_Lenient):
    rename_by_default: bool = False
    fail_requests_greater_than_one: bool | None = None
    resources: tuple[_Resource, ...] = Field(default=(), max_length=256)


class _Sharing(_Lenient):
    time_slicing: _Replicated = _Replicated()
    mps: _Replicated = _Replicated()


class _Flags(_Lenient):
    mig_strategy: Literal["none", "single", "mixed"] | None = None


class _File(_Lenient):
    version: Literal["v1"] = "v1"
    flags: _Flags = _Flags()
    sharing: _Sharing = _Sharing()


class Replicas(NamedTuple):
    resource: str
    """What pods ask for."""
    per_device: int


@dataclass(frozen=True)
class Config:
    strategy: str | None
    shared: dict[str, Replicas]
    """By the resource name that the devices would have otherwise."""
    notes: tuple[str, ...]


def is_config(raw: Json) -> bool:
    sharing, flags = raw.get("sharing"), raw.get("flags")
    if isinstance(sharing, dict) and sharing.keys() & {"timeSlicing", "mps"}:
        return True
    if isinstance(flags, dict) and flags.keys() & {"migStrategy", "plugin"}:
        return True
    return raw.get("version") == "v1" and (len(raw) == 1 or bool(raw.keys() & _SECTIONS))


def parse(raw: Json) -> Config:
    file = _File.model_validate(raw)
    shared, notes = {}, list(notes_on(_unread(file, "")))
    by_mps = bool(file.sharing.mps.resources)
    way = file.sharing.mps if by_mps else file.sharing.time_slicing
    for resource in way.resources:
        name = resource.name if "/" in resource.name else f"nvidia.com/{resource.name}"
        if name in shared:
            raise ValueError(f"the resource {quoted(name)} appears twice")
        if name != WHOLE_GPU and not is_profile(profile_of(name) or ""):
            notes.append(f"Not carried over: {quoted(name)} is neither a GPU nor a MIG profile.")
            continue
        shared[name] = Replicas(name + ".shared" * way.rename_by_default, resource.replicas)
        if resource.rename or resource.devices != "all":
            notes.append(
                f"Not carried over: rename and devices of {name}, which NVIDIA's plugin ignores "
                "too. A SharingPolicy's resourceName and devices do what they promise."
            )
    return Config(file.flags.mig_strategy, shared, (*notes, *_sharing_notes(way, by_mps)))


def _sharing_notes(way: _Replicated, by_mps: bool) -> Iterator[str]:
    if by_mps:
        yield (
            "Not carried over: MPS. Its replicas become time slices, with no limit on compute. "
            "To end processes that take too much memory, set enforcement: Kill."
        )
    refuses = way.fail_requests_greater_than_one
    if way.resources and (by_mps if refuses is None else refuses):
        yield (
            "Not carried over: failRequestsGreaterThanOne. A container that asks for several "
            "replicas gets as many different devices."
        )
    elif way.resources:
        yield (
            "A container that asks for several replicas now gets as many different devices, and "
            "fails admission where the free ones lie on fewer."
        )


def strategy_in(settings: Iterable[Setting]) -> str | None:
    """The last one stated."""
    found = [strategy_of(*it) for it in settings if it.key == "migstrategy" and it.value]
    return found[-1] if found else None


def strategy_of(path: str, value: Any) -> str | None:
    if value and value not in ("none", "single", "mixed"):
        raise ValueError(f"{path} should be none, single or mixed, not {quoted(str(value))}")
    return value or None


def _unread(record: _Lenient, path: str) -> Iterator[Setting]:
    for name, field in type(record).model_fields.items():
        inner = getattr(record, name)
        for part in inner if isinstance(inner, tuple) else (inner,):
            if isinstance(part, _Lenient):
                yield from _unread(part, f"{path}{field.alias}.")
    yield from leaves(record.model_extra or {}, path)
