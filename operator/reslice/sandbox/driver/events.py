"""Event sets. Like their file descriptors on hardware, they belong to one process and session."""

import itertools
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from pynvml import (
    NVML_ERROR_INVALID_ARGUMENT,
    NVML_ERROR_NOT_SUPPORTED,
    NVML_ERROR_TIMEOUT,
    nvmlEventTypeXidCriticalError,
)

from reslice.sandbox.driver.arguments import Call, Kind, address_of, number, put_handle, target
from reslice.sandbox.driver.gpus import Refusal
from reslice.sandbox.driver.store import State, Store, Xid

_POLL_SECONDS = 0.005

_handles = itertools.count(1)


@dataclass
class _EventSet:
    unseen: dict[tuple[int, int], int] = field(default_factory=dict)
    """For each GPU registered, and its count of resets then: where to look on in `State.xids`."""
    marks: ExitStack = field(default_factory=ExitStack)


class EventSets:
    """After the `Call`, each entry point takes its C arguments."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._sets: dict[int, _EventSet] = {}

    def create(self, call: Call, out: Any) -> None:
        handle = next(_handles)
        with self._lock:
            self._sets[handle] = _EventSet()
        put_handle(target(out), handle)

    def register(self, call: Call, device: Any, types: Any, handle: Any) -> None:
        gpu = call.gpu(device)
        if number(types) != nvmlEventTypeXidCriticalError:
            raise Refusal(NVML_ERROR_NOT_SUPPORTED, "only XIDs are simulated")
        with self._lock:
            events = self._open(handle)
            events.unseen.setdefault((gpu.index, gpu.resets), len(call.state.xids))
            events.marks.enter_context(self._store.present(gpu.watch_mark))

    def wait(self, call: Call, handle: Any, out: Any, milliseconds: Any) -> None:
        deadline = time.monotonic() + number(milliseconds) / 1000
        while not (xid := self._take(handle, self._store.read())):
            if not number(milliseconds) or time.monotonic() >= deadline:
                raise Refusal(NVML_ERROR_TIMEOUT, "no event has arrived")
            time.sleep(_POLL_SECONDS)
        data = target(out)
        put_handle(data.device, call.handle(Kind.GPU, call.state.gpus[xid.gpu], xid.resets))
        data.eventType, data.eventData = nvmlEventTypeXidCriticalError, xid.code
        data.gpuInstanceId, data.computeInstanceId = xid.instance_id, xid.compute_id

    def free(self, call: Call, handle: Any) -> None:
        with self._lock:
            self._open(handle).marks.close()
            del self._sets[address_of(handle)]

    def free_all(self) -> None:
        with self._lock:
            while self._sets:
                self._sets.popitem()[1].marks.close()

    def _take(self, handle: Any, state: State) -> Xid | None:
        with self._lock:
            unseen = self._open(handle).unseen
            for position in range(min(unseen.values(), default=0), len(state.xids)):
                xid = state.xids[position]
                if position >= unseen.get((xid.gpu, xid.resets), len(state.xids)):
                    unseen[xid.gpu, xid.resets] = position + 1
                    return xid
        return None

    def _open(self, handle: Any) -> _EventSet:
        if address_of(handle) not in self._sets:
            raise Refusal(
                NVML_ERROR_INVALID_ARGUMENT, "the event set is freed or from a past session"
            )
        return self._sets[address_of(handle)]
