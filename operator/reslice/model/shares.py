"""How devices are divided into shares, as planner and agent tell each other."""

import re
from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache
from typing import Annotated, NamedTuple, Self

from pydantic import Field, TypeAdapter, field_validator, model_validator

from reslice.model.hardware import MAX_GPUS, Gpu
from reslice.model.layouts import WHOLE, Instance, Slice
from reslice.model.policies import server_rule
from reslice.model.profiles import PROFILE_PATTERN
from reslice.model.records import Record
from reslice.model.text import quoted

MAX_RULES = 16
"""On one node."""
MAX_MEBIBYTES = 1 << 24
_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_RESOURCE = f"^{_DNS_LABEL}([.]{_DNS_LABEL})*/[A-Za-z0-9]([-A-Za-z0-9_.]{{0,61}}[A-Za-z0-9])?$"
_RESERVED = "kubernetes[.]io/|^requests[.]|^nvidia[.]com/mig-none$"
"""A kubelet registers neither of the first two. The last must never be on offer."""
_NOT_RESERVED = (
    "must not be in kubernetes.io, start with 'requests.' or be nvidia.com/mig-none; "
    "use a name such as nvidia.com/gpu-shared"
)
ONE_UNIT = "set either replicas or shareMiB"

GpuIndex = Annotated[int, Field(ge=0, lt=MAX_GPUS)]
ProfileName = Annotated[str, Field(max_length=32, pattern=f"^{PROFILE_PATTERN}$")]


class Packing(StrEnum):
    SPREAD = "Spread"
    PACK = "Pack"


class Enforcement(StrEnum):
    REPORT = "Report"
    KILL = "Kill"


class Shape(NamedTuple):
    """How the kubelet is told of one device. Its IDs change only while the device is withdrawn."""

    resource: str
    shares: int = 0
    """0: the device is listed once, under its bare UUID."""
    mib: int = 0
    """The memory allowance that comes with each share. 0 if the device's memory is unknown."""
    by_memory: bool = False
    """A pod's shares belong on one device. Time slices belong on different ones."""

    @property
    def size(self) -> int:
        return self.shares or 1

    def ids(self, uuid: str) -> tuple[str, ...]:
        return _ids(uuid, self.shares) if self.shares else (uuid,)


@lru_cache(maxsize=256)
def _ids(uuid: str, shares: int) -> tuple[str, ...]:
    return tuple(f"{uuid}::{number}" for number in range(shares))


def uuid_of(device_id: str) -> str:
    return device_id.partition("::")[0]


class Terms(Record):
    resource_name: str = Field(
        default="nvidia.com/gpu.shared",
        max_length=128,
        pattern=_RESOURCE,
        json_schema_extra=server_rule(f"!self.matches('{_RESERVED}')", _NOT_RESERVED),
    )
    """What pods ask for."""
    replicas: int | None = Field(default=None, ge=1, le=MAX_MEBIBYTES)
    """Time slices per device. A container that asks for several gets as many different devices."""
    share_mib: int | None = Field(default=None, ge=1, le=MAX_MEBIBYTES, alias="shareMiB")
    """The memory of one share. A device has as many shares as fit."""
    reserved_mib: int = Field(default=0, ge=0, le=MAX_MEBIBYTES, alias="reservedMiB")
    """Memory of each device that belongs to no share."""
    placement: Packing = Packing.SPREAD
    """Spread prefers the emptiest device, and Pack the fullest that has room."""
    allow_splitting: bool = False
    """Whether a container's shares of memory may lie on several devices, if none has room for
    all."""
    enforcement: Enforcement = Enforcement.REPORT
    """Report posts an Event when a container exceeds its memory allowance. Kill also ends its
    processes."""
    grace_period_seconds: int = Field(default=30, ge=0, le=86400)
    """For how long a container may exceed its allowance before Kill applies."""
    allow_overcommit: bool = False
    """Whether a pod may raise its allowance with the annotation reslice.dev/gpu-memory-limit."""

    @field_validator("resource_name")
    @classmethod
    def _is_not_reserved(cls, name: str) -> str:
        if re.search(_RESERVED, name):
            raise ValueError(_NOT_RESERVED)
        return name

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        if (self.replicas is None) == (self.share_mib is None):
            raise ValueError(ONE_UNIT)
        return self

    def shape(self, memory_mib: int) -> Shape | None:
        """None if not even one share fits."""
        usable = max(memory_mib - self.reserved_mib, 0)
        if self.replicas and (usable or not memory_mib):
            return Shape(self.resource_name, self.replicas, usable // self.replicas)
        if self.share_mib and usable >= self.share_mib:
            return Shape(self.resource_name, usable // self.share_mib, self.share_mib, True)
        return None


class Rule(Terms):
    """A SharingPolicy as it applies on one node."""

    policy: str = Field(max_length=253)
    gpus: tuple[GpuIndex, ...] = Field(max_length=MAX_GPUS)
    profiles: tuple[ProfileName, ...] = Field(default=(), max_length=32)
    """The slices to share on those GPUs. None: the GPUs themselves, while MIG is off."""

    def covers(self, place: Slice) -> bool:
        return place.gpu in self.gpus and place.instance.profile in (
            self.profiles or (WHOLE.profile,)
        )


RULES: TypeAdapter[tuple[Rule, ...]] = TypeAdapter(
    Annotated[tuple[Rule, ...], Field(max_length=MAX_RULES)]
)


def rule_for(rules: Iterable[Rule], place: Slice) -> Rule | None:
    for rule in rules:
        if rule.covers(place):
            return rule
    return None


def memory_of(gpu: Gpu, instance: Instance) -> int:
    """In MiB, and 0 if unknown."""
    if instance == WHOLE:
        return gpu.memory_mib
    profile = gpu.grid.by_name.get(instance.profile) if gpu.grid else None
    return (profile and profile.memory_mib) or 0


def shape_of(rules: Iterable[Rule], gpu: Gpu, instance: Instance) -> Shape:
    """The shape that a device is meant to have."""
    rule = rule_for(rules, Slice(gpu.index, instance))
    return (rule and rule.shape(memory_of(gpu, instance))) or Shape(instance.resource)


class Tally(NamedTuple):
    """A device that is on offer in shares, or under another name than its own."""

    resource: str
    used: int
    total: int

    def __str__(self) -> str:
        return f"{self.resource}:{self.used}/{self.total}"

    @staticmethod
    def parse(text: str) -> "Tally":
        resource, _, counts = text.partition(":")
        used, _, total = counts.partition("/")
        if not all(n.isascii() and n.isdigit() and len(n) < 10 for n in (used, total)):
            raise ValueError(f"{quoted(text)} is not a count such as nvidia.com/gpu.shared:1/4")
        return Tally(resource, int(used), int(total))
