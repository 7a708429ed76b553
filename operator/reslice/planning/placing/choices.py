"""What one node would give one pod: slices, whole GPUs and shares."""

from collections.abc import Mapping
from typing import NamedTuple

from reslice.model.layouts import WHOLE, Slice
from reslice.model.pods import Pod
from reslice.model.requests import MemoryRequest
from reslice.planning.gpus.fitting import Fit, fit, taking
from reslice.planning.gpus.spaces import DESTROYED, Gpus
from reslice.planning.gpus.topology import best_set
from reslice.planning.nodes.sites import Site
from reslice.planning.sharing.grants import (
    ShareFit,
    ShareGrant,
    grant_shares,
    grant_spares,
    suitable_gpus,
)


class Choice(NamedTuple):
    site: Site
    fit: Fit
    """Its slices include the devices of `portions`, and the spares that the node needs."""
    portions: tuple[ShareGrant, ...] = ()


def choice_on(
    site: Site, wanted: Mapping[str, int], spaces: Gpus, wish: MemoryRequest | None = None
) -> Choice | None:
    pool = site.pool
    spaces = suitable_gpus(wish, site.survey.node, pool, spaces)
    if pool.kinds.isdisjoint(wanted):
        found = fit(spaces, site.with_spares(wanted))
        return found and Choice(site, found)
    unshared = site.with_spares(_unshared(site, wanted))
    if not (found := fit(spaces, unshared) if unshared else Fit(0, ())):
        return None
    claim = ShareFit(taking(spaces, found.slices), pool, found.cost)
    for kind in sorted(pool.kinds.intersection(wanted)):
        if not (own := grant_shares(claim, kind, wanted[kind], wish)):
            return None
        claim, missing = grant_spares(own, kind, site.debt.get(kind, 0))
        if missing:
            return None
    return _choice(site, found.slices, claim)


def idle_choice(
    site: Site, pod: Pod, meant: Mapping[Slice, bool], must_exist: bool = False
) -> tuple[Choice, bool]:
    """As much as needs no further carving, and whether that is all. `meant` as in `idle_slices`."""
    survey, wanted, unshared = site.survey, pod.slices, _unshared(site, pod.slices)
    spaces = suitable_gpus(pod.memory_request, survey.node, site.pool, site.spaces)
    slices = survey.idle_slices(spaces, unshared, meant)
    if must_exist:
        slices = list(filter(survey.exists, slices))
    is_complete = len(slices) == sum(unshared.values())
    if len(unshared) == len(wanted):
        return Choice(site, Fit(0, tuple(slices))), is_complete
    claim, ours = ShareFit(taking(spaces, slices), site.pool), [p for p in meant if meant[p]]
    for kind in sorted(wanted.keys() - unshared.keys()):
        own = grant_shares(
            claim, kind, wanted[kind], pod.memory_request, may_carve=False, prefer=ours
        )
        if own and (not must_exist or all(survey.exists(p.place) for p in own.grants)):
            claim = own
        else:
            is_complete = False
    return _choice(site, tuple(slices), claim), is_complete


def _unshared(site: Site, wanted: Mapping[str, int]) -> Mapping[str, int]:
    return {kind: count for kind, count in wanted.items() if kind not in site.pool.kinds}


def _choice(site: Site, slices: tuple[Slice, ...], claim: ShareFit) -> Choice:
    places = dict.fromkeys([*slices, *(portion.place for portion in claim.grants)])
    return Choice(site, Fit(claim.cost, tuple(places)), claim.grants)


def well_connected(choice: Choice, wish: MemoryRequest | None) -> Choice:
    """Of the whole GPUs that cost as little, those that belong together."""
    site, (cost, slices), portions = choice
    links = {gpu.index: gpu.links for gpu in site.survey.node.status.gpus}
    if portions or any(piece.instance != WHOLE for piece in slices) or not all(links.values()):
        return choice
    costs = {
        index: options[0].cost // DESTROYED
        for index, gpu in suitable_gpus(wish, site.survey.node, site.pool, site.spaces).items()
        if (options := gpu.options[WHOLE.profile])
    }
    dearest = max(costs[piece.gpu] for piece in slices)
    available = [index for index in costs if costs[index] <= dearest]
    required = [index for index in costs if costs[index] < dearest]
    chosen = best_set(links, available, required, len(slices))
    return Choice(site, Fit(cost, tuple(Slice(index, WHOLE) for index in chosen)))
