"""Checks for other device plugins and MIG managers, and for what is lost when they leave."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reslice.cli.doctor.facts import (
    MPS_CAPABLE,
    OPERATORS_PLUGIN,
    Daemon,
    Facts,
    has_opted_out,
)
from reslice.cli.doctor.findings import (
    Command,
    Finding,
    Severity,
    in_our_namespace,
    kubectl,
    labelling,
)
from reslice.cli.doctor.pods import env_of
from reslice.cli.doctor.policies import is_in_mig_mode
from reslice.cli.importing.settings import are_whole_gpus, visible_gpus
from reslice.model.constraints import REQUIRED
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE
from reslice.model.names import GKE_ACCELERATOR, GROUP
from reslice.model.nodes import Node
from reslice.model.profiles import WHOLE_GPU
from reslice.model.records import Json
from reslice.model.text import listed, printable

_MIG_MANAGER = "nvidia.com/gpu.deploy.mig-manager"
_NOS = "nos.nebuly.com/gpu-partitioning"
_NO_GKE_PLUGIN = "gke-no-default-nvidia-gpu-device-plugin"
_NO_OTHER_PLUGIN = f"{GROUP}/no-other-plugin"
_LAST = (
    "Do this last: running pods keep their devices, but no GPU pod starts until an agent serves "
    "the node."
)

_GPUS = "RESLICE_GPUS"
_MPS_LABELS = {(MPS_CAPABLE, "true"), ("cloud.google.com/gke-gpu-sharing-strategy", "mps")}
_DRAIN = "kubectl drain NODE --ignore-daemonsets"


class _Other(NamedTuple):
    """Another program that offers or carves the GPUs."""

    words: str
    label: str | None = None
    """The change that sends it away."""
    daemon_set: tuple[str, str] | None = None
    """One that has yet to be taught that label."""


def mig_managers(facts: Facts) -> Iterator[Finding]:
    pods = facts.daemons("mig-manager")
    groups: dict[tuple[Severity, _Other], list[str]] = defaultdict(list)
    for node, severity in facts.concerned:
        if node.name in pods or node.labels.get(_MIG_MANAGER) == "true":
            other = _Other("NVIDIA's MIG manager", f"{_MIG_MANAGER}=false")
            groups[_weighed(severity, node.name in pods, facts), other].append(node.name)
        if _NOS in node.labels:
            groups[severity, _Other("nos", f"{_NOS}-")].append(node.name)
    for (severity, other), names in groups.items():
        message = f"{other.words} would undo the slices that reslice carves."
        yield Finding(severity, "OtherMigManager", message, tuple(names), _fix(other, names, facts))


def _weighed(severity: Severity, is_seen: bool, facts: Facts) -> Severity:
    """The GPU Operator sets its labels also for the parts that are turned off."""
    return severity if is_seen or facts.workloads is None else Severity.WARNING


def plugins(facts: Facts) -> Iterator[Finding]:
    pods = facts.daemons("plugin")
    groups: dict[tuple[Severity, _Other], list[Node]] = defaultdict(list)
    # Fixes are pasted one after another, so the plugin's is held back until it is safe.
    waits = {name: finding.code for finding in obstacles(facts) for name in finding.nodes}
    for node, severity in facts.concerned:
        pod = pods.get(node.name)
        is_seen = bool(pod or node.status.other_plugin)
        if is_seen or node.labels.get(OPERATORS_PLUGIN) == "true":
            other = _other_plugin(node, pod, facts)
            if code := waits.get(node.name):
                other = _Other(f"the present plugin, which must stay until {code} is resolved")
            groups[_weighed(severity, is_seen, facts), other].append(node)
    for (severity, other), nodes in groups.items():
        names = tuple(node.name for node in nodes)
        message = f"The agent does not serve beside {other.words}."
        if fix := _fix(other, list(names), facts):
            yield Finding(severity, "OtherPlugin", f"{message} {_LAST}", names, fix)
            continue
        if seen := nodes[0].status.other_plugin:
            message += f" On {names[0]}, it reports: {seen}."
        look = _pods_on(names[0])
        yield Finding(severity, "OtherPlugin", message, names, look=(look,))


def _other_plugin(node: Node, pod: Daemon | None, facts: Facts) -> _Other:
    is_labelled = node.labels.get(OPERATORS_PLUGIN) == "true"
    if OPERATORS_PLUGIN in pod.node_selector if pod else is_labelled:
        return _Other("the GPU Operator's device plugin", f"{OPERATORS_PLUGIN}=false")
    if not (pod and pod.daemon_set):
        return _Other("another GPU device plugin")
    is_gkes = pod.namespace == "kube-system" and pod.name.startswith("nvidia-gpu-device-plugin")
    if is_gkes and GKE_ACCELERATOR in node.labels:
        words = (
            "GKE's device plugin. Give the node pool this label too, and install the driver "
            "yourself on new nodes, since that pod also installs it"
        )
        return _Other(words, f"{_NO_GKE_PLUGIN}=true")
    words, key = f"DaemonSet {pod.namespace}/{pod.daemon_set}", (pod.namespace, pod.daemon_set)
    if key not in (facts.daemon_sets or {}):
        return _Other(words)
    words += ". The patch restarts its other pods; keep it where you keep that DaemonSet"
    return _Other(words, f"{_NO_OTHER_PLUGIN}=true", key)


def _fix(other: _Other, names: list[str], facts: Facts) -> tuple[Command, ...]:
    if other.label is None:
        return ()
    label = labelling(names, other.label)
    if other.daemon_set is None or facts.daemon_sets is None:
        return (label,)
    namespace, name = other.daemon_set
    patch = json.dumps(_avoiding(facts.daemon_sets[other.daemon_set]), separators=(",", ":"))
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


def obstacles(facts: Facts) -> Iterator[Finding]:
    """They block before there is a policy too, since the plugin may be taken away first."""
    yield from _hidden_gpus(facts)
    yield from _mps_in_use(facts)


def _hidden_gpus(facts: Facts) -> Iterator[Finding]:
    plugins, agents = facts.daemons("plugin"), facts.daemons("agent")
    env = env_of(facts.agent_template) if facts.agent_template else {}
    groups: dict[tuple[str, ...], list[Node]] = defaultdict(list)
    for node in (node for node, _ in facts.concerned if node.name in plugins):
        # An agent that has yet to be updated would still offer what its own pod says.
        ours = visible_gpus((agents[node.name].env if node.name in agents else env).get(_GPUS, ""))
        theirs = _visible(plugins[node.name], node)
        if _offers_more(node, ours, theirs):
            groups[tuple(theirs or ())].append(node)
    yield from (_hiding(visible, nodes, facts) for visible, nodes in groups.items())


def _visible(plugin: Daemon, node: Node) -> list[str] | None:
    """A privileged container has every GPU's device node, whatever its variable says."""
    is_shared = node.labels.get(f"{WHOLE_GPU}.replicas", "1") != "1"
    if plugin.privileged and not is_shared and 0 < len(node.status.gpus) == _offered_whole(node):
        return None
    return visible_gpus(plugin.settings.get("nvidiavisibledevices", ""))


