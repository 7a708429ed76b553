"""Derives a family's allowed-geometry table: everything that its hardware can build."""

from collections import Counter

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
    buildable: list[tuple[str, ...]] = [()]
    for profiles in buildable:  # It grows as it is read: only what can be built is extended.
        later = names[names.index(profiles[-1]) :] if profiles else names
        buildable += [(*profiles, p) for p in later if any(grid.arrangements((*profiles, p)))]
    covered = {more[:at] + more[at + 1 :] for more in buildable for at in range(len(more))}
    fullest = [Counter(profiles) for profiles in buildable if profiles not in covered]
    fullest.sort(key=lambda counts: any(map(variant, counts)))
    return [Geometry(tuple(counts.items())) for counts in fullest]
