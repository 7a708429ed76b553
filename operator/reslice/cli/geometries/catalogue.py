"""Shows the GPU families and what each can build."""

from collections.abc import Iterator

from rich.text import Text

from reslice.cli.errors import InputError
from reslice.cli.rendering.pictures import Note, bar
from reslice.cli.rendering.screen import Screen
from reslice.model.buildable import fullest
from reslice.model.estimates import split_product
from reslice.model.families import Family, families, family_of, model_key
from reslice.model.layouts import Grid, Layout
from reslice.model.profiles import resource_of, variant
from reslice.model.text import listed, quoted


def find_family(name: str) -> Family:
    """A part of a name will do, if only one family has it."""
    model, _ = split_product(name)
    if family := family_of(model):
        return family
    key = model_key(model)
    near = [f for f in families() if any(key in model_key(n) for n in (f.family, *f.models))]
    if len(near) == 1:
        return near[0]
    if near:
        raise InputError(f"{quoted(name)} could be {listed((f.family for f in near), 24, ' or ')}")
    raise InputError(f"{quoted(name)} is no known model; `reslice geometries` lists them")


def show_families() -> None:
    screen = Screen()
    rows = [
        (f.family, " ".join(p.name for p in f.profiles if not variant(p.name)) or "not known")
        for f in families()
    ]
    screen.table([("FAMILY", "PROFILES"), *rows], indent=0)
    screen.heading("`reslice geometries FAMILY` shows its variants, placements and layouts.")


def show_family(family: Family) -> None:
    screen, grid = Screen(), family.grid
    screen.say(f"{family.family} ({family.architecture}): {', '.join(family.models)}", style="bold")
    if not family.profiles:
        screen.say("Its profiles are not known here. On a node, they come from the driver.")
        return
    screen.heading("Profiles")
    rows = [
        (resource_of(p.name), *map(str, (p.size, p.limit, p.memory_mib or "?")), listed(p.starts))
        for p in family.profiles
    ]
    screen.table([("RESOURCE", "SLOTS", "PER GPU", "MIB", "STARTS AT"), *rows])
    screen.heading(f"Placements, on {grid.width} slots")
    for profile in grid.by_name:
        if not variant(profile):
            screen.draw(_line(grid, row) for row in _rows(grid, profile))
    layouts = fullest(grid)
    plain = [layout for layout in layouts.values() if not any(variant(i.profile) for i in layout)]
    screen.heading("Layouts that have room for nothing more; any part of one can be built too")
    screen.draw(_line(grid, layout) for layout in plain)
    if more := len(layouts) - len(plain):
        screen.say(f"{more} more have variants such as +me; --configmap lists all.", 2, "dim")
    evidence = family.evidence.get("placements", "unknown")
    screen.say(f"Evidence for the placements: {evidence}. A node's driver outranks it.", 2, "dim")


def _rows(grid: Grid, profile: str) -> Iterator[Layout]:
    """A profile's placements, with those that overlap on further rows."""
    left = grid.placements(profile)
    while left:
        row: Layout = frozenset()
        for place in left:
            if not grid.in_way(place, row):
                row |= {place}
        left = [place for place in left if place not in row]
        yield row


def _line(grid: Grid, layout: Layout) -> Text:
    return bar(grid, dict.fromkeys(layout, Note("", "green")))[0]
