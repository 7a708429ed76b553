"""Which devices a request by memory and cores may have. On shared ones, Volcano's rules apply."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from reslice.model.assignments import Assignment, Seat
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Instance, Slice
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.profiles import kind_of
from reslice.model.shares import Rule, memory_of, rule_for, shape_of
from reslice.model.text import counted
from reslice.model.wishes import ALL_CORES, VOLCANO_SHARERS, Ask, Need, Wish
from reslice.planning.spaces import CREATED, TROUBLED, Spaces
from reslice.planning.stock import NO_LOAD, Claim, Picker, Portion, Shelf


class Occupancy(NamedTuple):
    """What is reserved of one device. A plain pod's share counts with its allowance."""

    sharers: int
    mib: int
    cores: int
    usable_mib: int


def suits(wish: Wish, gpu: Gpu, shelf: Shelf) -> bool:
    """One profile name can stand for different sizes on different models."""
    for ask in wish.asks:
        device = Instance(kind := kind_of(ask.resource), 0)
        has_it = device == WHOLE or (gpu.grid is not None and kind in gpu.grid.by_name)
        if has_it and kind not in shelf.kinds and not ask.need(gpu, device, memory_of(gpu, device)):
            return False
    return wish.gpus.allows(gpu)


def suited(wish: Wish | None, node: Node, shelf: Shelf, spaces: Spaces) -> Spaces:
    if wish is None:
        return spaces
    indices = {gpu.index for gpu in node.status.gpus if suits(wish, gpu, shelf)}
    return {index: space for index, space in spaces.items() if index in indices}


