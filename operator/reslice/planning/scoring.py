"""Finds an entry's cheapest place in the cluster."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import NamedTuple, Self

from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE
from reslice.model.pods import Pod
from reslice.model.requests import ANY_GPU
from reslice.planning.bitsets import NodeMask, union
from reslice.planning.demand import Demand, Entry, demand_for
from reslice.planning.gpus.fitting import Fit, best_slice, fit, largest_profile
from reslice.planning.gpus.gpuinfo import DESTROYED, IMPOSSIBLE, TROUBLED, GpuInfo, least_cost
from reslice.planning.index import Groupings, NodeIndex, mask_of
from reslice.planning.nodes.choices import (
    PASSING_LOCKS,
    Choice,
    choice_on,
    emptied_gpu,
    well_connected,
)
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.sharing.grants import ShareCosts, gpu_models, request_class
from reslice.planning.sharing.pools import SharePool

NODES_COMPARED = 4
"""For a pod with several slices, when each node so far would have to destroy idle ones."""
SIZE_BITS = 4
"""Requests for time slices share an index if their MiB agree in so many leading bits."""


class Nodes(NodeIndex):
    """The managed nodes, with what a place would cost on each."""

    def __init__(
        self, nodes: Iterable[NodeInfo], positions: Mapping[str, int], groupings: Groupings
    ) -> None:
        super().__init__(nodes, positions, groupings)
        self.live = 0
        """The nodes where the plan is carried out."""
        self.dry_run = self.ordered = self.auto = self._indebted = 0
        self.served = 0
        """The nodes whose devices our agent hands to the kubelet."""
        self.dra = 0
        self.best_fit_only = 0
        """The nodes with a debt or a failing GPU, which only plain best fit takes into account."""
        self.shared_kinds: frozenset[str] = frozenset()
        """The resources that some node offers in shares."""
        self._units: frozenset[tuple[str, int]] = frozenset()
        for traits, group in self.by(_traits).items():
            self.live |= group if traits.is_available and not traits.is_dry_run else 0
            self.dry_run |= group if traits.is_available and traits.is_dry_run else 0
            self.ordered |= group if traits.is_ordered else 0
            self.auto |= group if traits.is_auto else 0
            self.served |= group if traits.is_served else 0
            self.dra |= group if traits.is_dra else 0
            self._indebted |= group if traits.is_indebted else 0
            self.best_fit_only |= group if traits.is_indebted or traits.is_failing else 0
            self.shared_kinds |= traits.shared_kinds
            self._units |= traits.units
        self.ordered &= self.live
        self._with_room: dict[Demand, int] = {}
        self._too_tight: dict[Demand, int] = {}
        """The nodes that seemed to have room, but were found not to."""
        self._without_room: set[Demand] = set()
        """Filling nodes changes nothing for those, so their groupings need not follow it."""

    def put(self, node: NodeInfo, *, makes_room: bool = False) -> None:
        super().put(node)
        self._with_room.clear()
        if makes_room:
            self._too_tight.clear()
            self._without_room.clear()

    def revert(self, mark: int) -> None:
        if mark < self.mark:
            super().revert(mark)
            self._with_room, self._too_tight, self._without_room = {}, {}, set()

    def fork(self, groupings: Groupings | None = None) -> Self:
        other = super().fork(groupings)
        other._with_room, other._too_tight, other._without_room = {}, {}, set()
        return other

    @cached_property
    def models(self) -> frozenset[Gpu]:
        return frozenset[Gpu]().union(*self.by(_models))

    @cached_property
    def profiles(self) -> frozenset[str]:
        return frozenset[str]().union(*self.by(_profiles))

    @property
    def request_classes_by(self) -> Hashable:
        """All that `demand_of` depends on."""
        return self.models, self.shared_kinds, self._units

    def demand_of(self, pod: Pod) -> Demand:
        if request := pod.memory_request:
            request = request_class(request, self.models, self.shared_kinds, self._units)
        return demand_for(pod.slices, request or pod.selection)

    def is_only_slices(self, demand: Demand) -> bool:
        return WHOLE.profile not in demand.wanted and self.shared_kinds.isdisjoint(demand.wanted)

    def with_room(self, demand: Demand) -> NodeMask:
        """Returns the nodes that may have room. It is exact for a single slice."""
        nodes = 0 if demand in self._without_room else self._with_room.get(demand)
        if nodes is None:
            nodes = self._with_room[demand] = self._may_have_room(demand)
            if not nodes:
                self._without_room.add(demand)
        return nodes

    def with_room_for(self, demand: Demand, times: int) -> NodeMask:
        """Returns the nodes that may have room for so many entries with that demand."""
        nodes = self.with_room(demand)
        if times > 1 and self.shared_kinds.isdisjoint(demand.wanted):
            for profile, count in demand.wanted.items():
                nodes &= _at_least(self.by(_open_placements, profile), count * times)
        return nodes

    def large_enough_for(self, demand: Demand, times: int) -> NodeMask:
        """Returns the same, for the nodes as they would be without any pod."""
        nodes = self.live | self.dry_run
        for profile in demand.wanted.keys() - self.shared_kinds:
            count = demand.wanted[profile] * times
            nodes &= _at_least(self.by(_placements_when_empty, profile), count)
        return nodes

    def cheapest_first(self, profile: str, nodes: NodeMask) -> Iterator[NodeInfo]:
        """Yields those of `nodes` that have room for one such slice."""
        nodes &= ~self.by(_cost_of_slice, profile).get(IMPOSSIBLE, 0)
        return self.ascending(nodes, _cost_of_slice, profile)

    def best(self, entry: Entry, nodes: NodeMask) -> Choice | None:
        """Returns the entry's cheapest place on any of `nodes`."""
        demand, request = entry.demand, entry.pod.restriction
        if not (nodes := nodes & self.with_room(demand)):
            return None
        if self._is_plain(demand):
            choice = self._best_with_spares(entry, nodes)
        else:
            node = self._cheapest_node(demand, nodes)
            choice = node and choice_on(node, entry.pod.slices, request)
        if choice and WHOLE.profile in demand.wanted:
            return well_connected(choice, request)
        return choice

    def _is_plain(self, demand: Demand) -> bool:
        """Whether it wants only devices of its own, on whichever GPU."""
        return not demand.restriction and self.shared_kinds.isdisjoint(demand.wanted)

    def _indexed(self, demand: Demand) -> Demand:
        """Returns the demand under which the nodes' costs for this one are looked up."""
        has_time_slices = any((kind, 0) in self._units for kind in demand.wanted)
        return _rounded_down(demand) if has_time_slices else demand

    def _by_cost(self, demand: Demand) -> Mapping[int, NodeMask]:
        return self.by_answer(_costs_on, _sole_kind(demand), demand)

    def _cheapest_node(self, demand: Demand, nodes: NodeMask) -> NodeInfo | None:
        """The index gives a lower bound on each node's cost, so the search ends once one is met."""
        indexed = self._indexed(demand)
        best: tuple[int, int] | None = None
        for bound, group in sorted(self._by_cost(indexed).items()):
            for node in self.among(group & nodes):
                if best and best < (bound, node.position):
                    return self.at(best[1])
                cost = bound if indexed is demand else cost_of_demand(node, demand)
                if cost == IMPOSSIBLE:
                    self._rule_out(demand, node)
                elif not best or (cost, node.position) < best:
                    best = cost, node.position
        return self.at(best[1]) if best else None

    def _rule_out(self, demand: Demand, node: NodeInfo) -> None:
        self._too_tight[demand] = self._too_tight.get(demand, 0) | 1 << node.position
        self._with_room.pop(demand, None)

    def _may_have_room(self, demand: Demand) -> NodeMask:
        nodes = self.live | self.dry_run
        if not self._is_plain(demand):
            full = self._by_cost(self._indexed(demand)).get(IMPOSSIBLE, 0)
            return nodes & ~full & ~self._too_tight.get(demand, 0)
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

    def _best_with_spares(self, entry: Entry, nodes: NodeMask) -> Choice | None:
        """A node where spares would have to be carved too comes last but for troubled ones."""
        if not nodes & self._indebted:
            return self._best(entry.demand, nodes)
        wanted = entry.pod.slices
        indebted = [n for n in self.among(nodes & self._indebted) if n.debt.keys() & wanted.keys()]
        choice = self._best(entry.demand, nodes & ~mask_of(indebted))
        if choice and choice.cost < TROUBLED:
            return choice
        with_spares = filter(None, (choice_on(node, wanted) for node in indebted))
        return cheapest([choice, *islice(with_spares, NODES_COMPARED)])

    def _best(self, demand: Demand, nodes: NodeMask) -> Choice | None:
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

    def _fits(self, demand: Demand, nodes: NodeMask) -> Iterator[Choice]:
        for node in self.ascending(nodes, _cost_of_slice, largest_profile(demand.wanted)):
            if found := node.recall(_fit_on, demand):
                yield Choice(node, *found)
            else:
                self._rule_out(demand, node)


