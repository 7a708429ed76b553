"""The decisions of which a plan consists."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from reslice.model.assignments import Assignment
from reslice.model.layouts import WHOLE, Layout, Slice, in_order
from reslice.model.neighbours import PodGroup
from reslice.model.placer import ShareGrant
from reslice.model.pods import Pod
from reslice.model.reasons import Reason
from reslice.model.text import counted, listed


@dataclass(frozen=True, slots=True)
class Waiting:
    """A pod without a place, and why."""

    pod: Pod
    reason: Reason
    message: str
    is_ours: bool = True
    """False if it may well be waiting for another device plugin, so that it gets no Event."""


@dataclass(frozen=True, slots=True)
class Placement:
    """The devices that a pod is about to get."""

    pod: Pod
    node: str
    slices: tuple[Slice, ...]
    carving: bool
    """Some of the slices do not exist yet."""
    trouble: str | None = None
    """Why they are late, if the agent says."""
    shares: tuple[ShareGrant, ...] = ()
    """Where it gets only part of a device in `slices`, or gets it under another name."""
    cleared: bool = False
    """Pods were evicted for it, whose replacements want the same slices."""

    @property
    def devices(self) -> str:
        return devices_text(self.slices, self.shares)


def devices_text(slices: Iterable[Slice], grants: Iterable[ShareGrant] = ()) -> str:
    shares = {p.place: f"{counted(p.shares, 'share')} of " for p in grants if not p.spare}
    return listed(
        shares.get(piece, "") + (f"GPU {piece.gpu}" if piece.instance == WHOLE else str(piece))
        for piece in slices
    )


@dataclass(frozen=True, slots=True)
class Hold:
    """Space that is kept clear for a pod while the pods in it end, or are evicted."""

    pod: Pod
    node: str
    slices: tuple[Slice, ...]
    until: int
    slots: Mapping[int, int]
    """By GPU, the slots that no other pod gets, as bits."""
    victims: tuple[str, ...] = ()
    """The UIDs of the pods that are evicted for it."""


class Unplaced(Enum):
    NO_ROOM = auto()
    """The plan's explanation works out why."""
    UNTRIED = auto()
    """The pod is new, and the scheduler may yet find it a slice that exists."""


Outcome = Placement | Hold | Waiting | Unplaced
"""What a plan has for one pod. It is `Waiting` where the cause is not a lack of room."""


class Victim(NamedTuple):
    pod: Pod
    slices: tuple[Slice, ...]
    moved: bool
    """Its replacement has a place. Otherwise it goes for its lower priority."""


@dataclass(frozen=True, slots=True)
class Eviction:
    """A set of pods that go, so that one pod gets these slices."""

    pod: Pod
    node: str
    slices: tuple[Slice, ...]
    victims: tuple[Victim, ...]
    """Those that still exist, terminating or not."""
    due: bool = False
    """The hold is stored and the victims' slices drain, so the time to evict has come."""
    holdup: str | None = None
    """Why the set is not carried on with for now."""

    @property
    def remaining(self) -> list[Victim]:
        return [victim for victim in self.victims if not victim.pod.terminating]


class GangOutcome(NamedTuple):
    """What a plan has for a gang. Its pods may be expected ones."""

    key: str
    """For the plan's explanation."""
    group: PodGroup
    pods: tuple[Pod, ...]
    placements: tuple[Placement, ...]
    holds: tuple[Hold, ...]

    @property
    def expected(self) -> int:
        return sum(pod.is_expected for pod in self.pods)


@dataclass(frozen=True, slots=True)
class Release:
    """Our gate is to be removed from a pod, or its assignment corrected or given up."""

    pod: Pod
    cause: str
    node: str | None = None
    """Where it has a place."""
    assignment: Assignment | None = None
    pins: bool = False
    """It may run on no other node."""
    evicts: bool = False
    """Only a new pod could run in its place."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """Why one node has no place for a pod. Unlike an Event, it names pods of any namespace."""

    node: str
    reason: Reason
    text: str
    """Follows the node's name."""
    blockers: tuple[tuple[Slice, str | None], ...]
    """The fewest slices that are in the way, each with its pod."""
    remedy: str


@dataclass(frozen=True, slots=True)
class Change:
    node: str
    gpu: int
    create: Layout
    destroy: Layout

    def __str__(self) -> str:
        steps = [
            f"{verb} {listed(in_order(layout))}"
            for verb, layout in (("remove", self.destroy), ("create", self.create))
            if layout
        ]
        text = "; ".join(steps).replace("remove whole", "turn MIG on")
        text = text.replace("create whole", "turn MIG off")
        return f"{self.node} GPU {self.gpu}: {text}"
