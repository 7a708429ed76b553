"""When a request by memory has its place, but must keep its gate a little longer.

The scheduler binds a pod for any like device of the node. The agent must refuse it if its share
was assigned on another one, or if the device is on a GPU that the pod excludes.
"""

import math
from collections import Counter

from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.model.profiles import resource_of
from reslice.planning.decisions import Placement
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.progress import in_flight
from reslice.planning.state import CycleState

REPORT_SECONDS = 30
"""How long a pod's slices may go unnamed before they count as lost, or as an init container's."""
LAG_SECONDS = 3
"""How far the agent's count of shares usually lags behind a start time, which is rounded down."""


def could_lose(state: CycleState, node: NodeInfo, placement: Placement) -> bool:
    """Whether the pod's devices might be another's by the time that the kubelet admits it."""
    pod = placement.pod
    shared = node.pool.kinds.intersection(pod.slices)
    named = pod.slices.keys() - shared if node.restricts(pod.memory_request) else set()
    if not (shared or named):
        return False
    # A device that is back on offer shows as free, but a placeholder may still have it.
    live = (p for p in state.pods.bound.get(node.name, ()) if p.placeholder and not p.finished)
    placeheld = {resource for placeholder in live for resource in placeholder.requests}
    return (
        any(resource_of(kind) in placeheld for kind in (*shared, *named))
        or any(_may_be_leaving(node, place) for place in placement.slices)
        or (bool(named) and _has_rivals(pod, node, named, state.now))
        or any(
            node.pool.device(share.place).free < _unlocated(state, node, share.kind)
            for share in placement.shares
        )
    )


def _unlocated(state: CycleState, node: NodeInfo, kind: str) -> int:
    """The shares that other pods are taking, on devices that the plan has only guessed."""
    resource = resource_of(kind)
    bound = [pod for pod in node.observed.bound if resource in pod.requests]
    new = [pod for pod in bound if _is_new(pod, state.now, REPORT_SECONDS)]
    uncounted = min(node.observed.owed.get(kind, 0), sum(pod.requests[resource] for pod in new))
    # The count also seems right if it still has a pod that ended instead of one that began.
    newest = [pod for pod in new if not pod.assignment and _is_new(pod, state.now, LAG_SECONDS)]
    state.reviews += [pod.started + LAG_SECONDS for pod in newest if pod.started]
    coming = (pod.requests.get(resource, 0) for pod in _coming(node) if not pod.memory_request)
    return max(uncounted, sum(pod.requests[resource] for pod in newest)) + sum(coming)


def _coming(node: NodeInfo) -> list[Pod]:
    """The placed pods that the scheduler may bind at any moment."""
    return [placement.pod for placement in node.placements if not placement.pod.has_our_gate]


def _has_rivals(pod: Pod, node: NodeInfo, kinds: set[str], now: float) -> bool:
    """Whether the scheduler might not bind it at once, or another pod get its slice first."""
    observed = node.observed
    arriving = [*(p for p in observed.bound if _is_settling(p, node, now)), *_coming(node)]
    doomed = (observed.reports[index].layout - gpu.layout for index, gpu in node.gpus.items())
    return (
        any(not kinds.isdisjoint(other.slices) for other in arriving)
        or any(instance.profile in kinds for layout in doomed for instance in layout)
        or any(observed.spare.get(resource_of(k), math.inf) < pod.slices[k] for k in kinds)
    )


def _may_be_leaving(node: NodeInfo, place: Slice) -> bool:
    """An agent that is still at an older plan may be about to send a placeholder for it."""
    stored = node.observed.node
    return (
        in_flight(stored)
        and place.gpu in stored.spec.layouts
        and place not in node.observed.holders
    )


def _is_settling(pod: Pod, node: NodeInfo, now: float) -> bool:
    """Until the agent says which slices a bound pod got, any that seems free may be among them."""
    named = Counter(
        s.instance.profile for s, key in node.observed.holders.items() if key == pod.key
    )
    is_unnamed = bool(Counter(pod.slices) - named)
    return not pod.admitted or (is_unnamed and _is_new(pod, now, REPORT_SECONDS))


def _is_new(pod: Pod, now: float, seconds: int) -> bool:
    return not pod.admitted or (pod.started is not None and now < pod.started + seconds)
