"""Which devices a request by memory and cores may have."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter

from reslice.model.assignments import AssignedDevice, Assignment
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Instance, Slice, in_order
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.profiles import kind_of
from reslice.model.requests import ALL_CORES, ANY_GPU, ContainerRequest, MemoryRequest, Need
from reslice.model.shares import memory_of, rule_for, shape_of
from reslice.planning.gpus.spaces import Gpus
from reslice.planning.memo import Memo
from reslice.planning.sharing.occupancy import Device, Occupancy, occupancy
from reslice.planning.sharing.stock import NO_LOAD, Picker, ShareFit, ShareGrant, SharePool


def suits(wish: MemoryRequest, gpu: Gpu, pool: SharePool) -> bool:
    """One profile name can stand for different sizes on different models."""
    for ask in wish.containers:
        device = Instance(kind := kind_of(ask.resource), 0)
        has_it = device == WHOLE or (gpu.grid is not None and kind in gpu.grid.by_name)
        is_unshared = has_it and kind not in pool.kinds
        if is_unshared and (ask.shares > 1 or not ask.need(gpu, device, memory_of(gpu, device))):
            return False
    return wish.gpus.allows(gpu)


def suitable_gpus(wish: MemoryRequest | None, node: Node, pool: SharePool, spaces: Gpus) -> Gpus:
    if wish is None:
        return spaces
    if wish.gpus is ANY_GPU and all(kind_of(ask.resource) in pool.kinds for ask in wish.containers):
        return spaces
    indices = {gpu.index for gpu in node.status.gpus if suits(wish, gpu, pool)}
    return {index: space for index, space in spaces.items() if index in indices}


class Seater:
    """Seats containers on the shared devices of one node."""

    def __init__(self, pool: SharePool) -> None:
        self._rules, self._gpus = pool.rules, pool.models
        self._devices = Memo(self._device)

    def for_pod(self, claim: ShareFit, picker: Picker, wish: MemoryRequest) -> ShareFit | None:
        """In the order of its containers. Failing that, tightly, as the webhook has sized it."""
        asks = [ask for ask in wish.containers if kind_of(ask.resource) == picker.kind]
        attempts = [(asks, False)]
        if len(asks) > 1:
            sizes = attrgetter("memory_percent", "memory_mib", "cores")
            attempts += [(sorted(asks, key=sizes, reverse=True), True), (asks, True)]
        for order, tightly in attempts:
            after: ShareFit | None = claim
            for ask in order:
                after = after and self.for_container(after, picker, ask, wish.volcano, tightly)
            if after:
                return after
        return None

    def for_container(
        self,
        claim: ShareFit,
        picker: Picker,
        ask: ContainerRequest,
        volcano: bool,
        tightly: bool = False,
    ) -> ShareFit | None:
        """Each of its devices is a different one."""
        chosen: set[Slice] = set()
        for _ in range(ask.count):
            offers = [
                (place not in picker.meant, *room.order(cost, tightly), place)
                for cost, place in picker.devices(claim)
                if place not in chosen
                and not (room := self.occupancy(claim.pool, place)).objection(ask, volcano)
            ]
            if not offers:
                return None
            *_, cost, place = min(offers)
            claim = claim.taking(self.portion(ask, place), cost)
            chosen.add(place)
        return claim

    def portion(self, ask: ContainerRequest, place: Slice) -> ShareGrant:
        device = self._devices[place]
        need = device.need(ask) or Need(device.usable_mib, ALL_CORES)
        return ShareGrant(place, kind_of(ask.resource), ask.shares, False, ask.container, need)

    def occupancy(self, pool: SharePool, place: Slice) -> Occupancy:
        return occupancy(self._devices[place], pool.device(place), pool.loads.get(place, NO_LOAD))

    def _device(self, place: Slice) -> Device:
        gpu, rule = self._gpus[place.gpu], rule_for(self._rules, place)
        usable = max(memory_of(gpu, place.instance) - (rule.reserved_mib if rule else 0), 0)
        shape = shape_of(self._rules, gpu, place.instance)
        return Device(Gpu(0, "", "", 0, gpu.grid), place.instance, shape, usable)


def assigned_places(pod: Pod, node: Node) -> Iterator[tuple[ContainerRequest, Slice]]:
    """Those on this node. A forged record yields no more devices than its pod asks for."""
    if not pod.memory_request or not pod.assignment or pod.assignment.node != node.name:
        return
    indices = {gpu.uuid: gpu.index for gpu in node.status.gpus}
    for ask in pod.memory_request.containers:
        seats = [seat for seat in pod.assignment.devices if seat.container == ask.container]
        for seat in seats[: ask.count]:
            if seat.uuid in indices:
                yield ask, Slice(indices[seat.uuid], seat.place.instance)


def assigned_portions(pod: Pod, node: Node, pool: SharePool) -> list[ShareGrant]:
    """Only those of devices that are shared under the name which the pod asks for."""
    return [
        Seater(pool).portion(ask, place)
        for ask, place in assigned_places(pod, node)
        if pool.is_shared(place) and pool.device(place).kind == kind_of(ask.resource)
    ]


def with_assignments(node: Node, bound: Sequence[Pod], claim: ShareFit) -> ShareFit:
    """Count the bound pods' assignments, and those of their shares that the agent has not."""
    pool = claim.pool
    portions = [p for pod in bound for p in assigned_portions(pod, node, pool)]
    portions += _unrecorded_portions(node, bound, claim)
    claim = claim._replace(pool=pool.loaded(portions))
    for place, load in claim.pool.loads.items():
        stock, space = pool.device(place), claim.gpus.get(place.gpu)
        uncounted = min(load.shares - (stock.total - stock.free), stock.free)
        if uncounted > 0 and space and (place in pool.in_use or place.instance in space.idle):
            claim = claim.taking(ShareGrant(place, stock.kind, uncounted, True), 0)
    return claim


