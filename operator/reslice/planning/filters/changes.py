"""What has changed since the last plan, and tables that follow the changes.

An unchanged object is the very same object, so nothing here looks inside one. The last plan may
still be in use in another thread, so a table is never edited: a change copies what it touches.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress, count
from operator import is_not
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, TypeVar

from reslice.model.pods import Pod

_T = TypeVar("_T")
_K = TypeVar("_K")
_SHORT = 32
_MOST_DERIVED = 64

EMPTY: Mapping[Any, Any] = MappingProxyType({})


class Changes(NamedTuple, Generic[_T]):
    """An object that was modified is both removed and added."""

    removed: Sequence[_T]
    added: Sequence[_T]

    def signed(self) -> Iterator[tuple[_T, int]]:
        for each in self.removed:
            yield each, -1
        for each in self.added:
            yield each, 1


def replaced(old: Iterable[object], new: Iterable[object]) -> Iterator[int]:
    """The positions at which the two hold different objects."""
    return compress(count(), map(is_not, old, new))


def changes(old: Sequence[_T], new: Sequence[_T]) -> Changes[_T]:
    if len(old) > _SHORT and len(new) > _SHORT:  # Skipping a common head and tail is much faster.
        head = next(replaced(old, new), min(len(old), len(new)))
        old, new = old[head:], new[head:]
        tail = next(replaced(reversed(old), reversed(new)), min(len(old), len(new)))
        old, new = old[: len(old) - tail], new[: len(new) - tail]
    if old and new and (kept := set(map(id, old)).intersection(map(id, new))):
        old = [each for each in old if id(each) not in kept]
        new = [each for each in new if id(each) not in kept]
    return Changes(old, new)


def changed_keys(old: Mapping[_K, object], new: Mapping[_K, object]) -> list[_K]:
    """The keys under which the two hold different objects, or that only one of them has."""
    if old is new:
        return []
    keys = list(compress(new, map(is_not, new.values(), map(old.get, new))))
    if len(old) + len([key for key in keys if key not in old]) != len(new):
        keys += old.keys() - new.keys()
    return keys


class PodState(NamedTuple):
    """The pods that the filters know."""

    bound: Mapping[str, Sequence[Pod]]
    """By node."""
    waiting: Sequence[Pod]


NO_PODS = PodState(EMPTY, ())


class PodChanges:
    def __init__(self, before: PodState, now: PodState) -> None:
        self._before, self.now = before, now
        self.waiting = changes(before.waiting, now.waiting)
        self.nodes = changed_keys(before.bound, now.bound)
        """The nodes whose pods may have changed."""

    def from_nothing(self) -> "PodChanges":
        """The changes that fill an empty table."""
        return PodChanges(NO_PODS, self.now)

    def may_involve_pods(self) -> bool:
        """False only if no added pod has a host port, an affinity, an anti-affinity or a spread."""
        for pods in self.waiting.added, *map(self.now.bound.get, self.nodes):
            for pod in pods or ():
                if pod.constraints.involves_pods:
                    return True
        return False

    @cached_property
    def bound(self) -> Changes[Pod]:
        """Only the pods that count, by `is_on_node`."""
        removed: list[Pod] = []
        added: list[Pod] = []
        for node in self.nodes:
            on_node = changes(self._before.bound.get(node, ()), self.now.bound.get(node, ()))
            removed += filter(is_on_node, on_node.removed)
            added += filter(is_on_node, on_node.added)
        return Changes(removed, added)

    @cached_property
    def bound_involving_pods(self) -> Changes[Pod]:
        return Changes(*([p for p in pods if p.constraints.involves_pods] for pods in self.bound))


def is_on_node(pod: Pod) -> bool:
    """Whether a bound pod counts in the filters. A terminating pod does, except in a spread."""
    return bool(pod.node) and not (pod.finished or pod.placeholder)


class Counts(dict[_T, int]):
    """One row of a table: how often each value occurs."""

    __slots__ = ("_derived",)
    _derived: dict[Hashable, Any]

    def derived(self, key: Hashable, compute: Callable[[], _K]) -> _K:
        """`compute()`, remembered by all plans that share this row. `key` names its other input."""
        known = getattr(self, "_derived", None)
        if known is None or len(known) > _MOST_DERIVED:
            known = self._derived = {}
        if key not in known:
            known[key] = compute()
        value: _K = known[key]
        return value


Table = Mapping[_K, Counts[_T]]
"""No row is empty, and no count is zero."""


def recounted(table: Table[_K, _T], steps: Iterable[tuple[_K, _T, int]]) -> Table[_K, _T]:
    """The table after adding to the count of a value in a row, for each (row, value, amount)."""
    edited: dict[_K, Counts[_T]] = {}
    for key, value, amount in steps:
        row = edited.get(key)
        if row is None:
            row = edited[key] = Counts(table.get(key, ()))
        if total := row.get(value, 0) + amount:
            row[value] = total
        else:
            del row[value]
    # A pod whose status changed is removed and added. Its rows keep what was derived from them.
    edited = {key: row for key, row in edited.items() if row != table.get(key, {})}
    if not edited:
        return table
    updated = {**table, **edited}
    for key, row in edited.items():
        if not row:
            del updated[key]
    return updated
