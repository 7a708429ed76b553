"""A node's GPUs as NVML reports them, and the `hardware` annotation that carries them."""

from dataclasses import dataclass
from functools import lru_cache
from operator import not_
from typing import Annotated, Literal

from pydantic import Field

from reslice.model.layouts import Grid
from reslice.model.profiles import PROFILE_PATTERN, Profile
from reslice.model.records import Record
from reslice.model.text import printable

MAX_GPUS = 64
MAX_SLOTS = 32
MAX_DIVISIONS = 2000
"""Ways to place instances side by side on one GPU; an H100 has 417. The planner searches them, so
one node's forged grid would otherwise stall it for all."""

_Mebibytes = Annotated[int, Field(ge=0, lt=2**44)]


@dataclass(frozen=True, slots=True)
class Gpu:
    index: int
    uuid: str
    model: str
    memory_mib: int
    grid: Grid | None
    """None if the GPU has no MIG. Empty if its profiles show only once MIG is on."""
    links: tuple[int, ...] = ()
    """How well it is connected to each GPU of the node, by index. Empty if unknown."""
    numa_node: int | None = None
    switch_needs_reboot: bool = False
    """A change of its MIG mode needs a reset, which its virtual machine may not allow."""


class _Profile(Record):
    name: str = Field(pattern=f"^{PROFILE_PATTERN}$")
    size: int = Field(ge=1, le=MAX_SLOTS)
    starts: tuple[Annotated[int, Field(ge=0, lt=MAX_SLOTS)], ...] = Field(max_length=MAX_SLOTS)
    limit: int = Field(ge=0, lt=2**32)
    memory_mib: _Mebibytes | None = None


class _Gpu(Record):
    index: int = Field(ge=0, lt=MAX_GPUS)
    uuid: str
    model: str
    memory_mib: _Mebibytes
    grid: int | None = Field(ge=0)
    """A position in `grids`: a node's GPUs are mostly alike, and annotations are limited."""
    links: tuple[Annotated[int, Field(ge=0, lt=10**4)], ...] = Field(
        (), max_length=MAX_GPUS, exclude_if=not_
    )
    numa_node: int | None = Field(default=None, ge=0, lt=2**14, exclude_if=lambda n: n is None)
    switch_needs_reboot: bool = Field(default=False, exclude_if=not_)


class _Hardware(Record):
    version: Literal[1]
    gpus: tuple[_Gpu, ...] = Field(max_length=MAX_GPUS)
    grids: tuple[Annotated[tuple[_Profile, ...], Field(max_length=32)], ...] = Field(
        max_length=MAX_GPUS
    )


def encode_hardware(gpus: tuple[Gpu, ...]) -> str:
    grids = list(dict.fromkeys(gpu.grid for gpu in gpus if gpu.grid is not None))
    return _Hardware(
        version=1,
        gpus=tuple(
            _Gpu(
                index=gpu.index,
                uuid=gpu.uuid,
                model=gpu.model,
                memory_mib=gpu.memory_mib,
                grid=None if gpu.grid is None else grids.index(gpu.grid),
                links=gpu.links,
                numa_node=gpu.numa_node,
                switch_needs_reboot=gpu.switch_needs_reboot,
            )
            for gpu in gpus
        ),
        grids=tuple(
            tuple(_Profile.model_validate(p, from_attributes=True) for p in grid.profiles)
            for grid in grids
        ),
    ).model_dump_json()


def decode_hardware(text: str) -> tuple[Gpu, ...]:
    hardware = _Hardware.model_validate_json(text)
    grids = [_shared_grid(profiles) for profiles in hardware.grids]
    if any(gpu.grid is not None and gpu.grid >= len(grids) for gpu in hardware.gpus):
        raise ValueError("a GPU refers to a grid that is not listed")
    if len({gpu.index for gpu in hardware.gpus}) < len(hardware.gpus):
        raise ValueError("a GPU is listed twice")
    return tuple(
        Gpu(
            gpu.index,
            printable(gpu.uuid),
            printable(gpu.model),
            gpu.memory_mib,
            None if gpu.grid is None else grids[gpu.grid],
            gpu.links,
            gpu.numa_node,
            gpu.switch_needs_reboot,
        )
        for gpu in hardware.gpus
    )


@lru_cache(maxsize=256)
def _shared_grid(profiles: tuple[_Profile, ...]) -> Grid:
    """One object per kind of GPU, so that what is derived from it is derived once."""
    if _divisions(profiles) > MAX_DIVISIONS:
        raise ValueError(f"a GPU can be divided in over {MAX_DIVISIONS} ways")
    return Grid(tuple(Profile(p.name, p.size, p.starts, p.limit, p.memory_mib) for p in profiles))


def _divisions(profiles: tuple[_Profile, ...]) -> int:
    ways_from = [1] * (2 * MAX_SLOTS)
    for slot in reversed(range(MAX_SLOTS)):
        sizes = {profile.size for profile in profiles if slot in profile.starts}
        ways_from[slot] = ways_from[slot + 1] + sum(ways_from[slot + size] for size in sizes)
    return ways_from[0]