def cheapest(choices: Iterable[Choice | None]) -> Choice | None:
    return min(filter(None, choices), key=lambda choice: choice.cost, default=None)


class _Traits(NamedTuple):
    is_available: bool
    is_dry_run: bool
    is_ordered: bool
    is_auto: bool
    is_served: bool
    is_dra: bool
    is_indebted: bool
    is_failing: bool
    shared_kinds: frozenset[str]
    units: frozenset[tuple[str, int]]


def _traits(node: NodeInfo) -> _Traits:
    observed, policy = node.observed, node.observed.policy.spec
    return _Traits(
        not observed.outage,
        policy.dry_run,
        policy.ordered,
        bool(observed.auto_gpus),
        observed.is_served,
        observed.is_dra,
        bool(node.debt),
        bool(observed.failures),
        node.pool.kinds,
        node.pool.units,
    )


def _fit_on(node: NodeInfo, demand: Demand) -> Fit | None:
    return fit(node.gpus, demand.wanted)


def _profiles(node: NodeInfo) -> frozenset[str]:
    return node.observed.profiles


def _models(node: NodeInfo) -> frozenset[Gpu]:
    return gpu_models([node.observed.node])


def _cost_of_slice(node: NodeInfo, profile: str) -> int:
    if profile not in node.observed.profiles and profile != WHOLE.profile:
        return IMPOSSIBLE
    return min(map(least_cost(profile), node.gpus.values()), default=IMPOSSIBLE)


