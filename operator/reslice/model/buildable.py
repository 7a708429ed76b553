"""Everything that a GPU model can build."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

from reslice.model.layouts import Grid, Layout, in_order
from reslice.model.profiles import compute_slices, variant
from reslice.model.tables import Geometry

Profiles = tuple[str, ...]
"""One name for each instance, sorted."""


@lru_cache(maxsize=64)
def buildable(grid: Grid) -> Mapping[Profiles, Layout]:
    """For each set of instances that can be built, the layout that leaves most placements open."""
    places = in_order(grid.masks)
    layouts: list[tuple[Layout, int]] = [(frozenset(), 0)]
    for layout, taken in layouts:  # It grows as it is read, each layout from left to right.
        layouts += [
            (larger, taken | grid.masks[place])
            for place in places
            if place.start >= taken.bit_length() and not grid.flaw(larger := layout | {place})
        ]
    shapes = {(compute_slices(place.profile), mask) for place, mask in grid.masks.items()}
    layouts.sort(key=lambda found: sum(size for size, mask in shapes if mask & found[1]))
    best: dict[Profiles, Layout] = {}
    for layout, _ in layouts:
        best.setdefault(tuple(sorted(instance.profile for instance in layout)), layout)
    return best


def fullest(grid: Grid) -> dict[Geometry, Layout]:
    """The buildable geometries that no other one covers, plainest and largest first."""

    def rank(profile: str) -> tuple[int, int, str]:
        return -compute_slices(profile), -grid.by_name[profile].size, profile

    layouts = buildable(grid)
    covered = {more[:at] + more[at + 1 :] for more in layouts for at in range(len(more))}
    kept = sorted(
        layouts.keys() - covered,
        key=lambda names: (any(map(variant, names)), len(names), sorted(map(rank, names))),
    )
    return {
        Geometry(tuple(Counter(sorted(names, key=rank)).items())): layouts[names] for names in kept
    }


def complete_entry(models: tuple[str, ...], grid: Grid) -> str:
    """A table's entry that allows these models all that they can build."""
    lines = [
        "- models:",
        *(f"    - {model}" for model in models),
        "  allowedGeometries:",
        *(f"    - {geometry}" for geometry in fullest(grid)),
    ]
    return "\n".join(lines) + "\n"
