"""Whether the victims' slices are off offer. Only the node's counts can tell.

The agent cannot drain the slice of a pod that is terminating, so this comes before any eviction.
"""

from collections.abc import Collection, Set
from enum import Enum, auto

from reslice.model.annotations import State
from reslice.model.layouts import WHOLE, Slice
from reslice.model.nodes import Node
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.progress import in_flight


class Drain(Enum):
    PENDING = auto()
    LIKELY = auto()
    """The count is too high, but by no more than the slices that the agent cannot drain."""
    UNCHANGED = auto()
    """The count is too high, but by no more than the slices that are being carved."""
    DONE = auto()


def drain_of(node: NodeInfo, theirs: Collection[Slice]) -> Drain:
    stored, resources = node.observed.node, {piece.instance.resource for piece in theirs}
    is_asked = all(instance in stored.spec.drains.get(gpu, ()) for gpu, instance in theirs)
    if not is_asked or _will_pause(node, resources):
        return Drain.PENDING
    excess = {name: stored.allocatable.get(name, 0) - _on_offer(stored, name) for name in resources}
    if all(count <= 0 for count in excess.values()):
        return Drain.DONE
    gpus = {piece.gpu for piece in theirs}
    if all(count <= _undrainable(node, name, gpus) for name, count in excess.items()):
        return Drain.LIKELY
    if all(count <= _being_carved(stored, name) for name, count in excess.items()):
        return Drain.UNCHANGED
    return Drain.PENDING


def _will_pause(node: NodeInfo, resources: Set[str]) -> bool:
    """The agent pauses a resource's drains to destroy an idle slice of it, and for nothing else."""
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


def _on_offer(stored: Node, resource: str) -> int:
    """What the agent advertises once it has drained all that it is asked to."""
    count = 0
    for gpu, states in stored.status.states.items():
        tallies, draining = stored.status.shares.get(gpu, {}), stored.spec.drains.get(gpu, ())
        for instance, state in states.items():
            if tally := tallies.get(instance):
                count += tally.total * (tally.resource == resource)
            elif instance.resource == resource and state in (State.FREE, State.USED):
                # Only a device in use can drain, and an idle whole GPU is never destroyed.
                count += instance not in draining or (instance == WHOLE and state == State.FREE)
    return count


def _undrainable(node: NodeInfo, resource: str, ours: Set[int]) -> int:
    """In another pod's hold, with a holder that is terminating or unknown."""
    observed, status = node.observed, node.observed.node.status
    staying = {pod.key for pod in observed.bound if not pod.terminating}
    return sum(
        instance.resource == resource
        and status.states.get(gpu, {}).get(instance) == State.USED
        and status.holders.get(gpu, {}).get(instance) not in staying
        for gpu, instances in observed.node.spec.drains.items()
        if gpu not in ours
        for instance in instances
    )


def _being_carved(stored: Node, resource: str) -> int:
    """The agent advertises a new slice before it reports it."""
    return sum(
        instance.resource == resource
        and stored.status.states.get(gpu, {}).get(instance, State.INCOMPLETE) == State.INCOMPLETE
        for gpu, layout in stored.spec.layouts.items()
        if in_flight(stored)
        for instance in layout
    )
