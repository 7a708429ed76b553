"""Reservations and cooldowns, and the `spec-reservations` annotation that carries both.

They are stored on their Node, so that a new leader reads back all that safety needs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import accumulate
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter

from reslice.model.layouts import Instance, Slice
from reslice.model.limits import RESERVATIONS_BYTES
from reslice.model.names import EXPECTED
from reslice.model.records import Record


class Phase(IntEnum):
    PLACED = auto()
    """The devices are idle or are being carved, and the pod is to take them."""
    HELD = auto()
    """Other pods still run in that space, which is kept clear as they end."""
    EVICTING = auto()
    """Held, and the pods in that space are being evicted."""


class Reservation(NamedTuple):
    """Devices that are set aside for a waiting pod, until it takes them or time runs out."""

    pod: str
    uid: str
    slices: tuple[Slice, ...]
    until: int
    phase: Phase = Phase.PLACED
    assigned: bool = False
    """The pod is meant to get these very devices, so others are steered away from them."""
    victims: tuple[str, ...] = ()
    """The UIDs of the pods that are being evicted."""
    contested: bool = False
    """Two schedulers may each have a pod without a gate for such a device."""
    scheduler: str = ""
    """The agent is to ask this one whether it counts the devices. It could otherwise preempt."""

    @property
    def is_hold(self) -> bool:
        return self.phase is not Phase.PLACED

    @property
    def is_expected(self) -> bool:
        """Whether its pod has yet to be made."""
        return self.uid.startswith(EXPECTED)


@dataclass(frozen=True, slots=True)
class ModeSwitch:
    gpu: int


@dataclass(frozen=True, slots=True)
class HoldFor:
    pod: str
    uid: str


@dataclass(frozen=True, slots=True)
class EvictionFor:
    uid: str


class Cooldown(NamedTuple):
    """Something that is not to happen again for a while."""

    subject: ModeSwitch | HoldFor | EvictionFor
    until: int
    failures: int = 0
    """Switches that have failed in a row, or 1 if pods were evicted and the pod still waits."""
    cause: str = ""
    """Why the last switch failed, unless another is being tried."""


Reservations = tuple[Reservation, ...]
Cooldowns = tuple[Cooldown, ...]


class _Row(NamedTuple):
    """Either of them as the annotation has it. A cooldown has no slices."""

    pod: str
    uid: str
    slices: tuple[Slice, ...]
    until: int
    held: bool = False
    failures: int = 0
    cause: str = ""
    assigned: bool = False
    victims: tuple[str, ...] = ()
    contested: bool = False
    scheduler: str = ""


class _StoredRow(Record):
    pod: str
    uid: str
    slices: tuple[Annotated[str, Field(pattern=r"^[0-9]{1,2}:", max_length=64)], ...]
    until: int = Field(ge=0, lt=2**40)
    held: bool = False
    failures: int = 0
    cause: str = ""
    assigned: bool = False
    victims: tuple[Annotated[str, Field(max_length=320)], ...] = ()
    contested: bool = False
    scheduler: str = ""


_STORED_ROWS = TypeAdapter(list[_StoredRow])


def storable(reservations: Reservations, cooldowns: Cooldowns) -> tuple[Reservations, Cooldowns]:
    """Returns as many as fit on a Node, in their stored order.

    Cooldowns give way first, and then holds. A pod that loses its reservation is planned anew.
    """
    items: list[Reservation | Cooldown] = [*reservations, *cooldowns]
    items.sort(key=_row_of)
    if sum(map(_most_bytes, items)) > RESERVATIONS_BYTES:
        items.sort(key=lambda item: item.is_hold if isinstance(item, Reservation) else 2)
        totals = zip(items, accumulate(map(_most_bytes, items)), strict=True)
        items = sorted((item for item, total in totals if total <= RESERVATIONS_BYTES), key=_row_of)
    return _apart(items)


def encode_reservations(items: Iterable[Reservation | Cooldown]) -> str:
    stored = [
        _StoredRow.model_validate(row._asdict() | {"slices": tuple(map(_slice_text, row.slices))})
        for row in sorted(map(_row_of, items))
    ]
    return _STORED_ROWS.dump_json(stored, exclude_defaults=True).decode()


def decode_reservations(text: str) -> tuple[Reservations, Cooldowns]:
    """Leaves out a row that is neither of the two."""
    return _apart([_item_of(row) for row in _STORED_ROWS.validate_json(text)])


def _row_of(item: Reservation | Cooldown) -> _Row:
    if isinstance(item, Reservation):
        marks = item.assigned, item.victims, item.contested, item.scheduler
        return _Row(item.pod, item.uid, item.slices, item.until, item.is_hold, 0, "", *marks)
    subject, until, failures, cause = item
    match subject:
        case HoldFor(pod, uid):
            return _Row(pod, uid, (), until, held=True)
        case ModeSwitch(gpu):
            return _Row("", f"mode:{gpu}", (), until, failures=failures, cause=cause)
        case EvictionFor(uid):
            return _Row("", f"eviction:{uid}", (), until, failures=failures)


def _item_of(row: _StoredRow) -> Reservation | Cooldown | None:
    if row.slices:
        phase = Phase.PLACED if not row.held else Phase.EVICTING if row.victims else Phase.HELD
        slices = tuple(map(_parse_slice, row.slices))
        marks = row.assigned, row.victims, row.contested, row.scheduler
        return Reservation(row.pod, row.uid, slices, row.until, phase, *marks)
    if row.pod:
        return Cooldown(HoldFor(row.pod, row.uid), row.until) if row.held else None
    kind, _, name = row.uid.partition(":")
    if kind == "mode" and name.isdecimal():
        return Cooldown(ModeSwitch(int(name)), row.until, row.failures, row.cause)
    return Cooldown(EvictionFor(name), row.until, row.failures) if kind == "eviction" else None


def _slice_text(piece: Slice) -> str:
    return f"{piece.gpu}:{piece.instance}"


def _parse_slice(text: str) -> Slice:
    gpu, _, instance = text.partition(":")
    return Slice(int(gpu), Instance.parse(instance))


def _apart(items: Sequence[Reservation | Cooldown | None]) -> tuple[Reservations, Cooldowns]:
    return (
        tuple([item for item in items if isinstance(item, Reservation)]),
        tuple([item for item in items if isinstance(item, Cooldown)]),
    )


def _most_bytes(item: Reservation | Cooldown) -> int:
    row = _row_of(item)
    names = len(row.pod) + len(row.uid) + sum([len(uid) + 15 for uid in row.victims])
    failure = 40 + 4 * len(row.cause) if row.failures or row.cause else 0
    marks = 16 * row.assigned + 17 * row.contested + 15 * bool(row.scheduler) + len(row.scheduler)
    return 70 + marks + names + 28 * len(row.slices) + failure
