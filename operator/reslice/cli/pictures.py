"""Draws a node's GPUs, one cell for each slot."""

from collections.abc import Iterator, Mapping

from rich.text import Text

from reslice.model.annotations import State
from reslice.model.layouts import WHOLE, Grid, Instance, in_order
from reslice.model.nodes import Node

WIDTH = 72
"""Divides evenly among 4, 8 or 12 slots."""


def picture(node: Node) -> Text:
    lines = []
    for gpu in node.status.gpus:
        states, holders = (d.get(gpu.index, {}) for d in (node.status.states, node.status.holders))
        top, bottom = Text("  "), Text("  ")
        for instance, width in _cells(gpu.grid or Grid(), states):
            if instance is None:
                texts, style = ("·", ""), "dim"
            else:
                note = holders.get(instance, states[instance]).rpartition("/")[2]
                texts = instance.profile, note
                style = "green" if states[instance] == State.USED else "yellow"
            for line, text in zip((top, bottom), texts, strict=True):
                line.append("│", "dim").append(text[: width - 1].center(width - 1), style)
        title = Text(f"  {node.name}, GPU {gpu.index}: {gpu.model}", "dim")
        lines += [title, top.append("│", "dim"), bottom.append("│", "dim")]
    return Text("\n").join(lines)


def _cells(grid: Grid, states: Mapping[Instance, str]) -> Iterator[tuple[Instance | None, int]]:
    if WHOLE in states or not grid.width:
        yield (WHOLE if WHOLE in states else None), WIDTH
        return
    unit, slot = WIDTH // grid.width, 0
    for instance in in_order(states):
        yield from [(None, unit)] * (instance.start - slot)
        size = grid.by_name[instance.profile].size
        yield instance, unit * size
        slot = instance.start + size
    yield from [(None, unit)] * (grid.width - slot)
