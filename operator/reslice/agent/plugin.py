"""The device plugin: one gRPC server for each resource name."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

import grpc

from reslice.agent.delivery import Delivery
from reslice.agent.kubelet import CALL_SECONDS, OPTIONS, Kubelet, KubeletError
from reslice.agent.ledger import Ledger
from reslice.agent.listing import Listing
from reslice.agent.offers import Offer, Offers, OfferState
from reslice.agent.packing import flaw, is_too_small
from reslice.agent.steering import Guide, Request, for_placeholder, preferred, with_room_for
from reslice.agent.vacancy import Vacancy
from reslice.kube.protos import deviceplugin_pb2 as messages
from reslice.kube.waking import sleep_until_set
from reslice.model.shares import uuid_of

ALLOWANCE_VARIABLE = "RESLICE_GPU_MEMORY_MIB"
WATCH_SECONDS = 0.1
"""A restarted kubelet fails the pods whose plugin is not back, so it is noticed quickly."""
VACATING_SECONDS = 0.5
PRE_START_SECONDS = 25
"""Below the kubelet's deadline, so that the pod is told the cause."""

_log = logging.getLogger(__name__)
_Context = grpc.aio.ServicerContext[Any, Any]


class Plugin:
    """While it answers, every new pod on the node waits. Only shares can need the API server."""

    def __init__(
        self,
        kubelet: Kubelet,
        ledger: Ledger,
        delivery: Delivery,
        wake: Callable[[], None],
        arriving: Callable[[str], Awaitable[list[int] | None]],
    ) -> None:
        self.arriving = arriving
        self.kubelet = kubelet
        self.listing = Listing(kubelet)
        self.ledger = ledger
        self.delivery = delivery
        self.wake = wake
        self.offers: Offers = {}
        self.guide = Guide()
        self.numa_nodes: Mapping[int, int] = {}
        self.departed: Collection[str] = ()
        """Pods that are gone, although a record of theirs lasts."""
        self.vacancy = Vacancy()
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
        self.offers = offers
        for resource in resources:
            if resource not in self._endpoints:
                self._endpoints[resource] = _Endpoint(self, resource)
                self._tasks.append(asyncio.create_task(self._endpoints[resource].run()))
        for endpoint in self._endpoints.values():
            endpoint.notify()

    @property
    def given(self) -> list[str]:
        """The IDs that a pod may still hold, the most recently allocated last."""
        turn = {uuid: index for index, uuid in enumerate(self._latest)}
        held = (
            u for u, record in self.ledger.allocations.items() if record.pod not in self.departed
        )
        return sorted(held, key=lambda uuid: turn.get(uuid, -1))

    @property
    def held_uuids(self) -> set[str]:
        return set(map(uuid_of, self.ledger.allocations))

    def note_allocation(self, resource: str, ids: Sequence[str]) -> None:
        fresh = set(ids)
        self._latest = [*(id_ for id_ in self.given if id_ not in fresh), *ids]
        offers = {uuid: self.offers[resource, uuid] for uuid in map(uuid_of, ids)}
        small = {uuid for uuid, offer in offers.items() if is_too_small(offer, self.guide.rules)}
        self.undersized = (self.undersized - fresh) | {i for i in ids if uuid_of(i) in small}
        alone = [uuid for uuid, offer in offers.items() if offer.shape.size == 1]
        self.vacancy.note_allocation(alone, self.held_uuids)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.offers, self._endpoints, self._tasks = {}, {}, []

    def listed(self, resource: str) -> list[Offer]:
        return [offer for (name, _), offer in sorted(self.offers.items()) if name == resource]


