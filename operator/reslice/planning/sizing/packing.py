"""Which resource each container of a pod should ask for, on one kind of node that is empty."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from reslice.model.layouts import WHOLE
from reslice.model.profiles import compute_slices
from reslice.model.requests import ALL_CORES, ContainerRequest, Need
from reslice.planning.sizing.menus import Menu, Offer


class Devices(Enum):
    """The devices that a pod accepts."""

    ANY = auto()
    SLICES = auto()
    GPUS = auto()

    def include(self, offer: Offer) -> bool:
        return self == Devices.ANY or (self == Devices.GPUS) == (offer.instance == WHOLE)


class _Tier(IntEnum):
    SHARE = 0
    SLICE = 1
    GPU = 2
    GPU_AS_SLICE = 3
    """For several devices. Slices cannot talk to each other, and these are no smaller."""


class Cost(NamedTuple):
    tier: int
    nominal_mib: int
    compute: int


class Pick(NamedTuple):
    cost: Cost
    ask: ContainerRequest


class _Shared(NamedTuple):
    """A shared device that the pod has begun to use."""

    gpu: int
    offer: Offer
    sharers: int = 0
    mib: int = 0
    cores: int = 0

    def joined(self, need: Need) -> "_Shared | None":
        mib, cores = self.mib + need.mib, self.cores + need.cores
        is_full = 0 < self.offer.replicas <= self.sharers
        is_exclusive = self.sharers and ALL_CORES in (need.cores, self.cores)
        if is_full or is_exclusive or mib > self.offer.usable_mib or cores > ALL_CORES:
            return None
        return self._replace(sharers=self.sharers + 1, mib=mib, cores=cores)


class _Use(NamedTuple):
    profiles: tuple[tuple[str, ...], ...]
    """By GPU."""
    shared: tuple[_Shared, ...] = ()


@lru_cache(maxsize=1024)
def pack(
    menus: tuple[Menu, ...], asks: tuple[ContainerRequest, ...], kind: Devices
) -> tuple[Pick, ...] | None:
    """The largest container goes first, and each takes the cheapest devices that still fit."""
    options = [_options(menus, ask, kind) for ask in asks]
    if not all(options):
        return None
    use, chosen = _Use(((),) * len(menus)), {}
    for at in sorted(range(len(asks)), key=lambda at: options[at][0].cost[1:], reverse=True):
        for pick in options[at]:
            if after := _placed(menus, use, pick.ask, kind):
                use, chosen[at] = after, pick
                break
        else:
            return None
    return tuple(chosen[at] for at in range(len(asks)))


def cheapest(
    kinds: Mapping[tuple[Menu, ...], int], asks: tuple[ContainerRequest, ...], kind: Devices
) -> tuple[ContainerRequest, ...] | None:
    """`kinds` says how many nodes there are of each. Among equals, the most common one wins."""
    bounds = []
    for menus, nodes in kinds.items():
        least = [least_cost(menus, ask, kind) for ask in asks]
        if all(least):
            bounds.append((_total(filter(None, least)), -nodes, menus))
    found: list[tuple[tuple[int, ...], int, object, int, tuple[Pick, ...]]] = []
    # Packing is slow, and seldom dearer than each container would be alone.
    for bound, rarity, menus in sorted(bounds, key=lambda entry: entry[:2]):
        if found and min(found)[:2] < (bound, rarity):
            break
        if picks := pack(menus, asks, kind):
            names = [(pick.ask.resource, pick.ask.shares) for pick in picks]
            found.append((_total(pick.cost for pick in picks), rarity, names, len(found), picks))
    return tuple(pick.ask for pick in min(found)[-1]) if found else None


def _total(costs: Iterable[Cost]) -> tuple[int, ...]:
    return tuple(map(sum, zip(*costs, strict=True)))


def least_cost(menus: Sequence[Menu], ask: ContainerRequest, kind: Devices) -> Cost | None:
    """None if no device is large enough."""
    firsts = (next(_picks(menu, ask, kind), None) for menu in dict.fromkeys(menus))
    return min((pick.cost for pick in firsts if pick), default=None)


def _options(menus: Sequence[Menu], ask: ContainerRequest, kind: Devices) -> list[Pick]:
    picks = (pick for menu in dict.fromkeys(menus) for pick in _picks(menu, ask, kind))
    return sorted(picks, key=lambda pick: (pick.cost, pick.ask.resource))


def _picks(menu: Menu, ask: ContainerRequest, kind: Devices) -> Iterator[Pick]:
    for cost, offer in _priced(menu, ask.count > 1, kind):
        could_do = ask.memory_percent or ask.memory_mib <= offer.usable_mib
        if could_do and (sized := _sized(menu, offer, ask)):
            yield Pick(cost, sized)


@lru_cache(maxsize=4096)
def _priced(menu: Menu, is_several: bool, kind: Devices) -> list[tuple[Cost, Offer]]:
    return sorted((_cost(menu, o, is_several), o) for o in menu.offers if kind.include(o))


def _sized(menu: Menu, offer: Offer, ask: ContainerRequest) -> ContainerRequest | None:
    if offer.is_shared and not (ask.memory_mib or ask.memory_percent):
        ask = ask.model_copy(update={"memory_percent": ask.cores})
    need = ask.need(menu.gpu, offer.instance, offer.usable_mib)
    if need is None:
        return None
    if not offer.share_mib:
        return ask.model_copy(update={"resource": offer.resource})
    # A percentage is rounded down, or two halves would not fit on one device.
    mib = need.mib
    if ask.memory_percent:
        mib = max(mib // offer.share_mib, 1) * offer.share_mib
    if mib > offer.most_mib:
        return None
    memory = {"memory_mib": mib, "memory_percent": 0, "shares": -(-mib // offer.share_mib)}
    return ask.model_copy(update={"resource": offer.resource, **memory})


def _cost(menu: Menu, offer: Offer, is_several: bool) -> Cost:
    gpu, profile = menu.gpu, offer.instance.profile
    tier, nominal = _Tier.GPU, gpu.memory_mib
    if gpu.grid and offer.instance != WHOLE:
        # By slots: profiles of one width differ by a few MiB, in either direction.
        nominal = gpu.memory_mib * gpu.grid.by_name[profile].size // gpu.grid.width
        tier = _Tier.GPU_AS_SLICE if nominal == gpu.memory_mib and is_several else _Tier.SLICE
    return Cost(_Tier.SHARE if offer.is_shared else tier, nominal, compute_slices(profile))


def _placed(menus: Sequence[Menu], use: _Use, ask: ContainerRequest, kind: Devices) -> _Use | None:
    needs = {
        (gpu, offer): need
        for menu in dict.fromkeys(menus)
        for offer, need in _needs(menu, ask, kind)
        for gpu in range(len(menus))
        if menus[gpu] is menu
    }
    profiles, shared, missing = list(use.profiles), list(use.shared), ask.count
    for at, device in enumerate(use.shared):
        need = needs.get((device.gpu, device.offer))
        if missing and need and (joined := device.joined(need)):
            shared[at], missing = joined, missing - 1
    for (gpu, offer), need in needs.items():
        while missing and menus[gpu].holds(more := (*profiles[gpu], offer.instance.profile)):
            profiles[gpu], missing = more, missing - 1
            if offer.is_shared:
                shared.append(_Shared(gpu, offer, 1, *need))
    return None if missing else _Use(tuple(profiles), tuple(shared))


def _needs(menu: Menu, ask: ContainerRequest, kind: Devices) -> Iterator[tuple[Offer, Need]]:
    for offer in menu.offers:
        if offer.resource != ask.resource or not kind.include(offer):
            continue
        need = ask.need(menu.gpu, offer.instance, offer.usable_mib)
        if need and offer.share_mib:
            mib = ask.shares * offer.share_mib
            need = Need(mib, need.cores) if need.mib <= mib <= offer.usable_mib else None
        if need and (offer.share_mib or ask.shares == 1):
            yield offer, need
