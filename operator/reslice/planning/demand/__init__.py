"""What asks for devices.

`pods.py` makes an entry of each waiting pod, and `queue.py` keeps them in turn. The idle slices of
`warm.py` need no entry, since each node is judged for them alone.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from reslice.model.pods import Pod
from reslice.model.requests import MemoryRequest
from reslice.planning.gpus.fitting import compute_of

SENIORITY_SECONDS = 1200
"""The age that each compute slice counts as. Large pods fit in fewer places, so they go first."""
MOST_SENIORITY = 8 * SENIORITY_SECONDS
"""It bounds for how long younger pods can go ahead of a small one."""
ORDERED_SENIORITY = 1.5
"""Behind the gate nobody jumps the queue, so large pods can be given so much more of a lead."""

Turn = tuple[int, float, str, str]
"""The least goes first."""


class Demand:
    """The devices that an entry wants. Equal ones are one object, so each is judged only once."""

    __slots__ = ("compute", "count", "memory_request", "wanted")

    def __init__(
        self, wanted: tuple[tuple[str, int], ...], memory_request: MemoryRequest | None
    ) -> None:
        self.wanted: Mapping[str, int] = dict(wanted)
        """By profile, `whole`, or the name of a shared resource."""
        self.memory_request = memory_request
        """Rounded, so that requests which every node treats alike share one demand."""
        self.compute = compute_of(self.wanted)
        self.count = sum(self.wanted.values())


_interned = lru_cache(maxsize=1 << 14)(Demand)


def demand_for(wanted: Mapping[str, int], memory_request: MemoryRequest | None = None) -> Demand:
    return _interned(tuple(sorted(wanted.items())), memory_request)


class Entry(NamedTuple):
    """A unit of demand, which is placed whole or not at all, on one node."""

    turn: Turn
    key: str
    """The UID by which outcomes, reservations and retries name it."""
    pod: Pod
    """What the scheduler's filters judge. Its `slices` include its shares."""
    demand: Demand
    is_ordered: bool
    """It may run under a policy with `ordered: true`, and so goes by that strategy."""


def turn_of(pod: Pod, is_ordered: bool) -> Turn:
    seniority: float = min(SENIORITY_SECONDS * compute_of(pod.slices), MOST_SENIORITY)
    if is_ordered:
        seniority *= ORDERED_SENIORITY
    return -pod.priority, pod.created - seniority, pod.key, pod.uid
