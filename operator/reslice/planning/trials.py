"""Steps of a plan that can be taken back, as when the last pod of a gang turns out not to fit."""

from collections.abc import Callable
from typing import NamedTuple

from reslice.planning.decisions import Outcome
from reslice.planning.filters import Filters
from reslice.planning.scoring import Nodes


class Mark(NamedTuple):
    nodes: int
    filters: int
    outcomes: int
    others: int


class Trials:
    """Trials nest. `outcomes` may only be added to during one."""

    def __init__(self, nodes: Nodes, filters: Filters, outcomes: dict[str, Outcome]) -> None:
        self.nodes, self.filters, self._outcomes = nodes, filters, outcomes
        self._undoings: list[Callable[[], object]] = []

    def mark(self) -> Mark:
        return Mark(self.nodes.mark, self.filters.mark, len(self._outcomes), len(self._undoings))

    def revert(self, mark: Mark) -> None:
        self.nodes.revert(mark.nodes)
        self.filters.revert(mark.filters)
        while len(self._outcomes) > mark.outcomes:
            self._outcomes.popitem()
        while len(self._undoings) > mark.others:
            self._undoings.pop()()

    def on_revert(self, undo: Callable[[], object]) -> None:
        """For a change to anything else than the nodes, the filters and the outcomes."""
        self._undoings.append(undo)

    def attempt(self, steps: Callable[[], bool]) -> bool:
        """Keeps what the steps did only if they succeed."""
        mark = self.mark()
        if not (has_succeeded := steps()):
            self.revert(mark)
        return has_succeeded
