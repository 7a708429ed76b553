"""SharingPolicy. The CRD is generated from these classes, docstrings included."""

import hashlib
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from reslice.model.families import model_key
from reslice.model.hardware import MAX_GPUS, Gpu
from reslice.model.pods import Pod
from reslice.model.policies import Conditions, NodeSelector, name_and_creation, server_rule
from reslice.model.records import Json, Record
from reslice.model.shares import ONE_UNIT, GpuIndex, ProfileName, Terms

MAX_MEMORY_SHARES = 1024
"""Of one device. From Kubernetes 1.36 a pod's status lists each share that the pod holds, in about
85 bytes, and is rewritten as their order changes. A container takes only one of a device's time
slices, so `replicas` needs no such limit."""
SHARE_LIMIT = "ShareLimit"
"""The type of a condition."""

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


class SharingSpec(
    Terms, json_schema_extra=server_rule("has(self.replicas) != has(self.shareMiB)", ONE_UNIT)
):
    node_selector: NodeSelector = NodeSelector()
    """The nodes on which to share; by default, every GPU node."""
    devices: Devices = Devices()
    """What to share; by default, every GPU whose MIG mode is off. A device must match every field
    that is set. Where several policies select a device, the oldest applies."""


class SharingStatus(Record):
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    nodes: int | None = None
    """On how many nodes this policy applies."""
    devices: int | None = None
    """How many GPUs or slices it shares on them."""
    shares: int | None = None
    """How many shares those have in all."""
    conditions: Conditions = ()
    """Whether the policy works, and if not, why."""


class SharingPolicy(Record):
    """Says which GPUs or MIG slices several pods may use at once. Shares isolate nothing."""

    spec: SharingSpec
    """What to share, and in which unit: replicas or shareMiB."""
    status: SharingStatus | None = None
    """What the planner makes of the policy."""


@dataclass(frozen=True, slots=True)
class Sharing:
    name: str
    created: float
    spec: SharingSpec
    is_limited: bool = True
    """Whether MAX_MEMORY_SHARES binds it. It does not bind a policy that was in force before."""


def parse_sharing(raw: Json) -> Sharing:
    spec = SharingSpec.model_validate(raw.get("spec") or {})
    return Sharing(*name_and_creation(raw), spec, _is_limited(raw.get("status")))


def _is_limited(status: object) -> bool:
    """The first status that a planner writes says so. One from before the limit says nothing."""
    try:
        conditions = SharingStatus.model_validate(status or {}).conditions
    except ValueError:
        return True
    return not conditions or any((c.type, c.status) == (SHARE_LIMIT, "True") for c in conditions)


def digest_of(policies: Iterable[Sharing], resources: Set[str]) -> str:
    """Returns a short text that an edit of what these resources stand for changes. Empty: none."""
    specs = (policy.spec for policy in policies if policy.spec.resource_name in resources)
    text = "".join(sorted(spec.model_dump_json(exclude_defaults=True) for spec in specs))
    return text and hashlib.sha256(text.encode()).hexdigest()[:8]


def may_wait_for_devices(pod: Pod) -> bool:
    """Whatever extended resource a pod asks for, a SharingPolicy may come to offer it.

    A member of a gang that asks for none still counts toward its minimum.
    """
    return pod.is_pending and bool(
        pod.has_our_gate
        or pod.groups
        or pod.resource_claims
        or any("/" in resource for resource in pod.requests)
    )
