"""What one plan passes to the next, and only the running planner remembers.

Forgetting any of it costs a retry, never safety.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reslice.model.constraints import Constraints
from reslice.model.layouts import Layout
from reslice.model.reasons import Reason
from reslice.planning.gpus.spaces import NO_JAMS, Jams


@dataclass(frozen=True, slots=True)
class Lapses:
    """A pod's lapsed reservations."""

    count: int
    last_expiry: int
    reason: Reason
    message: str
    declined_nodes: frozenset[str]
    failed_gpus: frozenset[tuple[str, int]]


@dataclass(frozen=True, slots=True)
class Theft:
    """Another pod took a slice that was reserved for this one."""

    nominations: int
    """How many it had had by then."""


def theft_key(uid: str) -> str:
    return f"theft/{uid}"


class Attempt(NamedTuple):
    """A spec that an agent is failing to carry out."""

    target: Layout
    left: Jams
    """What is still to do."""
    since: float
    explained: bool
    """The agent names an error."""
    answer: str | None
    """The plan that the agent had answered when this began."""


@dataclass(frozen=True, slots=True)
class GpuFailures:
    """What has been failing on one GPU. `nodes/jams.py` keeps it up to date."""

    node: str
    gpu: int
    jams: Jams = NO_JAMS
    until: float = 0
    """When the jams are forgotten."""
    attempt: Attempt | None = None
    given_up: bool = False
    """The attempt has failed for too long to wait for."""


class Scout(NamedTuple):
    """A pod that was released without a place, for an autoscaler to see."""

    uid: str
    sent: float


@dataclass(frozen=True, slots=True)
class Scouting:
    nodes: int
    """How many are managed."""
    grown: float
    """When their number last rose."""
    scouts: Mapping[Constraints, Scout]


SCOUTING_KEY = "scouting"


@dataclass(frozen=True, slots=True)
class Drained:
    """The scheduler no longer counts the slices of a pod's victims."""

    since: float


Setback = Lapses | Theft | GpuFailures | Scouting | Drained
