"""A managed node before any waiting pod is looked at. It is reused while nothing on it changes."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from reslice.model.annotations import State
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Grid, Layout, Slice, in_order
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import Policy
from reslice.model.reservations import Cooldown
from reslice.model.text import counted, time_of_day
from reslice.planning.gpus.fitting import taking
from reslice.planning.gpus.gpuinfo import Gpus, Traits
from reslice.planning.gpus.reports import Report
from reslice.planning.gpus.topology import least_missed
from reslice.planning.nodes.budgets import BudgetsByPod
from reslice.planning.nodes.debts import is_unserved, owed_to_bound_pods, unrequested
from reslice.planning.nodes.dra import still_idle, with_held_slices
from reslice.planning.nodes.failures import Failures, lasting_from
from reslice.planning.nodes.gpus import NodeGpus, NodeInputs, holders_of, read_gpus
from reslice.planning.nodes.health import faults_in_words
from reslice.planning.nodes.modes import deadlines
from reslice.planning.nodes.ownership import UNMANAGED
from reslice.planning.nodes.progress import ANSWER_SECONDS, LATE_SECONDS, asked_at, in_flight
from reslice.planning.sharing.grants import (
    ShareFit,
    assigned_devices,
    count_assignments,
    grant_spares,
)
from reslice.planning.sharing.policies import NodeSharing
from reslice.planning.sharing.pools import NO_SHARES, SharePool, pool_of

OTHER_PLUGIN = "another GPU device plugin serves it"
NO_PLACEHOLDER = "no idle device can be withdrawn, since a placeholder pod would be refused"

_T = TypeVar("_T")
_MOST_REMEMBERED = 128
_UNKNOWN: Any = object()


@dataclass(eq=False)
class Observed:
    """Never changed, and made only by `observe`. `NodeGpus` explains the fields about GPUs."""

    node: Node
    policy: Policy
    sharing: NodeSharing
    has_table: bool
    bound: Sequence[Pod]
    budgets: BudgetsByPod
    launched_for: Collection[str]

    made_at: float
    expires: float
    """From when the passing of time alone makes it wrong."""
    reviews: Sequence[float]
    """When the node has to be planned for again."""
    outage: str | None
    """Why nothing can be planned here. Any pod may be told, so it names none."""
    is_unserved: bool
    """The kubelet offers none of the idle slices."""
    is_undated: bool
    """Its unanswered plan has an ID without a date. It needs a new one, or never expires."""

    reports: Mapping[int, Report]
    gpu_problems: Mapping[int, str]
    failures: Failures
    switched_off: Gpus
    kept_specs: Mapping[int, Layout]
    auto_gpus: Set[int]
    cooldowns: Mapping[int, Cooldown]

    unrequested: Mapping[str, int]
    """Allocatable, less the requests of the bound pods."""
    owed: Mapping[str, int]
    """The requests of bound pods that await admission, or whose device is not on offer."""
    set_aside: Sequence[Slice]
    """The idle devices that the scheduler counts against what is owed."""
    debt: Mapping[str, int]
    """What is owed beyond those. A further pod of such a kind needs as many spares carved."""
    gpus: Gpus
    pool: SharePool
    _memo: dict[Hashable, Any] = field(default_factory=dict)

    def recall(self, compute: Callable[..., _T], *arguments: Hashable) -> _T:
        """Returns `compute(self, *arguments)`, which is worked out only once."""
        return self.remember((compute, arguments), compute, self, *arguments)

    def remember(self, key: Hashable, compute: Callable[..., _T], *arguments: object) -> _T:
        known: _T = self._memo.get(key, _UNKNOWN)
        if known is _UNKNOWN:
            known = compute(*arguments)
            if len(self._memo) >= _MOST_REMEMBERED:
                self._memo.clear()
            self._memo[key] = known
        return known

    @cached_property
    def holders(self) -> Mapping[Slice, str]:
        return holders_of(self.node)

    @cached_property
    def budget_names(self) -> Set[tuple[str, str]]:
        return {(it.namespace, it.name) for budgets in self.budgets.values() for it in budgets}

    @cached_property
    def faults(self) -> Mapping[int, str]:
        return faults_in_words(self.node) if self.node.status.faults else {}

    @cached_property
    def contenders(self) -> list[Pod]:
        """The bound pods whose devices could be carved otherwise."""
        uncarvable = set() if self.auto_gpus else {WHOLE.profile}
        return [pod for pod in self.bound if not pod.slices.keys() <= uncarvable]

    @cached_property
    def lowest_priority(self) -> float:
        return min([pod.priority for pod in self.contenders], default=math.inf)

    @cached_property
    def least_priorities(self) -> Mapping[str, int]:
        """By profile, among the bound pods."""
        pods = sorted(self.bound, key=lambda pod: -pod.priority)
        return {kind: pod.priority for pod in pods for kind in pod.slices}

    @cached_property
    def unlisted(self) -> list[Gpu]:
        """GPUs that follow demand, and whose profiles show only once MIG is on."""
        gpus = (gpu for gpu in self.node.status.gpus if gpu.index in self.auto_gpus)
        return [gpu for gpu in gpus if gpu.grid and not gpu.grid.profiles]

    @cached_property
    def needing_reboot(self) -> frozenset[int]:
        return frozenset(gpu.index for gpu in self.node.status.gpus if gpu.switch_needs_reboot)

    @cached_property
    def failed_switches(self) -> Mapping[int, str]:
        return {
            gpu: f"{cooldown.cause}. That makes {counted(cooldown.failures, 'attempt')}, and there "
            f"is no other before {time_of_day(cooldown.until)}"
            for gpu, cooldown in self.cooldowns.items()
            if cooldown.cause and self.made_at < cooldown.until
        }

    @property
    def is_dra(self) -> bool:
        return self.node.status.dra is not None

    @property
    def is_served(self) -> bool:
        """Whether its agent hands its devices to the kubelet, as far as can be told."""
        status, is_selected = self.node.status, not self.policy.spec.dry_run or self.sharing.rules
        return bool(is_selected and status.gpus and not status.other_plugin)

    @cached_property
    def profiles(self) -> frozenset[str]:
        grids = {id(gpu.grid): gpu.grid for gpu in self.node.status.gpus}
        return _profiles_of(tuple(grids.values()))

    @property
    def problems(self) -> tuple[str, ...]:
        if self.outage == OTHER_PLUGIN:
            return (f"{OTHER_PLUGIN}: {self.node.status.other_plugin}",)
        if self.outage:
            return (self.outage,)
        refusal = self.node.status.placeholder_refusal
        if not (self.is_impaired or self.cooldowns or refusal):
            return ()
        of_gpus = {**self.gpu_problems, **self.failed_switches}
        causes = dict.fromkeys([*of_gpus.items(), *self.faults.items()])
        of_node = [f"{NO_PLACEHOLDER}: {refusal}"] if refusal else []
        return (*(f"GPU {gpu}: {cause}" for gpu, cause in sorted(causes)), *of_node)

    @property
    def is_impaired(self) -> bool:
        return bool(self.node.status.faults or self.gpu_problems)

    @property
    def lost_gpus(self) -> Set[int]:
        """Those that are out of use, or whose status is missing or garbled."""
        return self.gpu_problems.keys() - self.reports.keys()

    def is_given_up(self, gpu: int) -> bool:
        """Whether the GPU's spec has been failing for too long to wait for."""
        return gpu in self.failures and self.failures[gpu].given_up

    def is_faulty(self, piece: Slice) -> bool:
        return self.node.status.states.get(piece.gpu, {}).get(piece.instance) == State.FAULTY

    def exists(self, piece: Slice) -> bool:
        return _exists(self.node, piece)


