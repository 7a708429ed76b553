"""The agent's end of the device plugin: it gives the keeper the lists, and answers its calls."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping

import grpc

from reslice.agent.deviceplugin.allocator import Allocator, CallError
from reslice.agent.deviceplugin.kubelet import POLL_SECONDS
from reslice.agent.deviceplugin.plugin import Plugin
from reslice.agent.deviceplugin.relay import (
    Call,
    DeviceList,
    KubeletRestart,
    Listed,
    Recall,
    Refusal,
    Serve,
)
from reslice.agent.hardware import DriverError, LibraryReplacedError
from reslice.agent.hardware.devices import Reading
from reslice.agent.link import Link
from reslice.agent.state.offers import OfferState
from reslice.kube.timing import sleep_until_set

TAKEOVER_SECONDS = 10
"""Held calls wait no longer for the Node, or for a GPU's first reading."""
READING_SECONDS = 2
"""For a reading that shows whether a device's last user has left. No pod is admitted meanwhile."""

ReadGpus = Callable[[], Awaitable[Mapping[int, Reading]]]


class Servers:
    """Has the keeper serve each resource that it has been told of."""

    def __init__(self, plugin: Plugin, keeper: Link, read_gpus: ReadGpus) -> None:
        self.kept: Collection[tuple[str, str]] = ()
        """What the keeper offers for the last agent, until this one takes over."""
        self._plugin = plugin
        self._keeper = keeper
        self._read_gpus = read_gpus
        self._allocators: dict[str, Allocator] = {}
        self._told: Mapping[str, DeviceList] = {}
        self._forgotten: set[str] = set()
        self._telling = asyncio.Lock()
        self._knows_enough = asyncio.Event()
        self._has_started = False
        self._listing: asyncio.Task[None] | None = None
        keeper.answer = self._answer

    @property
    def resources(self) -> Collection[str]:
        return self._allocators.keys()

    async def start(self) -> None:
        """Learns what the last agent has left with the keeper, the first time that it is called."""
        if not self._has_started:
            self._told, self._has_started = await self._keeper.ask(Recall()), True
            if not self._told:  # No admission outlasts a keeper, so the kubelet begins it anew.
                self._plugin.checkpoint.admitting = ()
            listed = [(name, it) for name, told in self._told.items() for it in told.devices]
            self.kept = {(name, device.uuid) for name, device in listed if device.healthy}
            self._plugin.lingering.resume(device.uuid for _, device in listed if device.is_awaited)

    def serve(self, resources: Iterable[str]) -> None:
        for resource in resources:
            if resource not in self._allocators:
                self._allocators[resource] = Allocator(self._plugin, resource, self._prepare_start)
        self._listing = self._listing or asyncio.create_task(self._keep_telling())

    def take_over(self) -> None:
        """This agent has seen the Node and every GPU, so it would refuse no held call wrongly."""
        self._knows_enough.set()

    def register_again(self, resource: str) -> None:
        self._forgotten.add(resource)
        self._plugin.changed.set()

    async def stop(self) -> None:
        """Returns once the sockets are closed, so that the next agent can make its own."""
        await self.start()
        if self._listing:
            self._listing.cancel()
        self._plugin.offers, self._allocators, self._listing, self.kept = {}, {}, None, ()
        if self._told:
            await self.tell()

    async def tell(self, *, always: bool = False) -> None:
        """Sends the lists that have changed, and returns once the kubelet has their options."""
        async with self._telling:
            lists = {resource: self._list(resource) for resource in self._allocators}
            if always or self._forgotten or lists != self._told:
                news = {r: None if it == self._told.get(r) else it for r, it in lists.items()}
                order, self._forgotten = Serve(news, sorted(self._forgotten)), set()
                self._told = lists
                await self._keeper.ask(order)

    async def _prepare_start(self, uuids: Collection[str]) -> None:
        """Has the kubelet call `PreStartContainer`, if a container on these must be held back."""
        await self._await_reading(uuids)
        with contextlib.suppress(TimeoutError, LibraryReplacedError):  # The next pass meets it too.
            await asyncio.wait_for(self._plugin.delivery.prepare_again(), READING_SECONDS)
        await self.tell()

    async def _await_reading(self, uuids: Collection[str]) -> None:
        """Reads the GPUs anew while the last user of one of these devices may still run."""
        plugin, began = self._plugin, time.monotonic()
        gpus = {offer.place.gpu for (_, uuid), offer in plugin.offers.items() if uuid in uuids}
        while plugin.lingering.awaited(uuids) and time.monotonic() < began + READING_SECONDS:
            await plugin.listing.begin_allocation()
            with contextlib.suppress(DriverError, OSError):  # The next pass meets it too.
                readings = await self._read_gpus()
                plugin.lingering.note_readings(readings.values(), plugin.held_uuids)
                plugin.wake()
                if all(readings[gpu].begun_at >= began for gpu in gpus & readings.keys()):
                    return
            await asyncio.sleep(POLL_SECONDS)

    async def _keep_telling(self) -> None:
        if self.kept:
            await sleep_until_set(self._knows_enough, TAKEOVER_SECONDS)
        self.kept = ()
        await self.tell(always=True)
        while await self._plugin.changed.wait():
            self._plugin.changed.clear()
            await self.tell()

    def _list(self, resource: str) -> DeviceList:
        plugin, offers = self._plugin, self._plugin.listed(resource)
        # A Topology Manager would confine the placeholder, or a pod whose devices are assigned,
        # to a NUMA node of its own choice.
        draining = any(offer.state is OfferState.DRAINING for offer in offers)
        numa_nodes = {} if draining or plugin.callers.expects(resource) else plugin.numa_nodes
        held = plugin.held_uuids.intersection(offer.address.uuid for offer in offers)
        awaited = plugin.lingering.awaited(held)
        devices = [
            Listed(
                offer.address.uuid,
                offer.ids,
                offer.healthy,
                numa_nodes.get(offer.place.gpu),
                offer.address.uuid in awaited,
            )
            for offer in offers
        ]
        # While the kubelet calls PreStartContainer, no container starts without the keeper.
        return DeviceList(devices, bool(awaited or (held and plugin.delivery.obstacles.of(held))))

    async def _answer(self, question: Call | KubeletRestart) -> object:
        checkpoint = self._plugin.checkpoint
        if isinstance(question, KubeletRestart):
            if not question.is_back:
                checkpoint.admitting = ()  # The kubelet begins a half-admitted container anew.
            self._plugin.note_kubelet_restart()
            return None
        resource, method, request, is_repeated = question
        if is_repeated and method == "Allocate":
            # The last agent may have recorded it, and the container would seem to be served.
            asked = {(resource, i) for each in request.container_requests for i in each.devices_ids}
            others = (g for g in checkpoint.admitting if (g.resource, g.device_id) not in asked)
            checkpoint.admitting = tuple(others)
        if resource not in self._allocators:
            return Refusal(grpc.StatusCode.UNAVAILABLE, f"{resource} is no longer served")
        try:
            return await getattr(self._allocators[resource], method)(request)
        except CallError as error:
            return Refusal(*error.args)
