"""Which nodes have enough of each resource left."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from reslice.model.profiles import MIG_PREFIX
from reslice.planning.filters.objections import Objection

_FIRST = ("pods", "cpu", "memory", "ephemeral-storage")
_REMEMBERED = 16
"""Each remembered answer is looked at in every change, so there must be few."""


class _Supply:
    """What every node has left of one resource.

    Digit d is the set of nodes whose amount has bit d set. So comparing all nodes with an amount
    takes one operation for each of its bits, however many different amounts pods ask for.
    """

    def __init__(self, left: list[int]) -> None:
        self.left = left
        self._all = (1 << len(left)) - 1
        self._in_digits = [amount if amount > 0 else 0 for amount in left]
        width = max(self._in_digits, default=0).bit_length()
        rows = {amount: f"{amount:0{width}b}" for amount in set(self._in_digits)}
        table = "".join(map(rows.__getitem__, reversed(self._in_digits)))
        self._digits = [int(table[column::width], 2) for column in reversed(range(width))]
        self._stale: set[int] = set()
        self._answers: dict[int, int] = {}

    def at_least(self, amount: int) -> int:
        nodes = self._answers.get(amount)
        if nodes is None:
            nodes = self._compare(amount)
            if len(self._answers) < _REMEMBERED:
                self._answers[amount] = nodes
        return nodes

    def take(self, position: int, amount: int) -> None:
        before = self.left[position]
        after = self.left[position] = before - amount
        self._stale.add(position)
        low, high = (after, before) if amount > 0 else (before, after)
        for asked in self._answers:
            if low < asked <= high:
                self._answers[asked] ^= 1 << position

    def _compare(self, amount: int) -> int:
        digits = self._digits
        while self._stale:
            position = self._stale.pop()
            node, now = 1 << position, max(self.left[position], 0)
            changed, self._in_digits[position] = self._in_digits[position] ^ now, now
            while changed:
                digit = changed.bit_length() - 1
                digits[digit] ^= node
                changed ^= 1 << digit
        if amount >> len(digits):
            return 0
        nodes, lowest = self._all, (amount & -amount).bit_length() - 1
        amount >>= lowest
        for digit in digits[lowest:]:
            nodes = nodes & digit if amount & 1 else nodes | digit
            amount >>= 1
        return nodes


class Resources(dict[str, _Supply | None]):
    """By name, each indexed on first use. MIG resources and `planned` ones are None."""

    def __init__(self, spare: Sequence[Mapping[str, int]], planned: Collection[str] = ()) -> None:
        self._spare, self._planned = spare, planned

    def __missing__(self, resource: str) -> _Supply | None:
        self[resource] = (
            None
            if resource.startswith(MIG_PREFIX) or resource in self._planned
            else _Supply([node.get(resource, 0) for node in self._spare])
        )
        return self[resource]

    def narrow(self, nodes: int, requests: Mapping[str, int]) -> int:
        for resource, amount in requests.items():
            if supply := self[resource]:
                nodes &= supply.at_least(amount)
        return nodes

    def lacking(self, position: int, requests: Mapping[str, int]) -> Iterator[tuple[str, int]]:
        for resource, amount in requests.items():
            if (supply := self[resource]) and amount > supply.left[position]:
                yield resource, amount - supply.left[position]

    def take(self, position: int, requests: Mapping[str, int], times: int) -> None:
        for resource, amount in requests.items():
            if supply := self[resource]:
                supply.take(position, amount * times)

    def objections(self, requests: Mapping[str, int]) -> Iterator[Objection]:
        for resource in dict.fromkeys((*_FIRST, *requests)):
            if resource in requests and (supply := self[resource]):
                amount = requests[resource]
                describe = partial(_shortage, resource, amount, supply.left)
                yield Objection(resource, ~supply.at_least(amount), describe)


def _shortage(resource: str, amount: int, left: Sequence[int], position: int) -> str:
    if resource == "pods":
        return "has reached its limit of pods: 0 left, 1 needed"
    has, needs = _shown(resource, max(left[position], 0)), _shown(resource, amount)
    return f"has too little {resource}: {has} left, {needs} needed"


def _shown(resource: str, amount: int) -> str:
    if resource == "cpu":
        return f"{amount}m"
    return f"{amount >> 20}Mi" if resource in ("memory", "ephemeral-storage") else str(amount)
