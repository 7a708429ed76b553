"""Follows a GPU's compute mode, and the MPS daemon through which an exclusive GPU is shared."""

import contextlib
import math
import time
from dataclasses import replace
from pathlib import Path

import pynvml

from reslice.agent.gpus.devices import Reading

PROC = Path("/proc")
HOST_PID_NAMESPACE = "pid:[4026531836]"
"""The kernel gives the first namespace this number on every machine."""
MPS_NAME = b"nvidia-cuda-mps"
"""Of the control daemon and its servers alike: the kernel keeps 15 characters of a name."""
RESTART_SECONDS = 60
"""A daemon that restarts within this time takes no share off offer."""


class ComputeModeWatch:
    """Runs in the GPU's lane, as /proc may block. NVML shows no daemon that has no client yet."""

    def __init__(self) -> None:
        self._modes: dict[tuple[str, ...], int | None] = {}
        self._seen_at = -math.inf

    def complete(self, reading: Reading) -> Reading:
        # A query that fails once must not put an unusable device on offer.
        self._modes = {
            d.uuids: self._modes.get(d.uuids) if d.compute_mode is None else d.compute_mode
            for d in reading.devices
        }
        devices = tuple(replace(d, compute_mode=self._modes[d.uuids]) for d in reading.devices)
        reading = replace(reading, devices=devices)
        if pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS not in self._modes.values():
            return reading
        if _daemon_runs():
            self._seen_at = time.monotonic()
        if time.monotonic() < self._seen_at + RESTART_SECONDS:
            return replace(reading, mps_runs=True)
        return replace(reading, mps_runs=False if _sees_the_host() else None)


def _daemon_runs() -> bool:
    for process in PROC.glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has ended meanwhile.
            if (process / "comm").read_bytes().strip() == MPS_NAME:
                return True
    return False


def _sees_the_host() -> bool:
    try:
        return str((PROC / "self/ns/pid").readlink()) == HOST_PID_NAMESPACE
    except OSError:
        return False
