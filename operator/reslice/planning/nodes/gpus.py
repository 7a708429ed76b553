"""Each GPU of a node as a plan starts from it: what exists, and what is under way."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from reslice.model.annotations import State
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Grid, Layout, Slice
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import MigMode, Policy
from reslice.model.profiles import WHOLE_GPU
from reslice.model.reservations import Cooldown
from reslice.model.shares import rule_for
from reslice.planning.gpus.gpuinfo import (
    NOTHING_FAILING,
    PLAIN,
    GpuInfo,
    Lock,
    Traits,
    empty_gpu,
    gpu_info,
)
from reslice.planning.gpus.reports import Report, Rulebook, report_of
from reslice.planning.gpus.rules import Rules, rules_for
from reslice.planning.nodes.budgets import BudgetsByPod
from reslice.planning.nodes.failures import Failures, failures_now, is_ignored
from reslice.planning.nodes.health import faults_in_words, gpus_out_of_use
from reslice.planning.nodes.modes import IGNORED, mode_of, stored_cooldown
from reslice.planning.nodes.progress import in_flight
from reslice.planning.sharing.policies import NodeSharing

_NO_MIG = rules_for(Grid(), None)


class NodeInputs(NamedTuple):
    """All that bears on one node."""

    node: Node
    policy: Policy
    sharing: NodeSharing
    rulebook: Rulebook
    now: float
    bound: Sequence[Pod]
    failures: Failures
    budgets: BudgetsByPod
    launched_for: Collection[str] = ()
    """The resources that it must offer before Karpenter counts it as initialized."""
    allocated: Collection[Slice] = ()
    """The devices that ResourceClaims have."""


class NodeGpus(NamedTuple):
    """The state of a node's GPUs, each by its index."""

    usable: dict[int, GpuInfo]
    reports: dict[int, Report]
    problems: dict[int, str]
    failures: Failures
    switched_off: dict[int, GpuInfo]
    """What the covered GPUs that are not in MIG mode would add."""
    kept_specs: dict[int, Layout]
    """The specs of GPUs that are not planned on in that mode. They stay in force."""
    auto: set[int]
    """The GPUs whose mode follows demand."""
    cooldowns: dict[int, Cooldown]
    """After a switch of the mode, or after a failed one."""


def read_gpus(inputs: NodeInputs) -> NodeGpus:
    return _Reader(inputs).read()


