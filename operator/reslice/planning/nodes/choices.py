"""What one node would give one pod: slices, whole GPUs and shares."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from reslice.model.dra.selections import Part, Selection, counts_of
from reslice.model.layouts import WHOLE, Slice
from reslice.model.placer import ShareGrant
from reslice.model.pods import Pod, Restriction
from reslice.planning.gpus.fitting import Fit, fit, taking
from reslice.planning.gpus.gpuinfo import DESTROYED, NOTHING_FAILING, GpuInfo, Gpus, Lock, gpu_info
from reslice.planning.gpus.topology import best_set
from reslice.planning.nodes.dra import groups_for, takes
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import idle_slices
from reslice.planning.sharing.grants import ShareFit, grant_shares, grant_spares

PASSING_LOCKS = (Lock.SETTLING, Lock.FAILED)


class Choice(NamedTuple):
    node: NodeInfo
    cost: int
    """`gpus/gpuinfo.py` has its terms."""
    slices: tuple[Slice, ...]
    """They include the devices of `grants`, and the spares that the node needs."""
    grants: tuple[ShareGrant, ...] = ()


def choice_on(
    node: NodeInfo, wanted: Mapping[str, int], restriction: Restriction | None = None
) -> Choice | None:
    """Returns the cheapest way to give a pod all that it wants, carving if need be."""
    if isinstance(restriction, Selection):
        if not takes(node.observed.node, restriction):
            return None
        parts = restriction.parts
        return _choice_for_parts(node, parts) if parts else choice_on(node, wanted)
    gpus, pool = node.gpus_for(request := restriction), node.pool
    if pool.kinds.isdisjoint(wanted):
        found = fit(gpus, node.with_spares(wanted))
        return found and Choice(node, *found)
    unshared = node.with_spares(_unshared(node, wanted))
    if not (found := fit(gpus, unshared) if unshared else Fit(0, ())):
        return None
    shares = ShareFit(taking(gpus, found.slices), pool, found.cost)
    for kind in sorted(pool.kinds.intersection(wanted)):
        if not (own := grant_shares(shares, kind, wanted[kind], request)):
            return None
        shares, missing = grant_spares(own, kind, node.debt.get(kind, 0))
        if missing:
            return None
    return _with_shares(node, found.slices, shares)


def idle_choice(
    node: NodeInfo, pod: Pod, meant: Mapping[Slice, bool], must_exist: bool = False
) -> tuple[Choice, bool]:
    """Returns as much as needs no further carving, and whether that is all that the pod wants.

    `meant` marks devices to take first (True) or last (False).
    """
    observed, wanted, request = node.observed, pod.slices, pod.memory_request
    gpus, unshared = node.gpus_for(pod.restriction), _unshared(node, wanted)
    if pod.selection and pod.selection.parts:
        # Which devices go together was settled when they were chosen.
        gpus = _only(node.gpus, [place for place in meant if meant[place]]) or gpus
    slices = idle_slices(observed.node, gpus, unshared, meant)
    if must_exist:
        slices = list(filter(observed.exists, slices))
    is_complete = len(slices) == sum(unshared.values())
    if len(unshared) == len(wanted):
        return Choice(node, 0, tuple(slices)), is_complete
    shares, ours = ShareFit(taking(gpus, slices), node.pool), [p for p in meant if meant[p]]
    for kind in sorted(wanted.keys() - unshared.keys()):
        own = grant_shares(shares, kind, wanted[kind], request, may_carve=False, prefer=ours)
        if own and (not must_exist or all(observed.exists(grant.place) for grant in own.grants)):
            shares = own
        else:
            is_complete = False
    return _with_shares(node, tuple(slices), shares), is_complete


def well_connected(choice: Choice, restriction: Restriction | None) -> Choice:
    """Takes, of the whole GPUs that cost as little, those that belong together."""
    node, cost, slices, grants = choice
    links = {gpu.index: gpu.links for gpu in node.observed.node.status.gpus}
    if grants or any(piece.instance != WHOLE for piece in slices) or not all(links.values()):
        return choice
    taken = {piece.gpu for piece in slices}
    groups = (group for group in node.gpu_groups(restriction) if group.keys() >= taken)
    if not (gpus := next(groups, None)):
        return choice
    costs = {
        index: options[0].cost // DESTROYED
        for index, gpu in gpus.items()
        if (options := gpu.options[WHOLE.profile])
    }
    dearest = max(costs[piece.gpu] for piece in slices)
    available = [index for index in costs if costs[index] <= dearest]
    required = [index for index in costs if costs[index] < dearest]
    chosen = best_set(links, available, required, len(slices))
    return Choice(node, cost, tuple(Slice(index, WHOLE) for index in chosen))


def emptied(node: NodeInfo) -> NodeInfo:
    """Returns the node as it would be once its pods have ended and its cooldowns have passed."""
    gpus = {index: emptied_gpu(gpu) for index, gpu in node.gpus.items()}
    return unlocked(node._replace(gpus=gpus, pool=node.pool.emptied(), debt={}), PASSING_LOCKS)


def emptied_gpu(gpu: GpuInfo) -> GpuInfo:
    idle = gpu.layout if WHOLE in gpu.layout or not gpu.carvable else frozenset()
    return gpu_info(
        gpu.rules, frozenset(), idle, gpu.carvable, False, 0, NOTHING_FAILING, gpu.traits
    )


def unlocked(node: NodeInfo, locks: Collection[Lock]) -> NodeInfo:
    """Returns the node as it would be if these locks kept no GPU in its MIG mode."""
    has_mig = {gpu.index for gpu in node.observed.node.status.gpus if gpu.grid is not None}
    gpus = {
        index: gpu.unlocked if index in has_mig and gpu.traits.lock in locks else gpu
        for index, gpu in node.gpus.items()
    }
    return node._replace(gpus=gpus)


def _choice_for_parts(node: NodeInfo, parts: Iterable[Part]) -> Choice | None:
    """Each part takes its cheapest place in turn, and no earlier choice is taken back."""
    stored, gpus, total = node.observed.node, node.gpus, Fit(0, ())
    for part in parts:
        alone = [Part((request,)) for request in part.requests]
        first, *others = [list(map(list, groups_for(stored, gpus, it))) for it in alone]
        for each in [part] if part.match or all(it == first for it in others) else alone:
            fits = (
                fit(group, counts_of(each.requests)) for group in groups_for(stored, gpus, each)
            )
            if not (found := min(filter(None, fits), default=None)):
                return None
            gpus = taking(gpus, found.slices)
            total = Fit(total.cost + found.cost, total.slices + found.slices)
    return Choice(node, *total)


def _only(gpus: Gpus, places: Collection[Slice]) -> Gpus:
    return {index: gpu for index, gpu in gpus.items() if any(index == it.gpu for it in places)}


def _unshared(node: NodeInfo, wanted: Mapping[str, int]) -> Mapping[str, int]:
    return {kind: count for kind, count in wanted.items() if kind not in node.pool.kinds}


def _with_shares(node: NodeInfo, slices: tuple[Slice, ...], shares: ShareFit) -> Choice:
    places = dict.fromkeys([*slices, *(grant.place for grant in shares.grants)])
    return Choice(node, shares.cost, tuple(places), shares.grants)
