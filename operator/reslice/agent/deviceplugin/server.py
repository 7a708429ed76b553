"""The device plugin's gRPC servers, one for each resource name."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection, Iterable, Sequence

from reslice.agent.backend import KubeletError
from reslice.agent.deviceplugin.allocator import Allocator, Context
from reslice.agent.deviceplugin.kubelet import CALL_SECONDS, OPTIONS
from reslice.agent.deviceplugin.plugin import Plugin
from reslice.agent.state.offers import OfferState
from reslice.kube.protos import deviceplugin_pb2 as messages
from reslice.kube.timing import sleep_until_set

WATCH_SECONDS = 0.1
"""A restarted kubelet fails the pods whose plugin is not back, so it is noticed quickly."""

_log = logging.getLogger(__name__)


class Servers:
    """Keeps a server running, and registered, for each resource that it has been told of."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin
        self._servers: dict[str, _Server] = {}
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def resources(self) -> Collection[str]:
        return self._servers.keys()

    def serve(self, resources: Iterable[str]) -> None:
        for resource in resources:
            if resource not in self._servers:
                self._servers[resource] = _Server(self._plugin, resource)
                self._tasks.append(asyncio.create_task(self._servers[resource].run()))

    def register_again(self, resource: str) -> None:
        self._servers[resource].is_forgotten = True

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._plugin.offers, self._servers, self._tasks = {}, {}, []


class _Server(Allocator):
    def __init__(self, plugin: Plugin, resource: str) -> None:
        super().__init__(plugin, resource)
        self.is_forgotten = False
        """The kubelet has dropped our devices, although it keeps the stream open."""
        self._open_streams = 0
        self._watched = asyncio.Event()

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
            while self._open_streams and socket_exists():
                if self.is_forgotten:
                    return
                await asyncio.sleep(WATCH_SECONDS)

    async def GetDevicePluginOptions(self, _: object, __: Context) -> messages.DevicePluginOptions:
        return OPTIONS

    async def ListAndWatch(
        self, _: object, __: Context
    ) -> AsyncIterator[messages.ListAndWatchResponse]:
        changed, sent = asyncio.Event(), None
        self._plugin.streams.add(changed)
        self._open_streams += 1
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
            self._plugin.streams.discard(changed)
            self._open_streams -= 1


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
