"""Which devices a request by memory gets, and which it must not be given."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from reslice.agent.deviceplugin.choosing.calls import ContainerCall, Want
from reslice.agent.deviceplugin.choosing.needs import Commitments
from reslice.agent.deviceplugin.choosing.packing import Stock, by_placement
from reslice.agent.deviceplugin.choosing.steering import Guide, Request, is_clear, sparing
from reslice.agent.state.offers import Offer
from reslice.model.layouts import Slice
from reslice.model.shares import uuid_of
from reslice.model.text import counted, listed


@dataclass(frozen=True, slots=True)
class Seating:
    """The devices of one resource, as they stand at one call of the kubelet."""

    offers: Sequence[Offer]
    guide: Guide
    commitments: Commitments
    given: Sequence[str] = ()

    @property
    def spared(self) -> list[set[Slice]]:
        """What a plain pod should keep off, and failing that, what matters most of it."""
        promised = set(self.commitments.promised)
        return [promised | self.commitments.full(self.offers, self.guide.sizes), promised]

    def choose(self, call: ContainerCall, request: Request) -> list[str]:
        """Fewer than were asked for if there is no sound choice."""
        if call.want:
            return self._choose(call.want, request)
        # What an init container gets is forced on the containers after it.
        ids: list[str] = []
        for want in call.heirs:
            left = set(request.available).difference(ids)
            required = [id_ for id_ in request.required if id_ in left]
            ids += self._choose(want, Request(left, required, want.ask.count * want.ask.shares))
        return ids[: request.size]

    def shortage(self, want: Want, available: Collection[str]) -> str:
        """Why there is no sound choice."""
        ask = want.ask
        for seat in want.seats:
            offer = self.guide.sizes.seated(seat, self.offers)
            free = sum(id_ in available for id_ in offer.ids) if offer and offer.healthy else 0
            device = f"its assigned device, {seat.instance} of {seat.uuid},"
            if self._is_bound(want) and free < ask.shares:
                return f"{device} has {free} x {ask.resource} free, and it needs {ask.shares}"
            if self._is_bound(want) and offer and not self._suits(want, offer):
                usable = self.guide.sizes.usable_mib(offer)
                return f"{device} has {usable} MiB and does not suit its request ({_gist(want)})"
        fitting = [s for s in self._stocks(want, available, ()) if len(s.free) >= ask.shares]
        return (
            f"it needs {ask.shares} x {ask.resource} on {counted(ask.count, 'device')} "
            f"({_gist(want)}), and {len(fitting)} of the {len(self.offers)} on this node "
            "suit it and have that free"
        )

    def flaw(self, want: Want, ids: Collection[str]) -> str | None:
        """The kubelet need not follow our choice, and does not always ask for it."""
        counts = Counter(map(uuid_of, ids))
        chosen = [offer for offer in self.offers if offer.address.uuid in counts]
        allowed = self._seats(want) if self._is_bound(want) else self.offers
        is_even = set(counts.values()) == {want.ask.shares}
        if is_even and all(offer in allowed and self._suits(want, offer) for offer in chosen):
            return None
        forced = listed(f"{count} of {uuid}" for uuid, count in sorted(counts.items()))
        due = listed(seat.uuid for seat in want.seats) or counted(want.ask.count, "suitable device")
        return (
            f"it needs {want.ask.shares} x {want.ask.resource} of {due} ({_gist(want)}), but the "
            f"kubelet chose {forced}; a Topology Manager or an init container can force that"
        )

    def _choose(self, want: Want, request: Request) -> list[str]:
        ask, seats = want.ask, self._seats(want)
        stocks = self._stocks(want, request.available, request.required)
        roomy = [stock for stock in stocks if len(stock.free) >= ask.shares]
        if self._is_bound(want):
            roomy = [stock for stock in roomy if stock.offer in seats]
        elif not seats and all(offer.shape.size == 1 for offer in self.offers):
            return self._unshared([stock.offer for stock in roomy], request)
        doubted = set(self.given).difference(request.required)

        def rank(stock: Stock) -> tuple[bool, ...]:
            offer, need = stock.offer, self.guide.sizes.need(ask, stock.offer)
            return (
                not stock.required,
                not doubted.isdisjoint(stock.free[: ask.shares]),
                offer not in seats,
                not (need and self.commitments.has_room(offer, need, self.guide.sizes)),
                offer.place in self.commitments.promised,
                not is_clear(offer, self.guide),
            )

        best = sorted(by_placement(roomy, self.guide.rules), key=rank)[: ask.count]
        return [id_ for stock in best for id_ in stock.free[: ask.shares]]

    def _unshared(self, offers: Sequence[Offer], request: Request) -> list[str]:
        """As for a plain pod, NVLinks included."""
        spared = [self.commitments.promised]
        return sparing(spared, offers, request, self.guide, self.given) if offers else []

    def _stocks(
        self, want: Want, available: Collection[str], required: Collection[str]
    ) -> list[Stock]:
        turn, forced = {id_: index for index, id_ in enumerate(self.given)}, set(required)
        position = {place: index for index, place in enumerate(self.guide.order)}
        stocks = []
        for offer in sorted(self.offers, key=lambda o: position.get(o.place, len(position))):
            if offer.healthy and self._suits(want, offer):
                free = [id_ for id_ in offer.ids if id_ in available]
                free.sort(key=lambda id_: (id_ not in forced, turn.get(id_, -1)))
                stocks.append(Stock(offer, free, len(forced.intersection(free))))
        return stocks

    def _seats(self, want: Want) -> list[Offer]:
        return [
            offer for seat in want.seats if (offer := self.guide.sizes.seated(seat, self.offers))
        ]

    def _is_bound(self, want: Want) -> bool:
        """No other shared device will do, since the planner may have promised all its memory."""
        seats = self._seats(want)
        devices = seats if len(seats) == len(want.seats) else self.offers
        return bool(want.seats) and any(offer.shape.size > 1 for offer in devices)

    def _suits(self, want: Want, offer: Offer) -> bool:
        fits = self.guide.sizes.need(want.ask, offer) is not None
        return fits and want.gpus.allows(self.guide.gpus[offer.place.gpu])


def _gist(want: Want) -> str:
    ask = want.ask
    memory = (
        f"{ask.memory_percent}% of the memory" if ask.memory_percent else f"{ask.memory_mib} MiB"
    )
    return f"{memory}, {ask.cores}% of the cores" if ask.cores else memory
