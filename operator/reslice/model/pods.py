"""The part of a Pod that decisions depend on."""

import math
from collections.abc import Container, Mapping
from dataclasses import field
from enum import IntEnum
from functools import lru_cache

from pydantic import Field

from reslice.model.assignments import Assignment, decode_assignment
from reslice.model.constraints import Constraints, parse_constraints
from reslice.model.durations import parse_duration, seconds_of
from reslice.model.limits import MAX_CLAIMS, MAX_NOMINATION, MAX_RESOURCES, first_excess
from reslice.model.names import (
    ASSIGNMENT_ANNOTATION,
    DEFAULT_SCHEDULER,
    DURATION_ANNOTATION,
    GATE,
    MOVABLE_ANNOTATION,
    NAMESPACE,
    NOMINATION_ANNOTATION,
    PLACEHOLDER_LABEL,
    REQUEST_ANNOTATION,
    SCHEDULER_NAMES,
)
from reslice.model.profiles import WHOLE_GPU, WHOLE_PROFILE, profile_of
from reslice.model.quantities import add_amounts, amounts
from reslice.model.records import Json, Record, frozen_for_mypy
from reslice.model.requests import MemoryRequest, decode_request
from reslice.model.resizes import as_counted
from reslice.model.selectors import labels_of


class Nomination(Record):
    """The note on a pod that its `nominatedNodeName` is ours, and how often we have set it."""

    node: str | None = None
    times: int = Field(default=0, ge=0)


class Tenure(IntEnum):
    """Whether a pod may be evicted."""

    FIXED = 0
    """It would only come back to its node, or it has no slice to give."""
    EVICTABLE = 1
    MOVABLE = 2
    """It has opted in, and a controller replaces it."""


@frozen_for_mypy
class Pod:
    namespace: str
    name: str
    uid: str
    created: float
    priority: int
    requests: Mapping[str, int]
    """The effective request, as the scheduler computes it, with one unit of `pods`."""
    slices: Mapping[str, int]
    """The GPU part of `requests`, by profile or as `whole`. `plan()` adds the shared resources."""
    constraints: Constraints
    node: str | None
    nominated_node: str | None
    nomination: Nomination
    has_other_gate: bool
    """By someone else, such as Kueue."""
    terminating: bool
    finished: bool
    admitted: bool
    unschedulable: bool
    """The scheduler has looked for a node and found none."""
    placeholder: bool
    version: str = field(default="", compare=False)
    labels: Mapping[str, str] = field(default_factory=dict)
    claims: tuple[str, ...] = ()
    """The names of its PersistentVolumeClaims."""
    ephemeral_claims: tuple[str, ...] = ()
    """Those of `claims` that a controller makes for this very pod."""
    has_our_gate: bool = False
    """It has our own gate, and so waits for the planner rather than for the scheduler."""
    memory_request: MemoryRequest | None = None
    assignment: Assignment | None = None
    duration: float | None = None
    """For how many seconds it expects to run."""
    started: float | None = None
    """Read only where it asks for devices."""
    has_own_scheduler: bool = False
    tenure: Tenure = Tenure.FIXED
    may_preempt: bool = True
    leaves_at: float = 0
    """When the grace period of a terminating pod ends."""
    over_limit: str | None = None
    """Which of the limits on a pod's complexity it is past. No place is sought for such a pod."""
    # Stored, because every plan reads them from every pod. `replace` derives them anew.
    key: str = field(init=False, compare=False)
    is_pending: bool = field(init=False, compare=False)
    waits_for_slices: bool = field(init=False, compare=False)

    def __post_init__(self) -> None:
        out = (
            self.node
            or self.has_other_gate
            or self.terminating
            or self.finished
            or self.placeholder
        )
        self.key = f"{self.namespace}/{self.name}"  # type: ignore[misc]
        self.is_pending = not out  # type: ignore[misc]
        self.waits_for_slices = bool(self.slices) and not out  # type: ignore[misc]

    @property
    def nominated_by_us(self) -> bool:
        return self.nominated_node is not None and self.nominated_node == self.nomination.node


