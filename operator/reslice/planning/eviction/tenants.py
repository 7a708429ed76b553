"""Which pod holds each slice of a node, and the least that clearing a place there could cost."""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from reslice.model.annotations import State
from reslice.model.layouts import WHOLE, Instance
from reslice.model.pods import Pod, Tenure
from reslice.planning.gpus.rules import Rules
from reslice.planning.nodes.sites import Site
from reslice.planning.nodes.survey import Survey

Cost = tuple[float, int]
"""The highest priority among the victims, and their number."""

FREE: Cost = (-math.inf, 0)
HOPELESS: Cost = (math.inf, 0)

Tenants = Mapping[int, Mapping[Instance, Pod]]
"""By GPU."""

_Outline = tuple[Rules, tuple[tuple[int, float, int], ...]]
"""A GPU's used slots, each group with its pod's level and a number for the pod."""


def cost_of(victims: Iterable[Pod]) -> Cost:
    priorities = [pod.priority for pod in victims if not pod.terminating]
    return max(priorities, default=-math.inf), len(priorities)


def highest_level_below(pod: Pod, moves: bool) -> int:
    """A pod of its own priority goes only by being moved."""
    return 2 * pod.priority - (not moves)


def _level_of(pod: Pod) -> float:
    """Priority and then movability, in one number: twice the first, and 1 more unless movable."""
    if pod.terminating:
        return -math.inf
    if pod.tenure is Tenure.FIXED:
        return math.inf
    return 2 * pod.priority + (pod.tenure is not Tenure.MOVABLE)


def tenants_of(survey: Survey) -> Tenants:
    """Only of unshared devices that would be free without their pod."""
    return survey.recall("tenants", _match, survey)


def _match(survey: Survey) -> Tenants:
    """A holder's name may be that of an earlier pod. The pod then seems to hold too much."""
    status, pods = survey.node.status, {pod.key: pod for pod in survey.bound if pod.node}
    held: dict[tuple[str, str], int] = {}
    doubtful = set()
    tenants: dict[int, dict[Instance, Pod]] = {}
    for gpu, holders in status.holders.items():
        states, shared = status.states.get(gpu, {}), status.shares.get(gpu, ())
        tenants[gpu] = known = {}
        for instance, key in holders.items():
            if (pod := pods.get(key)) and pod.admitted and instance not in shared:
                count = held[key, instance.profile] = held.get((key, instance.profile), 0) + 1
                if count > pod.slices.get(instance.profile, 0):
                    doubtful.add(key)
                elif states.get(instance) == State.USED:
                    known[instance] = pod
    if not doubtful:
        return tenants
    return {
        gpu: {instance: pod for instance, pod in known.items() if pod.key not in doubtful}
        for gpu, known in tenants.items()
    }


class Candidates:
    """Nodes by the least that a place could cost there. Most are never looked at closely."""

    def __init__(self, sites: Iterable[Site], profile: str, ceiling: int, movable: bool) -> None:
        """Only nodes with a pod up to the level `ceiling`, a `movable` one if that is asked."""
        self._profile, self._ceiling = profile, ceiling
        self._ranked: list[tuple[Cost, Site]] = []
        self._heap: list[tuple[Cost, bool, int, Site]] = []
        for site in sites:
            guess, evictable, moving = site.survey.recall("first look", _first_look, site.survey)
            if 2 * (moving if movable else evictable) <= ceiling:
                self._heap.append((guess, True, site.position, site))
        heapq.heapify(self._heap)

    def __iter__(self) -> Iterator[tuple[Cost, Site]]:
        yield from self._ranked
        while self._heap:
            cost, is_guess, position, site = heapq.heappop(self._heap)
            if not is_guess:
                self._ranked.append((cost, site))
                yield cost, site
            elif (cost := self._least_cost_on(site.survey)) != HOPELESS:
                heapq.heappush(self._heap, (cost, False, position, site))

    def _least_cost_on(self, survey: Survey) -> Cost:
        demand = self._profile, self._ceiling
        return survey.recall(("closer look", *demand), _closer_look, survey, *demand)


class _FirstLook(NamedTuple):
    least: Cost
    """What any set on the node costs at least."""
    lowest_priority: float
    lowest_movable_priority: float


def _first_look(survey: Survey) -> _FirstLook:
    pods = [pod for pod in survey.bound if pod.tenure is not Tenure.FIXED]
    lowest = min([pod.priority for pod in pods], default=math.inf)
    moving = min([p.priority for p in pods if p.tenure is Tenure.MOVABLE], default=math.inf)
    least = FREE if any(pod.terminating for pod in survey.bound) else (lowest, 1)
    return _FirstLook(least, lowest, moving)


def _closer_look(survey: Survey, profile: str, ceiling: int) -> Cost:
    """No set of pods up to that level clears a place for less. Only overlaps are counted."""
    outlines = survey.recall("outlines", _outlines, survey)
    least = min([_least_cost(outline, profile, ceiling) for outline in outlines], default=HOPELESS)
    return max(least, survey.recall("first look", _first_look, survey).least)


def _outlines(survey: Survey) -> set[_Outline]:
    tenants, outlines = tenants_of(survey), set()
    for gpu, space in survey.spaces.items():
        known, masks, groups = tenants.get(gpu, {}), space.rules.masks, []
        numbers: dict[str, int] = {}
        for instance in space.taken:
            if pod := known.get(instance):
                number = numbers.setdefault(pod.uid, len(numbers))
                groups.append((masks[instance], _level_of(pod), number))
            else:
                groups.append((masks[instance], math.inf, -1))
        outlines.add((space.rules, tuple(groups)))
    return outlines


@lru_cache(maxsize=1 << 15)
def _least_cost(outline: _Outline, profile: str, ceiling: int) -> Cost:
    (rules, groups), least = outline, HOPELESS
    for place in (WHOLE,) if profile == WHOLE.profile else rules.placements.get(profile, ()):
        wanted = rules.masks[place]
        levels = {n: level for mask, level, n in groups if mask & wanted and level > -math.inf}
        if not levels:
            return FREE
        if (highest := max(levels.values())) <= ceiling:
            least = min(least, (highest // 2, len(levels)))
    return least
