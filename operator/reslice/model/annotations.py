"""The Node annotations through which planner and agent talk.

Anyone may have edited them, so decoding never raises: it reports what it could not read.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache
from typing import TypeVar

from reslice.model import limits
from reslice.model.faults import FAULTS, Fault
from reslice.model.hardware import MAX_SLOTS, Gpu, decode_hardware, encode_hardware
from reslice.model.layouts import WHOLE, Instance, Layout, in_order
from reslice.model.names import GROUP
from reslice.model.records import Record, cause_of
from reslice.model.reservations import (
    Reservation,
    decode_reservations,
    encode_reservations,
    storable,
)
from reslice.model.shares import RULES, Rule, Tally
from reslice.model.text import printable, quoted

PREFIX = f"{GROUP}/"

_SEAL = f"{PREFIX}status-seal"
_SPEC_KEY = re.compile(r"spec-((gpu|drain)-.*|plan|policy|reservations|sharing|shared-resources)")
_STATUS_KEY = re.compile(
    r"hardware|status-((gpu|holders|shares|error)-.*|plan|error|faults|other-plugin|seal)"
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
    sharing: tuple[Rule, ...] = ()
    """The first that covers a device applies to it."""
    shared_resources: tuple[str, ...] = ()
    """The names under which the agent may offer shares. Its admission policy reads them."""
    sharing_garbled: str | None = None

    def __post_init__(self) -> None:
        # Not on encoding: a spec that differs from its stored form would be written for ever.
        if self.reservations:
            object.__setattr__(self, "reservations", storable(self.reservations))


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
    shares: Mapping[int, Mapping[Instance, Tally]] = field(default_factory=dict)
    """A device that is absent here is offered whole, under its own name."""


def encode_layout(layout: Iterable[Instance]) -> str:
    return ",".join(map(str, in_order(layout)))


@lru_cache(maxsize=1 << 14)
def decode_layout(text: str) -> Layout:
    return frozenset(_instances(_items(text)))


def encode_labelled(labels: Mapping[Instance, object]) -> str:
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


def _decode_tallies(text: str) -> dict[Instance, Tally]:
    return {instance: Tally.parse(label) for instance, label in decode_labelled(text).items()}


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
    reservations = encode_reservations(spec.reservations) if spec.reservations else None
    sharing = RULES.dump_json(spec.sharing, exclude_defaults=True) if spec.sharing else b""
    return _prefixed(
        {
            "spec-plan": spec.plan,
            "spec-policy": spec.management.model_dump_json() if spec.management else None,
            "spec-reservations": reservations,
            "spec-sharing": sharing.decode() or None,
            "spec-shared-resources": ",".join(spec.shared_resources) or None,
            **{f"spec-gpu-{gpu}": encode_layout(layout) for gpu, layout in spec.layouts.items()},
            **{f"spec-drain-{gpu}": encode_layout(layout) for gpu, layout in spec.drains.items()},
        }
    )


def decode_spec(annotations: Mapping[str, str]) -> Spec:
    layouts, garbled = _per_gpu(annotations, "spec-gpu", decode_layout, limits.MAX_LAYOUT)
    # Safety rests on none of these, and the planner writes them again.
    management, _ = _read(
        annotations, "spec-policy", Management.model_validate_json, limits.MAX_POLICY
    )
    reservations, _ = _read(annotations, "spec-reservations", decode_reservations)
    drains, _ = _per_gpu(annotations, "spec-drain", decode_layout, limits.MAX_LAYOUT)
    plan = _line(annotations.get(PREFIX + "spec-plan"), limits.MAX_PLAN_ID)
    plan_is_clean = plan is not None and plan == annotations[PREFIX + "spec-plan"]
    understood = len(layouts) + len(drains) + plan_is_clean + bool(management) + bool(reservations)
    sharing, cause = _read(annotations, "spec-sharing", RULES.validate_json, limits.MAX_SHARING)
    names, _ = _read(annotations, "spec-shared-resources", _names, limits.MAX_SHARING)
    untidy = understood + bool(sharing) + bool(names) < len(_keys_of(annotations, _SPEC_KEY))
    return Spec(
        plan,
        layouts,
        management,
        reservations or (),
        garbled,
        drains,
        untidy,
        sharing or (),
        names or (),
        cause,
    )


def _names(text: str) -> tuple[str, ...]:
    return tuple(printable(name) for name in text.split(",") if name)


def encode_status(status: Status) -> dict[str, str]:
    """Within the agent's share of the Node: a refused write would report nothing at all."""
    for leaner, message_limit in _ever_leaner(status):
        annotations = _encode_status(leaner, message_limit)
        if limits.stored_bytes(annotations) <= limits.STATUS_BYTES:
            break
    return annotations


