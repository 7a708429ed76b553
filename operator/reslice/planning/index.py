"""The managed nodes during one plan, grouped so that no question about them takes a scan.

A set of nodes is an integer, in which bit i stands for the node at position i.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, Generic, Self, TypeVar

from reslice.planning.bitsets import NodeMask, members
from reslice.planning.filters.changes import replaced
from reslice.planning.nodes.nodeinfo import NodeInfo

_K = TypeVar("_K", bound=Hashable)
_Q = TypeVar("_Q", bound=Hashable)
_MOST_GROUPINGS = 512
_UNSEEN: Any = object()


class Grouping(Generic[_K]):
    """The nodes by the value of one pure function. Only a node that has changed is judged again."""

    def __init__(self, key: Callable[..., _K], arguments: tuple[Hashable, ...]) -> None:
        self._key, self._arguments = key, arguments
        self._judged: list[object] = []
        self.values: list[_K] = []
        """By position."""
        self._groups: dict[_K, int] = {}
        self._changes: list[int] | None = None
        self._read = 0
        self.is_used = False

    def of(self, nodes: Sequence[object], changes: list[int]) -> Mapping[_K, int]:
        """`changes` is a growing list of the positions at which `nodes` was changed."""
        if changes is not self._changes:
            if len(nodes) != len(self._judged):
                self._judged, self.values = [None] * len(nodes), [_UNSEEN] * len(nodes)
                self._groups = {}
            self._judge(nodes, replaced(nodes, self._judged))
            self._changes, self._read, self.is_used = changes, len(changes), True
        elif self._read < len(changes):
            self._judge(nodes, changes[self._read :])
            self._read = len(changes)
        return self._groups

    def _judge(self, nodes: Sequence[object], positions: Iterable[int]) -> None:
        key, arguments, groups = self._key, self._arguments, self._groups
        judged, values = self._judged, self.values
        for position in positions:
            if (node := nodes[position]) is judged[position]:
                continue
            old, new = values[position], key(node, *arguments)
            judged[position], values[position] = node, new
            if new != old:
                groups[new] = groups.get(new, 0) | (bit := 1 << position)
                if old is not _UNSEEN and (rest := groups.pop(old) ^ bit):
                    groups[old] = rest


class Groupings(dict[tuple[Any, ...], Grouping[Any]]):
    """By function and arguments. They last from plan to plan, and serve one thread at a time."""

    def __missing__(self, key: tuple[Any, ...]) -> Grouping[Any]:
        if len(self) >= _MOST_GROUPINGS:
            del self[next(iter(self))]
        grouping = self[key] = Grouping(key[0], key[1:])
        return grouping

    def recently_used(self) -> "Groupings":
        """Returns those that were used since the last call. Another thread may be adding some."""
        used = Groupings({key: it for key, it in self.copy().items() if it.is_used})
        for grouping in used.values():
            grouping.is_used = False
        return used


class NodeIndex:
    def __init__(
        self, nodes: Iterable[NodeInfo], positions: Mapping[str, int], groupings: Groupings
    ) -> None:
        self._nodes, self._positions, self._groupings = list(nodes), positions, groupings
        self._changes: list[int] = []
        self._replaced: list[NodeInfo] = []

    @property
    def names(self) -> Iterable[str]:
        return self._positions

    def __len__(self) -> int:
        return len(self._nodes)

    def __iter__(self) -> Iterator[NodeInfo]:
        return iter(self._nodes)

    def __getitem__(self, name: str) -> NodeInfo:
        return self._nodes[self._positions[name]]

    def get(self, name: str | None) -> NodeInfo | None:
        position = self._positions.get(name or "")
        return None if position is None else self._nodes[position]

    def at(self, position: int) -> NodeInfo:
        return self._nodes[position]

    def among(self, nodes: NodeMask) -> Iterator[NodeInfo]:
        return map(self._nodes.__getitem__, members(nodes))

    def put(self, node: NodeInfo) -> None:
        self._replaced.append(self._nodes[node.position])
        self._nodes[node.position] = node
        self._changes.append(node.position)

    @property
    def mark(self) -> int:
        return len(self._replaced)

    def revert(self, mark: int) -> None:
        """Takes back each `put` since `mark` was read."""
        while len(self._replaced) > mark:
            node = self._replaced.pop()
            self._nodes[node.position] = node
            self._changes.append(node.position)

    def fork(self, groupings: Groupings | None = None) -> Self:
        """Returns a copy for a trial. One for another thread needs `groupings` of its own."""
        other = copy(self)
        other._nodes, other._changes, other._replaced = self._nodes.copy(), [], []
        other._groupings = self._groupings if groupings is None else groupings
        return other

    def by(self, key: Callable[..., _K], *arguments: Hashable) -> Mapping[_K, int]:
        """Returns the nodes by `key(node, *arguments)`. It is valid until the next change."""
        return self._groupings[key, *arguments].of(self._nodes, self._changes)

    def by_answer(
        self, oracle: Callable[..., Callable[[_Q], _K]], subject: Hashable, question: _Q
    ) -> Mapping[_K, int]:
        """Groups the nodes by `oracle(node, subject)(question)`. All questions share the oracle."""
        oracles = self._groupings[oracle, subject]
        oracles.of(self._nodes, self._changes)
        return self._groupings[_ask, question, oracle, subject].of(oracles.values, self._changes)

    def where(self, key: Callable[..., bool], *arguments: Hashable) -> NodeMask:
        return self.by(key, *arguments).get(True, 0)

    def ascending(
        self, nodes: NodeMask, key: Callable[..., Any], *arguments: Hashable
    ) -> Iterator[NodeInfo]:
        """Yields `nodes` by their key, and then by name."""
        groups = self.by(key, *arguments)
        for value in sorted(groups):
            if found := groups[value] & nodes:
                yield from self.among(found)


def _ask(oracle: Callable[[_Q], _K], question: _Q, *_: Hashable) -> _K:
    return oracle(question)


def mask_of(nodes: Iterable[NodeInfo]) -> NodeMask:
    return sum(1 << node.position for node in nodes)
