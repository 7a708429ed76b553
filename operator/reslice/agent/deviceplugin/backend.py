"""The device plugin as the agent's loop sees it: each pass's state becomes its offers."""

import asyncio
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from reslice.agent.backend import Publication
from reslice.agent.cluster import Cluster, View, parsed_pods
from reslice.agent.deviceplugin.allowances import allowances
from reslice.agent.deviceplugin.callers import Callers
from reslice.agent.deviceplugin.choosing.steering import Guide, ranking
from reslice.agent.deviceplugin.dry_run import DryRun
from reslice.agent.deviceplugin.kubelet import Kubelet
from reslice.agent.deviceplugin.other_plugins import live_sockets, other_plugin, strange_holding
from reslice.agent.deviceplugin.placeholder import Placeholders
from reslice.agent.deviceplugin.plugin import Plugin
from reslice.agent.deviceplugin.server import ReadGpus, Servers
from reslice.agent.deviceplugin.withdrawal import Withdrawals
from reslice.agent.hardware.devices import Device, Reading
from reslice.agent.link import Link
from reslice.agent.runtime.delivery import Delivery
from reslice.agent.runtime.readiness import errors_of, get_ready
from reslice.agent.state.checkpoint import Checkpoint
from reslice.agent.state.health import faulty_places
from reslice.agent.state.node import NodeState, devices_of, gpus_of, is_doomed
from reslice.agent.state.offers import (
    Offers,
    OfferState,
    full_devices,
    next_offers,
    with_state,
)
from reslice.agent.state.shapes import Former
from reslice.agent.state.usage import Allocation, Allowance, Usage, recovered, settle
from reslice.kube.events import EventRecorder, Notice, Subject
from reslice.model.annotations import Spec
from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.model.records import Json
from reslice.model.shares import Shape, uuid_of

RELEASE_SECONDS = 0.25
"""Between two looks at a placeholder that has yet to be deleted."""


