"""Why no node could ever serve a request, with the most that one could."""

from collections.abc import Collection

from reslice.model.layouts import WHOLE
from reslice.model.requests import ContainerRequest
from reslice.model.text import counted, listed
from reslice.planning.sizing.menus import Menu, Offer
from reslice.planning.sizing.packing import Devices, least_cost, pack

_Kinds = Collection[tuple[Menu, ...]]
_NOUNS = {Devices.ANY: "device", Devices.SLICES: "MIG slice", Devices.GPUS: "GPU with MIG off"}


class ImpossibleError(Exception):
    """The message is for whoever created the pod."""


def too_large(kinds: _Kinds, asks: tuple[ContainerRequest, ...], kind: Devices) -> str:
    menus = list(dict.fromkeys(menu for menus in kinds for menu in menus))
    offers = [(menu, offer) for menu in menus for offer in menu.offers if kind.include(offer)]
    if not offers:
        return f"the nodes that this pod may run on offer no {_NOUNS[kind]}"
    largest = _offer_text(*max(offers, key=lambda pair: (pair[1].most_mib, pair[1].instance)))
    for ask in asks:
        asked = f"container {ask.container} asks for {_ask_text(ask)}"
        if not least_cost(menus, ask, kind):
            return f"{asked}, but the largest on offer to this pod is {largest}"
        if (most := _most(kinds, ask, kind)) < ask.count:
            return f"{asked}, but no node has more than {counted(most, 'such device')}"
    each = listed((f"{ask.container} {_ask_text(ask)}" for ask in asks), separator="; ")
    gpus = counted(max(map(len, kinds)), "GPU")
    return f"no one node holds all containers ({each}): the largest on offer has {gpus}"


def _most(kinds: _Kinds, ask: ContainerRequest, kind: Devices) -> int:
    fits, too_many = 0, ask.count + 1
    while too_many - fits > 1:
        count = (fits + too_many) // 2
        fewer = (ask.model_copy(update={"count": count}),)
        if any(pack(menus, fewer, kind) for menus in kinds):
            fits = count
        else:
            too_many = count
    return fits


def _ask_text(ask: ContainerRequest) -> str:
    memory = f"{ask.memory_percent}% of a GPU's memory" if ask.memory_percent else ""
    parts = (
        memory or (f"{ask.memory_mib} MiB of GPU memory" if ask.memory_mib else ""),
        f"{ask.cores}% of a GPU's cores" if ask.cores else "",
    )
    each = f" on each of {ask.count} devices" if ask.count > 1 else ""
    return " and ".join(filter(None, parts)) + each


def _offer_text(menu: Menu, offer: Offer) -> str:
    shared = "shared " if offer.is_shared else ""
    part = "a whole" if offer.instance == WHOLE else f"a {shared}{offer.instance.profile} of"
    part = "a shared" if shared and offer.instance == WHOLE else part
    size = f"{offer.most_mib} MiB" if offer.most_mib else "of unknown size"
    return f"{size} ({part} {menu.gpu.model})"
