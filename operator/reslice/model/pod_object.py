"""The fields of a Pod that reslice reads, under the API's names and with its types.

msgspec fills these from JSON text or from a dict, and passes over all other fields. They have no
enums: a value that a later Kubernetes adds must not keep a bound pod from being counted.
"""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct, field

from reslice.model.records import Json

Int32 = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
Quantities = dict[str, str | int | float]
Labels = dict[str, str | int]
"""In a pod typed by hand, a value may be a number."""


class _Fields(Struct, rename="camel", frozen=True, gc=False):
    pass


class OwnerReference(_Fields, frozen=True):
    kind: str | None = None
    controller: bool | None = None


class Metadata(_Fields, frozen=True):
    name: str
    namespace: str | None = None
    uid: str | None = None
    resource_version: str | None = None
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: Labels | None = None
    annotations: dict[str, str] | None = None
    owner_references: list[OwnerReference] | None = None


class Resources(_Fields, frozen=True):
    limits: Quantities | None = None
    requests: Quantities | None = None


class Port(_Fields, frozen=True):
    container_port: Int32 | None = None
    host_port: Int32 | None = None
    host_ip: str | None = field(default=None, name="hostIP")
    protocol: str | None = None


class Container(_Fields, frozen=True):
    name: str | None = None
    resources: Resources | None = None
    restart_policy: str | None = None
    ports: list[Port] | None = None


class Toleration(_Fields, frozen=True):
    key: str | None = None
    operator: str | None = None
    value: str | int | None = None
    effect: str | None = None


class ClaimSource(_Fields, frozen=True):
    claim_name: str


class Volume(_Fields, frozen=True):
    name: str
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Json | None = None


class SchedulingGate(_Fields, frozen=True):
    name: str | None = None


class WorkloadReference(_Fields, frozen=True):
    name: str = ""
    pod_group: str = ""
    pod_group_replica_key: str = ""


class SchedulingGroup(_Fields, frozen=True):
    pod_group_name: str | None = None


class ResourceClaimSource(_Fields, frozen=True):
    """An entry of `resourceClaims`, or of the status that names the claim which was made."""

    name: str = ""
    resource_claim_name: str | None = None
    resource_claim_template_name: str | None = None


class PodSpec(_Fields, frozen=True):
    containers: list[Container] | None = None
    init_containers: list[Container] | None = None
    resources: Resources | None = None
    overhead: Quantities | None = None
    node_name: str | None = None
    node_selector: Labels | None = None
    affinity: Json | None = None
    topology_spread_constraints: list[Json] | None = None
    tolerations: tuple[Toleration, ...] | None = None
    host_network: bool | None = None
    volumes: list[Volume] | None = None
    scheduling_gates: list[SchedulingGate] | None = None
    scheduler_name: str | None = None
    priority: Int32 | None = None
    priority_class_name: str | None = None
    preemption_policy: str | None = None
    restart_policy: str | None = None
    active_deadline_seconds: int | None = None
    workload_ref: WorkloadReference | None = None
    scheduling_group: SchedulingGroup | None = None
    resource_claims: list[ResourceClaimSource] | None = None


class Condition(_Fields, frozen=True):
    type: str
    reason: str | None = None
    last_transition_time: str | None = None


class ContainerStatus(_Fields, frozen=True):
    name: str | None = None
    resources: Resources | None = None
    allocated_resources: Quantities | None = None


class PodStatus(_Fields, frozen=True):
    phase: str | None = None
    start_time: datetime | None = None
    nominated_node_name: str | None = None
    conditions: list[Condition] | None = None
    container_statuses: list[ContainerStatus] | None = None
    init_container_statuses: list[ContainerStatus] | None = None
    resources: Resources | None = None
    allocated_resources: Quantities | None = None
    resize: str | None = None
    resource_claim_statuses: list[ResourceClaimSource] | None = None
    extended_resource_claim_status: ResourceClaimSource | None = None


class PodObject(_Fields, frozen=True):
    metadata: Metadata
    spec: PodSpec
    status: PodStatus | None = None
    kind: str | None = None
    api_version: str | None = None
