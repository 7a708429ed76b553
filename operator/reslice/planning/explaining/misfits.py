"""Why one node has no place for a request by memory and cores."""

from copy import copy

from reslice.model.layouts import Slice, in_order
from reslice.model.profiles import kind_of
from reslice.model.reasons import Reason
from reslice.model.requests import ContainerRequest, MemoryRequest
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
from reslice.planning.sharing.seating import Seater, suited, suits
from reslice.planning.sharing.stock import Claim, Picker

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
    narrowed.spaces = suited(wish, node, site.pool, site.spaces)
    if found := _crowded(narrowed, wish):
        return found
    is_suited = any(suits(wish, gpu, site.pool) for gpu in node.status.gpus)
    if not is_suited or choice_on(narrowed, dict(request), narrowed.spaces):
        is_by_memory = any(ask.shares > 1 for ask in wish.asks)
        lack = "not shared by memory" if is_by_memory else "too small"
        text = f"has {models}, where such a device is {lack}"
        return plain_finding(Reason.TOO_LARGE, text, "create the pod anew, to have it sized again")
    return shortage(Room(narrowed), request)


def _crowded(site: Site, wish: MemoryRequest) -> Finding | None:
    """What the shared devices say against the first container that finds too few."""
    seater = site.survey.seater
    claim = Claim(site.spaces, site.pool)
    for ask in (ask for ask in wish.asks if kind_of(ask.resource) in site.pool.kinds):
        if not (
            after := seater.for_container(claim, Picker(kind_of(ask.resource)), ask, wish.volcano)
        ):
            return _objections(seater, claim, ask, wish.volcano)
        claim = after
    return None


def _objections(
    seater: Seater, claim: Claim, ask: ContainerRequest, volcano: bool
) -> Finding | None:
    pool, kind = claim.pool, kind_of(ask.resource)
    places = [
        place
        for index, space in claim.spaces.items()
        for place in (Slice(index, instance) for instance in in_order(space.layout))
        if pool.stock(place).kind == kind and (place in pool.opened or place.instance in space.idle)
    ]
    if not places:
        return None
    rooms = {place: seater.occupancy(pool, place) for place in places}
    could_grow = any(space.carvable for space in claim.spaces.values())
    if could_grow or sum(not room.device.unfitness(ask) for room in rooms.values()) >= ask.count:
        reason, remedy = Reason.FULL, "end pods that share them, or ask for less"
    else:
        reason, remedy = Reason.TOO_LARGE, "create the pod anew, or ask for less"

    def words() -> Words:
        causes = {place: room.objection(ask, volcano) for place, room in rooms.items()}
        against = [f"{devices_text([place])} {cause}" for place, cause in causes.items() if cause]
        text = (
            f"has room on {len(places) - len(against)} of {counted(len(places), 'shared device')}, "
            f"and the pod needs {ask.count}"
        )
        return Words(f"{text}: {listed(against, SHOWN_DEVICES, '; ')}" if against else text, remedy)

    return Finding(reason, words)
