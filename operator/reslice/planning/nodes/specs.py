"""The spec of a node once its pods are placed: layouts, ready slices, drains and reservations."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from reslice.model.annotations import Management, Spec
from reslice.model.layouts import WHOLE, Layout
from reslice.model.reservations import Reservation
from reslice.planning.decisions import Change
from reslice.planning.gpus.fitting import best_slice, fit, largest_first, taking
from reslice.planning.gpus.spaces import GpuInfo, Gpus, Lock, Traits
from reslice.planning.nodes.modes import settling
from reslice.planning.nodes.progress import in_flight, next_plan_id
from reslice.planning.nodes.sites import Site
from reslice.planning.nodes.survey import Survey
from reslice.planning.nodes.validator import candidates
from reslice.planning.sharing.allotment import Allotment


class _Outcome(NamedTuple):
    changes: tuple[Change, ...]
    spec: Spec
    """Under the ID of the previous plan."""
    is_news: bool
    """The agent has work to do, so the spec needs a new ID."""


def spec_of(
    site: Site, now: float, is_wanted_whole: bool
) -> tuple[tuple[Change, ...], Spec | None]:
    """The changes, and the spec to write unless the node has it already."""
    node = site.survey.node
    if site.survey.auto_gpus:
        outcome = partial(_outcome, now=now, is_wanted_whole=is_wanted_whole)
        changes, spec, is_news = site.recall(("outcome", is_wanted_whole), outcome)
    else:
        changes, spec, is_news = site.recall("outcome", _outcome)
    if is_news:
        return changes, replace(spec, plan=next_plan_id(node, now))
    return changes, None if spec is node.spec else spec


def _outcome(site: Site, now: float = 0, is_wanted_whole: bool = False) -> _Outcome:
    survey, policy, old = site.survey, site.survey.policy, site.survey.node.spec
    management = _management(policy.name, policy.spec.mig_mode)
    changes: tuple[Change, ...] = ()
    is_news = False
    if survey.outage:
        kept = {gpu: layout for gpu, layout in old.layouts.items() if policy.spec.covers(gpu)}
        spec = Spec(
            old.plan, kept, old.management or management, tuple(sorted(survey.rests.values()))
        )
    else:
        spaces = {g: _cleared(s) if s.closed else s for g, s in site.spaces.items()}
        ready = _with_ready_slices(survey, spaces, policy.spec.keep_ready, is_wanted_whole)
        layouts = _layouts(survey, _with_slice_for_validator(survey, ready))
        changes = _changes(survey, layouts)
        # An agent that is done with a plan destroys nothing more for it, unless it is retrying.
        is_news = (
            layouts != old.layouts
            or survey.is_undated
            or (
                not in_flight(survey.node)
                and any(c.destroy - {WHOLE} and c.gpu not in survey.gpu_problems for c in changes)
            )
        )
        rests = _rests(site, now) if survey.is_auto else ()
        reservations = tuple(sorted((*site.reservations, *rests)))
        spec = Spec(old.plan, layouts, management, reservations, drains=_drains(site, changes))
    if policy.spec.dry_run:
        spec, is_news = Spec(old.plan), False
    spec = with_sharing(spec, survey.allotment)
    return _Outcome(changes, old if spec == old else spec, is_news)


def _rests(site: Site, now: float) -> Iterable[Reservation]:
    """A switch for a pod starts a pause. One for keepReady would only keep real pods waiting."""
    survey, rests = site.survey, dict(site.survey.rests)
    for index in survey.auto_gpus:
        if (WHOLE in site.spaces[index].layout) != (WHOLE in survey.spaces[index].layout):
            rests[index] = settling(index, now, rests.get(index))
    return rests.values()


def with_sharing(spec: Spec, allotment: Allotment) -> Spec:
    if not allotment.rules and not allotment.resources:
        return spec
    return replace(spec, sharing=allotment.rules, shared_resources=allotment.resources)


@lru_cache(maxsize=256)
def _management(name: str, mig_mode: str) -> Management:
    return Management(name=name, mig_mode=mig_mode)


def _cleared(gpu: GpuInfo) -> GpuInfo:
    """An idle slice in held space goes at once, or the scheduler would hand it to a pod."""
    idle = frozenset(i for i in gpu.idle if i == WHOLE or not gpu.rules.masks[i] & gpu.closed)
    return gpu.but(idle=idle)


def _drains(site: Site, changes: Iterable[Change]) -> dict[int, Layout]:
    """What exists in held space, except of a profile that a pod is about to get on this node.

    The scheduler counts a draining slice's pod against an allocatable that lacks the slice, so
    each drain hides one idle slice of its profile. Pausing the drain needs no spare slice.
    """
    if not site.reservations:
        return {}
    awaited = {i.profile for r in site.reservations if not r.held for _, i in r.slices}
    paused = awaited.union(site.survey.owed)
    # The agent cannot resume the drain of a pod that is terminating, so a victim's never pauses.
    evicting = {gpu for r in site.reservations if r.victims for gpu, _ in r.slices}
    promised = {piece for r in site.reservations if not r.held for piece in r.slices}
    drains = {
        index: frozenset(
            instance
            for instance in site.survey.reports[index].layout
            if gpu.rules.masks[instance] & gpu.closed
            and (instance != WHOLE or WHOLE in gpu.layout)
            and (index, instance) not in (promised if index in evicting else site.undrained)
            and (index in evicting or instance.profile not in paused)
        )
        for index, gpu in site.spaces.items()
        if gpu.closed
    }
    # Between the end of its hold and its own, a drained slice would go back on offer.
    for change in changes:
        if doomed := change.destroy.intersection(site.survey.node.spec.drains.get(change.gpu, ())):
            drains[change.gpu] = doomed.union(drains.get(change.gpu, ()))
    return {index: layout for index, layout in drains.items() if layout}


def _with_slice_for_validator(survey: Survey, spaces: Gpus) -> Gpus:
    """Keeps the smallest slice ready on a node that would fail the GPU Operator's validation."""
    for profile, gpus in candidates(survey, spaces):
        suited = {index: spaces[index] for index in gpus}
        after = _with_ready_slices(survey, suited, {profile: 1}, is_wanted_whole=False)
        if any(after[index].taken != suited[index].taken for index in gpus):
            return {**spaces, **after}
    return spaces


