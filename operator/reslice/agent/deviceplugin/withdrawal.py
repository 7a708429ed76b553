"""Tells kubelet and scheduler of devices, in the order that fails no pod."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from http import HTTPStatus

from reslice.agent.backend import KubeletError, NotWithdrawnError
from reslice.agent.cluster import Cluster, View, parsed_pods
from reslice.agent.deviceplugin.counting import SchedulerCounts
from reslice.agent.deviceplugin.kubelet import POLL_SECONDS
from reslice.agent.deviceplugin.other_schedulers import OtherSchedulers, room_beside
from reslice.agent.deviceplugin.placeholder import MOST_SCHEDULERS, Placeholders, SchedulerProbe
from reslice.agent.deviceplugin.plugin import Plugin
from reslice.agent.deviceplugin.server import Servers
from reslice.agent.state.offers import (
    Holders,
    Offer,
    OfferState,
    full_devices,
    offered_again,
    with_state,
)
from reslice.kube.api import ApiError
from reslice.model.layouts import Slice
from reslice.model.names import NAMESPACE
from reslice.model.nodes import Node
from reslice.model.text import listed

CONFIRM_SECONDS = 5
PLACEHOLDER_SECONDS = 5
BINDING_SECONDS = 0.25
"""For the scheduler to see a lower count, and to finish the binds that it began before."""
GUARD_SECONDS = 3
"""A placeholder hides idle slices of other GPUs, so it does not wait out a slow destroy."""
LINGER_SECONDS = 1
"""The scheduler must see the lower count before it sees the placeholder go."""
LEAVING_SECONDS = 15
"""For how long an old placeholder is waited for. One takes up to 7 s to go."""
OBJECTION_SECONDS = 2
"""For each of two lists. The kubelet admits no other pod meanwhile."""
STATUS_REPORT_SECONDS = 11
"""The kubelet's default of 10 s, with its jitter."""
STANDING_DOWN_SECONDS = 1.5
"""What `stand_down` takes on a busy node."""
CLOSED_SECONDS = 3
"""For the writes after the sockets have closed. The next agent waits meanwhile."""
DRIVER_UPGRADE = "paused-for-driver-upgrade"
"""How the GPU Operator's labels end while it replaces a node's driver."""
REVIEW_SECONDS = 4
"""An idle loop would sleep through a review of the refused binds that is due sooner."""


