"""A managed node while a plan is being made: the one mutable thing, private to `plan()`."""

from collections import Counter
from collections.abc import Iterable, Mapping

from reslice.model.annotations import Management, Reservation, Spec, State
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Layout, Slice, in_order
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import MigMode, Policy
from reslice.model.profiles import WHOLE_GPU
from reslice.model.tables import Table
from reslice.planning.fitting import Fit, Space, Spaces, fit
from reslice.planning.progress import ANSWER_SECONDS, answer_due, in_flight, next_plan_id
from reslice.planning.rules import rules_for
from reslice.planning.snapshot import Change

_IDLE = (State.FREE, State.INCOMPLETE)
_OTHER_PLUGIN = "another GPU device plugin serves it"


class Site:
    def __init__(
        self, node: Node, policy: Policy, table: Table | None, now: float, bound: Iterable[Pod]
    ) -> None:
        self.node = node
        self.policy = policy
        self.table = table
        self.now = now
        self.outage = _outage(node, policy, now)
        """Why nothing can be planned here. Any pod may be told, so it names none."""
        self.gpu_problems = dict(node.status.gpu_errors)
        self.profiles = {p.name for gpu in node.status.gpus if gpu.grid for p in gpu.grid.profiles}
        self.spare = Counter(node.allocatable)
        self.bound: list[Pod] = []
        self.reservations: list[Reservation] = []
        self.spaces: Spaces = ()
        self.switched_off: Spaces = ()
        """What the covered GPUs that are not in MIG mode would add."""
        self._recorded: dict[int, Layout] = {}
        """Specs of GPUs that are not in `spaces`, to leave in force."""
        for pod in bound:
            self.bind(pod)
        self._awaited_whole = self._whole_gpus_awaited()
        for gpu in node.status.gpus:
            self._survey(gpu)

    def _whole_gpus_awaited(self) -> list[int]:
        """The free whole GPUs to leave for bound pods that the kubelet has yet to admit."""
        status = self.node.status
        holding = {holder for _, holder in self.holders()}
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

    def _survey(self, gpu: Gpu) -> None:
        if gpu.grid is None:
            return
        states = self.node.status.states.get(gpu.index)
        covered = self.policy.spec.covers(gpu.index)
        recorded = self._standing_spec(gpu) if covered else None
        if states is None or (WHOLE not in states and (flaw := gpu.grid.flaw(states))):
            cause = "its status is missing" if states is None else f"its status is garbled: {flaw}"
            self.gpu_problems.setdefault(gpu.index, cause)
            self._leave(gpu, recorded)
            return
        rules = rules_for(gpu.grid, self.table.for_model(gpu.model) if self.table else None)
        empty = Space(gpu.index, rules, frozenset(), frozenset(), covered and bool(self.table))
        if WHOLE not in states:
            idle_states = _IDLE if empty.carvable else (State.FREE,)
            busy = frozenset(i for i, state in states.items() if state not in idle_states)
            layout = self._expected(gpu.index, frozenset(states), busy, recorded)
            self.spaces += (empty._replace(taken=busy, idle=layout - busy),)
        elif covered:
            idle = states[WHOLE] == State.FREE and gpu.index not in self._awaited_whole
            self._survey_whole(gpu, empty, idle, recorded)

    def _survey_whole(self, gpu: Gpu, empty: Space, idle: bool, recorded: Layout | None) -> None:
        if recorded is None and idle and self.table and self.policy.spec.mig_mode != MigMode.KEEP:
            recorded = frozenset()
        if recorded is not None and idle and gpu.index not in self.gpu_problems:
            self.spaces += (empty._replace(idle=recorded),)
        else:
            self.switched_off += (empty,)
            self._leave(gpu, recorded)

    def _leave(self, gpu: Gpu, recorded: Layout | None) -> None:
        if recorded is not None:
            self._recorded[gpu.index] = recorded

    def _standing_spec(self, gpu: Gpu) -> Layout | None:
        """The layout last asked for. It also records, across a reboot, that MIG was on."""
        layout = self.node.spec.layouts.get(gpu.index)
        if layout is None or gpu.grid is None:
            return None
        if not gpu.grid.profiles and WHOLE not in layout:
            layout = frozenset()  # The profiles show again once MIG is back on.
        if gpu.grid.flaw(layout):
            return None
        before = self.node.spec.management
        switch_is_owed = WHOLE in self.node.status.states.get(gpu.index, ())
        if switch_is_owed and before and before.mig_mode != self.policy.spec.mig_mode:
            return None
        return layout

    def _expected(self, gpu: int, actual: Layout, busy: Layout, spec: Layout | None) -> Layout:
        """Build on the spec while the agent is heading there, and otherwise on what exists."""
        if spec is None or not busy <= spec:
            return actual
        if in_flight(self.node):
            return spec
        if gpu in self.gpu_problems:
            awaited = any(
                piece.gpu == gpu and piece.instance not in actual and reservation.until > self.now
                for reservation in self.node.spec.reservations
                for piece in reservation.slices
            )
            return spec if awaited else actual
        return spec if actual <= spec else actual

    def exists(self, piece: Slice) -> bool:
        state = self.node.status.states.get(piece.gpu, {}).get(piece.instance)
        return state not in (None, State.INCOMPLETE)

    def holders(self) -> list[tuple[Slice, str]]:
        return [
            (Slice(gpu, instance), holder)
            for gpu, holders in self.node.status.holders.items()
            for instance, holder in holders.items()
        ]

    def bind(self, pod: Pod) -> None:
        self.bound.append(pod)
        self.spare.subtract(pod.requests)

    def accept(self, found: Fit) -> None:
        """Take over the layouts only: the search may have been told that it must not carve."""
        after = {space.gpu: space for space in found.spaces}
        self.spaces = tuple(
            space._replace(taken=filled.taken, idle=filled.idle)
            for space in self.spaces
            for filled in [after.get(space.gpu, space)]
        )

    def claim_for_bound_pods(self) -> None:
        """Set aside the slices that bound pods will get once the kubelet admits them.

        The pod and the Node are watched apart, so either may show the admission first.
        """
        holding = {holder for _, holder in self.holders()}
        uncovered: Counter[str] = Counter()
        unadmitted: Counter[str] = Counter()
        for pod in self.bound:
            uncovered.update(pod.slices)
            if not pod.admitted and pod.key not in holding:
                unadmitted.update(pod.slices)
        uncovered -= Counter(i.profile for space in self.spaces for i in space.taken)
        bound = {pod.uid for pod in self.bound}
        meant = {
            piece: reservation.uid in bound
            for reservation in self.node.spec.reservations
            for piece in reservation.slices
        }
        self.claim(self.idle_slices(uncovered | unadmitted, meant))

    def idle_slices(self, wanted: Mapping[str, int], meant: Mapping[Slice, bool]) -> list[Slice]:
        """Up to the wanted number of unclaimed slices.

        `meant` marks slices to take first (True) or last (False).
        """
        idle = [Slice(space.gpu, i) for space in self.spaces for i in in_order(space.idle)]
        rank = {True: 0, None: 1, False: 2}
        idle.sort(key=lambda piece: (rank[meant.get(piece)], not self.exists(piece)))
        return [
            piece
            for profile, count in wanted.items()
            for piece in [p for p in idle if p.instance.profile == profile][:count]
        ]

    def claim(self, slices: Iterable[Slice]) -> None:
        for gpu, instance in slices:
            self.spaces = tuple(s.take(instance) if s.gpu == gpu else s for s in self.spaces)

    def keep_ready(self) -> None:
        """Claim all that exist before carving any, or two profiles would displace each other.

        Only where that leaves some out, and all would fit together, may the ready ones move.
        """
        wanted = +Counter(self.policy.spec.keep_ready)
        before = self.spaces
        ready = self.idle_slices(wanted, {})
        self.claim(ready)
        missing = wanted - Counter(piece.instance.profile for piece in ready)
        if not self._carve_ready(missing) and (found := fit(before, wanted)):
            self.spaces = found.spaces

    def _carve_ready(self, wanted: Mapping[str, int]) -> bool:
        """Carve as many as fit, largest first. True if that is all of them."""
        complete = True
        for profile in sorted(wanted, key=self._slots, reverse=True):
            for _ in range(wanted[profile]):
                if (found := fit(self.spaces, {profile: 1})) is None:
                    complete = False
                    break
                self.accept(found)
        return complete

    def _slots(self, profile: str) -> tuple[int, str]:
        known = (space.rules.grid.by_name.get(profile) for space in self.spaces)
        return max((p.size for p in known if p), default=0), profile

    def layouts(self) -> dict[int, Layout]:
        layouts = dict(self._recorded)
        for space in self.spaces:
            layout = space.taken | space.idle
            states = self.node.status.states[space.gpu]
            # The agent completes what a spec lists, and merely adopting must change nothing.
            half_made = {instance for instance in states if states[instance] == State.INCOMPLETE}
            adopts_half_made = (
                half_made
                and not (space.carvable and half_made & space.taken)
                and layout == set(states)
                and layout != self.node.spec.layouts.get(space.gpu)
            )
            if self.policy.spec.covers(space.gpu) and not adopts_half_made:
                layouts[space.gpu] = layout
        return layouts

    def changes(self) -> list[Change]:
        states = self.node.status.states
        actual = {gpu: frozenset(instances) for gpu, instances in states.items()}
        return [
            Change(self.node.name, gpu, layout - actual[gpu], actual[gpu] - layout)
            for gpu, layout in sorted(self.layouts().items())
            # The spec of a whole GPU that is in use only records that MIG is to come back.
            if layout != actual.get(gpu, layout) and states[gpu].get(WHOLE) != State.USED
        ]

    def spec(self) -> Spec:
        old = self.node.spec
        management = Management(name=self.policy.name, mig_mode=self.policy.spec.mig_mode)
        if self.outage:
            kept = {g: layout for g, layout in old.layouts.items() if self.policy.spec.covers(g)}
            return Spec(old.plan, kept, old.management or management)
        layouts = self.layouts()
        # An agent that is done with a plan destroys nothing more for it, unless it is retrying.
        reissue = not in_flight(self.node) and any(
            change.destroy - {WHOLE} and change.gpu not in self.gpu_problems
            for change in self.changes()
        )
        changed = reissue or layouts != old.layouts
        plan = next_plan_id(self.node, self.now) if changed else old.plan
        reservations = tuple(sorted(self.reservations, key=lambda reservation: reservation.uid))
        return Spec(plan, layouts, management, reservations)

    def problems(self) -> tuple[str, ...]:
        if self.outage == _OTHER_PLUGIN:
            return (f"{_OTHER_PLUGIN}: {self.node.status.other_plugin}",)
        if self.outage:
            return (self.outage,)
        return tuple(f"GPU {gpu}: {cause}" for gpu, cause in sorted(self.gpu_problems.items()))


def _outage(node: Node, policy: Policy, now: float) -> str | None:
    if node.status.error:
        return node.status.error
    if not node.status.gpus:
        return "no agent has reported its GPUs"
    if policy.spec.dry_run:
        return None
    if node.status.other_plugin:
        return _OTHER_PLUGIN
    due = answer_due(node)
    if due is not None and now >= due:
        return f"its agent has not finished a plan within {ANSWER_SECONDS} s"
    return None