def _offers_more(node: Node, ours: Sequence[str] | None, theirs: Sequence[str] | None) -> bool:
    gpus = [gpu for gpu in node.status.gpus if ours is None or _is_among(gpu, ours)]
    if theirs is None:
        # However they are hidden, it shows in the count.
        whole = [gpu for gpu in gpus if WHOLE in node.status.states.get(gpu.index, ())]
        return len(whole) == len(gpus) and 0 < _offered_whole(node) < len(whole)
    if not node.status.gpus:
        return ours is None or not {*ours} <= {*theirs}
    return not all(_is_among(gpu, theirs) for gpu in gpus)


def _is_among(gpu: Gpu, names: Sequence[str]) -> bool:
    return bool({str(gpu.index), gpu.uuid.lower()} & {name.lower() for name in names})


def _offered_whole(node: Node) -> int:
    """With their replicas."""
    return sum(node.capacity.get(name, 0) for name in (WHOLE_GPU, f"{WHOLE_GPU}.shared"))


def _hiding(theirs: tuple[str, ...], nodes: list[Node], facts: Facts) -> Finding:
    names, value = tuple(node.name for node in nodes), ",".join(theirs)
    how = f"NVIDIA_VISIBLE_DEVICES={printable(value)}" if theirs else "the Node's capacity"
    message = (
        f"The present plugin offers only some GPUs, by {how}, and the agent would offer the others "
        f"too. List the former in the agent's {_GPUS}, also where you keep your manifests."
    )
    others = [n for n in facts.gpu_nodes if n.name not in names and not has_opted_out(n)]
    if facts.agent_template and theirs and are_whole_gpus(theirs) and not others:
        fix = (in_our_namespace("set", "env", "daemonset/reslice-agent", f"{_GPUS}={value}"),)
        return Finding(Severity.BLOCKER, "HiddenGpus", message, names, fix)
    if others:
        message += " It holds for a whole DaemonSet, so unlike nodes need a copy of that."
    pod = facts.daemons("plugin")[names[0]]
    look = (kubectl("-n", pod.namespace, "describe", "pod", pod.name),)
    return Finding(Severity.BLOCKER, "HiddenGpus", message, names, look=look)


