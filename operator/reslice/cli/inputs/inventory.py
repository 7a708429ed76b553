"""Collects a cluster's objects, checked and completed as by the API server."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from reslice.cli.errors import InputError
from reslice.cli.inputs import validation
from reslice.cli.inputs.validation import checked, unknown_fields
from reslice.model.budgets import BUDGET_KIND, parse_budget
from reslice.model.constraints import Constraints
from reslice.model.durations import seconds_of
from reslice.model.names import GEOMETRY_CONFIGMAP, GROUP, NAMESPACE, POLICY_KIND, SHARING_KIND
from reslice.model.neighbours import APIS, Neighbour, NeighbourApi
from reslice.model.nodes import parse_node
from reslice.model.pod_object import PodObject
from reslice.model.pods import Pod, parse_pod, pod_of
from reslice.model.policies import PolicySpec, parse_policy
from reslice.model.records import Json, Record, cause_of
from reslice.model.requests import OWN_PREFIX, VOLCANO_PREFIX
from reslice.model.sharing import SharingSpec, parse_sharing
from reslice.model.storage import parse_claim, parse_namespace, parse_storage_class, parse_volume
from reslice.model.tables import Table, files_of, parse_table
from reslice.model.text import listed, printable
from reslice.planning.sharing.requests import untranslated

UNDATED = "1970-01-01T00:00:00Z"

_SPECS: dict[str, type[Record]] = {POLICY_KIND: PolicySpec, SHARING_KIND: SharingSpec}
_GPU_PREFIXES = ("nvidia.com/", OWN_PREFIX, VOLCANO_PREFIX)
_POD_DECODER = msgspec.json.Decoder(PodObject)
_WORKLOADS = ("CronJob", "DaemonSet", "Deployment", "Job", "ReplicaSet", "StatefulSet")


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    schema: type
    parse: Callable[[Json], Any]
    group: str = ""
    namespace: str = ""
    """The default, for a kind that has namespaces."""


def _parse_configmap(raw: Json) -> Table:
    return parse_table(files_of(raw))


KINDS = {
    kind.name.lower(): kind
    for kind in (
        Kind("Node", validation.Node, parse_node),
        Kind("Pod", validation.Pod, parse_pod, namespace="default"),
        Kind(POLICY_KIND, validation.PartitionPolicy, parse_policy, GROUP),
        Kind(SHARING_KIND, validation.SharingPolicy, parse_sharing, GROUP),
        Kind("ConfigMap", validation.ConfigMap, _parse_configmap, namespace=NAMESPACE),
        Kind("PriorityClass", validation.PriorityClass, dict, "scheduling.k8s.io"),
        Kind("Namespace", validation.Object, parse_namespace),
        Kind("PersistentVolumeClaim", validation.PersistentVolumeClaim, parse_claim, "", "default"),
        Kind("PersistentVolume", validation.PersistentVolume, parse_volume),
        Kind("StorageClass", validation.StorageClass, parse_storage_class, "storage.k8s.io"),
        Kind(BUDGET_KIND, validation.PodDisruptionBudget, parse_budget, "policy", "default"),
    )
}
"""By name, in lower case."""


class Inventory:
    """Keeps only the model's small value for each object: a large cluster's JSON would not fit."""

    def __init__(self, pod_name: str | None = None) -> None:
        self.warnings: list[str] = []
        self.has_all_budgets = False
        self.listed: set[str] = set()
        """The kinds of which the cluster has given all objects, even if that is none."""
        self.values: dict[str, dict[str, Any]] = {kind.name: {} for kind in KINDS.values()}
        """By kind and key."""
        self.neighbours: dict[tuple[type, str], Neighbour] = {}
        self.class_names: dict[str, str] = {}
        """The PriorityClass of each pod that waits or holds slices, and states no priority."""
        self.workloads: Counter[str] = Counter()
        """By kind, the typed Jobs and the like that ask for GPUs, and were skipped."""
        self.unadmitted: dict[str, Json] = {}
        """The typed pods that the webhook would translate."""
        self.statuses: dict[str, Json] = {}
        """By key, the whole status of each pod named `pod_name`."""
        self._pod_name = pod_name
        self._sources: dict[str, dict[str, str]] = {kind.name: {} for kind in KINDS.values()}
        self._uids: set[str] = set()
        self._times = {UNDATED}
        self._newest = 0.0
        self._valid: set[tuple[Constraints, str | None]] = set()
        """The constraints and preemption policies that `validation` has passed."""

    def add(self, raw: Json, source: str) -> None:
        """Take in one object of any kind. `source` names its file."""
        kind = _kind_of(raw["kind"], str(raw.get("apiVersion")))
        if kind is None and (api := _neighbour_api(raw["kind"], str(raw.get("apiVersion")))):
            self.add_neighbour(api, raw)
        elif kind is None:
            self._skip(raw)
        elif kind.name != "ConfigMap" or self._is_table(raw):
            try:
                self._add(kind, checked(kind.schema, raw), source)
            except ValueError as error:
                raise InputError(f"{kind.name} {_name_in(raw)}: {cause_of(error)}") from None

    def add_neighbour(self, api: NeighbourApi, raw: Json) -> None:
        """Like the planner, go on without one that is malformed."""
        try:
            metadata = checked(validation.Object, raw)["metadata"]
            namespace = (metadata.get("namespace") or "default") if api.is_namespaced else ""
            self._times.add(metadata.get("creationTimestamp", UNDATED))
            metadata = raw["metadata"] | metadata | {"namespace": namespace}
            value = api.parse(raw | {"metadata": metadata})
        except (ValueError, RecursionError) as error:
            self.warnings.append(f"Ignored {api.kind} {_name_in(raw)}: {printable(str(error))}.")
        else:
            self.neighbours[api.schema, value.name] = value

    def add_stored_pod(self, text: msgspec.Raw, source: str) -> bool:
        """Take in a pod's JSON if it is as the API server stores it. Otherwise, call `add`.

        Nearly all objects of a saved cluster are such pods, and need no completing. Decoding
        checks their types, and the rest of the check is done once for all that are alike.
        """
        try:
            raw = _POD_DECODER.decode(text)
            pod = pod_of(raw)
            if not self._is_as_stored(raw, pod) or pod.name == self._pod_name:
                return False
            self._note_pod(raw, pod)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return False  # An affinity can hold anything here. `add` says what is wrong.
        self._uids.add(pod.uid)
        self.values["Pod"][pod.key], self._sources["Pod"][pod.key] = pod, source
        return True

    def adopt(self, kind: str, values: Iterable[Any]) -> None:
        """Take in all objects of a kind, which its `parse` has already read."""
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
        """The latest time in any object, but `deletionTimestamp`, which lies in the future."""
        return max(self._newest, *map(seconds_of, self._times))

    def note_forbidden(self, path: str) -> None:
        self.warnings.append(f"You may not read {path}, so the planner may decide otherwise.")

    def _skip(self, raw: Json) -> None:
        if raw["kind"] in _WORKLOADS and any(p in str(raw.get("spec")) for p in _GPU_PREFIXES):
            self.workloads[raw["kind"]] += not raw.get("status")
        with suppress(ValueError):
            event = checked(validation.Event, raw)
            self._times.add(event["metadata"].get("creationTimestamp", UNDATED))
            self._times.add(event.get("lastTimestamp", UNDATED))

    def _is_table(self, raw: Json) -> bool:
        name = _name_in(raw)
        if name in (GEOMETRY_CONFIGMAP, f"{NAMESPACE}/{GEOMETRY_CONFIGMAP}"):
            return True
        if name.endswith(f"/{GEOMETRY_CONFIGMAP}"):
            self.warnings.append(f"ConfigMap {name} is ignored: it belongs in {NAMESPACE}.")
        return False

    def _add(self, kind: Kind, raw: Json, source: str) -> None:
        key, sources = self._complete_metadata(kind, raw["metadata"]), self._sources[kind.name]
        if key in sources:
            raise ValueError(f"it appears twice, first in {sources[key]}")
        if kind.name == "Node" and "status" in raw:
            for condition in raw["status"].get("conditions", ()):
                self._times.add(condition.get("lastHeartbeatTime", UNDATED))
                self._times.add(condition.get("lastTransitionTime", UNDATED))
        if kind.name == "Pod":
            value = self._parse_pod(key, raw)
        else:
            value = self._parse_policy(kind, key, raw) if kind.name in _SPECS else kind.parse(raw)
        self.values[kind.name][key], sources[key] = value, source

    def _parse_pod(self, key: str, raw: Json) -> Pod:
        spec, status = raw["spec"], raw.setdefault("status", {})
        # Only a pod that says it is Pending may still be waiting for the kubelet.
        if spec.get("nodeName") and status.get("phase") != "Pending":
            status.setdefault("startTime", raw["metadata"]["creationTimestamp"])
        typed = msgspec.convert(raw, PodObject)
        pod = pod_of(typed)
        self._note_pod(typed, pod)
        self._valid.add((pod.constraints, typed.spec.preemption_policy))
        if pod.name == self._pod_name:
            self.statuses[key] = status
        # A pod with a UID of its own has been stored, and the webhook will not see it again.
        if pod.uid == key and untranslated(pod):
            self.unadmitted[key] = raw
        return pod

    def _is_as_stored(self, raw: PodObject, pod: Pod) -> bool:
        is_complete = raw.spec.containers and raw.status and pod.created and pod.uid != pod.key
        return bool(
            (raw.kind, raw.api_version) == ("Pod", "v1")
            and is_complete
            and (pod.admitted or not pod.node)
            and len(pod.name.split()) == 1
            and (pod.constraints, raw.spec.preemption_policy) in self._valid
            and pod.uid not in self._uids
            and pod.key not in self._sources["Pod"]
        )

    def _note_pod(self, raw: PodObject, pod: Pod) -> None:
        if status := raw.status:
            newest = max(self._newest, pod.created, pod.started or seconds_of(status.start_time))
            for condition in status.conditions or ():
                newest = max(newest, seconds_of(condition.last_transition_time))
            self._newest = newest
        if raw.spec.priority is None and (pod.slices or pod.is_pending):
            self.class_names[pod.key] = raw.spec.priority_class_name or ""

    def _parse_policy(self, kind: Kind, key: str, raw: Json) -> Any:
        """Name unknown fields in an error too: one that is misspelt is why another is missing."""
        fields = listed(unknown_fields(_SPECS[kind.name], raw.get("spec", {})))
        remark = fields and f"this release does not know {fields}"
        try:
            policy = kind.parse(raw)
        except ValueError as error:
            raise ValueError("; ".join(filter(None, (cause_of(error), remark)))) from None
        if remark:
            self.warnings.append(f"Policy {key}: {remark}.")
        return policy

    def _complete_metadata(self, kind: Kind, metadata: Json) -> str:
        """Fill in what the API server would have, and return the object's key."""
        if "name" not in metadata:
            if "generateName" not in metadata:
                raise ValueError("metadata.name is missing")
            metadata["name"] = f"{metadata['generateName']}{len(self.values[kind.name]) + 1}"
        key: str = metadata["name"]
        if kind.namespace:
            metadata["namespace"] = metadata.get("namespace") or kind.namespace
            key = f"{metadata['namespace']}/{key}"
        # A pod that was copied and renamed in an editor still has the original's UID.
        if not metadata.get("uid") or metadata["uid"] in self._uids:
            metadata["uid"] = key
        self._uids.add(metadata["uid"])
        self._times.add(metadata.setdefault("creationTimestamp", UNDATED))
        return key


@lru_cache(maxsize=256)
def _kind_of(name: str, api_version: str) -> Kind | None:
    """The group matters: Longhorn and Calico also have a kind named Node."""
    kind = KINDS.get(name.lower())
    return kind if kind and api_version.rpartition("/")[0] in ("", kind.group) else None


def _neighbour_api(kind: str, api_version: str) -> NeighbourApi | None:
    name = kind.lower(), api_version.rpartition("/")[0]
    return next((api for api in APIS if (api.kind.lower(), api.group) == name), None)


def _name_in(raw: Json) -> str:
    metadata = raw.get("metadata")
    parts = map(metadata.get, ("namespace", "name")) if isinstance(metadata, dict) else ()
    return "/".join(part[:253] for part in parts if part and isinstance(part, str)) or "(unnamed)"
