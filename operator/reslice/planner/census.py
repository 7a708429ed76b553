"""Counts a cluster's slices and its MIG capacity, for the metrics. Nothing here does I/O."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from reslice.model.annotations import State
from reslice.model.layouts import WHOLE, Grid, Instance, Layout
from reslice.model.nodes import Node
from reslice.model.profiles import compute_slices

MAX_PROFILES = 64
"""Labels come from annotations, in which anyone who may edit a Node can invent names."""
OTHER = "other"
_STATES = frozenset(State)


class Capacity(NamedTuple):
    """In compute slices: a 3g.40gb has three."""

    held: int = 0
    available: int = 0
    fragmented: int = 0


class Census(NamedTuple):
    slices: Mapping[tuple[str, str], int]
    """By profile and state."""
    capacity: Capacity


def census(nodes: Iterable[Node]) -> Census:
    slices: Counter[tuple[str, str]] = Counter()
    total = [0, 0, 0]
    for grid, states, gpus in _alike(nodes):
        for instance, state in states.items():
            slices[instance.profile, state if state in _STATES else OTHER] += gpus
        if grid and WHOLE not in states:
            held = frozenset(i for i, state in states.items() if state != State.FREE)
            total = [n + gpus * more for n, more in zip(total, capacity(grid, held), strict=True)]
    return Census(_bounded(slices), Capacity(*total))


def _alike(nodes: Iterable[Node]) -> list[tuple[Grid | None, Mapping[Instance, str], int]]:
    """Decoding gives GPUs that are alike the very same objects, so each kind is judged once."""
    counts: Counter[tuple[int, int]] = Counter()
    kinds = {}
    for node in nodes:
        for gpu in node.status.gpus:
            if (states := node.status.states.get(gpu.index)) is not None:
                key = id(gpu.grid), id(states)
                counts[key] += 1
                kinds[key] = gpu.grid, states
    return [(*kinds[key], count) for key, count in counts.items()]


def _bounded(slices: Mapping[tuple[str, str], int]) -> Mapping[tuple[str, str], int]:
    by_profile: Counter[str] = Counter()
    for (profile, _), count in slices.items():
        by_profile[profile] += count
    named = dict(by_profile.most_common(MAX_PROFILES))
    bounded: Counter[tuple[str, str]] = Counter()
    for (profile, state), count in slices.items():
        bounded[profile if profile in named else OTHER, state] += count
    return bounded


@lru_cache(maxsize=1 << 14)
def capacity(grid: Grid, held: Layout) -> Capacity:
    """Of one GPU. A layout that it cannot have counts for nothing."""
    if grid.flaw(held):
        return Capacity()
    whole = max(map(compute_slices, grid.by_name), default=0)
    used, lost = sum(compute_slices(i.profile) for i in held), lost_to_fragmentation(grid, held)
    return Capacity(used, max(whole - used - lost, 0), lost)


def lost_to_fragmentation(grid: Grid, held: Layout) -> int:
    """By how many compute slices a GPU's largest possible new instance falls short of the one
    that it could have if the held instances were in the best places."""
    if_rearranged = _largest_beside(grid, tuple(sorted(instance.profile for instance in held)))
    taken = grid.occupied(held)
    free = (i for i, mask in grid.masks.items() if not mask & taken and not grid.flaw(held | {i}))
    return if_rearranged - max((compute_slices(i.profile) for i in free), default=0)


@lru_cache(maxsize=1 << 12)
def _largest_beside(grid: Grid, profiles: tuple[str, ...]) -> int:
    def size(name: str) -> int:
        return grid.by_name[name].size

    room = grid.width - sum(map(size, profiles))
    for new in sorted(grid.by_name, key=compute_slices, reverse=True):
        # The large ones first: they have the fewest placements, so a dead end shows early.
        wanted = tuple(sorted((*profiles, new), key=lambda name: (-size(name), name)))
        if size(new) <= room and any(grid.arrangements(wanted)):
            return compute_slices(new)
    return 0
