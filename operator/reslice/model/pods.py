"""The part of a Pod that decisions depend on."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import IntEnum
from functools import lru_cache

from pydantic import Field

from reslice.model.assignments import Assignment, decode_assignment
from reslice.model.constraints import Constraints, parse_constraints
from reslice.model.durations import parse_duration
from reslice.model.limits import MAX_NOMINATION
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
from reslice.model.quantities import amounts
from reslice.model.records import Json, Record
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


@dataclass(frozen=True, slots=True)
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
        object.__setattr__(self, "key", f"{self.namespace}/{self.name}")
        object.__setattr__(self, "is_pending", not out)
        object.__setattr__(self, "waits_for_slices", bool(self.slices) and not out)

    @property
    def nominated_by_us(self) -> bool:
        return self.nominated_node is not None and self.nominated_node == self.nomination.node


def parse_pod(raw: Json, scheduler_names: Container[str] = SCHEDULER_NAMES) -> Pod:
    """Also reads a pod typed by hand, which lacks all that the API server fills in."""
    metadata, spec, status = raw["metadata"], raw["spec"], raw.get("status") or {}
    namespace, name = metadata.get("namespace") or "default", metadata["name"]
    labels = labels_of(metadata)
    requests, slices = _shared_requests(tuple(effective_request(as_counted(spec, status)).items()))
    claims, ephemeral_claims = _claims(name, spec)
    notes, gates = metadata.get("annotations") or {}, spec.get("schedulingGates") or ()
    has_our_gate = {"name": GATE} in gates
    wish = decode_request(notes.get(REQUEST_ANNOTATION))
    wish = wish if wish and wish.is_true_to(requests) else None
    duration = _duration(notes, spec) if slices else None
    deleted = metadata.get("deletionTimestamp")
    has_devices = bool(slices) or any("/" in resource for resource in requests)
    return Pod(
        namespace=namespace,
        name=name,
        uid=metadata.get("uid") or f"{namespace}/{name}",
        created=_seconds(metadata.get("creationTimestamp")),
        priority=spec.get("priority") or 0,
        requests=requests,
        slices=slices,
        constraints=parse_constraints(spec, namespace, labels),
        node=spec.get("nodeName") or None,
        nominated_node=status.get("nominatedNodeName") or None,
        nomination=_nomination(notes),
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
        memory_request=wish,
        assignment=decode_assignment(notes.get(ASSIGNMENT_ANNOTATION)) if wish else None,
        duration=duration,
        started=(_seconds(status.get("startTime")) or None) if has_devices else None,
        has_own_scheduler=has_own_scheduler(spec, scheduler_names),
        tenure=_tenure(metadata, notes, spec) if slices else Tenure.FIXED,
        may_preempt=spec.get("preemptionPolicy") != "Never",
        leaves_at=_seconds(deleted) if deleted else 0,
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
            _add(total, _request(container))
        else:
            peaks.append(_add(_request(container), total))
    for container in spec.get("containers") or ():
        _add(total, _request(container))
    for peak in peaks:
        total |= {name: amount for name, amount in peak.items() if amount > total.get(name, 0)}
    if pod_level := spec.get("resources"):
        total |= amounts(pod_level.get("requests"))
    if overhead := spec.get("overhead"):
        _add(total, amounts(overhead))
    return {name: amount for name, amount in total.items() if amount > 0}


def _request(container: Json) -> dict[str, int]:
    resources = container.get("resources") or {}
    return amounts((resources.get("limits") or {}) | (resources.get("requests") or {}))


def _add(total: dict[str, int], more: Mapping[str, int]) -> dict[str, int]:
    for name, amount in more.items():
        total[name] = total.get(name, 0) + amount
    return total


@lru_cache(maxsize=4096)
def _shared_requests(
    request: tuple[tuple[str, int], ...],
) -> tuple[Mapping[str, int], Mapping[str, int]]:
    ordered = sorted(request)
    slices = {profile: n for name, n in ordered if (profile := profile_of(name)) is not None}
    if whole := dict(ordered).get(WHOLE_GPU):
        slices[WHOLE_PROFILE] = whole
    return {**dict(ordered), "pods": 1}, slices


def _seconds(timestamp: object) -> float:
    """YAML turns an unquoted timestamp into a datetime."""
    if not timestamp:
        return 0.0
    moment = datetime.fromisoformat(str(timestamp))
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _duration(notes: Mapping[str, str], spec: Json) -> float | None:
    """No pod outlives its deadline, whatever its hint says."""
    known = parse_duration(notes.get(DURATION_ANNOTATION)), spec.get("activeDeadlineSeconds")
    return min((float(seconds) for seconds in known if seconds), default=None)


def _tenure(metadata: Json, notes: Mapping[str, str], spec: Json) -> Tenure:
    """An eviction fails a pod that runs to completion, and its Job may have no retry left."""
    controller = None
    for owner in metadata.get("ownerReferences") or ():
        controller = owner.get("kind") if owner.get("controller") else controller
    if controller in ("DaemonSet", "Node") or "kubernetes.io/config.mirror" in notes:
        return Tenure.FIXED
    if notes.get(MOVABLE_ANNOTATION) != "true" or controller in (None, "Job"):
        return Tenure.EVICTABLE
    return Tenure.MOVABLE if spec.get("restartPolicy", "Always") == "Always" else Tenure.EVICTABLE


def _is_unschedulable(status: Json) -> bool:
    for condition in status.get("conditions") or ():
        if condition["type"] == "PodScheduled":
            return bool(condition.get("reason") == "Unschedulable")
    return False


def _claims(pod_name: str, spec: Json) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of all of a pod's claims, and of those of its ephemeral volumes."""
    names: tuple[str, ...] = ()
    ephemeral: tuple[str, ...] = ()
    for volume in spec.get("volumes") or ():
        if source := volume.get("persistentVolumeClaim"):
            names += (str(source["claimName"]),)
        elif "ephemeral" in volume:
            ephemeral += (f"{pod_name}-{volume['name']}",)
    return names + ephemeral, ephemeral


_NEVER_NOMINATED = Nomination()


def _nomination(annotations: Mapping[str, str]) -> Nomination:
    note = annotations.get(NOMINATION_ANNOTATION)
    if not note or len(note) > MAX_NOMINATION:
        return _NEVER_NOMINATED
    try:
        return Nomination.model_validate_json(note)
    except ValueError:
        return _NEVER_NOMINATED
