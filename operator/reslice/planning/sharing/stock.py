"""The shares that a node's devices have left, and which of them a request would get."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from operator import add
from types import MappingProxyType
from typing import NamedTuple

from reslice.model.annotations import State
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Grid, Instance, Slice
from reslice.model.nodes import Node
from reslice.model.profiles import kind_of
from reslice.model.requests import Need
from reslice.model.shares import Packing, Rule, memory_of, rule_for
from reslice.planning.gpus.spaces import CREATED, TROUBLED, Gpus


class SharedDevice(NamedTuple):
    """The shares of one device."""

    kind: str
    free: int
    total: int
    by_memory: bool = False
    may_split: bool = False
    packs: bool = False


class ShareGrant(NamedTuple):
    """Shares of one device."""

    place: Slice
    kind: str
    shares: int
    spare: bool = False
    """The scheduler counts them against pods that are bound already."""
    container: str = ""
    need: Need | None = None
    """Of a request by memory."""


class Load(NamedTuple):
    """What requests by memory have reserved of one device."""

    shares: int = 0
    sharers: int = 0
    mib: int = 0
    cores: int = 0


NO_LOAD = Load()


class SharePool(NamedTuple):
    """The shared devices of one node. Never changed."""

    when_idle: Mapping[int, Mapping[str, SharedDevice]]
    """By GPU and profile, what an idle or a new device is offered as, where a rule shares it."""
    in_use: Mapping[Slice, SharedDevice]
    """Devices of which a share is held or claimed. They are taken in their `GpuInfo`."""
    kinds: frozenset[str]
    loads: Mapping[Slice, Load] = MappingProxyType({})
    rules: tuple[Rule, ...] = ()
    models: Mapping[int, Gpu] = MappingProxyType({})

    def is_shared(self, place: Slice) -> bool:
        return place in self.in_use or place.instance.profile in self.when_idle.get(place.gpu, ())

    def device(self, place: Slice) -> SharedDevice:
        """A device that no rule shares counts as one share of its own profile."""
        profile = place.instance.profile
        fresh = self.when_idle.get(place.gpu, {}).get(profile)
        return self.in_use.get(place) or fresh or SharedDevice(profile, 1, 1)

    def profiles_for(self, gpu: int, kind: str) -> list[str]:
        """The profiles that this GPU would offer as `kind`."""
        fresh = self.when_idle.get(gpu, {})
        shared = [profile for profile, stock in fresh.items() if stock.kind == kind]
        return shared if kind in fresh else [*shared, kind]

    def devices_of(self, kind: str) -> list[SharedDevice]:
        fresh = (stock for stocks in self.when_idle.values() for stock in stocks.values())
        return [stock for stock in (*fresh, *self.in_use.values()) if stock.kind == kind]

    def emptied(self) -> "SharePool":
        return self._replace(in_use={}, loads={})

    def with_grants(self, portions: Sequence[ShareGrant]) -> "SharePool":
        after = self._replace(in_use=(opened := dict(self.in_use)))
        for portion in portions:
            stock = after.device(portion.place)
            opened[portion.place] = stock._replace(free=max(stock.free - portion.shares, 0))
        return after.loaded(portions)

    def loaded(self, portions: Sequence[ShareGrant]) -> "SharePool":
        loads = dict(self.loads)
        for place, _, shares, _, _, need in portions:
            if need:
                old = loads.get(place, NO_LOAD)
                loads[place] = Load(*map(add, old, (shares, 1, need.mib, need.cores)))
        return self._replace(loads=loads) if loads else self


NO_SHARES = SharePool({}, {}, frozenset())


def pool_of(node: Node, rules: tuple[Rule, ...], usable: Collection[int]) -> SharePool:
    """A device in use keeps the shape that its agent reports, whatever the rules say by now."""
    status = node.status
    idle = _idle_pool(rules, tuple([(gpu.index, gpu.memory_mib, gpu.grid) for gpu in status.gpus]))
    opened = {}
    for gpu in status.shares.keys() & usable:
        for instance, tally in sorted(status.shares[gpu].items()):
            is_draining = instance in node.spec.drains.get(gpu, ())
            is_squatted = instance != WHOLE and not tally.used  # By a process of no pod.
            if status.states[gpu].get(instance) == State.USED and not (is_draining or is_squatted):
                kind, free = kind_of(tally.resource), max(tally.total - tally.used, 0)
                like = next(iter(idle.devices_of(kind)), SharedDevice(kind, 0, 0))
                meant = idle.device(place := Slice(gpu, instance))
                if meant.kind == kind and meant.by_memory and tally.total > meant.total:
                    free = 0  # The agent withholds shares that are smaller than pods now expect.
                opened[place] = like._replace(free=free, total=min(tally.used, tally.total) + free)
    kinds = idle.kinds.union(stock.kind for stock in opened.values())
    return idle._replace(in_use=opened, kinds=kinds)


@lru_cache(maxsize=256)
def _idle_pool(
    rules: tuple[Rule, ...], gpus: tuple[tuple[int, int, Grid | None], ...]
) -> SharePool:
    fresh: dict[int, dict[str, SharedDevice]] = {}
    for index, memory_mib, grid in gpus:
        gpu = Gpu(index, "", "", memory_mib, grid)
        for instance in (WHOLE, *(Instance(p, 0) for p in (grid.by_name if grid else ()))):
            rule = rule_for(rules, Slice(index, instance))
            if rule and (shape := rule.shape(memory_of(gpu, instance))):
                fresh.setdefault(index, {})[instance.profile] = SharedDevice(
                    kind_of(shape.resource),
                    shape.size,
                    shape.size,
                    shape.by_memory,
                    rule.allow_splitting,
                    rule.placement == Packing.PACK,
                )
    kinds = frozenset(stock.kind for stocks in fresh.values() for stock in stocks.values())
    models = {index: Gpu(index, "", "", memory_mib, grid) for index, memory_mib, grid in gpus}
    return SharePool(fresh, {}, kinds, {}, rules, models)


class ShareFit(NamedTuple):
    """A node, after the portions so far were taken from it."""

    gpus: Gpus
    pool: SharePool
    cost: int = 0
    grants: tuple[ShareGrant, ...] = ()

    def taking(self, portion: ShareGrant, cost: int) -> "ShareFit":
        gpu, instance = portion.place
        return ShareFit(
            {**self.gpus, gpu: self.gpus[gpu].taking[instance]},
            self.pool.with_grants([portion]),
            self.cost + cost,
            (*self.grants, portion),
        )


_Amount = Callable[[SharedDevice, int], int]
"""How many shares to take of a device, given how many are still missing."""


class Picker(NamedTuple):
    kind: str
    may_carve: bool = True
    meant: Collection[Slice] = ()
    """Devices to take first."""

    def for_pod(self, claim: ShareFit, count: int) -> ShareFit | None:
        """As the agent hands them out, or it would refuse the pod."""
        stocks = claim.pool.devices_of(self.kind)
        amounts: list[_Amount] = [_one]
        if any(stock.by_memory for stock in stocks):
            sizes = sorted({s.total for s in stocks if s.total and count % s.total == 0})
            amounts = [_all, *(partial(_idle_device, size) for size in sizes), _any_if_split]
        gathered = (self._gather(claim, count, amount, False) for amount in amounts)
        complete = [after for after, missing in gathered if not missing]
        return min(complete, key=lambda after: after.cost // CREATED, default=None)

    def spares(self, claim: ShareFit, count: int) -> tuple[ShareFit, int]:
        """Any will do, since the scheduler only counts them. Also returns how many are missing."""
        return self._gather(claim, count, _any, True)

    def _gather(
        self, claim: ShareFit, count: int, amount: _Amount, spare: bool
    ) -> tuple[ShareFit, int]:
        seen: set[Slice] = set()
        while count:
            offers = [
                (self._preference(cost, place, stock), cost, place, shares)
                for cost, place in self.devices(claim)
                if place not in seen
                and (shares := amount(stock := claim.pool.device(place), count))
            ]
            if not offers:
                break
            _, cost, place, shares = min(offers)
            claim = claim.taking(ShareGrant(place, self.kind, shares, spare), cost)
            seen.add(place)
            count -= shares
        return claim, count

    def devices(self, claim: ShareFit) -> Iterator[tuple[int, Slice]]:
        for place, stock in claim.pool.in_use.items():
            gpu = claim.gpus.get(place.gpu) if stock.kind == self.kind and stock.free else None
            if gpu and not gpu.closed & gpu.rules.masks[place.instance]:
                yield gpu.troubled * TROUBLED, place
        for index, gpu in claim.gpus.items():
            for profile in claim.pool.profiles_for(index, self.kind):
                for cost, instance in gpu.ways[profile]:
                    if self.may_carve or instance in gpu.idle:
                        yield cost, Slice(index, instance)

    def _preference(self, cost: int, place: Slice, stock: SharedDevice) -> tuple[bool, int, int]:
        fullness = stock.free if stock.packs else -stock.free
        exists = cost % TROUBLED < CREATED
        return place not in self.meant, cost // CREATED, fullness if exists else 0


def _one(stock: SharedDevice, missing: int) -> int:
    return 1


def _all(stock: SharedDevice, missing: int) -> int:
    return missing if stock.free >= missing else 0


def _idle_device(size: int, stock: SharedDevice, missing: int) -> int:
    return size if stock.free == stock.total == size else 0


def _any(stock: SharedDevice, missing: int) -> int:
    return min(stock.free, missing)


def _any_if_split(stock: SharedDevice, missing: int) -> int:
    return _any(stock, missing) if stock.may_split else 0
