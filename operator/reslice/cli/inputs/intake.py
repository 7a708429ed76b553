"""Takes objects into an inventory, checked and completed as by the API server."""

from contextlib import suppress
from typing import Any

from reslice.cli.errors import InputError
from reslice.cli.inputs.inventory import KINDS, UNDATED, Inventory, Kind
from reslice.cli.inputs.shapes import checked
from reslice.cli.inputs.spelling import unknown_fields
from reslice.cli.inputs.troubles import trouble_of
from reslice.model.names import GEOMETRY_CONFIGMAP, NAMESPACE, POLICY_KIND, SHARING_KIND
from reslice.model.pods import Pod
from reslice.model.policies import PolicySpec
from reslice.model.records import Json, Record, cause_of
from reslice.model.requests import OWN_PREFIX, VOLCANO_PREFIX
from reslice.model.sharing import SharingSpec
from reslice.model.text import listed
from reslice.planning.sharing.demand import untranslated

_SPECS: dict[str, type[Record]] = {POLICY_KIND: PolicySpec, SHARING_KIND: SharingSpec}
_GPU_PREFIXES = ("nvidia.com/", OWN_PREFIX, VOLCANO_PREFIX)
_WORKLOADS = ("CronJob", "DaemonSet", "Deployment", "Job", "ReplicaSet", "StatefulSet")


class Intake:
    def __init__(self) -> None:
        self.inventory = Inventory()
        self._sources: dict[str, dict[str, str]] = {kind.name: {} for kind in KINDS.values()}
        self._uids: set[str] = set()

    def add(self, raw: Json, source: str) -> None:
        kind = KINDS.get(raw["kind"].lower())
        # Longhorn and Calico also have a kind named Node.
        group = str(raw.get("apiVersion")).rpartition("/")[0]
        if kind is None or group not in ("", kind.group):
            self._skip(raw)
        elif kind.name != "ConfigMap" or self._is_table(raw):
            try:
                self._take(kind, checked(kind.name, raw), source)
            except ValueError as error:
                raise InputError(f"{kind.name} {_name_in(raw)}: {cause_of(error)}") from None

    def _skip(self, raw: Json) -> None:
        if raw["kind"] in _WORKLOADS and any(p in str(raw.get("spec")) for p in _GPU_PREFIXES):
            self.inventory.workloads[raw["kind"]] += not raw.get("status")
        with suppress(ValueError):
            self._note_times("Event", checked("Event", raw))

    def _is_table(self, raw: Json) -> bool:
        name = _name_in(raw)
        if name in (GEOMETRY_CONFIGMAP, f"{NAMESPACE}/{GEOMETRY_CONFIGMAP}"):
            return True
        if name.endswith(f"/{GEOMETRY_CONFIGMAP}"):
            self.inventory.warnings.append(
                f"ConfigMap {name} is ignored: it belongs in {NAMESPACE}."
            )
        return False

    def _take(self, kind: Kind, raw: Json, source: str) -> None:
        key = self._identify(kind, raw["metadata"])
        if key in self._sources[kind.name]:
            raise ValueError(f"it appears twice, first in {self._sources[kind.name][key]}")
        self._note_times(kind.name, raw)
        if kind.name == "Pod":
            self._complete_pod(key, raw)
        value = self._parse_policy(kind, key, raw) if kind.name in _SPECS else kind.parse(raw)
        self.inventory.values[kind.name][key] = value
        self._sources[kind.name][key] = source
        if kind.name == "Pod":
            self._note_trouble(value, raw["status"])
        # A pod with a UID of its own has been stored, and the webhook will not see it again.
        is_typed = kind.name == "Pod" and raw["metadata"]["uid"] == key
        if is_typed and untranslated(value) and not value.has_own_scheduler:
            self.inventory.unadmitted[key] = raw

    def _note_trouble(self, pod: Pod, status: Json) -> None:
        has_failed = status.get("phase") == "Failed"
        if has_failed:
            self.inventory.failed.add(pod.key)
        has_devices = pod.node and any("/" in resource for resource in pod.requests)
        if (has_failed or has_devices) and (trouble := trouble_of(status)):
            self.inventory.troubles[pod.key] = trouble

    def _parse_policy(self, kind: Kind, key: str, raw: Json) -> Any:
        """A field that is misspelt is often why another seems to be missing."""
        fields = listed(unknown_fields(_SPECS[kind.name], raw.get("spec", {})))
        remark = fields and f"this release does not know {fields}"
        try:
            policy = kind.parse(raw)
        except ValueError as error:
            raise ValueError("; ".join(filter(None, (cause_of(error), remark)))) from None
        if remark:
            self.inventory.warnings.append(f"Policy {key}: {remark}.")
        return policy

    def _identify(self, kind: Kind, metadata: Json) -> str:
        """Fill in what the API server would have, and return the object's key."""
        if "name" not in metadata:
            if "generateName" not in metadata:
                raise ValueError("metadata.name is missing")
            metadata["name"] = (
                f"{metadata['generateName']}{len(self.inventory.values[kind.name]) + 1}"
            )
        key: str = metadata["name"]
        if kind.namespace:
            metadata["namespace"] = metadata.get("namespace") or kind.namespace
            key = f"{metadata['namespace']}/{key}"
        # A pod that was copied and renamed in an editor still has the original's UID.
        if not metadata.get("uid") or metadata["uid"] in self._uids:
            metadata["uid"] = key
        self._uids.add(metadata["uid"])
        metadata.setdefault("creationTimestamp", UNDATED)
        return key

    def _note_times(self, kind: str, raw: Json) -> None:
        """Not `deletionTimestamp`, which lies in the future."""
        note, status = self.inventory.times.add, raw.get("status")
        note(raw["metadata"].get("creationTimestamp", UNDATED))
        if kind == "Event":
            note(raw.get("lastTimestamp", UNDATED))
        elif status and kind in ("Node", "Pod"):
            note(status.get("startTime", UNDATED) if kind == "Pod" else UNDATED)
            for condition in status.get("conditions", ()):
                note(condition.get("lastHeartbeatTime", UNDATED))
                note(condition.get("lastTransitionTime", UNDATED))

    def _complete_pod(self, key: str, raw: Json) -> None:
        spec, status = raw["spec"], raw.setdefault("status", {})
        # Only a pod that says it is Pending may still be waiting for the kubelet.
        if spec.get("nodeName") and status.get("phase") != "Pending":
            status.setdefault("startTime", raw["metadata"]["creationTimestamp"])
        if "priority" not in spec:
            self.inventory.class_names[key] = spec.get("priorityClassName", "")


def _name_in(raw: Json) -> str:
    metadata = raw.get("metadata")
    parts = map(metadata.get, ("namespace", "name")) if isinstance(metadata, dict) else ()
    return "/".join(part[:253] for part in parts if part and isinstance(part, str)) or "(unnamed)"