class _Endpoint:
    def __init__(self, plugin: Plugin, resource: str) -> None:
        self._plugin = plugin
        self._resource = resource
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
        async with self._plugin.kubelet.serving(self._resource, self) as socket_exists:
            await sleep_until_set(self._watched, CALL_SECONDS)
            self._plugin.wake()
            # A starting kubelet deletes every plugin's socket.
            while self._streams and socket_exists():  # noqa: ASYNC110 (no event for files)
                await asyncio.sleep(WATCH_SECONDS)

    async def GetDevicePluginOptions(self, _: object, __: _Context) -> messages.DevicePluginOptions:
        return OPTIONS

    async def ListAndWatch(
        self, _: object, __: _Context
    ) -> AsyncIterator[messages.ListAndWatchResponse]:
        changed, sent = asyncio.Event(), None
        self._streams.add(changed)
        self._watched.set()
        try:
            while True:
                changed.clear()
                listed = self._plugin.listed(self._resource)
                # A Topology Manager would confine the placeholder to a NUMA node of its own choice.
                draining = any(offer.state is OfferState.DRAINING for offer in listed)
                numa_nodes = {} if draining else self._plugin.numa_nodes
                current = [(o.ids, o.healthy, numa_nodes.get(o.place.gpu)) for o in listed]
                if current != sent:
                    yield _device_list(sent := current)
                await changed.wait()
        finally:
            self._streams.discard(changed)

    async def GetPreferredAllocation(
        self, request: messages.PreferredAllocationRequest, _: _Context
    ) -> messages.PreferredAllocationResponse:
        await self._plugin.listing.begin_allocation()
        response = messages.PreferredAllocationResponse()
        for container in request.container_requests:
            available, required = container.available_deviceIDs, container.must_include_deviceIDs
            wish = Request(set(available), list(required), container.allocation_size)
            response.container_responses.add(deviceIDs=await self._choose(wish))
        return response

    async def _choose(self, request: Request) -> list[str]:
        plugin = self._plugin
        ids = for_placeholder(plugin.listed(self._resource), request, plugin.given)
        if ids and (not self._flaw(ids) or await self._is_placeholder(ids)):
            return ids
        room = request.size
        if not request.required and any(o.shape.by_memory for o in plugin.listed(self._resource)):
            # An init container's shares are handed on, so they decide the device for its pod.
            requests = await plugin.arriving(self._resource) or [room]
            room = requests[0] if len(requests) == 1 else room
        terms = plugin.listed(self._resource), request, plugin.guide, plugin.given
        return (room > request.size and with_room_for(room, *terms)) or preferred(*terms)

    async def _is_placeholder(self, ids: Collection[str]) -> bool:
        """It takes all the time slices of a device, which no other pod may be given."""
        draining = (
            o for o in self._plugin.listed(self._resource) if o.state is OfferState.DRAINING
        )
        if set(ids) != {id_ for offer in draining for id_ in offer.ids}:
            return False
        requests = await self._plugin.arriving(self._resource)
        return requests is not None and all(count < len(ids) for count in requests)

    def _flaw(self, ids: Collection[str]) -> str | None:
        offers = {offer.address.uuid: offer for offer in self._plugin.listed(self._resource)}
        return flaw(ids, offers, self._plugin.guide.rules)

    async def Allocate(
        self, request: messages.AllocateRequest, context: _Context
    ) -> messages.AllocateResponse:
        wanted = [list(container.devices_ids) for container in request.container_requests]
        ids = [id_ for container in wanted for id_ in container]
        await self._require_offered(ids, context)
        if cause := next(filter(None, map(self._flaw, wanted)), None):
            if not await self._is_placeholder(ids):
                self._plugin.listing.end_allocation()
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, cause)
            await self._require_offered(ids, context)
        self._plugin.note_allocation(self._resource, ids)
        self._plugin.wake()  # First, so that no pass judges the new record by an older pod list.
        await self._plugin.ledger.allocate(self._resource, ids)
        # Again, after the wait: success for an ID that is unlisted by now crashes the kubelet.
        await self._require_offered(ids, context)
        self._plugin.listing.end_allocation()
        try:
            return messages.AllocateResponse(container_responses=map(self._response, wanted))
        except OSError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    def _response(self, ids: Sequence[str]) -> messages.ContainerAllocateResponse:
        counts = Counter(map(uuid_of, ids))
        offers = [self._plugin.offers[self._resource, uuid] for uuid in counts]
        if any(offer.shape.shares for offer in offers):
            offers.sort(key=lambda offer: (offer.place.gpu, offer.place.instance.start))
        response = self._plugin.delivery.response([offer.address for offer in offers])
        if all(offer.shape.mib for offer in offers):
            mebibytes = (offer.shape.mib * counts[offer.address.uuid] for offer in offers)
            response.envs[ALLOWANCE_VARIABLE] = ",".join(map(str, mebibytes))
        return response

    async def PreStartContainer(
        self, request: messages.PreStartContainerRequest, context: _Context
    ) -> messages.PreStartContainerResponse:
        """The kubelet hands a force-deleted pod's slice on while its process still runs.

        Unlike in `Allocate`, waiting here holds up no other pod, and a refusal is retried.
        """
        deadline = time.monotonic() + PRE_START_SECONDS
        while waiting := self._plugin.vacancy.awaited(map(uuid_of, request.devices_ids)):
            if time.monotonic() > deadline:
                message = f"an earlier process may still run in {', '.join(waiting)}"
                await context.abort(grpc.StatusCode.UNAVAILABLE, message)
            await sleep_until_set(self._plugin.vacancy.changed, VACATING_SECONDS)
            self._plugin.wake()
        return messages.PreStartContainerResponse()

    async def _require_offered(self, ids: list[str], context: _Context) -> None:
        offered = {id_ for o in self._plugin.listed(self._resource) if o.healthy for id_ in o.ids}
        for id_ in ids:
            if id_ not in offered:
                message = f"{id_} is not on offer as {self._resource}"
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)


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
