"""A managed node before any waiting pod is looked at. It is reused while nothing on it changes."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from reslice.model.annotations import State
from reslice.model.layouts import WHOLE, Grid, Instance, Layout, Slice, in_order
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import MigMode, Policy
from reslice.model.profiles import WHOLE_GPU
from reslice.model.tables import Table
from reslice.planning.allotment import Allotment
from reslice.planning.arithmetic import is_unserved, uncovered_requests
from reslice.planning.fitting import taking
from reslice.planning.health import faults_in_words, gpus_out_of_use
from reslice.planning.jams import Failures, failures_now, is_ignored
from reslice.planning.progress import ANSWER_SECONDS, LATE_SECONDS, asked_at, in_flight
from reslice.planning.rules import Rules, rules_for
from reslice.planning.spaces import NO_JAMS, Space, Spaces, empty_space, space

_OTHER_PLUGIN = "another GPU device plugin serves it"
_IGNORED = "its agent has answered the plan without carrying it out"


class Rulebook:
    """The rules for each GPU under one table. Hashing a grid for every GPU would be slow."""

    def __init__(self, table: Table | None) -> None:
        self.table = table
        self._known: dict[tuple[str, int], tuple[Grid, Rules]] = {}

    def rules(self, model: str, grid: Grid) -> Rules:
        key = model, id(grid)
        if key not in self._known:
            geometries = self.table.for_model(model) if self.table else None
            self._known[key] = grid, rules_for(grid, geometries)  # The grid keeps its ID in use.
        return self._known[key][1]


class _Report(NamedTuple):
    """What one `status-gpu` annotation amounts to."""

    layout: Layout
    used: Layout
    half_made: Layout
    flaw: str | None
    at_rest: Space | None
    """The GPU, if it is in MIG mode and nothing else bears on it."""


@lru_cache(maxsize=1 << 15)
def _report(rules: Rules, states: tuple[tuple[Instance, str], ...]) -> _Report:
    layout = frozenset(instance for instance, _ in states)
    used = frozenset(i for i, state in states if state not in (State.FREE, State.INCOMPLETE))
    half_made = frozenset(i for i, state in states if state == State.INCOMPLETE)
    in_mig_mode = WHOLE not in layout
    flaw = (
        rules.grid.flaw(layout) if in_mig_mode and not rules.without_table.allows(layout) else None
    )
    at_rest = (
        space(rules, used, layout - used, True, False, 0, NO_JAMS)
        if in_mig_mode and not flaw
        else None
    )
    return _Report(layout, used, half_made, flaw, at_rest)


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
        self.reports: dict[int, _Report] = {}
        self.switched_off: dict[int, Space] = {}
        """What the covered GPUs that are not in MIG mode would add."""
        self.recorded: dict[int, Layout] = {}
        """Specs of GPUs that are not in `spaces`, to leave in force."""
        self._spaces: dict[int, Space] = {}
        self._add_gpus(rulebook)
        if self.failures or self.is_undated:
            self.expires = now
        self.is_unserved = not self.dry_run and is_unserved(node, self._spaces)
        if self.is_unserved or now >= late_at:
            self._spaces = {index: gpu.but(troubled=True) for index, gpu in self._spaces.items()}
        self.owed = self._owed_to_bound_pods()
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
        self.set_aside = self.idle_slices(busiest_first, self.owed, meant)
        self.spaces = taking(self._spaces, self.set_aside)
        self.debt = Counter(self.owed) - Counter(i.profile for _, i in self.set_aside)

    def _add_gpus(self, rulebook: Rulebook) -> None:
        status, layouts = self.node.status, self.node.spec.layouts
        is_sound = not self.gpu_problems and not self.failures
        is_plain = self.has_table and self.policy.spec.gpus is None and is_sound
        is_reviewed = self.dry_run
        for gpu in status.gpus:
            if gpu.grid is None:
                continue
            index, rules = gpu.index, rulebook.rules(gpu.model, gpu.grid)
            states = status.states.get(index)
            report = None if states is None else _report(rules, tuple(states.items()))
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
                self.gpu_problems[index] = _IGNORED
            self._add(index, rules, report)

    def _add(self, index: int, rules: Rules, report: _Report | None) -> None:
        covered = self.policy.spec.covers(index)
        recorded = self._standing_spec(index, rules) if covered else None
        if report is None or report.flaw or index in gpus_out_of_use(self.node):
            cause = f"its status is garbled: {report.flaw}" if report else "its status is missing"
            self.gpu_problems.setdefault(index, cause)
            self._leave(index, recorded)
            return
        self.reports[index] = report
        carvable = covered and self.has_table
        if WHOLE not in report.layout:
            busy = report.used if carvable else report.used | report.half_made
            idle = self._expected(index, report.layout, busy, recorded) - busy
            jams = self.failures[index].jams if index in self.failures else NO_JAMS
            self._spaces[index] = space(
                rules, busy, idle, carvable, index in self.gpu_problems, 0, jams
            )
        elif covered:
            free = not report.used and index not in self._whole_gpus_awaited
            if recorded is None and free and carvable and self.policy.spec.mig_mode != MigMode.KEEP:
                recorded = frozenset()
            if recorded is not None and free and index not in self.gpu_problems:
                self._spaces[index] = space(
                    rules, frozenset(), recorded, carvable, False, 0, NO_JAMS
                )
            else:
                self.switched_off[index] = empty_space(rules)
                self._leave(index, recorded)

    def _leave(self, gpu: int, recorded: Layout | None) -> None:
        if recorded is not None:
            self.recorded[gpu] = recorded

    def _standing_spec(self, gpu: int, rules: Rules) -> Layout | None:
        """The layout last asked for. It also records, across a reboot, that MIG was on."""
        layout = self.node.spec.layouts.get(gpu)
        if layout is None:
            return None
        if not rules.grid.profiles and WHOLE not in layout:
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
            if state == State.FREE and gpu.index not in self.node.spec.layouts:
                free.append(gpu)
            elif state == State.USED and not status.holders.get(gpu.index):
                owed -= 1  # An init container's, which no list names.
        free.sort(key=lambda gpu: gpu.grid is not None and self.policy.spec.covers(gpu.index))
        return [gpu.index for gpu in free[: max(owed, 0)]]

    def _owed_to_bound_pods(self) -> Mapping[str, int]:
        """The requests of bound pods that await admission, or whose slice is not on offer.

        The pod and the Node are watched apart, so either may show the admission first.
        """
        uncovered: dict[str, int] = {}
        is_odd = bool(self.faults or self.gpu_problems)
        for pod, pods in self._census:
            is_odd |= WHOLE_GPU in pod.requests
            for profile, count in pod.slices.items():
                uncovered[profile] = uncovered.get(profile, 0) + count * pods
        nameless = -sum(map(len, self.node.status.holders.values()))
        for gpu in self._spaces.values():
            nameless += len(gpu.taken)
            for profile, _ in gpu.taken:
                uncovered[profile] = uncovered.get(profile, 0) - 1
        # Counting will do where every slice in use is on offer.
        if is_odd or nameless:
            uncovered = uncovered_requests(self.node, self.bound, self._spaces)
        owed = {profile: count for profile, count in uncovered.items() if count > 0}
        if new := [pod for pod in self.bound if pod.slices and not pod.admitted]:
            holding = set(self.holders.values())
            unadmitted = (Counter(pod.slices) for pod in new if pod.key not in holding)
            return Counter(owed) | sum(unadmitted, Counter())
        return owed

    @cached_property
    def holders(self) -> Mapping[Slice, str]:
        return {
            Slice(gpu, instance): holder
            for gpu, holders in self.node.status.holders.items()
            for instance, holder in holders.items()
        }

    @cached_property
    def lowest_priority(self) -> float:
        return min((pod.priority for pod in self.bound if pod.slices), default=math.inf)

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
        causes = dict.fromkeys([*self.gpu_problems.items(), *self.faults.items()])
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
            if instance.profile in wanted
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
    if policy.spec.dry_run:
        return None
    if node.status.other_plugin:
        return _OTHER_PLUGIN
    if is_silent:
        return f"its agent has not finished a plan within {ANSWER_SECONDS} s"
    return None
