"""The cheapest resources with which a pod fits on an empty node, or why there are none."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum, IntEnum, auto
from functools import lru_cache, partial
from typing import NamedTuple

from reslice.model.layouts import WHOLE, Instance, Slice
from reslice.model.placer import (
    Allocation,
    Candidate,
    SharedDevice,
    ShareGrant,
    attempts,
    place_container,
)
from reslice.model.profiles import compute_slices, kind_of
from reslice.model.requests import ContainerRequest
from reslice.model.text import counted, listed
from reslice.planning.sizing.capacity import DeviceType, GpuCapacity

NodeType = tuple[GpuCapacity, ...]
"""The GPUs of a node, in no particular order."""


class Devices(Enum):
    """The devices that a pod accepts."""

    ANY = auto()
    SLICES = auto()
    GPUS = auto()

    def include(self, device: DeviceType) -> bool:
        return self is Devices.ANY or (self is Devices.GPUS) == (device.instance == WHOLE)


_NOUNS = {Devices.ANY: "device", Devices.SLICES: "MIG slice", Devices.GPUS: "GPU with MIG off"}


class PodDemand(NamedTuple):
    containers: tuple[ContainerRequest, ...]
    devices: Devices
    volcano: bool


class _Tier(IntEnum):
    SHARE = 0
    SLICE = 1
    GPU = 2
    GPU_AS_SLICE = 3
    """For several devices. Slices cannot talk to each other, and these are no smaller."""


class _Cost(NamedTuple):
    tier: int
    nominal_mib: int
    compute: int


class _Option(NamedTuple):
    """A container's request, translated for one type of device."""

    cost: _Cost
    container: ContainerRequest


def cheapest(
    node_types: Mapping[NodeType, int], demand: PodDemand
) -> tuple[ContainerRequest, ...] | None:
    """Translates the containers. `node_types` has counts, and among equals the commonest wins."""
    bounds = []
    for gpus, nodes in node_types.items():
        alone = [_cheapest_option(gpus, each, demand.devices) for each in demand.containers]
        if len(best := tuple(filter(None, alone))) == len(alone):
            bounds.append((_total(cost for cost, _ in best), -nodes, gpus, best))
    is_one_device = sum(container.count for container in demand.containers) == 1
    found: list[tuple[tuple[int, ...], int, object, int, tuple[_Option, ...]]] = []
    # Packing is slow, and seldom dearer than each container would be alone.
    for bound, rarity, gpus, best in sorted(bounds, key=lambda entry: entry[:2]):
        if found and min(found)[:2] < (bound, rarity):
            break
        if chosen := best if is_one_device else _pack(gpus, demand):
            names = [(container.resource, container.shares) for _, container in chosen]
            found.append((_total(cost for cost, _ in chosen), rarity, names, len(found), chosen))
    return tuple(container for _, container in min(found)[-1]) if found else None


def _total(costs: Iterable[_Cost]) -> tuple[int, ...]:
    return tuple(map(sum, zip(*costs, strict=True)))


@lru_cache(maxsize=1024)
def _pack(gpus: NodeType, demand: PodDemand) -> tuple[_Option, ...] | None:
    """Gives each container the cheapest devices that still fit, the largest devices first."""
    options = [_options(gpus, container, demand.devices) for container in demand.containers]
    if not all(options):
        return None
    # The planner makes the same attempts. The tightest leaves the most room for cheap devices.
    for order, tightly in reversed(attempts(demand.containers)):
        placed, chosen = Allocation(), {}
        for at in sorted(order, key=lambda at: options[at][0].cost[1:], reverse=True):
            for option in options[at]:
                candidates = partial(_candidates, gpus, demand.devices, option.container.resource)
                after = place_container(
                    candidates, option.container, demand.volcano, tightly, placed
                )
                if after:
                    placed, chosen[at] = after, option
                    break
            else:
                break
        if len(chosen) == len(options):
            return tuple(chosen[at] for at in range(len(options)))
    return None


def _candidates(
    gpus: NodeType, accepted: Devices, resource: str, grants: tuple[ShareGrant, ...]
) -> list[Candidate]:
    """Lists the devices that the pod has begun to use, and those that the GPUs could add.

    A slice's start is only a serial number here.
    """
    used: dict[Slice, SharedDevice] = {}
    for grant in grants:
        index, (profile, _) = grant.place
        idle = next(t.idle for t in gpus[index].device_types if t.instance.profile == profile)
        used[grant.place] = used.get(grant.place, idle).granting(grant)
    kind = kind_of(resource)
    found = [Candidate(place, d, (False,)) for place, d in used.items() if d.kind == kind]
    for index, gpu in enumerate(gpus):
        profiles = tuple(place.instance.profile for place in used if place.gpu == index)
        for device in gpu.device_types:
            profile = device.instance.profile
            is_wanted = device.resource == resource and accepted.include(device)
            if is_wanted and gpu.holds((*profiles, profile)):
                is_carved = device.instance != WHOLE and gpu.rules is not None
                place = Slice(index, Instance(profile, len(profiles)))
                found.append(Candidate(place, device.idle, (is_carved,)))
    return found


