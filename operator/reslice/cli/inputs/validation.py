"""The check that the API server would have made of a saved or typed object.

The classes declare the fields that decisions read, and other fields pass unchecked. The check also
converts what was typed as text. `Inventory.add_stored_pod` spares most pods of a saved cluster.
"""

import json
from collections.abc import Callable, Iterator
from datetime import datetime
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal, Required

from pydantic import (
    AfterValidator,
    Field,
    GetPydanticSchema,
    OnErrorOmit,
    TypeAdapter,
    ValidationError,
    with_config,
)
from pydantic_core import ErrorDetails
from pydantic_core.core_schema import custom_error_schema
from typing_extensions import TypedDict  # Before Python 3.12, pydantic refuses that of `typing`.

from reslice.model.records import Json, Record
from reslice.model.text import quoted

_A_QUANTITY = "a quantity such as 2, 500m or 4Gi"
_QUANTITY = r"^\+?[0-9.]{1,40}([eE][+-]?[0-9]{1,4}|[KMGTPE]i|[numkMGTPE])?$"
_EXPECTED = {
    "dict_type": "a mapping",
    "list_type": "a list",
    "string_type": "text",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
}


def _expecting(what: str) -> GetPydanticSchema:
    """Word every error of the annotated type alike."""
    return GetPydanticSchema(
        lambda source, build: custom_error_schema(
            build(source), "expected", custom_error_message=what
        )
    )


def _as_rfc_3339(text: str) -> str:
    return datetime.fromisoformat(text).isoformat()


def _as_text(value: bool | None) -> str:
    return "" if value is None else json.dumps(value)


Name = Annotated[str, Field(pattern=r"^\S{1,253}$"), _expecting("a name without spaces")]
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31), _expecting("a whole number of 32 bits")]
Time = Annotated[
    str,
    Field(pattern="^[12]"),
    AfterValidator(_as_rfc_3339),
    _expecting("a time such as 2025-01-31T12:00:00Z"),
]
Value = Annotated[
    str | Annotated[bool | None, AfterValidator(_as_text)],
    Field(union_mode="left_to_right"),
    _expecting("text"),
]
"""Text that someone may have left unquoted, or empty. The parsers keep numbers as text."""
Quantities = dict[str, Annotated[str, Field(pattern=_QUANTITY), _expecting(_A_QUANTITY)]]
Effect = Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]
Preemption = Literal["PreemptLowerPriority", "Never"]


class Owner(TypedDict, total=False):
    kind: str
    uid: str
    controller: bool


class Metadata(TypedDict, total=False):
    name: Name
    generateName: Name
    namespace: str
    uid: str
    resourceVersion: str
    labels: dict[str, Value]
    annotations: dict[str, Value]
    creationTimestamp: Time
    deletionTimestamp: Time
    generation: Int32
    ownerReferences: list[Owner]


@with_config(extra="allow")
class Object(TypedDict):
    metadata: Metadata


class Condition(TypedDict, total=False):
    type: Required[str]
    status: Value
    reason: str
    lastHeartbeatTime: Time
    lastTransitionTime: Time


class Expression(TypedDict, total=False):
    key: Required[str]
    operator: Required[Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]]
    values: list[Value]


class LabelSelector(TypedDict, total=False):
    matchLabels: dict[str, Value]
    matchExpressions: list[Expression]


class NodeSelectorTerm(TypedDict, total=False):
    matchExpressions: list[Expression]
    matchFields: list[Expression]


class NodeSelector(TypedDict, total=False):
    nodeSelectorTerms: list[NodeSelectorTerm]


class NodeAffinity(TypedDict, total=False):
    requiredDuringSchedulingIgnoredDuringExecution: NodeSelector


class PodAffinityTerm(TypedDict, total=False):
    topologyKey: Required[str]
    labelSelector: LabelSelector
    namespaceSelector: LabelSelector
    namespaces: list[str]
    matchLabelKeys: list[str]
    mismatchLabelKeys: list[str]


class PodAffinity(TypedDict, total=False):
    requiredDuringSchedulingIgnoredDuringExecution: list[PodAffinityTerm]


class Affinity(TypedDict, total=False):
    nodeAffinity: NodeAffinity
    podAffinity: PodAffinity
    podAntiAffinity: PodAffinity


class SpreadConstraint(PodAffinityTerm, total=False):
    maxSkew: Required[Int32]
    minDomains: Int32
    whenUnsatisfiable: Required[Literal["DoNotSchedule", "ScheduleAnyway"]]
    nodeAffinityPolicy: str
    nodeTaintsPolicy: str


class Toleration(TypedDict, total=False):
    key: str
    operator: str
    value: Value
    effect: Literal[Effect, ""]


class Resources(TypedDict, total=False):
    limits: Quantities
    requests: Quantities


class Port(TypedDict, total=False):
    containerPort: Int32
    hostPort: Int32
    hostIP: str
    protocol: str


class Container(TypedDict, total=False):
    name: Value
    resources: Resources
    restartPolicy: str
    ports: list[Port]


class ClaimSource(TypedDict, total=False):
    claimName: Required[str]


class PodVolume(TypedDict, total=False):
    name: Required[str]
    persistentVolumeClaim: ClaimSource
    ephemeral: Json


class SchedulingGate(TypedDict, total=False):
    name: str


class ResourceClaimSource(TypedDict, total=False):
    name: str
    resourceClaimName: str
    resourceClaimTemplateName: str


class PodSpec(TypedDict, total=False):
    containers: Required[list[Container]]
    initContainers: list[Container]
    resources: Resources
    overhead: Quantities
    nodeName: str
    nodeSelector: dict[str, Value]
    schedulingGates: list[SchedulingGate]
    schedulerName: str
    activeDeadlineSeconds: Int32
    priority: Int32
    priorityClassName: str
    preemptionPolicy: Preemption
    restartPolicy: str
    hostNetwork: bool
    affinity: Affinity
    tolerations: list[Toleration]
    topologySpreadConstraints: list[SpreadConstraint]
    volumes: list[PodVolume]
    resourceClaims: list[ResourceClaimSource]


