"""The Node annotations through which planner and agent talk.

Anyone may have edited them, so decoding never raises: it reports what it could not read.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import Annotated, NamedTuple, TypeVar

from pydantic import Field, TypeAdapter

from reslice.model.faults import FAULTS, Fault
from reslice.model.hardware import MAX_SLOTS, Gpu, decode_hardware, encode_hardware
from reslice.model.layouts import WHOLE, Instance, Layout, Slice, in_order
from reslice.model.names import GROUP
from reslice.model.records import Record, cause_of
from reslice.model.text import printable, quoted

PREFIX = f"{GROUP}/"

_SEAL = f"{PREFIX}status-seal"
_SPEC_KEY = re.compile(r"spec-((gpu|drain)-.*|plan|policy|reservations)")
_STATUS_KEY = re.compile(
    r"hardware|status-((gpu|holders|error)-.*|plan|error|faults|other-plugin|seal)"
)
_T = TypeVar("_T")


class State(StrEnum):
    FREE = "free"
    USED = "used"
    INCOMPLETE = "incomplete"
    """A GPU instance with no compute instance: it takes space and cannot be offered."""
    SPLIT = "split"
    """Divided into partial compute instances by someone else: never offered or destroyed."""
    FAULTY = "faulty"
    """It or its GPU has a fault: never offered or destroyed. A pod may still hold it."""


class Management(Record):
    """The policy under which a node is served."""

    name: str
    mig_mode: str


class Reservation(NamedTuple):
    """Slices that are set aside for a waiting pod, until it takes them or time runs out."""

    pod: str
    uid: str
    slices: tuple[Slice, ...]
    until: int
    held: bool = False
    """Other pods still run in that space, which is kept clear as they end."""


class _StoredReservation(Record):
    pod: str
    uid: str
    slices: tuple[Annotated[str, Field(pattern=r"^[0-9]{1,2}:")], ...]
    until: int = Field(ge=0, lt=2**40)
    held: bool = False


_RESERVATIONS = TypeAdapter(list[_StoredReservation])


@dataclass(frozen=True, slots=True)
class Spec:
    """What the planner wants of a node."""

    plan: str | None = None
    layouts: Mapping[int, Layout] = field(default_factory=dict)
    management: Management | None = None
    reservations: tuple[Reservation, ...] = ()
    garbled: Mapping[int, str] = field(default_factory=dict)
    """Why a GPU's layout could not be read."""
    drains: Mapping[int, Layout] = field(default_factory=dict)
    """Instances to stop offering although pods hold them, so that they are not handed on."""
    untidy: bool = False
    """Some annotation says nothing that could be read, so it should be rewritten or removed."""


@dataclass(frozen=True, slots=True)
class Status:
    """What the agent sees on a node."""

    plan: str | None = None
    gpus: tuple[Gpu, ...] = ()
    states: Mapping[int, Mapping[Instance, str]] = field(default_factory=dict)
    """A later release may add states, so whatever is unknown counts as in use."""
    holders: Mapping[int, Mapping[Instance, str]] = field(default_factory=dict)
    gpu_errors: Mapping[int, str] = field(default_factory=dict)
    error: str | None = None
    other_plugin: str | None = None
    faults: tuple[Fault, ...] = ()


def encode_layout(layout: Iterable[Instance]) -> str:
    return ",".join(map(str, in_order(layout)))


@lru_cache(maxsize=1 << 14)
def decode_layout(text: str) -> Layout:
    return frozenset(_instances(_items(text)))


def encode_labelled(labels: Mapping[Instance, str]) -> str:
    return ",".join(f"{instance}={labels[instance]}" for instance in in_order(labels))


@lru_cache(maxsize=1 << 15)
def _decode_states(text: str) -> Mapping[Instance, str]:
    """Thousands of GPUs are in the same state, and share one value."""
    return decode_labelled(text)


def decode_labelled(text: str) -> dict[Instance, str]:
    pairs = [item.partition("=") for item in _items(text)]
    for instance, _, label in pairs:
        if not label.strip():
            raise ValueError(f"{quoted(instance)} lacks its state, as in 3g.40gb@4=free")
    instances = _instances([instance for instance, _, _ in pairs])
    return dict(zip(instances, (printable(label.strip()) for _, _, label in pairs), strict=True))


def _items(text: str) -> list[str]:
    items = [item for item in text.split(",") if item.strip()]
    if len(items) > MAX_SLOTS or (text.strip() and not items):
        raise ValueError(f"{quoted(text)} is not a list of up to {MAX_SLOTS} instances")
    return items


def _instances(texts: list[str]) -> list[Instance]:
    instances = [Instance.parse(text) for text in texts]
    if len(set(instances)) < len(instances):
        raise ValueError("an instance is listed twice")
    if WHOLE in instances and len(instances) > 1:
        raise ValueError("a whole GPU has no other instances")
    return instances


def encode_spec(spec: Spec) -> dict[str, str]:
    stored = [
        _StoredReservation(
            pod=r.pod,
            uid=r.uid,
            slices=tuple(f"{gpu}:{instance}" for gpu, instance in r.slices),
            until=r.until,
            held=r.held,
        )
        for r in spec.reservations
    ]
    reservations = _RESERVATIONS.dump_json(stored, exclude_defaults=True).decode()
    return _prefixed(
        {
            "spec-plan": spec.plan,
            "spec-policy": spec.management.model_dump_json() if spec.management else None,
            "spec-reservations": reservations if stored else None,
            **{f"spec-gpu-{gpu}": encode_layout(layout) for gpu, layout in spec.layouts.items()},
            **{f"spec-drain-{gpu}": encode_layout(layout) for gpu, layout in spec.drains.items()},
        }
    )