def _unrecorded_portions(node: Node, bound: Sequence[Pod], claim: ShareFit) -> list[ShareGrant]:
    """A pod that was bound without an assignment counts on each device that it may have."""
    seater, pool = Seater(claim.pool), claim.pool
    strays = [pod for pod in bound if not any(assigned_places(pod, node))]
    if not (strays and pool.kinds):
        return []
    unexplained = Counter({place: s.total - s.free for place, s in pool.in_use.items()})
    for pod in (pod for pod in bound if pod.admitted):
        for portion in assigned_portions(pod, node, pool):
            unexplained[portion.place] -= portion.shares
    idle = (Slice(gpu, i) for gpu, space in claim.gpus.items() for i in in_order(space.idle))
    devices = [place for place in dict.fromkeys([*pool.in_use, *idle]) if pool.is_shared(place)]
    portions = []
    for pod in strays:
        asks = pod.memory_request.containers if pod.memory_request else ()
        for ask in asks:
            places = [p for p in devices if pool.device(p).kind == kind_of(ask.resource)]
            used = [p for p in places if pod.admitted and unexplained[p] >= ask.shares]
            held = [
                p for p in used if node.status.holders.get(p.gpu, {}).get(p.instance) == pod.key
            ]
            if len(asks) == 1 and len(held) == ask.count:
                used = held
            # Where it is a guess, the shares must not pass for this pod's: they may be plain ones.
            shares = ask.shares if len(used) == ask.count else 0
            places = used if len(used) >= ask.count else places
            portions += [seater.portion(ask, place)._replace(shares=shares) for place in places]
    return portions


def assignment_of(
    wish: MemoryRequest, node: Node, slices: Collection[Slice], portions: Sequence[ShareGrant]
) -> Assignment:
    uuids = {gpu.index: gpu.uuid for gpu in node.status.gpus}
    unshared = sorted(Counter(slices) - Counter(portion.place for portion in portions))
    seats = []
    for ask in wish.containers:
        places = [p.place for p in portions if p.container == ask.container]
        if not places:
            places = [s for s in unshared if s.instance.resource == ask.resource][: ask.count]
            unshared = [place for place in unshared if place not in places]
        seats += [
            AssignedDevice(
                container=ask.container, gpu=gpu, uuid=uuids[gpu], instance=str(instance)
            )
            for gpu, instance in sorted(places)
        ]
    return Assignment(node=node.name, devices=tuple(seats))
