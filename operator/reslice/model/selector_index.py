"""Finds the selectors that match some labels, without trying each."""

from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

from reslice.model.selectors import Selector, selects

_T = TypeVar("_T")


class SelectorIndex(Generic[_T]):
    """Items that each have a selector, filed under the values of its first `In` requirement."""

    def __init__(self, items: Iterable[_T], selector_of: Callable[[_T], Selector]) -> None:
        self._items = [(item, selector_of(item)) for item in items]
        self._by_label: dict[str, dict[str, list[int]]] = {}
        self._unfiled: list[int] = []
        for at, (_, selector) in enumerate(self._items):
            if first := next((r for r in selector if r.operator == "In"), None):
                for value in set(first.values):
                    self._by_label.setdefault(first.key, {}).setdefault(value, []).append(at)
            else:
                self._unfiled.append(at)

    def selecting(self, labels: Mapping[str, str]) -> list[_T]:
        """Returns the items whose selectors match, in the order in which they were given."""
        positions = self._unfiled.copy()
        for key in self._by_label.keys() & labels.keys():
            positions += self._by_label[key].get(labels[key], ())
        entries = (self._items[at] for at in sorted(positions))
        return [item for item, selector in entries if selects(selector, labels)]