def observe(inputs: NodeInputs) -> Observed:
    node, policy, sharing, rulebook, now, bound, _, budgets, launched_for, allocated = inputs
    read = read_gpus(inputs)
    gpus: Gpus = read.usable
    pool = NO_SHARES
    if sharing.rules or node.status.shares:
        pool = pool_of(node, sharing.rules, gpus)
    if pool.when_idle or read.auto:
        gpus = _with_traits(node, read, pool)

    asked = None if policy.spec.dry_run else asked_at(node, now)
    late_at = asked + LATE_SECONDS if asked else math.inf
    silent_at = asked + ANSWER_SECONDS if asked else math.inf
    unserved = not policy.spec.dry_run and is_unserved(node, gpus)
    if unserved or now >= late_at:
        gpus = {index: gpu.but(troubled=True) for index, gpu in gpus.items()}
    is_undated = asked is None and in_flight(node)
    reviews = _reviews(read, [late_at, silent_at] if asked else [])

    if any(pod.memory_request for pod in bound):
        gpus, pool, *_ = count_assignments(node, bound, gpus, pool)
    set_aside: Sequence[Slice] = ()
    owed: Mapping[str, int] = {}
    if node.status.dra:
        bound, gpus = with_held_slices(node, bound), taking(gpus, still_idle(allocated, gpus))
    else:
        is_impaired = bool(node.status.faults or read.problems)
        owed = owed_to_bound_pods(node, bound, gpus, pool, is_impaired)
    debt = owed
    if owed:
        set_aside, debt, gpus, pool = _set_aside(node, bound, owed, gpus, pool)
    return Observed(
        node=node,
        policy=policy,
        sharing=sharing,
        has_table=rulebook.table is not None,
        bound=bound,
        budgets=budgets,
        launched_for=launched_for,
        made_at=now,
        expires=now if is_undated else _expiry(node, read, now, [*reviews]),
        reviews=reviews,
        outage=_outage(node, policy, now >= silent_at),
        is_unserved=unserved,
        is_undated=is_undated,
        reports=read.reports,
        gpu_problems=read.problems,
        failures=read.failures,
        switched_off=read.switched_off,
        kept_specs=read.kept_specs,
        auto_gpus=read.auto,
        cooldowns=read.cooldowns,
        unrequested=unrequested(node, bound),
        owed=owed,
        set_aside=set_aside,
        debt=debt,
        gpus=gpus,
        pool=pool,
    )


