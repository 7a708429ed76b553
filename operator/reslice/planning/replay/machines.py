"""One simulated node: its slices, its kubelet, and an agent that takes no time."""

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
        """Pick as the agent advises. It is not told for which pod, so any reservation counts."""
        reserved = {piece for reservation in self.spec.reservations for piece in reservation.slices}
        offered = sorted(
            (s for s in self._idle[profile] if s.instance not in self.spec.drains.get(s.gpu, ())),
            key=lambda s: (s not in reserved, -len(self.holders[s.gpu]), s.gpu, -s.instance.start),
        )
        chosen = tuple(offered[:count])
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
