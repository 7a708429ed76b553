"""What a filter has against a set of nodes."""

from collections.abc import Callable
from typing import NamedTuple


class Objection(NamedTuple):
    filter: str
    """A short label for a tally."""
    nodes: int
    describe: Callable[[int], str]
    """For the position of one of `nodes`, the clause that follows its name."""


def saying(text: str) -> Callable[[int], str]:
    return lambda _: text
