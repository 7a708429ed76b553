"""SharingPolicy. The CRD is generated from these classes, docstrings included."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

from pydantic import Field

from reslice.model.families import model_key
from reslice.model.hardware import MAX_GPUS, Gpu
from reslice.model.policies import NodeSelector
from reslice.model.records import Json, Record
from reslice.model.shares import GpuIndex, ProfileName, Terms

_Model = Annotated[str, Field(min_length=1, max_length=96)]
_GpuUuid = Annotated[str, Field(max_length=96, pattern="^GPU-")]


class Devices(Record):
    gpus: tuple[GpuIndex, ...] | None = Field(default=None, min_length=1, max_length=MAX_GPUS)
    """GPU indices."""
    models: tuple[_Model, ...] | None = Field(default=None, min_length=1, max_length=64)
    """NVML's name or the gpu.product label. Case, spaces, hyphens and a leading NVIDIA do not
    matter."""
    uuids: tuple[_GpuUuid, ...] | None = Field(default=None, min_length=1, max_length=1024)
    """UUIDs of GPUs. Those of slices do not last, so select slices by profile."""
    profiles: tuple[ProfileName, ...] | None = Field(default=None, min_length=1, max_length=32)
    """Share the slices of these MIG profiles, instead of whole GPUs."""

    def selects(self, gpu: Gpu) -> bool:
        return (
            (self.gpus is None or gpu.index in self.gpus)
            and (self.models is None or model_key(gpu.model) in map(model_key, self.models))
            and (self.uuids is None or gpu.uuid.lower() in map(str.lower, self.uuids))
        )


class SharingSpec(Terms):
    node_selector: NodeSelector = NodeSelector()
    """The nodes on which to share; by default, every GPU node."""
    devices: Devices = Devices()
    """What to share; by default, every GPU whose MIG mode is off. A device must match every field
    that is set. Where several policies select a device, the oldest applies."""


@dataclass(frozen=True, slots=True)
class Sharing:
    name: str
    created: float
    spec: SharingSpec


def parse_sharing(raw: Json) -> Sharing:
    metadata = raw["metadata"]
    created = datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()
    return Sharing(metadata["name"], created, SharingSpec.model_validate(raw.get("spec") or {}))
