"""The part of a Pod that decisions depend on."""

import math
from collections.abc import Container, Mapping
from dataclasses import field
from enum import IntEnum
from functools import lru_cache

import msgspec
from pydantic import Field

from reslice.model import memberships, pod_object
from reslice.model.assignments import Assignment, decode_assignment
from reslice.model.constraints import Constraints, constraints_of
from reslice.model.dra.pod_claims import PodClaim, claims_of
from reslice.model.dra.selections import Selection
from reslice.model.durations import parse_duration, seconds_of
from reslice.model.limits import MAX_CLAIMS, MAX_NOMINATION, MAX_RESOURCES, first_excess
from reslice.model.memberships import Membership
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
from reslice.model.pod_object import Metadata, PodObject, PodSpec, PodStatus, Quantities
from reslice.model.profiles import WHOLE_GPU, WHOLE_PROFILE, profile_of
from reslice.model.quantities import add_amounts, amounts
from reslice.model.records import Json, Record, frozen_for_mypy
from reslice.model.requests import MemoryRequest, decode_request
from reslice.model.resizes import as_counted
from reslice.model.text import quoted

Restriction = MemoryRequest | Selection
"""What keeps a pod off some of the GPUs that have its profiles."""


class Nomination(Record):
    """The note on a pod that its `nominatedNodeName` is ours, and how often we have set it."""

    node: str | None = None
    times: int = Field(default=0, ge=0)


class Evictability(IntEnum):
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
    """It names no devices if it only records a pin."""
    duration: float | None = None
    """For how many seconds it expects to run."""
    started: float | None = None
    """Read only where it asks for devices."""
    own_scheduler: str = ""
    """Its scheduler's name, unless that is the default kube-scheduler."""
    has_controller: bool = False
    """Read only where it has our gate or an assignment."""
    evictability: Evictability = Evictability.FIXED
    is_protected: bool = False
    """It asks autoscalers not to disrupt it. It is then never moved, and is preempted last."""
    may_preempt: bool = True
    leaves_at: float = 0
    """When the grace period of a terminating pod ends."""
    over_limit: str | None = None
    """Which of the limits on a pod's complexity it is past. No place is sought for such a pod."""
    groups: tuple[Membership, ...] = ()
    """The first is its gang. A queue may know it under another as well."""
    is_expected: bool = False
    """It has yet to be made, and only a plan knows it."""
    resource_claims: tuple[PodClaim, ...] = ()
    slices_without_reuse: Mapping[str, int] | None = None
    """What it needs where an init container's devices are not handed on, if that is more."""
    selection: Selection | None = None
    """`plan()` works it out from its claims, and sets `slices` to match."""
    fallbacks: tuple[Selection, ...] = ()
    """The other ways to meet its claims, the preferred first."""
    # Stored, because every plan reads them from every pod. `replace` derives them anew.
    key: str = field(init=False, compare=False)
    is_pending: bool = field(init=False, compare=False)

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

    @property
    def asks_by_memory(self) -> bool:
        return self.memory_request is not None and not self.memory_request.is_plain

    @property
    def restriction(self) -> Restriction | None:
        return self.memory_request or self.selection

    @property
    def has_own_scheduler(self) -> bool:
        return bool(self.own_scheduler)

    @property
    def nominated_by_us(self) -> bool:
        return self.nominated_node is not None and self.nominated_node == self.nomination.node


_NO_STATUS = PodStatus()
_OUR_GATE = pod_object.SchedulingGate(GATE)
_VOLCANO_GATE = pod_object.SchedulingGate("scheduling.volcano.sh/queue-allocation-gate")


def parse_pod(raw: Json, scheduler_names: Container[str] = SCHEDULER_NAMES) -> Pod:
    """Read a pod as served, or as typed by hand, without all that the API server fills in."""
    return pod_of(msgspec.convert(raw, PodObject), scheduler_names)


