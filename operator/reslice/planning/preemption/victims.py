"""Which pods may be evicted for which, and the least that clearing a place on a node could cost."""

import heapq
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from reslice.model.annotations import State
from reslice.model.layouts import WHOLE, Instance, Slice
from reslice.model.pods import Evictability, Pod
from reslice.model.policies import EvictionMode
from reslice.model.selectors import selects
from reslice.planning.bitsets import NodeMask, members, union
from reslice.planning.gpus.fitting import compute_of
from reslice.planning.gpus.rules import Rules
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import Observed
from reslice.planning.scoring import Nodes

Cost = tuple[float, int]
"""The highest priority among the victims, and their number."""

FREE: Cost = (-math.inf, 0)
HOPELESS: Cost = (math.inf, 0)

PodsByDevice = Mapping[int, Mapping[Instance, Pod]]
"""By GPU."""

_Outline = tuple[Rules, tuple[tuple[int, float, int], ...]]
"""A GPU's used slots, each group with its pod's level and a number for the pod."""


def is_preempted(victim: Pod, pod: Pod) -> bool:
    return pod.may_preempt and victim.priority < pod.priority


def may_evict(victim: Pod, pod: Pod, moves: bool) -> bool:
    if victim.evictability is Evictability.FIXED:
        return False
    if any(selects(term.peers.selector, victim.labels) for term in pod.constraints.affinity):
        return False
    is_moved = (
        moves and victim.evictability is Evictability.MOVABLE and _standing(victim) < _standing(pod)
    )
    return is_moved or is_preempted(victim, pod)


def may_clear(pod: Pod, node: NodeInfo, slices: Iterable[Slice]) -> bool:
    """Whether it has the right to evict every pod in those slots, budgets and rate aside."""
    if (mode := node.observed.policy.spec.eviction) == EvictionMode.NEVER:
        return False
    pods, moves = pods_by_device(node.observed), mode == EvictionMode.DEFRAGMENT
    blockers = (
        pods.get(index, {}).get(other)
        for index, place in slices
        for gpu in [node.gpus[index]]
        for other in gpu.taken
        if gpu.rules.masks[other] & gpu.rules.masks[place]
    )
    return all(b and (b.terminating or may_evict(b, pod, moves)) for b in blockers)


def _standing(pod: Pod) -> tuple[int, bool, int]:
    """It falls along every chain of victims and their replacements, so none is a cycle."""
    return pod.priority, pod.evictability is not Evictability.MOVABLE, compute_of(pod.slices)


def moved_among(victims: Iterable[Pod], pod: Pod) -> list[Pod]:
    return [v for v in victims if not v.terminating and not is_preempted(v, pod)]


def slices_of(node: NodeInfo, victims: Collection[str]) -> Iterator[tuple[Slice, Pod]]:
    for gpu, known in pods_by_device(node.observed).items():
        yield from ((Slice(gpu, i), pod) for i, pod in known.items() if pod.uid in victims)


def cost_of(victims: Iterable[Pod]) -> Cost:
    priorities = [pod.priority for pod in victims if not pod.terminating]
    return max(priorities, default=-math.inf), len(priorities)


def _level_of(pod: Pod, has_room: bool) -> float:
    """Returns twice its priority, and 1 more unless it is movable and has room elsewhere.

    So a pod of priority p may evict those up to the level 2p.
    """
    if pod.terminating:
        return -math.inf
    if pod.evictability is Evictability.FIXED:
        return math.inf
    return 2 * pod.priority + (pod.evictability is not Evictability.MOVABLE or not has_room)


def pods_by_device(observed: Observed) -> PodsByDevice:
    """Only of unshared devices that would be free without their pod."""
    return observed.recall(_match)


def _match(observed: Observed) -> PodsByDevice:
    """A holder's name may be that of an earlier pod. The pod then seems to hold too much."""
    status, pods = observed.node.status, {pod.key: pod for pod in observed.bound if pod.node}
    held: dict[tuple[str, str], int] = {}
    doubtful = set()
    by_gpu: dict[int, dict[Instance, Pod]] = {}
    for gpu, holders in status.holders.items():
        states, shared = status.states.get(gpu, {}), status.shares.get(gpu, ())
        by_gpu[gpu] = known = {}
        for instance, key in holders.items():
            if (pod := pods.get(key)) and pod.admitted and instance not in shared:
                count = held[key, instance.profile] = held.get((key, instance.profile), 0) + 1
                if count > pod.slices.get(instance.profile, 0):
                    doubtful.add(key)
                elif states.get(instance) == State.USED:
                    known[instance] = pod
    if not doubtful:
        return by_gpu
    return {
        gpu: {instance: pod for instance, pod in known.items() if pod.key not in doubtful}
        for gpu, known in by_gpu.items()
    }


