"""A set of nodes is one integer, in which bit i stands for the node at position i."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

NodeMask: TypeAlias = int


def members(nodes: NodeMask) -> Iterator[int]:
    """Their positions, lowest first."""
    while nodes:
        lowest = nodes & -nodes
        yield lowest.bit_length() - 1
        nodes ^= lowest


def from_flags(included: Sequence[bool]) -> NodeMask:
    return int("".join(["01"[flag] for flag in reversed(included)]) or "0", 2)


def union(sets: Iterable[int]) -> int:
    nodes = 0
    for more in sets:
        nodes |= more
    return nodes
