"""A cluster's objects, as the small values that decisions read."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from reslice.model.budgets import BUDGET_KIND, parse_budget
from reslice.model.names import GROUP, NAMESPACE, POLICY_KIND, SHARING_KIND
from reslice.model.nodes import parse_node
from reslice.model.pods import parse_pod
from reslice.model.policies import parse_policy
from reslice.model.records import Json
from reslice.model.sharing import parse_sharing
from reslice.model.storage import parse_claim, parse_namespace, parse_storage_class, parse_volume
from reslice.model.tables import files_of, parse_table

UNDATED = "1970-01-01T00:00:00+00:00"


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    parse: Callable[[Json], Any]
    group: str = ""
    namespace: str = ""
    """The default, for a kind that has namespaces."""


KINDS = {
    kind.name.lower(): kind
    for kind in (
        Kind("Node", parse_node),
        Kind("Pod", parse_pod, namespace="default"),
        Kind(POLICY_KIND, parse_policy, GROUP),
        Kind(SHARING_KIND, parse_sharing, GROUP),
        Kind("ConfigMap", lambda raw: parse_table(files_of(raw)), namespace=NAMESPACE),
        Kind("PriorityClass", dict, "scheduling.k8s.io"),
        Kind("Namespace", parse_namespace),
        Kind("PersistentVolumeClaim", parse_claim, namespace="default"),
        Kind("PersistentVolume", parse_volume),
        Kind("StorageClass", parse_storage_class, "storage.k8s.io"),
        Kind(BUDGET_KIND, parse_budget, "policy", "default"),
    )
}
"""By name, in lower case."""


class Inventory:
    """Keeps only our small value for each object: a large cluster's JSON would not fit."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.has_all_budgets = False
        self.listed: set[str] = set()
        """The kinds of which the cluster has given all objects, even if that is none."""
        self.values: dict[str, dict[str, Any]] = {kind.name: {} for kind in KINDS.values()}
        """By kind and key."""
        self.class_names: dict[str, str] = {}
        """The PriorityClass of each pod that states no priority."""
        self.workloads: Counter[str] = Counter()
        """By kind, the typed Jobs and the like that ask for GPUs, and were skipped."""
        self.unadmitted: dict[str, Json] = {}
        """The typed pods that the webhook would translate."""
        self.failed: set[str] = set()
        self.troubles: dict[str, str] = {}
        """By key, why a pod has failed, or why a bound one with devices does not run."""
        self.times = {UNDATED}

    def adopt(self, kind: str, values: Iterable[Any]) -> None:
        """All of a kind, as its `parse` has made them of the API server's objects."""
        self.values[kind] = {
            value.name if kind == "Node" else str(number): value
            for number, value in enumerate(values)
        }

    def all(self, kind: str) -> tuple[Any, ...]:
        return tuple(self.values[kind].values())

    def all_if_read(self, kind: str) -> tuple[Any, ...] | None:
        """None for a kind that may not be listed, or of which the files have no object."""
        return self.all(kind) if self.values[kind] or kind in self.listed else None

    def newest_time(self) -> float:
        return max(datetime.fromisoformat(time).timestamp() for time in self.times)

    def note_forbidden(self, path: str) -> None:
        self.warnings.append(f"You may not read {path}, so the planner may decide otherwise.")
