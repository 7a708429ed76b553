"""A set of nodes is one integer, in which bit i stands for the node at position i."""

from collections.abc import Iterable, Iterator, Sequence


def members(nodes: int) -> Iterator[int]:
    """Their positions, lowest first."""
    while nodes:
        lowest = nodes & -nodes
        yield lowest.bit_length() - 1
        nodes ^= lowest


def set_of(included: Sequence[bool]) -> int:
    return int("".join(["01"[flag] for flag in reversed(included)]) or "0", 2)


def union(sets: Iterable[int]) -> int:
    nodes = 0
    for more in sets:
        nodes |= more
    return nodes