def _cheapest_option(
    gpus: Sequence[GpuCapacity], container: ContainerRequest, accepted: Devices
) -> _Option | None:
    """Returns None if no device is large enough."""
    firsts = (next(_on_gpu(gpu, container, accepted), None) for gpu in dict.fromkeys(gpus))
    return min(filter(None, firsts), key=_by_cost, default=None)


def _options(gpus: NodeType, container: ContainerRequest, accepted: Devices) -> list[_Option]:
    options = (o for gpu in dict.fromkeys(gpus) for o in _on_gpu(gpu, container, accepted))
    return sorted(options, key=_by_cost)


def _by_cost(option: _Option) -> tuple[_Cost, str]:
    return option.cost, option.container.resource


def _on_gpu(gpu: GpuCapacity, container: ContainerRequest, accepted: Devices) -> Iterator[_Option]:
    for cost, device in _cheapest_first(gpu, container.count > 1, accepted):
        could_do = container.memory_percent or container.memory_mib <= device.idle.size.usable_mib
        if could_do and (translated := _translated(container, device)):
            yield _Option(cost, translated)


@lru_cache(maxsize=4096)
def _cheapest_first(
    gpu: GpuCapacity, is_several: bool, accepted: Devices
) -> list[tuple[_Cost, DeviceType]]:
    priced = ((_cost(gpu, d, is_several), d) for d in gpu.device_types if accepted.include(d))
    return sorted(priced, key=lambda pair: (pair[0], pair[1].resource, pair[1].instance))


def _cost(gpu: GpuCapacity, device: DeviceType, is_several: bool) -> _Cost:
    size, memory_mib = device.idle.size, gpu.gpu.memory_mib
    # By slots: profiles of one width differ by a few MiB, in either direction.
    nominal_mib = memory_mib * size.slots // size.gpu_slots
    if device.is_shared:
        tier = _Tier.SHARE
    elif device.instance == WHOLE:
        tier = _Tier.GPU
    else:
        tier = _Tier.GPU_AS_SLICE if nominal_mib == memory_mib and is_several else _Tier.SLICE
    return _Cost(tier, nominal_mib, compute_slices(device.instance.profile))


def _translated(container: ContainerRequest, device: DeviceType) -> ContainerRequest | None:
    if device.is_shared and not (container.memory_mib or container.memory_percent):
        container = container.model_copy(update={"memory_percent": container.cores})
    need = device.idle.size.need(container)
    if need is None:
        return None
    if not device.idle.by_memory:
        return container.model_copy(update={"resource": device.resource})
    mib, unit = need.mib, device.idle.share_mib
    if container.memory_percent:
        mib = max(mib // unit, 1) * unit  # Rounded down, or two halves would not fit on one device.
    if mib > device.most_mib:
        return None
    memory = {"memory_mib": mib, "memory_percent": 0, "shares": -(-mib // unit)}
    return container.model_copy(update={"resource": device.resource, **memory})


def why_too_large(node_types: Collection[NodeType], demand: PodDemand) -> str:
    """Says why no node could ever serve the pod, and the most that one could."""
    containers, accepted, _ = demand
    gpus = list(dict.fromkeys(gpu for gpus in node_types for gpu in gpus))
    offered = [(gpu, d) for gpu in gpus for d in gpu.device_types if accepted.include(d)]
    if not offered:
        return f"the nodes that this pod may run on offer no {_NOUNS[accepted]}"
    largest = _device_text(*max(offered, key=lambda pair: (pair[1].most_mib, pair[1].instance)))
    for container in containers:
        asked = f"container {container.container} asks for {_request_text(container)}"
        if not _cheapest_option(gpus, container, accepted):
            return f"{asked}, but the largest on offer to this pod is {largest}"
        if (most := _most_devices(node_types, container, demand)) < container.count:
            return f"{asked}, but no node has more than {counted(most, 'such device')}"
    each = listed((f"{c.container} {_request_text(c)}" for c in containers), separator="; ")
    most_gpus = counted(max(map(len, node_types)), "GPU")
    return f"no one node holds all containers ({each}): the largest on offer has {most_gpus}"


def _most_devices(
    node_types: Collection[NodeType], container: ContainerRequest, demand: PodDemand
) -> int:
    fits, too_many = 0, container.count + 1
    while too_many - fits > 1:
        count = (fits + too_many) // 2
        fewer = demand._replace(containers=(container.model_copy(update={"count": count}),))
        if any(_pack(gpus, fewer) for gpus in node_types):
            fits = count
        else:
            too_many = count
    return fits


def _request_text(container: ContainerRequest) -> str:
    percent, mib = container.memory_percent, container.memory_mib
    memory = f"{percent}% of a GPU's memory" if percent else ""
    parts = (
        memory or (f"{mib} MiB of GPU memory" if mib else ""),
        f"{container.cores}% of a GPU's cores" if container.cores else "",
    )
    each = f" on each of {container.count} devices" if container.count > 1 else ""
    return " and ".join(filter(None, parts)) + each


def _device_text(gpu: GpuCapacity, device: DeviceType) -> str:
    shared = "shared " if device.is_shared else ""
    if device.instance == WHOLE:
        part = "a shared" if shared else "a whole"
    else:
        part = f"a {shared}{device.instance.profile} of"
    size = f"{device.most_mib} MiB" if device.most_mib else "of unknown size"
    return f"{size} ({part} {gpu.gpu.model})"
