"""Keeps a container out of a slice until the process of its last user has ended."""

import asyncio
import math
import time
from collections.abc import Collection, Iterable, Mapping

from reslice.agent.devices import Reading
from reslice.model.layouts import WHOLE


class Vacancy:
    """A reading can be seconds old, so it clears a slice only if it began after the doubt arose."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self._doubted: dict[str, float] = {}
        """By UUID: when it last had a process, or a holder that could start one."""
        self._awaited: dict[str, float] = {}
        """When each doubted slice was allocated again."""
        self._whole: set[str] = set()

    def awaited(self, uuids: Iterable[str]) -> list[str]:
        return sorted(self._awaited.keys() & uuids)

    def note_allocation(self, uuids: Iterable[str], held: Collection[str]) -> None:
        doubted = {uuid for uuid in uuids if uuid in held or uuid in self._doubted}
        # On a whole GPU, a process may be a display server, which never ends.
        self._awaited |= dict.fromkeys(doubted - self._whole, time.monotonic())

    def note_readings(self, readings: Collection[Reading], held: Collection[str]) -> None:
        now = time.monotonic()
        devices = [(reading, device) for reading in readings for device in reading.devices]
        self._whole = {u for _, d in devices if d.place.instance == WHOLE for u in d.uuids}
        empty_at = {
            uuid: -math.inf if device.processes else reading.begun_at
            for reading, device in devices
            for uuid in device.uuids
        }
        running = (uuid for uuid, at in empty_at.items() if at == -math.inf)
        self._doubted = _unproven(self._doubted, empty_at) | dict.fromkeys([*running, *held], now)
        before, self._awaited = self._awaited, _unproven(self._awaited, empty_at)
        if before != self._awaited:
            self.changed.set()
            self.changed = asyncio.Event()


def _unproven(doubts: Mapping[str, float], empty_at: Mapping[str, float]) -> dict[str, float]:
    return {uuid: at for uuid, at in doubts.items() if empty_at.get(uuid, math.inf) < at}
