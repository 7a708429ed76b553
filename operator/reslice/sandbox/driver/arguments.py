"""The C side of a call: handles, pointers and buffers.

Where the real library would crash or overrun memory, these refuse instead.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from pynvml import NVML_ERROR_INSUFFICIENT_SIZE, NVML_ERROR_INVALID_ARGUMENT

from reslice.sandbox.driver.gpus import ComputeInstance, Gpu, GpuInstance, Refusal
from reslice.sandbox.driver.store import State, Trouble

_BYREF = type(ctypes.byref(ctypes.c_uint()))


class Kind(IntEnum):
    GPU = 1
    GPU_INSTANCE = 2
    COMPUTE_INSTANCE = 3
    MIG_DEVICE = 4


@dataclass(slots=True)
class Call:
    """One call in progress: the state that it sees, and the handles that are valid in it.

    A handle is a pointer that is never followed. Its bits hold the session (one stretch from
    init to the last shutdown), the kind, the GPU's index and the thing's serial.
    """

    state: State
    session: int
    name: str = ""
    fault: Trouble | None = None
    instance: str | None = None
    uuid: str | None = None

    def attempt(self, gpu: Gpu, instance: str | None = None, uuid: str | None = None) -> None:
        """Name what is about to change, for the log, and fail here if a test arranged that."""
        self.instance, self.uuid = instance, uuid
        self.fault = self.fault or self.state.take_fault(self.name, gpu.index, instance)
        if self.fault and not self.fault.after_effect:
            raise Refusal(self.fault.status, "made to fail")

    def handle(self, kind: Kind, gpu: Gpu, serial: int | None = None) -> int:
        prefix = (self.session % 2**20) << 3 | kind
        return (prefix << 8 | gpu.index) << 32 | (gpu.resets if serial is None else serial)

    def gpu(self, handle: Any) -> Gpu:
        gpu, serial = self._open(handle, Kind.GPU)
        if serial != gpu.resets:
            raise _bad_handle()
        return gpu

    def gpu_instance(self, handle: Any) -> tuple[Gpu, GpuInstance]:
        gpu, serial = self._open(handle, Kind.GPU_INSTANCE)
        for instance in gpu.instances:
            if instance.serial == serial:
                return gpu, instance
        raise _bad_handle()

    def compute_instance(
        self, handle: Any, kind: Kind = Kind.COMPUTE_INSTANCE
    ) -> tuple[Gpu, ComputeInstance]:
        gpu, serial = self._open(handle, kind)
        for device in gpu.devices:
            if device.serial == serial:
                return gpu, device
        raise _bad_handle()

    def device(self, handle: Any) -> tuple[Gpu, ComputeInstance | None]:
        """Open a handle that may be a GPU's or a MIG device's."""
        if address_of(handle) >> 40 & 7 == Kind.MIG_DEVICE:
            return self.compute_instance(handle, Kind.MIG_DEVICE)
        return self.gpu(handle), None

    def _open(self, handle: Any, kind: Kind) -> tuple[Gpu, int]:
        address = address_of(handle)
        index, serial = address >> 32 & 0xFF, address & 0xFFFFFFFF
        gpus = self.state.gpus
        if index >= len(gpus) or address != self.handle(kind, gpus[index], serial):
            raise _bad_handle()
        return gpus[index], serial


def gpu_index(handle: Any) -> int | None:
    """The GPU that any kind of handle belongs to, whether or not it is still valid."""
    address = address_of(handle)
    return address >> 32 & 0xFF if address else None


def number(argument: Any) -> int:
    """pynvml passes some integers bare and wraps others."""
    return int(getattr(argument, "value", argument))


def target(reference: Any) -> Any:
    """What a pointer argument points to."""
    if isinstance(reference, _BYREF):
        return reference._obj  # type: ignore[attr-defined]
    if isinstance(reference, ctypes.Array):
        return reference
    if isinstance(reference, ctypes._Pointer) and reference:
        return reference.contents
    raise Refusal(NVML_ERROR_INVALID_ARGUMENT, "not a pointer")


def put_handle(pointer: Any, handle: int) -> None:
    ctypes.c_void_p.from_buffer(pointer).value = handle


def put_text(buffer: Any, size: Any, text: str) -> None:
    if len(text.encode()) >= number(size):
        raise Refusal(NVML_ERROR_INSUFFICIENT_SIZE, "the text does not fit")
    buffer.value = text.encode()


def put_rows(array: Any, count: Any, rows: Sequence[Any]) -> None:
    """Fill an array with handles, or with structures given as tuples."""
    cells = target(array)
    if not isinstance(cells, ctypes.Array) or len(cells) < len(rows):
        raise Refusal(NVML_ERROR_INSUFFICIENT_SIZE, "the array is too short")
    for index, row in enumerate(rows):
        if isinstance(row, int):
            put_handle(cells[index], row)
        else:
            cells[index] = row
    target(count).value = len(rows)


def address_of(handle: Any) -> int:
    if not isinstance(handle, ctypes._Pointer):
        return 0
    return ctypes.c_void_p.from_buffer(handle).value or 0


def _bad_handle() -> Refusal:
    return Refusal(NVML_ERROR_INVALID_ARGUMENT, "the handle is stale or of the wrong kind")
