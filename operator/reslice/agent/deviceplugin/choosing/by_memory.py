"""Which devices a request by memory gets, and which it must not be given."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reslice.agent.deviceplugin.choosing.calls import ContainerCall, Entitlement
from reslice.agent.deviceplugin.choosing.devices import Sizes, is_too_small
from reslice.agent.deviceplugin.choosing.steering import Guide, Request, free_ids, is_clear, sparing
from reslice.agent.state.offers import Offer
from reslice.agent.state.usage import Grant
from reslice.model.layouts import Slice
from reslice.model.placer import Candidate, SharedDevice, ShareGrant, place_container
from reslice.model.requests import ContainerRequest, Need
from reslice.model.shares import uuid_of
from reslice.model.text import counted, listed


class Commitments(NamedTuple):
    """What the node's other containers have, or are about to get."""

    promised: Collection[Slice]
    """To containers that are yet to get them."""
    devices: Mapping[Slice, SharedDevice]
    """With those counted, each device on which a container has asked by memory."""


def commitments(
    calls: Iterable[ContainerCall], grants: Iterable[Grant], offers: Sequence[Offer], sizes: Sizes
) -> Commitments:
    by_uuid = {offer.address.uuid: offer for offer in offers}
    held: dict[tuple[str, str], Counter[Offer]] = {}
    for grant in grants:
        if offer := by_uuid.get(uuid_of(grant.device_id)):
            held.setdefault((grant.pod_uid, grant.container), Counter())[offer] += 1
    promised: set[Slice] = set()
    devices: dict[Slice, SharedDevice] = {}
    for call in (call for call in calls if call.entitlement or not call.one_off):
        due, shares = call.entitlement, dict(held.get(call.key, {}))
        if due and not shares:
            shares = dict.fromkeys(_assigned(due, offers, sizes), due.request.shares)
            promised.update(offer.place for offer in shares if not call.pod.admitted)
        for offer, count in shares.items():
            need = (sizes.need(due.request, offer) or Need(0, 0)) if due else None
            device = devices.get(offer.place) or sizes.idle(offer)
            taken = ShareGrant(offer.place, device.kind, count, need=need)
            devices[offer.place] = device.granting(taken)
    return Commitments(promised, {place: d for place, d in devices.items() if d.load.sharers})


def _assigned(due: Entitlement, offers: Sequence[Offer], sizes: Sizes) -> list[Offer]:
    return [offer for device in due.assigned if (offer := sizes.offer_of(device, offers))]


