"""All managed nodes during one plan, indexed so that a pod's best place takes no scan of them.

In a set of nodes, bit i stands for `sites[i]`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from reslice.model.layouts import WHOLE, Slice
from reslice.model.pods import Pod
from reslice.model.requests import MemoryRequest
from reslice.planning.bitsets import members, set_of
from reslice.planning.filters import Filters
from reslice.planning.gpus.fitting import best_slice, fit, largest_profile, taking
from reslice.planning.gpus.spaces import DESTROYED, IMPOSSIBLE, TROUBLED, Gpus, least_cost
from reslice.planning.memo import Memo
from reslice.planning.nodes.sites import Site, nodes_of
from reslice.planning.nodes.survey import Survey
from reslice.planning.placing.choices import Choice, choice_on, well_connected
from reslice.planning.placing.queues import Rank, rank, rank_in_line
from reslice.planning.sharing.grants import ShareGrant
from reslice.planning.snapshot import Snapshot

NODES_COMPARED = 4
"""For a pod with several slices, when each node so far would have to destroy idle ones."""


Request = tuple[tuple[str, int], ...]
"""`Pod.slices` in a form that can be hashed."""
Demand = tuple[Request, MemoryRequest | None]


def demand_of(pod: Pod) -> Demand:
    return tuple(sorted(pod.slices.items())), pod.memory_request


def filters_of(
    snapshot: Snapshot, surveys: Sequence[Survey], spare: Sequence[Mapping[str, int]]
) -> Filters:
    waiting = [pod for pod in snapshot.pods if pod.waits_for_slices]
    return Filters(snapshot, [survey.node for survey in surveys], spare, waiting)


class Ranking:
    """The nodes by what one slice of a profile, or a demand of any other sort, would cost on each.

    It lasts from plan to plan.
    """

    def __init__(self, subject: str | Demand) -> None:
        self._cost = least_cost(subject) if isinstance(subject, str) else None
        request, self._wish = ((), None) if isinstance(subject, str) else subject
        self._wanted = dict(request)
        self._judged: list[Gpus | None] = []
        self._costs: list[int] = []
        self._nodes: dict[int, int] = {}
        self.changed: list[Site] = []

    def adopt(self, sites: Sequence[Site]) -> "Ranking":
        """Takes over the sites of a new plan. Only those that differ are judged again."""
        if len(sites) != len(self._judged):
            self._judged, self._costs = [None] * len(sites), [IMPOSSIBLE] * len(sites)
            self._nodes = {IMPOSSIBLE: (1 << len(sites)) - 1}
        self.changed = [
            s for s, old in zip(sites, self._judged, strict=True) if s.spaces is not old
        ]
        return self

    def refresh(self) -> "Ranking":
        cost, nodes = self._cost, self._nodes
        for site in self.changed:
            position, spaces = site.position, site.spaces
            if spaces is self._judged[position]:
                continue
            old = self._costs[position]
            if cost:
                new = min(map(cost, spaces.values())) if spaces else IMPOSSIBLE
            else:
                choice = choice_on(site, self._wanted, spaces, self._wish)
                new = min(choice.fit.cost, IMPOSSIBLE - 1) if choice else IMPOSSIBLE
            self._judged[position], self._costs[position] = spaces, new
            if new != old:
                nodes[new] = nodes.get(new, 0) | 1 << position
                nodes[old] ^= 1 << position
                if not nodes[old]:
                    del nodes[old]
        self.changed = []
        return self

    @property
    def without_room(self) -> int:
        return self._nodes.get(IMPOSSIBLE, 0)

    def best_first(self, nodes: int) -> Iterator[int]:
        for cost in sorted(self._nodes):
            if found := self._nodes[cost] & nodes:
                yield from members(found)


class Board:
    def __init__(
        self, sites: Sequence[Site], filters: Filters, rankings: Callable[[str | Demand], Ranking]
    ) -> None:
        self.sites = sites
        self.filters = filters
        self.by_name = {site.name: site for site in sites}
        available = set_of([not site.survey.outage for site in sites])
        self.rehearsals = available & set_of([site.survey.dry_run for site in sites])
        """The nodes under a dry run."""
        self.live = available & ~self.rehearsals
        """The nodes where the plan is carried out."""
        self.ordered = self.live & set_of([site.survey.policy.spec.ordered for site in sites])
        self._indebted = set_of([bool(site.debt) for site in sites])
        self.delicate = self._indebted | set_of([bool(site.survey.failures) for site in sites])
        """The nodes with a debt or a failing GPU, which only plain best fit takes into account."""
        self._rankings = Memo[str | Demand, Ranking](lambda what: rankings(what).adopt(sites))
        self.shared_kinds = frozenset[str]().union(*{site.pool.kinds for site in sites})
        self._too_tight: dict[frozenset[tuple[str, int]], int] = {}
        """By request, the nodes that have room for each of its slices but not for all."""

    def live_nodes_for(self, pod: Pod) -> int:
        """Where the scheduler's filters allow it, and the plan is carried out."""
        return self.filters.allowed(pod) & self.live

    def is_in_line(self, pod: Pod) -> bool:
        """Whether it may run under an ordered policy."""
        return bool(self.ordered and self.filters.suitable(pod) & self.ordered)

    def turn_of(self, pod: Pod) -> Rank:
        """Its rank among the pods that it is served with."""
        return rank_in_line(pod) if self.is_in_line(pod) else rank(pod)

    def is_only_slices(self, wanted: Mapping[str, int]) -> bool:
        return WHOLE.profile not in wanted and self.shared_kinds.isdisjoint(wanted)

    def is_repackable(self, pod: Pod) -> bool:
        """Whether any place with its slices will do, whatever the other waiting pods get."""
        return (
            not pod.memory_request
            and self.is_only_slices(pod.slices)
            and self.filters.is_independent(pod)
        )

    def best(self, pod: Pod, nodes: int) -> Choice | None:
        """Its cheapest place on any of `nodes`."""
        wanted, wish = pod.slices, pod.memory_request
        if not wish and self.shared_kinds.isdisjoint(wanted):
            choice = self._best_unshared(wanted, nodes)
        else:
            ranking = self._rankings[demand_of(pod)].refresh()
            sites = (self.sites[at] for at in ranking.best_first(nodes & ~ranking.without_room))
            choice = next((choice_on(site, wanted, site.spaces, wish) for site in sites), None)
        return well_connected(choice, wish) if choice and WHOLE.profile in wanted else choice

    def _best_unshared(self, wanted: Mapping[str, int], nodes: int) -> Choice | None:
        for profile in wanted:
            nodes &= ~self._rankings[profile].refresh().without_room
        if not nodes & self._indebted:
            return self._best(wanted, nodes)
        sites = (self.sites[position] for position in members(nodes & self._indebted))
        indebted = [site for site in sites if not site.debt.keys().isdisjoint(wanted)]
        choice = self._best(wanted, nodes & ~nodes_of(indebted))
        if choice and choice.fit.cost < TROUBLED:
            return choice
        with_spares = filter(None, (choice_on(site, wanted, site.spaces) for site in indebted))
        choices = filter(None, (choice, *islice(with_spares, NODES_COMPARED)))
        return min(choices, key=lambda choice: choice.fit.cost, default=None)

    def _best(self, wanted: Mapping[str, int], nodes: int) -> Choice | None:
        if nodes and sum(wanted.values()) == 1:
            (profile,) = wanted
            site = self.sites[next(self._rankings[profile].best_first(nodes))]
            found = best_slice(site.spaces, profile)
            return found and Choice(site, found)
        key = frozenset(wanted.items())
        nodes &= ~self._too_tight.get(key, 0)
        if not nodes:
            return None
        largest = largest_profile(wanted)
        choices = []
        for choice in islice(self._fits(wanted, key, largest, nodes), NODES_COMPARED):
            if choice.fit.cost < DESTROYED:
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

    def cheapest_first(self, profile: str, nodes: int) -> Iterator[Site]:
        """Those of the nodes that have room for one such slice."""
        ranking = self._rankings[profile].refresh()
        return (self.sites[at] for at in ranking.best_first(nodes & ~ranking.without_room))

    def with_room(self, profiles: Iterable[str], most: int) -> list[int]:
        """The first few live nodes that have room for any of these profiles."""
        nodes = 0
        for profile in profiles:
            nodes |= self.live & ~self._rankings[profile].refresh().without_room
        return list(islice(members(nodes & ~self.delicate), most))

    def place(
        self, pod: Pod, site: Site, slices: Sequence[Slice], portions: Sequence[ShareGrant] = ()
    ) -> None:
        """`slices` include the spares that the node needs."""
        self.filters.assume(pod, site.position)
        if site.debt:
            paid = {site.pool.device(piece).kind for piece in slices}
            site.debt = {p: count for p, count in site.debt.items() if p not in paid}
        if portions:
            site.pool = site.pool.with_grants(portions)
        self._set(site, taking(site.spaces, slices))

    def rearrange(self, site: Site, spaces: Gpus) -> None:
        """Unlike `place`, this may make room."""
        self._set(site, spaces)
        self._too_tight = {k: nodes & ~(1 << site.position) for k, nodes in self._too_tight.items()}

    def _set(self, site: Site, spaces: Gpus) -> None:
        site.spaces = spaces
        for ranking in self._rankings.values():
            ranking.changed.append(site)
