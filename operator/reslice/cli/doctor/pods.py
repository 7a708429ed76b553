"""Boils a cluster's pods down, page by page: there may be 100,000."""

from reslice.agent.kubelet.rivals import looks_like_gpu_plugin
from reslice.cli.doctor.facts import Daemon, Workloads
from reslice.model.names import GATE, NAMESPACE, PLACEHOLDER_LABEL
from reslice.model.profiles import MIG_PREFIX, WHOLE_GPU
from reslice.model.records import Json

_APPS = {
    "nvidia-device-plugin-daemonset": "plugin",
    "nvidia-mig-manager": "mig-manager",
    "nvidia-driver-daemonset": "driver",
    "nvidia-container-toolkit-daemonset": "toolkit",
}
"""By the GPU Operator's label `app`."""


class PodCensus:
    def __init__(self) -> None:
        self._daemons: list[Daemon] = []
        self._gated: list[str] = []
        self._holding_whole: set[str] = set()
        self._refused: dict[str, list[str]] = {}

    def result(self) -> Workloads:
        return Workloads(self._daemons, self._gated, frozenset(self._holding_whole), self._refused)

    def add(self, pod: Json) -> None:
        metadata, spec = pod["metadata"], pod["spec"]
        key = f"{metadata['namespace']}/{metadata['name']}"
        if PLACEHOLDER_LABEL in metadata.get("labels", ()):
            return
        if role := _role(pod):
            self._daemons.append(_daemon(role, pod))
        if {"name": GATE} in spec.get("schedulingGates", ()):
            self._gated.append(key)
        asked = {
            name
            for container in spec["containers"]
            for name, count in container.get("resources", {}).get("limits", {}).items()
            if count != "0"
        }
        if "nodeName" in spec:
            self._holding_whole.update([spec["nodeName"]] if WHOLE_GPU in asked else ())
        elif _condition(pod, "PodScheduled").get("reason") == "Unschedulable":
            for name in (name for name in asked if name.startswith(MIG_PREFIX)):
                self._refused.setdefault(name, []).append(key)


def _role(pod: Json) -> str | None:
    labels = pod["metadata"].get("labels", {})
    component: str | None = labels.get("app.kubernetes.io/component")
    if pod["metadata"]["namespace"] == NAMESPACE:
        return component if component in ("agent", "planner", "webhook") else None
    if component == "nvidia-driver":
        return "driver"
    if role := _APPS.get(labels.get("app")):
        return role
    if "/cluster-autoscaler" in pod["spec"]["containers"][0].get("image", ""):
        return "autoscaler"
    return "plugin" if looks_like_gpu_plugin(pod) else None


def _daemon(role: str, pod: Json) -> Daemon:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    states = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    waits = (state.get("state", {}).get("waiting", {}).get("reason") for state in states)
    owners = metadata.get("ownerReferences", ())
    phase = status.get("phase", "Pending")
    return Daemon(
        role,
        metadata["namespace"],
        metadata["name"],
        spec.get("nodeName", ""),
        _condition(pod, "Ready").get("status") == "True",
        next(filter(None, waits), "not ready" if phase == "Running" else phase),
        spec["containers"][0].get("image", ""),
        env_of(spec),
        spec.get("nodeSelector", {}),
        next((owner["name"] for owner in owners if owner["kind"] == "DaemonSet"), None),
    )


def env_of(spec: Json) -> dict[str, str]:
    """The plain values of all containers. The first one's prevail."""
    entries = (entry for c in reversed(spec["containers"]) for entry in c.get("env", ()))
    return {entry["name"]: entry["value"] for entry in entries if "value" in entry}


def _condition(pod: Json, kind: str) -> Json:
    return next((c for c in pod.get("status", {}).get("conditions", ()) if c["type"] == kind), {})
