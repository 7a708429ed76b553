"""Where the scheduler would preempt pods for a waiting one, if only its slices were there.

The scheduler preempts only where that makes a pod fit, and so never on a node that lacks the pod's
slice. A planner that carved only where the pod fits already would wait for it in turn.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from reslice.model.constraints import Constraints
from reslice.model.pods import Pod
from reslice.model.profiles import resource_of
from reslice.model.selectors import selects
from reslice.planning.bitsets import NodeMask, union
from reslice.planning.filters import Filters
from reslice.planning.filters.resources import NodeResourcesFit
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import Observed
from reslice.planning.scoring import Nodes

ENOUGH_NODES = 8
"""To choose a place from, once no later node can have victims of a lower priority."""
MOST_NODES = 100
"""As many as the scheduler compares, at the least."""


class _Victims(NamedTuple):
    """The pods of a node up to one priority."""

    priority: int
    pods: Sequence[Pod]
    requests: Mapping[str, int]


class DefaultPreemption:
    """Models the scheduler's plugin of that name, for one plan."""

    def __init__(self, nodes: Nodes, filters: Filters) -> None:
        self._nodes, self._filters = nodes, filters
        self._ceilings: NodeResourcesFit | None = None
        """The most that preemption could leave a pod. Without it a backlog would try each node."""

    def helps_on(self, pod: Pod, node: NodeInfo) -> bool:
        """Whether a node that the filters refuse would pass, without the pods that it outranks."""
        is_candidate = self._filters.preemption_candidates(pod, 1 << node.position)
        return bool(is_candidate) and self._victim_priority(pod, node) is not None

    def outranked_by(self, pod: Pod) -> NodeMask:
        """Returns the nodes that have a pod of lower priority."""
        return self.below(pod.priority)

    def below(self, priority: int) -> NodeMask:
        groups = self._nodes.by(_lowest_priority).items()
        return union([nodes for lowest, nodes in groups if lowest < priority])

    def outranks_a_holder(self, pod: Pod) -> bool:
        """Whether it has victims if a count is too low. Only holders of that resource would do."""
        groups = (self._nodes.by(_lowest_holder, kind).items() for kind in pod.slices)
        outranked = [nodes for each in groups for lowest, nodes in each if lowest < pod.priority]
        return bool(outranked and union(outranked) & self._filters.suitable(pod))

    def nodes_for(self, pod: Pod, among: NodeMask) -> NodeMask:
        """Returns some of the nodes whose victims would have the lowest priority.

        `among` must be outranked by the pod, and a plan must ask from the highest priority down.
        """
        if not (pod.may_preempt and (among := self._filters.preemption_candidates(pod, among))):
            return 0
        if self._ceilings is not None:
            among = self._ceilings.narrow(among, pod.requests)
        for node in self._nodes.among(among & ~self._filters.allowed_but_for_resources(pod)):
            if node.observed.recall(_lowest_rival, pod.constraints) >= pod.priority:
                among ^= 1 << node.position
        best, chosen, compared = math.inf, 0, 0
        for node in self._nodes.ascending(among, _lowest_priority):
            lowest = _lowest_priority(node)
            if lowest > best or (lowest == best and chosen.bit_count() >= ENOUGH_NODES):
                break
            if (priority := self._victim_priority(pod, node)) is None:
                self._lower_ceilings(pod, node)
                continue
            if priority < best:
                best, chosen = priority, 0
            chosen |= (priority == best) << node.position
            if (compared := compared + 1) == MOST_NODES:
                break
        return chosen

    def _victim_priority(self, pod: Pod, node: NodeInfo) -> int | None:
        """Returns the highest priority that would have to go, or None if nothing would do."""
        lacking = list(self._filters.lacking(pod, node.position))
        for victims in _outranked_by(pod, node):
            is_enough = all(victims.requests.get(name, 0) >= amount for name, amount in lacking)
            if is_enough and self._filters.passes_without(pod, node.position, victims.pods):
                return victims.priority
        return None

    def _lower_ceilings(self, pod: Pod, node: NodeInfo) -> None:
        """Later pods outrank no more pods than this one, and find no more left."""
        freed = _outranked_by(pod, node)[-1].requests
        for name, lacking in self._filters.lacking(pod, node.position):
            if self._ceilings is None:
                allocatable = [other.observed.node.allocatable for other in self._nodes]
                self._ceilings = NodeResourcesFit(allocatable, self._filters.planned, {})
            most = pod.requests[name] - lacking + freed.get(name, 0)
            self._ceilings.cap(node.position, name, most)


def awaited_victims(pod: Pod, node: NodeInfo) -> list[Pod]:
    """Returns the pods that the scheduler takes for the pod's victims, and waits for."""
    return [it for it in node.observed.bound if it.terminating and it.priority < pod.priority]


def _outranked_by(pod: Pod, node: NodeInfo) -> list[_Victims]:
    levels = node.observed.recall(_by_priority) if pod.may_preempt else ()
    return [victims for victims in levels if victims.priority < pod.priority]


def _by_priority(observed: Observed) -> list[_Victims]:
    levels, pods, requests = [], list[Pod](), Counter[str]()
    priority_of = attrgetter("priority")
    for priority, group in groupby(sorted(observed.bound, key=priority_of), priority_of):
        for pod in group:
            pods.append(pod)
            requests.update(pod.requests)
        levels.append(_Victims(priority, pods.copy(), dict(requests)))
    return levels


def _lowest_rival(observed: Observed, ours: Constraints) -> float:
    """Returns the lowest priority of the pods that may stand in the way of ports or topology."""
    ports = {port.number for port in ours.ports}
    selectors = [
        term.peers.selector for terms in (ours.spread, ours.anti_affinity) for term in terms
    ]
    priorities = (
        other.priority
        for other in observed.bound
        if other.constraints.anti_affinity
        or any(port.number in ports for port in other.constraints.ports)
        or any(selects(selector, other.labels) for selector in selectors)
    )
    return min(priorities, default=math.inf)


def _lowest_holder(node: NodeInfo, kind: str) -> float:
    return node.observed.recall(_lowest_priority_with, resource_of(kind))


def _lowest_priority_with(observed: Observed, resource: str) -> float:
    holders = [pod.priority for pod in observed.bound if resource in pod.requests]
    return min(holders, default=math.inf)


def _lowest_priority(node: NodeInfo) -> float:
    return node.observed.recall(_lowest_bound_priority)


def _lowest_bound_priority(observed: Observed) -> float:
    return min([pod.priority for pod in observed.bound], default=math.inf)
