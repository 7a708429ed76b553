"""What requests by memory take of each device."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from reslice.agent.deviceplugin.choosing.calls import ContainerCall
from reslice.agent.deviceplugin.choosing.packing import rule_of
from reslice.agent.state.offers import Offer
from reslice.agent.state.usage import Grant
from reslice.model.assignments import AssignedDevice
from reslice.model.hardware import Gpu
from reslice.model.layouts import Slice
from reslice.model.requests import ALL_CORES, ContainerRequest, Need
from reslice.model.shares import Rule, memory_of, uuid_of

NOTHING = Need(0, 0)


class Sizes(NamedTuple):
    gpus: Mapping[int, Gpu]
    rules: Sequence[Rule]

    def usable_mib(self, offer: Offer) -> int:
        gpu, rule = self.gpus.get(offer.place.gpu), rule_of(offer, self.rules)
        memory = memory_of(gpu, offer.place.instance) if gpu else 0
        return max(memory - (rule.reserved_mib if rule else 0), 0)

    def need(self, ask: ContainerRequest, offer: Offer) -> Need | None:
        """None if the device cannot hold it."""
        gpu, shape = self.gpus.get(offer.place.gpu), offer.shape
        if gpu is None or (ask.shares > 1 and not shape.by_memory):
            return None
        need = ask.need(gpu, offer.place.instance, self.usable_mib(offer))
        # Anyone can write the annotation, but a quota counts only the shares.
        if need and shape.by_memory:
            return need._replace(mib=min(need.mib, ask.shares * shape.mib))
        return need

    def seated(self, seat: AssignedDevice, offers: Iterable[Offer]) -> Offer | None:
        indices = (gpu.index for gpu in self.gpus.values() if gpu.uuid == seat.uuid)
        places = {Slice(index, seat.place.instance) for index in indices}
        return next((offer for offer in offers if offer.place in places), None)


class Commitments(NamedTuple):
    promised: Collection[Slice]
    """To containers that are yet to get them."""
    taken: Mapping[Slice, Need]
    """With those, of each device on which a container has asked by memory."""

    def has_room(self, offer: Offer, need: Need, sizes: Sizes) -> bool:
        mib, cores = self.taken.get(offer.place, NOTHING)
        has_cores = cores + max(need.cores, 1) <= ALL_CORES
        return has_cores and mib + need.mib <= sizes.usable_mib(offer)

    def full(self, offers: Iterable[Offer], sizes: Sizes) -> set[Slice]:
        """Where a plain pod's share would overcommit the device."""
        known = (offer for offer in offers if offer.place in self.taken)
        return {o.place for o in known if not self.has_room(o, Need(o.shape.mib, 0), sizes)}


def commitments(
    calls: Iterable[ContainerCall], grants: Iterable[Grant], offers: Sequence[Offer], sizes: Sizes
) -> Commitments:
    by_uuid = {offer.address.uuid: offer for offer in offers}
    held: dict[tuple[str, str], Counter[str]] = {}
    for grant in grants:
        if (uuid := uuid_of(grant.device_id)) in by_uuid:
            held.setdefault((grant.pod_uid, grant.container), Counter())[uuid] += 1
    promised: set[Slice] = set()
    needs: dict[Slice, list[Need]] = {}
    plain_mib: Counter[Slice] = Counter()
    for call in (call for call in calls if not call.one_off):
        shares = held.get(call.key, Counter())
        devices = [by_uuid[uuid] for uuid in shares]
        if not call.want:
            plain_mib.update({o.place: o.shape.mib * shares[o.address.uuid] for o in devices})
            continue
        if not devices:
            devices = [o for seat in call.want.seats if (o := sizes.seated(seat, offers))]
            promised.update(offer.place for offer in devices if not call.pod.admitted)
        for offer in devices:
            needs.setdefault(offer.place, []).append(sizes.need(call.want.ask, offer) or NOTHING)
    taken = {
        place: Need(plain_mib[place] + sum(n.mib for n in each), sum(n.cores for n in each))
        for place, each in needs.items()
    }
    return Commitments(promised, taken)
