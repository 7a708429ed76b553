"""Under best fit: which space to hold for a pod that others keep overtaking.

The scheduler hands each freed slice to the next pod of its profile, so a busy GPU never changes
shape by itself.
"""

import math
from collections.abc import Hashable, Iterator, Sequence, Set
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, islice
from operator import attrgetter

from reslice.model.layouts import WHOLE
from reslice.model.pods import Pod
from reslice.model.profiles import compute_slices
from reslice.planning.decisions import Hold
from reslice.planning.demand import Demand, Entry
from reslice.planning.gpus.fitting import compute_of, largest_profile
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.regions import Region, best_region, fewest_blockers
from reslice.planning.state import CycleState
from reslice.planning.strategies import STARVING_SECONDS, HoldLimit, expiry, hold_on
from reslice.planning.strategies.ordered import holds_in_turn

AFTER_SECONDS = 300
"""For a large pod behind smaller ones, and for any pod behind lower priorities."""
LEAST_COMPUTE = 3
"""Of a large pod."""
FEW_BLOCKERS = 2

_MOST_ATTEMPTS = 16
_RIVALS_HEARD = 32
_NODES_TRIED = 16

_Rivals = Sequence[tuple[Pod, int]]
"""Waiting pods, each with the nodes that it may run on."""


class Overtaken:
    def __init__(self, state: CycleState) -> None:
        self._state, self._now = state, state.now
        self._limit = HoldLimit(state, _MOST_ATTEMPTS, -1)

    def holds(self, unplaced: Sequence[Entry]) -> Iterator[Hold]:
        """Yields the new holds of one priority."""
        state = self._state
        if not (unplaced and self._limit.allows_more):
            return
        groups = chain(state.entries.ungated.values(), state.entries.gated.values())
        if all(holds_in_turn(state, group.first) for group in groups):
            return
        rivals, refused = cache(partial(self._rivals, unplaced)), set()
        for entry in unplaced:
            if not self._limit.allows_more:
                return  # The end of a hold brings the next plan.
            if holds_in_turn(state, entry) or (kind := state.kind(entry)) in refused:
                continue
            if entry.key in state.holds or entry.key in state.hold_cooldowns:
                continue
            if hold := self._is_due(entry) and self._find(entry, rivals()):
                yield hold
            else:
                refused.add(kind)

    def _rivals(self, unplaced: Sequence[Entry]) -> _Rivals:
        """Returns the oldest pod of each of the oldest kinds."""
        oldest: dict[Hashable, Pod] = {}
        for entry in sorted(unplaced, key=attrgetter("pod.created")):
            oldest.setdefault(self._state.kind(entry), entry.pod)
            if len(oldest) == _RIVALS_HEARD:
                break
        return [(pod, self._state.filters.allowed(pod)) for pod in oldest.values()]

    @cached_property
    def _lowest_priority(self) -> float:
        return min(self._state.nodes.by(_lowest_priority), default=math.inf)

    def _is_due(self, entry: Entry) -> bool:
        pod = entry.pod
        starving_at = math.ceil(pod.created + STARVING_SECONDS)
        is_urgent = entry.demand.compute >= LEAST_COMPUTE or pod.priority > self._lowest_priority
        due_at = math.ceil(pod.created + AFTER_SECONDS) if is_urgent else starving_at
        self._state.reviews += due_at, starving_at
        return self._now >= due_at

    def _find(self, entry: Entry, rivals: _Rivals) -> Hold | None:
        state, pod = self._state, entry.pod
        if not (allowed := state.live_nodes_for(entry)):
            return None
        self._limit.searches -= 1
        nearest = state.nodes.ascending(allowed, fewest_blockers, largest_profile(pod.slices))
        nodes = list(islice(nearest, _NODES_TRIED))
        if not any(self._is_being_overtaken(pod, node, rivals) for node in nodes):
            return None
        # The first hold may drain whatever younger pods want, so that no pod starves.
        # Further ones are made only where they cost little.
        is_first = all(holds_in_turn(state, state.entries[key]) for key in state.holds)
        horizon = pod.created if is_first else (pod.created + self._now) / 2
        needy: dict[str, int] = {}
        for other, wanted_on in rivals:
            if other.created < horizon and other is not pod and sum(other.slices.values()) == 1:
                (profile,) = other.slices
                needy[profile] = needy.get(profile, 0) | wanted_on
        most, regions = math.inf if is_first else FEW_BLOCKERS, []
        for node in nodes:
            spared = frozenset([profile for profile in needy if node.is_in(needy[profile])])
            outranks = self._is_starving(pod) or pod.priority > node.observed.lowest_priority
            below = math.inf if outranks else entry.demand.compute
            drainable = _drainable(node.observed.profiles, spared, below)
            if region := node.recall(_region, entry.demand, most, drainable):
                regions.append((region, node))
        if not regions:
            return None
        region, node = min(regions, key=lambda choice: choice[0][:2])
        return hold_on(node, entry, region.slices, expiry(entry, node, self._now))

    def _is_starving(self, pod: Pod) -> bool:
        return self._now >= pod.created + STARVING_SECONDS

    def _is_being_overtaken(self, pod: Pod, node: NodeInfo, rivals: _Rivals) -> bool:
        """It has happened, and lately or with more to come. Once, long ago, is no starvation."""
        ahead = [other for other in node.observed.contenders if self._overtakes(other, pod)]
        lately = pod.created + (self._now - pod.created) / 4
        coming = (other for other, nodes in rivals if node.is_in(nodes))
        return bool(ahead) and (
            any(other.created > lately for other in ahead)
            or any(self._overtakes(other, pod) for other in coming)
        )

    def _overtakes(self, other: Pod, pod: Pod) -> bool:
        if other.created <= pod.created or other.priority > pod.priority:
            return False
        if not other.slices or other.slices == pod.slices:
            return False
        is_smaller = compute_of(other.slices) < compute_of(pod.slices)
        return is_smaller or other.priority < pod.priority or self._is_starving(pod)


@lru_cache(maxsize=1024)
def _drainable(profiles: frozenset[str], spared: frozenset[str], below: float) -> frozenset[str]:
    return frozenset(p for p in {*profiles, WHOLE.profile} - spared if compute_slices(p) < below)


def _lowest_priority(node: NodeInfo) -> float:
    return node.observed.lowest_priority


def _region(node: NodeInfo, demand: Demand, most: float, drainable: Set[str]) -> Region | None:
    return best_region(node, demand.wanted, demand.restriction, most, drainable)
