"""Turns a cluster's objects, saved or live, into the snapshot that the commands plan on."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from reslice.cli.admission import admission
from reslice.cli.parsers import InputError
from reslice.cli.shapes import checked
from reslice.cli.spelling import unknown_fields
from reslice.model.budgets import BUDGET_KIND, parse_budget
from reslice.model.names import GEOMETRY_CONFIGMAP, GROUP, NAMESPACE, POLICY_KIND, SHARING_KIND
from reslice.model.nodes import Node, parse_node
from reslice.model.pods import Pod, parse_pod
from reslice.model.policies import MigMode, Policy, PolicySpec, parse_policy
from reslice.model.records import Json, Record, cause_of
from reslice.model.sharing import Sharing, SharingSpec, may_wait_for_devices, parse_sharing
from reslice.model.storage import parse_claim, parse_namespace, parse_volume
from reslice.model.tables import Table, files_of, parse_table
from reslice.model.text import counted, listed
from reslice.model.wishes import OWN_PREFIX, VOLCANO_PREFIX
from reslice.planning.demand import untranslated
from reslice.planning.estimates import estimate
from reslice.planning.snapshot import Snapshot

ASSUMED_POLICY = "(assumed)"

_UNDATED = "1970-01-01T00:00:00+00:00"
_UNLIMITED = dict.fromkeys(("cpu", "memory", "ephemeral-storage", "pods"), 2**62)
_BUILT_IN_PRIORITIES = {
    "system-cluster-critical": 2_000_000_000,
    "system-node-critical": 2_000_001_000,
}
_SPECS: dict[str, type[Record]] = {POLICY_KIND: PolicySpec, SHARING_KIND: SharingSpec}
_GPU_PREFIXES = ("nvidia.com/", OWN_PREFIX, VOLCANO_PREFIX)
_WORKLOADS = ("CronJob", "DaemonSet", "Deployment", "Job", "ReplicaSet", "StatefulSet")


@dataclass(frozen=True, slots=True)
class _Kind:
    name: str
    parse: Callable[[Json], Any]
    group: str = ""
    namespace: str = ""
    """The default, for a kind that has namespaces."""


_KINDS = {
    kind.name.lower(): kind
    for kind in (
        _Kind("Node", parse_node),
        _Kind("Pod", parse_pod, namespace="default"),
        _Kind(POLICY_KIND, parse_policy, GROUP),
        _Kind(SHARING_KIND, parse_sharing, GROUP),
        _Kind("ConfigMap", lambda raw: parse_table(files_of(raw)), namespace=NAMESPACE),
        _Kind("PriorityClass", dict, "scheduling.k8s.io"),
        _Kind("Namespace", parse_namespace),
        _Kind("PersistentVolumeClaim", parse_claim, namespace="default"),
        _Kind("PersistentVolume", parse_volume),
        _Kind(BUDGET_KIND, parse_budget, "policy", "default"),
    )
}


def parser_of(kind: str) -> Callable[[Json], Any]:
    return _KINDS[kind.lower()].parse


@dataclass(frozen=True, slots=True)
class Cluster:
    snapshot: Snapshot
    estimated: tuple[str, ...]
    """The nodes whose layouts are a guess."""
    warnings: tuple[str, ...]
    knows_budgets: bool
    """Otherwise there may be PodDisruptionBudgets that were not read."""
    refusals: Mapping[str, str] = field(default_factory=dict)
    """By key, why the webhook would refuse a typed pod."""


class Inventory:
    """Keeps only our small value for each object: a large cluster's JSON would not fit."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.has_all_budgets = False
        self._values: dict[str, dict[str, Any]] = {kind.name: {} for kind in _KINDS.values()}
        self._sources: dict[str, dict[str, str]] = {kind: {} for kind in self._values}
        self._times = {_UNDATED}
        self._uids: set[str] = set()
        self._class_names: dict[str, str] = {}
        self._workloads: Counter[str] = Counter()
        self._unadmitted: dict[str, Json] = {}

    def add(self, raw: Json, source: str = "") -> None:
        kind = _KINDS.get(raw["kind"].lower())
        # Longhorn and Calico also have a kind named Node.
        group = str(raw.get("apiVersion")).rpartition("/")[0]
        if kind is None or group not in ("", kind.group):
            self._skip(raw)
        elif kind.name != "ConfigMap" or self._is_table(raw):
            try:
                self._take(kind, checked(kind.name, raw), source)
            except ValueError as error:
                raise InputError(f"{kind.name} {_name_in(raw)}: {cause_of(error)}") from None

    def adopt(self, kind: str, values: Iterable[Any]) -> None:
        """All of a kind, as `parser_of(kind)` has made them of the API server's objects."""
        self._values[kind] = {
            value.name if kind == "Node" else str(number): value
            for number, value in enumerate(values)
        }

    def note_forbidden(self, path: str) -> None:
        self.warnings.append(f"You may not read {path}, so the planner may decide otherwise.")

    def _skip(self, raw: Json) -> None:
        if raw["kind"] in _WORKLOADS and any(p in str(raw.get("spec")) for p in _GPU_PREFIXES):
            self._workloads[raw["kind"]] += not raw.get("status")
        with suppress(ValueError):
            self._note_times("Event", checked("Event", raw))

    def _is_table(self, raw: Json) -> bool:
        name = _name_in(raw)
        if name in (GEOMETRY_CONFIGMAP, f"{NAMESPACE}/{GEOMETRY_CONFIGMAP}"):
            return True
        if name.endswith(f"/{GEOMETRY_CONFIGMAP}"):
            self.warnings.append(f"ConfigMap {name} is ignored: it belongs in {NAMESPACE}.")
        return False

    def _take(self, kind: _Kind, raw: Json, source: str) -> None:
        key = self._identify(kind, raw["metadata"])
        if key in self._sources[kind.name]:
            raise ValueError(f"it appears twice, first in {self._sources[kind.name][key]}")
        self._note_times(kind.name, raw)
        if kind.name == "Pod":
            self._complete_pod(key, raw)
        value = self._parse_policy(kind, key, raw) if kind.name in _SPECS else kind.parse(raw)
        self._values[kind.name][key] = value
        self._sources[kind.name][key] = source
        # A pod with a UID of its own has been stored, and the webhook will not see it again.
        is_typed = kind.name == "Pod" and raw["metadata"]["uid"] == key
        if is_typed and untranslated(value) and not value.has_own_scheduler:
            self._unadmitted[key] = raw

    def _parse_policy(self, kind: _Kind, key: str, raw: Json) -> Any:
        """A field that is misspelt is often why another seems to be missing."""
        fields = listed(unknown_fields(_SPECS[kind.name], raw.get("spec", {})))
        remark = fields and f"this release does not know {fields}"
        try:
            policy = kind.parse(raw)
        except ValueError as error:
            raise ValueError("; ".join(filter(None, (cause_of(error), remark)))) from None
        if remark:
            self.warnings.append(f"Policy {key}: {remark}.")
        return policy

    def _identify(self, kind: _Kind, metadata: Json) -> str:
        """Fill in what the API server would have, and return the object's key."""
        if "name" not in metadata:
            if "generateName" not in metadata:
                raise ValueError("metadata.name is missing")
            metadata["name"] = f"{metadata['generateName']}{len(self._values[kind.name]) + 1}"
        key: str = metadata["name"]
        if kind.namespace:
            metadata["namespace"] = metadata.get("namespace") or kind.namespace
            key = f"{metadata['namespace']}/{key}"
        # A pod that was copied and renamed in an editor still has the original's UID.
        if not metadata.get("uid") or metadata["uid"] in self._uids:
            metadata["uid"] = key
        self._uids.add(metadata["uid"])
        metadata.setdefault("creationTimestamp", _UNDATED)
        return key

    def _note_times(self, kind: str, raw: Json) -> None:
        """Not `deletionTimestamp`, which lies in the future."""
        note, status = self._times.add, raw.get("status")
        note(raw["metadata"].get("creationTimestamp", _UNDATED))
        if kind == "Event":
            note(raw.get("lastTimestamp", _UNDATED))
        elif status and kind in ("Node", "Pod"):
            note(status.get("startTime", _UNDATED) if kind == "Pod" else _UNDATED)
            for condition in status.get("conditions", ()):
                note(condition.get("lastHeartbeatTime", _UNDATED))
                note(condition.get("lastTransitionTime", _UNDATED))

    def _complete_pod(self, key: str, raw: Json) -> None:
        spec, status = raw["spec"], raw.setdefault("status", {})
        # Only a pod that says it is Pending may still be waiting for the kubelet.
        if spec.get("nodeName") and status.get("phase") != "Pending":
            status.setdefault("startTime", raw["metadata"]["creationTimestamp"])
        if "priority" not in spec:
            self._class_names[key] = spec.get("priorityClassName", "")

    def cluster(self, mig_mode: MigMode, now: float | None = None) -> Cluster:
        """`mig_mode` is that of the policy to assume. `now` defaults to the newest timestamp."""
        if now is None:
            now = max(datetime.fromisoformat(time).timestamp() for time in self._times)
        policies, sharing = (
            tuple(replace(policy, created=policy.created or now) for policy in self._all(kind))
            for kind in (POLICY_KIND, SHARING_KIND)
        )
        nodes, estimated = self._nodes(self._all("Pod"), sharing)
        if not nodes:
            self.warnings.append("No Node was found, so nothing can be placed.")
        if workloads := +self._workloads:
            kinds = listed(counted(count, kind) for kind, count in sorted(workloads.items()))
            self.warnings.append(f"Skipped {kinds}: only objects of kind Pod are planned for.")
        snapshot = Snapshot(
            now=now,
            nodes=nodes,
            pods=(),
            policies=policies or (Policy(ASSUMED_POLICY, 0, PolicySpec(mig_mode=mig_mode)),),
            table=next(iter(self._all("ConfigMap")), Table()),
            namespaces=self._all("Namespace"),
            claims=self._all("PersistentVolumeClaim"),
            volumes=self._all("PersistentVolume"),
            sharing=sharing,
            budgets=self._all(BUDGET_KIND),
        )
        admitted = admission(self._unadmitted, snapshot)
        self.warnings += admitted.warnings
        snapshot = replace(snapshot, pods=self._pods(self._values["Pod"] | admitted.pods, now))
        knows_budgets = self.has_all_budgets or bool(snapshot.budgets)
        return Cluster(snapshot, estimated, tuple(self.warnings), knows_budgets, admitted.refusals)

    def _all(self, kind: str) -> tuple[Any, ...]:
        return tuple(self._values[kind].values())

    def _pods(self, pods: dict[str, Pod], now: float) -> tuple[Pod, ...]:
        """No waiting pod is left to the scheduler, and one with no date is created now."""
        classes: dict[str, Json] = {
            name: {"value": value} for name, value in _BUILT_IN_PRIORITIES.items()
        }
        classes |= self._values["PriorityClass"]
        defaults = (raw for raw in classes.values() if raw.get("globalDefault"))
        classes[""] = min(defaults, key=lambda raw: raw["value"], default={"value": 0})
        missing = set()
        for key, pod in pods.items():
            if may_wait_for_devices(pod):
                pod = pods[key] = replace(pod, refused=True, created=pod.created or now)
            elif not pod.slices:
                continue
            if (name := self._class_names.get(key)) is None:
                continue
            if name not in classes:
                missing.add(name)
            elif classes[name] != {"value": 0}:
                may_preempt = pod.may_preempt and classes[name].get("preemptionPolicy") != "Never"
                pods[key] = replace(pod, priority=classes[name]["value"], may_preempt=may_preempt)
        if missing:
            names = listed(sorted(missing))
            self.warnings.append(f"PriorityClass {names} was not found, and counts as priority 0.")
        return tuple(pods.values())

    def _nodes(
        self, pods: Iterable[Pod], sharing: tuple[Sharing, ...]
    ) -> tuple[tuple[Node, ...], tuple[str, ...]]:
        bound: dict[str, list[Pod]] = {}
        for pod in pods:
            if pod.node and not pod.finished and not pod.placeholder:
                bound.setdefault(pod.node, []).append(pod)
        found = [
            estimate(_with_room(node), bound.get(name, ()), sharing)
            for name, node in sorted(self._values["Node"].items())
        ]
        self.warnings += node_warnings({s.node.name: [s.warning] for s in found if s.warning})
        return tuple(s.node for s in found), tuple(s.node.name for s in found if s.estimated)


def node_warnings(causes: Mapping[str, Iterable[str]]) -> list[str]:
    """One line for each cause, however many nodes share it."""
    nodes: dict[str, list[str]] = {}
    for name, texts in causes.items():
        for text in texts:
            nodes.setdefault(text, []).append(name)
    return [
        f"{'Nodes' if len(names) > 1 else 'Node'} {listed(names, 3)}: {text.rstrip('.')}."
        for text, names in nodes.items()
    ]


def _with_room(node: Node) -> Node:
    """Whoever types a node and leaves out its CPU does not mean that it has none."""
    stated = node.allocatable or node.capacity
    if stated is node.allocatable and all(name in stated for name in _UNLIMITED):
        return node
    return replace(node, allocatable={**_UNLIMITED, **stated})


def _name_in(raw: Json) -> str:
    metadata = raw.get("metadata")
    parts = map(metadata.get, ("namespace", "name")) if isinstance(metadata, dict) else ()
    return "/".join(part[:253] for part in parts if part and isinstance(part, str)) or "(unnamed)"
