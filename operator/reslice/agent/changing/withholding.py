"""Which devices exist, but must not be on offer."""

from collections import Counter
from collections.abc import Collection

from reslice.agent.hardware.devices import Job
from reslice.agent.state.node import NodeState
from reslice.agent.state.offers import Offers
from reslice.model.layouts import WHOLE, Slice
from reslice.model.nodes import Node


def withheld(node: Node, state: NodeState, imminent: Collection[Job], offers: Offers) -> set[Slice]:
    """These stay off offer if they are. Only the handover takes a device off."""
    doomed = {Slice(job.gpu, instance) for job in imminent for instance in job.destroy}
    withdrawn = {offer.place for offer in offers.values() if not offer.healthy}
    return (
        state.taken_unbeknown
        # Also if the spec has changed its mind since the job began.
        | state.being_destroyed
        | (draining(node) & (state.used | withdrawn))
        # Offering a drained slice between its pod's end and its own would hand it on after all.
        | (doomed & withdrawn)
        | _unannounced_switches(node, state, doomed)
        # CUDA may fail on a GPU that awaits a reset, and a pod on it would put the switch off.
        | {place for place in state.shapes if state.readings[place.gpu].switch_pending}
        # While a leaving placeholder has part of the memory, a large pod would be refused.
        | {place for place in state.parked if state.shapes[place].by_memory}
    )


def draining(node: Node) -> set[Slice]:
    drains = node.spec.drains
    return {Slice(gpu, instance) for gpu in drains for instance in drains[gpu]}


def _unannounced_switches(node: Node, state: NodeState, doomed: set[Slice]) -> set[Slice]:
    """Whole GPUs that the scheduler has not heard of and need not: they are going back to MIG.

    After a reboot, offering them would let a whole-GPU pod take the place of the node's slices.
    """
    switching = {place for place in doomed if place.instance == WHOLE}
    staying: Counter[str] = Counter()
    for place, shape in state.shapes.items():
        staying[shape.resource] += 0 if place in switching else shape.size
    names = {place: state.shapes[place].resource for place in switching}
    return {p for p, name in names.items() if node.allocatable.get(name, 0) <= staying[name]}
