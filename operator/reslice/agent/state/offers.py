"""Offers: the devices that the kubelet is told of, and their states."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from reslice.agent.hardware.devices import Device, DeviceAddress
from reslice.agent.state.usage import Holding
from reslice.model.layouts import Slice
from reslice.model.shares import Shape


class OfferState(Enum):
    """In the order of preference."""

    OFFERED = auto()
    DRAINING = auto()
    """Still healthy, and meant for the placeholder."""
    WITHDRAWN = auto()
    """Listed as Unhealthy."""


@dataclass(frozen=True, slots=True)
class Offer:
    """One device. Its shares come and go together."""

    shape: Shape
    address: DeviceAddress
    place: Slice
    state: OfferState

    @property
    def resource(self) -> str:
        return self.shape.resource

    @property
    def ids(self) -> tuple[str, ...]:
        return self.shape.ids(self.address.uuid)

    @property
    def healthy(self) -> bool:
        return self.state is not OfferState.WITHDRAWN


Offers = Mapping[tuple[str, str], Offer]
"""By resource and UUID, since a UUID can return under another profile."""
Holders = Mapping[Slice, set[str]]


def next_offers(
    current: Offers,
    devices: Iterable[Device],
    unfit: Collection[Slice],
    faulty: Collection[Slice] = (),
    shapes: Mapping[Slice, Shape] | None = None,
) -> Offers:
    """Offer what exists. `unfit` holds back only what is not on offer yet.

    Taking back an offer without a placeholder would fail the pod that is on its way to it.
    Only `faulty` does that, since the pod would be no better off with the device.
    """
    offers = {}
    for device in devices:
        if device.address:
            shape = (shapes or {}).get(device.place) or Shape(device.resource)
            key = shape.resource, device.address.uuid
            offered = device.place not in unfit or (key in current and current[key].healthy)
            sound = device.place not in faulty
            state = OfferState.OFFERED if offered and sound else OfferState.WITHDRAWN
            offers[key] = Offer(shape, device.address, device.place, state)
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


def full_devices(offers: Offers, holdings: Iterable[Holding]) -> Holders:
    """Those of which pods hold every share, so that no other pod can be on its way to them."""
    pods = {(h.resource, h.device_id): h.pod for h in holdings if not h.by_placeholder}
    return {
        offer.place: {pods[offer.resource, id_] for id_ in offer.ids}
        for offer in offers.values()
        if all((offer.resource, id_) in pods for id_ in offer.ids)
    }
