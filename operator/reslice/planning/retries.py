"""What one plan passes to the next, and only the running planner remembers.

Forgetting any of it costs a retry, never safety.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from reslice.model.backoff import Backoff
from reslice.model.constraints import Constraints
from reslice.model.device_status import Undone
from reslice.model.layouts import Layout
from reslice.model.reasons import Reason
from reslice.model.text import counted
from reslice.planning.bitsets import NodeMask
from reslice.planning.gpus.gpuinfo import NOTHING_FAILING, Failing

RETRY = {
    # Each retry carves a slice that the scheduler may again leave unused.
    Reason.SLICE_NOT_TAKEN: Backoff(first=2, factor=4, cap=6 * 3600),
    # The GPU failed, so the pod should start soon after the repair.
    Reason.CARVE_FAILED: Backoff(first=2, factor=4, cap=300),
}
LONGEST_PAUSE_OF_GANG = 300
"""A gang may be refused for its queue's quota, and nothing tells when that is over. It is also the
longest that a pod, which may be in an unknown gang, goes without a slice."""


@dataclass(frozen=True, slots=True)
class Attempts:
    """The reservations of one entry that have expired while it still waited."""

    count: int
    last_expiry: int
    reason: Reason
    cause: str
    """Of the last one, as a sentence."""
    declined_nodes: frozenset[str]
    """They had its slices, but the scheduler did not place the pod there."""
    failed_gpus: frozenset[tuple[str, int]]
    longest_pause: float = math.inf

    def __str__(self) -> str:
        return (
            f"{self.cause} That makes {counted(self.count, 'attempt')}; another follows after"
            f" {self.pause} s if there is a place to try."
        )

    @property
    def nodes(self) -> frozenset[str]:
        return self.declined_nodes | {name for name, _ in self.failed_gpus}

    @property
    def pause(self) -> int:
        return int(min(RETRY[self.reason].delay(self.count), self.longest_pause))

    @property
    def retry_at(self) -> int:
        return self.last_expiry + self.pause


class FailingSpec(NamedTuple):
    """The spec of a GPU that its agent is failing to carry out."""

    target: Layout
    left: Undone
    since: float
    explained: bool
    """The agent says that it has tried."""
    answer: str | None
    """The plan that the agent had answered when this began."""


@dataclass(frozen=True, slots=True)
class GpuFailures:
    """What has been failing on one GPU. `nodes/failures.py` keeps it up to date."""

    failing: Failing = NOTHING_FAILING
    until: float = 0
    """When `failing` is forgotten."""
    attempt: FailingSpec | None = None
    given_up: bool = False
    """The attempt has failed for too long to wait for."""


class Drained(NamedTuple):
    """Since when the slices of a set's victims have been off offer, as far as can be told."""

    since: float
    wait: float
    """The seconds after which that is believed. 0 if the agent has said so."""


class Shown(NamedTuple):
    """A pod whose gate was removed without a place, for an autoscaler to see."""

    uid: str
    since: float


@dataclass(frozen=True, slots=True)
class Autoscaling:
    nodes: NodeMask
    """How many are managed."""
    grown: float = -math.inf
    """When their number last rose."""
    shown: Mapping[Constraints, Shown] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class RetryState:
    entries: Mapping[str, Attempts] = field(default_factory=dict)
    gpus: Mapping[str, Mapping[int, GpuFailures]] = field(default_factory=dict)
    """By node and index."""
    lost_slices: Mapping[str, int] = field(default_factory=dict)
    """The pods whose reserved slice another pod took, with the nominations that each had had."""
    drained: Mapping[str, Drained] = field(default_factory=dict)
    """By the pod that the victims go for."""
    autoscaling: Autoscaling | None = None
    since: Mapping[Hashable, float] = field(default_factory=dict)
    """When each condition began that a plan is waiting out."""


NO_RETRIES = RetryState()
