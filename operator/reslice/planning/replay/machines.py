"""One simulated node: its slices, its kubelet, and an agent that takes no time."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from reslice.model.annotations import Spec, State
from reslice.model.layouts import Grid, Instance, Layout, Slice, in_order
from reslice.model.text import listed

NAMESPACE = "trace"


class ReplayError(Exception):
    """The planner did what no cluster could follow: a fault in reslice, not in the input."""


class Tracker:
    """Sets of machines by index, which they keep up to date, so that no step has to scan them."""

    def __init__(self) -> None:
        self.with_room: defaultdict[str, set[int]] = defaultdict(set)
        """By profile."""
        self.promising: set[int] = set()
        """Those whose spec has more than layouts."""
        self.changed: set[int] = set()
        """Since the planner last looked."""
        self.with_freed: set[int] = set()
        """Those with a DRA device that is free again, and not open yet."""


class Machine:
    def __init__(self, index: int, layouts: Sequence[Layout], tracker: Tracker) -> None:
        self.index, self._tracker = index, tracker
        self.spec = Spec()
        self.pods: list[str] = []
        """The names of those that run here, in the order of their starts."""
        # A GPU's entry is replaced, never edited: earlier snapshots share it.
        self.states: dict[int, dict[Instance, State]] = {gpu: {} for gpu in range(len(layouts))}
        self.holders: dict[int, dict[Instance, str]] = {gpu: {} for gpu in range(len(layouts))}
        self.existing: Counter[str] = Counter()
        self.drained: Counter[str] = Counter()
        self._idle: defaultdict[str, set[Slice]] = defaultdict(set)
        for gpu, layout in enumerate(layouts):
            self._carve(gpu, layout)
        self._note(self._idle)

    def room(self, profile: str) -> int:
        """The scheduler's arithmetic: allocatable, less the requests of all bound pods.

        An idle draining slice is not offered, and a held one hides an idle slice like it.
        """
        return len(self._idle[profile]) - self.drained.get(profile, 0)

    def admit(self, name: str, profile: str, count: int) -> tuple[Slice, ...]:
        chosen = tuple(self._in_order_of_choice(name, profile)[:count])
        for gpu, instance in chosen:
            self.states[gpu] = {**self.states[gpu], instance: State.USED}
            self.holders[gpu] = {**self.holders[gpu], instance: f"{NAMESPACE}/{name}"}
        self._idle[profile].difference_update(chosen)
        self.pods.append(name)
        self._note([profile])
        return chosen

    def release(self, name: str, slices: Sequence[Slice]) -> None:
        for piece in slices:
            gpu, instance = piece
            self.states[gpu] = {**self.states[gpu], instance: State.FREE}
            self.holders[gpu] = {i: key for i, key in self.holders[gpu].items() if i != instance}
            self._idle[instance.profile].add(piece)
        self.pods.remove(name)
        self._note([piece.instance.profile for piece in slices])

    def comply(self, spec: Spec, grid: Grid) -> None:
        for gpu, layout in spec.layouts.items():
            if layout == self.states[gpu].keys():
                continue
            if held := self.holders[gpu].keys() - layout:
                raise ReplayError(f"the plan destroys {listed(in_order(held))}, which is in use")
            if flaw := grid.flaw(layout):
                raise ReplayError(f"the plan cannot be built: {flaw}")
            self._carve(gpu, layout)
        self.spec = spec
        self.drained = Counter(
            instance.profile
            for gpu, instances in spec.drains.items()
            for instance in instances
            if instance in self.states[gpu]
        )
        self._note(self._idle)

    def _in_order_of_choice(self, name: str, profile: str) -> list[Slice]:
        """As the agent advises. It is not told for which pod, so any reservation counts."""
        reserved = {piece for reservation in self.spec.reservations for piece in reservation.slices}
        return sorted(
            (s for s in self._idle[profile] if s.instance not in self.spec.drains.get(s.gpu, ())),
            key=lambda s: (s not in reserved, -len(self.holders[s.gpu]), s.gpu, -s.instance.start),
        )

    def _note(self, profiles: Iterable[str]) -> None:
        tracker = self._tracker
        tracker.changed.add(self.index)
        is_promising = self.spec.reservations or self.spec.drains or self.spec.cooldowns
        (tracker.promising.add if is_promising else tracker.promising.discard)(self.index)
        for profile in profiles:
            with_room = tracker.with_room[profile]
            (with_room.add if self.room(profile) > 0 else with_room.discard)(self.index)

    def _carve(self, gpu: int, layout: Layout) -> None:
        before = self.states[gpu]
        for instance in before.keys() - layout:
            self._idle[instance.profile].remove(Slice(gpu, instance))
            self.existing[instance.profile] -= 1
        for instance in layout - before.keys():
            self._idle[instance.profile].add(Slice(gpu, instance))
            self.existing[instance.profile] += 1
        self.states[gpu] = {i: before.get(i, State.FREE) for i in in_order(layout)}


class DraMachine(Machine):
    """The scheduler allocates among the open devices, and a freed one is closed at first."""

    def __init__(self, index: int, layouts: Sequence[Layout], tracker: Tracker) -> None:
        self._freed: set[Slice] = set()
        super().__init__(index, layouts, tracker)

    def room(self, profile: str) -> int:
        return len(self._open(profile))

    def admit(self, name: str, profile: str, count: int) -> tuple[Slice, ...]:
        chosen = super().admit(name, profile, count)
        self._note(self._idle)  # The pod's reservation may have kept other devices closed.
        return chosen

    def release(self, name: str, slices: Sequence[Slice]) -> None:
        self._freed.update(slices)
        self._tracker.with_freed.add(self.index)
        super().release(name, slices)

    def open_freed(self) -> None:
        self._freed = set()
        self._tracker.with_freed.discard(self.index)
        self._note(self._idle)

    def _open(self, profile: str) -> list[Slice]:
        if not (idle := self._idle[profile]):
            return []
        spec = self.spec
        waiting = [it for it in spec.reservations if not (it.is_hold or it.uid in self.pods)]
        reserved = {piece for reservation in waiting for piece in reservation.slices}
        is_narrowed = any(len(reservation.slices) > 1 for reservation in waiting)
        unreserved = set() if is_narrowed else idle - self._freed
        return [
            piece
            for piece in idle & reserved | unreserved
            if piece.instance not in spec.drains.get(piece.gpu, ())
        ]

    def _in_order_of_choice(self, name: str, profile: str) -> list[Slice]:
        """Kubernetes 1.34 takes the pools in any order, and the first device of one that fits."""
        pools = random.Random(name).sample(sorted(self.states), len(self.states))
        return sorted(self._open(profile), key=lambda s: (pools.index(s.gpu), s.instance.start))
