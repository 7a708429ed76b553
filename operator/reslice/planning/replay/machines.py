"""One simulated node: its slices, its kubelet, and an agent that takes no time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from reslice.model.annotations import Spec, State
from reslice.model.layouts import Grid, Instance, Layout, Slice, in_order
from reslice.model.text import listed

NAMESPACE = "trace"


class ReplayError(Exception):
    """The planner did what no cluster could follow: a fault in reslice, not in the input."""


class Machine:
    def __init__(self, index: int, layouts: Sequence[Layout]) -> None:
        self.index = index
        self.spec = Spec()
        self.pods: list[str] = []
        """The names of those that run here, in the order of their starts."""
        self.revision = 0
        """Rises with every change."""
        # A GPU's entry is replaced, never edited: earlier snapshots share it.
        self.states: dict[int, dict[Instance, State]] = {gpu: {} for gpu in range(len(layouts))}
        self.holders: dict[int, dict[Instance, str]] = {gpu: {} for gpu in range(len(layouts))}
        self.existing: Counter[str] = Counter()
        self.drained: Counter[str] = Counter()
        self._idle: defaultdict[str, set[Slice]] = defaultdict(set)
        for gpu, layout in enumerate(layouts):
            self._carve(gpu, layout)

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
        self.revision += 1
        return chosen

    def release(self, name: str, slices: Iterable[Slice]) -> None:
        for piece in slices:
            gpu, instance = piece
            self.states[gpu] = {**self.states[gpu], instance: State.FREE}
            self.holders[gpu] = {i: key for i, key in self.holders[gpu].items() if i != instance}
            self._idle[instance.profile].add(piece)
        self.pods.remove(name)
        self.revision += 1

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
        self.revision += 1

    def _carve(self, gpu: int, layout: Layout) -> None:
        before = self.states[gpu]
        for instance in before.keys() - layout:
            self._idle[instance.profile].remove(Slice(gpu, instance))
            self.existing[instance.profile] -= 1
        for instance in layout - before.keys():
            self._idle[instance.profile].add(Slice(gpu, instance))
            self.existing[instance.profile] += 1
        self.states[gpu] = {i: before.get(i, State.FREE) for i in in_order(layout)}
