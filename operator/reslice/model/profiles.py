"""MIG profiles, their names, and the resource names under which pods ask for them."""

import re
from dataclasses import dataclass
from functools import lru_cache

from reslice.model.text import quoted

WHOLE_GPU = "nvidia.com/gpu"
WHOLE_PROFILE = "whole"
MIG_PREFIX = "nvidia.com/mig-"
PROFILE_PATTERN = r"[1-9][0-9]?g[.][1-9][0-9]{0,3}gb([+]me|[+]me[.]all|[+]gfx|-me)?"

_PROFILE = re.compile(PROFILE_PATTERN)
_COMPUTE_OF_A_GPU = 7
"""Only to rank pods by size, so it does no harm that some models have 4."""


@dataclass(frozen=True, slots=True)
class Profile:
    """One shape of instance, as a particular GPU model offers it."""

    name: str
    size: int
    """Slots that an instance covers."""
    starts: tuple[int, ...]
    limit: int
    """Most instances per GPU."""
    memory_mib: int | None = None


def checked_profile(name: str) -> str:
    if not _PROFILE.fullmatch(name):
        raise ValueError(f"{quoted(name)} is not a profile name such as 1g.10gb or 1g.10gb+me")
    return name


@lru_cache(maxsize=1024)
def compute_slices(profile: str) -> int:
    """0 for a name that is no profile's, which a pod may ask for all the same."""
    if profile == WHOLE_PROFILE:
        return _COMPUTE_OF_A_GPU
    return int(profile.partition("g.")[0]) if _PROFILE.fullmatch(profile) else 0


def variant(profile: str) -> str:
    """The suffix: `+me`, `+me.all`, `-me`, `+gfx`, or nothing."""
    return profile.partition("gb")[2]


def kind_of(resource: str) -> str:
    """What a resource is called in planning: a profile, `whole`, or else by its own name."""
    if resource == WHOLE_GPU:
        return WHOLE_PROFILE
    profile = profile_of(resource)
    return profile if profile and _PROFILE.fullmatch(profile) else resource


def is_slice(kind: str) -> bool:
    return kind != WHOLE_PROFILE and "/" not in kind


def resource_of(kind: str) -> str:
    if is_slice(kind):
        return MIG_PREFIX + kind.replace("+", ".")
    return WHOLE_GPU if kind == WHOLE_PROFILE else kind


@lru_cache(maxsize=1024)
def profile_of(resource: str) -> str | None:
    """The profile that a resource name asks for, which need not exist. None if it is not MIG."""
    if not resource.startswith(MIG_PREFIX) or resource == MIG_PREFIX + WHOLE_PROFILE:
        return None
    return resource.removeprefix(MIG_PREFIX).replace("gb.", "gb+")


def profile_name(slices: int, memory_mib: int, gpu_memory_mib: int, suffix: str = "") -> str:
    """Name a profile as NVIDIA's device plugin does, so that pod specs carry over.

    The size is a share of the board in eighths, with halves rounded up. Rounding the
    profile's own memory gives names that no pod asks for, such as 7g.79gb.
    """
    eighths = -(-8 * memory_mib // gpu_memory_mib)
    board_gb = -(-gpu_memory_mib // 1024)
    return f"{slices}g.{(eighths * board_gb + 4) // 8}gb{suffix}"
