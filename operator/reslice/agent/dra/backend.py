"""The DRA driver as the agent's loop sees it: each pass's state says which placements are open.

A device closes once a pod has it. When it is free again, the planner has the first word. The
scheduler would otherwise hand it to the next like pod, and a busy GPU would never change shape.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from http import HTTPStatus
from pathlib import Path

from reslice.agent.backend import KubeletError, Publication
from reslice.agent.cluster import Cluster, View
from reslice.agent.dra.evidence import has_cdi
from reslice.agent.dra.pools import Pools
from reslice.agent.dra.preparing import Preparer
from reslice.agent.dra.server import Server
from reslice.agent.hardware.devices import Reading
from reslice.agent.link import Link
from reslice.agent.runtime.delivery import Delivery
from reslice.agent.runtime.readiness import errors_of, get_ready
from reslice.agent.state.checkpoint import Checkpoint
from reslice.agent.state.node import NodeState
from reslice.agent.state.offers import Offers, OfferState, next_offers, with_state
from reslice.agent.state.usage import Allowance, Usage
from reslice.kube.api import ApiError
from reslice.model.dra.descriptions import DraStatus
from reslice.model.dra.slices import slice_specs
from reslice.model.layouts import Slice
from reslice.model.nodes import Node

FREED_SECONDS = 2
"""For the planner to reserve a freed device, or to have it destroyed."""
WAITING_SECONDS = 0.25
"""Between two passes while the kubelet waits."""
CLOSING_SECONDS = 3

ClearRemains = Callable[[View, NodeState], Awaitable[str | None]]
"""Tidies up after a device plugin, or says why that still has the node."""


class DraDriver:
    """Implements `Backend`."""

    def __init__(
        self,
        cluster: Cluster,
        kubelet_dir: Path,
        keeper: Link,
        checkpoint: Checkpoint,
        delivery: Delivery,
        wake: Callable[[], None],
        clear_remains: ClearRemains,
    ) -> None:
        self.offers: Offers = {}
        self._keeper, self._checkpoint, self._delivery = keeper, checkpoint, delivery
        self._clear_remains = clear_remains
        self._pools = Pools(cluster.api, cluster.node, wake)
        self._preparer = Preparer(cluster, checkpoint, delivery)
        self._server = Server(kubelet_dir, wake, self._preparer.unprepare)
        self._server.on_failure = self._preparer.note_failure
        self._listed: tuple[Node, Mapping[int, Reading]] | None = None
        self._opens_at: dict[Slice, float] = {}
        self._keeper_knows: bool | None = None
        self._unprepared_start: str | None = None

    async def run(self) -> None:
        await self._pools.run()

    async def holders(self, view: View | None, readings: Mapping[int, Reading]) -> Usage:
        if view is None:
            return Usage((), self._checkpoint.allocations)
        return await self._preparer.usage(view, readings)

    async def publish(self, view: View, state: NodeState, withheld: set[Slice]) -> Publication:
        other = await self._other_plugin(view, state)
        cdi = has_cdi(view.runtime, self._delivery.settings.host)
        try:
            if other or not self._checkpoint.serving:
                self.offers, self._listed = {}, None
                # The kubelet cannot end a pod with a claim while no plugin has the driver's name.
                await self._serve(bool(self._preparer.claims) and not self._server.other_driver)
                await self._pools.publish(view.node, {})
                dra = await self._status(view, state, cdi)
                return Publication(False, await self._delivery.check(), other_plugin=other, dra=dra)
            await self._serve(True)
            obstacle, errors = await self._offer(view, state, withheld, cdi)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            raise KubeletError(
                "DRA needs Kubernetes 1.34, which serves resource.k8s.io/v1"
            ) from None
        return Publication(True, obstacle, errors, dra=await self._status(view, state, cdi))

    async def resume(self, state: NodeState) -> None:
        """Without the API server no claim can be read, but the kubelet can still unprepare one."""
        if self._keeper_knows is None and not self._server.other_driver:
            await self._serve(True)

    async def clean_up(self, view: View, state: NodeState) -> float:
        calls, now = self._server.calls, time.monotonic()
        seconds = [at - now for at in self._opens_at.values() if at > now]
        if self._listed and not self._delivery.obstacles.of_node:
            seconds.append(await self._preparer.prompt_kubelet(calls, view))
        is_awaited = any(not call.answer.done() for call in calls)
        return min([*seconds, WAITING_SECONDS if is_awaited else math.inf])

    def can_withdraw(self, view: View, places: Collection[Slice]) -> bool:
        return True

    async def withdraw(self, state: NodeState, places: Collection[Slice]) -> bool:
        """A pod that is allocated one of them all the same has it made again."""
        self.offers = with_state(self.offers, places, OfferState.WITHDRAWN)
        await self._list()
        return True

    async def drain(self, view: View, state: NodeState, places: Collection[Slice]) -> None:
        """A device that a pod holds is closed already."""

    def allowances(self, view: View, state: NodeState) -> list[Allowance]:
        return []

    async def prepare_stop(self) -> None:
        """Any time will do: a pod that is on its way waits for the next agent."""

    async def stop(self) -> None:
        self.offers = {}
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(CLOSING_SECONDS):
                await self._list()
        await self._serve(False)

    async def _serve(self, is_serving: bool) -> None:
        if is_serving != self._keeper_knows:
            await self._keeper.ask(is_serving)
            self._keeper_knows = is_serving
        await (self._server.start() if is_serving else self._server.stop())

    async def _other_plugin(self, view: View, state: NodeState) -> str | None:
        if socket := self._server.other_driver:
            return f"NVIDIA's DRA driver, at the socket {socket}"
        strange = (it for it in self._preparer.claims.values() if not it.places)
        if claim := next(strange, None):
            return f"pod {claim.pods[0].key} still has devices from NVIDIA's DRA driver"
        return await self._clear_remains(view, state)

    async def _offer(
        self, view: View, state: NodeState, withheld: set[Slice], cdi: bool | None
    ) -> tuple[str | None, dict[int, str]]:
        """Returns why nothing is offered, and by GPU why one device is not."""
        unusable = await get_ready(self._delivery, state, self.offers, self._checkpoint)
        await self._preparer.answer(self._server.calls, view, state, unusable)
        obstacle = self._delivery.obstacles.of_node or self._obstacle(view, state, cdi)
        closed = {*withheld, *unusable, *self._kept_for_planner(view, state)}
        self._listed = view.node, state.readings
        offers = next_offers({}, state.devices, closed, state.faulty)
        self.offers = with_state(offers, state.shapes if obstacle else (), OfferState.WITHDRAWN)
        await self._list()
        if self._pools.drops_counters and not obstacle:
            return await self._offer(view, state, withheld, cdi)
        await self._checkpoint.note_offers(
            key for key, it in offers.items() if it.place not in unusable
        )
        return obstacle, errors_of(unusable, view.node.spec, obstacle)

    def _obstacle(self, view: View, state: NodeState, cdi: bool | None) -> str | None:
        self._unprepared_start = self._unprepared_start or self._preparer.started_unprepared(view)
        if cdi is False:
            return f"{view.runtime} has no CDI, or has it off, so pods would start without devices"
        if pod := self._unprepared_start:
            return (
                f"the kubelet started pod {pod} without asking for its devices: give it the "
                "feature gate DRAExtendedResource, and restart the agent"
            )
        if self._pools.drops_counters:
            return (
                "the API server drops the devices' counters: give it the feature gate "
                "DRAPartitionableDevices, and restart the agent"
            )
        if state.rules:
            return f"SharingPolicy {state.rules[0].policy} cannot be served through DRA"
        return self._server.obstacle

    def _kept_for_planner(self, view: View, state: NodeState) -> set[Slice]:
        """Returns the devices that are held or just freed, or that could mislead the scheduler."""
        now, held = time.monotonic(), {d.place for d in state.devices if state.usage.is_held(d)}
        bound = {pod.uid for pod in view.pods}
        standing = (it for it in view.node.spec.reservations if it.until > time.time())
        waiting = [it for it in standing if not (it.is_hold or it.uid in bound)]
        reserved = {place for reservation in waiting for place in reservation.slices}
        self._opens_at = {
            place: min(at, now + FREED_SECONDS)
            for place, at in self._opens_at.items()
            if at > now and place not in reserved and place in state.shapes
        } | dict.fromkeys(held, math.inf)
        # The scheduler would take any like devices rather than those that go together. Each that
        # breaks a matchAttribute also keeps its counters for the rest of the search, in 1.34.
        if any(len(reservation.slices) > 1 for reservation in waiting):
            return held | (state.shapes.keys() - reserved)
        return set(self._opens_at)

    async def _list(self) -> None:
        if not self._listed:
            return
        (node, readings), is_split = self._listed, await self._pools.is_split()
        opened = [offer.place for offer in self.offers.values() if offer.healthy]
        pools = {
            index: slice_specs(
                node.name,
                reading.gpu,
                reading.description,
                {place.instance for place in opened if place.gpu == index},
                is_split=is_split,
            )
            for index, reading in readings.items()
            if reading.gpu and reading.description
        }
        await self._pools.publish(node, pools)

    async def _status(self, view: View, state: NodeState, cdi: bool | None) -> DraStatus:
        return DraStatus(
            {index: it.description for index, it in state.readings.items() if it.description},
            reuses_init_devices=await self._pools.is_split(),
            has_verified_cdi=bool(cdi),
            unprepared=self._preparer.unprepared(view) if self._listed else {},
        )
