"""Which resource each container of a pod should ask for, on one kind of node that is empty."""

from collections.abc import Iterator, Sequence
from enum import Enum, IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from reslice.model.layouts import WHOLE
from reslice.model.profiles import compute_slices
from reslice.model.wishes import ALL_CORES, VOLCANO_SHARERS, Ask, Need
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
    ask: Ask


class _Shared(NamedTuple):
    """A shared device that the pod has begun to use."""

    gpu: int
    offer: Offer
    sharers: int = 0
    mib: int = 0
    cores: int = 0

    def joined(self, need: Need) -> "_Shared | None":
        mib, cores = self.mib + need.mib, self.cores + need.cores
        is_full = self.sharers >= (self.offer.replicas or VOLCANO_SHARERS)
        is_exclusive = self.sharers and ALL_CORES in (need.cores, self.cores)
        if is_full or is_exclusive or mib > self.offer.usable_mib or cores > ALL_CORES:
            return None
        return self._replace(sharers=self.sharers + 1, mib=mib, cores=cores)


class _Use(NamedTuple):
    profiles: tuple[tuple[str, ...], ...]
    """By GPU."""
    shared: tuple[_Shared, ...] = ()


@lru_cache(maxsize=4096)
def pack(menus: tuple[Menu, ...], asks: tuple[Ask, ...], kind: Devices) -> tuple[Pick, ...] | None:
    """The largest container goes first, and each takes the cheapest devices that still fit."""
    options = [picks_for(menus, ask, kind) for ask in asks]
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


def picks_for(menus: Sequence[Menu], ask: Ask, kind: Devices) -> list[Pick]:
    """One for each kind of device that is large enough, the cheapest first."""
    picks = [
        Pick(_cost(menu, offer, ask), sized)
        for menu in dict.fromkeys(menus)
        for offer in menu.offers
        if kind.include(offer) and (sized := _sized(menu, offer, ask))
    ]
    return sorted(picks, key=lambda pick: (pick.cost, pick.ask.resource))


def _sized(menu: Menu, offer: Offer, ask: Ask) -> Ask | None:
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


def _cost(menu: Menu, offer: Offer, ask: Ask) -> Cost:
    gpu, profile = menu.gpu, offer.instance.profile
    tier, nominal = _Tier.GPU, gpu.memory_mib
    if gpu.grid and offer.instance != WHOLE:
        # By slots: profiles of one width differ by a few MiB, in either direction.
        nominal = gpu.memory_mib * gpu.grid.by_name[profile].size // gpu.grid.width
        tier = _Tier.GPU_AS_SLICE if nominal == gpu.memory_mib and ask.count > 1 else _Tier.SLICE
    return Cost(_Tier.SHARE if offer.is_shared else tier, nominal, compute_slices(profile))


def _placed(menus: Sequence[Menu], use: _Use, ask: Ask, kind: Devices) -> _Use | None:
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


def _needs(menu: Menu, ask: Ask, kind: Devices) -> Iterator[tuple[Offer, Need]]:
    for offer in menu.offers:
        if offer.resource != ask.resource or not kind.include(offer):
            continue
        need = ask.need(menu.gpu, offer.instance, offer.usable_mib)
        if need and offer.share_mib:
            mib = ask.shares * offer.share_mib
            need = Need(mib, need.cores) if need.mib <= mib <= offer.usable_mib else None
        if need and (offer.share_mib or ask.shares == 1):
            yield offer, need
