"""Checks that the agent's explicit settings suit the nodes: the driver, the runtime, and CDI.

What is left unset, the agent finds out on each node, and reports there if it cannot.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator

from reslice.cli.doctor.facts import Facts
from reslice.cli.doctor.findings import Command, Finding, Severity, in_our_namespace, kubectl
from reslice.cli.doctor.pods import env_of
from reslice.model.names import GKE_ACCELERATOR

_AGENT = "daemonset/reslice-agent"
_HOST_ROOT = "RESLICE_HOST_ROOT"
_STRATEGY = "RESLICE_DEVICE_LIST_STRATEGY"
_HOOK = "RESLICE_CDI_HOOK"
_ROOT = "RESLICE_HOST_DRIVER_ROOT"
_OPERATORS_ROOT = "/run/nvidia/driver"
_CLIENT_LABEL = "nvidia.com/gpu.deploy.client"
_GKE_MOUNT = "/home/kubernetes/bin/nvidia:/usr/local/nvidia"
_KEEP = "Make the same change where you keep your manifests."
_STRATEGIES = frozenset({"envvar", "volume-mounts", "cdi-annotations", "cdi-cri"})


def driver(facts: Facts) -> Iterator[Finding]:
    if facts.workloads is None or not facts.concerned:
        return
    drivers = facts.daemons("driver")
    names = [node.name for node, _ in facts.concerned]
    if broken := [drivers[name] for name in names if name in drivers and not drivers[name].ready]:
        pod = broken[0]
        message = f"The GPU Operator's driver pod is not ready: {pod.problem}."
        look = (kubectl("-n", pod.namespace, "logs", pod.name, "--all-containers", "--tail=50"),)
        nodes = tuple(pod.node for pod in broken)
        yield Finding(Severity.WARNING, "DriverNotReady", message, nodes, look=look)
    if not (template := facts.agent_template):
        return
    # Any pod at all: during an upgrade of the driver, some nodes have none.
    in_container = any(name in drivers for name in names)
    env = env_of(template)
    # A root of the user's own is none of our business, and one that works needs no change.
    is_wrong = env.get(_ROOT) == ("/" if in_container else _OPERATORS_ROOT)
    if is_wrong and not any(node.status.gpus for node, _ in facts.concerned):
        where = "runs in the GPU Operator's container" if in_container else "is the host's"
        message = f"The driver {where}, but the agent is told that it is in {env[_ROOT]}. {_KEEP}"
        fix = _leaving_to_the_agent(facts, _ROOT, "RESLICE_DRIVER_ROOT")
        yield Finding(Severity.BLOCKER, "WrongDriverRoot", message, fix=fix)
    all_labelled = all(_CLIENT_LABEL in node.labels for node in facts.gpu_nodes)
    if in_container and all_labelled and _CLIENT_LABEL not in template.get("nodeSelector", {}):
        message = (
            "The agent leaves a node whose driver the GPU Operator replaces. With this selector, "
            f"the Operator also waits until it has. {_KEEP}"
        )
        patch = {"spec": {"template": {"spec": {"nodeSelector": {_CLIENT_LABEL: "true"}}}}}
        fix = (in_our_namespace("patch", _AGENT, "-p", json.dumps(patch)),)
        yield Finding(Severity.NOTE, "UpgradeDoesNotWait", message, fix=fix)


def device_lists(facts: Facts) -> Iterator[Finding]:
    if not (template := facts.agent_template):
        return
    env, names = env_of(template), [node.name for node, _ in facts.concerned]
    finds_out = bool(env.get(_HOST_ROOT))
    ours = _strategies(env.get(_STRATEGY) or ("" if finds_out else "envvar"))
    without_cdi = [name for name in names if _lacks_cdi(facts.runtimes.get(name, ""))]
    if ours and without_cdi and all(strategy.startswith("cdi-") for strategy in ours):
        message = (
            f"The agent names devices only by CDI, which {facts.runtimes[without_cdi[0]]} ignores, "
            f"so containers would start without a GPU. {_KEEP}"
        )
        fix = (_setting(_STRATEGY, ",".join(["envvar", *sorted(ours)])),)
        yield Finding(Severity.BLOCKER, "RuntimeLacksCdi", message, tuple(without_cdi), fix)
    elif finding := _unlike_the_toolkit(facts, names, ours):
        yield finding
    elif ours:
        yield from _unlike_nvidias(facts, names, ours)
    toolkits = facts.daemons("toolkit")
    on_gke = [n.name for n, _ in facts.concerned if GKE_ACCELERATOR in n.labels]
    bare = [name for name in on_gke if name not in toolkits and facts.workloads]
    mounts = env.get("RESLICE_MOUNT", "").split()
    if bare and not finds_out and not any(":/usr/local/nvidia" in mount for mount in mounts):
        message = (
            "GKE's own plugin mounts the driver's libraries into each container, and no container "
            f"toolkit was found that would. {_KEEP}"
        )
        fix = (_setting("RESLICE_MOUNT", " ".join([*mounts, _GKE_MOUNT])),)
        yield Finding(Severity.WARNING, "DriverNotMounted", message, tuple(bare), fix)


def _unlike_the_toolkit(facts: Facts, names: list[str], ours: frozenset[str]) -> Finding | None:
    """With CDI on, the GPU Operator leaves runc the default runtime, which ignores `envvar`."""
    toolkits = facts.daemons("toolkit")
    nodes = [n for n in names if n in toolkits and toolkits[n].env.get("CDI_ENABLED") == "true"]
    if not nodes or toolkits[nodes[0]].env.get("NVIDIA_RUNTIME_SET_AS_DEFAULT") != "false":
        return None
    if not ours or any(strategy.startswith("cdi-") for strategy in ours):
        return None
    message = (
        f"The GPU Operator gives containers the driver by CDI, but the agent is told to use "
        f"{','.join(sorted(ours))}, so they would start without it. {_KEEP}"
    )
    fix = _leaving_to_the_agent(facts, _STRATEGY, _HOOK)
    return Finding(Severity.BLOCKER, "OperatorUsesCdi", message, tuple(nodes), fix)


def _leaving_to_the_agent(facts: Facts, *variables: str) -> tuple[Command, ...]:
    """Unset them. An agent that does not see the host gets no command: it needs an update."""
    if not env_of(facts.agent_template or {"containers": []}).get(_HOST_ROOT):
        return ()
    return (in_our_namespace("set", "env", _AGENT, *(f"{variable}-" for variable in variables)),)


def _unlike_nvidias(facts: Facts, names: list[str], ours: frozenset[str]) -> Iterator[Finding]:
    """What NVIDIA's plugin uses is known to work with the node's runtime."""
    plugins = facts.daemons("plugin")
    groups: dict[frozenset[str], list[str]] = defaultdict(list)
    for name in (name for name in names if name in plugins):
        theirs = _strategies(plugins[name].env.get("DEVICE_LIST_STRATEGY", "")) & _STRATEGIES
        if theirs and not theirs & ours:
            groups[theirs].append(name)
    if groups:
        wanted = ",".join(sorted(frozenset.union(*groups)))
        message = (
            f"NVIDIA's plugin gives containers their devices by {wanted}, and the agent by "
            f"{','.join(sorted(ours))}, which the runtime may ignore. {_KEEP}"
        )
        # Nodes that the agent already serves may depend on what it has now.
        serves = any(node.spec.management and node.name not in plugins for node in facts.gpu_nodes)
        fix = (_setting(_STRATEGY, ",".join([wanted, *sorted(ours if serves else ())])),)
        nodes = tuple(name for group in groups.values() for name in group)
        yield Finding(Severity.WARNING, "DeviceListDiffers", message, nodes, fix)


def _strategies(text: str) -> frozenset[str]:
    return frozenset(text.replace(",", " ").split())


def _lacks_cdi(runtime: str) -> bool:
    match = re.match(r"containerd://v?(\d+)\.(\d+)", runtime)
    return match is not None and (int(match[1]), int(match[2])) < (1, 7)


def _setting(variable: str, value: str) -> Command:
    return in_our_namespace("set", "env", _AGENT, f"{variable}={value}")