class Withdrawals:
    def __init__(
        self, cluster: Cluster, plugin: Plugin, servers: Servers, placeholders: Placeholders
    ) -> None:
        self._cluster = cluster
        self._plugin = plugin
        self._servers = servers
        self._placeholders = placeholders
        self._probe = SchedulerProbe(placeholders)
        self.counts = SchedulerCounts(placeholders)
        self._others = OtherSchedulers(cluster)
        self._arriving: str | None = None
        """The placeholder that a withdrawal is waiting for."""
        self._first_seen: dict[str, float] = {}
        self._guarded: dict[str, Collection[Slice]] = {}
        self._lowered_at = time.monotonic()
        self._left_to_kubelet: str | None = None
        """The resource whose capacity shows when the kubelet has reported."""
        self._may_report_soon = False

    async def advertise(self, node: Node | None) -> None:
        """Once the kubelet has our lists, put their counts on the Node, which saves up to 10 s.

        Only confirmed counts: a pod that is bound on a false one fails for good.
        """
        lists = {resource: self._plugin.listed(resource) for resource in self._servers.resources}
        healthy = {
            r: {i for o in offers if o.healthy for i in o.ids} for r, offers in lists.items()
        }
        deadline = time.monotonic() + CONFIRM_SECONDS
        while True:
            known = await self._plugin.kubelet.allocatable()
            if all(known.get(resource, set()) == ids for resource, ids in healthy.items()):
                break
            if time.monotonic() > deadline:
                # A kubelet that is late to notice our predecessor's end can take it for ours.
                for resource in (r for r, ids in healthy.items() if ids and not known.get(r)):
                    self._servers.register_again(resource)
                raise KubeletError(f"the kubelet has not taken our devices in {CONFIRM_SECONDS} s")
            await asyncio.sleep(POLL_SECONDS)
        capacity = {r: _size(offers) for r, offers in lists.items() if r != self._left_to_kubelet}
        allocatable = {resource: len(ids) for resource, ids in healthy.items()}
        if node:
            await self._others.review(node, allocatable, self._plugin.offers.values())
        if node is None or any(node.allocatable.get(r, 0) != n for r, n in allocatable.items()):
            await self._cluster.set_counts(capacity, allocatable)
            if node is None or any(node.allocatable.get(r, 0) > n for r, n in allocatable.items()):
                self._lowered_at = time.monotonic()

    async def release_placeholders(self, view: View, being_destroyed: set[Slice]) -> bool:
        """Delete each one whose work is done, a crash's leftovers too. True if any is left."""
        if not self._servers.resources:
            await self._others.review(view.node, {}, ())
        await self._placeholders.follow(view)
        now = time.monotonic()
        self._first_seen = {
            p.name: self._first_seen.get(p.name, now) for p in self._placeholders.guards
        }
        standing = [p.name for p in self._placeholders.guards if not p.terminating]
        self._guarded = {name: self._guarded.get(name, ()) for name in standing}
        await self._probe.listen(self.counts.probes)
        bound = {p.name for p in self._placeholders.guards if p.node and not p.finished}
        unheard = bound if self._probe.awake_since < self._lowered_at + BINDING_SECONDS else ()
        for name, places in self._guarded.items():
            if name in unheard:
                if now >= self._lowered_at + BINDING_SECONDS:
                    await self._probe.ask()
                continue
            is_needed = being_destroyed.intersection(places)
            if is_needed and now < self._first_seen[name] + GUARD_SECONDS:
                continue
            if now >= max(self._lowered_at + LINGER_SECONDS, self._cluster.scheduler_lag.ends_at):
                await self._placeholders.delete(name)
        is_reviewing = self._others.next_review_seconds < REVIEW_SECONDS
        return bool(standing) or self._probe.is_awaited or self.counts.is_asking or is_reviewing

    def object_to_leftover(self, view: View) -> None:
        """A killed agent's placeholder may still be on its way, with another pod behind it."""
        arriving = (p for p in view.pods if p.placeholder and not (p.admitted or p.terminating))
        self._plugin.callers.objection = self._arriving = None
        if pod := next((p for p in arriving if not self._guarded.get(p.name)), None):
            self._arriving = pod.name
            self._plugin.callers.objection = partial(self._objection, Counter(pod.requests))

    def must_wait(self, view: View, places: Collection[Slice]) -> bool:
        """An old placeholder still counts against allocatable, and may leave no room for a new."""
        horizon = time.monotonic() - LEAVING_SECONDS
        leaving = [
            p for p in self._placeholders.guards if self._first_seen.get(p.name, 0) > horizon
        ]
        for resource, count in self._on_offer(places).items():
            promised = sum(pod.requests.get(resource, 0) for pod in view.pods)
            if count > self._healthy(resource) - promised and any(
                resource in p.requests for p in leaving
            ):
                return True
        return False

    async def drain(self, view: View, holders: Holders) -> None:
        """Stop offering slices that pods still hold, so that they are not handed on.

        The scheduler is told first. Unless the holder outlives that news, a pod may be on its way
        to the slice, which must therefore stay on offer.
        """
        counts = self._on_offer(holders)
        if not counts or view.awaits_admission(counts):
            return
        if self._cluster.scheduler_lag.seconds_left or self._probe.is_awaited:
            return
        lowered = {resource: self._healthy(resource) - count for resource, count in counts.items()}
        await self._cluster.set_counts({}, lowered)
        await self._probe.ask()
        await asyncio.sleep(BINDING_SECONDS)
        await self._others.refuse(await self._others.pods_asking(counts))
        later = await self._cluster.read() if await self._probe.is_answered() else None
        staying = {p.key for p in later.pods} if later and later.is_calm_at(lowered) else set()
        steady = {place: pods for place, pods in holders.items() if pods <= staying}
        marked = await self._still_held(steady)
        self._mark([self._plugin.offers[key].place for key in marked], OfferState.WITHDRAWN)
        await self.advertise(None)
        await self._offer_again(marked - await self._still_held(steady))

    async def _still_held(self, holders: Holders) -> set[tuple[str, str]]:
        """The kubelet knows of a pod's end before the API does."""
        offers = self._plugin.offers
        now = full_devices(offers, await self._plugin.listing.holdings())
        same = {place for place, pods in holders.items() if now.get(place) == pods}
        return {key for key, offer in offers.items() if offer.place in same}

    async def _offer_again(self, keys: Collection[tuple[str, str]]) -> None:
        if keys:
            self._plugin.publish(offered_again(self._plugin.offers, keys))
            await self.advertise(None)

    async def await_status_report(self) -> None:
        """Returns just after the kubelet has reported, when its next report is furthest off.

        One that fell into `stand_down` would restore the counts for a plugin that is closing. The
        kubelet writes only what differs, so it is given a capacity to put right. No scheduler
        reads that, and pods are served meanwhile.
        """
        sizes = [(_size(self._plugin.listed(name)), name) for name in self._servers.resources]
        if not (sizes and (node := self._cluster.watched_node)):
            return
        # The GPU pods are gone by then, and the driver cannot be unloaded while we hold it open.
        if any(value.endswith(DRIVER_UPGRADE) for value in node.labels.values()):
            return
        size, resource = max(sizes)
        self._left_to_kubelet, wrong = resource, size + 1
        self._may_report_soon, began = True, time.monotonic()
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(STATUS_REPORT_SECONDS):
                await self._cluster.set_counts({resource: wrong}, {})
                while node := self._cluster.watched_node:
                    if node.capacity.get(resource) != wrong:
                        # The time between two reports is at least as long as this wait.
                        self._may_report_soon = time.monotonic() - began < STANDING_DOWN_SECONDS
                        return
                    await asyncio.sleep(POLL_SECONDS)

    async def stand_down(self) -> None:
        """Stop serving. The scheduler is told first: the kubelet would take up to 10 s.

        Where a report may restore the counts just as the sockets close, the pods that wait are
        also refused by name until the counts stand at 0.
        """
        nothing, by_name = dict.fromkeys(self._servers.resources, 0), self._may_report_soon
        if nothing:
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(CONFIRM_SECONDS):
                    await self._let_last_pods_in(nothing, refuses_all=by_name)
        await self._servers.stop()
        if nothing:
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(CLOSED_SECONDS):
                    await self._cluster.set_counts({}, nothing)  # The kubelet may have undone it.
                    if by_name:
                        await self._let_last_pods_in(nothing)
                        await self._others.admit_again()

    async def let_last_pods_in(self, places: Collection[Slice]) -> None:
        """Tell the scheduler first of devices that must leave the offer without a placeholder."""
        if counts := self._on_offer(places):
            lowered = {name: self._healthy(name) - count for name, count in counts.items()}
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(CONFIRM_SECONDS):
                    await self._let_last_pods_in(lowered)

    async def _let_last_pods_in(
        self, lowered: Mapping[str, int], refuses_all: bool = False
    ) -> None:
        while True:
            await self._cluster.set_counts({}, lowered)
            await asyncio.sleep(BINDING_SECONDS)
            if refuses_all:
                await self._others.refuse_all(lowered)
            else:
                await self._others.refuse(await self._others.pods_asking(lowered))
            if (await self._cluster.read()).is_calm_at(lowered):
                return

    async def withdraw(
        self, places: Collection[Slice], in_use: Collection[tuple[str, str]]
    ) -> bool:
        """Make sure that no pod holds these devices or is on its way to them.

        Returns False if a pod got there first. The placeholder stays until a later pass.
        """
        counts = self._on_offer(places)
        if not counts:
            return True
        # Each slice that drains hides an idle one from the scheduler, so the drain pauses.
        withdrawn = (key for key, offer in self._plugin.offers.items() if not offer.healthy)
        await self._offer_again([key for key in withdrawn if key in in_use and key[0] in counts])
        await self._ask_other_schedulers(counts)
        self._mark(places, OfferState.DRAINING)
        name, held = None, False
        try:
            # First, because the kubelet's call can overtake the API server's answer.
            self._plugin.callers.objection = partial(self._objection, counts)
            name = self._arriving = await self._create_placeholder(counts)
            self._guarded[name] = places
            held = await self._placeholder_holds(name, counts.total())
        finally:
            self._plugin.callers.objection = self._arriving = None
            self._mark(places, OfferState.WITHDRAWN if held else OfferState.OFFERED)
            if name and not held:
                await self._placeholders.delete(name)
        if held:
            await self.advertise(None)
        return held

    async def _ask_other_schedulers(self, counts: Counter[str]) -> None:
        """Gives way to a pod that is known to be on its way, and shuts out those that may be."""
        pods = await self._others.pods_asking(counts)
        schedulers = list(dict.fromkeys(each.scheduler for each in pods))[:MOST_SCHEDULERS]
        if promising := await self._placeholders.promised_by(schedulers, counts):
            raise NotWithdrawnError(f"{listed(promising)} has promised them to a pod")
        await self._others.refuse(pods)

    async def _objection(self, counts: Counter[str], resource: str, size: int) -> str | None:
        """Says why the placeholder must not have its devices, if this call is for it.

        It is bound by now, and a scheduler sees that before any pod that is created later. Each
        earlier pod is shut out here, or else is bound already and would fail behind it.
        """
        if size != counts[resource]:
            return None
        try:
            # A queue that is too long to list again must not stop every withdrawal.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(OBJECTION_SECONDS):
                    await self._others.refuse(await self._others.pods_asking([resource]))
            async with asyncio.timeout(OBJECTION_SECONDS):
                pods = parsed_pods(await self._cluster.pods())
            if room_beside(pods, {resource: self._healthy(resource)})[resource] >= 0:
                return None
            cause = "another scheduler has bound a pod for them"
        except (ApiError, TimeoutError) as error:
            cause = f"cannot shut out other schedulers' pods: {str(error) or 'timed out'}"
        with contextlib.suppress(KubeletError):
            roster = await self._plugin.kubelet.roster(resource)
            if any(
                each.pod == f"{NAMESPACE}/{self._arriving}" and not each.served for each in roster
            ):
                # An older kubelet goes on listing a pod that it has turned away.
                self._plugin.callers.objection = None
                return cause
        return None

    async def _create_placeholder(self, counts: Counter[str]) -> str:
        try:
            return await self._placeholders.create(counts)
        except ApiError as error:
            if not HTTPStatus.BAD_REQUEST <= error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                raise
            raise NotWithdrawnError(f"the placeholder pod was refused: {error}") from None

    async def _placeholder_holds(self, name: str, count: int) -> bool:
        draining = (o for o in self._plugin.offers.values() if o.state is OfferState.DRAINING)
        wanted = {(offer.resource, id_) for offer in draining for id_ in offer.ids}
        deadline = time.monotonic() + PLACEHOLDER_SECONDS
        while time.monotonic() < deadline:
            holdings = await self._plugin.listing.holdings()
            # First, because a kubelet can give one device to two pods.
            if any((h.resource, h.device_id) in wanted and not h.by_placeholder for h in holdings):
                return False
            held = {(h.resource, h.device_id) for h in holdings if h.pod == f"{NAMESPACE}/{name}"}
            if held == wanted:
                return True
            if len(held) == count:
                raise NotWithdrawnError("the kubelet gave the placeholder pod other devices")
            await asyncio.sleep(POLL_SECONDS)
        cause = await self._placeholders.holdup(name)
        raise NotWithdrawnError(
            f"the placeholder pod got no devices in {PLACEHOLDER_SECONDS} s: {cause}"
        )

    def _on_offer(self, places: Collection[Slice]) -> Counter[str]:
        offers = self._plugin.offers.values()
        return Counter(o.resource for o in offers if o.healthy and o.place in places for _ in o.ids)

    def _healthy(self, resource: str) -> int:
        return _size(offer for offer in self._plugin.listed(resource) if offer.healthy)

    def _mark(self, places: Collection[Slice], state: OfferState) -> None:
        self._plugin.publish(with_state(self._plugin.offers, places, state))


def _size(offers: Iterable[Offer]) -> int:
    return sum(offer.shape.size for offer in offers)
