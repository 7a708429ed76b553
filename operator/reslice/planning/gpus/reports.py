"""What one GPU's status amounts to. Thousands of GPUs share each answer."""

from functools import lru_cache
from typing import NamedTuple

from reslice.model.annotations import State
from reslice.model.layouts import WHOLE, Grid, Instance, Layout
from reslice.model.tables import Table
from reslice.planning.gpus.gpuinfo import NOTHING_FAILING, PLAIN, GpuInfo, gpu_info
from reslice.planning.gpus.rules import Rules, rules_for


class Rulebook:
    """The rules for each GPU under one table. Hashing a grid for every GPU would be slow."""

    def __init__(self, table: Table | None) -> None:
        self.table = table
        self._known: dict[tuple[str, int], tuple[Grid, Rules]] = {}

    def rules(self, model: str, grid: Grid) -> Rules:
        key = model, id(grid)
        if key not in self._known:
            geometries = self.table.for_model(model) if self.table else None
            self._known[key] = grid, rules_for(grid, geometries)  # The grid keeps its ID in use.
        return self._known[key][1]


class Report(NamedTuple):
    """What one `status-gpu` annotation amounts to."""

    layout: Layout
    used: Layout
    half_made: Layout
    flaw: str | None
    at_rest: GpuInfo | None
    """The GPU, if it is in MIG mode and nothing else bears on it."""


@lru_cache(maxsize=1 << 15)
def report_of(rules: Rules, states: tuple[tuple[Instance, str], ...]) -> Report:
    layout = frozenset(instance for instance, _ in states)
    used = frozenset(i for i, state in states if state not in (State.FREE, State.INCOMPLETE))
    half_made = frozenset(i for i, state in states if state == State.INCOMPLETE)
    in_mig_mode = WHOLE not in layout
    flaw = (
        rules.grid.flaw(layout) if in_mig_mode and not rules.without_table.allows(layout) else None
    )
    at_rest = (
        gpu_info(rules, used, layout - used, True, False, 0, NOTHING_FAILING, PLAIN)
        if in_mig_mode and not flaw
        else None
    )
    return Report(layout, used, half_made, flaw, at_rest)
