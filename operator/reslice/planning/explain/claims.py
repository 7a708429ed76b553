"""Why one node has no place for the devices of a pod's claims."""

from reslice.model.dra.selections import Selection
from reslice.model.reasons import Reason
from reslice.model.text import listed
from reslice.planning.demand import Demand
from reslice.planning.explain.gpus_and_shares import shortage
from reslice.planning.explain.slices import Finding, Room, held_for_another, plain_finding
from reslice.planning.nodes.choices import choice_on, emptied
from reslice.planning.nodes.dra import takes


def misfit_of_claims(room: Room, demand: Demand, selection: Selection) -> Finding:
    node, stored, wanted = room.node, room.node.observed.node, demand.wanted
    if node.observed.outage:
        return shortage(room, demand)
    if not takes(stored, selection):
        return plain_finding(
            Reason.GPU_FILTERED, *_why_not_taken(bool(stored.status.dra), selection)
        )
    if room.holds and (choice := choice_on(room.without_holds, wanted, selection)):
        return held_for_another(node, choice.slices)
    if not choice_on(node, wanted):
        return shortage(room, demand)
    match = listed(selection.as_one_part.match)
    which = f"that its claims select{f' and that have one {match}' if match else ''}"
    if choice_on(emptied(node), wanted, selection):
        text = f"has room, but not on GPUs {which}"
        return plain_finding(
            Reason.FRAGMENTED, text, "end pods on those GPUs, or loosen the claims"
        )
    return plain_finding(Reason.GPU_FILTERED, f"has too few GPUs {which}", "loosen the claims")


def _why_not_taken(is_dra: bool, selection: Selection) -> tuple[str, str]:
    if not selection.parts:
        text = "gives an init container devices of its own, as DRA does before Kubernetes 1.35"
        return text, "use a ResourceClaim, which all containers can share"
    if not is_dra:
        return "is served by the device plugin, which takes no claims", "move the node to DRA"
    text = f"is not {selection.node}, where another of its claims is allocated"
    return text, "end the other pods of that claim"
