"""Which devices the kubelet is steered to."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from reslice.agent.deviceplugin.choosing.devices import Sizes, flaw, is_too_small
from reslice.agent.hardware.devices import Device
from reslice.agent.state.node import is_doomed
from reslice.agent.state.offers import Offer, OfferState
from reslice.model.annotations import Spec
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Slice
from reslice.model.placer import Candidate, place_shares
from reslice.model.shares import Rule, uuid_of
from reslice.planning.gpus.topology import best_set


@dataclass(frozen=True, slots=True)
class Guide:
    """What the last pass knew, for the kubelet's calls, which must not wait for a new one."""

    order: Sequence[Slice] = ()
    shunned: Collection[Slice] = ()
    """About to change, or busy with a process that is no pod's."""
    links: Mapping[int, Sequence[int]] = field(default_factory=dict)
    rules: Sequence[Rule] = ()
    gpus: Mapping[int, Gpu] = field(default_factory=dict)

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.gpus, self.rules)

    def in_order(self, offers: Iterable[Offer]) -> list[Offer]:
        position = {place: index for index, place in enumerate(self.order)}
        return sorted(offers, key=lambda offer: position.get(offer.place, len(position)))


class Request(NamedTuple):
    available: Collection[str]
    required: Sequence[str]
    size: int


def ranking(spec: Spec, devices: Sequence[Device], used: Collection[Slice]) -> list[Slice]:
    """Best first: what the plan meant for a pod, then whatever keeps idle slices together."""
    reserved = {piece for reservation in spec.reservations for piece in reservation.slices}
    load = Counter(place.gpu for place in used)

    def rank(device: Device) -> tuple[bool, bool, bool, int, int, int]:
        gpu, instance = place = device.place
        return (
            bool(device.processes),
            is_doomed(spec, place),
            place not in reserved,
            -load[gpu],
            gpu,
            -instance.start,
        )

    return [device.place for device in sorted(devices, key=rank)]


def for_placeholder(offers: Sequence[Offer], request: Request, given: Sequence[str]) -> list[str]:
    """The call does not name its pod. One that asks for as many as drain may be the placeholder."""
    draining = (id_ for o in offers if o.state is OfferState.DRAINING for id_ in o.ids)
    ids = [id_ for id_ in draining if id_ in request.available]
    fitting = len(ids) == request.size and not request.required and set(given).isdisjoint(ids)
    return ids if fitting else []


def preferred(
    offers: Sequence[Offer], request: Request, guide: Guide, given: Sequence[str] = ()
) -> list[str]:
    """`given` are the IDs that a pod may still hold, the most recently allocated last.

    A kubelet that is asked for its list during `Allocate` can forget that one allocation, and call
    its devices available. The scheduler has counted on others.
    """
    offers = guide.in_order(offers)
    turn = {id_: index for index, id_ in enumerate(given)}
    if any(offer.shape.shares > 1 for offer in offers):
        return _shares(offers, request, guide, turn)
    available = {o.ids[0]: o for o in offers if o.ids[0] in request.available}
    for shunned in (guide.shunned, ()):
        if connected := _best_connected(available, request, replace(guide, shunned=shunned), turn):
            return connected

    def rank(id_: str) -> tuple[bool, int, int, bool]:
        offer = available[id_]
        return not offer.healthy, turn.get(id_, -1), offer.state.value, offer.place in guide.shunned

    return list(dict.fromkeys([*request.required, *sorted(available, key=rank)]))[: request.size]


def sparing(
    spared: Iterable[Collection[Slice]],
    offers: Sequence[Offer],
    request: Request,
    guide: Guide,
    given: Sequence[str] = (),
) -> list[str]:
    """The best choice outside the first of these sets that leaves a sound one, or else anywhere."""
    doubted = set(given).difference(request.required)
    for places in filter(None, spared):
        others = {
            o.address.uuid: o
            for o in offers
            if o.place not in places
            and o.state is OfferState.OFFERED
            and not is_too_small(o, guide.rules)
        }
        if others.keys() >= set(map(uuid_of, request.required)):
            ids = preferred(list(others.values()), request, guide, given)
            is_whole = len(ids) == request.size and doubted.isdisjoint(ids)
            if is_whole and not flaw(ids, others, guide.rules):
                return ids
    return preferred(offers, request, guide, given)


