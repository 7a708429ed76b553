"""The GPU families in `geometries/`. On a real node, NVML's answers outrank them."""

import re
from functools import cache
from typing import Literal

import yaml

from reslice.model.data import data_folder
from reslice.model.layouts import Grid
from reslice.model.profiles import Profile
from reslice.model.records import Record

Evidence = Literal["real-output", "vendor-doc", "inferred", "unknown"]


class FamilyProfile(Record):
    name: str
    enum: int
    """NVML_GPU_INSTANCE_PROFILE_*, which only the profile query takes."""
    id: int
    """What every other NVML call takes."""
    size: int
    starts: tuple[int, ...]
    limit: int
    memory_mib: int | None = None
    multiprocessors: int | None = None


class Family(Record):
    family: str
    architecture: str
    models: tuple[str, ...]
    memory_mib: int | None = None
    mode_change_needs_reset: bool
    mode_survives_reboot: bool
    profiles: tuple[FamilyProfile, ...]
    evidence: dict[str, Evidence]
    notes: tuple[str, ...] = ()
    sources: tuple[str, ...]

    @property
    def grid(self) -> Grid:
        return Grid(
            tuple(Profile(p.name, p.size, p.starts, p.limit, p.memory_mib) for p in self.profiles)
        )


def model_key(name: str) -> str:
    """Make NVML's name and the gpu.product label of one model compare equal."""
    return re.sub(r"[\s-]", "", name).lower().removeprefix("nvidia")


@cache
def families() -> tuple[Family, ...]:
    return tuple(
        Family.model_validate(yaml.load(path.read_bytes(), yaml.CSafeLoader))
        for path in sorted(data_folder("geometries").glob("*.yaml"))
    )


def family_of(model: str) -> Family | None:
    """Look a family up by one of its models' names, or by its own."""
    key = model_key(model)
    return next((f for f in families() if key in map(model_key, (f.family, *f.models))), None)
