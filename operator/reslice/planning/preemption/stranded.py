"""Evicts an unbound pod that cannot run as it is, so that its controller makes one that can.

Kubernetes lets nobody undo a pin, or change a pod's resources. A pod is therefore stranded if the
node to which it was pinned has gone or filled up, or if its shares no longer hold its request.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from reslice.model.constraints import Constraints
from reslice.model.pods import Pod
from reslice.model.reasons import Reason
from reslice.model.selectors import Requirement
from reslice.planning.decisions import Placement, Release
from reslice.planning.demand import Entry
from reslice.planning.demand.groups import Group
from reslice.planning.gpus.gpuinfo import needs_carving
from reslice.planning.state import CycleState

GRACE_SECONDS = 30
"""For the node's new pod to end, or for an edit to be undone, as when a policy is created anew."""

_OUTDATED = (
    "Its SharingPolicy has changed, and its shares no longer hold its request. A pod's resources "
    "cannot be changed, so only a new pod can run."
)
_FINAL = "A pin cannot be undone"
_ELSEWHERE = "{}, so only a new pod can run elsewhere."


def mark_if_stranded(state: CycleState, entry: Entry) -> None:
    """Tells the pod, so that nothing is carved or held for it."""
    if fate := _fate_of_its_node(state, entry.pod):
        cause, is_final = fate
        anew = ": to run it elsewhere, delete the pod and create it anew."
        remedy = ", so it is evicted." if is_final else anew
        state.mark_waiting(entry, Reason.NODE_UNAVAILABLE, cause + remedy)


def evict_stranded(state: CycleState, outdated: Iterable[Group]) -> Iterator[Release]:
    for entry in state.entries.in_motion.values():
        # Had the pod been bound a moment earlier, Kubernetes would have deleted it with its node.
        if (fate := _fate_of_its_node(state, entry.pod)) and fate[1]:
            yield Release(entry.pod, _ELSEWHERE.format(fate[0]), evicts=True)
        elif not fate and (cause := _why_crowded_out(state, entry)):
            yield from _after_grace(state, entry.pod, _ELSEWHERE.format(cause))
    for entry in (entry for group in outdated for entry in group.entries):
        if not isinstance(state.outcomes.get(entry.key), Placement):
            yield from _after_grace(state, entry.pod, _OUTDATED)


def _after_grace(state: CycleState, pod: Pod, cause: str) -> Iterator[Release]:
    if pod.has_controller:
        since = state.snapshot.retries.stranded.get(pod.uid, state.now)
        since = state.stranded[pod.uid] = min(since, state.now)  # The clock may have been set back.
        state.reviews.append(since + GRACE_SECONDS)
        if state.now >= since + GRACE_SECONDS:
            yield Release(pod, cause, evicts=True)


def _why_crowded_out(state: CycleState, entry: Entry) -> str | None:
    """Says what the pod's node has given to other pods, if another node has a place for it."""
    pod, nodes = entry.pod, state.nodes
    node = nodes.get(name) if (name := _pinned_to(pod)) else None
    if not (node and pod.unschedulable) or (pod.nominated_node and not pod.nominated_by_us):
        return None
    left, whole = node.observed.unrequested, node.observed.node.allocatable
    taken = (it for it, n in pod.requests.items() if left.get(it, 0) < n <= whole.get(it, 0))
    if not (lacking := next(taken, None)):
        return None
    unpinned = replace(pod, constraints=_without_pin(pod.constraints, node.name))
    others = state.filters.allowed(unpinned, (nodes.live | nodes.dry_run) & ~(1 << node.position))
    choice = nodes.best(entry, others)
    if not choice or (needs_carving(choice.cost) and not choice.node.is_in(nodes.live)):
        return None
    return f"It was pinned to node {name}, whose {lacking} other pods have taken. {_FINAL}"


def _without_pin(constraints: Constraints, node: str) -> Constraints:
    """Keeps only what concerns nodes: the filters know the other terms of waiting pods alone."""
    pin = _pin(node)
    terms = [
        term._replace(fields=tuple(it for it in term.fields if it != pin))
        for term in constraints.node_affinity or ()
        if any(term)
    ]
    affinity = tuple(terms) if all(map(any, terms)) else None
    return Constraints(constraints.node_selector, affinity, constraints.tolerations)


def _pinned_to(pod: Pod) -> str | None:
    """With a pin of its own beside ours, a new pod would be no better off."""
    name = pod.assignment.node if pod.assignment else None
    return name if name and pins_to(pod, name) == 1 else None


def _pin(node: str) -> Requirement:
    return Requirement("metadata.name", "In", (node,))


def pins_to(pod: Pod, node: str) -> int:
    """Returns how often every term of the pod's node affinity names this node, at the least."""
    terms = filter(any, pod.constraints.node_affinity or ())
    return min((term.fields.count(_pin(node)) for term in terms), default=0)


def _fate_of_its_node(state: CycleState, pod: Pod) -> tuple[str, bool] | None:
    """Returns why the node does not take the pod, and whether to give the pod up."""
    if not (name := _pinned_to(pod)):
        return None
    info = state.nodes.get(name)
    unmanaged = (node for node in state.snapshot.nodes if node.name == name)
    node = info.observed.node if info else next(unmanaged, None)
    if node and not pod.unschedulable:
        return None  # It may be on its way there.
    # Where the node may well take pods again, only a pod that will be replaced is given up.
    if node is None or not node.ready:
        fate, is_final = "is not ready" if node else "is gone", True
    elif info is None:
        fate, is_final = "reslice does not manage", pod.has_controller
    elif not info.is_in(state.filters.suitable(pod)):
        fate, is_final = (
            "is cordoned" if node.cordoned else "no longer suits it",
            pod.has_controller,
        )
    elif info.observed.outage:
        fate, is_final = f"is unavailable: {info.observed.outage}", False
    else:
        return None
    return f"It was pinned to node {name}, which {fate}. {_FINAL}", is_final
