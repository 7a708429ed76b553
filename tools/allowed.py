"""Derives a family's allowed-geometry table: everything that its hardware can build."""

from collections import Counter
from itertools import combinations_with_replacement

from reslice.model.families import Family
from reslice.model.layouts import Grid
from reslice.model.profiles import compute_slices, variant
from reslice.model.tables import Geometry


def allowed_table(family: Family) -> str:
    lines = [
        f"# Everything that the {family.family} can build. A layout must fit within one line.",
        f"# Generated from geometries/{family.family.lower()}.yaml by `make generate`.",
        "- models:",
        *(f"    - {model}" for model in family.models),
        "  allowedGeometries:",
        *(f"    - {geometry}" for geometry in _fullest(family.grid)),
    ]
    return "\n".join(lines) + "\n"


def _fullest(grid: Grid) -> list[Geometry]:
    """The buildable geometries that no other one covers, plainest first."""
    names = sorted(grid.by_name, key=lambda p: (-compute_slices(p), -grid.by_name[p].size, p))
    buildable = [
        Counter(profiles)
        for count in range(1, max(profile.limit for profile in grid.profiles) + 1)
        for profiles in combinations_with_replacement(names, count)
        if sum(grid.by_name[profile].size for profile in profiles) <= grid.width
        and any(grid.arrangements(profiles))
    ]
    fullest = [counts for counts in buildable if not any(counts < other for other in buildable)]
    fullest.sort(key=lambda counts: any(map(variant, counts)))
    return [Geometry(tuple(counts.items())) for counts in fullest]
