"""What asks for devices.

`pods.py` makes an entry of each waiting pod, and `queue.py` keeps them in turn. Before that,
`claims.py` has given each pod the devices that its ResourceClaims want. `gangs.py` joins the pods
that must start together, those of `expected.py` among them, which have yet to be made. The idle
slices of `warm.py` need no entry, since each node is judged for them alone.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from reslice.model.dra.selections import Selection
from reslice.model.neighbours.objects import PodGroup, Together
from reslice.model.pods import Pod, Restriction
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

    __slots__ = ("compute", "count", "memory_request", "restriction", "selection", "wanted")

    def __init__(
        self, wanted: tuple[tuple[str, int], ...], restriction: Restriction | None
    ) -> None:
        self.wanted: Mapping[str, int] = dict(wanted)
        """By profile, `whole`, or the name of a shared resource."""
        self.restriction = restriction
        self.selection = restriction if isinstance(restriction, Selection) else None
        self.memory_request = restriction if isinstance(restriction, MemoryRequest) else None
        """Rounded, so that requests which every node treats alike share one demand."""
        self.compute = compute_of(self.wanted)
        self.count = sum(self.wanted.values())


_interned = lru_cache(maxsize=1 << 14)(Demand)


def demand_for(wanted: Mapping[str, int], restriction: Restriction | None = None) -> Demand:
    return _interned(tuple(sorted(wanted.items())), restriction)


@dataclass(frozen=True, eq=False)
class Gang:
    """The pods of a group that need devices, and must get them at once."""

    group: PodGroup
    pods: tuple[Pod, ...]
    """Its minimum, less the pods that are bound, in the order in which they are placed."""
    together: Mapping[str, tuple[Together, ...]]
    """By UID, for each of those."""
    extras: tuple[Pod, ...]
    """The waiting pods beyond its minimum."""
    bound: int
    missing: int
    """How many pods of its minimum neither exist nor are known from a template."""
    gathers_until: float

    def __str__(self) -> str:
        return f"{self.group.id.system} {self.group.id.name}"

    @cached_property
    def key(self) -> str:
        return self.pods[0].uid

    @cached_property
    def created(self) -> float:
        return min([pod.created for pod in self.pods])

    @cached_property
    def compute(self) -> int:
        return sum([compute_of(pod.slices) for pod in self.pods])

    @cached_property
    def turn(self) -> Turn:
        first = self.pods[0]
        age = self.created - min(SENIORITY_SECONDS * self.compute, MOST_SENIORITY)
        return -min([pod.priority for pod in self.pods]), age, first.key, first.uid

    @property
    def shared_domains(self) -> list[Together]:
        """What all of its pods must have in common."""
        first = self.together[self.key]
        return [it for it in first if all(it in other for other in self.together.values())]


class Entry(NamedTuple):
    """A unit of demand, which is placed whole or not at all: one pod, or a gang."""

    turn: Turn
    key: str
    """The UID by which outcomes, reservations and retries name it."""
    pod: Pod
    """What the scheduler's filters judge. Its `slices` include its shares."""
    demand: Demand
    is_ordered: bool
    """It may run under a policy with `ordered: true`, and so goes by that strategy."""
    gang: Gang | None = None
    """The other fields are then of its first pod, but for the turn. Each pod has an entry too."""

    @property
    def priority(self) -> int:
        return -self.turn[0]


def turn_of(pod: Pod, is_ordered: bool) -> Turn:
    seniority: float = min(SENIORITY_SECONDS * compute_of(pod.slices), MOST_SENIORITY)
    if is_ordered:
        seniority *= ORDERED_SENIORITY
    return -pod.priority, pod.created - seniority, pod.key, pod.uid