def cost_of_demand(node: NodeInfo, demand: Demand) -> int:
    """Returns the cost of `choice_on`, or IMPOSSIBLE."""
    return _costs_on(node, _sole_kind(demand))(demand)


def _sole_kind(demand: Demand) -> str | None:
    """Returns the kind of a demand that wants only one, on whichever GPU."""
    request = demand.memory_request
    is_simple = len(demand.wanted) == 1 and (not request or request.gpus is ANY_GPU)
    return next(iter(demand.wanted)) if is_simple and not demand.selection else None


def _costs_on(node: NodeInfo, kind: str | None) -> Callable[[Demand], int]:
    if kind in node.pool.kinds and not node.debt:
        return _costs_in_state(tuple(node.gpus.items()), node.pool)
    return partial(_cost_of_choice, node)


def _cost_of_choice(node: NodeInfo, demand: Demand) -> int:
    choice = choice_on(node, demand.wanted, demand.restriction)
    return min(choice.cost, IMPOSSIBLE - 1) if choice else IMPOSSIBLE


@lru_cache(maxsize=8192)
def _costs_in_state(
    gpus: tuple[tuple[int, GpuInfo], ...], pool: SharePool
) -> Callable[[Demand], int]:
    """Gives all nodes in the same state one function, which remembers its last answers."""
    costs = ShareCosts(dict(gpus), pool)

    @lru_cache(maxsize=8)
    def cost_of(demand: Demand) -> int:
        ((kind, count),) = demand.wanted.items()
        cost = costs.of(kind, count, demand.memory_request)
        return IMPOSSIBLE if cost is None else min(cost, IMPOSSIBLE - 1)

    return cost_of


@lru_cache(maxsize=1 << 14)
def _rounded_down(demand: Demand) -> Demand:
    """Returns a demand that fits wherever this one does, and stands for many like it.

    On time slices each MiB can make a difference, and an index for each size would cost the
    number of sizes times that of nodes.
    """
    request = demand.memory_request
    if not (request and (container := request.for_one_device) and container.shares == 1):
        return demand
    dropped_bits = max(container.memory_mib.bit_length() - SIZE_BITS, 0)
    mib = container.memory_mib >> dropped_bits << dropped_bits
    containers = (container.model_copy(update={"memory_mib": mib}),)
    return demand_for(demand.wanted, request.model_copy(update={"containers": containers}))


def _open_placements(node: NodeInfo, profile: str) -> int:
    return sum([len(gpu.options[profile]) for gpu in node.gpus.values()])


def _placements_when_empty(node: NodeInfo, profile: str) -> int:
    return sum([len(_as_new(gpu).options[profile]) for gpu in node.observed.gpus.values()])


@lru_cache(maxsize=1 << 15)
def _as_new(gpu: GpuInfo) -> GpuInfo:
    empty = emptied_gpu(gpu)
    return empty.unlocked if gpu.traits.lock in PASSING_LOCKS else empty


def _free_compute(node: NodeInfo) -> int:
    return sum([gpu.free_compute for gpu in node.gpus.values()])


def _at_least(groups: Mapping[int, int], least: int) -> NodeMask:
    return union([nodes for amount, nodes in groups.items() if amount >= least])
