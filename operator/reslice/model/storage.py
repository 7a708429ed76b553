"""The parts of Namespaces, claims and volumes that decide where a pod may run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from reslice.model.records import Json
from reslice.model.selectors import NodeTerm, Requirement, Selector, labels_of, node_terms

NAME_LABEL = "kubernetes.io/metadata.name"
ZONE_LABELS = {
    "topology.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region": "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
}
"""Each with the label that stands in for it on a node that lacks it."""


@dataclass(frozen=True, slots=True)
class Namespace:
    name: str
    labels: Mapping[str, str]
    version: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Claim:
    namespace: str
    name: str
    volume: str | None = None
    problem: str | None = None
    """Why no pod that uses it can be scheduled, as words that follow its name."""
    version: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Volume:
    name: str
    node_affinity: tuple[NodeTerm, ...] | None = None
    zones: Selector = ()
    """What its zone and region labels ask of a node."""
    version: str = field(default="", compare=False)


def parse_namespace(raw: Json) -> Namespace:
    metadata = raw["metadata"]
    labels = labels_of(metadata) | {NAME_LABEL: metadata["name"]}
    return Namespace(metadata["name"], labels, metadata.get("resourceVersion", ""))


def parse_claim(raw: Json) -> Claim:
    metadata, spec = raw["metadata"], raw.get("spec") or {}
    return Claim(
        namespace=metadata.get("namespace") or "default",
        name=metadata["name"],
        volume=spec.get("volumeName") or None,
        problem=_problem(metadata, spec, (raw.get("status") or {}).get("phase")),
        version=metadata.get("resourceVersion", ""),
    )


def _problem(metadata: Json, spec: Json, phase: str | None) -> str | None:
    if phase == "Lost":
        return "has lost its volume"
    if metadata.get("deletionTimestamp"):
        return "is being deleted"
    notes = metadata.get("annotations") or {}
    if phase != "Pending" or (
        spec.get("volumeName") and "pv.kubernetes.io/bind-completed" in notes
    ):
        return None
    # A claim with a class may be waiting for this very pod, so it must not rule the pod out.
    has_class = notes.get("volume.beta.kubernetes.io/storage-class", spec.get("storageClassName"))
    return None if has_class and not spec.get("volumeName") else "is not bound"


def parse_volume(raw: Json) -> Volume:
    metadata, spec = raw["metadata"], raw.get("spec") or {}
    zones = {
        key: tuple(value.split("__"))
        for key, value in labels_of(metadata).items()
        if key in ZONE_LABELS
    }
    return Volume(
        name=metadata["name"],
        node_affinity=node_terms((spec.get("nodeAffinity") or {}).get("required")),
        zones=tuple(Requirement(key, "In", names) for key, names in zones.items() if all(names)),
        version=metadata.get("resourceVersion", ""),
    )