class _Reader:
    def __init__(self, inputs: NodeInputs) -> None:
        self._node, self._policy, self._sharing, self._rulebook, self._now, *_ = inputs
        self._bound, node = inputs.bound, inputs.node
        self._is_auto = self._policy.spec.mig_mode == MigMode.AUTO
        self._failures = {} if self._policy.spec.dry_run else inputs.failures
        self._gpus = NodeGpus({}, {}, dict(node.status.gpu_errors), {}, {}, {}, set(), {})
        if node.status.faults:
            faults = faults_in_words(node)
            self._gpus.problems.update({gpu: faults[gpu] for gpu in gpus_out_of_use(node)})

    def read(self) -> NodeGpus:
        node, gpus, policy = self._node, self._gpus, self._policy.spec
        is_plain = self._rulebook.table is not None and policy.gpus is None
        is_plain &= not (self._is_auto or gpus.problems or self._failures)
        eventful = []
        model, rules, grid = "", _NO_MIG, None
        for gpu in node.status.gpus:
            index, states = gpu.index, node.status.states.get(gpu.index)
            if gpu.grid is not grid or gpu.model != model:
                model, grid = gpu.model, gpu.grid
                rules = self._rulebook.rules(model, grid) if grid is not None else _NO_MIG
            report = None if states is None else report_of(rules, tuple(states.items()))
            # A short cut for nearly all GPUs: nothing is wrong, and nothing is under way.
            if (
                is_plain
                and report
                and report.at_rest
                and grid is not None
                and node.spec.layouts.get(index, report.layout) == report.layout
            ):
                gpus.reports[index], gpus.usable[index] = report, report.at_rest
            else:
                eventful.append((gpu, rules, report))
        if not eventful:
            return gpus._replace(failures=self._failures) if self._failures else gpus
        if not policy.dry_run and any(gpu.grid is not None for gpu, _, _ in eventful):
            self._failures = failures_now(node, self._failures, self._now)
        for gpu, rules, report in eventful:
            self._add(gpu, rules, report)
        # Ties between GPUs are broken by their order, which must not depend on the short cut.
        order = [gpu.index for gpu in node.status.gpus]
        return gpus._replace(
            usable={index: gpus.usable[index] for index in order if index in gpus.usable},
            reports={index: gpus.reports[index] for index in order if index in gpus.reports},
            failures=self._failures,
        )

    def _add(self, gpu: Gpu, rules: Rules, report: Report | None) -> None:
        node, gpus, index = self._node, self._gpus, gpu.index
        if self._is_auto and (cooldown := stored_cooldown(node, index, self._now)):
            gpus.cooldowns[index] = cooldown
        if gpu.grid is None:
            if report and WHOLE in report.layout and index not in gpus_out_of_use(node):
                gpus.reports[index] = report
                self._add_whole(index, rules)
        else:
            self._add_with_mig(gpu, rules, report)

    def _add_with_mig(self, gpu: Gpu, rules: Rules, report: Report | None) -> None:
        """A GPU is left out, follows demand, is carved, is having MIG turned on, or stays whole."""
        node, gpus, index = self._node, self._gpus, gpu.index
        if index in self._failures and is_ignored(node, index, self._failures[index]):
            gpus.problems[index] = IGNORED
        covered = self._policy.spec.covers(index)
        spec = self._standing_spec(index, rules) if covered else None
        if report is None or report.flaw or index in gpus_out_of_use(node):
            cause = f"its status is garbled: {report.flaw}" if report else "its status is missing"
            gpus.problems.setdefault(index, cause)
            self._keep_spec(index, spec)
            return
        gpus.reports[index] = report
        carvable = covered and self._rulebook.table is not None
        if self._is_auto and carvable:
            self._follow_demand(gpu, rules, spec)
            return
        spec = None if spec and WHOLE in spec else spec
        if WHOLE not in report.layout:
            self._add_carved(index, rules, spec, carvable, PLAIN)
            return
        enables = carvable and self._policy.spec.mig_mode == MigMode.ENABLE
        may_switch = enables or spec is not None
        free = may_switch and not report.used and index not in self._whole_gpus_awaited
        if spec is None and free and not self._is_shared_whole(index):
            spec = frozenset()
        if spec is not None and free and index not in gpus.problems:
            self._add_switching(index, rules, spec, carvable, PLAIN)
            return
        self._add_whole(index, rules)
        if covered:
            gpus.switched_off[index] = empty_gpu(rules)
            self._keep_spec(index, spec)

    def _follow_demand(self, gpu: Gpu, rules: Rules, spec: Layout | None) -> None:
        gpus, index, report = self._gpus, gpu.index, self._gpus.reports[gpu.index]
        is_switching, lock, cooldown = mode_of(self._node, gpu, report, spec, self._now)
        gpus.auto.add(index)
        gpus.cooldowns.pop(index, None)
        if cooldown:
            gpus.cooldowns[index] = cooldown
        if is_switching and spec is not None:
            self._add_switching(index, rules, spec, True, Traits(lock))
        elif WHOLE not in report.layout:
            spec = None if spec and WHOLE in spec else spec
            self._add_carved(index, rules, spec, True, Traits(lock))
        else:
            self._add_whole(index, rules, Traits(lock))
            if lock == Lock.REBOOT:
                gpus.switched_off[index] = empty_gpu(rules)

    def _add_carved(
        self, index: int, rules: Rules, spec: Layout | None, carvable: bool, traits: Traits
    ) -> None:
        report, troubled = self._gpus.reports[index], index in self._gpus.problems
        busy = report.used if carvable else report.used | report.half_made
        idle = self._expected(index, report.layout, busy, spec) - busy
        failing = self._failures[index].failing if index in self._failures else NOTHING_FAILING
        self._gpus.usable[index] = gpu_info(
            rules, busy, idle, carvable, troubled, 0, failing, traits
        )

    def _add_whole(self, index: int, rules: Rules, traits: Traits = PLAIN) -> None:
        report, troubled = self._gpus.reports[index], index in self._gpus.problems
        idle, carvable = report.layout - report.used, traits.lock < Lock.POLICY
        self._gpus.usable[index] = gpu_info(
            rules, report.used, idle, carvable, troubled, 0, NOTHING_FAILING, traits
        )

    def _add_switching(
        self, index: int, rules: Rules, spec: Layout, carvable: bool, traits: Traits
    ) -> None:
        troubled = index in self._gpus.problems
        self._gpus.usable[index] = gpu_info(
            rules, frozenset(), spec, carvable, troubled, 0, NOTHING_FAILING, traits
        )

    def _is_shared_whole(self, index: int) -> bool:
        return rule_for(self._sharing.rules, Slice(index, WHOLE)) is not None

    def _keep_spec(self, index: int, spec: Layout | None) -> None:
        if spec is not None:
            self._gpus.kept_specs[index] = spec

    def _standing_spec(self, index: int, rules: Rules) -> Layout | None:
        """Returns the layout last asked for. It also records, across a reboot, that MIG was on."""
        layout = self._node.spec.layouts.get(index)
        if layout is None:
            return None
        if WHOLE in layout:
            return layout if self._is_auto else None
        if not rules.grid.profiles:
            layout = frozenset()  # The profiles show again once MIG is back on.
        if not rules.without_table.allows(layout):
            return None
        before = self._node.spec.management
        switch_is_owed = WHOLE in self._node.status.states.get(index, ())
        if switch_is_owed and before and before.mig_mode != self._policy.spec.mig_mode:
            return None
        return layout

    def _expected(self, index: int, actual: Layout, busy: Layout, spec: Layout | None) -> Layout:
        """Builds on the spec while the agent is heading there, and otherwise on what exists."""
        is_given_up = index in self._failures and self._failures[index].given_up
        if spec is None or not busy <= spec or is_given_up:
            return actual
        if in_flight(self._node):
            return spec
        if index in self._gpus.problems:
            awaited = any(
                piece.gpu == index and piece.instance not in actual
                for reservation in self._node.spec.reservations
                if reservation.until > self._now and not reservation.is_hold
                for piece in reservation.slices
            )
            return spec if awaited else actual
        return spec if actual <= spec else actual

    @cached_property
    def _whole_gpus_awaited(self) -> list[int]:
        """The free whole GPUs to leave for bound pods that the kubelet has yet to admit."""
        node, status = self._node, self._node.status
        holding = set(holders_of(node).values())
        owed = sum(pod.requests.get(WHOLE_GPU, 0) for pod in self._bound if pod.key not in holding)
        tallies = (tally for gpu in status.shares.values() for tally in gpu.values())
        # Of the pods that share a device, only one is named.
        owed -= sum(
            tally.used - 1 for tally in tallies if tally.resource == WHOLE_GPU and tally.used
        )
        free = []
        for gpu in status.gpus:
            state = status.states.get(gpu.index, {}).get(WHOLE)
            is_spoken_for = WHOLE not in node.spec.layouts.get(gpu.index, {WHOLE})
            if state == State.FREE and not is_spoken_for and not self._is_shared_whole(gpu.index):
                free.append(gpu)
            elif state == State.USED and not status.holders.get(gpu.index):
                owed -= 1  # An init container's, which no list names.
        free.sort(key=lambda gpu: gpu.grid is not None and self._policy.spec.covers(gpu.index))
        return [gpu.index for gpu in free[: max(owed, 0)]]


def holders_of(node: Node) -> Mapping[Slice, str]:
    """Only on the GPUs that `hardware` lists. Each annotation can be garbled on its own."""
    return {
        Slice(gpu.index, instance): holder
        for gpu in node.status.gpus
        for instance, holder in node.status.holders.get(gpu.index, {}).items()
    }
