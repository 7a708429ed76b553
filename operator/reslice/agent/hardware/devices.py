"""What one reading of the GPUs shows, and the job that changes one of them."""

import math
from dataclasses import dataclass, field
from enum import Flag, IntEnum, auto
from typing import NamedTuple

from reslice.model.dra.descriptions import Description
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Layout, Slice

STILL_PENDING = "the switch is pending until the GPU is reset or the node rebooted"
UNANSWERED = "NVML has not answered yet"
HOST_PID_NAMESPACE = "pid:[4026531836]"
"""The kernel gives the first namespace this number on every machine."""
MPS_NAME = b"nvidia-cuda-mps"
"""Of the control daemon and its servers alike: the kernel keeps 15 characters of a name."""


class ComputeMode(IntEnum):
    """Those that keep programs out, by NVML's numbers."""

    PROHIBITED = 2
    EXCLUSIVE_PROCESS = 3


class ProcessMemory(NamedTuple):
    pid: int
    mib: int | None
    """None where NVML has no figure."""
    utilisation: int | None = None
    """Percent of the multiprocessors' time. NVML has none under MIG."""


@dataclass(frozen=True)
class DeviceAddress:
    """A whole GPU or a slice. A slice's `minor` and `pci_bus_id` are those of its GPU."""

    uuid: str
    minor: int | None
    gpu_instance_id: int | None = None
    compute_instance_id: int | None = None
    pci_bus_id: str | None = None
    """As NVML spells it, such as 00000000:0B:00.0."""

    @property
    def is_slice(self) -> bool:
        return self.gpu_instance_id is not None


@dataclass(frozen=True, slots=True)
class Device:
    """A GPU instance, or a whole GPU. Its identity is its place: MIG UUIDs are reused."""

    place: Slice
    uuids: tuple[str, ...]
    """One for each compute instance."""
    address: DeviceAddress | None
    """None unless one compute instance fills it, which is the only form that pods can ask for."""
    processes: int | None
    """None if NVML would not tell."""
    memory: tuple[ProcessMemory, ...] = field(default=(), compare=False)
    """Each process once. Empty after any error. Figures that change are no news."""
    compute_mode: int | None = None
    """A `ComputeMode`, or another of NVML's. None if NVML would not tell."""

    @property
    def resource(self) -> str:
        return self.place.instance.resource


@dataclass(frozen=True, slots=True)
class Reading:
    """One GPU. If it could not be read, `error` says why and the rest is the last good reading."""

    gpu: Gpu | None = None
    devices: tuple[Device, ...] = ()
    error: str | None = None
    switch_pending: bool = False
    """The next reset or reboot changes its MIG mode."""
    doomed: Layout | None = None
    """What a job in progress destroys; the rest is then from before it. None if there is no job."""
    begun_at: float = field(default=-math.inf, compare=False)
    """When the last good reading began."""
    utilisation: int | None = field(default=None, compare=False)
    """Percent of the time in which a kernel ran. None under MIG, and after any error."""
    fabric_wait: str | None = None
    """Why CUDA cannot start on the GPU yet. None again once the wait has lasted too long."""
    mps_runs: bool | None = None
    """Looked for only under an exclusive compute mode. None if the host's processes are unseen."""
    needs_recovery: bool | None = None
    """Whether the driver asks for a reset, a reboot or a drain. None if it does not tell."""
    hidden: str | None = None
    """The UUID of a GPU that is not for Kubernetes, and was not read any further."""
    description: Description | None = None
    """Only where the hardware was asked to describe its GPUs."""
    nvml_index: int = field(default=0, compare=False)
    """What NVML and nvidia-smi call it now. It differs from its own index after a shift."""

    @property
    def uuid(self) -> str | None:
        return self.hidden or (self.gpu.uuid if self.gpu else None)

    @property
    def is_blank(self) -> bool:
        """Its devices are not known yet."""
        return self.begun_at == -math.inf

    @property
    def layout(self) -> Layout:
        return frozenset(device.place.instance for device in self.devices)


class Job(NamedTuple):
    """What one GPU needs to match its spec. `WHOLE` in a layout stands for MIG being off."""

    gpu: int
    target: Layout
    destroy: Layout
    """Withdrawn before the job starts. What is also in `target` is only at risk, and is kept."""
    create: Layout
    cancels: bool = False
    """It also cancels a pending switch of the MIG mode."""

    @property
    def switch(self) -> bool | None:
        """Whether it turns MIG on or off. None if neither."""
        if WHOLE in self.destroy - self.target:
            return True
        return False if WHOLE in self.create else None


class Obstacle(Flag):
    """What a failure's message names as being in the way of a MIG mode."""

    NONE = 0
    PENDING_SWITCH = auto()
    OTHER_CLIENT = auto()


class JobFailure(NamedTuple):
    """Why a job fell short. The next reading shows how far it got."""

    job: Job
    message: str
    obstacles: Obstacle = Obstacle.NONE


class Xid(NamedTuple):
    """A hardware error, by NVIDIA's number."""

    gpu: int
    """NVML's index at the time, since an XID can come before the GPU's first reading."""
    gpu_instance_id: int | None
    """None if it concerns the whole GPU."""
    number: int
    uuid: str | None = None
    """The GPU's. The indices may shift before the XID is judged."""
