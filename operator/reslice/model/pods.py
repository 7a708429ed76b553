"""The part of a Pod that decisions depend on."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from reslice.model.names import NAMESPACE, NOMINATION_ANNOTATION, PLACEHOLDER_LABEL
from reslice.model.profiles import profile_of
from reslice.model.quantities import amounts
from reslice.model.records import Json, Record
from reslice.model.selectors import NodeTerm, Selector, Toleration, selector_from


class Nomination(Record):
    """The note on a pod that its `nominatedNodeName` is ours, and how often we have set it."""

    node: str | None = None
    times: int = 0


@dataclass(frozen=True, slots=True)
class Constraints:
    """Where a pod may run. Hashable, so that a thousand replicas are judged once."""

    node_selector: Selector = ()
    node_affinity: tuple[NodeTerm, ...] | None = None
    tolerations: tuple[Toleration, ...] = ()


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
    """The MIG part of `requests`, by profile."""
    constraints: Constraints
    node: str | None
    nominated_node: str | None
    nomination: Nomination
    gated: bool
    terminating: bool
    finished: bool
    admitted: bool
    refused: bool
    """The scheduler has looked for a node and found none."""
    placeholder: bool
    version: str = field(default="", compare=False)

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def waits_for_slices(self) -> bool:
        return bool(self.slices) and not (
            self.node or self.gated or self.terminating or self.finished or self.placeholder
        )

    @property
    def nominated_by_us(self) -> bool:
        return self.nominated_node is not None and self.nominated_node == self.nomination.node


def parse_pod(raw: Json) -> Pod:
    metadata, spec, status = raw["metadata"], raw["spec"], raw.get("status") or {}
    requests = effective_request(spec)
    namespace = metadata["namespace"]
    return Pod(
        namespace=namespace,
        name=metadata["name"],
        uid=metadata["uid"],
        created=datetime.fromisoformat(metadata["creationTimestamp"]).timestamp(),
        priority=spec.get("priority") or 0,
        requests={**requests, "pods": 1},
        slices={p: n for name, n in requests.items() if (p := profile_of(name)) is not None},
        constraints=_constraints(spec),
        node=spec.get("nodeName") or None,
        nominated_node=status.get("nominatedNodeName") or None,
        nomination=_nomination(metadata.get("annotations") or {}),
        gated=bool(spec.get("schedulingGates")),
        terminating="deletionTimestamp" in metadata,
        finished=status.get("phase") in ("Succeeded", "Failed"),
        admitted="startTime" in status,
        refused=any(
            c["type"] == "PodScheduled" and c.get("reason") == "Unschedulable"
            for c in status.get("conditions") or ()
        ),
        # The namespace matters: any user can put the label on a pod.
        placeholder=namespace == NAMESPACE and PLACEHOLDER_LABEL in (metadata.get("labels") or {}),
        version=metadata.get("resourceVersion", ""),
    )


def effective_request(spec: Json) -> dict[str, int]:
    """The most that a pod needs at once.

    Init containers run one at a time, each beside the sidecars that are listed before it.
    """
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            running += _request(container)
        else:
            peak |= running + _request(container)
    for container in spec.get("containers") or ():
        running += _request(container)
    pod_level = amounts((spec.get("resources") or {}).get("requests"))
    return dict(Counter({**(peak | running), **pod_level}) + Counter(amounts(spec.get("overhead"))))


def _request(container: Json) -> Counter[str]:
    resources = container.get("resources") or {}
    return Counter(amounts(resources.get("limits")) | amounts(resources.get("requests")))


def _constraints(spec: Json) -> Constraints:
    node_affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = node_affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    return Constraints(
        node_selector=selector_from(spec.get("nodeSelector")),
        node_affinity=None
        if required is None
        else tuple(
            NodeTerm(
                selector_from(expressions=term.get("matchExpressions")),
                selector_from(expressions=term.get("matchFields")),
            )
            for term in required.get("nodeSelectorTerms") or ()
        ),
        tolerations=tuple(
            Toleration(*(toleration.get(key) or "" for key in Toleration._fields))
            for toleration in spec.get("tolerations") or ()
        ),
    )


_NEVER_NOMINATED = Nomination()


def _nomination(annotations: Mapping[str, str]) -> Nomination:
    try:
        return Nomination.model_validate_json(annotations[NOMINATION_ANNOTATION])
    except (KeyError, ValueError):
        return _NEVER_NOMINATED
