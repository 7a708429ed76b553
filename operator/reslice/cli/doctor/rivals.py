"""Checks for others who would offer or carve the same GPUs."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from reslice.cli.doctor.facts import GKE_ACCELERATOR, OPERATORS_PLUGIN, REQUIRED, Daemon, Facts
from reslice.cli.doctor.findings import Command, Finding, Severity, kubectl, labelling
from reslice.cli.doctor.handover import obstacles
from reslice.model.names import GROUP
from reslice.model.nodes import Node
from reslice.model.records import Json

_MIG_MANAGER = "nvidia.com/gpu.deploy.mig-manager"
_NOS = "nos.nebuly.com/gpu-partitioning"
_NO_GKE_PLUGIN = "gke-no-default-nvidia-gpu-device-plugin"
_NO_OTHER_PLUGIN = f"{GROUP}/no-other-plugin"
_LAST = (
    "Do this last: running pods keep their devices, but no GPU pod starts until an agent serves "
    "the node."
)


class _Rival(NamedTuple):
    words: str
    label: str | None = None
    """The change that sends it away."""
    daemon_set: tuple[str, str] | None = None
    """One that has yet to be taught that label."""


def mig_managers(facts: Facts) -> Iterator[Finding]:
    pods = facts.daemons("mig-manager")
    groups: dict[tuple[Severity, _Rival], list[str]] = defaultdict(list)
    for node, severity in facts.concerned:
        if node.name in pods or node.labels.get(_MIG_MANAGER) == "true":
            rival = _Rival("NVIDIA's MIG manager", f"{_MIG_MANAGER}=false")
            groups[_weighed(severity, node.name in pods, facts), rival].append(node.name)
        if _NOS in node.labels:
            groups[severity, _Rival("nos", f"{_NOS}-")].append(node.name)
    for (severity, rival), names in groups.items():
        message = f"{rival.words} would undo the slices that reslice carves."
        yield Finding(severity, "OtherMigManager", message, tuple(names), _fix(rival, names, facts))


def _weighed(severity: Severity, is_seen: bool, facts: Facts) -> Severity:
    """The GPU Operator sets its labels also for the parts that are turned off."""
    return severity if is_seen or facts.workloads is None else Severity.WARNING


def plugins(facts: Facts) -> Iterator[Finding]:
    pods = facts.daemons("plugin")
    groups: dict[tuple[Severity, _Rival], list[Node]] = defaultdict(list)
    # Fixes are pasted one after another, so the plugin's is held back until it is safe.
    waits = {name: finding.code for finding in obstacles(facts) for name in finding.nodes}
    for node, severity in facts.concerned:
        pod = pods.get(node.name)
        is_seen = bool(pod or node.status.other_plugin)
        if is_seen or node.labels.get(OPERATORS_PLUGIN) == "true":
            rival = _rival(node, pod, facts)
            if code := waits.get(node.name):
                rival = _Rival(f"the present plugin, which must stay until {code} is resolved")
            groups[_weighed(severity, is_seen, facts), rival].append(node)
    for (severity, rival), nodes in groups.items():
        names = tuple(node.name for node in nodes)
        message = f"The agent does not serve beside {rival.words}."
        if fix := _fix(rival, list(names), facts):
            yield Finding(severity, "OtherPlugin", f"{message} {_LAST}", names, fix)
            continue
        if seen := nodes[0].status.other_plugin:
            message += f" On {names[0]}, it reports: {seen}."
        look = kubectl("get", "pods", "-A", f"--field-selector=spec.nodeName={names[0]}")
        yield Finding(severity, "OtherPlugin", message, names, look=(look,))


def _rival(node: Node, pod: Daemon | None, facts: Facts) -> _Rival:
    if (
        OPERATORS_PLUGIN in pod.node_selector
        if pod
        else node.labels.get(OPERATORS_PLUGIN) == "true"
    ):
        return _Rival("the GPU Operator's device plugin", f"{OPERATORS_PLUGIN}=false")
    if not (pod and pod.daemon_set):
        return _Rival("another GPU device plugin")
    is_gkes = pod.namespace == "kube-system" and pod.name.startswith("nvidia-gpu-device-plugin")
    if is_gkes and GKE_ACCELERATOR in node.labels:
        words = (
            "GKE's device plugin. Give the node pool this label too, and install the driver "
            "yourself on new nodes, since that pod also installs it"
        )
        return _Rival(words, f"{_NO_GKE_PLUGIN}=true")
    words, key = f"DaemonSet {pod.namespace}/{pod.daemon_set}", (pod.namespace, pod.daemon_set)
    if key not in (facts.daemon_sets or {}):
        return _Rival(words)
    words += ". The patch restarts its other pods; keep it where you keep that DaemonSet"
    return _Rival(words, f"{_NO_OTHER_PLUGIN}=true", key)


def _fix(rival: _Rival, names: list[str], facts: Facts) -> tuple[Command, ...]:
    if rival.label is None:
        return ()
    label = labelling(names, rival.label)
    if rival.daemon_set is None or facts.daemon_sets is None:
        return (label,)
    namespace, name = rival.daemon_set
    patch = json.dumps(_avoiding(facts.daemon_sets[rival.daemon_set]), separators=(",", ":"))
    return label, kubectl("-n", namespace, "patch", "daemonset", name, "--type=merge", "-p", patch)


def _avoiding(template: Json) -> Json:
    """The terms are alternatives, so each must leave the labelled nodes out."""
    away = {"key": _NO_OTHER_PLUGIN, "operator": "DoesNotExist"}
    required = template.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED, {})
    terms = [
        term
        | {"matchExpressions": [*(e for e in term.get("matchExpressions", ()) if e != away), away]}
        for term in required.get("nodeSelectorTerms") or [{}]
    ]
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    return {"spec": {"template": {"spec": {"affinity": affinity}}}}