def _with_ready_slices(
    survey: Survey, spaces: Gpus, keep_ready: Mapping[str, int], is_wanted_whole: bool
) -> Gpus:
    """Adds the slices of keepReady.

    All that exist are claimed before any is carved, or two profiles would displace each other.
    They move only where that leaves some out, and all would fit in another arrangement.
    """
    if not keep_ready:
        return spaces
    # An error ends with the spec that caused it, so avoiding errors would swing between GPUs.
    spaces = {
        index: (gpu.but(troubled=False) if gpu.troubled else gpu).unshared
        for index, gpu in spaces.items()
    }
    if is_wanted_whole:
        spaces = {i: gpu.but(traits=Traits(Lock.POLICY)) for i, gpu in spaces.items()}
    # The scheduler would count such a slice against the debt, so it could never be withdrawn.
    wanted = +Counter({p: count for p, count in keep_ready.items() if p not in survey.debt})
    ready = survey.idle_slices(spaces, wanted, {})
    missing = wanted - Counter(piece.instance.profile for piece in ready)
    after, complete = taking(spaces, ready), True
    known = {profile: count for profile, count in missing.items() if profile in survey.profiles}
    for profile in largest_first(spaces.values(), known):
        if found := best_slice(after, profile):
            after = taking(after, found.slices)
        else:
            complete = False
    if not complete and (found := fit(spaces, wanted)):
        return taking(spaces, found.slices)
    return after


def _layouts(survey: Survey, spaces: Gpus) -> dict[int, Layout]:
    """The agent leaves a GPU alone that has none here."""
    layouts = dict(survey.recorded)
    for index, gpu in spaces.items():
        report = survey.reports[index]
        if WHOLE in gpu.layout:
            # A sound whole GPU needs no spec. The error of another may be a pending switch, which
            # keeps it off offer until a spec has the agent call that off.
            is_ours = WHOLE not in report.layout or index in survey.node.spec.layouts
            is_ours |= index in survey.node.status.gpu_errors
            layouts |= {index: gpu.layout} if is_ours and index in survey.auto_gpus else {}
            continue
        # The agent completes what a spec lists, and merely adopting must change nothing.
        adopts_half_made = (
            report.half_made
            and not (gpu.carvable and report.half_made & gpu.taken)
            and gpu.layout == report.layout
            and gpu.layout != survey.node.spec.layouts.get(index)
            and not _is_in_mid_change(survey, index)
        )
        if not adopts_half_made and (gpu.carvable or survey.policy.spec.covers(index)):
            layouts[index] = gpu.layout
    return layouts


def _is_in_mid_change(survey: Survey, index: int) -> bool:
    """What is half-made there is then our own doing, and nobody else would finish it."""
    unfinished = index in survey.gpu_problems or in_flight(survey.node)
    return unfinished and index in survey.node.spec.layouts


def _changes(survey: Survey, layouts: Mapping[int, Layout]) -> tuple[Change, ...]:
    return tuple(
        Change(survey.node.name, gpu, layouts[gpu] - report.layout, report.layout - layouts[gpu])
        for gpu, report in survey.reports.items()
        # The spec of a whole GPU that is in use only records that MIG is to come back.
        if layouts.get(gpu, report.layout) != report.layout and WHOLE not in report.used
    )
