"""Why one node has no place for a request by memory and cores."""

from copy import copy

from reslice.model.reasons import Reason
from reslice.model.requests import MemoryRequest
from reslice.model.text import counted, listed
from reslice.planning.decisions import devices_text
from reslice.planning.explaining.findings import (
    Finding,
    Room,
    Words,
    held_for_another,
    plain_finding,
)
from reslice.planning.explaining.shortages import shortage
from reslice.planning.nodes.sites import Site
from reslice.planning.placing.board import Request
from reslice.planning.placing.choices import choice_on
from reslice.planning.sharing.grants import suitable_gpus, suits, why_no_device

SHOWN_DEVICES = 4


def misfit(room: Room, request: Request, wish: MemoryRequest) -> Finding:
    site, node = room.site, room.site.survey.node
    if site.survey.outage:
        return shortage(room, request)
    models = listed(sorted({gpu.model for gpu in node.status.gpus}))
    if not any(map(wish.gpus.allows, node.status.gpus)):
        text = f"has {len(node.status.gpus)} x {models}, which the pod's annotations all exclude"
        return plain_finding(Reason.GPU_FILTERED, text, "select other GPU types or UUIDs")
    if room.holds and (choice := choice_on(site, dict(request), room.open, wish)):
        return held_for_another(site, choice.fit.slices)
    narrowed = copy(site)
    narrowed.spaces = suitable_gpus(wish, node, site.pool, site.spaces)
    if found := _crowded(narrowed, wish):
        return found
    is_suited = any(suits(wish, gpu, site.pool) for gpu in node.status.gpus)
    if not is_suited or choice_on(narrowed, dict(request), narrowed.spaces):
        is_by_memory = any(ask.shares > 1 for ask in wish.asks)
        lack = "not shared by memory" if is_by_memory else "too small"
        text = f"has {models}, where such a device is {lack}"
        return plain_finding(Reason.TOO_LARGE, text, "create the pod anew, to have it sized again")
    return shortage(Room(narrowed), request)


def _crowded(site: Site, request: MemoryRequest) -> Finding | None:
    """Words what the shared devices say against the first container that finds too few."""
    crowding = why_no_device(site.spaces, site.pool, request)
    if crowding is None:
        return None
    needed, objections, large_enough = crowding
    if large_enough >= needed or any(gpu.carvable for gpu in site.spaces.values()):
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
