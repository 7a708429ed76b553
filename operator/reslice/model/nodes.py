"""The part of a Node that decisions depend on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from reslice.model.annotations import PREFIX, Spec, Status, decode_spec, decode_status
from reslice.model.names import SCALE_DOWN_DISABLED
from reslice.model.quantities import amounts
from reslice.model.records import Json
from reslice.model.selectors import Taint, labels_of

_GPU_LABELS = ("nvidia.com/gpu.product", "nvidia.com/gpu.present")


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    uid: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    """Only reslice's own, as they are stored."""
    spec: Spec
    status: Status
    taints: tuple[Taint, ...]
    """Only those that keep pods away."""
    cordoned: bool
    ready: bool
    capacity: Mapping[str, int]
    allocatable: Mapping[str, int]
    version: str = field(default="", compare=False)
    has_provider: bool = False
    """It has a `providerID`, without which no autoscaler manages a node."""
    has_scale_down_setting: bool = False

    @property
    def has_gpus(self) -> bool:
        return bool(self.status.gpus or self.status.error) or any(
            self.labels.get(label, "false") != "false" for label in _GPU_LABELS
        )


def parse_node(raw: Json) -> Node:
    metadata, spec, status = raw["metadata"], raw.get("spec") or {}, raw.get("status") or {}
    annotations = {
        key: value
        for key, value in (metadata.get("annotations") or {}).items()
        if key.startswith(PREFIX)
    }
    return Node(
        name=metadata["name"],
        uid=metadata.get("uid") or metadata["name"],
        labels=labels_of(metadata),
        annotations=annotations,
        spec=decode_spec(annotations),
        status=decode_status(annotations),
        taints=tuple(
            Taint(taint["key"], str(taint.get("value") or ""), taint["effect"])
            for taint in spec.get("taints") or ()
            if taint["effect"] != "PreferNoSchedule"
        ),
        cordoned=bool(spec.get("unschedulable")),
        ready=all(
            c["status"] == "True" for c in status.get("conditions") or () if c["type"] == "Ready"
        ),
        capacity=amounts(status.get("capacity")),
        allocatable=amounts(status.get("allocatable")),
        version=metadata.get("resourceVersion", ""),
        has_provider=bool(spec.get("providerID")),
        has_scale_down_setting=SCALE_DOWN_DISABLED in (metadata.get("annotations") or ()),
    )
