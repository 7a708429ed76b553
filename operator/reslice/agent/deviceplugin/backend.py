"""Turns each state into the device plugin's offers."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from reslice.agent.deviceplugin.choosing.steering import Guide, is_doomed, ranking
from reslice.agent.deviceplugin.other_plugins import live_sockets, other_plugin, strange_holding
from reslice.agent.deviceplugin.server import Plugin
from reslice.agent.state.health import faulty_places
from reslice.agent.state.node import NodeState, gpus_of
from reslice.agent.state.offers import Offers, OfferState, next_offers, with_state
from reslice.agent.state.readiness import unready
from reslice.agent.state.shapes import Former
from reslice.agent.state.usage import Usage
from reslice.kube.events import Notice, Subject
from reslice.model.annotations import Spec
from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.model.records import Json
from reslice.model.shares import Shape, uuid_of


class Offering:
    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin

    async def other_plugin(self, state: NodeState, pods: Iterable[Json]) -> str | None:
        kubelet = self._plugin.kubelet
        sockets = live_sockets(kubelet.plugin_dir)
        strange = strange_holding(state.usage.holdings)
        if not sockets:
            return strange
        known = await kubelet.allocatable()
        foreign = {name: ids for name, ids in known.items() if name not in self._plugin.resources}
        uuids = {gpu.uuid for gpu in gpus_of(state.readings)}
        uuids.update(uuid for device in state.devices for uuid in device.uuids)
        return other_plugin(sockets, foreign, uuids, pods) or strange

    async def prepare(self, state: NodeState) -> dict[Slice, str]:
        """Get the devices ready for `publish`. Returns why a container could not use one."""
        plugin = self._plugin
        wanted = {uuid for _, uuid in plugin.offers}.union(h.uuid for h in state.usage.holdings)
        obstacles = await plugin.delivery.prepare(state.devices, wanted)
        causes = {d.place: cause for d in state.devices if (cause := obstacles.of(d.uuids))}
        recent, has_mounts = (
            plugin.checkpoint.offered_since_boot,
            bool(plugin.delivery.settings.mounts),
        )
        return unready(state, plugin.offers, recent, has_mounts=has_mounts) | causes

    async def publish(
        self, spec: Spec, state: NodeState, withheld: set[Slice], unusable: Collection[Slice]
    ) -> None:
        """`withheld` devices stay on offer if they are. `unusable` ones leave it."""
        plugin, devices = self._plugin, state.devices
        offers = next_offers(plugin.offers, devices, withheld, state.faulty, state.shapes)
        offers = with_state(offers, unusable, OfferState.WITHDRAWN)
        healthy = {key for key, offer in offers.items() if offer.healthy}
        unseen = any(reading.is_blank for reading in state.readings.values())
        offered = healthy | self._awaited(offers) if unseen else healthy
        await plugin.checkpoint.note_offers(offered, self._shapes_to_keep(state, offered))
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
        plugin.publish(offers, state.resources)

    @property
    def on_offer(self) -> set[tuple[str, str]]:
        offers = self._plugin.offers
        return {key for key, offer in offers.items() if offer.healthy} | self._awaited(offers)

    def _shapes_to_keep(self, state: NodeState, offered: set[tuple[str, str]]) -> dict[str, Former]:
        """Includes devices that NVML does not show now, and that may return with their pods."""
        needed = {uuid for _, uuid in offered}.union(map(uuid_of, state.usage.allocations))
        needed.update(holding.uuid for holding in state.usage.holdings)
        shapes = {
            uuid: old for uuid, old in self._plugin.checkpoint.shapes.items() if uuid in needed
        }
        for device in state.devices:
            if device.address:
                shapes.pop(device.address.uuid, None)
                if (shape := state.shapes[device.place]) != Shape(device.resource):
                    shapes[device.address.uuid] = Former(device.place.instance.profile, shape)
        return shapes

    def withdraw_faulty(self) -> None:
        """Apart from `publish`, which a pass never reaches while the kubelet lists no pods."""
        offers = self._plugin.offers
        faulty = faulty_places(self._plugin.checkpoint.faults, (o.place for o in offers.values()))
        self._plugin.publish(with_state(offers, faulty, OfferState.WITHDRAWN))

    async def carry_on(self, state: NodeState) -> None:
        """Without the Node, offer nothing new: its spec may withhold it."""
        known = self._awaited(self._plugin.offers)
        new = {
            d.place
            for d in state.devices
            if d.address and (state.shapes[d.place].resource, d.address.uuid) not in known
        }
        await self.publish(Spec(), state, new | state.taken_unbeknown, await self.prepare(state))

    def _awaited(self, offers: Offers) -> set[tuple[str, str]]:
        """What the last agent offered, and this one has not seen yet."""
        return set(self._plugin.checkpoint.offered) - offers.keys()


def errors_of(unusable: Mapping[Slice, str], spec: Spec, node_error: str | None) -> dict[int, str]:
    """By GPU, why one of its devices is not offered, unless the node's own error says so."""
    return {
        place.gpu: f"{place.instance} is not offered: {cause}"
        for place, cause in unusable.items()
        # The planner would take an error of a GPU that awaits its switch for a failed switch.
        if cause != node_error and not is_doomed(spec, place)
    }


def _shunned(spec: Spec, state: NodeState) -> set[Slice]:
    strays = {d.place for d in state.devices if d.processes and not state.usage.is_held(d)}
    return state.outdated | strays | {place for place in state.shapes if is_doomed(spec, place)}


def shortfalls(
    undersized: Collection[str], usage: Usage, pods: Iterable[Pod], offers: Offers
) -> Iterator[Notice]:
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
