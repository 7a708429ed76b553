"""Which slots of a node can be held, and where a hold would have the fewest pods to wait for."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import lru_cache
from typing import NamedTuple

from reslice.model.layouts import WHOLE, Instance, Layout, Slice
from reslice.model.pods import Restriction
from reslice.model.profiles import compute_slices
from reslice.planning.gpus.fitting import compute_of, largest_first
from reslice.planning.gpus.gpuinfo import IMPOSSIBLE, GpuInfo, Lock, obstruction
from reslice.planning.nodes.nodeinfo import NodeInfo


class Region(NamedTuple):
    blockers: int
    blocked_compute: int
    slices: tuple[Slice, ...]


def slots_of(gpu: GpuInfo, instance: Instance) -> int:
    """Returns the slots to hold for it: all of them under a table, where any neighbour counts."""
    rules = gpu.rules
    return rules.masks[instance if rules is rules.without_table else WHOLE]


def slots_for(node: NodeInfo, slices: Iterable[Slice]) -> dict[int, int]:
    """Returns the slots to hold for these slices, by GPU."""
    slots: dict[int, int] = {}
    for index, instance in slices:
        slots[index] = slots.get(index, 0) | slots_of(node.gpus[index], instance)
    return slots


def fewest_blockers(node: NodeInfo, profile: str) -> tuple[int, int]:
    """Returns how many instances, of how many slots, keep one such slice off the node."""
    return min(map(obstruction(profile), node.gpus.values()), default=(IMPOSSIBLE, 0))


def can_hold(node: NodeInfo, slices: Sequence[Slice], wanted: Mapping[str, int]) -> bool:
    """Whether a stored hold still makes sense: policy, table or health may have changed."""
    return Counter([piece.instance.profile for piece in slices]) == wanted and all(
        is_holdable(node, piece, slices[:at]) for at, piece in enumerate(slices)
    )


def is_holdable(node: NodeInfo, piece: Slice, beside: Sequence[Slice]) -> bool:
    gpu = node.gpus.get(piece.gpu)
    return gpu is not None and _is_open(gpu, piece, beside) and _can_clear(node, piece)


def best_region(
    node: NodeInfo,
    wanted: Mapping[str, int],
    restriction: Restriction | None,
    most: float,
    drainable: Set[str],
) -> Region | None:
    """Returns a place for each slice, behind at most `most` pods of drainable profiles."""
    region, gpus, holders = Region(0, 0, ()), node.gpus_for(restriction), node.observed.holders
    slices = {profile: count for profile, count in wanted.items() if profile != WHOLE.profile}
    if not node.observed.profiles.issuperset(slices) or wanted.get(WHOLE.profile, 0) > len(gpus):
        return None
    if compute_of(slices) > sum(gpu.rules.compute_left(0) for gpu in gpus.values()):
        return None
    for profile in largest_first(gpus.values(), wanted):
        options = sorted(
            (count, compute, Slice(index, place), blockers)
            for index, gpu in gpus.items()
            for count, compute, place, blockers in _ways_to_drain(gpu, profile)
            if count <= most
        )
        usable = (
            Region(
                region.blockers + count, region.blocked_compute + compute, (*region.slices, piece)
            )
            for count, compute, piece, blockers in options
            if all(b.profile in drainable and Slice(piece.gpu, b) in holders for b in blockers)
            and is_holdable(node, piece, region.slices)
        )
        if not (larger := next(usable, None)):
            return None
        region = larger
    return region if region.blockers else None


def _can_clear(node: NodeInfo, piece: Slice) -> bool:
    """A faulty instance never goes. Nor does a freed one while it has to stand in for such."""
    observed = node.observed
    if not observed.is_impaired:
        return True
    clearings = node.gpus[piece.gpu].clearings[piece.instance.profile]
    blockers = next(blockers for blockers, place in clearings if place == piece.instance)
    return piece.instance.profile not in node.debt and not any(
        observed.is_faulty(Slice(piece.gpu, b)) or b.profile in observed.owed for b in blockers
    )


def _is_open(gpu: GpuInfo, piece: Slice, beside: Sequence[Slice]) -> bool:
    together = {instance for index, instance in beside if index == piece.gpu}
    if piece.instance == WHOLE:
        # A GPU that is whole already goes to the next such pod with no help from us.
        may_switch = gpu.traits.lock < Lock.POLICY and WHOLE not in gpu.layout
        is_possible = may_switch and not together
    else:
        is_possible = gpu.rules.allows(frozenset({*together, piece.instance}))
    return (
        gpu.carvable
        and is_possible
        and piece.instance not in together
        and piece.instance.profile not in gpu.traits.shared
        and not gpu.held & slots_of(gpu, piece.instance)
    )


@lru_cache(maxsize=1 << 14)
def _ways_to_drain(gpu: GpuInfo, profile: str) -> list[tuple[int, int, Instance, Layout]]:
    """Returns each sound placement after the number and compute of its blockers, and with them."""
    return [
        (len(blockers), sum(compute_slices(b.profile) for b in blockers), place, blockers)
        for blockers, place in gpu.clearings[profile]
        if not (gpu.troubled or place in gpu.failing.to_create)
        # A blocker outside the held slots would not drain.
        and all(gpu.rules.masks[blocker] & slots_of(gpu, place) for blocker in blockers)
    ]
