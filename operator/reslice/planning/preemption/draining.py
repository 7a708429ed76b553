"""Whether the victims' slices are off offer.

The agent cannot drain the slice of a pod that is terminating, so this comes before any eviction.
"""

import math
from collections.abc import Collection, Set

from reslice.model.annotations import State
from reslice.model.device_status import devices_of
from reslice.model.layouts import Slice
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.progress import in_flight
from reslice.planning.retries import Drained

LEAST_WAIT_SECONDS = 2
"""An eviction is final, and the scheduler may be about to bind the pod, or to preempt for it."""


def drain_of(
    node: NodeInfo, theirs: Collection[Slice], before: Drained | None, now: float
) -> tuple[Drained | None, float]:
    """Returns what the next plan needs to know, and from when the victims may be evicted."""
    stored, resources = node.observed.node, {piece.instance.resource for piece in theirs}
    is_asked = all(instance in stored.spec.drains.get(gpu, ()) for gpu, instance in theirs)
    if not is_asked or (not node.observed.is_dra and _will_pause(node, resources)):
        return None, math.inf
    wait = devices_of(stored, node.observed.bound).drain_wait(theirs)
    if wait is None:
        return None, math.inf
    if wait == math.inf:
        return before, math.inf  # Or each carve on a busy node would restart the wait.
    since = min(before.since, now) if before and before.wait == wait else now
    return Drained(since, wait), since + max(wait, LEAST_WAIT_SECONDS)


def _will_pause(node: NodeInfo, resources: Set[str]) -> bool:
    """The agent pauses a resource's drains to destroy an idle slice of it, before it says so."""
    observed, stored = node.observed, node.observed.node
    for gpu, states in stored.status.states.items():
        doomed = (
            states.keys() - stored.spec.layouts.get(gpu, states) if in_flight(stored) else set()
        )
        if gpu in node.gpus and gpu not in observed.gpu_problems:
            doomed |= observed.gpus[gpu].layout - node.gpus[gpu].layout  # By this very plan.
        if any(i.resource in resources and states.get(i) == State.FREE for i in doomed):
            return True
    return False
