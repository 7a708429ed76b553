"""A managed node before any waiting pod is looked at. It is reused while nothing on it changes."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from functools import cached_property
from typing import Any, TypeVar

from reslice.model.annotations import State
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Slice, in_order
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import Policy
from reslice.model.text import counted, time_of_day
from reslice.planning.gpus.fitting import taking
from reslice.planning.gpus.spaces import Gpus
from reslice.planning.nodes.arithmetic import census_of, is_unserved, owed_to_bound_pods, spare_of
from reslice.planning.nodes.baseline import Baseline, Givens
from reslice.planning.nodes.modes import turning_points
from reslice.planning.nodes.ownership import UNMANAGED
from reslice.planning.nodes.progress import ANSWER_SECONDS, LATE_SECONDS, asked_at, in_flight
from reslice.planning.sharing.grants import (
    ShareFit,
    assigned_devices,
    count_assignments,
    grant_spares,
)

OTHER_PLUGIN = "another GPU device plugin serves it"
NO_PLACEHOLDER = "no idle device can be withdrawn, since a placeholder pod would be refused"

_T = TypeVar("_T")


class Survey(Baseline):
    """Adds to the GPUs what the agent owes an answer to, and what the bound pods take."""

    set_aside: Sequence[Slice] = ()
    """The idle slices that the scheduler counts against what is owed."""
    turning_points: Sequence[int] = ()
    """When the rest of a GPU changes what may be planned."""
    wishful: Sequence[Pod] = ()
    """The bound pods that asked by memory."""

    def __init__(self, givens: Givens) -> None:
        super().__init__(givens)
        node, now, bound = givens.node, givens.now, givens.bound

        # Is the agent answering?
        asked = None if self.dry_run else asked_at(node, now)
        self.is_undated = asked is None and in_flight(node)
        """Its unanswered plan has an ID without a date. It needs a new one, or never expires."""
        self.answer_due = asked and asked + ANSWER_SECONDS
        self.outage = _outage(node, self.policy, now >= (self.answer_due or math.inf))
        """Why nothing can be planned here. Any pod may be told, so it names none."""
        self.is_unserved = not self.dry_run and is_unserved(node, self._spaces)
        late_at = asked + LATE_SECONDS if asked else math.inf
        if self.is_unserved or now >= late_at:
            self._spaces = {index: gpu.but(troubled=True) for index, gpu in self._spaces.items()}

        # For how long does this survey hold?
        if self.rests:
            self.turning_points = [
                at
                for gpu, rest in self.rests.items()
                for at in turning_points(rest, gpu in self.gpu_problems)
            ]
        self.expires = self._expiry(late_at)

        # What do the bound pods take?
        census = census_of(bound)
        self.spare = spare_of(node, census)
        if wishful := [pod for pod in bound if pod.memory_request]:
            seated = count_assignments(node, wishful, self._spaces, self.pool)
            self.wishful, self._spaces, self.pool = wishful, dict(seated.gpus), seated.pool
        self.owed = owed_to_bound_pods(
            node, bound, census, self._spaces, self.pool, self.is_impaired
        )
        self.spaces: Gpus = self._spaces
        self.debt = self.owed
        """What no idle slice covers of that. A further pod of the kind needs as many spares."""
        if self.owed:
            self._set_aside()
        self._memo: dict[Hashable, Any] = {}

    def recall(self, key: Hashable, compute: Callable[..., _T], *arguments: object) -> _T:
        """`compute(*arguments)`, once for each key in the life of this survey."""
        if key not in self._memo:
            self._memo[key] = compute(*arguments)
        known: _T = self._memo[key]
        return known

    def _expiry(self, late_at: float) -> float:
        stored, now = self.node.spec.reservations, self.made_at
        if self.failures or self.is_undated or any(r not in stored for r in self.rests.values()):
            return now
        deadlines = late_at, self.answer_due or 0, *self.turning_points, *(r.until for r in stored)
        return min((at for at in deadlines if at > now), default=math.inf)

    def _set_aside(self) -> None:
        """Takes idle devices for what is owed, those meant for the bound pods first."""
        ours = {pod.uid for pod in self.bound}
        meant = {piece: r.uid in ours for r in self.node.spec.reservations for piece in r.slices}
        # A reservation ends with the bind, which is before the agent names the holder.
        unnamed = (pod for pod in self.wishful if pod.key not in self.holders.values())
        meant |= {piece: True for pod in unnamed for piece in assigned_devices(pod, self.node)}
        busiest_first = dict(sorted(self._spaces.items(), key=lambda gpu: -len(gpu[1].taken)))
        debt = Counter({kind: n for kind, n in self.owed.items() if kind not in self.pool.kinds})
        slices = self.idle_slices(busiest_first, debt, meant)
        debt -= Counter(instance.profile for _, instance in slices)
        claim = ShareFit(taking(self._spaces, slices), self.pool)
        for kind in sorted(self.pool.kinds.intersection(self.owed)):
            theirs = [place for place in meant if meant[place]]
            claim, debt[kind] = grant_spares(
                claim, kind, self.owed[kind], may_carve=False, prefer=theirs
            )
        self.set_aside = [*slices, *(portion.place for portion in claim.grants)]
        self.spaces, self.pool, self.debt = claim.gpus, claim.pool, +debt

    @cached_property
    def contenders(self) -> list[Pod]:
        """The bound pods whose devices could be carved otherwise."""
        uncarvable = set() if self.auto_gpus else {WHOLE.profile}
        return [pod for pod in self.bound if not pod.slices.keys() <= uncarvable]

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
        gpus = (gpu for gpu in self.node.status.gpus if gpu.index in self.auto_gpus)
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
            if rest.cause and self.made_at < rest.until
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
        if self.outage == OTHER_PLUGIN:
            return (f"{OTHER_PLUGIN}: {self.node.status.other_plugin}",)
        if self.outage:
            return (self.outage,)
        refusal = self.node.status.placeholder_refusal
        if not (self.gpu_problems or self.faults or self.rests or refusal):
            return ()
        of_gpus = {**self.gpu_problems, **self.failed_switches}
        causes = dict.fromkeys([*of_gpus.items(), *self.faults.items()])
        of_node = [f"{NO_PLACEHOLDER}: {refusal}"] if refusal else []
        return (*(f"GPU {gpu}: {cause}" for gpu, cause in sorted(causes)), *of_node)

    @property
    def is_impaired(self) -> bool:
        return bool(self.faults or self.gpu_problems)

    @property
    def lost_gpus(self) -> Set[int]:
        """Those that are out of use, or whose status is missing or garbled."""
        return self.gpu_problems.keys() - self.reports.keys()

    def is_faulty(self, piece: Slice) -> bool:
        return self.node.status.states.get(piece.gpu, {}).get(piece.instance) == State.FAULTY

    def exists(self, piece: Slice) -> bool:
        state = self.node.status.states.get(piece.gpu, {}).get(piece.instance)
        return state is not None and state != State.INCOMPLETE

    def idle_slices(
        self, spaces: Gpus, wanted: Mapping[str, int], meant: Mapping[Slice, bool]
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
        return OTHER_PLUGIN
    if is_silent:
        return f"its agent has not finished a plan within {ANSWER_SECONDS} s"
    return None
