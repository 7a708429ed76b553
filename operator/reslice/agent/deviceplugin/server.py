"""The device plugin: one gRPC server for each resource name."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence

from reslice.agent.deviceplugin.allocator import Allocator, Context
from reslice.agent.deviceplugin.callers import Callers
from reslice.agent.deviceplugin.choosing.devices import is_too_small
from reslice.agent.deviceplugin.choosing.steering import Guide
from reslice.agent.deviceplugin.kubelet import CALL_SECONDS, OPTIONS, Kubelet, KubeletError, Listing
from reslice.agent.deviceplugin.lingering import LingeringProcesses
from reslice.agent.runtime.delivery import Delivery
from reslice.agent.state.checkpoint import Checkpoint
from reslice.agent.state.offers import Offer, Offers, OfferState, with_state
from reslice.kube.protos import deviceplugin_pb2 as messages
from reslice.kube.timing import sleep_until_set
from reslice.model.layouts import Slice
from reslice.model.shares import uuid_of

WATCH_SECONDS = 0.1
"""A restarted kubelet fails the pods whose plugin is not back, so it is noticed quickly."""

_log = logging.getLogger(__name__)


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
        """No container could use these, so no step of a handover may offer them again."""
        self.lingering = LingeringProcesses()
        self.undersized: set[str] = set()
        """Shares that were last given out in an older and smaller unit than their policy's."""
        self._latest: list[str] = []
        self._endpoints: dict[str, _Endpoint] = {}
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def resources(self) -> Collection[str]:
        return self._endpoints.keys()

    def publish(self, offers: Offers, resources: Collection[str] = ()) -> None:
        """List `offers`, and from now on also serve `resources`."""
        self.offers = with_state(offers, self.unusable, OfferState.WITHDRAWN)
        for resource in resources:
            if resource not in self._endpoints:
                self._endpoints[resource] = _Endpoint(self, resource)
                self._tasks.append(asyncio.create_task(self._endpoints[resource].run()))
        for endpoint in self._endpoints.values():
            endpoint.notify()

    def register_again(self, resource: str) -> None:
        self._endpoints[resource].is_forgotten = True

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

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.offers, self._endpoints, self._tasks = {}, {}, []

    def listed(self, resource: str) -> list[Offer]:
        return [offer for (name, _), offer in sorted(self.offers.items()) if name == resource]


class _Endpoint(Allocator):
    def __init__(self, plugin: Plugin, resource: str) -> None:
        super().__init__(plugin, resource)
        self.is_forgotten = False
        """The kubelet has dropped our devices, although it keeps the stream open."""
        self._streams: set[asyncio.Event] = set()
        self._watched = asyncio.Event()

    def notify(self) -> None:
        for changed in self._streams:
            changed.set()

    async def run(self) -> None:
        """Serve and register, and again whenever the kubelet has dropped us."""
        complaint = None
        while True:
            try:
                await self._serve_once()
                complaint = None
            except (KubeletError, OSError, RuntimeError) as error:
                if complaint != str(error):
                    _log.warning("Cannot serve %s: %s", self._resource, error)
                complaint = str(error)
            await asyncio.sleep(WATCH_SECONDS)

    async def _serve_once(self) -> None:
        self._watched.clear()
        self.is_forgotten = False
        async with self._plugin.kubelet.serving(self._resource, self) as socket_exists:
            await sleep_until_set(self._watched, CALL_SECONDS)
            self._plugin.wake()
            # A starting kubelet deletes every plugin's socket.
            while self._streams and socket_exists():
                if self.is_forgotten:
                    return
                await asyncio.sleep(WATCH_SECONDS)

    async def GetDevicePluginOptions(self, _: object, __: Context) -> messages.DevicePluginOptions:
        return OPTIONS

    async def ListAndWatch(
        self, _: object, __: Context
    ) -> AsyncIterator[messages.ListAndWatchResponse]:
        changed, sent = asyncio.Event(), None
        self._streams.add(changed)
        self._watched.set()
        try:
            while True:
                changed.clear()
                listed = self._plugin.listed(self._resource)
                # A Topology Manager would confine the placeholder, or a pod whose devices are
                # assigned, to a NUMA node of its own choice.
                draining = any(offer.state is OfferState.DRAINING for offer in listed)
                numa_nodes = {} if draining else self._plugin.numa_nodes
                if self._plugin.callers.expects(self._resource):
                    numa_nodes = {}
                current = [(o.ids, o.healthy, numa_nodes.get(o.place.gpu)) for o in listed]
                if current != sent:
                    yield _device_list(sent := current)
                await changed.wait()
        finally:
            self._streams.discard(changed)


def _device_list(
    devices: Sequence[tuple[Sequence[str], bool, int | None]],
) -> messages.ListAndWatchResponse:
    response = messages.ListAndWatchResponse()
    for ids, healthy, numa_node in devices:
        for id_ in ids:
            device = response.devices.add(ID=id_, health="Healthy" if healthy else "Unhealthy")
            if numa_node is not None:
                device.topology.nodes.add(ID=numa_node)
    return response
