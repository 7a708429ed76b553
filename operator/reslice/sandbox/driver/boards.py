"""What never changes about a simulated GPU: its name, its memory and its profiles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import pynvml

from reslice.model.profiles import compute_slices
from reslice.model.text import quoted
from reslice.sandbox.driver.wiring import Port, Topology, ports

Vm = Literal["passthrough", "vgpu"]

_NO_MIG_MEMORY_MIB = 23034  # An L4's.
_MULTIPROCESSORS_PER_SLICE = {"ampere": 14, "hopper": 16, "blackwell": 18}
_COMPUTE_PROFILE_IDS = {
    1: pynvml.NVML_COMPUTE_INSTANCE_PROFILE_1_SLICE,
    2: pynvml.NVML_COMPUTE_INSTANCE_PROFILE_2_SLICE,
    3: pynvml.NVML_COMPUTE_INSTANCE_PROFILE_3_SLICE,
    4: pynvml.NVML_COMPUTE_INSTANCE_PROFILE_4_SLICE,
    6: pynvml.NVML_COMPUTE_INSTANCE_PROFILE_6_SLICE,
    7: pynvml.NVML_COMPUTE_INSTANCE_PROFILE_7_SLICE,
    8: pynvml.NVML_COMPUTE_INSTANCE_PROFILE_8_SLICE,
}


@dataclass(frozen=True)
class SimulatedGpu:
    """A GPU to put into a machine, and the state in which it starts."""

    model: str
    """A family in `geometries/`, or one of its models. Empty for a GPU without MIG."""
    mig: bool = True
    instances: Sequence[str] = ()
    """Such as `3g.40gb@4`. Each gets its full compute instance."""
    name: str | None = None
    """The product name to report, if not the model's."""
    vm: Vm | None = None
    """How a virtual machine has it. There it cannot be reset."""
    port: Port | None = None
    """None: the driver tells nothing of the topology. See `wired`."""
    board: "Board | None" = None
    """In place of the model's, as from an inventory."""
    switch_pending: bool = False

    @classmethod
    def without_mig(cls, name: str = "NVIDIA L4") -> "SimulatedGpu":
        return cls(model="", mig=False, name=name)


def wired(topology: Topology, gpus: Sequence[SimulatedGpu]) -> list[SimulatedGpu]:
    """All the GPUs of one machine, connected."""
    places = ports(topology, len(gpus))
    return [replace(gpu, port=port) for gpu, port in zip(gpus, places, strict=True)]


class GpuProfile(NamedTuple):
    name: str
    enum: int
    id: int
    slices: int
    size: int
    starts: Sequence[int]
    limit: int
    memory_mib: int
    multiprocessors: int


class ComputeProfile(NamedTuple):
    name: str
    id: int
    """Also its enum: unlike those of GPU instances, the two are equal."""
    slices: int
    limit: int
    multiprocessors: int


class Board(NamedTuple):
    name: str
    memory_mib: int
    mode_change_needs_reset: bool
    mode_survives_reboot: bool
    profiles: Sequence[GpuProfile]
    """Empty on a GPU without MIG."""
    architecture: str = "ada"

    @property
    def width(self) -> int:
        return max(profile.size for profile in self.profiles)

    def compute_profiles(self, parent: GpuProfile) -> list[ComputeProfile]:
        """The ways to fill one GPU instance. The last is the one that fills it completely."""
        per_slice = min(profile.multiprocessors for profile in self.profiles)
        parts = [
            ComputeProfile(
                f"{slices}c.{parent.name}", id_, slices, parent.slices // slices, slices * per_slice
            )
            for slices, id_ in _COMPUTE_PROFILE_IDS.items()
            # There is a 2c.3g and a 4c.7g, but no 3c.4g.
            if slices < parent.slices and 2 * slices <= parent.slices + 1
        ]
        full_id = _COMPUTE_PROFILE_IDS[parent.slices]
        if parent.slices == 1 and parent.multiprocessors > per_slice:
            # The plain profile counts one slice too, yet leaves the extra multiprocessors idle.
            parts.append(ComputeProfile(parent.name, full_id, 1, 1, per_slice))
            full_id = pynvml.NVML_COMPUTE_INSTANCE_PROFILE_1_SLICE_REV1
        full = ComputeProfile(parent.name, full_id, parent.slices, 1, parent.multiprocessors)
        return [*parts, full]


def board_of(gpu: SimulatedGpu) -> Board:
    """Describe the hardware, with plausible figures where `geometries/` has none."""
    # Imported here so that a process which only uses a machine loads no pydantic or YAML for it.
    from reslice.model.families import family_of, model_key

    if gpu.board:
        return gpu.board
    if not gpu.model and gpu.name:
        return Board(gpu.name, _NO_MIG_MEMORY_MIB, False, False, ())
    family = family_of(gpu.model)
    if family is None:
        raise ValueError(f"{quoted(gpu.model)} is no GPU family or model in geometries/")
    if not family.profiles:
        raise ValueError(f"{family.family} cannot be simulated: its MIG profiles are unknown")

    whole = max(family.profiles, key=lambda profile: profile.size)
    memory_mib = family.memory_mib or 1024 * int(whole.name.partition("g.")[2].partition("gb")[0])
    per_slice = _MULTIPROCESSORS_PER_SLICE[family.architecture]
    profiles = [
        GpuProfile(
            p.name,
            p.enum,
            p.id,
            compute_slices(p.name),
            p.size,
            p.starts,
            p.limit,
            # The driver keeps a little of each share for itself.
            p.memory_mib or int(0.98 * memory_mib * p.size / whole.size) // 64 * 64,
            p.multiprocessors or compute_slices(p.name) * per_slice,
        )
        for p in family.profiles
    ]
    spellings = [gpu.model] if gpu.model in family.models else family.models
    product = next((m for m in spellings if model_key(m) == model_key(gpu.model)), spellings[0])
    return Board(
        gpu.name or product,
        memory_mib,
        family.mode_change_needs_reset,
        family.mode_survives_reboot,
        profiles,
        family.architecture,
    )
