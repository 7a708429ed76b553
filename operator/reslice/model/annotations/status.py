"""The annotations that the agent writes."""

import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache

from pydantic import TypeAdapter

from reslice.model import limits
from reslice.model.annotations.devices import DeviceReport
from reslice.model.annotations.instances import decode_labelled, encode_labelled
from reslice.model.annotations.keys import PREFIX, one_line, patch, prefixed, read, read_per_gpu
from reslice.model.dra.descriptions import DraStatus, decode_dra, encode_dra
from reslice.model.faults import FAULTS, Fault
from reslice.model.hardware import Gpu, decode_hardware, encode_hardware
from reslice.model.layouts import Instance
from reslice.model.shares import Tally
from reslice.model.text import printable

_SEAL = f"{PREFIX}status-seal"
_HAS_DEVICES = ',"hasDeviceStatus":true}'
"""The end of `hardware` while `status-devices` is kept up. An agent that does not know the latter
leaves it behind, stale, but rewrites `hardware` without this key."""
_STATUS_KEY = re.compile(
    r"hardware|status-(gpu|holders|shares|error)-.*"
    r"|status-(plan|error|faults|devices|other-plugin|placeholder|counted|dra|seal)"
)


Counted = Mapping[str, Mapping[str, int]]
"""By scheduler and resource, the least that it has seen as allocatable. Only if it was asked."""
_COUNTED = TypeAdapter[Counted](Counted)


class State(StrEnum):
    FREE = "free"
    USED = "used"
    INCOMPLETE = "incomplete"
    """A GPU instance with no compute instance: it takes space and cannot be offered."""
    SPLIT = "split"
    """Divided into partial compute instances by someone else: never offered or destroyed."""
    FAULTY = "faulty"
    """It or its GPU has a fault: never offered or destroyed. A pod may still hold it."""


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
    placeholder_refusal: str | None = None
    """Why the API server would refuse a placeholder. Devices are still created and offered."""
    devices: DeviceReport | None = None
    """None from an older agent, from one that does not serve, and on a Node short of bytes.

    `model/device_status.py` answers for it either way.
    """
    counted: Counted = field(default_factory=dict)
    dra: DraStatus | None = None
    """None unless the node is served through DRA."""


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
    status = replace(status, devices=None, counted={})
    yield status, limits.MAX_MESSAGE
    yield status, limits.SHORT_MESSAGE
    yield replace(status, holders={}), limits.SHORT_MESSAGE
    of_gpus = tuple(fault for fault in status.faults if fault.instance is None)
    yield replace(status, holders={}, faults=of_gpus), limits.SHORT_MESSAGE
    yield replace(status, holders={}, faults=of_gpus, shares={}), limits.SHORT_MESSAGE


def _encode_status(status: Status, message_limit: int) -> dict[str, str]:
    errors = {gpu: printable(error, message_limit) for gpu, error in status.gpu_errors.items()}
    faults = FAULTS.dump_json(status.faults, exclude_defaults=True).decode()
    hardware = encode_hardware(status.gpus) if status.gpus else None
    devices = status.devices.text if status.devices and hardware else None
    annotations = prefixed(
        {
            "hardware": hardware[:-1] + _HAS_DEVICES if hardware and devices else hardware,
            "status-devices": devices,
            "status-plan": status.plan,
            "status-error": one_line(status.error, message_limit),
            "status-other-plugin": one_line(status.other_plugin, message_limit),
            "status-placeholder": one_line(status.placeholder_refusal, message_limit),
            "status-counted": _COUNTED.dump_json(status.counted).decode()
            if status.counted
            else None,
            "status-dra": encode_dra(status.dra) if status.dra else None,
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
    gpus, bad_hardware = read(annotations, "hardware", decode_hardware)
    states, garbled = read_per_gpu(annotations, "status-gpu", _decode_states, limits.MAX_LAYOUT)
    errors, oversized = read_per_gpu(annotations, "status-error", printable, limits.MAX_ANNOTATION)
    is_kept_up = annotations.get(PREFIX + "hardware", "").endswith(_HAS_DEVICES)
    dra, bad_dra = read(annotations, "status-dra", decode_dra)
    return Status(
        plan=one_line(annotations.get(PREFIX + "status-plan"), limits.MAX_PLAN_ID),
        gpus=gpus or (),
        states=states,
        holders=read_per_gpu(annotations, "status-holders", decode_labelled, limits.MAX_HOLDERS)[0],
        gpu_errors=errors | oversized | garbled,
        error=one_line(annotations.get(PREFIX + "status-error")) or bad_hardware or bad_dra,
        other_plugin=one_line(annotations.get(PREFIX + "status-other-plugin")),
        placeholder_refusal=one_line(annotations.get(PREFIX + "status-placeholder")),
        faults=read(annotations, "status-faults", FAULTS.validate_json)[0] or (),
        shares=read_per_gpu(annotations, "status-shares", _decode_tallies, limits.MAX_HOLDERS)[0],
        devices=read(annotations, "status-devices", DeviceReport)[0] if is_kept_up else None,
        counted=read(annotations, "status-counted", _COUNTED.validate_json)[0] or {},
        dra=dra,
    )


@lru_cache(maxsize=1 << 15)
def _decode_states(text: str) -> Mapping[Instance, str]:
    """Thousands of GPUs are in the same state, and share one value."""
    return decode_labelled(text)


def _decode_tallies(text: str) -> dict[Instance, Tally]:
    return {instance: Tally.parse(label) for instance, label in decode_labelled(text).items()}


def status_patch(current: Mapping[str, str], status: Status) -> dict[str, str | None]:
    return patch(current, encode_status(status), _STATUS_KEY)
