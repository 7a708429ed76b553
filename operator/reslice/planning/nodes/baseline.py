"""Each GPU of a node as a plan starts from it: what exists, and what is under way."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

from reslice.model.annotations import State
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Grid, Layout, Slice
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import MigMode, Policy
from reslice.model.profiles import WHOLE_GPU
from reslice.model.reservations import Reservation
from reslice.model.shares import rule_for
from reslice.planning.gpus.reports import Report, Rulebook, report_of
from reslice.planning.gpus.rules import Rules, rules_for
from reslice.planning.gpus.spaces import NO_JAMS, PLAIN, GpuInfo, Lock, Traits, empty_space, space
from reslice.planning.gpus.topology import least_missed
from reslice.planning.nodes.health import faults_in_words, gpus_out_of_use
from reslice.planning.nodes.jams import Failures, failures_now, is_ignored
from reslice.planning.nodes.modes import IGNORED, course_of, stored_rests
from reslice.planning.nodes.progress import in_flight
from reslice.planning.sharing.allotment import Allotment
from reslice.planning.sharing.grants import NO_SHARES, pool_of

_NO_MIG = rules_for(Grid(), None)


class Givens(NamedTuple):
    """All that bears on one node."""

    node: Node
    policy: Policy
    allotment: Allotment
    rulebook: Rulebook
    now: float
    bound: Sequence[Pod]
    failures: Failures


class Baseline:
    """The half of a `Survey` that is about GPUs: it makes a `GpuInfo` of each usable one."""

    # Most nodes keep these defaults. An object with over 30 attributes of its own is slower.
    pool = NO_SHARES
    is_auto = False
    auto_gpus: frozenset[int] = frozenset()
    """The GPUs whose mode follows demand."""
    rests: Mapping[int, Reservation] = MappingProxyType({})
    """By GPU, the pause after a switch of its mode, or after a failed one."""

    def __init__(self, givens: Givens) -> None:
        node, policy, allotment, rulebook, now, bound, failures = givens
        self.node = node
        self.policy = policy
        self.allotment = allotment
        self.dry_run = policy.spec.dry_run
        self.has_table = rulebook.table is not None
        self.bound = bound
        self.made_at = now
        self.failures = {} if self.dry_run else failures
        self.gpu_problems = dict(node.status.gpu_errors)
        self.faults = faults_in_words(node) if node.status.faults else {}
        if self.faults:
            self.gpu_problems |= {gpu: self.faults[gpu] for gpu in gpus_out_of_use(node)}
        self.reports: dict[int, Report] = {}
        self.switched_off: dict[int, GpuInfo] = {}
        """What the covered GPUs that are not in MIG mode would add."""
        self.recorded: dict[int, Layout] = {}
        """Specs of GPUs that are not planned on in that mode, to leave in force."""
        self._spaces: dict[int, GpuInfo] = {}
        if policy.spec.mig_mode == MigMode.AUTO:
            self.is_auto, self.rests = True, stored_rests(node, now)
        self._add_gpus(rulebook)
        if allotment.rules or node.status.shares:
            self.pool = pool_of(node, allotment.rules, self._spaces)
        if self.pool.when_idle or self.auto_gpus:
            self._add_traits()

    def _add_gpus(self, rulebook: Rulebook) -> None:
        status, layouts = self.node.status, self.node.spec.layouts
        is_sound = not self.gpu_problems and not self.failures
        is_plain = self.has_table and self.policy.spec.gpus is None and is_sound
        is_plain &= not self.is_auto
        are_failures_current = self.dry_run
        model, rules, grid = "", _NO_MIG, None
        for gpu in status.gpus:
            index, states = gpu.index, status.states.get(gpu.index)
            if gpu.grid is None:
                if states and WHOLE in states and index not in gpus_out_of_use(self.node):
                    self.reports[index] = report_of(_NO_MIG, tuple(states.items()))
                    self._add_whole(index, _NO_MIG)
                continue
            if gpu.grid is not grid or gpu.model != model:
                model, rules, grid = gpu.model, rulebook.rules(gpu.model, gpu.grid), gpu.grid
            report = None if states is None else report_of(rules, tuple(states.items()))
            # A short cut for nearly all GPUs: nothing is wrong, and nothing is under way.
            if (
                is_plain
                and report
                and report.at_rest
                and layouts.get(index, report.layout) == report.layout
            ):
                self.reports[index], self._spaces[index] = report, report.at_rest
                continue
            if not are_failures_current:
                self.failures, are_failures_current = (
                    failures_now(self.node, self.failures, self.made_at),
                    True,
                )
            if index in self.failures and is_ignored(self.node, self.failures[index]):
                self.gpu_problems[index] = IGNORED
            self._add(gpu, rules, report)

    def _add(self, gpu: Gpu, rules: Rules, report: Report | None) -> None:
        """A GPU is left out, follows demand, is carved, is having MIG turned on, or stays whole."""
        index = gpu.index
        covered = self.policy.spec.covers(index)
        recorded = self._standing_spec(index, rules) if covered else None
        if report is None or report.flaw or index in gpus_out_of_use(self.node):
            cause = f"its status is garbled: {report.flaw}" if report else "its status is missing"
            self.gpu_problems.setdefault(index, cause)
            self._keep_spec(index, recorded)
            return
        self.reports[index] = report
        carvable = covered and self.has_table
        if self.is_auto and carvable:
            self._follow_demand(gpu, rules, recorded)
            return
        recorded = None if recorded and WHOLE in recorded else recorded
        if WHOLE not in report.layout:
            self._add_carved(index, rules, recorded, carvable, PLAIN)
            return
        free = not report.used and index not in self._whole_gpus_awaited
        enables = carvable and self.policy.spec.mig_mode == MigMode.ENABLE
        if recorded is None and free and enables and not self._is_shared_whole(index):
            recorded = frozenset()
        if recorded is not None and free and index not in self.gpu_problems:
            self._add_switching(index, rules, recorded, carvable, PLAIN)
            return
        self._add_whole(index, rules)
        if covered:
            self.switched_off[index] = empty_space(rules)
            self._keep_spec(index, recorded)

    def _follow_demand(self, gpu: Gpu, rules: Rules, spec: Layout | None) -> None:
        index, report = gpu.index, self.reports[gpu.index]
        is_switching, lock, rest = course_of(
            self.node, gpu, report, spec, self.rests.get(index), self.made_at
        )
        self.auto_gpus |= {index}
        if rest or index in self.rests:
            self.rests = {gpu: r for gpu, r in {**self.rests, index: rest}.items() if r}
        if is_switching and spec is not None:
            self._add_switching(index, rules, spec, True, Traits(lock))
        elif WHOLE not in report.layout:
            spec = None if spec and WHOLE in spec else spec
            self._add_carved(index, rules, spec, True, Traits(lock))
        else:
            self._add_whole(index, rules, Traits(lock))
            if lock == Lock.REBOOT:
                self.switched_off[index] = empty_space(rules)

    def _add_carved(
        self, index: int, rules: Rules, spec: Layout | None, carvable: bool, traits: Traits
    ) -> None:
        report, troubled = self.reports[index], index in self.gpu_problems
        busy = report.used if carvable else report.used | report.half_made
        idle = self._expected(index, report.layout, busy, spec) - busy
        jams = self.failures[index].jams if index in self.failures else NO_JAMS
        self._spaces[index] = space(rules, busy, idle, carvable, troubled, 0, jams, traits)

    def _add_whole(self, index: int, rules: Rules, traits: Traits = PLAIN) -> None:
        report, troubled = self.reports[index], index in self.gpu_problems
        idle, carvable = report.layout - report.used, traits.lock < Lock.POLICY
        self._spaces[index] = space(
            rules, report.used, idle, carvable, troubled, 0, NO_JAMS, traits
        )

    def _add_switching(
        self, index: int, rules: Rules, spec: Layout, carvable: bool, traits: Traits
    ) -> None:
        troubled = index in self.gpu_problems
        self._spaces[index] = space(
            rules, frozenset(), spec, carvable, troubled, 0, NO_JAMS, traits
        )

    def _add_traits(self) -> None:
        links = {gpu.index: gpu.links for gpu in self.node.status.gpus}
        free = [index for index, gpu in self._spaces.items() if WHOLE in gpu.idle]
        order = least_missed(links, free) if self.auto_gpus and all(links.values()) else []
        for index, gpu in self._spaces.items():
            shared = frozenset(self.pool.when_idle.get(index, ()))
            worth = order.index(index) if index in order else 0
            self._spaces[index] = gpu.but(traits=Traits(gpu.traits.lock, shared, worth))

    def _is_shared_whole(self, index: int) -> bool:
        return rule_for(self.allotment.rules, Slice(index, WHOLE)) is not None

    def _keep_spec(self, gpu: int, recorded: Layout | None) -> None:
        if recorded is not None:
            self.recorded[gpu] = recorded

    def _standing_spec(self, gpu: int, rules: Rules) -> Layout | None:
        """The layout last asked for. It also records, across a reboot, that MIG was on."""
        layout = self.node.spec.layouts.get(gpu)
        if layout is None:
            return None
        if WHOLE in layout:
            return layout if self.is_auto else None
        if not rules.grid.profiles:
            layout = frozenset()  # The profiles show again once MIG is back on.
        if not rules.without_table.allows(layout):
            return None
        before = self.node.spec.management
        switch_is_owed = WHOLE in self.node.status.states.get(gpu, ())
        if switch_is_owed and before and before.mig_mode != self.policy.spec.mig_mode:
            return None
        return layout

    def _expected(self, gpu: int, actual: Layout, busy: Layout, spec: Layout | None) -> Layout:
        """Build on the spec while the agent is heading there, and otherwise on what exists."""
        if spec is None or not busy <= spec or self.is_given_up(gpu):
            return actual
        if in_flight(self.node):
            return spec
        if gpu in self.gpu_problems:
            awaited = any(
                piece.gpu == gpu and piece.instance not in actual
                for reservation in self.node.spec.reservations
                if reservation.until > self.made_at and not reservation.held
                for piece in reservation.slices
            )
            return spec if awaited else actual
        return spec if actual <= spec else actual

    @cached_property
    def _whole_gpus_awaited(self) -> list[int]:
        """The free whole GPUs to leave for bound pods that the kubelet has yet to admit."""
        status, holding = self.node.status, set(self.holders.values())
        owed = sum(pod.requests.get(WHOLE_GPU, 0) for pod in self.bound if pod.key not in holding)
        tallies = (tally for gpu in status.shares.values() for tally in gpu.values())
        # Of the pods that share a device, only one is named.
        owed -= sum(
            tally.used - 1 for tally in tallies if tally.resource == WHOLE_GPU and tally.used
        )
        free = []
        for gpu in status.gpus:
            state = status.states.get(gpu.index, {}).get(WHOLE)
            is_spoken_for = WHOLE not in self.node.spec.layouts.get(gpu.index, {WHOLE})
            if state == State.FREE and not is_spoken_for and not self._is_shared_whole(gpu.index):
                free.append(gpu)
            elif state == State.USED and not status.holders.get(gpu.index):
                owed -= 1  # An init container's, which no list names.
        free.sort(key=lambda gpu: gpu.grid is not None and self.policy.spec.covers(gpu.index))
        return [gpu.index for gpu in free[: max(owed, 0)]]

    @cached_property
    def holders(self) -> Mapping[Slice, str]:
        return {
            Slice(gpu, instance): holder
            for gpu, holders in self.node.status.holders.items()
            for instance, holder in holders.items()
        }

    def is_given_up(self, gpu: int) -> bool:
        """Whether its spec has been failing for too long to wait for."""
        return gpu in self.failures and self.failures[gpu].given_up
