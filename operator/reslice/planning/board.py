"""All managed nodes during one plan, indexed so that a pod's best place takes no scan of them.

A set of nodes is an integer, in which bit i stands for `sites[i]`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.planning.filters import Filters
from reslice.planning.fitting import Fit, fit, largest_profile, taking
from reslice.planning.sites import Site
from reslice.planning.spaces import DESTROYED, IMPOSSIBLE, Memo, Spaces

NODES_COMPARED = 4
"""For a pod with several slices, among nodes that would each have to destroy idle ones."""


class Choice(NamedTuple):
    site: Site
    fit: Fit


def members(nodes: int) -> Iterator[int]:
    while nodes:
        lowest = nodes & -nodes
        yield lowest.bit_length() - 1
        nodes ^= lowest


class _Ranking:
    """The nodes by what one slice of a profile would cost on each."""

    def __init__(self, profile: str, sites: Sequence[Site]) -> None:
        self._profile = profile
        self._costs = [site.recall(profile, self._cost) for site in sites]
        self._nodes: dict[int, int] = {}
        self.changed: set[Site] = set()
        for position, cost in enumerate(self._costs):
            self._nodes[cost] = self._nodes.get(cost, 0) | 1 << position

    def _cost(self, site: Site) -> int:
        profile = self._profile
        return min([space.cost[profile] for space in site.spaces.values()], default=IMPOSSIBLE)

    def refresh(self) -> "_Ranking":
        while self.changed:
            self._update(self.changed.pop())
        return self

    def _update(self, site: Site) -> None:
        old, new, bit = self._costs[site.position], self._cost(site), 1 << site.position
        if new != old:
            self._costs[site.position] = new
            self._nodes[new] = self._nodes.get(new, 0) | bit
            self._nodes[old] ^= bit
            if not self._nodes[old]:
                del self._nodes[old]

    @property
    def without_room(self) -> int:
        return self._nodes.get(IMPOSSIBLE, 0)

    def best_first(self, nodes: int) -> Iterator[int]:
        for cost in sorted(self._nodes):
            if found := self._nodes[cost] & nodes:
                yield from members(found)


class Board:
    def __init__(self, sites: Sequence[Site], filters: Filters) -> None:
        self.sites = sites
        self.filters = filters
        self.by_name = {site.name: site for site in sites}
        available = self.where(lambda site: not site.survey.outage)
        self.rehearsals = available & self.where(lambda site: site.survey.policy.spec.dry_run)
        self.live = available & ~self.rehearsals
        self._rankings = Memo[str, _Ranking](lambda profile: _Ranking(profile, sites))
        self._too_tight: dict[frozenset[tuple[str, int]], int] = {}
        """By request, the nodes that have room for each of its slices but not for all."""

    def where(self, condition: Callable[[Site], object]) -> int:
        digits = ["1" if condition(site) else "0" for site in reversed(self.sites)]
        return int("".join(digits) or "0", 2)

    def best(self, wanted: Mapping[str, int], nodes: int) -> Choice | None:
        for profile in wanted:
            nodes &= ~self._rankings[profile].refresh().without_room
        key = frozenset(wanted.items())
        nodes &= ~self._too_tight.get(key, 0)
        if not nodes:
            return None
        largest = largest_profile(wanted)
        choices = []
        for choice in islice(self._fits(wanted, key, largest, nodes), NODES_COMPARED):
            if choice.fit.cost < DESTROYED or len(choice.fit.slices) == 1:
                return choice
            choices.append(choice)
        return min(choices, key=lambda choice: choice.fit.cost, default=None)

    def _fits(
        self, wanted: Mapping[str, int], key: frozenset[tuple[str, int]], largest: str, nodes: int
    ) -> Iterator[Choice]:
        for position in self._rankings[largest].best_first(nodes):
            site = self.sites[position]
            if found := fit(site.spaces, wanted):
                yield Choice(site, found)
            else:
                self._too_tight[key] = self._too_tight.get(key, 0) | 1 << position

    def with_room(self, profiles: Iterable[str], most: int) -> list[int]:
        """The first few live nodes that have room for any of these profiles."""
        nodes = 0
        for profile in profiles:
            nodes |= self.live & ~self._rankings[profile].refresh().without_room
        return list(islice(members(nodes), most))

    def place(self, pod: Pod, site: Site, slices: Iterable[Slice]) -> None:
        self.filters.assume(pod, site.position)
        self._set(site, taking(site.spaces, slices))

    def rearrange(self, site: Site, spaces: Spaces) -> None:
        """Unlike `place`, this may make room."""
        self._set(site, spaces)
        self._too_tight = {k: nodes & ~(1 << site.position) for k, nodes in self._too_tight.items()}

    def _set(self, site: Site, spaces: Spaces) -> None:
        site.spaces = spaces
        for ranking in self._rankings.values():
            ranking.changed.add(site)
