"""Checks that autoscalers can still add nodes. docs/neighbours.md has their rules."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from reslice.cli.doctor.facts import GKE_ACCELERATOR, Facts
from reslice.cli.doctor.findings import Command, Finding, Severity, applying, kubectl, labelling
from reslice.cli.doctor.policies import has_mig
from reslice.model.estimates import estimate
from reslice.model.layouts import WHOLE
from reslice.model.nodes import Node
from reslice.model.policies import MigMode
from reslice.model.profiles import MIG_PREFIX, WHOLE_GPU, resource_of, variant
from reslice.model.selectors import selector_from, selects
from reslice.model.text import counted, listed

_OWN_LABELS = ("k8s.amazonaws.com/accelerator", "cluster-api/accelerator")
_PROVIDERS_LABELS = (GKE_ACCELERATOR, "kubernetes.azure.com/accelerator", "accelerator")
_POOL, _TYPE = "karpenter.sh/nodepool", "node.kubernetes.io/instance-type"


def cluster_autoscaler(facts: Facts) -> Iterator[Finding]:
    if not (facts.objects.get("configmaps") or facts.daemons("autoscaler")):
        return
    nodes = [node for node, _ in facts.concerned if _POOL not in node.labels]
    groups: dict[str, list[str]] = defaultdict(list)
    for node in (node for node in nodes if _may_offer_no_gpu(node, facts)):
        # A provider's label first: taking another away would not help.
        if label := next((k for k in (*_PROVIDERS_LABELS, *_OWN_LABELS) if k in node.labels), None):
            groups[label].append(node.name)
    status = kubectl("-n", "kube-system", "describe", "configmap", "cluster-autoscaler-status")
    for label, names in groups.items():
        message = (
            f"The Cluster Autoscaler counts a node with the label {label} as unready while it "
            f"offers no {WHOLE_GPU}, as when all its GPUs are in MIG mode. A few such nodes stop "
            "the group from growing. "
        )
        fix, look = (labelling(names, f"{label}-"),), (status,)
        if label in _OWN_LABELS:
            message += "Take the label off the node group too."
            yield Finding(Severity.WARNING, "AutoscalerSeesUnready", message, tuple(names), fix)
        else:
            message += f"Offer the slices as {WHOLE_GPU}, or leave one GPU of each node whole."
            yield Finding(
                Severity.WARNING, "AutoscalerSeesUnready", message, tuple(names), look=look
            )
    offered = {name for node in nodes for name, count in node.allocatable.items() if count}
    for resource, pods in sorted(facts.workloads.refused.items() if facts.workloads else ()):
        if resource not in offered and any(_can_carve(node, resource) for node in nodes):
            message = (
                f"The Cluster Autoscaler takes a new node for a copy of a running one, and none "
                f"offers {resource}. So it adds no node for {counted(len(pods), 'pod')}: "
                f"{listed(pods, 3)}. Give that profile a node group with keepReady."
            )
            namespace, _, name = pods[0].partition("/")
            look = (kubectl("-n", namespace, "describe", "pod", name),)
            yield Finding(Severity.WARNING, "AutoscalerBlindToProfile", message, look=look)


def _may_offer_no_gpu(node: Node, facts: Facts) -> bool:
    if not has_mig(node):
        return False
    if not node.allocatable.get(WHOLE_GPU):
        return True
    policy, states = facts.policy_of.get(node.name), node.status.states
    wholes = [gpu for gpu in node.status.gpus if WHOLE in states.get(gpu.index, ())]
    may_switch = policy is not None and policy.spec.mig_mode != MigMode.KEEP
    keeps_a_whole = any(
        g.grid is None or not (policy and policy.spec.covers(g.index)) for g in wholes
    )
    return may_switch and not keeps_a_whole and WHOLE_GPU not in node.spec.shared_resources


def _can_carve(node: Node, resource: str) -> bool:
    grids = (gpu.grid for gpu in node.status.gpus if gpu.grid)
    return any(resource == resource_of(name) for grid in grids for name in grid.by_name)


def karpenter(facts: Facts) -> Iterator[Finding]:
    if facts.overlays is None:
        return
    described = [
        selector_from(expressions=overlay["spec"].get("requirements"))
        for overlay in facts.overlays
        if any(name.startswith(MIG_PREFIX) for name in overlay["spec"].get("capacity", ()))
    ]
    groups: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node, _ in facts.concerned:
        is_carved = has_mig(node) and WHOLE_GPU not in node.spec.shared_resources
        is_described = any(selects(selector, node.labels) for selector in described)
        if _POOL in node.labels and _TYPE in node.labels and is_carved and not is_described:
            groups[node.labels[_POOL], node.labels[_TYPE]].append(node)
    for (pool, kind), nodes in groups.items():
        message = (
            f"Karpenter does not know that a {kind} of pool {pool} has slices, so it adds no node "
            "for their pods. A NodeOverlay tells it, and needs its feature gate NodeOverlay."
        )
        names = tuple(node.name for node in nodes)
        fix = _overlay(pool, kind, nodes[0])
        look = () if fix else (kubectl("describe", "nodepool", pool),)
        yield Finding(Severity.WARNING, "KarpenterBlindToSlices", message, names, fix, look)


def _overlay(pool: str, kind: str, node: Node) -> tuple[Command, ...]:
    """Each profile as if it had the node to itself."""
    capacity: Counter[str] = Counter()
    for gpu in estimate(node, ()).node.status.gpus:
        plain = (p for p in (gpu.grid.profiles if gpu.grid else ()) if not variant(p.name))
        capacity.update({resource_of(profile.name): profile.limit for profile in plain})
    spec = {
        "requirements": [
            {"key": _POOL, "operator": "In", "values": [pool]},
            {"key": _TYPE, "operator": "In", "values": [kind]},
        ],
        "capacity": {resource: str(count) for resource, count in capacity.items()},
    }
    name = re.sub("[^a-z0-9]+", "-", f"reslice-{pool}-{kind}".lower()).strip("-")
    about = {"apiVersion": "karpenter.sh/v1alpha1", "kind": "NodeOverlay"}
    return (applying({**about, "metadata": {"name": name}, "spec": spec}),) if capacity else ()
