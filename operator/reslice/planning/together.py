"""Takes a step for every pod of a gang or for none, with those that belong together in one domain.

The step may reserve a place, clear one, or only count it.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby, islice

from reslice.model.neighbours.objects import Together
from reslice.planning.bitsets import NodeMask
from reslice.planning.demand import Entry
from reslice.planning.memo import Memo
from reslice.planning.trials import Trials

MOST_DOMAINS = 32
"""That are tried, of those that have the room by their counts of slices, CPU and memory."""
MOST_DOMAINS_TO_CLEAR = 6

Step = Callable[[Entry, NodeMask], bool]
"""Serves one pod on one of these nodes, or returns False."""


class AllOrNone:
    def __init__(self, trials: Trials, clears: bool = False) -> None:
        """With `clears`, the steps make room, so a node counts with what it has when empty."""
        self._trials, self._nodes, self._filters = trials, trials.nodes, trials.filters
        self._clears = clears
        self._largest_domain = Memo(self._size_of_largest_domain)
        self._roomiest = Memo(self._with_most_room)

    def run(
        self,
        members: Sequence[Entry],
        together: Mapping[str, tuple[Together, ...]],
        step: Step,
        among: NodeMask,
        first: NodeMask = 0,
    ) -> bool:
        """When clearing, a domain with any node of `first` is tried before the others."""

        def serve(entries: Sequence[Entry], depth: int, nodes: NodeMask) -> bool:
            runs = groupby(entries, lambda it: together.get(it.key, ())[depth : depth + 1])
            return all(
                serve_together(key[0], list(run), depth, nodes) if key else each(run, nodes)
                for key, run in runs
            )

        def each(entries: Iterator[Entry], nodes: NodeMask) -> bool:
            return all(step(entry, nodes) for entry in entries)

        def serve_together(what: Together, run: list[Entry], depth: int, nodes: NodeMask) -> bool:
            for domain in self._domains(what, run, nodes, first):
                mark = self._trials.mark()
                if serve(run, depth + 1, nodes & domain):
                    return True
                self._trials.revert(mark)
            return False

        return self._trials.attempt(lambda: serve(members, 0, among))

    def may_fit(self, members: Sequence[Entry], among: NodeMask) -> bool:
        """Tells cheaply, by counting, if the pods of each kind could fit without the others."""
        return all(
            any(room >= count for room in accumulate(map(int.bit_count, levels)))
            for entry, count in self._kinds(members)
            for levels in [self._levels(entry, count, among)]
        )

    def room_for(self, members: Sequence[Entry], among: NodeMask) -> int:
        """Returns for how many of them there is room at most."""
        return sum(
            min(sum(map(int.bit_count, self._levels(entry, count, among))), count)
            for entry, count in self._kinds(members)
        )

    def roomiest(self, members: Sequence[Entry], together: Together, among: NodeMask) -> NodeMask:
        """Returns the domain with the most room for the most frequent kind of them."""
        levels = tuple(self._levels(*self._kinds(members)[0], among))
        return self._roomiest[levels, together._replace(name="")]

    def _with_most_room(self, key: tuple[tuple[NodeMask, ...], Together]) -> NodeMask:
        levels, together = key
        return max(self.domains_of(together), key=partial(_room, levels), default=0)

    def domains_of(self, together: Together) -> list[NodeMask]:
        candidates = self._filters.candidates
        if together.selectors:
            return list(map(candidates.selected, together.selectors))
        return list(candidates.domains(together.topology_key).values())

    def _kinds(self, members: Sequence[Entry]) -> list[tuple[Entry, int]]:
        """Returns one pod of each kind with their number, the most frequent first."""
        counts, samples = Counter[Hashable](), dict[Hashable, Entry]()
        for entry in members:
            pod = entry.pod
            counts[kind := (entry.demand, pod.constraints, id(pod.requests))] += 1
            samples[kind] = entry
        return [(samples[kind], count) for kind, count in counts.most_common()]

    def _levels(self, entry: Entry, most: int, among: NodeMask) -> Iterator[NodeMask]:
        """Yields the nodes that may have room for one such pod, for two, and so on."""
        among &= self._filters.suitable(entry.pod)
        for count in range(1, most + 1):
            if self._clears:
                among &= self._nodes.large_enough_for(entry.demand, count)
            else:
                among &= self._nodes.with_room_for(entry.demand, count)
                among = self._filters.with_resources_for(entry.pod, count, among)
            if not among:
                return
            yield among

    def _domains(
        self, together: Together, run: Sequence[Entry], among: NodeMask, first: NodeMask
    ) -> Iterator[NodeMask]:
        if together.selectors:
            return (it for it in self.domains_of(together) if self.may_fit(run, it & among))
        entry, count = self._kinds(run)[0]
        levels = list(self._levels(entry, count, among))
        # Some node of the domain must take so many.
        least = math.ceil(count / self._largest_domain[together.topology_key])
        if least > len(levels):
            return iter(())
        if not self._clears:
            domains = self._cheapest_first(entry, together.topology_key, levels[least - 1])
            return islice(self._with_room(domains, together, levels, count), MOST_DOMAINS)
        now = list(AllOrNone(self._trials)._levels(entry, count, among))
        large = (it for it in self.domains_of(together) if it & levels[least - 1])
        ranked = sorted(
            (it for it in large if _room(levels, it) >= count),
            key=lambda domain: (not domain & first, -_room(now, domain)),
        )
        return iter(ranked[:MOST_DOMAINS_TO_CLEAR])

    def _with_room(
        self, domains: Iterator[NodeMask], together: Together, levels: list[NodeMask], count: int
    ) -> Iterator[NodeMask]:
        """Ends early if none has it, which in a full cluster is so for most gangs."""
        key = tuple(levels), together._replace(name="")
        for number, domain in enumerate(domains):
            if _room(levels, domain) >= count:
                yield domain
            elif number == 1 and _room(levels, self._roomiest[key]) < count:
                return

    def _cheapest_first(self, entry: Entry, key: str, among: NodeMask) -> Iterator[NodeMask]:
        candidates = self._filters.candidates
        among = self._filters.allowed(entry.pod, among & candidates.having(key))
        while choice := self._nodes.best(entry, among):
            domain = candidates.domains(key)[candidates.domain_of(choice.node.position, key)]
            among &= ~domain
            yield domain

    def _size_of_largest_domain(self, key: str) -> int:
        return max(map(int.bit_count, self._filters.candidates.domains(key).values()), default=1)


def _room(levels: Sequence[NodeMask], domain: NodeMask) -> int:
    return sum([(level & domain).bit_count() for level in levels])