class Seater:
    """Seats the containers of one pod on the shared devices of one node."""

    def __init__(self, wish: Wish, node: Node, rules: Sequence[Rule]) -> None:
        self._wish, self._rules = wish, rules
        self._gpus = {gpu.index: gpu for gpu in node.status.gpus}

    def for_pod(self, claim: Claim, picker: Picker) -> Claim | None:
        """Container by container, each on different devices."""
        for ask in self._wish.asks:
            if kind_of(ask.resource) == picker.kind:
                if not (after := self.for_container(claim, ask, picker)):
                    return None
                claim = after
        return claim

    def for_container(self, claim: Claim, ask: Ask, picker: Picker) -> Claim | None:
        chosen: set[Slice] = set()
        for _ in range(ask.count):
            offers = [
                (place not in picker.meant, *self._order(claim.shelf, place, cost), place)
                for cost, place in picker.devices(claim)
                if place not in chosen and not self.objection(claim.shelf, ask, place)
            ]
            if not offers:
                return None
            *_, cost, place = min(offers)
            claim = claim.taking(self.portion(ask, place), cost)
            chosen.add(place)
        return claim

    def portion(self, ask: Ask, place: Slice) -> Portion:
        usable = self._usable_mib(place)
        need = ask.need(self._gpus[place.gpu], place.instance, usable) or Need(usable, ALL_CORES)
        return Portion(place, kind_of(ask.resource), ask.shares, False, ask.container, need)

    def could_hold(self, ask: Ask, place: Slice) -> bool:
        return bool(ask.need(self._gpus[place.gpu], place.instance, self._usable_mib(place)))

    def objection(self, shelf: Shelf, ask: Ask, place: Slice) -> str | None:
        """Follows the device's name."""
        gpu, stock, held = self._gpus[place.gpu], shelf.stock(place), self._occupancy(shelf, place)
        shape = shape_of(self._rules, gpu, place.instance)
        if (shape.resource, shape.size) != (ask.resource, stock.total):
            return "is shared on older terms until its pods have ended"
        if not (need := ask.need(gpu, place.instance, held.usable_mib)):
            return f"is too small, with {held.usable_mib} usable MiB"
        if shape.by_memory:
            is_crowded = self._wish.volcano and held.sharers >= VOLCANO_SHARERS
            free_mib = min(held.usable_mib - held.mib, stock.free * shape.mib)
        else:
            is_crowded, free_mib = stock.free < ask.shares, held.usable_mib - held.mib
        if is_crowded:
            return f"has {counted(held.sharers, 'sharer')}, which is the limit"
        if need.mib > free_mib or stock.free < ask.shares:
            return f"has {max(free_mib, 0)} of {held.usable_mib} usable MiB free"
        if need.cores == ALL_CORES and held.sharers:
            return f"has {counted(held.sharers, 'sharer')}, and the pod wants all of its cores"
        if held.cores + max(need.cores, 1) > ALL_CORES:
            return f"has {held.cores}% of its cores reserved"
        return None

    def _usable_mib(self, place: Slice) -> int:
        rule = rule_for(self._rules, place)
        memory = memory_of(self._gpus[place.gpu], place.instance)
        return max(memory - (rule.reserved_mib if rule else 0), 0)

    def _occupancy(self, shelf: Shelf, place: Slice) -> Occupancy:
        stock, load = shelf.stock(place), shelf.loads.get(place, NO_LOAD)
        shape = shape_of(self._rules, self._gpus[place.gpu], place.instance)
        plain = max(stock.total - stock.free - load.shares, 0)
        # Nothing tells how many pods hold the plain shares of memory.
        sharers = load.sharers + (min(plain, 1) if shape.by_memory else plain)
        return Occupancy(sharers, load.mib + plain * shape.mib, load.cores, self._usable_mib(place))

    def _order(self, shelf: Shelf, place: Slice, cost: int) -> tuple[int, int, int]:
        """The least goes first. The last figure is also the cost by which nodes are compared."""
        if cost % TROUBLED >= CREATED:
            return cost // CREATED, 0, cost
        held = self._occupancy(shelf, place)
        if shelf.stock(place).packs:
            order, score = -held.mib, 100 - min(100 * held.mib // (held.usable_mib or 1), 100)
        else:
            order = score = held.sharers
        return cost // CREATED, order, cost - cost % CREATED + score


def assigned_places(pod: Pod, node: Node) -> Iterator[tuple[Ask, Slice]]:
    """Those on this node. A forged record yields no more devices than its pod asks for."""
    if not pod.wish or not pod.assignment or pod.assignment.node != node.name:
        return
    indices = {gpu.uuid: gpu.index for gpu in node.status.gpus}
    for ask in pod.wish.asks:
        seats = [seat for seat in pod.assignment.devices if seat.container == ask.container]
        for seat in seats[: ask.count]:
            if seat.uuid in indices:
                yield ask, Slice(indices[seat.uuid], seat.place.instance)


def assigned_portions(pod: Pod, node: Node, rules: Sequence[Rule], shelf: Shelf) -> list[Portion]:
    """Only those of devices that are shared under the name which the pod asks for."""
    if not pod.wish:
        return []
    seater = Seater(pod.wish, node, rules)
    return [
        seater.portion(ask, place)
        for ask, place in assigned_places(pod, node)
        if shelf.is_shared(place) and shelf.stock(place).kind == kind_of(ask.resource)
    ]


def with_assignments(
    node: Node, rules: Sequence[Rule], bound: Sequence[Pod], claim: Claim
) -> Claim:
    """Count the bound pods' assignments, and those of their shares that the agent has not."""
    shelf = claim.shelf
    portions = [p for pod in bound for p in assigned_portions(pod, node, rules, shelf)]
    claim = claim._replace(shelf=shelf.loaded(portions))
    for place, load in claim.shelf.loads.items():
        stock, space = shelf.stock(place), claim.spaces.get(place.gpu)
        uncounted = min(load.shares - (stock.total - stock.free), stock.free)
        if uncounted > 0 and space and (place in shelf.opened or place.instance in space.idle):
            claim = claim.taking(Portion(place, stock.kind, uncounted, True), 0)
    return claim


def assignment_of(
    wish: Wish, node: Node, slices: Collection[Slice], portions: Sequence[Portion]
) -> Assignment:
    uuids = {gpu.index: gpu.uuid for gpu in node.status.gpus}
    unshared = sorted(Counter(slices) - Counter(portion.place for portion in portions))
    seats = []
    for ask in wish.asks:
        places = [p.place for p in portions if p.container == ask.container]
        if not places:
            places = [s for s in unshared if s.instance.resource == ask.resource][: ask.count]
            unshared = [place for place in unshared if place not in places]
        seats += [
            Seat(container=ask.container, gpu=gpu, uuid=uuids[gpu], instance=str(instance))
            for gpu, instance in sorted(places)
        ]
    return Assignment(node=node.name, devices=tuple(seats))
