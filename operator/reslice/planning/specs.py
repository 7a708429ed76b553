"""The spec of a node once its pods are placed: layouts, drains, reservations and cooldowns."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from reslice.model.annotations import Management, Spec
from reslice.model.layouts import WHOLE, Layout
from reslice.model.reservations import Cooldown
from reslice.planning.decisions import Change
from reslice.planning.demand.warm import with_warm_slices
from reslice.planning.gpus.gpuinfo import GpuInfo, Gpus
from reslice.planning.nodes.modes import settling
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import Observed
from reslice.planning.nodes.progress import in_flight, next_plan_id
from reslice.planning.nodes.scale_down import needs_protection
from reslice.planning.sharing.policies import NodeSharing


class _Target(NamedTuple):
    changes: tuple[Change, ...]
    spec: Spec
    """Under the ID of the previous plan."""
    is_news: bool
    """The agent has work to do, so the spec needs a new ID."""


def spec_of(node: NodeInfo, now: float, may_switch: bool) -> tuple[tuple[Change, ...], Spec | None]:
    """Returns the changes, and the spec to write unless the node has it already.

    `may_switch` says whether a GPU may have MIG turned on for `keepReady`.
    """
    stored = node.observed.node
    changes, spec, is_news = node.recall(_target, may_switch)
    if node.observed.auto_gpus and (switched := _switched(node)):
        spec = replace(spec, cooldowns=(*node.cooldowns, *_mode_cooldowns(node, switched, now)))
    if is_news:
        return changes, replace(spec, plan=next_plan_id(stored, now))
    return changes, None if spec is stored.spec or spec == stored.spec else spec


def is_settled(node: NodeInfo) -> bool:
    """Whether a plan has nothing to write, note or come back for, whatever waits elsewhere."""
    observed = node.observed
    if node.gpus is not observed.gpus or node.reservations or node.cooldowns:
        return False
    if observed.reviews or observed.failures or observed.problems or observed.launched_for:
        return False
    ways = (True, False) if observed.auto_gpus and observed.policy.spec.keep_ready else (True,)
    targets = (node.recall(_target, may_switch) for may_switch in ways)
    return all(it.spec is observed.node.spec and not (it.changes or it.is_news) for it in targets)


def with_sharing(spec: Spec, sharing: NodeSharing) -> Spec:
    if not sharing.rules and not sharing.resources:
        return spec
    return replace(spec, sharing=sharing.rules, shared_resources=sharing.resources)


def _target(node: NodeInfo, may_switch: bool) -> _Target:
    observed, policy, old = node.observed, node.observed.policy, node.observed.node.spec
    management, cooldowns = _management(policy.name, policy.spec.mig_mode), observed.cooldowns
    changes: tuple[Change, ...] = ()
    is_news = False
    if observed.outage:
        kept = {gpu: layout for gpu, layout in old.layouts.items() if policy.spec.covers(gpu)}
        spec = Spec(old.plan, kept, old.management or management, cooldowns=(*cooldowns.values(),))
        spec = replace(spec, busy=True) if old.busy else spec
    else:
        gpus = {index: _cleared(gpu) if gpu.held else gpu for index, gpu in node.gpus.items()}
        layouts = _layouts(observed, with_warm_slices(observed, gpus, may_switch))
        changes = _changes(observed, layouts)
        is_news = layouts != old.layouts or observed.is_undated or _needs_asking(observed, changes)
        spec = Spec(
            old.plan,
            layouts,
            management,
            node.reservations,
            drains=_drains(node, changes),
            cooldowns=(*node.cooldowns, *cooldowns.values()),
            busy=needs_protection(observed),
        )
    if policy.spec.dry_run:
        spec, is_news = Spec(old.plan, reservations=node.reservations), False
    spec = with_sharing(spec, observed.sharing)
    return _Target(changes, old if spec == old else spec, is_news)


def _needs_asking(observed: Observed, changes: Iterable[Change]) -> bool:
    """An agent that is done with a plan destroys nothing more for it, unless it is retrying."""
    return not in_flight(observed.node) and any(
        change.destroy - {WHOLE} and change.gpu not in observed.gpu_problems for change in changes
    )


def _switched(node: NodeInfo) -> list[int]:
    """Returns the GPUs that are switched for a pod. One for keepReady starts no cooldown."""
    observed = node.observed
    if observed.outage or observed.policy.spec.dry_run:
        return []
    return [
        index
        for index in observed.auto_gpus
        if (WHOLE in node.gpus[index].layout) != (WHOLE in observed.gpus[index].layout)
    ]


def _mode_cooldowns(node: NodeInfo, switched: Iterable[int], now: float) -> Iterable[Cooldown]:
    before = node.observed.cooldowns
    return {**before, **{gpu: settling(gpu, now, before.get(gpu)) for gpu in switched}}.values()


@lru_cache(maxsize=256)
def _management(name: str, mig_mode: str) -> Management:
    return Management(name=name, mig_mode=mig_mode)


def _cleared(gpu: GpuInfo) -> GpuInfo:
    """An idle slice in held space goes at once, or the scheduler would hand it to a pod."""
    idle = frozenset([i for i in gpu.idle if i == WHOLE or not gpu.rules.masks[i] & gpu.held])
    return gpu.but(idle=idle)


def _drains(node: NodeInfo, changes: Iterable[Change]) -> dict[int, Layout]:
    """Returns what exists in held space, except of a profile that a pod is about to get here.

    The scheduler counts a draining slice's pod against an allocatable that lacks the slice, so
    each drain hides one idle slice of its profile. Pausing the drain needs no spare slice.
    """
    observed, reservations = node.observed, node.reservations
    if not (reservations or node.cooldowns):
        return {}
    promised = {piece for r in reservations if not r.is_hold for piece in r.slices}
    paused = {instance.profile for _, instance in promised}.union(observed.owed)
    # The agent cannot resume the drain of a pod that is terminating, so a victim's never pauses.
    evicting = {gpu for r in reservations if r.victims for gpu, _ in r.slices}
    drains = {
        index: frozenset(
            instance
            for instance in observed.reports[index].layout
            if gpu.rules.masks[instance] & gpu.held
            and (instance != WHOLE or WHOLE in gpu.layout)
            and (index, instance) not in (promised if index in evicting else node.undrained)
            and (index in evicting or instance.profile not in paused)
        )
        for index, gpu in node.gpus.items()
        if gpu.held
    }
    # Between the end of its hold and its own, a drained slice would go back on offer.
    for change in changes:
        if doomed := change.destroy.intersection(observed.node.spec.drains.get(change.gpu, ())):
            drains[change.gpu] = doomed.union(drains.get(change.gpu, ()))
    return {index: layout for index, layout in drains.items() if layout}


def _layouts(observed: Observed, gpus: Gpus) -> dict[int, Layout]:
    """The agent leaves a GPU alone that has no layout here."""
    layouts, stored = dict(observed.kept_specs), observed.node.spec.layouts
    for index, gpu in gpus.items():
        report = observed.reports[index]
        if WHOLE in gpu.layout:
            # A sound whole GPU needs no spec. The error of another may be a pending switch, which
            # keeps it off offer until a spec has the agent call that off.
            is_ours = WHOLE not in report.layout or index in stored
            is_ours |= index in observed.node.status.gpu_errors
            layouts |= {index: gpu.layout} if is_ours and index in observed.auto_gpus else {}
            continue
        # The agent completes what a spec lists, and merely adopting must change nothing.
        adopts_half_made = (
            report.half_made
            and not (gpu.carvable and report.half_made & gpu.taken)
            and gpu.layout == report.layout
            and gpu.layout != stored.get(index)
            and not _is_in_mid_change(observed, index)
        )
        if not adopts_half_made and (gpu.carvable or observed.policy.spec.covers(index)):
            layouts[index] = gpu.layout
    return layouts


def _is_in_mid_change(observed: Observed, index: int) -> bool:
    """What is half-made there is then our own doing, and nobody else would finish it."""
    unfinished = index in observed.gpu_problems or in_flight(observed.node)
    return unfinished and index in observed.node.spec.layouts


def _changes(observed: Observed, layouts: Mapping[int, Layout]) -> tuple[Change, ...]:
    name = observed.node.name
    return tuple(
        [
            Change(name, gpu, layouts[gpu] - report.layout, report.layout - layouts[gpu])
            for gpu, report in observed.reports.items()
            # The spec of a whole GPU that is in use only records that MIG is to come back.
            if layouts.get(gpu, report.layout) != report.layout and WHOLE not in report.used
        ]
    )