def pod_of(raw: PodObject, scheduler_names: Container[str] = SCHEDULER_NAMES) -> Pod:
    """Most pods of a cluster lack most fields, so a helper runs only if its field is there."""
    metadata, spec, status = raw.metadata, raw.spec, raw.status or _NO_STATUS
    namespace, name = metadata.namespace or "default", metadata.name
    labels = {key: str(value) for key, value in metadata.labels.items()} if metadata.labels else {}
    notes = metadata.annotations or {}
    requests, slices, has_devices = _shared_requests(
        tuple(_total_request(as_counted(spec, status)).items())
    )
    constraints = constraints_of(spec, namespace, labels)
    claims, ephemeral_claims = _claims(name, spec.volumes) if spec.volumes else ((), ())
    over_limit = constraints.over_limit
    if len(requests) > MAX_RESOURCES or claims:
        over_limit = over_limit or first_excess(
            (len(requests) - 1, MAX_RESOURCES, "resources"),  # Without `pods`.
            (len(claims), MAX_CLAIMS, "volume claims"),
        )
    gates = spec.scheduling_gates or ()
    has_our_gate = _OUR_GATE in gates
    memory_request = _memory_request(notes, requests) if REQUEST_ANNOTATION in notes else None
    is_assigned = ASSIGNMENT_ANNOTATION in notes
    # Volcano lifts its gate only once that is the last, so ours must not wait for it. The devices
    # that were assigned then stay the pod's own.
    is_queued = (has_our_gate or is_assigned) and _VOLCANO_GATE in gates
    deleted = metadata.deletion_timestamp
    has_claims = spec.resource_claims or status.extended_resource_claim_status
    may_have_gpus = bool(slices or has_claims)
    return Pod(
        namespace=namespace,
        name=name,
        uid=metadata.uid or f"{namespace}/{name}",
        created=seconds_of(metadata.creation_timestamp),
        priority=spec.priority or 0,
        requests=requests,
        slices=slices,
        constraints=constraints,
        node=spec.node_name or None,
        nominated_node=status.nominated_node_name or None,
        nomination=_nomination(notes) if NOMINATION_ANNOTATION in notes else _NEVER_NOMINATED,
        has_other_gate=len(gates) > has_our_gate + is_queued,
        terminating=deleted is not None,
        finished=status.phase in ("Succeeded", "Failed"),
        admitted=status.start_time is not None,
        unschedulable=_is_unschedulable(status.conditions) if status.conditions else False,
        # The namespace matters: any user can put the label on a pod.
        placeholder=namespace == NAMESPACE and PLACEHOLDER_LABEL in labels,
        version=metadata.resource_version or "",
        labels=labels,
        claims=claims,
        ephemeral_claims=ephemeral_claims,
        has_our_gate=has_our_gate,
        memory_request=memory_request,
        assignment=decode_assignment(notes[ASSIGNMENT_ANNOTATION]) if is_assigned else None,
        duration=_duration(notes, spec) if may_have_gpus else None,
        started=(seconds_of(status.start_time) or None) if has_devices or has_claims else None,
        own_scheduler=_other_scheduler(spec.scheduler_name, scheduler_names),
        has_controller=(is_assigned or has_our_gate) and _controller(metadata) is not None,
        evictability=_evictability(metadata, notes, spec, over_limit)
        if may_have_gpus
        else Evictability.FIXED,
        is_protected=may_have_gpus and _is_protected(notes),
        may_preempt=spec.preemption_policy != "Never",
        leaves_at=seconds_of(deleted) if deleted else 0,
        over_limit=over_limit,
        groups=_groups(namespace, labels, notes, spec),
        resource_claims=claims_of(spec, status) if has_claims else (),
        slices_without_reuse=_without_reuse(spec, slices) if spec.init_containers else None,
    )


def has_own_scheduler(spec: Json, scheduler_names: Container[str]) -> bool:
    """Whether another scheduler than kube-scheduler, which has these names, binds the pod."""
    return bool(_other_scheduler(spec.get("schedulerName"), scheduler_names))


def _other_scheduler(name: str | None, scheduler_names: Container[str]) -> str:
    return "" if not name or name == DEFAULT_SCHEDULER or name in scheduler_names else name


def effective_request(spec: Json) -> dict[str, int]:
    """The most that a pod needs at once, of each resource that it needs at all."""
    total = _total_request(msgspec.convert(spec, PodSpec))
    return {name: count for name, count in total.items() if count > 0}


def _total_request(spec: PodSpec) -> dict[str, int]:
    """Init containers run one at a time, each beside the sidecars that are listed before it."""
    total: dict[str, int] = {}
    peaks = []
    for container in spec.init_containers or ():
        if container.restart_policy == "Always":
            add_amounts(total, _quantities(container))
        else:
            # Not a copy of the total: both it and the init containers can be thousands.
            own = amounts(_quantities(container))
            peaks += [(name, total.get(name, 0) + more) for name, more in own.items()]
    for container in spec.containers or ():
        add_amounts(total, _quantities(container))
    for name, peak in peaks:
        total[name] = max(total.get(name, 0), peak)
    if spec.resources:
        total |= amounts(spec.resources.requests)
    if spec.overhead:
        add_amounts(total, spec.overhead)
    return total


