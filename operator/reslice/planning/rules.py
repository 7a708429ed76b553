"""What may be carved on one kind of GPU, and how good each way of doing it is."""

from collections import Counter
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from reslice.model.layouts import Grid, Instance, Layout, in_order
from reslice.model.profiles import compute_slices
from reslice.model.tables import Geometry


class Cost(NamedTuple):
    """Compared field by field, so earlier fields outrank later ones."""

    destroyed: int = 0
    created: int = 0
    opened_gpus: int = 0
    stranded_compute: int = 0
    lost_placements: int = 0
    slots_left: int = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(self, other, strict=True)))


class Option(NamedTuple):
    cost: Cost
    instance: Instance
    victims: Layout


class Rules:
    """A grid under a table. Shared by all GPUs of a kind, which also share its memos."""

    def __init__(self, grid: Grid, geometries: tuple[Geometry, ...] | None) -> None:
        self.grid = grid
        self.skipped = {g: flaw for g in geometries or () if (flaw := _unbuildable(grid, g))}
        self._geometries = (
            None if geometries is None else [g for g in geometries if g not in self.skipped]
        )
        self.options = lru_cache(maxsize=1 << 16)(self._options)
        self.compute_left = lru_cache(maxsize=1 << 16)(self._compute_left)

    def allows(self, layout: Layout) -> bool:
        if self.grid.flaw(layout):
            return False
        counts = Counter(instance.profile for instance in layout)
        return self._geometries is None or any(g.covers(counts) for g in self._geometries)

    def _options(self, taken: Layout, idle: Layout, profile: str) -> tuple[Option, ...]:
        """Each way to get one instance of `profile` that keeps all of `taken`, best first."""
        options = []
        for instance in self.grid.placements(profile):
            if instance in idle:
                options.append(Option(self._fit(taken, instance), instance, frozenset()))
            elif instance not in taken and self.allows(taken | {instance}):
                victims = self._victims(taken, idle, instance)
                cost = self._fit(taken, instance)._replace(destroyed=len(victims), created=1)
                options.append(Option(cost, instance, victims))
        return tuple(sorted(options, key=lambda option: option[:2]))

    def clearings(self, layout: Layout, profile: str) -> list[Layout]:
        """For each placement of `profile`, the fewest instances that would have to go."""
        return [
            layout & {place} | self._victims(frozenset(), layout - {place}, place)
            for place in self.grid.placements(profile)
            if self.allows(frozenset({place}))
        ]

    def _victims(self, taken: Layout, idle: Layout, instance: Instance) -> Layout:
        """The fewest idle instances that must go: those in the way, then what a limit demands."""
        spared = in_order(idle - self.grid.in_way(instance, idle))
        return next(
            idle.difference(kept)
            for count in range(len(spared), -1, -1)
            for kept in combinations(spared, count)
            if self.allows(taken.union(kept, {instance}))
        )

    def _fit(self, taken: Layout, instance: Instance) -> Cost:
        before = self.grid.occupied(taken)
        after = before | self.grid.masks[instance]
        lost_compute = self.compute_left(before) - self.compute_left(after)
        return Cost(
            opened_gpus=not taken,
            stranded_compute=lost_compute - compute_slices(instance.profile),
            lost_placements=sum(not m & before and bool(m & after) for m in self._shapes()),
            slots_left=self.grid.width - after.bit_count(),
        )

    def _shapes(self) -> list[int]:
        """Placements, counting a profile and its +me or +gfx variants once."""
        distinct = {(compute_slices(i.profile), mask) for i, mask in self.grid.masks.items()}
        return [mask for _, mask in distinct]

    def _compute_left(self, occupied: int) -> int:
        """The most compute slices that still fit beside the occupied slots."""
        best = [0] * (self.grid.width + 1)
        for slot in reversed(range(self.grid.width)):
            starting_here = (
                compute_slices(instance.profile) + best[mask.bit_length()]
                for instance, mask in self.grid.masks.items()
                if instance.start == slot and not mask & occupied
            )
            best[slot] = max((best[slot + 1], *starting_here))
        return best[0]


@lru_cache(maxsize=64)
def rules_for(grid: Grid, geometries: tuple[Geometry, ...] | None) -> Rules:
    return Rules(grid, geometries)


def _unbuildable(grid: Grid, geometry: Geometry) -> str | None:
    for profile, _ in geometry.counts:
        if profile not in grid.by_name:
            return f"it has no profile {profile}"
    slots = sum(grid.by_name[profile].size * count for profile, count in geometry.counts)
    if slots > grid.width:
        return f"that takes {slots} slots of {grid.width}"
    profiles = tuple(profile for profile, count in geometry.counts for _ in range(count))
    if profiles and not any(grid.arrangements(profiles)):
        return "no placements hold these together"
    return None
