"""Finds an entry's cheapest place in the cluster."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Self

from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE
from reslice.model.pods import Pod
from reslice.planning.bitsets import union
from reslice.planning.demand import Demand, Entry, demand_for
from reslice.planning.gpus.fitting import best_slice, fit, largest_profile
from reslice.planning.gpus.gpuinfo import DESTROYED, IMPOSSIBLE, TROUBLED, least_cost
from reslice.planning.index import Groupings, NodeIndex, set_of
from reslice.planning.nodes.choices import Choice, choice_on, well_connected
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.sharing.grants import gpu_models, request_class

NODES_COMPARED = 4
"""For a pod with several slices, when each node so far would have to destroy idle ones."""


class Nodes(NodeIndex):
    """The managed nodes, with what a place would cost on each."""

    def __init__(
        self, nodes: Iterable[NodeInfo], positions: Mapping[str, int], groupings: Groupings
    ) -> None:
        super().__init__(nodes, positions, groupings)
        self.live = 0
        """The nodes where the plan is carried out."""
        self.dry_run = self.ordered = self.auto = self._indebted = 0
        self.delicate = 0
        """The nodes with a debt or a failing GPU, which only plain best fit takes into account."""
        self.shared_kinds: frozenset[str] = frozenset()
        """The resources that some node offers in shares."""
        for traits, group in self.by(_traits).items():
            self.live |= group if traits.is_available and not traits.is_dry_run else 0
            self.dry_run |= group if traits.is_available and traits.is_dry_run else 0
            self.ordered |= group if traits.is_ordered else 0
            self.auto |= group if traits.is_auto else 0
            self._indebted |= group if traits.is_indebted else 0
            self.delicate |= group if traits.is_indebted or traits.is_failing else 0
            self.shared_kinds |= traits.shared_kinds
        self.ordered &= self.live
        self._with_room: dict[Demand, int] = {}
        self._too_tight: dict[Demand, int] = {}
        """The nodes that seemed to have room, but were found not to."""

    def put(self, node: NodeInfo, *, makes_room: bool = False) -> None:
        super().put(node)
        self._with_room.clear()
        if makes_room:
            self._too_tight.clear()

    def fork(self, groupings: Groupings | None = None) -> Self:
        other = super().fork(groupings)
        other._with_room, other._too_tight = {}, {}
        return other

    @cached_property
    def models(self) -> frozenset[Gpu]:
        return frozenset[Gpu]().union(*self.by(_models))

    def demand_of(self, pod: Pod) -> Demand:
        request = pod.memory_request
        return demand_for(
            pod.slices, request and request_class(request, self.models, self.shared_kinds)
        )

    def is_only_slices(self, demand: Demand) -> bool:
        return WHOLE.profile not in demand.wanted and self.shared_kinds.isdisjoint(demand.wanted)

    def with_room(self, demand: Demand) -> int:
        """Returns the nodes that may have room. It is exact for a single slice, and for shares."""
        nodes = self._with_room.get(demand)
        if nodes is None:
            nodes = self._with_room[demand] = self._may_have_room(demand)
        return nodes

    def cheapest_first(self, profile: str, nodes: int) -> Iterator[NodeInfo]:
        """Yields those of `nodes` that have room for one such slice."""
        nodes &= ~self.by(_cost_of_slice, profile).get(IMPOSSIBLE, 0)
        return self.ascending(nodes, _cost_of_slice, profile)

    def best(self, entry: Entry, nodes: int) -> Choice | None:
        """Returns the entry's cheapest place on any of `nodes`."""
        demand, request = entry.demand, entry.pod.memory_request
        if not (nodes := nodes & self.with_room(demand)):
            return None
        if self._is_plain(demand):
            choice = self._best_with_spares(entry, nodes)
        else:
            node = next(self.ascending(nodes, _cost_of_demand, demand))
            choice = choice_on(node, entry.pod.slices, request)
        if choice and WHOLE.profile in demand.wanted:
            return well_connected(choice, request)
        return choice

    def _is_plain(self, demand: Demand) -> bool:
        """Whether it wants only devices of its own, on whichever GPU."""
        return not demand.memory_request and self.shared_kinds.isdisjoint(demand.wanted)

    def _may_have_room(self, demand: Demand) -> int:
        nodes = self.live | self.dry_run
        if not self._is_plain(demand):
            return nodes & ~self.by(_cost_of_demand, demand).get(IMPOSSIBLE, 0)
        for profile in demand.wanted:
            if not (nodes := nodes & ~self.by(_cost_of_slice, profile).get(IMPOSSIBLE, 0)):
                return 0
        if demand.count > 1:
            for profile, count in demand.wanted.items():
                if count > 1:
                    nodes &= _at_least(self.by(_open_placements, profile), count)
            if nodes and WHOLE.profile not in demand.wanted:
                nodes &= _at_least(self.by(_free_compute), demand.compute)
        return nodes & ~self._too_tight.get(demand, 0)

    def _best_with_spares(self, entry: Entry, nodes: int) -> Choice | None:
        """A node where spares would have to be carved too comes last but for troubled ones."""
        if not nodes & self._indebted:
            return self._best(entry.demand, nodes)
        wanted = entry.pod.slices
        indebted = [n for n in self.among(nodes & self._indebted) if n.debt.keys() & wanted.keys()]
        choice = self._best(entry.demand, nodes & ~set_of(indebted))
        if choice and choice.cost < TROUBLED:
            return choice
        with_spares = filter(None, (choice_on(node, wanted) for node in indebted))
        return cheapest([choice, *islice(with_spares, NODES_COMPARED)])

    def _best(self, demand: Demand, nodes: int) -> Choice | None:
        if nodes and demand.count == 1:
            (profile,) = demand.wanted
            node = next(self.ascending(nodes, _cost_of_slice, profile))
            found = best_slice(node.gpus, profile)
            return found and Choice(node, *found)
        choices = []
        for choice in islice(self._fits(demand, nodes), NODES_COMPARED):
            if choice.cost < DESTROYED:
                return choice
            choices.append(choice)
        return cheapest(choices)

    def _fits(self, demand: Demand, nodes: int) -> Iterator[Choice]:
        for node in self.ascending(nodes, _cost_of_slice, largest_profile(demand.wanted)):
            if found := fit(node.gpus, demand.wanted):
                yield Choice(node, *found)
            else:
                self._too_tight[demand] = self._too_tight.get(demand, 0) | 1 << node.position
                self._with_room.pop(demand, None)


