"""Keeps a container out of a device until the process of its last user has ended."""

import asyncio
import math
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from reslice.agent.hardware.devices import Device, Reading
from reslice.model.layouts import WHOLE

RESIDENT_SECONDS = 20
"""A process that stays on a whole GPU for longer is taken for the host's, as a display server."""


class LingeringProcesses:
    """A reading can be seconds old, so it clears a device only if it began after the doubt."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self._doubted: dict[str, float] = {}
        """By UUID: when it last had a process, or a holder that could start one."""
        self._awaited: dict[str, float] = {}
        """When each doubted device was allocated again."""
        self._residents: dict[str, set[int]] = {}
        """The host's processes on each whole GPU. They may never end."""

    def awaited(self, uuids: Iterable[str]) -> list[str]:
        return sorted(self._awaited.keys() & uuids)

    def note_allocation(self, uuids: Iterable[str], held: Collection[str]) -> None:
        doubted = {uuid for uuid in uuids if uuid in held or uuid in self._doubted}
        self._awaited |= dict.fromkeys(doubted, time.monotonic())

    def note_readings(self, readings: Collection[Reading], held: Collection[str]) -> None:
        now = time.monotonic()
        devices = [(reading, device) for reading in readings for device in reading.devices]
        for _, device in devices:
            if device.place.instance == WHOLE and self._has_no_pod(device.uuids[0], held, now):
                self._residents[device.uuids[0]] = {process.pid for process in device.memory}
        empty_at = {
            uuid: -math.inf if self._guests(device) else reading.begun_at
            for reading, device in devices
            for uuid in device.uuids
        }
        running = (uuid for uuid, at in empty_at.items() if at == -math.inf)
        self._doubted = _unproven(self._doubted, empty_at) | dict.fromkeys([*running, *held], now)
        before, self._awaited = self._awaited, _unproven(self._awaited, empty_at)
        if before != self._awaited:
            self.changed.set()
            self.changed = asyncio.Event()

    def _has_no_pod(self, uuid: str, held: Collection[str], now: float) -> bool:
        if uuid in self._awaited:
            return now > self._awaited[uuid] + RESIDENT_SECONDS
        return uuid not in held and uuid not in self._doubted

    def without_residents(self, devices: Iterable[Device]) -> list[Device]:
        return [replace(device, processes=self._guests(device)) for device in devices]

    def _guests(self, device: Device) -> int:
        residents = {pid for uuid in device.uuids for pid in self._residents.get(uuid, ())}
        return (device.processes or 0) - sum(p.pid in residents for p in device.memory)


def _unproven(doubts: Mapping[str, float], empty_at: Mapping[str, float]) -> dict[str, float]:
    return {uuid: at for uuid, at in doubts.items() if empty_at.get(uuid, math.inf) < at}
