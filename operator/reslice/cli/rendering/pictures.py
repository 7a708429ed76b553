"""Draws a node's GPUs, one cell for each slot."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from rich.text import Text

from reslice.model.annotations import State
from reslice.model.layouts import WHOLE, Grid, Instance, in_order
from reslice.model.nodes import Node

WIDTH = 72
"""Divides evenly among 4, 8 or 12 slots."""


class Note(NamedTuple):
    text: str
    style: str


def picture(node: Node) -> Text:
    lines = []
    for gpu in node.status.gpus:
        title = Text(f"  {node.name}, GPU {gpu.index}: {gpu.model}", "dim")
        lines += [title, *bar(gpu.grid or Grid(), notes_of(node, gpu.index))]
    return Text("\n").join(lines)


def notes_of(node: Node, gpu: int) -> dict[Instance, Note]:
    holders, states = node.status.holders.get(gpu, {}), node.status.states.get(gpu, {})
    return {instance: _note(state, holders.get(instance, "")) for instance, state in states.items()}


def _note(state: str, holder: str) -> Note:
    """The holder, or else the state. A fault comes first, as a narrow cell cuts the rest off."""
    name = holder.rpartition("/")[2]
    if state == State.FAULTY:
        return Note(f"{state} {name}".strip(), "bold magenta")
    return Note(name or state, "green" if state == State.USED else "yellow")


def bar(grid: Grid, notes: Mapping[Instance, Note], label: str = "  ") -> tuple[Text, Text]:
    """One GPU in two lines: the profiles, and a note under each."""
    top, bottom = Text(label), Text(" " * len(label))
    for instance, width in _cells(grid, notes):
        note = notes[instance] if instance else Note("", "dim")
        for line, text in ((top, instance.profile if instance else "·"), (bottom, note.text)):
            line.append("│", "dim").append(text[: width - 1].center(width - 1), note.style)
    return top.append("│", "dim"), bottom.append("│", "dim")


def cut_notes(grid: Grid, notes: Mapping[Instance, Note]) -> list[Instance]:
    """Those that `bar` cannot show in full."""
    return [i for i, width in _cells(grid, notes) if i and len(notes[i].text) >= width]


def _cells(grid: Grid, layout: Collection[Instance]) -> Iterator[tuple[Instance | None, int]]:
    if WHOLE in layout or not grid.width:
        yield (WHOLE if WHOLE in layout else None), WIDTH
        return
    unit, slot = WIDTH // grid.width, 0
    for instance in in_order(layout):
        yield from [(None, unit)] * (instance.start - slot)
        size = grid.by_name[instance.profile].size
        yield instance, unit * size
        slot = instance.start + size
    yield from [(None, unit)] * (grid.width - slot)
