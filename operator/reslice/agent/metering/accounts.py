"""NVML's figures for processes, summed for each container and device."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reslice.agent.hardware.devices import ProcessMemory, Reading
from reslice.agent.metering.containers import Container, Limit, Limits
from reslice.agent.metering.processes import Sighting
from reslice.model.layouts import Slice

STALE_SECONDS = 15
"""Three passes of an idle agent."""


class Gauged(NamedTuple):
    """A device, at one reading."""

    place: Slice
    uuid: str
    resource: str
    read_at: float
    figures: tuple[ProcessMemory, ...] | None
    """None if the reading failed, or NVML would not list the processes."""
    utilisation: int | None = None

    def is_fresh(self, now: float) -> bool:
        return self.figures is not None and now - self.read_at <= STALE_SECONDS


class Charge(NamedTuple):
    sighting: Sighting
    figure: ProcessMemory

    @property
    def mib(self) -> int:
        return self.figure.mib or 0


@dataclass(frozen=True, slots=True)
class Account:
    """What one container has of one device."""

    container: Container
    device: Gauged
    charges: tuple[Charge, ...] = ()
    limit: Limit | None = None

    @property
    def key(self) -> tuple[Container, str]:
        return self.container, self.device.uuid

    @property
    def mib(self) -> int:
        return sum(charge.mib for charge in self.charges)


@dataclass(frozen=True, slots=True)
class Books:
    accounts: tuple[Account, ...] = ()
    unattributed: tuple[tuple[Gauged, int], ...] = ()
    """Every device, with the MiB of processes that are in no known container."""


def gauged(readings: Iterable[Reading]) -> list[Gauged]:
    return [
        Gauged(
            device.place,
            device.uuids[0],
            device.resource,
            reading.begun_at,
            None if reading.error or device.processes is None else device.memory,
            reading.utilisation,
        )
        for reading in readings
        for device in reading.devices
        if device.uuids
    ]


def books_of(
    devices: Iterable[Gauged],
    sightings: Mapping[int, Sighting],
    containers: Iterable[Container],
    limits: Limits,
) -> Books:
    known = {container.origin: container for container in containers}
    accounts: list[Account] = []
    unattributed = []
    for device in devices:
        charged: dict[Container, list[Charge]] = {c: [] for c, u in limits if u == device.uuid}
        others = 0
        for figure, sighting in _sighted(device, sightings):
            if sighting and (container := known.get(sighting.process.origin)):
                charged.setdefault(container, []).append(Charge(sighting, figure))
            else:
                others += figure.mib or 0
        unattributed.append((device, others))
        accounts += (
            Account(container, device, tuple(charges), limits.get((container, device.uuid)))
            for container, charges in charged.items()
        )
    return Books(tuple(accounts), tuple(unattributed))


def _sighted(
    device: Gauged, sightings: Mapping[int, Sighting]
) -> Iterator[tuple[ProcessMemory, Sighting | None]]:
    for figure in device.figures or ():
        sighting = sightings.get(figure.pid)
        # A process that is younger than the reading may have inherited the PID that NVML meant.
        yield figure, sighting if sighting and sighting.started_by <= device.read_at else None
