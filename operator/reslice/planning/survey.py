"""A managed node before any waiting pod is looked at. It is reused while nothing on it changes."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

from reslice.model.annotations import State
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Grid, Layout, Slice, in_order
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import MigMode, Policy
from reslice.model.profiles import WHOLE_GPU
from reslice.model.shares import rule_for
from reslice.model.text import counted
from reslice.planning.allotment import Allotment
from reslice.planning.arithmetic import is_unserved, owed_to_bound_pods
from reslice.planning.fitting import taking
from reslice.planning.health import faults_in_words, gpus_out_of_use
from reslice.planning.jams import Failures, failures_now, is_ignored
from reslice.planning.modes import IGNORED, course_of, stored_rests, turning_points
from reslice.planning.ownership import UNMANAGED
from reslice.planning.progress import ANSWER_SECONDS, LATE_SECONDS, asked_at, in_flight
from reslice.planning.reports import Report, Rulebook, report_of
from reslice.planning.rules import Rules, rules_for
from reslice.planning.snapshot import time_of_day
from reslice.planning.spaces import NO_JAMS, PLAIN, Lock, Space, Spaces, Traits, empty_space, space
from reslice.planning.stock import NO_SHARES, Claim, Picker, shelf_of
from reslice.planning.topology import least_missed

_OTHER_PLUGIN = "another GPU device plugin serves it"
_NO_MIG = rules_for(Grid(), None)


class Survey:
    def __init__(
        self,
        node: Node,
        policy: Policy,
        allotment: Allotment,
        rulebook: Rulebook,
        now: float,
        bound: Sequence[Pod],
        failures: Failures,
    ) -> None:
        self.node = node
        self.policy = policy
        self.allotment = allotment
        self.dry_run = policy.spec.dry_run
        self.has_table = rulebook.table is not None
        self.bound = bound
        self.made = now
        self.failures = {} if self.dry_run else failures
        asked = None if self.dry_run else asked_at(node, now)
        self.is_undated = asked is None and in_flight(node)
        """Its plan needs a new ID, or would never expire."""
        self.answer_due = asked and asked + ANSWER_SECONDS
        late_at = asked + LATE_SECONDS if asked else math.inf
        deadlines = (late_at, self.answer_due or 0, *(r.until for r in node.spec.reservations))
        self.expires = min((at for at in deadlines if at > now), default=math.inf)
        self.outage = _outage(node, policy, now >= (self.answer_due or math.inf))
        """Why nothing can be planned here. Any pod may be told, so it names none."""
        self.gpu_problems = dict(node.status.gpu_errors)
        self.faults = faults_in_words(node) if node.status.faults else {}
        if self.faults:
            self.gpu_problems |= {gpu: self.faults[gpu] for gpu in gpus_out_of_use(node)}
        # Equal requests are one object, so a node's pods are counted by kind.
        kinds = {id(pod.requests): pod for pod in bound}
        counts = Counter([id(pod.requests) for pod in bound])
        self._census = [(kinds[kind], count) for kind, count in counts.items()]
        self.spare = dict(node.allocatable)
        for pod, count in self._census:
            for resource, amount in pod.requests.items():
                self.spare[resource] = self.spare.get(resource, 0) - amount * count
        self.reports: dict[int, Report] = {}
        self.switched_off: dict[int, Space] = {}
        """What the covered GPUs that are not in MIG mode would add."""
        self.recorded: dict[int, Layout] = {}
        """Specs of GPUs that are not in `spaces`, to leave in force."""
        self._spaces: dict[int, Space] = {}
        self.is_auto = policy.spec.mig_mode == MigMode.AUTO
        self.rests = stored_rests(node, now) if self.is_auto else {}
        """By GPU, what keeps it in its mode."""
        self.following: set[int] = set()
        """The GPUs whose mode follows demand."""
        self._add_gpus(rulebook)
        self.shelf = NO_SHARES
        if allotment.rules or node.status.shares:
            self.shelf = shelf_of(node, allotment.rules, self._spaces)
        if self.shelf.fresh or self.following:
            self._add_traits()
        self.turning_points = [
            at
            for gpu, rest in self.rests.items()
            for at in turning_points(rest, gpu in self.gpu_problems)
        ]
        if self.rests:
            is_stored = all(rest in node.spec.reservations for rest in self.rests.values())
            coming = (at for at in (self.expires, *self.turning_points) if at > now)
            self.expires = min(coming) if is_stored else now
        if self.failures or self.is_undated:
            self.expires = now
        self.is_unserved = not self.dry_run and is_unserved(node, self._spaces)
        if self.is_unserved or now >= late_at:
            self._spaces = {index: gpu.but(troubled=True) for index, gpu in self._spaces.items()}
        is_odd = bool(self.faults or self.gpu_problems)
        self.owed = owed_to_bound_pods(node, bound, self._census, self._spaces, self.shelf, is_odd)
        self.spaces: Spaces = self._spaces
        self.set_aside: Sequence[Slice] = ()
        """The idle slices that the scheduler counts against what is owed."""
        self.debt = self.owed
        """What is owed beyond those. A further pod of such a profile needs as many spares."""
        if self.owed:
            self._set_aside()
        self.memo: dict[Hashable, Any] = {}
        """Conclusions that hold as long as a plan leaves this node untouched."""

    def _set_aside(self) -> None:
        ours = {pod.uid for pod in self.bound}
        meant = {piece: r.uid in ours for r in self.node.spec.reservations for piece in r.slices}
        busiest_first = dict(sorted(self._spaces.items(), key=lambda gpu: -len(gpu[1].taken)))
        debt = Counter({kind: n for kind, n in self.owed.items() if kind not in self.shelf.kinds})
        slices = self.idle_slices(busiest_first, debt, meant)
        debt -= Counter(instance.profile for _, instance in slices)
        claim = Claim(taking(self._spaces, slices), self.shelf)
        for kind in sorted(self.shelf.kinds.intersection(self.owed)):
            picker = Picker(kind, may_carve=False, meant=[p for p in meant if meant[p]])
            claim, debt[kind] = picker.spares(claim, self.owed[kind])
        self.set_aside = [*slices, *(portion.place for portion in claim.portions)]
        self.spaces, self.shelf, self.debt = claim.spaces, claim.shelf, +debt

    def _add_gpus(self, rulebook: Rulebook) -> None:
        status, layouts = self.node.status, self.node.spec.layouts
        is_sound = not self.gpu_problems and not self.failures
        is_plain = self.has_table and self.policy.spec.gpus is None and is_sound
        is_plain &= not self.is_auto
        is_reviewed = self.dry_run
        for gpu in status.gpus:
            index, states = gpu.index, status.states.get(gpu.index)
            if gpu.grid is None:
                if states and WHOLE in states and index not in gpus_out_of_use(self.node):
                    self.reports[index] = report_of(_NO_MIG, tuple(states.items()))
                    self._add_whole(index, _NO_MIG)
                continue
            rules = rulebook.rules(gpu.model, gpu.grid)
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
            if not is_reviewed:
                self.failures, is_reviewed = failures_now(self.node, self.failures, self.made), True
            if index in self.failures and is_ignored(self.node, self.failures[index]):
                self.gpu_problems[index] = IGNORED
            self._add(gpu, rules, report)

    def _add(self, gpu: Gpu, rules: Rules, report: Report | None) -> None:
        index = gpu.index
        covered = self.policy.spec.covers(index)
        recorded = self._standing_spec(index, rules) if covered else None
        if report is None or report.flaw or index in gpus_out_of_use(self.node):
            cause = f"its status is garbled: {report.flaw}" if report else "its status is missing"
            self.gpu_problems.setdefault(index, cause)
            self._leave(index, recorded)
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
            self._leave(index, recorded)

    def _follow_demand(self, gpu: Gpu, rules: Rules, spec: Layout | None) -> None:
        index, report = gpu.index, self.reports[gpu.index]
        is_switching, lock, rest = course_of(
            self.node, gpu, report, spec, self.rests.pop(index, None), self.made
        )
        self.following.add(index)
        if rest:
            self.rests[index] = rest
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
        order = least_missed(links, free) if self.following and all(links.values()) else []
        for index, gpu in self._spaces.items():
            shared = frozenset(self.shelf.fresh.get(index, ()))
            worth = order.index(index) if index in order else 0
            self._spaces[index] = gpu.but(traits=Traits(gpu.traits.lock, shared, worth))

    def _is_shared_whole(self, index: int) -> bool:
        return rule_for(self.allotment.rules, Slice(index, WHOLE)) is not None

    def _leave(self, gpu: int, recorded: Layout | None) -> None:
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
                if reservation.until > self.made and not reservation.held
                for piece in reservation.slices
            )
            return spec if awaited else actual
        return spec if actual <= spec else actual

    @cached_property
    def _whole_gpus_awaited(self) -> list[int]:
        """The free whole GPUs to leave for bound pods that the kubelet has yet to admit."""
        status, holding = self.node.status, set(self.holders.values())
        owed = sum(pod.requests.get(WHOLE_GPU, 0) for pod in self.bound if pod.key not in holding)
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

    @cached_property
    def contenders(self) -> list[Pod]:
        """The bound pods whose devices could be carved otherwise."""
        beside_the_point = set() if self.following else {WHOLE.profile}
        return [pod for pod in self.bound if not pod.slices.keys() <= beside_the_point]

    @cached_property
    def lowest_priority(self) -> float:
        return min((pod.priority for pod in self.contenders), default=math.inf)

    @cached_property
    def unlisted(self) -> list[Gpu]:
        """GPUs that follow demand, and whose profiles show only once MIG is on."""
        gpus = (gpu for gpu in self.node.status.gpus if gpu.index in self.following)
        return [gpu for gpu in gpus if gpu.grid and not gpu.grid.profiles]

    @cached_property
    def needing_reboot(self) -> frozenset[int]:
        return frozenset(gpu.index for gpu in self.node.status.gpus if gpu.switch_needs_reboot)

    @cached_property
    def failed_switches(self) -> Mapping[int, str]:
        return {
            gpu: f"{rest.cause}. That makes {counted(rest.failures, 'attempt')}, and there is no "
            f"other before {time_of_day(rest.until)}"
            for gpu, rest in self.rests.items()
            if rest.cause and self.made < rest.until
        }

    @cached_property
    def is_served(self) -> bool:
        """Its agent is its device plugin, as far as can be told."""
        status, is_selected = self.node.status, not self.dry_run or self.allotment.rules
        return bool(is_selected and status.gpus and not status.other_plugin)

    @cached_property
    def profiles(self) -> frozenset[str]:
        grids = {id(gpu.grid): gpu.grid for gpu in self.node.status.gpus}
        return frozenset(name for grid in grids.values() if grid for name in grid.by_name)

    @cached_property
    def problems(self) -> tuple[str, ...]:
        if self.outage == _OTHER_PLUGIN:
            return (f"{_OTHER_PLUGIN}: {self.node.status.other_plugin}",)
        if self.outage:
            return (self.outage,)
        of_gpus = {**self.gpu_problems, **self.failed_switches}
        causes = dict.fromkeys([*of_gpus.items(), *self.faults.items()])
        return tuple(f"GPU {gpu}: {cause}" for gpu, cause in sorted(causes))

    def is_given_up(self, gpu: int) -> bool:
        return gpu in self.failures and self.failures[gpu].given_up

    def is_faulty(self, piece: Slice) -> bool:
        return self.node.status.states.get(piece.gpu, {}).get(piece.instance) == State.FAULTY

    def exists(self, piece: Slice) -> bool:
        state = self.node.status.states.get(piece.gpu, {}).get(piece.instance)
        return state is not None and state != State.INCOMPLETE

    def idle_slices(
        self, spaces: Spaces, wanted: Mapping[str, int], meant: Mapping[Slice, bool]
    ) -> list[Slice]:
        """Up to the wanted number of unclaimed slices.

        `meant` marks slices to take first (True) or last (False).
        """
        idle = [
            Slice(gpu, instance)
            for gpu, state in spaces.items()
            if state.idle
            for instance in in_order(state.idle)
            if instance.profile in wanted and instance.profile not in state.traits.shared
        ]
        rank = {True: 0, None: 1, False: 2}
        idle.sort(key=lambda piece: (rank[meant.get(piece)], not self.exists(piece)))
        return [
            piece
            for profile, count in wanted.items()
            for piece in [p for p in idle if p.instance.profile == profile][:count]
        ]


def _outage(node: Node, policy: Policy, is_silent: bool) -> str | None:
    if node.status.error:
        return node.status.error
    if not node.status.gpus:
        return "no agent has reported its GPUs"
    if policy.spec.dry_run and policy is not UNMANAGED:
        return None
    if node.status.other_plugin:
        return _OTHER_PLUGIN
    if is_silent:
        return f"its agent has not finished a plan within {ANSWER_SECONDS} s"
    return None
