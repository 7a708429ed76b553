"""What the loop's passes and the kubelet's calls share. A call never waits for a pass."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence

from reslice.agent.deviceplugin.callers import Callers
from reslice.agent.deviceplugin.choosing.devices import is_too_small
from reslice.agent.deviceplugin.choosing.steering import Guide
from reslice.agent.deviceplugin.kubelet import Kubelet, Listing
from reslice.agent.deviceplugin.lingering import LingeringProcesses
from reslice.agent.runtime.delivery import Delivery
from reslice.agent.state.checkpoint import Checkpoint
from reslice.agent.state.offers import Offer, Offers, OfferState, with_state
from reslice.model.layouts import Slice
from reslice.model.shares import uuid_of


class Plugin:
    def __init__(
        self,
        kubelet: Kubelet,
        checkpoint: Checkpoint,
        delivery: Delivery,
        wake: Callable[[], None],
        callers: Callers,
    ) -> None:
        self.callers = callers
        self.kubelet = kubelet
        self.listing = Listing(kubelet)
        self.checkpoint = checkpoint
        self.delivery = delivery
        self.wake = wake
        self.offers: Offers = {}
        self.guide = Guide()
        self.numa_nodes: Mapping[int, int] = {}
        self.departed: Collection[str] = ()
        """Pods that are gone, although a record of theirs lasts."""
        self.unusable: Collection[Slice] = ()
        """No container could use these, so no step of a withdrawal may offer them again."""
        self.lingering = LingeringProcesses()
        self.undersized: set[str] = set()
        """Shares that were last given out in an older and smaller unit than their policy's."""
        self.streams: set[asyncio.Event] = set()
        """One for each `ListAndWatch`, which is set when its list may have changed."""
        self._latest: list[str] = []

    def publish(self, offers: Offers) -> None:
        self.offers = with_state(offers, self.unusable, OfferState.WITHDRAWN)
        for changed in self.streams:
            changed.set()

    @property
    def given(self) -> list[str]:
        """The IDs that a pod may still hold, the most recently allocated last."""
        turn = {uuid: index for index, uuid in enumerate(self._latest)}
        held = (
            u
            for u, record in self.checkpoint.allocations.items()
            if record.pod not in self.departed
        )
        return sorted(held, key=lambda uuid: turn.get(uuid, -1))

    @property
    def held_uuids(self) -> set[str]:
        return set(map(uuid_of, self.checkpoint.allocations))

    def note_allocation(self, resource: str, ids: Sequence[str]) -> None:
        fresh = set(ids)
        self._latest = [*(id_ for id_ in self.given if id_ not in fresh), *ids]
        offers = {uuid: self.offers[resource, uuid] for uuid in map(uuid_of, ids)}
        small = {uuid for uuid, offer in offers.items() if is_too_small(offer, self.guide.rules)}
        self.undersized = (self.undersized - fresh) | {i for i in ids if uuid_of(i) in small}
        alone = [uuid for uuid, offer in offers.items() if offer.shape.size == 1]
        self.lingering.note_allocation(alone, self.held_uuids)

    def listed(self, resource: str) -> list[Offer]:
        return [offer for (name, _), offer in sorted(self.offers.items()) if name == resource]
