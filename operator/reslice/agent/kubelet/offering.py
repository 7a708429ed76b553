"""Turns each survey into the device plugin's offers."""

from collections.abc import Collection, Iterable, Mapping

from reslice.agent.choosing.steering import Guide, is_doomed, ranking
from reslice.agent.kubelet.plugin import Plugin
from reslice.agent.kubelet.rivals import live_sockets, rival, strange_holding
from reslice.agent.state.health import faulty_places
from reslice.agent.state.offers import Offers, OfferState, next_offers, with_state
from reslice.agent.state.readiness import unready
from reslice.agent.state.shapes import Former
from reslice.agent.state.survey import Survey, gpus_of
from reslice.model.annotations import Spec
from reslice.model.layouts import Slice
from reslice.model.records import Json
from reslice.model.shares import Shape, uuid_of


class Offering:
    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin

    async def other_plugin(self, survey: Survey, pods: Iterable[Json]) -> str | None:
        kubelet = self._plugin.kubelet
        sockets = live_sockets(kubelet.plugin_dir)
        strange = strange_holding(survey.usage.holdings)
        if not sockets:
            return strange
        known = await kubelet.allocatable()
        foreign = {name: ids for name, ids in known.items() if name not in self._plugin.resources}
        uuids = {gpu.uuid for gpu in gpus_of(survey.readings)}
        uuids.update(uuid for device in survey.devices for uuid in device.uuids)
        return rival(sockets, foreign, uuids, pods) or strange

    async def prepare(self, survey: Survey) -> dict[Slice, str]:
        """Get the devices ready for `publish`. Returns why a container could not use one."""
        plugin = self._plugin
        wanted = {uuid for _, uuid in plugin.offers}.union(h.uuid for h in survey.usage.holdings)
        obstacles = await plugin.delivery.prepare(survey.devices, wanted)
        causes = {d.place: cause for d in survey.devices if (cause := obstacles.of(d.uuids))}
        recent, has_mounts = plugin.ledger.offered_since_boot, bool(plugin.delivery.settings.mounts)
        return unready(survey, plugin.offers, recent, has_mounts=has_mounts) | causes

    async def publish(
        self, spec: Spec, survey: Survey, withheld: set[Slice], unusable: Collection[Slice]
    ) -> None:
        """`withheld` devices stay on offer if they are. `unusable` ones leave it."""
        plugin, devices = self._plugin, survey.devices
        offers = next_offers(plugin.offers, devices, withheld, survey.faulty, survey.shapes)
        offers = with_state(offers, unusable, OfferState.WITHDRAWN)
        healthy = {key for key, offer in offers.items() if offer.healthy}
        unseen = any(reading.is_blank for reading in survey.readings.values())
        offered = healthy | self._awaited(offers) if unseen else healthy
        await plugin.ledger.note_offers(offered, self._shapes_to_keep(survey, offered))
        gpus = gpus_of(survey.readings)
        plugin.guide = Guide(
            ranking(spec, devices, survey.used),
            _shunned(spec, survey),
            {gpu.index: gpu.links for gpu in gpus} if any(gpu.links for gpu in gpus) else {},
            survey.rules,
            {gpu.index: gpu for gpu in gpus},
        )
        plugin.numa_nodes = {g.index: g.numa_node for g in gpus if g.numa_node is not None}
        plugin.departed, plugin.unusable = survey.departed, unusable
        plugin.publish(offers, survey.resources)

    @property
    def on_offer(self) -> set[tuple[str, str]]:
        offers = self._plugin.offers
        return {key for key, offer in offers.items() if offer.healthy} | self._awaited(offers)

    def _shapes_to_keep(self, survey: Survey, offered: set[tuple[str, str]]) -> dict[str, Former]:
        """Includes devices that NVML does not show now, and that may return with their pods."""
        needed = {uuid for _, uuid in offered}.union(map(uuid_of, survey.usage.allocations))
        needed.update(holding.uuid for holding in survey.usage.holdings)
        shapes = {uuid: old for uuid, old in self._plugin.ledger.shapes.items() if uuid in needed}
        for device in survey.devices:
            if device.address:
                shapes.pop(device.address.uuid, None)
                if (shape := survey.shapes[device.place]) != Shape(device.resource):
                    shapes[device.address.uuid] = Former(device.place.instance.profile, shape)
        return shapes

    def withdraw_faulty(self) -> None:
        """Apart from `publish`, which a pass never reaches while the kubelet lists no pods."""
        offers = self._plugin.offers
        faulty = faulty_places(self._plugin.ledger.faults, (o.place for o in offers.values()))
        self._plugin.publish(with_state(offers, faulty, OfferState.WITHDRAWN))

    async def carry_on(self, survey: Survey) -> None:
        """Without the Node, offer nothing new: its spec may withhold it."""
        known = self._awaited(self._plugin.offers)
        new = {
            d.place
            for d in survey.devices
            if d.address and (survey.shapes[d.place].resource, d.address.uuid) not in known
        }
        await self.publish(Spec(), survey, new | survey.taken_unbeknown, await self.prepare(survey))

    def _awaited(self, offers: Offers) -> set[tuple[str, str]]:
        """What the last agent offered, and this one has not seen yet."""
        return set(self._plugin.ledger.offered) - offers.keys()


def errors_of(unusable: Mapping[Slice, str], spec: Spec, node_error: str | None) -> dict[int, str]:
    """By GPU, why one of its devices is not offered, unless the node's own error says so."""
    return {
        place.gpu: f"{place.instance} is not offered: {cause}"
        for place, cause in unusable.items()
        # The planner would take an error of a GPU that awaits its switch for a failed switch.
        if cause != node_error and not is_doomed(spec, place)
    }


def _shunned(spec: Spec, survey: Survey) -> set[Slice]:
    strays = {d.place for d in survey.devices if d.processes and not survey.usage.is_held(d)}
    return survey.outdated | strays | {place for place in survey.shapes if is_doomed(spec, place)}
