"""The default strategy: each entry takes its cheapest place, and a burst is then repacked."""

from collections.abc import Iterable, Sequence
from itertools import islice

from reslice.planning.demand import Demand, Entry
from reslice.planning.gpus.fitting import fit, taking
from reslice.planning.gpus.gpuinfo import Gpus
from reslice.planning.memo import Memo
from reslice.planning.nodes.choices import Choice
from reslice.planning.state import CycleState
from reslice.planning.strategies.repacking import MOST_GPUS, Pick, Replicas, repack

SEARCH_STEPS = 1600
"""For a whole plan. Each priority, from the top, may use half of what is left."""


class BestFit:
    def __init__(self, state: CycleState) -> None:
        self._state = state
        self._steps = SEARCH_STEPS
        self._chosen: list[tuple[Entry, Choice]] = []
        """For the present priority."""

    def turns(self, entries: Sequence[Entry]) -> Iterable[Entry]:
        self._chosen = []
        return self._state.hopeful(entries)

    def choose(self, entry: Entry) -> Choice | None:
        if choice := self._state.best(entry):
            self._chosen.append((entry, choice))
        return choice

    def no_fit(self, entry: Entry) -> None:
        """It waits. `overtaken.py` holds space for it once that has gone on for long."""

    def improve(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """An entry that repacking has left out may fit elsewhere, so all get another turn."""
        state, chosen = self._state, self._chosen
        if not (chosen and self._steps > 1 and (unplaced := state.unplaced(entries))):
            return ()
        movable = {entry.key: choice for entry, choice in chosen if self._may_move(entry, choice)}
        bases = self._without(movable, chosen)
        nearby = list(islice(bases.values(), MOST_GPUS))
        would_fit = Memo[Demand, bool](lambda it: any(fit(gpus, it.wanted) for gpus in nearby))
        hopeful = [e for e in unplaced if would_fit[e.demand] and self._is_plain(e)]
        if not (movable and hopeful):
            return ()
        steps = min(10 + 3 * len(movable) ** 3, self._steps // 2)
        self._steps -= steps

        placed = [entry for entry, _ in chosen if entry.key in movable]
        groups = [Replicas(alike) for alike in state.alike(sorted([*placed, *hopeful]))]
        group_of = {entry.key: group for group in groups for entry in group.entries}
        picks = []
        for entry in placed:
            group, choice = group_of[entry.key], movable[entry.key]
            group.served += 1
            picks.append(Pick(group, choice.node.position, choice.slices))
        repacked = repack(state, picks, bases, groups, steps)
        if sorted(map(id, repacked)) == sorted(map(id, picks)):
            return ()
        self._replace(placed, bases, repacked)
        return state.hopeful(state.unplaced(entries))

    def _is_plain(self, entry: Entry) -> bool:
        """Whether any place with its slices will do, whatever the other entries get."""
        state, pod = self._state, entry.pod
        return (
            not (entry.gang or pod.restriction or entry.key in state.attempts)
            and state.nodes.is_only_slices(entry.demand)
            and state.filters.is_independent(pod)
        )

    def _may_move(self, entry: Entry, choice: Choice) -> bool:
        return not choice.node.is_in(self._state.nodes.best_fit_only) and self._is_plain(entry)

    def _without(
        self, movable: dict[str, Choice], chosen: Sequence[tuple[Entry, Choice]]
    ) -> dict[int, Gpus]:
        """Returns, by position, the GPUs of the chosen nodes without the places that may move."""
        before = {choice.node.position: choice.node for _, choice in reversed(chosen)}
        bases = {}
        for position in dict.fromkeys(choice.node.position for _, choice in chosen):
            old, now = before[position], self._state.nodes.at(position)
            since = now.reservations[len(old.reservations) :]
            fixed = [piece for r in since if r.uid not in movable for piece in r.slices]
            bases[position] = taking(old.gpus, fixed)
        return bases

    def _replace(self, placed: Sequence[Entry], bases: dict[int, Gpus], picks: list[Pick]) -> None:
        """The oldest entries of a group get its picks. They differ in nothing else."""
        state = self._state
        state.take_back(placed, bases)
        dealt = dict.fromkeys((pick.group for pick in picks), 0)
        for group, position, slices in picks:
            state.reserve(group.entries[dealt[group]], Choice(state.nodes.at(position), 0, slices))
            dealt[group] += 1