class Candidates:
    """Nodes by the least that a place could cost there. Most are never looked at closely."""

    def __init__(
        self, index: Nodes, among: NodeMask, profile: str, priority: int, movable: frozenset[str]
    ) -> None:
        """`movable` are the profiles whose pods would have room elsewhere, if pods may be moved."""
        self._index, self._question = index, (profile, 2 * priority, movable)
        self._ranked: list[tuple[Cost, int]] = []
        if movable:  # Few nodes have only such pods in the way, and the others are slow to search.
            levels = index.by(_lowest_level, profile, movable).items()
            among &= union(nodes for level, nodes in levels if level <= 2 * priority)
        guessed: dict[Cost, int] = {}
        for (guess, evictable, moving), group in index.by(_first_look_at).items():
            if (moving <= priority if movable else evictable < priority) and group & among:
                guessed[guess] = guessed.get(guess, 0) | group & among
        self._heap = [(guess, True, group) for guess, group in guessed.items()]
        """A cost, whether it is only a guess, and then a set of nodes or else one position."""
        heapq.heapify(self._heap)

    def __bool__(self) -> bool:
        return bool(self._ranked or self._heap)

    def __iter__(self) -> Iterator[tuple[Cost, int]]:
        """Yields each node's position after its cost."""
        yield from self._ranked
        while self._heap:
            cost, is_guess, which = heapq.heappop(self._heap)
            if not is_guess:
                self._ranked.append((cost, which))
                yield cost, which
                continue
            position = next(members(which))
            if rest := which ^ 1 << position:
                heapq.heappush(self._heap, (cost, True, rest))
            observed = self._index.at(position).observed
            if (least := observed.recall(_closer_look, *self._question)) != HOPELESS:
                heapq.heappush(self._heap, (least, False, position))


class _FirstLook(NamedTuple):
    least: Cost
    """What any set on the node costs at least."""
    lowest_priority: float
    lowest_movable_priority: float


def _first_look_at(node: NodeInfo) -> _FirstLook:
    return node.observed.recall(_first_look)


def _first_look(observed: Observed) -> _FirstLook:
    pods = [pod for pod in observed.bound if pod.evictability is not Evictability.FIXED]
    lowest = min([pod.priority for pod in pods], default=math.inf)
    moving = min(
        [p.priority for p in pods if p.evictability is Evictability.MOVABLE], default=math.inf
    )
    least = FREE if any(pod.terminating for pod in observed.bound) else (lowest, 1)
    return _FirstLook(least, lowest, moving)


def _closer_look(observed: Observed, profile: str, ceiling: int, movable: frozenset[str]) -> Cost:
    """No set of pods up to that level clears a place for less. Only overlaps are counted."""
    outlines = observed.recall(_outlines, movable)
    least = min([_least_cost(outline, profile, ceiling) for outline in outlines], default=HOPELESS)
    return max(least, observed.recall(_first_look).least)


def _lowest_level(node: NodeInfo, profile: str, movable: frozenset[str]) -> float:
    outlines = node.observed.recall(_outlines, movable)
    return min([_level_to_clear(outline, profile) for outline in outlines], default=math.inf)


def _outlines(observed: Observed, movable: frozenset[str]) -> set[_Outline]:
    pods, outlines = pods_by_device(observed), set()
    for gpu, info in observed.gpus.items():
        known, masks, groups = pods.get(gpu, {}), info.rules.masks, []
        numbers: dict[str, int] = {}
        for instance in info.taken:
            if pod := known.get(instance):
                number = numbers.setdefault(pod.uid, len(numbers))
                groups.append(
                    (masks[instance], _level_of(pod, instance.profile in movable), number)
                )
            else:
                groups.append((masks[instance], math.inf, -1))
        outlines.add((info.rules, tuple(groups)))
    return outlines


@lru_cache(maxsize=1 << 15)
def _blockers(outline: _Outline, profile: str) -> list[tuple[float, int]]:
    """Returns, for each placement, the highest level and the number of the pods that stay in it."""
    rules, groups = outline
    places = (WHOLE,) if profile == WHOLE.profile else rules.placements.get(profile, ())
    in_places = (
        {n: level for mask, level, n in groups if mask & rules.masks[place] and level > -math.inf}
        for place in places
    )
    return sorted((max(levels.values(), default=-math.inf), len(levels)) for levels in in_places)


def _level_to_clear(outline: _Outline, profile: str) -> float:
    blockers = _blockers(outline, profile)
    return blockers[0][0] if blockers else math.inf


def _least_cost(outline: _Outline, profile: str, ceiling: int) -> Cost:
    within = [(level, count) for level, count in _blockers(outline, profile) if level <= ceiling]
    return min([(level // 2, n) if n else FREE for level, n in within], default=HOPELESS)