class DevicePlugin:
    """Implements `Backend`."""

    def __init__(
        self,
        cluster: Cluster,
        kubelet: Kubelet,
        keeper: Link,
        checkpoint: Checkpoint,
        delivery: Delivery,
        placeholder_image: str,
        wake: Callable[[], None],
        read_gpus: ReadGpus,
    ) -> None:
        self._cluster = cluster
        self._kubelet = kubelet
        self._checkpoint = checkpoint
        self._delivery = delivery
        callers = Callers(cluster, kubelet, cluster.node)
        self._plugin = Plugin(kubelet, checkpoint, delivery, wake, callers)
        self._servers = Servers(self._plugin, keeper, read_gpus)
        placeholders = Placeholders(cluster, placeholder_image)
        self._withdrawals = Withdrawals(cluster, self._plugin, self._servers, placeholders)
        self._dry_run = DryRun(cluster.api, placeholder_image, wake)
        self._recorder = EventRecorder(cluster.api, cluster.node)
        self._suspended: set[tuple[str, str]] = set()
        """Off offer only because no container could use them."""
        cluster.on_spec = self._note_spec

    @property
    def offers(self) -> Offers:
        return self._plugin.offers

    async def run(self) -> None:
        await asyncio.gather(self._dry_run.run(), self._recorder.run())

    async def holders(self, view: View | None, readings: Mapping[int, Reading]) -> Usage:
        plugin, checkpoint = self._plugin, self._checkpoint
        await self._servers.start()
        if view:
            plugin.callers.note(view)
        plugin.lingering.note_readings(readings.values(), plugin.held_uuids)
        # Here too, because no pass gets as far as `publish` while the kubelet lists no pods.
        faulty = faulty_places(checkpoint.faults, (offer.place for offer in self.offers.values()))
        plugin.in_pods -= {key for key, offer in self.offers.items() if offer.place in faulty}
        plugin.publish(with_state(self.offers, faulty, OfferState.WITHDRAWN))
        if view is None:
            holdings = await plugin.listing.holdings()
            listed = settle({}, holdings, (), devices_of(readings))
            return Usage(holdings, checkpoint.allocations | listed)
        records = checkpoint.allocations
        devices = plugin.lingering.without_residents(devices_of(readings))
        usage = await self._settled(records, view.pods, devices)
        listed_ids = {holding.device_id for holding in usage.holdings}
        if any(usage.allocations.get(id_) != records[id_] for id_ in records.keys() - listed_ids):
            # The view may predate the pod that a record is for. Only a newer list may end one.
            usage = await self._settled(records, parsed_pods(await self._cluster.pods()), devices)
        await checkpoint.revise(records, usage.allocations)
        return replace(usage, allocations=checkpoint.allocations)

    async def publish(self, view: View, state: NodeState, withheld: set[Slice]) -> Publication:
        node, other = view.node, await self._other_plugin(state, view.raw_pods)
        serving = self._checkpoint.serving and not other
        if serving:
            self._withdrawals.object_to_leftover(view)
            unusable = await self._prepare(state)
            await self._withdrawals.let_last_pods_in(unusable)
            await self._offer(node.spec, state, withheld, unusable)
            if not any(reading.is_blank for reading in state.readings.values()):
                self._servers.take_over()
            await self._withdrawals.advertise(node)
            obstacle = self._delivery.obstacles.of_node
        else:
            await self.stop()
            unusable, obstacle = {}, await self._delivery.check()
        undersized = self._plugin.undersized
        self._recorder.record(_shortfalls(undersized, state.usage, view.pods, self.offers))
        refusal = self._dry_run.refusal(node, self._servers.resources, serving=serving)
        errors = errors_of(unusable, node.spec, obstacle)
        counted = await self._withdrawals.counts.confirm(view, list(self.offers.values()))
        return Publication(serving, obstacle, errors, other, refusal, counted)

    async def resume(self, state: NodeState) -> None:
        """Offers nothing new, since the Node's spec may withhold it."""
        has_served = self._checkpoint.offered or self._servers.resources
        if not has_served or await self._other_plugin(state, ()):
            return
        known = self._checkpoint.awaited(self.offers) | self._suspended
        new = {
            d.place
            for d in state.devices
            if d.address and (state.shapes[d.place].resource, d.address.uuid) not in known
        }
        withheld = new | state.taken_unbeknown | state.being_destroyed
        await self._offer(Spec(), state, withheld, await self._prepare(state))

    async def clean_up(self, view: View, state: NodeState) -> float:
        any_left = await self._withdrawals.release_placeholders(view, state.being_destroyed)
        return RELEASE_SECONDS if any_left else math.inf

    def can_withdraw(self, view: View, places: Collection[Slice]) -> bool:
        return not self._withdrawals.must_wait(view, places)

    async def withdraw(self, state: NodeState, places: Collection[Slice]) -> bool:
        return await self._withdrawals.withdraw(places, state.held)

    async def drain(self, view: View, state: NodeState, places: Collection[Slice]) -> None:
        if self._plugin.is_readmitting:
            return
        staying = {pod.key for pod in view.pods if not pod.terminating}
        full = full_devices(self.offers, state.usage.holdings).items()
        await self._withdrawals.drain(view, {p: h for p, h in full if p in places and h <= staying})

    def allowances(self, view: View, state: NodeState) -> list[Allowance]:
        usage, gpus = state.usage, gpus_of(state.readings)
        return allowances(view.pods, usage.holdings, usage.grants, self.offers, state.rules, gpus)

    async def prepare_stop(self) -> None:
        await self._withdrawals.await_status_report()

    async def stop(self) -> None:
        self._suspended = set()
        await self._withdrawals.stand_down()

    def _note_spec(self, spec: Spec) -> None:
        """A pass can take seconds, and an assigned pod follows its reservation at once."""
        self._plugin.callers.note_spec(spec)
        self._plugin.publish(self.offers)  # With or without their NUMA nodes.

    async def _settled(
        self, records: Mapping[str, Allocation], pods: tuple[Pod, ...], devices: Collection[Device]
    ) -> Usage:
        holdings, grants = await self._plugin.listing.holdings(), self._kubelet.checkpoint()
        known = recovered(grants, pods, devices) | dict(records)
        return Usage(holdings, settle(known, holdings, pods, devices), grants, pods)

    async def _other_plugin(self, state: NodeState, pods: Iterable[Json]) -> str | None:
        sockets = live_sockets(self._kubelet.plugin_dir)
        strange = strange_holding(state.usage.holdings)
        if not sockets:
            return strange
        known = await self._kubelet.allocatable()
        foreign = {name: ids for name, ids in known.items() if name not in self._servers.resources}
        uuids = {gpu.uuid for gpu in gpus_of(state.readings)}
        uuids.update(uuid for device in state.devices for uuid in device.uuids)
        return other_plugin(sockets, foreign, uuids, pods) or strange

    async def _prepare(self, state: NodeState) -> dict[Slice, str]:
        return await get_ready(self._delivery, state, self.offers, self._checkpoint)

    async def _offer(
        self, spec: Spec, state: NodeState, withheld: set[Slice], unusable: Collection[Slice]
    ) -> None:
        """`withheld` devices stay on offer if they are. `unusable` ones leave it."""
        plugin, devices = self._plugin, state.devices
        keys = {d.place: (state.shapes[d.place].resource, u) for d in devices for u in d.uuids}
        # The keeper has gone on offering these, so a pod may be waiting for one.
        withheld = {place for place in withheld if keys.get(place) not in self._servers.kept}
        offers = next_offers(self.offers, devices, withheld, state.faulty, state.shapes)
        healthy = {key for key, offer in offers.items() if offer.healthy}
        self._suspended = {key for key in healthy if offers[key].place in unusable}
        offered = healthy - self._suspended
        if any(reading.is_blank for reading in state.readings.values()):
            offered |= self._checkpoint.awaited(offers)
        await self._checkpoint.note_offers(offered, self._shapes_to_keep(state, offered))
        gpus = gpus_of(state.readings)
        plugin.guide = Guide(
            ranking(spec, devices, state.used),
            _shunned(spec, state),
            {gpu.index: gpu.links for gpu in gpus} if any(gpu.links for gpu in gpus) else {},
            state.rules,
            {gpu.index: gpu for gpu in gpus},
        )
        plugin.numa_nodes = {g.index: g.numa_node for g in gpus if g.numa_node is not None}
        plugin.departed, plugin.unusable = state.departed, unusable
        plugin.in_pods = state.held - {keys.get(place) for place in state.taken_unbeknown}
        plugin.publish(offers)
        self._servers.serve(state.resources)

    def _shapes_to_keep(self, state: NodeState, offered: set[tuple[str, str]]) -> dict[str, Former]:
        """Includes devices that NVML does not show now, and that may return with their pods."""
        needed = {uuid for _, uuid in offered}.union(map(uuid_of, state.usage.allocations))
        needed.update(holding.uuid for holding in state.usage.holdings)
        shapes = {uuid: old for uuid, old in self._checkpoint.shapes.items() if uuid in needed}
        for device in state.devices:
            if device.address:
                shapes.pop(device.address.uuid, None)
                if (shape := state.shapes[device.place]) != Shape(device.resource):
                    shapes[device.address.uuid] = Former(device.place.instance.profile, shape)
        return shapes


def _shunned(spec: Spec, state: NodeState) -> set[Slice]:
    strays = {d.place for d in state.devices if d.processes and not state.usage.is_held(d)}
    return state.outdated | strays | {place for place in state.shapes if is_doomed(spec, place)}


def _shortfalls(
    undersized: Collection[str], usage: Usage, pods: Iterable[Pod], offers: Offers
) -> Iterator[Notice]:
    """Tells a pod that its shares are of an older and smaller unit than its policy's.

    A device in use keeps its free shares on offer: refusing them would fail pods for an edit.
    """
    records = ((id_, usage.allocations.get(id_)) for id_ in sorted(undersized))
    held = {r.pod: offers.get((r.resource, uuid_of(id_))) for id_, r in records if r}
    for pod in pods:
        if offer := held.get(pod.key):
            message = (
                f"Its shares of {offer.resource} have {offer.shape.mib} MiB each, which is less "
                f"than that name now stands for. GPU {offer.place.gpu} keeps that older unit "
                "until its pods have ended, and no other device on the node had room."
            )
            subject = Subject("Pod", pod.namespace, pod.name, pod.uid)
            yield Notice(subject, "SmallerShares", message, once=True)
