"""A machine's GPUs, read once and never changed, for `reslice doctor --local`.

An inventory ends up in public bug reports. So it has no place for what would identify a machine
or its users: no UUID, serial number, PCI address, host name or process.
"""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import pynvml
from pydantic import ConfigDict, Field

from reslice.agent.hardware.devices import Device
from reslice.agent.hardware.driver_root import load_library
from reslice.agent.hardware.nvml.calls import if_answered, nvml
from reslice.agent.hardware.nvml.card import Card, RefusedError
from reslice.model.hardware import MAX_GPUS, MAX_SLOTS, Gpu
from reslice.model.layouts import WHOLE, in_order
from reslice.model.profiles import PROFILE_PATTERN
from reslice.model.records import Record

Compute = Literal["full", "none", "partial"]
Vm = Literal["passthrough", "vgpu"]
ARCHITECTURES = {
    value: name.removeprefix("NVML_DEVICE_ARCH_").lower()
    for name, value in vars(pynvml).items()
    if name.startswith("NVML_DEVICE_ARCH_")
}
_VMS: dict[int, Vm] = {
    pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH: "passthrough",
    pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU: "vgpu",
}
_Count = Annotated[int, Field(ge=0, lt=2**32)]


class _Part(Record):
    # A key that pasting has moved to another level must not go missing in silence.
    model_config = ConfigDict(extra="forbid")


class ListedProfile(_Part):
    """With the keys of `geometries/`, so that a new model's lines can be copied there."""

    name: str = Field(pattern=f"^{PROFILE_PATTERN}$")
    size: int = Field(ge=1, le=MAX_SLOTS)
    starts: tuple[_Count, ...] = Field(max_length=MAX_SLOTS)
    limit: _Count
    enum: _Count
    id: _Count
    memory_mib: _Count
    multiprocessors: _Count


class ListedBoard(_Part):
    model: str = Field(max_length=80)
    architecture: str
    memory_mib: _Count
    profiles: tuple[ListedProfile, ...] | None = None
    """None without MIG. Empty if the driver lists none, as older ones do while MIG is off."""


class ListedGpu(_Part):
    index: _Count
    board: _Count | None = None
    """A position in `boards`. None if the GPU does not answer at all."""
    mig: bool = False
    switch_pending: bool = False
    vm: Vm | None = None
    instances: dict[str, Compute] = Field(default={})
    error: str | None = None


class Inventory(Record):
    inventory: Literal[1]
    """The version of this format."""
    reslice: str
    driver: str | None = Field(default=None, max_length=60)
    boards: tuple[ListedBoard, ...] = Field(max_length=MAX_GPUS)
    gpus: tuple[ListedGpu, ...] = Field(max_length=MAX_GPUS)


def take_inventory(driver_root: Path | None) -> Inventory:
    """Raises NVMLError or OSError if the driver cannot be used at all."""
    load_library(driver_root)
    nvml.nvmlInit()
    try:
        driver = if_answered(nvml.nvmlSystemGetDriverVersion)
        boards: list[ListedBoard] = []
        gpus = tuple(_look_at(index, boards) for index in range(nvml.nvmlDeviceGetCount()))
    finally:
        if_answered(nvml.nvmlShutdown)
    release = version("reslice")
    return Inventory(inventory=1, reslice=release, driver=driver, boards=tuple(boards), gpus=gpus)


def _look_at(index: int, boards: list[ListedBoard]) -> ListedGpu:
    """Adds its board to `boards`, if that is new."""
    listed = ListedGpu(index=index)
    try:
        card, handle = Card(index), nvml.nvmlDeviceGetHandleByIndex(index)
        architecture = if_answered(nvml.nvmlDeviceGetArchitecture, handle)
        board = _board(card, card.describe(), ARCHITECTURES.get(architecture, "unknown"))
        if board not in boards:
            boards.append(board)
        mig, pending = card.mig_mode or (False, False)
        vm = _VMS.get(if_answered(nvml.nvmlDeviceGetVirtualizationMode, handle))
        listed = ListedGpu(
            index=index, board=boards.index(board), mig=mig, switch_pending=mig != pending, vm=vm
        )
        devices = {device.place.instance: device for device in card.read().devices}
    except (pynvml.NVMLError, RefusedError) as error:
        return listed.model_copy(update={"error": str(error)})
    instances = {str(i): _compute(devices[i]) for i in in_order(devices) if i != WHOLE}
    return listed.model_copy(update={"instances": instances})


def _board(card: Card, gpu: Gpu, architecture: str) -> ListedBoard:
    profiles = None
    if gpu.grid is not None:
        # Not the whole grid, which is that of `geometries/` where the driver lists nothing.
        profiles = tuple(
            ListedProfile(
                name=name,
                size=profile.size,
                starts=profile.starts,
                limit=info.instanceCount,
                enum=enum,
                id=info.id,
                memory_mib=info.memorySizeMB,
                multiprocessors=info.multiprocessorCount,
            )
            for name, enum, info in card.profiles()
            if (profile := gpu.grid.by_name.get(name))
        )
    return ListedBoard(
        model=gpu.model, architecture=architecture, memory_mib=gpu.memory_mib, profiles=profiles
    )


def _compute(device: Device) -> Compute:
    if device.address:
        return "full"
    return "partial" if device.uuids else "none"
