"""Why one node has no place for a request by memory and cores."""

from reslice.model.reasons import Reason
from reslice.model.requests import MemoryRequest
from reslice.model.text import counted, listed
from reslice.planning.decisions import devices_text
from reslice.planning.demand import Demand
from reslice.planning.explain.gpus_and_shares import shortage
from reslice.planning.explain.slices import Finding, Room, Words, held_for_another, plain_finding
from reslice.planning.nodes.choices import choice_on
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.sharing.grants import suits, why_no_device

SHOWN_DEVICES = 4


def misfit(room: Room, demand: Demand, request: MemoryRequest) -> Finding:
    node, gpus = room.node, room.node.observed.node.status.gpus
    if node.observed.outage:
        return shortage(room, demand)
    models = listed(sorted({gpu.model for gpu in gpus}))
    if not any(map(request.gpus.allows, gpus)):
        text = f"has {len(gpus)} x {models}, which the pod's annotations all exclude"
        return plain_finding(Reason.GPU_FILTERED, text, "select other GPU types or UUIDs")
    if room.holds and (choice := choice_on(room.without_holds, demand.wanted, request)):
        return held_for_another(node, choice.slices)
    narrowed = node._replace(gpus=node.gpus_for(request))
    if found := _crowded(narrowed, request):
        return found
    if not any(suits(request, gpu, node.pool) for gpu in gpus) or choice_on(
        narrowed, demand.wanted
    ):
        is_by_memory = any(container.shares > 1 for container in request.containers)
        lack = "not shared by memory" if is_by_memory else "too small"
        text = f"has {models}, where such a device is {lack}"
        return plain_finding(Reason.TOO_LARGE, text, "create the pod anew, to have it sized again")
    return shortage(Room(narrowed), demand)


def _crowded(node: NodeInfo, request: MemoryRequest) -> Finding | None:
    """Words what the shared devices say against the first container that finds too few."""
    crowding = why_no_device(node.gpus, node.pool, request)
    if crowding is None:
        return None
    needed, objections, large_enough = crowding
    if large_enough >= needed or any(gpu.carvable for gpu in node.gpus.values()):
        reason, remedy = Reason.FULL, "end pods that share them, or ask for less"
    else:
        reason, remedy = Reason.TOO_LARGE, "create the pod anew, or ask for less"

    def words() -> Words:
        against = [f"{devices_text([place])} {why}" for place, why in objections.items() if why]
        devices = counted(len(objections), "shared device")
        text = (
            f"has room on {len(objections) - len(against)} of {devices}, and the pod needs {needed}"
        )
        return Words(f"{text}: {listed(against, SHOWN_DEVICES, '; ')}" if against else text, remedy)

    return Finding(reason, words)
