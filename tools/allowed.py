"""Derives a family's allowed-geometry table: everything that its hardware can build."""

from reslice.model.buildable import complete_entry
from reslice.model.families import Family


def allowed_table(family: Family) -> str:
    return (
        f"# Everything that the {family.family} can build. A layout must fit within one line.\n"
        f"# Generated from geometries/{family.family.lower()}.yaml by `make generate`.\n"
        + complete_entry(family.models, family.grid)
    )
