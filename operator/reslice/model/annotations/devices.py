"""The `status-devices` annotation: each device's holders, whether it is on offer, what fails."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Annotated

from pydantic import Field

from reslice.model.layouts import Instance, Slice
from reslice.model.records import Record

MAX_FAILURES = 3
"""The count stops here, or a GPU that stays broken would cause a write at every retry."""


class Step(StrEnum):
    CREATE = "create"
    DESTROY = "destroy"
    """Includes taking the device off offer, which comes first."""


class StepFailure(Record):
    """A step that the present spec needs, and that the agent's last attempts have left undone."""

    step: Step
    count: int = Field(ge=1)
    """Attempts in a row, up to `MAX_FAILURES`."""
    since: int = Field(ge=0, lt=2**40)
    """The Unix time of the first, by the node's clock."""


@dataclass(frozen=True, slots=True)
class DeviceStatus:
    """What the agent says of one slice or whole GPU."""

    state: str | None
    """A `State`, or a later release's word. None if the device does not exist."""
    holders: Mapping[str, int] = field(default_factory=dict)
    """By pod UID, the number of shares, which is 1 on a device that is not shared.

    A device can be in use with no holder: by a force-deleted pod, or by a process of the host.
    A placeholder is a holder, although its device is `free`.
    """
    offered: bool = True
    """False once the kubelet has confirmed that it hands the device to no further pod."""
    failure: StepFailure | None = None


class _Entry(Record):
    holders: dict[str, Annotated[int, Field(ge=1, lt=2**32)]] = Field(default={})
    offered: bool = True
    failure: StepFailure | None = None


class _Stored(Record):
    devices: dict[str, _Entry] = Field(default={})
    """By `<gpu>:<instance>`. A device that is on offer, unheld and sound is left out."""
    unlocated: tuple[str, ...] = ()
    """The UIDs of admitted pods that asked for devices, but hold none that the agent can see."""


_PLAIN = _Entry()


@dataclass(frozen=True)
class DeviceReport:
    """The annotation's text. It is parsed on first use: a plan looks at few of its many nodes."""

    text: str

    @staticmethod
    def of(devices: Mapping[Slice, DeviceStatus], unlocated: Iterable[str] = ()) -> "DeviceReport":
        entries = {
            f"{gpu}:{instance}": _Entry(
                holders=dict(sorted(d.holders.items())), offered=d.offered, failure=d.failure
            )
            for (gpu, instance), d in sorted(devices.items())
            if d.holders or d.failure or not d.offered
        }
        stored = _Stored(devices=entries, unlocated=tuple(sorted(unlocated)))
        return DeviceReport(stored.model_dump_json(exclude_defaults=True))

    @property
    def is_readable(self) -> bool:
        return self._parsed is not None

    def device(self, place: Slice, state: str | None) -> DeviceStatus:
        entry = self._entries.get(place, _PLAIN)
        offered = entry.offered and state is not None
        return DeviceStatus(state, entry.holders, offered, entry.failure)

    @cached_property
    def failures(self) -> Mapping[Slice, StepFailure]:
        if '"failure"' not in self.text:  # Every plan asks this of every node.
            return {}
        return {place: entry.failure for place, entry in self._entries.items() if entry.failure}

    @cached_property
    def pods(self) -> frozenset[str]:
        """The UIDs of those whose devices, if they have any, show as in use."""
        unlocated = self._parsed[1] if self._parsed else ()
        return frozenset(unlocated).union(*(entry.holders for entry in self._entries.values()))

    @property
    def _entries(self) -> Mapping[Slice, _Entry]:
        return self._parsed[0] if self._parsed else {}

    @cached_property
    def _parsed(self) -> tuple[dict[Slice, _Entry], tuple[str, ...]] | None:
        try:
            stored = _Stored.model_validate_json(self.text)
            return {_place(key): entry for key, entry in stored.devices.items()}, stored.unlocated
        except ValueError:
            return None


def _place(text: str) -> Slice:
    gpu, _, instance = text.partition(":")
    return Slice(int(gpu), Instance.parse(instance))
