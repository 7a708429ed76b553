"""What the kubelet is told, and which devices it is steered to."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from reslice.agent.delivery import DeviceAddress
from reslice.agent.devices import Device
from reslice.model.annotations import Spec
from reslice.model.layouts import Slice


class OfferState(Enum):
    """In the order of preference."""

    OFFERED = auto()
    DRAINING = auto()
    """Still healthy, and meant for the placeholder."""
    WITHDRAWN = auto()
    """Listed as Unhealthy."""


@dataclass(frozen=True, slots=True)
class Offer:
    resource: str
    address: DeviceAddress
    place: Slice
    state: OfferState

    @property
    def healthy(self) -> bool:
        return self.state is not OfferState.WITHDRAWN


Offers = Mapping[tuple[str, str], Offer]
"""By resource and device ID, since a UUID can return under another profile."""


def next_offers(
    current: Offers,
    devices: Iterable[Device],
    unfit: Collection[Slice],
    faulty: Collection[Slice] = (),
) -> Offers:
    """Offer what exists. `unfit` holds back only what is not on offer yet.

    Taking back an offer without a placeholder would fail the pod that is on its way to it.
    Only `faulty` does that, since the pod would be no better off with the device.
    """
    offers = {}
    for device in devices:
        if device.address:
            key = device.resource, device.address.uuid
            offered = device.place not in unfit or (key in current and current[key].healthy)
            sound = device.place not in faulty
            state = OfferState.OFFERED if offered and sound else OfferState.WITHDRAWN
            offers[key] = Offer(device.resource, device.address, device.place, state)
    # Unlisting a device while the kubelet allocates it crashes the kubelet, so one that has
    # vanished is first listed as Unhealthy.
    vanished = [key for key, offer in current.items() if key not in offers and offer.healthy]
    return offers | {key: replace(current[key], state=OfferState.WITHDRAWN) for key in vanished}


def with_state(offers: Offers, places: Collection[Slice], state: OfferState) -> Offers:
    return {
        key: replace(offer, state=state) if offer.place in places and offer.healthy else offer
        for key, offer in offers.items()
    }


def offered_again(offers: Offers, keys: Collection[tuple[str, str]]) -> Offers:
    return {**offers, **{key: replace(offers[key], state=OfferState.OFFERED) for key in keys}}


def ranking(spec: Spec, devices: Sequence[Device], used: Collection[Slice]) -> list[Slice]:
    """Best first: what the plan meant for a pod, then whatever keeps idle slices together."""
    reserved = {piece for reservation in spec.reservations for piece in reservation.slices}
    load = Counter(place.gpu for place in used)

    def rank(device: Device) -> tuple[bool, bool, bool, int, int, int]:
        gpu, instance = place = device.place
        doomed = instance not in spec.layouts.get(gpu, (instance,))
        return (
            bool(device.processes),
            doomed,
            place not in reserved,
            -load[gpu],
            gpu,
            -instance.start,
        )

    return [device.place for device in sorted(devices, key=rank)]


def preferred(
    available: Sequence[Offer],
    required: Sequence[str],
    size: int,
    order: Sequence[Slice],
    given: Sequence[str] = (),
) -> list[str]:
    """The call does not name its pod. One that asks for as many as drain may be the placeholder.

    `given` are the devices that a pod may still hold, the most recently allocated last. A kubelet
    that is asked for its list during `Allocate` can forget that one allocation, and call its
    devices available. The scheduler has counted on others.
    """
    turn = {uuid: index for index, uuid in enumerate(given)}
    draining = [o.address.uuid for o in available if o.state is OfferState.DRAINING]
    if len(draining) == size and not required and turn.keys().isdisjoint(draining):
        return draining
    position = {place: index for index, place in enumerate(order)}

    def rank(offer: Offer) -> tuple[bool, int, int, int]:
        doubt, place = turn.get(offer.address.uuid, -1), position.get(offer.place, len(order))
        return not offer.healthy, doubt, offer.state.value, place

    best_first = (offer.address.uuid for offer in sorted(available, key=rank))
    return list(dict.fromkeys([*required, *best_first]))[:size]
