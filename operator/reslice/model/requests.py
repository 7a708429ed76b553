"""A request by memory and cores, and the annotation in which the webhook keeps it."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, NamedTuple

from pydantic import Field

from reslice.model.hardware import MAX_GPUS, Gpu
from reslice.model.limits import MAX_REQUEST
from reslice.model.names import GROUP
from reslice.model.records import Record

OWN_PREFIX = f"{GROUP}/gpu-"
VOLCANO_PREFIX = "volcano.sh/vgpu-"
VOLCANO_SHARERS = 10
"""Volcano's default `deviceSplitCount`. It applies where a policy sets no `replicas`."""
ALL_CORES = 100
MAX_CONTAINERS = 16

_Patterns = Annotated[tuple[Annotated[str, Field(max_length=128)], ...], Field(max_length=128)]


class Need(NamedTuple):
    """What one container reserves of one device."""

    mib: int
    cores: int
    """In percent of that device. 0: no limit."""


class ContainerRequest(Record):
    """One container's request. Memory and cores are meant for each of its devices."""

    container: str = Field(max_length=63)
    count: int = Field(default=1, ge=1, le=MAX_GPUS * 8)
    memory_mib: int = Field(default=0, ge=0, lt=2**44, alias="memoryMiB")
    memory_percent: int = Field(default=0, ge=0, le=100)
    """Of a whole GPU. It outranks `memory_mib`."""
    cores: int = Field(default=0, ge=0, le=ALL_CORES)
    """In percent of a whole GPU."""
    resource: str = Field(default="", max_length=317)
    """What it became."""
    shares: int = Field(default=1, ge=1, le=1 << 24)
    """Units of `resource` on each device."""
    plain: bool = False
    """It was written as shares of `resource`. Only the webhook has put it in these terms."""


class GpuFilter(Record):
    """Volcano's annotations that select and exclude GPUs, with Volcano's meaning."""

    types: _Patterns = ()
    not_types: _Patterns = ()
    uuids: _Patterns = ()
    not_uuids: _Patterns = ()

    def allows(self, gpu: Gpu) -> bool:
        kind = f"NVIDIA-{gpu.model}".upper()
        # Where both lists of types are given, only the first applies.
        is_named = any(pattern.upper() in kind for pattern in self.types or self.not_types)
        return (
            is_named == bool(self.types)
            and gpu.uuid not in self.not_uuids
            and (not self.uuids or gpu.uuid in self.uuids)
        )


ANY_GPU = GpuFilter()


class MemoryRequest(Record):
    """A pod's request by memory and cores."""

    containers: tuple[ContainerRequest, ...] = Field(
        min_length=1, max_length=MAX_CONTAINERS, validation_alias="asks", serialization_alias="asks"
    )
    """In the order of the pod's containers."""
    gpus: GpuFilter = Field(default_factory=lambda: ANY_GPU)
    volcano: bool = False
    terms: str = Field(default="", max_length=64)
    """A digest of the SharingPolicies by which its shares were sized."""

    @property
    def resources(self) -> frozenset[str]:
        return frozenset(container.resource for container in self.containers)

    @property
    def for_one_device(self) -> ContainerRequest | None:
        """The only container, if it asks for a single device."""
        first = self.containers[0]
        return first if len(self.containers) == first.count == 1 else None

    @property
    def is_plain(self) -> bool:
        return self.containers[0].plain

    def is_true_to(self, requests: Mapping[str, int]) -> bool:
        """Whoever writes a pod can write its annotations, and copy them from another."""
        totals: dict[str, int] = {}
        for each in self.containers:
            totals[each.resource] = totals.get(each.resource, 0) + each.count * each.shares
        return all("/" in name and requests.get(name) == n for name, n in totals.items())


def encode_request(request: MemoryRequest, written: Mapping[str, Mapping[str, str]]) -> str:
    """`written` holds each container's limits as they were typed. It is only for people."""
    stored = {"written": written, **request.model_dump(mode="json", exclude_defaults=True)}
    return json.dumps(stored, separators=(",", ":"))


def decode_request(text: str | None) -> MemoryRequest | None:
    return _decode(text) if text and len(text) <= MAX_REQUEST else None


@lru_cache(maxsize=1024)
def _decode(text: str) -> MemoryRequest | None:
    try:
        return MemoryRequest.model_validate_json(text)
    except ValueError:
        return None
