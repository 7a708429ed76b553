"""Every call of NVML goes through `nvml`, which counts it. Some queries may go unanswered."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pynvml

UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
ABSENT = (*UNSUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT)
_CHANGES = {
    "nvmlDeviceSetMigMode": "set_mig_mode",
    "nvmlDeviceCreateGpuInstanceWithPlacement": "create_instance",
    "nvmlGpuInstanceDestroy": "destroy_instance",
    "nvmlGpuInstanceCreateComputeInstance": "create_compute_instance",
    "nvmlComputeInstanceDestroy": "destroy_compute_instance",
}
_QUERY = "query"
"""One label for some forty functions: each would be a series on every node."""
_ROUTINE_ANSWERS = (
    *ABSENT,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_INSUFFICIENT_SIZE,
    pynvml.NVML_ERROR_TIMEOUT,
)
"""How a sound driver says no such thing, bring a larger buffer, or no event yet."""


def unless(errors: tuple[int, ...], query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in errors:
            return None
        raise


def if_answered(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


class CountedNvml:
    """Has pynvml's functions, under their own names."""

    def __init__(self) -> None:
        self.calls = dict.fromkeys([_QUERY, *_CHANGES.values()], 0)
        self.errors = dict(self.calls)
        self.observer: Callable[[str, Sequence[Any], Any, float], None] | None = None
        """Hears of each call: its name, its arguments, its result or error, and its seconds."""
        self._counting = threading.Lock()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, name, getattr(pynvml, name))

    def _call(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        label, failed, began = _CHANGES.get(name, _QUERY), False, time.monotonic()
        outcome: Any = None
        try:
            return (outcome := function(*arguments))
        except pynvml.NVMLError as error:
            outcome = error
            failed = label != _QUERY or error.value not in _ROUTINE_ANSWERS
            raise
        finally:
            with self._counting:
                self.calls[label] += 1
                self.errors[label] += failed
            if observer := self.observer:
                observer(name, arguments, outcome, time.monotonic() - began)


nvml = CountedNvml()
"""NVML is one per process, and so are its counts."""