def idle_slices(
    node: Node, gpus: Gpus, wanted: Mapping[str, int], meant: Mapping[Slice, bool]
) -> list[Slice]:
    """Returns up to the wanted number of unclaimed slices.

    `meant` marks slices to take first (True) or last (False).
    """
    idle = [
        Slice(index, instance)
        for index, gpu in gpus.items()
        if gpu.idle
        for instance in in_order(gpu.idle)
        if instance.profile in wanted and instance.profile not in gpu.traits.shared
    ]
    rank = {True: 0, None: 1, False: 2}
    idle.sort(key=lambda piece: (rank[meant.get(piece)], not _exists(node, piece)))
    return [
        piece
        for profile, count in wanted.items()
        for piece in [p for p in idle if p.instance.profile == profile][:count]
    ]


@lru_cache(maxsize=256)
def _profiles_of(grids: tuple[Grid | None, ...]) -> frozenset[str]:
    """Thousands of nodes share each answer."""
    return frozenset(name for grid in grids if grid for name in grid.by_name)


def _exists(node: Node, piece: Slice) -> bool:
    state = node.status.states.get(piece.gpu, {}).get(piece.instance)
    return state is not None and state != State.INCOMPLETE


def _with_traits(node: Node, read: NodeGpus, pool: SharePool) -> Gpus:
    links = {gpu.index: gpu.links for gpu in node.status.gpus}
    free = [index for index, gpu in read.usable.items() if WHOLE in gpu.idle]
    order = least_missed(links, free) if read.auto and all(links.values()) else []
    return {
        index: gpu.but(
            traits=Traits(
                gpu.traits.lock,
                frozenset(pool.when_idle.get(index, ())),
                order.index(index) if index in order else 0,
            )
        )
        for index, gpu in read.usable.items()
    }


def _reviews(read: NodeGpus, times: list[float]) -> list[float]:
    for gpu, cooldown in read.cooldowns.items():
        times += deadlines(cooldown, gpu in read.problems)
    for failures in read.failures.values():
        times.append(lasting_from(failures.attempt) if failures.attempt else failures.until)
    return times


def _expiry(node: Node, read: NodeGpus, now: float, times: list[float]) -> float:
    spec = node.spec
    if read.failures or any(cooldown not in spec.cooldowns for cooldown in read.cooldowns.values()):
        return now
    times += [reservation.until for reservation in spec.reservations]
    return min([at for at in times if at > now], default=math.inf)


def _set_aside(
    node: Node, bound: Sequence[Pod], owed: Mapping[str, int], gpus: Gpus, pool: SharePool
) -> tuple[list[Slice], Mapping[str, int], Gpus, SharePool]:
    """Takes idle devices for what is owed, those meant for the bound pods first."""
    ours, named = {pod.uid for pod in bound}, set(holders_of(node).values())
    meant = {piece: r.uid in ours for r in node.spec.reservations for piece in r.slices}
    # A reservation ends with the bind, which is before the agent names the holder.
    unnamed = (pod for pod in bound if pod.memory_request and pod.key not in named)
    meant |= {piece: True for pod in unnamed for piece in assigned_devices(pod, node)}
    busiest_first = dict(sorted(gpus.items(), key=lambda gpu: -len(gpu[1].taken)))
    debt = Counter({kind: count for kind, count in owed.items() if kind not in pool.kinds})
    slices = idle_slices(node, busiest_first, debt, meant)
    debt -= Counter(instance.profile for _, instance in slices)
    fit, theirs = ShareFit(taking(gpus, slices), pool), [place for place in meant if meant[place]]
    for kind in sorted(pool.kinds.intersection(owed)):
        fit, debt[kind] = grant_spares(fit, kind, owed[kind], may_carve=False, prefer=theirs)
    return [*slices, *(grant.place for grant in fit.grants)], +debt, fit.gpus, fit.pool


def _outage(node: Node, policy: Policy, is_silent: bool) -> str | None:
    if node.status.error:
        return node.status.error
    if not node.status.gpus:
        return "no agent has reported its GPUs"
    if policy.spec.dry_run and policy is not UNMANAGED:
        return None
    if node.status.other_plugin:
        return OTHER_PLUGIN
    if is_silent:
        return f"its agent has not finished a plan within {ANSWER_SECONDS} s"
    return None