def _mps_in_use(facts: Facts) -> Iterator[Finding]:
    daemons, plugins = facts.daemons("mps"), facts.daemons("plugin")

    def is_at_risk(node: Node) -> bool:
        if node.name not in daemons and not _MPS_LABELS & {*node.labels.items()}:
            return False
        # The label stays for as long as the plugin's config says MPS, also without the plugin.
        if facts.workloads is None:
            return bool(node.status.other_plugin) or node.labels.get(OPERATORS_PLUGIN) == "true"
        is_drained = node.cordoned and node.name not in facts.workloads.holding
        return not is_drained and bool(node.name in plugins or node.status.other_plugin)

    names = tuple(node.name for node, _ in facts.concerned if is_at_risk(node))
    if names:
        message = (
            "The MPS daemon must leave with the plugin, and the programs that use it then "
            f"fail. Drain each node first, with `{_DRAIN}`, and uncordon it once the agent serves."
        )
        yield Finding(Severity.BLOCKER, "MpsInUse", message, names, look=(_pods_on(names[0]),))


def mps_daemons(facts: Facts) -> Iterator[Finding]:
    """That of the plugin's own chart outlasts the plugin."""
    daemons, plugins = facts.daemons("mps"), facts.daemons("plugin")
    left = [(n.name, it) for n, it in facts.concerned if n.name in daemons.keys() - plugins.keys()]
    if left := [(name, severity) for name, severity in left if not daemons[name].leaving]:
        pod = daemons[left[0][0]]
        message = (
            "NVIDIA's MPS daemon still runs, and keeps each GPU to one process. The agent leads no "
            f"container to it. Give the node a plugin config without MPS, or remove DaemonSet "
            f"{pod.namespace}/{pod.daemon_set} once no node needs it."
        )
        severity = Severity.BLOCKER if Severity.BLOCKER in dict(left).values() else Severity.WARNING
        look = (kubectl("-n", pod.namespace, "describe", "pod", pod.name),)
        yield Finding(severity, "MpsDaemonRuns", message, tuple(dict(left)), look=look)


def index_names(facts: Facts) -> Iterator[Finding]:
    plugins, holding = facts.daemons("plugin"), facts.workloads.holding if facts.workloads else {}
    names = tuple(
        node.name
        for node, _ in facts.concerned
        if node.name in holding
        and node.name in plugins
        and _has_brittle_names(plugins[node.name], node)
    )
    if names:
        message = (
            "NVIDIA's plugin has named devices by index, and the agent names them by UUID. A "
            "container that is restarted, as after a reboot, may then get no device or another "
            f"one: {listed((pod for name in names for pod in holding[name]), 3)}. Drain each node "
            f"first, with `{_DRAIN}`."
        )
        yield Finding(Severity.WARNING, "IndexNames", message, names, look=(_pods_on(names[0]),))


def _has_brittle_names(plugin: Daemon, node: Node) -> bool:
    """CDI knows only the names in its spec, and a slice's index changes with its neighbours."""
    by_cdi = "cdi-" in plugin.settings.get("deviceliststrategy", "")
    return plugin.settings.get("deviceidstrategy") == "index" and (by_cdi or is_in_mig_mode(node))


def _pods_on(node: str) -> Command:
    return kubectl("get", "pods", "-A", f"--field-selector=spec.nodeName={node}")