def with_room_for(
    room: int,
    spared: Iterable[Collection[Slice]],
    offers: Sequence[Offer],
    request: Request,
    guide: Guide,
    given: Sequence[str],
) -> list[str]:
    """Shares of a device that could give `room` of them. Empty if there is none."""
    ids = sparing(spared, offers, request._replace(size=room), guide, given)
    return ids[: request.size] if len(set(map(uuid_of, ids))) == 1 else []


def is_clear(offer: Offer, guide: Guide) -> bool:
    return offer.state is OfferState.OFFERED and offer.place not in guide.shunned


def _best_connected(
    available: Mapping[str, Offer], request: Request, guide: Guide, doubted: Collection[str]
) -> list[str]:
    ids = {
        offer.place.gpu: id_
        for id_, offer in available.items()
        if offer.place.instance == WHOLE
        and (id_ in request.required or (is_clear(offer, guide) and id_ not in doubted))
    }
    required = [gpu for gpu, id_ in ids.items() if id_ in request.required]
    if len(ids) < request.size or len(required) < len(request.required) or not guide.links:
        return []
    return [ids[gpu] for gpu in best_set(guide.links, list(ids), required, request.size)]


def _shares(
    offers: Sequence[Offer], request: Request, guide: Guide, turn: Mapping[str, int]
) -> list[str]:
    """Returns the best sound choice, or else the nearest. `Allocate` says what that lacks."""
    by_uuid, required = {offer.address.uuid: offer for offer in offers}, set(request.required)
    nearest: list[str] = []
    for ids in _choices(offers, request, guide, turn):
        if len(ids) == request.size and required.issubset(ids):
            if not flaw(ids, by_uuid, guide.rules):
                return ids
            nearest = ids
    return nearest


def _choices(
    offers: Sequence[Offer], request: Request, guide: Guide, turn: Mapping[str, int]
) -> Iterator[list[str]]:
    """Asks the placer about ever more devices. Last come those that may be another pod's."""
    healthy = [offer for offer in offers if offer.healthy]
    usable = [offer for offer in healthy if not is_too_small(offer, guide.rules)]
    clear = [offer for offer in usable if is_clear(offer, guide)]
    undoubted = request._replace(available=set(request.available).difference(turn))
    yield from _ways(clear, undoubted, guide, turn, scatter=False)
    for offered, asked in ((usable, undoubted), (healthy, undoubted), (healthy, request)):
        yield from _ways(offered, asked, guide, turn, scatter=True)


def _ways(
    offers: Sequence[Offer], request: Request, guide: Guide, turn: Mapping[str, int], scatter: bool
) -> Iterator[list[str]]:
    required = set(request.required)
    free = {offer.place: free_ids(offer, request, turn) for offer in offers}
    candidates = [
        Candidate(
            offer.place, guide.sizes.idle(offer)._replace(free=len(ids)), (ids[0] not in required,)
        )
        for offer in offers
        if (ids := free[offer.place])
    ]
    for allocation in place_shares(lambda _: candidates, request.size, scatter):
        yield [id_ for grant in allocation.grants for id_ in free[grant.place][: grant.shares]]
    if scatter:
        # Any shares. They are sound only where an init container has left some on several devices.
        largest = sorted(candidates, key=lambda c: (not c.device.may_split, -c.device.free))
        ids = [id_ for candidate in largest for id_ in free[candidate.place]]
        yield sorted(ids, key=lambda id_: id_ not in required)[: request.size]


def free_ids(offer: Offer, request: Request, turn: Mapping[str, int]) -> list[str]:
    """Returns a device's IDs that the call may have: the required ones, then the longest unused."""
    required = set(request.required)
    free = [id_ for id_ in offer.ids if id_ in request.available or id_ in required]
    return sorted(free, key=lambda id_: (id_ not in required, turn.get(id_, -1)))
