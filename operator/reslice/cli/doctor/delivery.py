"""Checks that the agent's settings suit the nodes: where the driver is, the runtime, and CDI."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator

from reslice.cli.doctor.facts import GKE_ACCELERATOR, Facts
from reslice.cli.doctor.findings import Command, Finding, Severity, in_our_namespace, kubectl
from reslice.cli.doctor.pods import env_of
from reslice.model.records import Json

_AGENT = "daemonset/reslice-agent"
_STRATEGY = "RESLICE_DEVICE_LIST_STRATEGY"
_ROOT = "RESLICE_HOST_DRIVER_ROOT"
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
        message = f"The GPU Operator's driver pod is not ready: {pod.trouble}."
        look = (kubectl("-n", pod.namespace, "logs", pod.name, "--all-containers", "--tail=50"),)
        nodes = tuple(pod.node for pod in broken)
        yield Finding(Severity.WARNING, "DriverNotReady", message, nodes, look=look)
    # Any pod at all: during an upgrade of the driver, some nodes have none.
    overlay = "gpu-operator" if any(name in drivers for name in names) else "host-driver"
    where = "runs in the GPU Operator's container" if overlay == "gpu-operator" else "is the host's"
    if not facts.is_installed and overlay == "gpu-operator":
        message = f"The driver {where}, so install with the overlay {overlay}."
        edit = f"{facts.shipped.manifest_folder}/kustomization.yaml"
        yield Finding(Severity.NOTE, "DriverOverlay", message, look=(Command(("cat", edit)),))
    if not (template := facts.agent_template):
        return
    # A root of the user's own is none of our business, and one that works needs no change.
    patches = facts.shipped.overlays
    root = env_of(template).get(_ROOT, "/")
    used = next((n for n, p in patches.items() if env_of(_pod_spec(p)).get(_ROOT) == root), overlay)
    if used != overlay and not any(node.status.gpus for node, _ in facts.concerned):
        message = f"The driver {where}, but the agent has the overlay {used}. {_KEEP}"
        patch = json.dumps(_instead_of(patches[overlay], patches[used]), separators=(",", ":"))
        fix = (in_our_namespace("patch", _AGENT, "-p", patch),)
        yield Finding(Severity.BLOCKER, "WrongDriverRoot", message, fix=fix)


def _pod_spec(daemon_set: Json) -> Json:
    spec: Json = daemon_set["spec"]["template"]["spec"]
    return spec


def _instead_of(wanted: Json, used: Json) -> Json:
    """A strategic merge patch that also takes the other overlay's mounts away."""

    def swapped(new: Json, old: Json, field: str, key: str) -> Json:
        gone = {item[key] for item in old[field]} - {item[key] for item in new[field]}
        deletions = [{key: value, "$patch": "delete"} for value in sorted(gone)]
        return new | {field: new[field] + deletions}

    new, old = _pod_spec(wanted), _pod_spec(used)
    agent = swapped(new["containers"][0], old["containers"][0], "volumeMounts", "mountPath")
    spec = swapped(new, old, "volumes", "name") | {"containers": [agent]}
    return {"spec": {"template": {"spec": spec}}}


def device_lists(facts: Facts) -> Iterator[Finding]:
    if not (template := facts.agent_template):
        return
    env = env_of(template)
    ours = _strategies(env.get(_STRATEGY, "envvar"))
    names = [node.name for node, _ in facts.concerned]
    without_cdi = [name for name in names if _lacks_cdi(facts.runtimes.get(name, ""))]
    if without_cdi and all(strategy.startswith("cdi-") for strategy in ours):
        message = (
            f"The agent names devices only by CDI, which {facts.runtimes[without_cdi[0]]} ignores, "
            f"so containers would start without a GPU. {_KEEP}"
        )
        fix = (_setting(_STRATEGY, ",".join(["envvar", *sorted(ours)])),)
        yield Finding(Severity.BLOCKER, "RuntimeLacksCdi", message, tuple(without_cdi), fix)
    else:
        yield from _unlike_nvidias(facts, names, ours)
    toolkits = facts.daemons("toolkit")
    on_gke = [n.name for n, _ in facts.concerned if GKE_ACCELERATOR in n.labels]
    bare = [name for name in on_gke if name not in toolkits and facts.workloads]
    mounts = env.get("RESLICE_MOUNT", "").split()
    if bare and not any(":/usr/local/nvidia" in mount for mount in mounts):
        message = (
            "GKE's own plugin mounts the driver's libraries into each container, and no container "
            f"toolkit was found that would. {_KEEP}"
        )
        fix = (_setting("RESLICE_MOUNT", " ".join([*mounts, _GKE_MOUNT])),)
        yield Finding(Severity.WARNING, "DriverNotMounted", message, tuple(bare), fix)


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
