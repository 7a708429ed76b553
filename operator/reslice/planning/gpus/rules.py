"""What may be carved on one kind of GPU. Its answers are memoised, and shared by all such GPUs."""

from collections import Counter
from functools import lru_cache
from itertools import combinations

from reslice.model.layouts import WHOLE, Grid, Instance, Layout, in_order
from reslice.model.profiles import compute_slices
from reslice.model.tables import Geometry

_MEMO = 1 << 14


class Rules:
    """A grid under a table."""

    def __init__(self, grid: Grid, geometries: tuple[Geometry, ...] | None) -> None:
        self.grid = grid
        self.skipped = {g: flaw for g in geometries or () if (flaw := _unbuildable(grid, g))}
        self._geometries = (
            None if geometries is None else [g for g in geometries if g not in self.skipped]
        )
        self.placements = {name: grid.placements(name) for name in grid.by_name}
        self.masks = {**grid.masks, WHOLE: (1 << (grid.width or 1)) - 1}
        # A profile and its +me or +gfx variants count as one shape.
        self._shapes = {(compute_slices(i.profile), mask) for i, mask in grid.masks.items()}
        self.allows = lru_cache(_MEMO)(self._allows)
        self.compute_left = lru_cache(_MEMO)(self._compute_left)
        self.placements_left = lru_cache(_MEMO)(self._placements_left)

    @property
    def without_table(self) -> "Rules":
        return self if self._geometries is None else rules_for(self.grid, None)

    def _allows(self, layout: Layout) -> bool:
        if self.grid.flaw(layout):
            return False
        counts = Counter(instance.profile for instance in layout)
        return self._geometries is None or any(g.covers(counts) for g in self._geometries)

    def displaced(self, kept: Layout, others: Layout, instance: Instance) -> Layout:
        """The fewest of `others` that must go: those in the way, then what a limit demands.

        `kept` and `instance` together must be allowed.
        """
        if instance == WHOLE or WHOLE in others:
            return others
        spared = others - self.grid.in_way(instance, others)
        if not spared or self.allows(kept | spared | {instance}):
            return others - spared
        return next(
            others.difference(staying)
            for count in reversed(range(len(spared)))
            for staying in combinations(in_order(spared), count)
            if self.allows(kept.union(staying, {instance}))
        )

    def _placements_left(self, occupied: int) -> int:
        return sum(not mask & occupied for _, mask in self._shapes)

    def _compute_left(self, occupied: int) -> int:
        """The most compute slices that still fit beside the occupied slots."""
        best = [0] * (self.grid.width + 1)
        for slot in reversed(range(self.grid.width)):
            starting_here = (
                compute + best[mask.bit_length()]
                for compute, mask in self._shapes
                if mask & -mask == 1 << slot and not mask & occupied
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
