"""What a pod takes from its node: the scheduler's NodeResourcesFit and NodePorts."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from reslice.model.constraints import ANY_ADDRESS, HostPort
from reslice.model.pods import Pod
from reslice.model.profiles import MIG_PREFIX
from reslice.planning.bitsets import NodeMask, union
from reslice.planning.filters.changes import EMPTY, Changes, PodChanges, Table, recounted, replaced
from reslice.planning.filters.nodesets import NodeSets, Rejection, saying

Spare = Sequence[Mapping[str, int]]
"""By position, a node's allocatable less its bound pods' requests."""
KnownDigits = dict[str, tuple[Spare, tuple[int, ...]]]
"""By resource, its digits and what they were made from. Any entry will do as a starting point."""

_FIRST = ("pods", "cpu", "memory", "ephemeral-storage")
_MOST_KNOWN = 64
_MOST_ANSWERS = 16
"""Each remembered answer is looked at in every change, so there must be few."""


class _Supply:
    """What every node has left of one resource.

    Digit d is the set of nodes whose amount has bit d set. So comparing all nodes with an amount
    takes a few operations for each digit, however many different amounts pods ask for.
    """

    def __init__(self, resource: str, spare: Spare, digits: list[int]) -> None:
        self._resource, self._spare, self._digits = resource, spare, digits
        self._taken: dict[int, int] = {}
        self._stale: dict[int, int] = {}
        """By position, the outdated amount that the digits still hold."""
        self._answers: dict[int, int] = {}

    def left(self, position: int) -> int:
        return self._spare[position].get(self._resource, 0) - self._taken.get(position, 0)

    def at_least(self, amount: int) -> int:
        nodes = self._answers.get(amount)
        if nodes is None:
            nodes = self._compare(amount)
            if len(self._answers) < _MOST_ANSWERS:
                self._answers[amount] = nodes
        return nodes

    def take(self, position: int, amount: int) -> None:
        taken = self._taken.get(position, 0)
        before = self._spare[position].get(self._resource, 0) - taken
        after = before - amount
        self._taken[position] = taken + amount
        self._stale.setdefault(position, before)
        low, high = (after, before) if amount > 0 else (before, after)
        for asked in self._answers:
            if low < asked <= high:
                self._answers[asked] ^= 1 << position

    def _compare(self, amount: int) -> int:
        digits = self._digits
        while self._stale:
            position, before = self._stale.popitem()
            _rewrite(digits, position, before, self.left(position))
        if amount >> len(digits):
            return 0
        everywhere = tied = (1 << len(self._spare)) - 1
        short = 0
        for bit in reversed(range(len(digits))):
            with_bit = tied & digits[bit]
            if amount >> bit & 1:
                short, tied = short | tied ^ with_bit, with_bit
            elif with_bit:
                tied ^= with_bit
            if not tied:
                break
        return everywhere ^ short

    def describe(self, amount: int, position: int) -> str:
        if self._resource == "pods":
            return "has reached its limit of pods: 0 left, 1 needed"
        has, needs = self._shown(max(self.left(position), 0)), self._shown(amount)
        return f"has too little {self._resource}: {has} left, {needs} needed"

    def _shown(self, amount: int) -> str:
        if self._resource in ("memory", "ephemeral-storage"):
            return f"{amount >> 20}Mi"
        return f"{amount}m" if self._resource == "cpu" else str(amount)


def _digits_of(amounts: list[int]) -> list[int]:
    width = max(0, *amounts).bit_length()
    rows = {amount: f"{max(amount, 0):0{width}b}" for amount in set(amounts)}
    table = "".join(map(rows.__getitem__, reversed(amounts)))
    return [int(table[column::width], 2) for column in reversed(range(width))]


def _rewrite(digits: list[int], position: int, before: int, after: int) -> None:
    """Change one node's amount in the digits, where a negative amount counts as none."""
    node, changed = 1 << position, max(before, 0) ^ max(after, 0)
    digits += [0] * (changed.bit_length() - len(digits))
    while changed:
        bit = changed.bit_length() - 1
        digits[bit] ^= node
        changed ^= 1 << bit


