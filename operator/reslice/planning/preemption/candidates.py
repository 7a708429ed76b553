"""The least that clearing a place on a node could cost, so that few nodes have to be searched."""

import heapq
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from reslice.model.budgets import Budget
from reslice.model.layouts import WHOLE
from reslice.model.pods import Evictability, Pod
from reslice.planning.bitsets import NodeMask, members, union
from reslice.planning.gpus.rules import Rules
from reslice.planning.nodes.budgets import disruptions_allowed
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import Observed
from reslice.planning.preemption.victims import FREE, HOPELESS, Cost, pods_by_device, rank
from reslice.planning.scoring import Nodes


class Question(NamedTuple):
    """What a pod needs of a node, and whom it may evict for that."""

    profile: str
    priority: int
    movable: frozenset[str]
    """The profiles whose pods would have room elsewhere, if pods may be moved."""
    heeds_budgets: bool = True


class _Blocker(NamedTuple):
    """A pod on one GPU. Pods and budgets are numbered, so that many GPUs have equal blockers."""

    slots: int
    level: float
    rank: int
    pod: int
    budget: int | None = None
    allowed: int = 0
    """How many pods of that budget may go."""


_Outline = tuple[Rules, tuple[_Blocker, ...]]


class Candidates:
    """Nodes by the least that a place could cost there. Most are never looked at closely."""

    def __init__(self, index: Nodes, among: NodeMask, question: Question) -> None:
        self._index, self._question = index, question
        self._ranked: list[tuple[Cost, int]] = []
        profile, priority, movable, heeds_budgets = question
        if movable:  # Few nodes have only such pods in the way, and the others are slow to search.
            levels = index.by(_lowest_level, profile, movable, heeds_budgets).items()
            among &= union(nodes for level, nodes in levels if level <= 2 * priority)
        guessed: dict[Cost, int] = {}
        for (guess, evictable, moving), group in index.by(_first_look_at, heeds_budgets).items():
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
            if (least := least_cost_on(observed, self._question)) < HOPELESS:
                heapq.heappush(self._heap, (least, False, position))


def least_cost_on(observed: Observed, question: Question) -> Cost:
    """No set of victims clears a place for less. Only overlaps are counted."""
    return observed.recall(_closer_look, question)


class _FirstLook(NamedTuple):
    least: Cost
    """What any set on the node costs at least."""
    lowest_priority: float
    lowest_movable_priority: float


def _first_look_at(node: NodeInfo, heeds_budgets: bool) -> _FirstLook:
    return node.observed.recall(_first_look, heeds_budgets)


def _first_look(observed: Observed, heeds_budgets: bool) -> _FirstLook:
    pods = [pod for pod in observed.bound if pod.evictability is not Evictability.FIXED]
    if heeds_budgets and (budgets := observed.budgets):
        pods = [p for p in pods if p.uid not in budgets or disruptions_allowed(budgets[p.uid])]
    lowest = min([pod.priority for pod in pods], default=math.inf)
    moving = min(
        [p.priority for p in pods if p.evictability is Evictability.MOVABLE], default=math.inf
    )
    least = FREE if any(pod.terminating for pod in observed.bound) else (lowest, 1)
    return _FirstLook(least, lowest, moving)


def _closer_look(observed: Observed, question: Question) -> Cost:
    profile, priority, movable, heeds_budgets = question
    outlines = observed.recall(_outlines, movable, heeds_budgets)
    least = min([_least_cost(it, profile, 2 * priority) for it in outlines], default=HOPELESS)
    return max(least, observed.recall(_first_look, heeds_budgets).least)


def _lowest_level(
    node: NodeInfo, profile: str, movable: frozenset[str], heeds_budgets: bool
) -> float:
    outlines = node.observed.recall(_outlines, movable, heeds_budgets)
    return min([_level_to_clear(outline, profile) for outline in outlines], default=math.inf)


def _level_of(pod: Pod, has_room: bool) -> float:
    """Returns twice its priority, and 1 more unless it is movable and has room elsewhere.

    So a pod of priority p may evict those up to the level 2p.
    """
    if pod.terminating:
        return -math.inf
    if pod.evictability is Evictability.FIXED:
        return math.inf
    return 2 * pod.priority + (pod.evictability is not Evictability.MOVABLE or not has_room)


def _outlines(observed: Observed, movable: frozenset[str], heeds_budgets: bool) -> set[_Outline]:
    pods, outlines = pods_by_device(observed), set()
    budgets_by_pod = observed.budgets if heeds_budgets else {}
    for gpu, info in observed.gpus.items():
        known, masks, blockers = pods.get(gpu, {}), info.rules.masks, []
        numbers: dict[str | Budget, int] = {}
        for instance in info.taken:
            if not (pod := known.get(instance)):
                blockers.append(_Blocker(masks[instance], math.inf, 0, -1))
                continue
            level = _level_of(pod, instance.profile in movable)
            number, budget, allowed = numbers.setdefault(pod.uid, len(numbers)), None, 0
            if budgets := budgets_by_pod.get(pod.uid):
                budget = numbers.setdefault(budgets[0], len(numbers))
                allowed = disruptions_allowed(budgets)
            blockers.append(_Blocker(masks[instance], level, rank(pod), number, budget, allowed))
        outlines.add((info.rules, tuple(blockers)))
    return outlines


@lru_cache(maxsize=1 << 15)
def _ways_to_clear(outline: _Outline, profile: str) -> list[tuple[float, Cost]]:
    """Returns the highest level and the cost of the pods in each placement that budgets allow."""
    rules, blockers = outline
    ways = []
    for place in (WHOLE,) if profile == WHOLE.profile else rules.placements.get(profile, ()):
        slots = rules.masks[place]
        pods = {it.pod: it for it in blockers if it.slots & slots and it.level > -math.inf}.values()
        asked = [it.budget for it in pods]
        if all(it.budget is None or asked.count(it.budget) <= it.allowed for it in pods):
            cost = max([it.rank for it in pods], default=-math.inf), len(pods)
            ways.append((max([it.level for it in pods], default=-math.inf), cost))
    return sorted(ways)


def _level_to_clear(outline: _Outline, profile: str) -> float:
    ways = _ways_to_clear(outline, profile)
    return ways[0][0] if ways else math.inf


def _least_cost(outline: _Outline, profile: str, ceiling: int) -> Cost:
    ways = _ways_to_clear(outline, profile)
    return min([cost for level, cost in ways if level <= ceiling], default=HOPELESS)
