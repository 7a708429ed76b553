"""Whether the scheduler's count of shares could mislead it about a pod that has no place.

It sees only a node's total, and binds the pod as soon as that is enough, also by preempting. The
pod fails if the shares then lie on several devices. A gate cannot be put back, so the pod may pass
it only where every end of a pod that makes the total enough also makes room on one device.
"""

import math
from typing import NamedTuple

from reslice.model.pods import Pod
from reslice.model.profiles import resource_of
from reslice.planning.bitsets import NodeMask, union
from reslice.planning.demand import Demand, Entry
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.sharing.grants import devices_on_offer
from reslice.planning.sharing.pools import undersized
from reslice.planning.state import CycleState


class _Shares(NamedTuple):
    """Of one resource on one node."""

    free: int
    total: int
    """What the scheduler counts as free without the holders. The plan's pods are not bound yet."""
    always_fit: float
    """Up to so many fit if the total is enough."""
    fit_after_any_end: float
    """Up to so many fit once any one of the holders has ended."""
    scattered: int = 0
    """What is free if the other pods end that would each leave less room than that."""


def sharing_nodes(state: CycleState, demand: Demand) -> NodeMask:
    return union([state.nodes.where(_shares_as, kind) for kind in demand.wanted])


def could_mislead(state: CycleState, demand: Demand, among: NodeMask) -> bool:
    """Whether the total of one of these nodes is enough without room, or could come to be."""
    return any(
        count > shares.always_fit and not shares.free < count <= shares.fit_after_any_end
        for kind, count in demand.wanted.items()
        if kind in state.nodes.shared_kinds
        for shares, nodes in state.nodes.by(_shares_of, kind).items()
        if shares and nodes & among
    )


def fits_a_total(state: CycleState, entry: Entry) -> bool:
    """Whether the scheduler could bind the pod as things are, or preempt for it."""
    pod, wanted = entry.pod, entry.demand.wanted
    below = pod.priority if pod.may_preempt else -math.inf
    enough = union(
        nodes
        for kind in state.nodes.shared_kinds.intersection(wanted)
        for shares, nodes in state.nodes.by(_shares_of, kind, below).items()
        if shares and shares.total >= wanted[kind]
    )
    outranked = state.default_preemption.outranked_by(pod) if pod.may_preempt else 0
    filters = state.filters
    return bool(enough & outranked & filters.suitable(pod) or filters.allowed(pod, enough))


def nodes_to_preempt_on(state: CycleState, demand: Demand, priority: int) -> NodeMask:
    """Returns the nodes where the pod outranks a holder, and any such victim would make room.

    While a victim terminates, the pods that it does not outrank can end too. That must make room
    as well, or leave the total too low.
    """
    (kind, count), *others = demand.wanted.items()
    if others:
        return 0
    any_end = union(
        nodes
        for shares, nodes in state.nodes.by(_shares_of, kind).items()
        if shares and count <= shares.fit_after_any_end
    )
    return union(
        nodes if shares.scattered < count else nodes & any_end
        for shares, nodes in state.nodes.by(_shares_of, kind, priority).items()
        if shares and shares.free < count <= shares.fit_after_any_end < math.inf
    )


def _shares_as(node: NodeInfo, kind: str) -> bool:
    return kind in node.pool.kinds


def _shares_of(node: NodeInfo, kind: str, below: float = math.inf) -> _Shares | None:
    """Only pods with a priority `below` this count as holders."""
    return node.recall(_count_shares, kind, below) if kind in node.pool.kinds else None


def _count_shares(node: NodeInfo, kind: str, below: float) -> _Shares:
    if node.observed.outage:
        return _Shares(0, 0, 0, 0)  # Nothing tells how its shares will lie when it is back.
    resource = resource_of(kind)
    devices = [node.pool.device(place) for place in devices_on_offer(node.gpus, node.pool, kind)]
    free = sum(device.free for device in devices)
    placed = [placement.pod for placement in node.placements]
    victims = [pod for pod in node.observed.bound if pod.priority < below]
    total = free + sum(pod.requests.get(resource, 0) for pod in (*placed, *victims))
    if resource in undersized(node.observed.node, node.observed.sharing.rules):
        return _Shares(free, total, 0, 0)
    is_one_pool = all(d.by_memory and (d.may_split or len(devices) == 1) for d in devices)
    always_fit = math.inf if is_one_pool or all(d.total == 1 for d in devices) else 1
    pods = (*node.observed.bound, *placed)
    held = [_least_held(pod, resource) for pod in pods if pod.priority < below]
    least = min(filter(None, held), default=math.inf)
    beside = min((device.free if device.by_memory else 0 for device in devices), default=0)
    small = (pod for pod in pods if pod.priority >= below and _least_held(pod, resource) < least)
    scattered = free + sum(pod.requests.get(resource, 0) for pod in small)
    return _Shares(free, total, always_fit, least + beside, scattered)


def _least_held(pod: Pod, resource: str) -> int:
    """Returns the shares of the pod's smallest container, since each may have another device."""
    containers = pod.memory_request.containers if pod.memory_request else ()
    sizes = [max(each.shares, each.count) for each in containers if each.resource == resource]
    return min(sizes, default=pod.requests.get(resource, 0))
