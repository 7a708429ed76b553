"""The device plugin: one gRPC server for each resource name."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from typing import Any

import grpc

from reslice.agent.delivery import Delivery
from reslice.agent.kubelet import CALL_SECONDS, OPTIONS, Kubelet, KubeletError
from reslice.agent.ledger import Ledger
from reslice.agent.listing import Listing
from reslice.agent.offers import Offer, Offers, preferred
from reslice.agent.vacancy import Vacancy
from reslice.kube.protos import deviceplugin_pb2 as messages
from reslice.kube.waking import sleep_until_set
from reslice.model.layouts import Slice

WATCH_SECONDS = 0.1
"""A restarted kubelet fails the pods whose plugin is not back, so it is noticed quickly."""
VACATING_SECONDS = 0.5
PRE_START_SECONDS = 25
"""Below the kubelet's deadline, so that the pod is told the cause."""

_log = logging.getLogger(__name__)
_Context = grpc.aio.ServicerContext[Any, Any]


class Plugin:
    """Answers from memory: while it answers, every new pod on the node waits."""

    def __init__(
        self, kubelet: Kubelet, ledger: Ledger, delivery: Delivery, wake: Callable[[], None]
    ) -> None:
        self.kubelet = kubelet
        self.listing = Listing(kubelet)
        self.ledger = ledger
        self.delivery = delivery
        self.wake = wake
        self.offers: Offers = {}
        self.order: Sequence[Slice] = ()
        self.departed: Collection[str] = ()
        """Pods that are gone, although a record of theirs lasts."""
        self.vacancy = Vacancy()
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
        """The devices that a pod may still hold, the most recently allocated last."""
        turn = {uuid: index for index, uuid in enumerate(self._latest)}
        held = (
            u for u, record in self.ledger.allocations.items() if record.pod not in self.departed
        )
        return sorted(held, key=lambda uuid: turn.get(uuid, -1))

    def note_allocation(self, uuids: Collection[str]) -> None:
        self._latest = [*(uuid for uuid in self.given if uuid not in uuids), *uuids]
        self.vacancy.note_allocation(uuids, self.ledger.allocations)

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
                current = messages.ListAndWatchResponse(
                    devices=[
                        messages.Device(
                            ID=offer.address.uuid,
                            health="Healthy" if offer.healthy else "Unhealthy",
                        )
                        for offer in self._plugin.listed(self._resource)
                    ]
                )
                if current != sent:
                    yield (sent := current)
                await changed.wait()
        finally:
            self._streams.discard(changed)

    async def GetPreferredAllocation(
        self, request: messages.PreferredAllocationRequest, _: _Context
    ) -> messages.PreferredAllocationResponse:
        await self._plugin.listing.begin_allocation()
        response = messages.PreferredAllocationResponse()
        listed = self._plugin.listed(self._resource)
        for container in request.container_requests:
            available = [o for o in listed if o.address.uuid in container.available_deviceIDs]
            required, size = container.must_include_deviceIDs, container.allocation_size
            chosen = preferred(available, required, size, self._plugin.order, self._plugin.given)
            response.container_responses.add(deviceIDs=chosen)
        return response

    async def Allocate(
        self, request: messages.AllocateRequest, context: _Context
    ) -> messages.AllocateResponse:
        wanted = [list(container.devices_ids) for container in request.container_requests]
        uuids = [uuid for container in wanted for uuid in container]
        await self._require_offered(uuids, context)
        self._plugin.note_allocation(uuids)
        self._plugin.wake()  # First, so that no pass judges the new record by an older pod list.
        await self._plugin.ledger.allocate(self._resource, uuids)
        # Again, after the wait: success for an ID that is unlisted by now crashes the kubelet.
        await self._require_offered(uuids, context)
        self._plugin.listing.end_allocation()
        offers = self._plugin.offers
        try:
            return messages.AllocateResponse(
                container_responses=[
                    self._plugin.delivery.response([offers[self._resource, u].address for u in ids])
                    for ids in wanted
                ]
            )
        except OSError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    async def PreStartContainer(
        self, request: messages.PreStartContainerRequest, context: _Context
    ) -> messages.PreStartContainerResponse:
        """The kubelet hands a force-deleted pod's slice on while its process still runs.

        Unlike in `Allocate`, waiting here holds up no other pod, and a refusal is retried.
        """
        deadline = time.monotonic() + PRE_START_SECONDS
        while waiting := self._plugin.vacancy.awaited(request.devices_ids):
            if time.monotonic() > deadline:
                message = f"an earlier process may still run in {', '.join(waiting)}"
                await context.abort(grpc.StatusCode.UNAVAILABLE, message)
            await sleep_until_set(self._plugin.vacancy.changed, VACATING_SECONDS)
            self._plugin.wake()
        return messages.PreStartContainerResponse()

    async def _require_offered(self, uuids: list[str], context: _Context) -> None:
        for uuid in uuids:
            offer = self._plugin.offers.get((self._resource, uuid))
            if offer is None or not offer.healthy:
                message = f"{uuid} is not on offer as {self._resource}"
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)
