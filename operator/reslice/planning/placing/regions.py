"""The slots that a hold closes, and where on a node it would have the fewest pods to wait for."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from reslice.model.layouts import WHOLE, Instance, Layout, Slice
from reslice.model.pods import Pod
from reslice.model.profiles import compute_slices
from reslice.planning.gpus.fitting import compute_of, largest_first
from reslice.planning.gpus.spaces import GpuInfo, Gpus, Lock
from reslice.planning.nodes.sites import Site
from reslice.planning.sharing.grants import suitable_gpus


class Region(NamedTuple):
    blockers: int
    blocked_compute: int
    slices: tuple[Slice, ...]


def slots_of(space: GpuInfo, instance: Instance) -> int:
    """Under a table, a neighbour can rule a slice out too, so the whole GPU is closed."""
    rules = space.rules
    return rules.masks[instance if rules is rules.without_table else WHOLE]


def closing(spaces: Gpus, slices: Iterable[Slice], closed: bool) -> Gpus:
    after = dict(spaces)
    for gpu, instance in slices:
        slots, before = slots_of(after[gpu], instance), after[gpu].closed
        after[gpu] = after[gpu].but(closed=before | slots if closed else before & ~slots)
    return after


def can_hold(site: Site, slices: Sequence[Slice], wanted: Mapping[str, int]) -> bool:
    """Whether a stored hold still makes sense: policy, table or health may have changed."""
    return Counter(piece.instance.profile for piece in slices) == wanted and all(
        is_holdable(site, piece, slices[:at]) for at, piece in enumerate(slices)
    )


def is_holdable(site: Site, piece: Slice, beside: Sequence[Slice]) -> bool:
    space = site.spaces.get(piece.gpu)
    return space is not None and _is_open(space, piece, beside) and _can_clear(site, piece)


def _can_clear(site: Site, piece: Slice) -> bool:
    """A faulty instance never goes. Nor does a freed one while it has to stand in for such."""
    survey, space = site.survey, site.spaces[piece.gpu]
    if not survey.is_impaired:
        return True
    clearings = space.clearings[piece.instance.profile]
    blockers = next(blockers for blockers, place in clearings if place == piece.instance)
    return piece.instance.profile not in site.debt and not any(
        survey.is_faulty(Slice(piece.gpu, b)) or b.profile in survey.owed for b in blockers
    )


def best_region(site: Site, pod: Pod, most: float, drainable: Set[str]) -> Region | None:
    """A place for each slice, behind at most `most` pods of drainable profiles."""
    wanted, region = pod.slices, Region(0, 0, ())
    spaces = suitable_gpus(pod.memory_request, site.survey.node, site.pool, site.spaces)
    slices = {profile: count for profile, count in wanted.items() if profile != WHOLE.profile}
    if not site.survey.profiles.issuperset(slices) or wanted.get(WHOLE.profile, 0) > len(spaces):
        return None
    if compute_of(slices) > sum(space.rules.compute_left(0) for space in spaces.values()):
        return None
    for profile in largest_first(spaces.values(), wanted):
        options = [
            (len(blockers), sum(compute_slices(b.profile) for b in blockers), Slice(gpu, place))
            for gpu, space in spaces.items()
            if not space.troubled
            for blockers, place in space.clearings[profile]
            if len(blockers) <= most
            and place not in space.jams.unmade
            and all(
                b.profile in drainable and Slice(gpu, b) in site.survey.holders for b in blockers
            )
            and _is_open(space, Slice(gpu, place), region.slices)
            and _would_drain(space, place, blockers)
            and _can_clear(site, Slice(gpu, place))
        ]
        if not options:
            return None
        count, compute, chosen = min(options)
        region = Region(region[0] + count, region[1] + compute, (*region.slices, chosen))
    return region if region.blockers else None


def _is_open(space: GpuInfo, piece: Slice, beside: Sequence[Slice]) -> bool:
    together = {instance for gpu, instance in beside if gpu == piece.gpu}
    if piece.instance == WHOLE:
        # A GPU that is whole already goes to the next such pod with no help from us.
        may_switch = space.traits.lock < Lock.POLICY and WHOLE not in space.layout
        is_possible = may_switch and not together
    else:
        is_possible = space.rules.allows(frozenset({*together, piece.instance}))
    return (
        space.carvable
        and is_possible
        and piece.instance not in together
        and piece.instance.profile not in space.traits.shared
        and not space.closed & slots_of(space, piece.instance)
    )


def _would_drain(space: GpuInfo, place: Instance, blockers: Layout) -> bool:
    return all(space.rules.masks[blocker] & slots_of(space, place) for blocker in blockers)