def _ever_leaner(status: Status) -> Iterator[tuple[Status, int]]:
    """Hardware, states and the faults of whole GPUs always stay. A state still says `faulty`."""
    yield status, limits.MAX_MESSAGE
    yield status, limits.SHORT_MESSAGE
    yield replace(status, holders={}), limits.SHORT_MESSAGE
    of_gpus = tuple(fault for fault in status.faults if fault.instance is None)
    yield replace(status, holders={}, faults=of_gpus), limits.SHORT_MESSAGE
    yield replace(status, holders={}, faults=of_gpus, shares={}), limits.SHORT_MESSAGE


def _encode_status(status: Status, message_limit: int) -> dict[str, str]:
    errors = {gpu: printable(error, message_limit) for gpu, error in status.gpu_errors.items()}
    faults = FAULTS.dump_json(status.faults, exclude_defaults=True).decode()
    annotations = _prefixed(
        {
            "hardware": encode_hardware(status.gpus) if status.gpus else None,
            "status-plan": status.plan,
            "status-error": _line(status.error, message_limit),
            "status-other-plugin": _line(status.other_plugin, message_limit),
            "status-faults": faults if status.faults else None,
            **{f"status-gpu-{gpu}": encode_labelled(s) for gpu, s in status.states.items()},
            **{f"status-holders-{g}": encode_labelled(h) for g, h in status.holders.items() if h},
            **{f"status-shares-{g}": encode_labelled(s) for g, s in status.shares.items() if s},
            **{f"status-error-{gpu}": error for gpu, error in errors.items()},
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
    states, garbled = _per_gpu(annotations, "status-gpu", _decode_states, limits.MAX_LAYOUT)
    errors, oversized = _per_gpu(annotations, "status-error", printable, limits.MAX_ANNOTATION)
    return Status(
        plan=_line(annotations.get(PREFIX + "status-plan"), limits.MAX_PLAN_ID),
        gpus=gpus or (),
        states=states,
        holders=_per_gpu(annotations, "status-holders", decode_labelled, limits.MAX_HOLDERS)[0],
        gpu_errors=errors | oversized | garbled,
        error=_line(annotations.get(PREFIX + "status-error")) or bad_hardware,
        other_plugin=_line(annotations.get(PREFIX + "status-other-plugin")),
        faults=_read(annotations, "status-faults", FAULTS.validate_json)[0] or (),
        shares=_per_gpu(annotations, "status-shares", _decode_tallies, limits.MAX_HOLDERS)[0],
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


def _line(text: str | None, limit: int = limits.MAX_MESSAGE) -> str | None:
    return text and printable(text, limit)


def _read(
    annotations: Mapping[str, str],
    key: str,
    decode: Callable[[str], _T],
    limit: int = limits.MAX_ANNOTATION,
) -> tuple[_T | None, str | None]:
    if PREFIX + key not in annotations:
        return None, None
    if len(annotations[PREFIX + key]) > limit:
        return None, f"annotation {PREFIX}{key} is garbled: it has over {limit} characters"
    try:
        return decode(annotations[PREFIX + key]), None
    except ValueError as error:
        return None, f"annotation {PREFIX}{key} is garbled: {cause_of(error)}"


def _per_gpu(
    annotations: Mapping[str, str], stem: str, decode: Callable[[str], _T], limit: int
) -> tuple[dict[int, _T], dict[int, str]]:
    values: dict[int, _T] = {}
    errors: dict[int, str] = {}
    indices = _indices(stem)
    for key in filter(indices.__contains__, annotations):
        value, error = _read(annotations, key.removeprefix(PREFIX), decode, limit)
        if value is not None:
            values[indices[key]] = value
        elif error:
            errors[indices[key]] = error
    return values, errors


@lru_cache
def _indices(stem: str) -> dict[str, int]:
    return {f"{PREFIX}{stem}-{index}": index for index in range(100)}
