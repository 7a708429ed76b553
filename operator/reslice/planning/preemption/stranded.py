"""Evicts a pod that cannot run as it is, so that its controller makes one that can.

Kubernetes lets nobody undo a pin, or change a pod's resources. A pod is therefore stranded if the
node to which it was pinned has gone or filled up, or if its shares no longer hold its request.
Nor can a bind be undone, so the same goes for a pod whose allocated device cannot be made.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from reslice.model.constraints import Constraints
from reslice.model.pods import Pod
from reslice.model.reasons import Reason
from reslice.model.selectors import Requirement
from reslice.model.text import printable
from reslice.planning.decisions import Release
from reslice.planning.demand import Entry
from reslice.planning.gpus.gpuinfo import needs_carving
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.outdated import OUTDATED
from reslice.planning.scoring import Nodes
from reslice.planning.sharing.requests import request_text
from reslice.planning.state import CycleState

GRACE_SECONDS = 30
"""For the node's new pod to end, or for an edit to be undone, as when a policy is created anew."""

UNPREPARED_SECONDS = 120
"""For a bound pod's device. By then the agent has tried eight times to make it."""

_FINAL = "A pin cannot be undone"
_ELSEWHERE = "{}, so only a new pod can run elsewhere."


def mark_if_stranded(state: CycleState, entry: Entry) -> None:
    """Tells the pod, so that nothing is carved or held for it."""
    if fate := _fate_of_its_node(state, entry.pod):
        cause, is_final = fate
        anew = ": to run it elsewhere, delete the pod and create it anew."
        remedy = ", so it is evicted." if is_final else anew
        state.mark_waiting(entry, Reason.NODE_UNAVAILABLE, cause + remedy)


def evict_stranded(state: CycleState) -> Iterator[Release]:
    trial = cache(state.nodes.fork)
    for entry in state.entries.in_motion.values():
        pod = entry.pod
        cause, is_final = _fate_of_its_node(state, pod) or (_why_crowded_out(state, pod), False)
        # Had the pod been bound a moment earlier, Kubernetes would have deleted it with its node.
        if is_final:
            yield Release(pod, _ELSEWHERE.format(cause), evicts=True)
        elif cause and pod.has_controller and _takes_another_place(state, entry, trial()):
            yield from _after_grace(state, pod, _ELSEWHERE.format(cause))
    for pod in state.outdated.values():
        if pod.has_controller:
            cause = OUTDATED.format(request_text(pod), "only a new pod can run")
            yield from _after_grace(state, pod, cause)
    for node in state.nodes.among(state.nodes.dra and state.nodes.where(_has_unprepared)):
        causes = _unprepared(node)
        for pod in (it for it in node.observed.bound if it.uid in causes and not it.terminating):
            if state.has_lasted(("unprepared", pod.uid), UNPREPARED_SECONDS):
                cause = f"Node {node.name} cannot give it its device: {printable(causes[pod.uid])}"
                yield Release(
                    pod, _ELSEWHERE.format(f"{cause}. A bind cannot be undone"), evicts=True
                )


def _has_unprepared(node: NodeInfo) -> bool:
    return bool(_unprepared(node))


def _unprepared(node: NodeInfo) -> Mapping[str, str]:
    dra = node.observed.node.status.dra
    return dra.unprepared if dra and not node.observed.outage else {}


def _after_grace(state: CycleState, pod: Pod, cause: str) -> Iterator[Release]:
    if state.has_lasted(("stranded", pod.uid), GRACE_SECONDS):
        yield Release(pod, cause, evicts=True)


def _why_crowded_out(state: CycleState, pod: Pod) -> str | None:
    """Says what the pod's node has given to other pods, unless the scheduler is preempting them."""
    node = state.nodes.get(_pinned_to(pod))
    if not (node and pod.unschedulable) or (pod.nominated_node and not pod.nominated_by_us):
        return None
    left, whole = node.observed.unrequested, node.observed.node.allocatable
    taken = (it for it, n in pod.requests.items() if left.get(it, 0) < n <= whole.get(it, 0))
    if not (lacking := next(taken, None)):
        return None
    return f"It was pinned to node {node.name}, whose {lacking} other pods have taken. {_FINAL}"


def _takes_another_place(state: CycleState, entry: Entry, trial: Nodes) -> bool:
    """Whether a new pod would have a place on another node, which `trial` then counts as taken."""
    pod, node = entry.pod, trial.get(_pinned_to(entry.pod))
    # The filters keep tables for the terms about other pods, but only as waiting pods have them.
    if not node or pod.constraints.involves_pods:
        return False
    unpinned = replace(pod, constraints=_without_pin(pod.constraints, node.name))
    others = (trial.live | trial.dry_run) & ~(1 << node.position)
    choice = trial.best(entry, state.filters.allowed(unpinned, others))
    if not choice or (needs_carving(choice.cost) and not choice.node.is_in(trial.live)):
        return False
    trial.put(choice.node.assume(choice.slices, choice.grants))
    return True


def _without_pin(constraints: Constraints, node: str) -> Constraints:
    terms = [
        term._replace(fields=tuple(it for it in term.fields if it != _pin(node)))
        for term in constraints.node_affinity or ()
        if any(term)
    ]
    return replace(constraints, node_affinity=tuple(terms) if all(map(any, terms)) else None)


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
