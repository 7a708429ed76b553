"""Checks that the Cluster Autoscaler can still add nodes. docs/neighbours.md has its rules."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from reslice.cli.doctor.facts import Facts
from reslice.cli.doctor.findings import (
    Finding,
    Severity,
    applying_policy,
    kubectl,
    labelling,
)
from reslice.cli.doctor.policies import has_mig
from reslice.model.layouts import WHOLE
from reslice.model.names import ACCELERATOR_LABELS, OWN_ACCELERATOR_LABELS, POLICY_KIND
from reslice.model.neighbours.karpenter import POOL_LABEL
from reslice.model.nodes import Node
from reslice.model.policies import MigMode
from reslice.model.profiles import WHOLE_GPU, kind_of, resource_of
from reslice.model.text import counted, listed

_TEMPLATE_TAG = "k8s.io/cluster-autoscaler/node-template/resources"


def cluster_autoscaler(facts: Facts) -> Iterator[Finding]:
    if not (facts.objects.get("configmaps") or facts.daemons("autoscaler")):
        return
    nodes = [node for node, _ in facts.concerned if POOL_LABEL not in node.labels]
    groups: dict[str, list[str]] = defaultdict(list)
    for node in (node for node in nodes if _may_offer_no_gpu(node, facts)):
        # A provider's label first: taking another away would not help.
        if label := next((k for k in ACCELERATOR_LABELS if k in node.labels), None):
            groups[label].append(node.name)
    status = kubectl("-n", "kube-system", "describe", "configmap", "cluster-autoscaler-status")
    for label, names in groups.items():
        message = (
            f"The Cluster Autoscaler counts a node with the label {label} as unready while it "
            f"offers no {WHOLE_GPU}, as when all its GPUs are in MIG mode. A few such nodes stop "
            "the group from growing. "
        )
        fix, look = (labelling(names, f"{label}-"),), (status,)
        if label in OWN_ACCELERATOR_LABELS:
            message += "Take the label off the node group too."
            yield Finding(Severity.WARNING, "AutoscalerSeesUnready", message, tuple(names), fix)
        else:
            message += f"Offer the slices as {WHOLE_GPU}, or leave one GPU of each node whole."
            yield Finding(
                Severity.WARNING, "AutoscalerSeesUnready", message, tuple(names), look=look
            )
    nodes = [node for node in nodes if not node.status.dra]  # Those count no devices.
    offered = {name for node in nodes for name, count in node.allocatable.items() if count}
    for resource, pods in sorted(facts.workloads.refused.items() if facts.workloads else ()):
        if resource not in offered and (
            count := max(map(partial(_room, resource), nodes), default=0)
        ):
            yield _blind_to_profile(resource, count, pods)


def _blind_to_profile(resource: str, count: int, pods: Sequence[str]) -> Finding:
    """The policy selects no node until the administrator has made the group, so it does no harm."""
    profile = kind_of(resource)
    pool = re.sub("[^a-z0-9]+", "-", f"mig-{profile}")
    message = (
        f"The Cluster Autoscaler takes a new node for a copy of a running one, and none offers "
        f"{resource}. So it adds no node for {counted(len(pods), 'pod')}: {listed(pods, 3)}. Add a "
        f"node group with the label pool={pool}, whose nodes this policy keeps in that shape. No "
        f"other policy may select them. To grow from zero on AWS, tag the group "
        f"{_TEMPLATE_TAG}/{resource}={count}."
    )
    spec = {
        "nodeSelector": {"matchLabels": {"pool": pool}},
        "migMode": "Enable",
        "keepReady": {profile: count},
    }
    fix = (applying_policy(POLICY_KIND, pool, spec),)
    return Finding(Severity.WARNING, "AutoscalerBlindToProfile", message, fix=fix)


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


def _room(resource: str, node: Node) -> int:
    """Returns how many such slices the node could offer."""
    profiles = (it for gpu in node.status.gpus if gpu.grid for it in gpu.grid.profiles)
    return sum(profile.limit for profile in profiles if resource_of(profile.name) == resource)