class Allocated(TypedDict, total=False):
    resources: Resources
    allocatedResources: Quantities


class ContainerStatus(Allocated, total=False):
    name: str


class PodStatus(Allocated, total=False):
    phase: str
    startTime: Time
    nominatedNodeName: str
    resize: str
    conditions: list[Condition]
    resourceClaimStatuses: list[ResourceClaimSource]
    extendedResourceClaimStatus: ResourceClaimSource
    # Without these, the pod counts as its spec says.
    containerStatuses: OnErrorOmit[list[ContainerStatus]]
    initContainerStatuses: OnErrorOmit[list[ContainerStatus]]


class Pod(Object, total=False):
    spec: Required[PodSpec]
    status: PodStatus


class Taint(TypedDict, total=False):
    key: Required[str]
    value: Value
    effect: Required[Effect]


class NodeSpec(TypedDict, total=False):
    unschedulable: bool
    taints: list[Taint]


class NodeStatus(TypedDict, total=False):
    capacity: Quantities
    allocatable: Quantities
    conditions: list[Condition]


class Node(Object, total=False):
    spec: NodeSpec
    status: NodeStatus


class PolicySpec(TypedDict, total=False):
    nodeSelector: LabelSelector
    keepReady: Json
    gpus: list[Int32]


class PartitionPolicy(Object, total=False):
    spec: PolicySpec


class Devices(TypedDict, total=False):
    gpus: list[Int32]
    models: list[str]
    uuids: list[str]
    profiles: list[str]


class SharingSpec(TypedDict, total=False):
    nodeSelector: LabelSelector
    devices: Devices
    replicas: Int32
    shareMiB: Int32
    reservedMiB: Int32
    gracePeriodSeconds: Int32
    resourceName: str
    placement: str
    enforcement: str
    allowSplitting: bool
    allowOvercommit: bool


class SharingPolicy(Object, total=False):
    spec: Required[SharingSpec]


class ConfigMap(Object, total=False):
    data: dict[str, Value]
    binaryData: dict[str, Value]


class PriorityClass(Object, total=False):
    value: Required[Int32]
    globalDefault: bool
    preemptionPolicy: Preemption


class BudgetSpec(TypedDict, total=False):
    selector: LabelSelector


class BudgetStatus(TypedDict, total=False):
    disruptionsAllowed: Int32
    observedGeneration: Int32


class PodDisruptionBudget(Object, total=False):
    spec: BudgetSpec
    status: BudgetStatus


class ClaimSpec(TypedDict, total=False):
    volumeName: str
    storageClassName: str
    accessModes: list[str]


class ClaimStatus(TypedDict, total=False):
    phase: str


class PersistentVolumeClaim(Object, total=False):
    spec: ClaimSpec
    status: ClaimStatus


class VolumeAffinity(TypedDict, total=False):
    required: NodeSelector


class VolumeSpec(TypedDict, total=False):
    nodeAffinity: VolumeAffinity


class PersistentVolume(Object, total=False):
    spec: VolumeSpec


class StorageClass(Object, total=False):
    volumeBindingMode: Literal["Immediate", "WaitForFirstConsumer"]


class Event(Object, total=False):
    lastTimestamp: Time


def checked(schema: type, raw: Json) -> Json:
    """A copy of `raw` in which each declared field has its type. A null field counts as absent."""
    try:
        return _validator(schema)(raw)
    except ValidationError as error:
        flaws = error.errors(include_url=False)
    if real := next((flaw for flaw in flaws if not _is_null_field(flaw)), None):
        raise ValueError(_complaint(real))
    for flaw in flaws:
        parent: Any = raw
        for step in flaw["loc"][:-1]:
            parent = parent[step]
        parent.pop(flaw["loc"][-1], None)  # A YAML alias may have led here before.
    return checked(schema, raw)


@cache
def _validator(schema: type) -> Callable[[Json], Json]:
    """Built on first use, since most files hold few kinds."""
    return TypeAdapter(schema).validator.validate_python


def _is_null_field(flaw: ErrorDetails) -> bool:
    """A quantity that was left empty is no field, and dropping it would hide a request."""
    return flaw["input"] is None and isinstance(flaw["loc"][-1], str) and flaw["msg"] != _A_QUANTITY


def _complaint(flaw: ErrorDetails) -> str:
    place = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in flaw["loc"]).lstrip(".")
    if flaw["type"] == "missing":
        return f"{place} is missing"
    value = flaw["input"]
    if isinstance(value, dict | list):
        found = "a mapping" if isinstance(value, dict) else "a list"
    else:
        found = quoted(value) if isinstance(value, str) else json.dumps(value)
    expected = _EXPECTED.get(flaw["type"]) or flaw["msg"].removeprefix("Input should be ")
    return f"{place} should be {expected}, not {found}"


def unknown_fields(model: type[Record], raw: Json, path: str = "") -> Iterator[str]:
    """Name the fields that `model` does not know, each with the one that was probably meant."""
    known = {field.alias or name: field.annotation for name, field in model.model_fields.items()}
    for key, value in sorted(raw.items()):
        inner = known.get(key)
        if key not in known:
            meant = get_close_matches(key[:64], known, 1, 0.7)
            yield quoted(path + key) + (f" (did you mean {meant[0]}?)" if meant else "")
        elif isinstance(inner, type) and issubclass(inner, Record) and isinstance(value, dict):
            yield from unknown_fields(inner, value, f"{path}{key}.")
