"""The scheduler's node filters, so that nothing is carved where a pod cannot run."""

from collections.abc import Mapping

from reslice.model.nodes import Node
from reslice.model.pods import Constraints, Pod
from reslice.model.profiles import MIG_PREFIX
from reslice.model.selectors import Taint, selects

_CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")


def objection(pod: Pod, node: Node, spare: Mapping[str, int]) -> str | None:
    """Why the scheduler would refuse this node even if it had the slices."""
    return _mismatch(pod.constraints, node) or _shortage(pod, spare)


def _mismatch(constraints: Constraints, node: Node) -> str | None:
    def tolerated(taint: Taint) -> bool:
        return any(toleration.tolerates(taint) for toleration in constraints.tolerations)

    if not selects(constraints.node_selector, node.labels):
        return "does not match the pod's node selector"
    if constraints.node_affinity is not None and not any(
        term.matches(node.name, node.labels) for term in constraints.node_affinity
    ):
        return "does not match the pod's node affinity"
    if node.cordoned and not tolerated(_CORDON):
        return "is cordoned"
    if not node.ready:
        return "is not ready"
    for taint in node.taints:
        if not tolerated(taint):
            return f"has the taint {taint.key}, which the pod does not tolerate"
    return None


def _shortage(pod: Pod, spare: Mapping[str, int]) -> str | None:
    for resource, amount in pod.requests.items():
        left = max(spare.get(resource, 0), 0)
        if amount > left and not resource.startswith(MIG_PREFIX):
            wanted = _shown(resource, amount)
            return f"has too little {resource}: {_shown(resource, left)} left, {wanted} needed"
    return None


def _shown(resource: str, amount: int) -> str:
    if resource == "cpu":
        return f"{amount}m"
    return f"{amount >> 20}Mi" if resource in ("memory", "ephemeral-storage") else str(amount)