def decode_spec(annotations: Mapping[str, str]) -> Spec:
    layouts, garbled = _per_gpu(annotations, "spec-gpu", decode_layout)
    # Safety rests on none of these, and the planner writes them again.
    management, _ = _read(annotations, "spec-policy", Management.model_validate_json)
    reservations, _ = _read(annotations, "spec-reservations", _decode_reservations)
    drains, _ = _per_gpu(annotations, "spec-drain", decode_layout)
    plan = annotations.get(PREFIX + "spec-plan")
    understood = (
        len(layouts) + len(drains) + (plan is not None) + bool(management) + bool(reservations)
    )
    untidy = understood < len(_keys_of(annotations, _SPEC_KEY))
    return Spec(plan, layouts, management, reservations or (), garbled, drains, untidy)


def _decode_reservations(text: str) -> tuple[Reservation, ...]:
    def parse(item: str) -> Slice:
        gpu, _, instance = item.partition(":")
        return Slice(int(gpu), Instance.parse(instance))

    return tuple(
        Reservation(r.pod, r.uid, tuple(map(parse, r.slices)), r.until, r.held)
        for r in _RESERVATIONS.validate_json(text)
    )


def encode_status(status: Status) -> dict[str, str]:
    faults = FAULTS.dump_json(status.faults, exclude_defaults=True).decode()
    annotations = _prefixed(
        {
            "hardware": encode_hardware(status.gpus) if status.gpus else None,
            "status-plan": status.plan,
            "status-error": status.error,
            "status-other-plugin": status.other_plugin,
            "status-faults": faults if status.faults else None,
            **{f"status-gpu-{gpu}": encode_labelled(s) for gpu, s in status.states.items()},
            **{f"status-holders-{g}": encode_labelled(h) for g, h in status.holders.items() if h},
            **{f"status-error-{gpu}": error for gpu, error in status.gpu_errors.items()},
        }
    )
    return annotations | ({_SEAL: _seal(annotations)} if status.gpus else {})


def is_tampered(annotations: Mapping[str, str]) -> bool:
    """Whether someone but the agent has edited what it says of the GPUs.

    An edit that still reads well would otherwise be adopted into the spec, and carried out.
    """
    return _SEAL in annotations and annotations[_SEAL] != _seal(annotations)


def _seal(annotations: Mapping[str, str]) -> str:
    keys = sorted(
        k for k in annotations if k.startswith((f"{PREFIX}status-gpu-", f"{PREFIX}hardware"))
    )
    text = "".join(f"{key} {annotations[key]}\n" for key in keys)
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def decode_status(annotations: Mapping[str, str]) -> Status:
    gpus, bad_hardware = _read(annotations, "hardware", decode_hardware)
    states, garbled = _per_gpu(annotations, "status-gpu", _decode_states)
    return Status(
        plan=annotations.get(PREFIX + "status-plan"),
        gpus=gpus or (),
        states=states,
        holders=_per_gpu(annotations, "status-holders", decode_labelled)[0],
        gpu_errors=_per_gpu(annotations, "status-error", printable)[0] | garbled,
        error=_read(annotations, "status-error", printable)[0] or bad_hardware,
        other_plugin=_read(annotations, "status-other-plugin", printable)[0],
        faults=_read(annotations, "status-faults", FAULTS.validate_json)[0] or (),
    )


def spec_patch(current: Mapping[str, str], spec: Spec) -> dict[str, str | None]:
    """The merge patch that makes a Node's annotations say `spec`. Empty if they do."""
    return _patch(current, encode_spec(spec), _SPEC_KEY)


def status_patch(current: Mapping[str, str], status: Status) -> dict[str, str | None]:
    return _patch(current, encode_status(status), _STATUS_KEY)


def _patch(
    current: Mapping[str, str], wanted: Mapping[str, str], owned: re.Pattern[str]
) -> dict[str, str | None]:
    ours = _keys_of(current, owned)
    return {key: wanted.get(key) for key in (*ours, *wanted) if current.get(key) != wanted.get(key)}


def _keys_of(annotations: Mapping[str, str], owned: re.Pattern[str]) -> list[str]:
    return [k for k in annotations if k.startswith(PREFIX) and owned.fullmatch(k, len(PREFIX))]


def _prefixed(values: Mapping[str, str | None]) -> dict[str, str]:
    return {PREFIX + key: value for key, value in values.items() if value is not None}


def _read(
    annotations: Mapping[str, str], key: str, decode: Callable[[str], _T]
) -> tuple[_T | None, str | None]:
    if PREFIX + key not in annotations:
        return None, None
    try:
        return decode(annotations[PREFIX + key]), None
    except ValueError as error:
        return None, f"annotation {PREFIX}{key} is garbled: {cause_of(error)}"


def _per_gpu(
    annotations: Mapping[str, str], stem: str, decode: Callable[[str], _T]
) -> tuple[dict[int, _T], dict[int, str]]:
    values: dict[int, _T] = {}
    errors: dict[int, str] = {}
    indices = _indices(stem)
    for key in filter(indices.__contains__, annotations):
        value, error = _read(annotations, key.removeprefix(PREFIX), decode)
        if value is not None:
            values[indices[key]] = value
        elif error:
            errors[indices[key]] = error
    return values, errors


@lru_cache
def _indices(stem: str) -> dict[str, int]:
    return {f"{PREFIX}{stem}-{index}": index for index in range(100)}
