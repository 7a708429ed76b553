"""A managed node before any waiting pod is looked at. It is reused while nothing on it changes."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

from reslice.model.annotations import State
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Slice, in_order
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import Policy
from reslice.model.text import counted, time_of_day
from reslice.planning.allotment import Allotment
from reslice.planning.arithmetic import is_unserved, owed_to_bound_pods
from reslice.planning.baseline import Baseline
from reslice.planning.fitting import taking
from reslice.planning.jams import Failures
from reslice.planning.modes import turning_points
from reslice.planning.ownership import UNMANAGED
from reslice.planning.progress import ANSWER_SECONDS, LATE_SECONDS, asked_at, in_flight
from reslice.planning.reports import Rulebook
from reslice.planning.seating import Seater, with_assignments
from reslice.planning.spaces import Spaces
from reslice.planning.stock import Claim, Picker

_OTHER_PLUGIN = "another GPU device plugin serves it"


class Survey(Baseline):
    set_aside: Sequence[Slice] = ()
    """The idle slices that the scheduler counts against what is owed."""
    turning_points: Sequence[int] = ()
    """When the rest of a GPU changes what may be planned."""
    wishful: Sequence[Pod] = ()
    """The bound pods that asked by memory."""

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
        super().__init__(node, policy, allotment, rulebook, now, bound, failures)
        asked = None if self.dry_run else asked_at(node, now)
        self.is_undated = asked is None and in_flight(node)
        """Its plan needs a new ID, or would never expire."""
        self.answer_due = asked and asked + ANSWER_SECONDS
        late_at = asked + LATE_SECONDS if asked else math.inf
        deadlines = (late_at, self.answer_due or 0, *(r.until for r in node.spec.reservations))
        self.expires = min((at for at in deadlines if at > now), default=math.inf)
        self.outage = _outage(node, policy, now >= (self.answer_due or math.inf))
        """Why nothing can be planned here. Any pod may be told, so it names none."""
        # Equal requests are one object, so a node's pods are counted by kind.
        kinds = {id(pod.requests): pod for pod in bound}
        counts = Counter([id(pod.requests) for pod in bound])
        self._census = [(kinds[kind], count) for kind, count in counts.items()]
        self.spare = dict(node.allocatable)
        for pod, count in self._census:
            for resource, amount in pod.requests.items():
                self.spare[resource] = self.spare.get(resource, 0) - amount * count
        if self.rests:
            self.turning_points = [
                at
                for gpu, rest in self.rests.items()
                for at in turning_points(rest, gpu in self.gpu_problems)
            ]
            is_stored = all(rest in node.spec.reservations for rest in self.rests.values())
            coming = (at for at in (self.expires, *self.turning_points) if at > now)
            self.expires = min(coming) if is_stored else now
        if self.failures or self.is_undated:
            self.expires = now
        self.is_unserved = not self.dry_run and is_unserved(node, self._spaces)
        if self.is_unserved or now >= late_at:
            self._spaces = {index: gpu.but(troubled=True) for index, gpu in self._spaces.items()}
        if wishful := [pod for pod in bound if pod.wish]:
            seated = with_assignments(self.seater, wishful, Claim(self._spaces, self.shelf))
            self.wishful, self._spaces, self.shelf = wishful, dict(seated.spaces), seated.shelf
        is_odd = bool(self.faults or self.gpu_problems)
        self.owed = owed_to_bound_pods(node, bound, self._census, self._spaces, self.shelf, is_odd)
        self.spaces: Spaces = self._spaces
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

    @cached_property
    def seater(self) -> Seater:
        return Seater(self.node, self.allotment.rules)

    @cached_property
    def contenders(self) -> list[Pod]:
        """The bound pods whose devices could be carved otherwise."""
        beside_the_point = set() if self.following else {WHOLE.profile}
        return [pod for pod in self.bound if not pod.slices.keys() <= beside_the_point]

    @cached_property
    def lowest_priority(self) -> float:
        return min((pod.priority for pod in self.contenders), default=math.inf)

    @cached_property
    def least_priorities(self) -> Mapping[str, int]:
        """By profile, among the bound pods."""
        pods = sorted(self.bound, key=lambda pod: -pod.priority)
        return {kind: pod.priority for pod in pods for kind in pod.slices}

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
        if not (self.gpu_problems or self.faults or self.rests):
            return ()
        of_gpus = {**self.gpu_problems, **self.failed_switches}
        causes = dict.fromkeys([*of_gpus.items(), *self.faults.items()])
        return tuple(f"GPU {gpu}: {cause}" for gpu, cause in sorted(causes))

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
