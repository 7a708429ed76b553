"""Which shares of a node a pod would get. The rest of planning knows shares only by this module."""

from collections.abc import Collection, Iterable, Sequence, Set
from typing import NamedTuple

from reslice.model.hardware import Gpu
from reslice.model.layouts import Instance, Slice, in_order
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.profiles import kind_of
from reslice.model.requests import ANY_GPU, MemoryRequest
from reslice.model.shares import memory_of
from reslice.planning.gpus.spaces import Gpus
from reslice.planning.sharing import seating
from reslice.planning.sharing.seating import Seater, assignment_of, suitable_gpus, suits
from reslice.planning.sharing.stock import (
    NO_SHARES,
    Picker,
    SharedDevice,
    ShareFit,
    ShareGrant,
    SharePool,
    pool_of,
)

__all__ = [
    "NO_SHARES",
    "ShareFit",
    "ShareGrant",
    "SharePool",
    "SharedDevice",
    "assignment_of",
    "pool_of",
    "suitable_gpus",
    "suits",
]


def grant_shares(
    fit: ShareFit,
    kind: str,
    count: int,
    request: MemoryRequest | None,
    *,
    may_carve: bool = True,
    prefer: Collection[Slice] = (),
) -> ShareFit | None:
    """Adds one pod's shares of one kind to `fit`, on the devices that the agent would choose."""
    picker = Picker(kind, may_carve, prefer)
    return Seater(fit.pool).for_pod(fit, picker, request) if request else picker.for_pod(fit, count)


def grant_spares(
    fit: ShareFit, kind: str, count: int, *, may_carve: bool = True, prefer: Collection[Slice] = ()
) -> tuple[ShareFit, int]:
    """Adds shares that the scheduler counts against bound pods, and tells how many are missing."""
    return Picker(kind, may_carve, prefer).spares(fit, count)


def count_assignments(node: Node, bound: Sequence[Pod], gpus: Gpus, pool: SharePool) -> ShareFit:
    """Counts what the bound pods that asked by memory have reserved."""
    by_memory = [pod for pod in bound if pod.memory_request]
    return seating.with_assignments(node, by_memory, ShareFit(gpus, pool))._replace(grants=())


def assigned_devices(pod: Pod, node: Node) -> list[Slice]:
    """Returns the devices of this node that the pod's assignment names."""
    return [place for _, place in seating.assigned_places(pod, node)]


def assigned_grants(pod: Pod, node: Node, pool: SharePool) -> list[ShareGrant]:
    """Returns the shares of this node that the pod's assignment stands for."""
    return seating.assigned_portions(pod, node, pool)


def gpu_models(nodes: Iterable[Node]) -> frozenset[Gpu]:
    """Returns one GPU for each size and MIG grid among the nodes."""
    sizes = {(gpu.memory_mib, gpu.grid) for node in nodes for gpu in node.status.gpus}
    return frozenset(Gpu(0, "", "", memory_mib, grid) for memory_mib, grid in sizes)


def request_class(
    request: MemoryRequest | None, models: frozenset[Gpu], shared_kinds: Set[str]
) -> MemoryRequest | None:
    """Returns one request for all that fit on the same nodes at the same cost.

    None means that the pod fits wherever a plain request for its resources would.
    """
    if request is None:
        return None
    containers, fits_everywhere = [], request.gpus == ANY_GPU
    for at, container in enumerate(request.containers):
        update: dict[str, object] = {"container": str(at)}
        if (kind := kind_of(container.resource)) in shared_kinds:
            fits_everywhere = False
        else:
            sizes = [memory_of(gpu, Instance(kind, 0)) for gpu in models]
            larger = (mib for mib in sizes if mib >= container.memory_mib)
            update["memory_mib"] = min(larger, default=container.memory_mib)
        containers.append(container.model_copy(update=update))
    if fits_everywhere and all(suits(request, gpu, NO_SHARES) for gpu in models):
        return None
    return request.model_copy(update={"containers": tuple(containers)})


class Crowding(NamedTuple):
    """Why the shared devices of a node do not take one container."""

    needed: int
    objections: dict[Slice, str | None]
    """By device, words that follow its name. None if the device has room."""
    large_enough: int
    """How many of the devices would take the container if they were empty."""


def why_no_device(gpus: Gpus, pool: SharePool, request: MemoryRequest) -> Crowding | None:
    """Returns what the existing devices say against the first container that finds too few."""
    seater, fit = Seater(pool), ShareFit(gpus, pool)
    for ask in (ask for ask in request.containers if kind_of(ask.resource) in pool.kinds):
        kind = kind_of(ask.resource)
        if after := seater.for_container(fit, Picker(kind), ask, request.volcano):
            fit = after
            continue
        rooms = {
            place: seater.occupancy(fit.pool, place)
            for index, gpu in fit.gpus.items()
            for place in (Slice(index, instance) for instance in in_order(gpu.layout))
            if fit.pool.device(place).kind == kind
            and (place in fit.pool.in_use or place.instance in gpu.idle)
        }
        causes = {place: room.objection(ask, request.volcano) for place, room in rooms.items()}
        large_enough = sum(not room.device.unfitness(ask) for room in rooms.values())
        return Crowding(ask.count, causes, large_enough) if rooms else None
    return None
