"""Reservations, and the `spec-reservations` annotation that carries them."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter

from reslice.model.layouts import Instance, Slice
from reslice.model.limits import RESERVATIONS_BYTES
from reslice.model.records import Record


class Reservation(NamedTuple):
    """Devices that are set aside for a waiting pod, until it takes them or time runs out.

    One without a pod keeps a GPU in its MIG mode.
    """

    pod: str
    uid: str
    slices: tuple[Slice, ...]
    until: int
    held: bool = False
    """Other pods still run in that space, which is kept clear as they end."""
    failures: int = 0
    """Switches of that mode that have failed in a row."""
    cause: str = ""
    """Of the last one, unless another is being tried."""
    assigned: bool = False
    """The pod is meant to get these very devices, so others are steered away from them."""
    victims: tuple[str, ...] = ()
    """The UIDs of the pods that are evicted to clear a hold."""


class _StoredReservation(Record):
    pod: str
    uid: str
    slices: tuple[Annotated[str, Field(pattern=r"^[0-9]{1,2}:", max_length=64)], ...]
    until: int = Field(ge=0, lt=2**40)
    held: bool = False
    failures: int = 0
    cause: str = ""
    assigned: bool = False
    victims: tuple[Annotated[str, Field(max_length=320)], ...] = ()


_RESERVATIONS = TypeAdapter(list[_StoredReservation])


def storable(reservations: tuple[Reservation, ...]) -> tuple[Reservation, ...]:
    """As many as fit on a Node, carves before holds. A pod that loses its own is planned anew."""
    if sum(map(_most_bytes, reservations)) <= RESERVATIONS_BYTES:
        return reservations
    ranked = sorted(reservations, key=lambda r: (not r.slices, r.held))
    totals = zip(ranked, accumulate(map(_most_bytes, ranked)), strict=True)
    return tuple(sorted(r for r, total in totals if total <= RESERVATIONS_BYTES))


def _most_bytes(reservation: Reservation) -> int:
    names = len(reservation.pod) + len(reservation.uid)
    names += sum(len(uid) + 15 for uid in reservation.victims)
    failure = 40 + 4 * len(reservation.cause) if reservation.failures or reservation.cause else 0
    return 70 + 16 * reservation.assigned + names + 28 * len(reservation.slices) + failure


def encode_reservations(reservations: Iterable[Reservation]) -> str:
    stored = [
        _StoredReservation(
            pod=r.pod,
            uid=r.uid,
            slices=tuple(f"{gpu}:{instance}" for gpu, instance in r.slices),
            until=r.until,
            held=r.held,
            failures=r.failures,
            cause=r.cause,
            assigned=r.assigned,
            victims=r.victims,
        )
        for r in reservations
    ]
    return _RESERVATIONS.dump_json(stored, exclude_defaults=True).decode()


def decode_reservations(text: str) -> tuple[Reservation, ...]:
    def parse(item: str) -> Slice:
        gpu, _, instance = item.partition(":")
        return Slice(int(gpu), Instance.parse(instance))

    return tuple(
        Reservation(
            r.pod,
            r.uid,
            tuple(map(parse, r.slices)),
            r.until,
            r.held,
            r.failures,
            r.cause,
            r.assigned,
            r.victims,
        )
        for r in _RESERVATIONS.validate_json(text)
    )
