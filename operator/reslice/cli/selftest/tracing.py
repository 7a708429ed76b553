"""Records NVML's answers, leaving out whatever would identify a machine or its users."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import pynvml

from reslice.model.records import Record

_BYREF = type(ctypes.byref(ctypes.c_uint()))
_PUBLIC_TEXTS = ("nvmlDeviceGetName", "nvmlSystemGetDriverVersion")
_PUBLIC_FIELDS = (
    *("id", "profileId", "placement", "start", "size", "sliceCount", "instanceCount"),
    *("multiprocessorCount", "memorySizeMB", "total", "gpu", "smUtil", "usedGpuMemory"),
    *("state", "status", "healthMask", "nvmlReturn", "value", "uiVal"),
)
"""A list of what to keep, so that a field which a later driver adds stays out."""


class Call(Record):
    name: str
    gpu: int | None = None
    arguments: tuple[int, ...] = ()
    """Those that are numbers, such as a profile's enum."""
    answer: Any = None
    """What it wrote through its pointers, or else what it returned."""
    error: str | None = None
    times: int = 1
    slowest_ms: float = 0


class Trace:
    """An observer for `nvml`. Calls that are alike and answer alike make one entry."""

    def __init__(self) -> None:
        self._calls: dict[str, Call] = {}
        self._gpus: dict[int | None, int | None] = {}
        """By the address of each handle."""
        self._lock = threading.Lock()

    @property
    def calls(self) -> tuple[Call, ...]:
        with self._lock:
            return tuple(sorted(self._calls.values(), key=lambda call: call.gpu or 0))

    def __call__(self, name: str, arguments: Sequence[Any], outcome: Any, seconds: float) -> None:
        with self._lock:
            numbers = tuple(each for each in arguments if isinstance(each, int))
            handles = [_address(each) for each in arguments if isinstance(each, ctypes._Pointer)]
            gpu = self._gpus.get(handles[0]) if handles else None
            if name == "nvmlDeviceGetHandleByIndex":
                gpu, numbers = numbers[0], ()
            if name == "nvmlDeviceGetProcessUtilization":
                numbers = ()  # The time of day.
            answer, error = None, None
            if isinstance(outcome, pynvml.NVMLError):
                error = str(outcome)
            elif name in _PUBLIC_TEXTS:
                answer = outcome
            else:
                answer = self._plain(_written(arguments) or outcome, gpu)
            call = Call(name=name, gpu=gpu, arguments=numbers, answer=answer, error=error, times=0)
            old = self._calls.get(key := call.model_dump_json(), call)
            slowest = max(old.slowest_ms, round(1000 * seconds, 2))
            self._calls[key] = old.model_copy(
                update={"times": old.times + 1, "slowest_ms": slowest}
            )

    def _plain(self, value: Any, gpu: int | None) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, ctypes._Pointer):
            self._gpus[_address(value)] = gpu
            return "handle"
        if isinstance(value, ctypes._SimpleCData):
            return self._plain(value.value, gpu)
        if isinstance(value, str | bytes):
            return "text"
        if isinstance(value, list | tuple | ctypes.Array):
            return [self._plain(each, gpu) for each in value]
        fields = (field for field in _PUBLIC_FIELDS if hasattr(value, field))
        return {field: self._plain(getattr(value, field), gpu) for field in fields}


def _written(arguments: Sequence[Any]) -> list[Any]:
    targets = [each._obj for each in arguments if isinstance(each, _BYREF)]  # type: ignore[attr-defined]
    arrays = [each for each in arguments if isinstance(each, ctypes.Array)]
    return [arrays[0][: targets[0].value]] if arrays else targets


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
