"""Follows what can keep CUDA from starting on a sound GPU: its fabric, and its compute mode.

Until a GPU has registered with its NVSwitch fabric, CUDA fails with error 802. A GPU in an
exclusive compute mode can be shared only through an MPS daemon. Every call here blocks.
"""

import contextlib
import logging
import math
import time
from ctypes import byref
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml

from reslice.agent.hardware.devices import HOST_PID_NAMESPACE, MPS_NAME, ComputeMode, Reading
from reslice.agent.hardware.nvml.calls import ABSENT, nvml, unless

WAIT_SECONDS = 300
"""A GPU whose registration has failed still works alone, so it is not kept back for ever."""
_NO_SUCH_QUERY = (*ABSENT, pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH)
PROC = Path("/proc")
RESTART_SECONDS = 60
"""A daemon that restarts within this time takes no share off offer."""


_log = logging.getLogger(__name__)


class FabricWatch:
    """Runs in the GPU's worker."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._cause: str | None = None
        self._deadline: float | None = None
        self._has_given_up = False

    def complete(self, reading: Reading) -> Reading:
        with contextlib.suppress(pynvml.NVMLError):  # The last answer stands.
            self._cause = _cause(fabric_info(nvml.nvmlDeviceGetHandleByIndex(self._index)))
        if self._cause is None:
            self._deadline, self._has_given_up = None, False
            return reading
        self._deadline = self._deadline or time.monotonic() + WAIT_SECONDS
        if time.monotonic() < self._deadline:
            return replace(reading, fabric_wait=self._cause)
        if not self._has_given_up:
            self._has_given_up = True
            words = self._index, WAIT_SECONDS, self._cause
            _log.warning("GPU %d waits no longer than %d s: %s", *words, extra={"gpu": self._index})
        return reading


def fabric_info(gpu: Any) -> Any:
    """None if the GPU has no fabric. Older drivers have only the second query."""
    for query, info in (
        (nvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfo_v2_t()),
        (nvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t()),
    ):
        if unless(_NO_SUCH_QUERY, query, gpu, byref(info)) is not None:
            return info
    return None


def _cause(info: Any) -> str | None:
    if info is None or info.state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        return None
    if info.state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        return "Fabric Manager has not registered the GPU with the NVSwitch fabric yet"
    if info.status != pynvml.NVML_SUCCESS:
        return f"the GPU could not join the NVSwitch fabric: {pynvml.NVMLError(info.status)}"
    return None


class ComputeModeWatch:
    """Runs in the GPU's worker, as /proc may block. NVML shows no daemon that has no client yet."""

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
        if ComputeMode.EXCLUSIVE_PROCESS not in self._modes.values():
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