class NodeResourcesFit(dict[str, _Supply | None]):
    """By resource, each indexed on first use. MIG resources and `planned` ones are None."""

    def __init__(self, spare: Spare, planned: Collection[str], known: KnownDigits) -> None:
        self._spare, self._planned, self.known_digits = tuple(spare), planned, known

    def __missing__(self, resource: str) -> _Supply | None:
        is_planned = resource.startswith(MIG_PREFIX) or resource in self._planned
        supply = None if is_planned else _Supply(resource, self._spare, self._digits(resource))
        self[resource] = supply
        return supply

    @cached_property
    def _names(self) -> set[str]:
        return set[str]().union(*self._spare)

    def _digits(self, resource: str) -> list[int]:
        spare = self._spare
        old, old_digits = self.known_digits.get(resource, ((), ()))
        changed = list(replaced(old, spare))
        if len(old) == len(spare) and len(changed) <= len(spare) // 4:
            digits = list(old_digits)
            for at in changed:
                _rewrite(digits, at, old[at].get(resource, 0), spare[at].get(resource, 0))
        elif resource in self._names:
            digits = _digits_of([node.get(resource, 0) for node in spare])
        else:
            return []
        if len(self.known_digits) > _MOST_KNOWN:
            self.known_digits.clear()
        self.known_digits[resource] = spare, tuple(digits)
        return digits

    def narrow(self, nodes: NodeMask, requests: Mapping[str, int]) -> int:
        for resource, amount in requests.items():
            if not nodes:
                break
            if supply := self[resource]:
                nodes &= supply.at_least(amount)
        return nodes

    def lacking(self, position: int, requests: Mapping[str, int]) -> Iterator[tuple[str, int]]:
        for resource, amount in requests.items():
            if (supply := self[resource]) and amount > (left := supply.left(position)):
                yield resource, amount - left

    def take(self, position: int, requests: Mapping[str, int], times: int) -> None:
        for resource, amount in requests.items():
            if supply := self[resource]:
                supply.take(position, amount * times)

    def cap(self, position: int, resource: str, most: int) -> None:
        if (supply := self[resource]) and (excess := supply.left(position) - most) > 0:
            supply.take(position, excess)

    def rejections(self, requests: Mapping[str, int]) -> Iterator[Rejection]:
        for resource in dict.fromkeys((*_FIRST, *requests)):
            if resource in requests and (supply := self[resource]):
                amount = requests[resource]
                describe = partial(supply.describe, amount)
                yield Rejection(resource, ~supply.at_least(amount), describe)


_Port = tuple[int, str]
"""A number and a protocol."""


class PortUsers(NamedTuple):
    """Who has and who wants each host port. It lasts from plan to plan."""

    bound: Table[_Port, tuple[str, str]] = EMPTY
    """Each address with a node."""
    waiting: Table[_Port, tuple[str, str]] = EMPTY
    """Each address with a pod's UID."""

    def updated(self, pods: PodChanges) -> "PortUsers":
        return PortUsers(
            recounted(self.bound, _port_steps(pods.bound_involving_pods)),
            recounted(self.waiting, _port_steps(pods.waiting)),
        )


def _port_steps(pods: Changes[Pod]) -> Iterator[tuple[_Port, tuple[str, str], int]]:
    for pod, sign in pods.signed():
        for port in pod.constraints.ports:
            yield port[:2], (port.address, pod.node or pod.uid), sign


class NodePorts:
    """Which host ports are taken on which nodes, during one plan."""

    def __init__(self, candidates: NodeSets, users: PortUsers) -> None:
        self._candidates, self._users = candidates, users
        self._assumed: dict[_Port, dict[str, int]] = {}
        """For each address, a set of nodes."""

    def is_contested(self, pod: Pod) -> bool:
        """Whether another waiting pod wants one of the pod's ports."""
        return any(
            uid != pod.uid and _overlaps(port, address)
            for port in pod.constraints.ports
            for address, uid in self._users.waiting.get(port[:2], ())
        )

    def assume(self, pod: Pod, position: int) -> None:
        for port in pod.constraints.ports:
            taken = self._assumed.setdefault(port[:2], {})
            taken[port.address] = taken.get(port.address, 0) | 1 << position

    def forget(self, pod: Pod, position: int) -> None:
        for port in pod.constraints.ports:
            self._assumed[port[:2]][port.address] &= ~(1 << position)

    def without(self, gone: Sequence[Pod]) -> "NodePorts":
        """Returns the filter as it would be without these bound pods."""
        bound = recounted(self._users.bound, _port_steps(Changes(gone, ())))
        other = NodePorts(self._candidates, self._users._replace(bound=bound))
        other._assumed = self._assumed
        return other

    def hosts_of_rivals(self, pod: Pod) -> NodeMask:
        """Returns the nodes on which a bound pod has one of the pod's ports."""
        return union(map(self._taken_by_bound_pods, pod.constraints.ports))

    def rejections(self, pod: Pod) -> Iterator[Rejection]:
        for port in pod.constraints.ports:
            nodes = self._taken_by_bound_pods(port)
            if assumed := self._assumed.get(port[:2]):
                nodes |= union(assumed[address] for address in assumed if _overlaps(port, address))
            if nodes:
                text = f"has the host port {port.number}/{port.protocol} in use"
                yield Rejection("host port", nodes, saying(text))

    def _taken_by_bound_pods(self, port: HostPort) -> int:
        users, named = self._users.bound.get(port[:2]), self._candidates.named
        if not users:
            return 0
        return users.derived(
            (self._candidates.serial, port.address),
            lambda: union(named(node) for address, node in users if _overlaps(port, address)),
        )


def _overlaps(port: HostPort, address: str) -> bool:
    return port.address == address or ANY_ADDRESS in (port.address, address)
