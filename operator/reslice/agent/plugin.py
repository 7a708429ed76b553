"""The device plugin: one gRPC server for each resource name."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from typing import Any

import grpc

from reslice.agent.delivery import Delivery
from reslice.agent.kubelet import CALL_SECONDS, OPTIONS, Kubelet, KubeletError
from reslice.agent.ledger import Ledger
from reslice.agent.offers import Offer, Offers, preferred
from reslice.kube.protos import deviceplugin_pb2 as messages
from reslice.kube.protos import deviceplugin_pb2_grpc
from reslice.kube.waking import sleep_until_set
from reslice.model.layouts import Slice

SOCKET_PREFIX = "reslice-"
WATCH_SECONDS = 0.1
"""A restarted kubelet fails the pods whose plugin is not back, so it is noticed quickly."""

_log = logging.getLogger(__name__)
_Context = grpc.aio.ServicerContext[Any, Any]


class Plugin:
    """Answers from memory alone: while it answers, every new pod on the node waits."""

    def __init__(
        self, kubelet: Kubelet, ledger: Ledger, delivery: Delivery, wake: Callable[[], None]
    ) -> None:
        self.kubelet = kubelet
        self.ledger = ledger
        self.delivery = delivery
        self.wake = wake
        self.offers: Offers = {}
        self.order: Sequence[Slice] = ()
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
        # Short, because a socket's whole path must fit in 107 bytes.
        name = resource.rpartition("/")[2].removeprefix("mig-")
        self._socket = plugin.kubelet.plugin_dir / f"{SOCKET_PREFIX}{name}.sock"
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
        self._socket.unlink(missing_ok=True)
        self._watched.clear()
        server = grpc.aio.server()
        deviceplugin_pb2_grpc.add_DevicePluginServicer_to_server(self, server)
        server.add_insecure_port(f"unix://{self._socket}")
        await server.start()
        try:
            await self._plugin.kubelet.register(self._resource, self._socket)
            await sleep_until_set(self._watched, CALL_SECONDS)
            self._plugin.wake()
            # A starting kubelet deletes every plugin's socket.
            while self._streams and self._socket.exists():  # noqa: ASYNC110 (no event for files)
                await asyncio.sleep(WATCH_SECONDS)
        finally:
            await server.stop(None)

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
        response = messages.PreferredAllocationResponse()
        listed = self._plugin.listed(self._resource)
        for container in request.container_requests:
            available = [o for o in listed if o.address.uuid in container.available_deviceIDs]
            required, size = container.must_include_deviceIDs, container.allocation_size
            chosen = preferred(available, required, size, self._plugin.order)
            response.container_responses.add(deviceIDs=chosen)
        return response

    async def Allocate(
        self, request: messages.AllocateRequest, context: _Context
    ) -> messages.AllocateResponse:
        wanted = [list(container.devices_ids) for container in request.container_requests]
        uuids = [uuid for container in wanted for uuid in container]
        await self._require_offered(uuids, context)
        self._plugin.wake()  # First, so that no pass judges the new record by an older pod list.
        await self._plugin.ledger.allocate(self._resource, uuids)
        # Again, after the wait: success for an ID that is unlisted by now crashes the kubelet.
        await self._require_offered(uuids, context)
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

    async def _require_offered(self, uuids: list[str], context: _Context) -> None:
        for uuid in uuids:
            offer = self._plugin.offers.get((self._resource, uuid))
            if offer is None or not offer.healthy:
                message = f"{uuid} is not on offer as {self._resource}"
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)
