"""The parts of Namespaces, claims, volumes and StorageClasses that decide where a pod may run."""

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
class VolumeClaim:
    namespace: str
    name: str
    volume: str | None = None
    problem: str | None = None
    """Why no pod that uses it can be scheduled, as words that follow its name."""
    pending_class: str | None = None
    """The StorageClass of a claim that has no volume yet."""
    owner: str | None = None
    """The UID of its controller, which for an ephemeral volume must be the pod."""
    is_exclusive: bool = False
    """Its access mode is ReadWriteOncePod."""
    version: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Volume:
    name: str
    node_affinity: tuple[NodeTerm, ...] | None = None
    zones: Selector = ()
    """What its zone and region labels ask of a node."""
    version: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class StorageClass:
    name: str
    waits_for_pod: bool = False
    """Its claims are bound only once the scheduler has chosen a node: WaitForFirstConsumer."""


def parse_namespace(raw: Json) -> Namespace:
    metadata = raw["metadata"]
    labels = labels_of(metadata) | {NAME_LABEL: metadata["name"]}
    return Namespace(metadata["name"], labels, metadata.get("resourceVersion", ""))


def parse_claim(raw: Json) -> VolumeClaim:
    metadata, spec = raw["metadata"], raw.get("spec") or {}
    phase, notes = (raw.get("status") or {}).get("phase"), metadata.get("annotations") or {}
    volume = spec.get("volumeName") or None
    is_unbound = phase == "Pending" and not (volume and "pv.kubernetes.io/bind-completed" in notes)
    its_class = notes.get("volume.beta.kubernetes.io/storage-class", spec.get("storageClassName"))
    # Only its class tells whether such a claim is waiting for the very pod that mounts it.
    pending_class = its_class if is_unbound and its_class and not volume else None
    owners = metadata.get("ownerReferences") or ()
    return VolumeClaim(
        namespace=metadata.get("namespace") or "default",
        name=metadata["name"],
        volume=volume,
        problem=_problem(metadata, phase, is_unbound and not pending_class),
        pending_class=pending_class,
        owner=next((owner.get("uid") for owner in owners if owner.get("controller")), None),
        is_exclusive="ReadWriteOncePod" in (spec.get("accessModes") or ()),
        version=metadata.get("resourceVersion", ""),
    )


def _problem(metadata: Json, phase: str | None, is_unbound: bool) -> str | None:
    if phase == "Lost":
        return "has lost its volume"
    if metadata.get("deletionTimestamp"):
        return "is being deleted"
    return "is not bound" if is_unbound else None


def parse_storage_class(raw: Json) -> StorageClass:
    waits_for_pod = raw.get("volumeBindingMode") == "WaitForFirstConsumer"
    return StorageClass(raw["metadata"]["name"], waits_for_pod)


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
