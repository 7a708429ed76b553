"""Checks of what would be lost in the moment that NVIDIA's plugin leaves a node."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from reslice.cli.doctor.facts import MPS_CAPABLE, OPERATORS_PLUGIN, Daemon, Facts, has_opted_out
from reslice.cli.doctor.findings import Command, Finding, Severity, in_our_namespace, kubectl
from reslice.cli.doctor.pods import env_of
from reslice.cli.doctor.policies import is_in_mig_mode
from reslice.cli.importing.settings import are_whole_gpus, visible_gpus
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE
from reslice.model.nodes import Node
from reslice.model.profiles import WHOLE_GPU
from reslice.model.text import listed, printable

_GPUS = "RESLICE_GPUS"
_MPS_LABELS = {(MPS_CAPABLE, "true"), ("cloud.google.com/gke-gpu-sharing-strategy", "mps")}
_DRAIN = "kubectl drain NODE --ignore-daemonsets"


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
