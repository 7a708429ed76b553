"""A dictionary that computes what it lacks."""

from collections.abc import Callable
from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")
_MOST_ENTRIES = 1 << 15


class Memo(dict[_K, _V]):
    """For hot loops: a hit is a plain look-up, a third of the cost of a cached call."""

    __slots__ = ("_compute",)

    def __init__(self, compute: Callable[[_K], _V]) -> None:
        self._compute = compute

    def __missing__(self, key: _K) -> _V:
        if len(self) >= _MOST_ENTRIES:
            self.clear()
        value = self[key] = self._compute(key)
        return value
