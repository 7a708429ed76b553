"""Finds the cheapest way to give one pod all of its slices on one node."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from operator import sub
from typing import NamedTuple

from reslice.model.layouts import Instance, Layout, Slice
from reslice.model.profiles import compute_slices
from reslice.planning.rules import Cost, Option, Rules

SEARCH_STEPS = 400
"""Per pod and node, beyond one for each slice. Steps, not time, so that plans repeat."""


class Space(NamedTuple):
    """One GPU in MIG mode, as far as the plan has filled it."""

    gpu: int
    rules: Rules
    taken: Layout
    """In use, or claimed for a pod or for keepReady."""
    idle: Layout
    carvable: bool

    def options(self, profile: str) -> Iterator[Option]:
        options = self.rules.options(self.taken, self.idle, profile)
        return (option for option in options if self.carvable or not option.cost.created)

    def take(self, instance: Instance, victims: Layout = frozenset()) -> "Space":
        return self._replace(taken=self.taken | {instance}, idle=self.idle - victims - {instance})


Spaces = tuple[Space, ...]


class Fit(NamedTuple):
    cost: Cost
    slices: tuple[Slice, ...]
    spaces: Spaces
    """The node's GPUs afterwards."""


def fit(spaces: Spaces, wanted: Mapping[str, int]) -> Fit | None:
    """Best fit, largest slice first, backtracking where that fails or destroys needlessly."""
    if not has_capacity(spaces, wanted):
        return None
    profiles = sorted(
        (profile for profile, count in wanted.items() for _ in range(count)),
        key=lambda profile: (-compute_slices(profile), -_size(spaces, profile), profile),
    )
    best: Fit | None = None
    seen: set[frozenset[Slice]] = set()
    stack = [Fit(Cost(), (), spaces)]
    while stack and len(seen) < SEARCH_STEPS + len(profiles):
        partial = stack.pop()
        if frozenset(partial.slices) in seen or (best and partial.cost[0] >= best.cost[0]):
            continue
        seen.add(frozenset(partial.slices))
        if len(partial.slices) == len(profiles):
            best = partial
        else:
            stack += reversed(_extensions(partial, profiles[len(partial.slices)]))
    if best is None and stack:
        return _share_out(spaces, tuple(profiles))
    return best


_Counts = tuple[int, ...]


@lru_cache(maxsize=1024)
def _share_out(spaces: Spaces, profiles: tuple[str, ...]) -> Fit | None:
    """Decide by counts, GPU by GPU. It misses no way, though it may not find the cheapest.

    Best fit packs like slices together, and can run out of steps where each GPU needs a mix.
    Dozens of mixed slices take seconds, so a pod that waits must not pay that on every plan.
    """
    wanted = Counter(profiles)
    loads = [_loads(space, wanted) for space in spaces]

    @cache
    def rest(at: int, missing: _Counts) -> Fit | None:
        if not any(missing):
            return Fit(Cost(), (), spaces[at:])
        if not has_capacity(spaces[at:], {p: n for p, n in zip(wanted, missing, strict=True) if n}):
            return None
        useful = {tuple(map(min, load, missing)) for load in loads[at]}
        for load in sorted(useful, reverse=True):
            larger = ((*load[:i], count + 1, *load[i + 1 :]) for i, count in enumerate(load))
            if useful.isdisjoint(larger) and (tail := rest(at + 1, tuple(map(sub, missing, load)))):
                cost, slices, filled = loads[at][load]
                return Fit(cost.plus(tail.cost), slices + tail.slices, filled + tail.spaces)
        return None

    return rest(0, tuple(wanted.values()))


def _loads(space: Space, wanted: Mapping[str, int]) -> dict[_Counts, Fit]:
    """Each part of the wanted slices that one GPU can hold, and a cheap way to do it."""
    ways = {space.taken: Fit(Cost(), (), (space,))}
    for profile, count in wanted.items():
        latest = ways
        for _ in range(count):
            extended = (more for way in latest.values() for more in _extensions(way, profile))
            latest = {way.spaces[0].taken: way for way in extended}
            ways |= latest
    return {
        tuple(sum(piece.instance.profile == p for piece in way.slices) for p in wanted): way
        for way in sorted(ways.values(), key=lambda way: way.cost, reverse=True)
    }


def _extensions(partial: Fit, profile: str) -> list[Fit]:
    spaces = partial.spaces
    # GPUs in the same state are interchangeable, so only the first of them is tried.
    distinct = {space[1:]: position for position, space in reversed(list(enumerate(spaces)))}
    choices = [(o, at) for at in sorted(distinct.values()) for o in spaces[at].options(profile)]
    return [
        Fit(
            partial.cost.plus(option.cost),
            (*partial.slices, Slice(spaces[at].gpu, option.instance)),
            (*spaces[:at], spaces[at].take(option.instance, option.victims), *spaces[at + 1 :]),
        )
        for option, at in sorted(choices, key=lambda choice: choice[0].cost)
    ]


class Amount(NamedTuple):
    compute: int
    slots: int


def needed(spaces: Spaces, wanted: Mapping[str, int]) -> Amount:
    return Amount(
        sum(compute_slices(profile) * count for profile, count in wanted.items()),
        sum(_size(spaces, profile) * count for profile, count in wanted.items()),
    )


def unclaimed(spaces: Spaces) -> Amount:
    return Amount(
        sum(space.rules.compute_left(space.rules.grid.occupied(space.taken)) for space in spaces),
        sum(s.rules.grid.width - s.rules.grid.occupied(s.taken).bit_count() for s in spaces),
    )


def has_capacity(spaces: Spaces, wanted: Mapping[str, int]) -> bool:
    """Whether the totals suffice, whatever the shapes."""
    if not all(_size(spaces, profile) for profile in wanted):
        return False
    need, have = needed(spaces, wanted), unclaimed(spaces)
    return need.compute <= have.compute and need.slots <= have.slots


def _size(spaces: Spaces, profile: str) -> int:
    known = (space.rules.grid.by_name.get(profile) for space in spaces)
    return min((p.size for p in known if p), default=0)