def parse_pod(raw: Json, scheduler_names: Container[str] = SCHEDULER_NAMES) -> Pod:
    """Read a pod as served, or as typed by hand, without all that the API server fills in.

    Most pods of a cluster lack most fields, so a helper runs only if its field is there.
    """
    metadata, spec, status = raw["metadata"], raw["spec"], raw.get("status") or {}
    namespace, name = metadata.get("namespace") or "default", metadata["name"]
    labels, notes = labels_of(metadata), metadata.get("annotations") or {}
    requests, slices, has_devices = _shared_requests(
        tuple(effective_request(as_counted(spec, status)).items())
    )
    constraints = parse_constraints(spec, namespace, labels)
    claims, ephemeral_claims = _claims(name, spec) if "volumes" in spec else ((), ())
    over_limit = constraints.over_limit
    if len(requests) > MAX_RESOURCES or claims:
        over_limit = over_limit or first_excess(
            (len(requests) - 1, MAX_RESOURCES, "resources"),  # Without `pods`.
            (len(claims), MAX_CLAIMS, "volume claims"),
        )
    gates = spec.get("schedulingGates") or ()
    has_our_gate = bool(gates) and {"name": GATE} in gates
    memory_request = _memory_request(notes, requests) if REQUEST_ANNOTATION in notes else None
    deleted = metadata.get("deletionTimestamp")
    return Pod(
        namespace=namespace,
        name=name,
        uid=metadata.get("uid") or f"{namespace}/{name}",
        created=seconds_of(metadata.get("creationTimestamp")),
        priority=spec.get("priority") or 0,
        requests=requests,
        slices=slices,
        constraints=constraints,
        node=spec.get("nodeName") or None,
        nominated_node=status.get("nominatedNodeName") or None,
        nomination=_nomination(notes) if NOMINATION_ANNOTATION in notes else _NEVER_NOMINATED,
        has_other_gate=len(gates) > has_our_gate,
        terminating=bool(deleted),
        finished=status.get("phase") in ("Succeeded", "Failed"),
        admitted="startTime" in status,
        unschedulable=_is_unschedulable(status),
        # The namespace matters: any user can put the label on a pod.
        placeholder=namespace == NAMESPACE and PLACEHOLDER_LABEL in labels,
        version=metadata.get("resourceVersion", ""),
        labels=labels,
        claims=claims,
        ephemeral_claims=ephemeral_claims,
        has_our_gate=has_our_gate,
        memory_request=memory_request,
        assignment=decode_assignment(notes.get(ASSIGNMENT_ANNOTATION)) if memory_request else None,
        duration=_duration(notes, spec) if slices else None,
        started=(seconds_of(status.get("startTime")) or None) if has_devices else None,
        has_own_scheduler="schedulerName" in spec and has_own_scheduler(spec, scheduler_names),
        tenure=_tenure(metadata, notes, spec, over_limit) if slices else Tenure.FIXED,
        may_preempt=spec.get("preemptionPolicy") != "Never",
        leaves_at=seconds_of(deleted) if deleted else 0,
        over_limit=over_limit,
    )


def has_own_scheduler(spec: Json, scheduler_names: Container[str]) -> bool:
    """Whether another scheduler than kube-scheduler, which has these names, binds the pod."""
    name = spec.get("schedulerName") or DEFAULT_SCHEDULER
    return name != DEFAULT_SCHEDULER and name not in scheduler_names