@dataclass(frozen=True, slots=True)
class Inventory:
    """The devices of one resource, as they stand at one call of the kubelet."""

    offers: Sequence[Offer]
    guide: Guide
    commitments: Commitments
    given: Sequence[str] = ()

    @property
    def spared(self) -> list[set[Slice]]:
        """What a plain pod should keep off, and failing that, what matters most of it."""
        promised, devices = set(self.commitments.promised), self.commitments.devices
        full = {place for place, d in devices.items() if d.lack_of_room(1, Need(d.share_mib, 0))}
        return [promised | full, promised]

    def choose(self, call: ContainerCall, request: Request) -> list[str]:
        """Returns the IDs for a container, and too few if there is no sound choice."""
        if call.entitlement:
            return self._choose(call.entitlement, request)
        # What an init container gets is forced on the containers after it.
        ids: list[str] = []
        for heir in call.heirs:
            left = set(request.available).difference(ids)
            required = [id_ for id_ in request.required if id_ in left]
            ids += self._choose(heir, Request(left, required, heir.size))
        return ids[: request.size]

    def shortage(self, due: Entitlement, available: Collection[str]) -> str:
        """Says why there is no sound choice."""
        asked, sizes = due.request, self.guide.sizes
        for assigned in due.assigned if self._must_be_assigned(due) else ():
            offer = sizes.offer_of(assigned, self.offers)
            free = sum(id_ in available for id_ in offer.ids) if offer and offer.healthy else 0
            device = f"its assigned device, {assigned.instance} of {assigned.uuid},"
            if free < asked.shares:
                return f"{device} has {free} x {asked.resource} free, and it needs {asked.shares}"
            if offer and not self._suits(due, offer):
                usable = sizes.idle(offer).size.usable_mib
                return f"{device} has {usable} MiB and does not suit its request ({_text(asked)})"
        fitting = self._free_ids(due, Request(available, (), due.size))
        return (
            f"it needs {asked.shares} x {asked.resource} on {counted(asked.count, 'device')} "
            f"({_text(asked)}), and {len(fitting)} of the {len(self.offers)} on this node "
            "suit it and have that free"
        )

    def flaw(self, due: Entitlement, ids: Collection[str]) -> str | None:
        """Says what is wrong with the kubelet's choice, which need not be the one advised."""
        asked, counts = due.request, Counter(map(uuid_of, ids))
        chosen = [offer for offer in self.offers if offer.address.uuid in counts]
        allowed = self._assigned(due) if self._must_be_assigned(due) else self.offers
        is_even = set(counts.values()) == {asked.shares}
        if is_even and all(offer in allowed and self._suits(due, offer) for offer in chosen):
            return None
        forced = listed(f"{count} of {uuid}" for uuid, count in sorted(counts.items()))
        devices = listed(d.uuid for d in due.assigned) or counted(asked.count, "suitable device")
        return (
            f"it needs {asked.shares} x {asked.resource} of {devices} ({_text(asked)}), but the "
            f"kubelet chose {forced}; a Topology Manager or an init container can force that"
        )

    def _choose(self, due: Entitlement, request: Request) -> list[str]:
        asked, assigned, free = due.request, self._assigned(due), self._free_ids(due, request)
        if self._must_be_assigned(due):
            free = {offer: ids for offer, ids in free.items() if offer in assigned}
        elif free and not assigned and all(offer.shape.size == 1 for offer in self.offers):
            # As for a plain pod, NVLinks included.
            return sparing([self.commitments.promised], list(free), request, self.guide, self.given)
        required, promised = set(request.required), self.commitments.promised
        doubted = set(self.given) - required
        candidates = []
        for offer, ids in free.items():
            device = self.commitments.devices.get(offer.place) or self.guide.sizes.idle(offer)
            device = device._replace(free=min(device.free, len(ids)))
            need = self.guide.sizes.need(asked, offer)
            rank = (
                ids[0] not in required,
                not doubted.isdisjoint(ids[: asked.shares]),
                offer not in assigned,
                is_too_small(offer, self.guide.rules),
                not need or bool(device.lack_of_room(asked.shares, need, due.volcano)),
                offer.place in promised,
                not is_clear(offer, self.guide),
            )
            candidates.append(Candidate(offer.place, device, rank))
        # The pod is bound already, and a refusal would fail it. So a full device only ranks low.
        placed = place_container(lambda _: candidates, asked, overcommit=True)
        by_place = {offer.place: ids[: asked.shares] for offer, ids in free.items()}
        return [id_ for grant in placed.grants for id_ in by_place[grant.place]] if placed else []

    def _free_ids(self, due: Entitlement, request: Request) -> dict[Offer, list[str]]:
        """Returns the devices that suit the container and have its shares free, best first."""
        turn = {id_: index for index, id_ in enumerate(self.given)}
        return {
            offer: ids
            for offer in self.guide.in_order(self.offers)
            if offer.healthy
            and self._suits(due, offer)
            and len(ids := free_ids(offer, request, turn)) >= due.request.shares
        }

    def _assigned(self, due: Entitlement) -> list[Offer]:
        return _assigned(due, self.offers, self.guide.sizes)

    def _must_be_assigned(self, due: Entitlement) -> bool:
        """No other shared device will do, since the planner may have promised all its memory."""
        if due.request.plain:  # It would run on another, as when a Topology Manager forces one.
            return False
        assigned = self._assigned(due)
        devices = assigned if len(assigned) == len(due.assigned) else self.offers
        return bool(due.assigned) and any(offer.shape.size > 1 for offer in devices)

    def _suits(self, due: Entitlement, offer: Offer) -> bool:
        fits = self.guide.sizes.need(due.request, offer) is not None
        return fits and due.gpus.allows(self.guide.gpus[offer.place.gpu])


def _text(asked: ContainerRequest) -> str:
    percent = asked.memory_percent
    memory = f"{percent}% of the memory" if percent else f"{asked.memory_mib} MiB"
    return f"{memory}, {asked.cores}% of the cores" if asked.cores else memory