def cheapest(choices: Iterable[Choice | None]) -> Choice | None:
    return min(filter(None, choices), key=lambda choice: choice.cost, default=None)


class _Traits(NamedTuple):
    is_available: bool
    is_dry_run: bool
    is_ordered: bool
    is_auto: bool
    is_indebted: bool
    is_failing: bool
    shared_kinds: frozenset[str]


def _traits(node: NodeInfo) -> _Traits:
    observed, policy = node.observed, node.observed.policy.spec
    return _Traits(
        not observed.outage,
        policy.dry_run,
        policy.ordered,
        bool(observed.auto_gpus),
        bool(node.debt),
        bool(observed.failures),
        node.pool.kinds,
    )


def _models(node: NodeInfo) -> frozenset[Gpu]:
    return gpu_models([node.observed.node])


def _cost_of_slice(node: NodeInfo, profile: str) -> int:
    return min(map(least_cost(profile), node.gpus.values()), default=IMPOSSIBLE)


def _cost_of_demand(node: NodeInfo, demand: Demand) -> int:
    choice = choice_on(node, demand.wanted, demand.memory_request)
    return min(choice.cost, IMPOSSIBLE - 1) if choice else IMPOSSIBLE


def _open_placements(node: NodeInfo, profile: str) -> int:
    return sum([len(gpu.options[profile]) for gpu in node.gpus.values()])


def _free_compute(node: NodeInfo) -> int:
    return sum([gpu.free_compute for gpu in node.gpus.values()])


def _at_least(groups: Mapping[int, int], least: int) -> int:
    return union([nodes for amount, nodes in groups.items() if amount >= least])