def _without_reuse(spec: PodSpec, slices: Mapping[str, int]) -> Mapping[str, int] | None:
    total: dict[str, int] = {}
    for container in (*(spec.init_containers or ()), *(spec.containers or ())) if slices else ():
        add_amounts(total, _quantities(container))
    each_its_own = _shared_requests(tuple(it for it in total.items() if "/" in it[0]))[1]
    return None if each_its_own == slices else each_its_own


def _quantities(container: pod_object.Container) -> Quantities:
    if not container.resources:
        return {}
    limits, requests = container.resources.limits, container.resources.requests
    return limits | requests if limits and requests else limits or requests or {}


@lru_cache(maxsize=4096)
def _shared_requests(
    request: tuple[tuple[str, int], ...],
) -> tuple[Mapping[str, int], Mapping[str, int], bool]:
    """`Pod.requests`, `Pod.slices`, and whether any resource is an extended one."""
    requests, slices, has_devices = {}, {}, False
    for name, count in sorted(request):
        if count < 0:
            raise ValueError(f"its request for {quoted(name)} is negative")
        if count:
            requests[name] = count
        if count and "/" in name:
            has_devices = True
            if (profile := profile_of(name)) is not None:
                slices[profile] = count
    if WHOLE_GPU in requests:
        slices[WHOLE_PROFILE] = requests[WHOLE_GPU]
    requests["pods"] = 1
    return requests, slices, has_devices


def _memory_request(notes: Mapping[str, str], requests: Mapping[str, int]) -> MemoryRequest | None:
    noted = decode_request(notes[REQUEST_ANNOTATION])
    return noted if noted and noted.is_true_to(requests) else None


def _groups(
    namespace: str, labels: dict[str, str], notes: dict[str, str], spec: PodSpec
) -> tuple[Membership, ...]:
    is_unmarked = memberships.KEYS.isdisjoint(labels) and memberships.KEYS.isdisjoint(notes)
    if is_unmarked and not (spec.workload_ref or spec.scheduling_group):
        return ()
    return tuple(memberships.memberships(namespace, labels | notes, spec))


def _duration(notes: Mapping[str, str], spec: PodSpec) -> float | None:
    """No pod outlives its deadline, whatever its hint says."""
    hint = parse_duration(notes[DURATION_ANNOTATION]) if DURATION_ANNOTATION in notes else None
    deadline = spec.active_deadline_seconds
    return min(float(deadline), hint or math.inf) if deadline else hint


def _evictability(
    metadata: Metadata, notes: Mapping[str, str], spec: PodSpec, over_limit: str | None
) -> Evictability:
    """A pod is movable only if its replacement would start, and would be given a place.

    An eviction fails a pod that runs to completion, and its Job may have no retry left.
    """
    controller = _controller(metadata)
    if controller in ("DaemonSet", "Node") or "kubernetes.io/config.mirror" in notes:
        return Evictability.FIXED
    is_planned_alike = not (over_limit or spec.resource_claims)
    if (
        notes.get(MOVABLE_ANNOTATION) != "true"
        or controller in (None, "Job")
        or not is_planned_alike
    ):
        return Evictability.EVICTABLE
    is_movable = spec.restart_policy in (None, "Always") and not _is_protected(notes)
    return Evictability.MOVABLE if is_movable else Evictability.EVICTABLE


def _is_protected(notes: Mapping[str, str]) -> bool:
    """Karpenter's annotation may also hold a duration."""
    is_unsafe = notes.get("cluster-autoscaler.kubernetes.io/safe-to-evict") == "false"
    return is_unsafe or notes.get("karpenter.sh/do-not-disrupt", "false") != "false"


def _controller(metadata: Metadata) -> str | None:
    """Returns its kind."""
    for owner in metadata.owner_references or ():
        if owner.controller:
            return owner.kind
    return None


def _is_unschedulable(conditions: list[pod_object.Condition]) -> bool:
    for condition in conditions:
        if condition.type == "PodScheduled":
            return condition.reason == "Unschedulable"
    return False


def _claims(
    pod_name: str, volumes: list[pod_object.Volume]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of all of a pod's claims, and of those of its ephemeral volumes."""
    names, ephemeral = [], []
    for volume in volumes:
        if volume.persistent_volume_claim:
            names.append(volume.persistent_volume_claim.claim_name)
        elif volume.ephemeral is not None:
            ephemeral.append(f"{pod_name}-{volume.name}")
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
