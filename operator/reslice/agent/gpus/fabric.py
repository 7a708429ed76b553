"""Whether a GPU has registered with its NVSwitch fabric. Until then, CUDA fails with error 802.

Every NVML call here blocks.
"""

import contextlib
import logging
import time
from ctypes import byref
from dataclasses import replace
from typing import Any

import pynvml

from reslice.agent.gpus.answers import ABSENT, unless
from reslice.agent.gpus.calls import nvml
from reslice.agent.gpus.devices import Reading

WAIT_SECONDS = 300
"""A GPU whose registration has failed still works alone, so it is not kept back for ever."""
_NO_SUCH_QUERY = (*ABSENT, pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH)

_log = logging.getLogger(__name__)


class FabricWatch:
    """Runs in the GPU's lane."""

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