def effective_request(spec: Json) -> dict[str, int]:
    """The most that a pod needs at once.

    Init containers run one at a time, each beside the sidecars that are listed before it.
    """
    total: dict[str, int] = {}
    peaks = []
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            add_amounts(total, _quantities(container))
        else:
            # Not a copy of the total: both it and the init containers can be thousands.
            own = amounts(_quantities(container))
            peaks += [(name, total.get(name, 0) + more) for name, more in own.items()]
    for container in spec.get("containers") or ():
        add_amounts(total, _quantities(container))
    for name, peak in peaks:
        total[name] = max(total.get(name, 0), peak)
    if pod_level := spec.get("resources"):
        total |= amounts(pod_level.get("requests"))
    if overhead := spec.get("overhead"):
        add_amounts(total, overhead)
    if total and min(total.values()) <= 0:
        return {name: count for name, count in total.items() if count > 0}
    return total


def _quantities(container: Json) -> Json:
    resources = container.get("resources") or {}
    limits, requests = resources.get("limits"), resources.get("requests")
    return limits | requests if limits and requests else limits or requests or {}


@lru_cache(maxsize=4096)
def _shared_requests(
    request: tuple[tuple[str, int], ...],
) -> tuple[Mapping[str, int], Mapping[str, int], bool]:
    """`Pod.requests`, `Pod.slices`, and whether any resource is an extended one."""
    requests, slices, has_devices = dict(sorted(request)), {}, False
    for name in requests:
        if "/" in name:
            has_devices = True
            if (profile := profile_of(name)) is not None:
                slices[profile] = requests[name]
    if WHOLE_GPU in requests:
        slices[WHOLE_PROFILE] = requests[WHOLE_GPU]
    requests["pods"] = 1
    return requests, slices, has_devices


def _memory_request(notes: Mapping[str, str], requests: Mapping[str, int]) -> MemoryRequest | None:
    noted = decode_request(notes[REQUEST_ANNOTATION])
    return noted if noted and noted.is_true_to(requests) else None


def _duration(notes: Mapping[str, str], spec: Json) -> float | None:
    """No pod outlives its deadline, whatever its hint says."""
    hint = parse_duration(notes[DURATION_ANNOTATION]) if DURATION_ANNOTATION in notes else None
    deadline = spec.get("activeDeadlineSeconds")
    return min(float(deadline), hint or math.inf) if deadline else hint


def _tenure(metadata: Json, notes: Mapping[str, str], spec: Json, over_limit: str | None) -> Tenure:
    """A pod is movable only if its replacement would start, and would be given a place.

    An eviction fails a pod that runs to completion, and its Job may have no retry left.
    """
    controller = None
    for owner in metadata.get("ownerReferences") or ():
        controller = owner.get("kind") if owner.get("controller") else controller
    if controller in ("DaemonSet", "Node") or "kubernetes.io/config.mirror" in notes:
        return Tenure.FIXED
    if notes.get(MOVABLE_ANNOTATION) != "true" or controller in (None, "Job") or over_limit:
        return Tenure.EVICTABLE
    return Tenure.MOVABLE if spec.get("restartPolicy", "Always") == "Always" else Tenure.EVICTABLE


def _is_unschedulable(status: Json) -> bool:
    for condition in status.get("conditions") or ():
        if condition["type"] == "PodScheduled":
            return bool(condition.get("reason") == "Unschedulable")
    return False


def _claims(pod_name: str, spec: Json) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of all of a pod's claims, and of those of its ephemeral volumes."""
    names, ephemeral = [], []
    for volume in spec["volumes"] or ():
        if source := volume.get("persistentVolumeClaim"):
            names.append(str(source["claimName"]))
        elif "ephemeral" in volume:
            ephemeral.append(f"{pod_name}-{volume['name']}")
    return (*names, *ephemeral), tuple(ephemeral)


_NEVER_NOMINATED = Nomination()


def _nomination(annotations: Mapping[str, str]) -> Nomination:
    note = annotations.get(NOMINATION_ANNOTATION)
    if not note or len(note) > MAX_NOMINATION:
        return _NEVER_NOMINATED
    try:
        return Nomination.model_validate_json(note)
    except ValueError:
        return _NEVER_NOMINATED
