"""Whether the replacements of moved pods would all find a place."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice, permutations

from reslice.model.pods import Pod
from reslice.model.selectors import NodeTerm, Requirement
from reslice.planning.bitsets import NodeMask
from reslice.planning.decisions import Placement
from reslice.planning.demand import Demand, Entry, demand_for
from reslice.planning.demand.pods import entry_of
from reslice.planning.filters import Filters
from reslice.planning.gpus.fitting import compute_of
from reslice.planning.gpus.gpuinfo import TROUBLED
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.preemption.clearing import Steps
from reslice.planning.scoring import Nodes
from reslice.planning.sharing.requests import wanted_by
from reslice.planning.snapshot import Pods
from reslice.planning.state import CycleState

ORDERS_TRIED = 6

_OBJECTS_PER_STEP = 50


class Mover:
    def __init__(self, state: CycleState, nodes: Nodes, among: NodeMask) -> None:
        """Replacements may go to those of `nodes` that are `among`."""
        self._state, self._nodes, self._among = state, nodes, among
        self._shared = state.snapshot.shared_resources

    def has_room(self, victim: Pod) -> bool:
        """A first check, of one pod and of the GPUs alone."""
        if not victim.memory_request and not self._nodes.with_room(self._demand_of(victim)):
            return False
        entry = self._replacement(victim)
        return bool(self._nodes.best(entry, self._state.filters.suitable(entry.pod) & self._among))

    def all_fit(
        self,
        pod: Pod,
        held: NodeInfo,
        victims: Collection[Pod],
        moved: Collection[Pod],
        steps: Steps,
    ) -> bool:
        """`held` is the victims' node with the pod's hold. No victim's slice counts as free."""
        largest_first = sorted(moved, key=lambda victim: (-compute_of(victim.slices), victim.key))
        for order in islice(permutations(map(self._replacement, largest_first)), ORDERS_TRIED):
            if self._fit_in_order(order, held, None, steps):
                filters = self._filters_after(pod, held, victims, order, steps)
                return self._fit_in_order(order, held, filters, steps)
        return False

    def _fit_in_order(
        self, entries: Sequence[Entry], held: NodeInfo, filters: Filters | None, steps: Steps
    ) -> bool:
        """Tries each where the planner would put it. Without `filters`, other pods do not count."""
        trial = self._nodes.fork()
        trial.put(held)
        for entry in entries:
            steps.left -= 5
            allowed = (filters.allowed if filters else self._state.filters.suitable)(entry.pod)
            choice = trial.best(entry, allowed & self._among)
            if not choice or choice.cost >= TROUBLED:
                return False
            if filters:
                filters.assume(entry.pod, choice.node.position)
            trial.put(choice.node.assume(choice.slices, choice.grants))
        return True

    def _demand_of(self, victim: Pod) -> Demand:
        return demand_for(wanted_by(victim, self._shared))

    def _replacement(self, victim: Pod) -> Entry:
        pod = replace(
            victim,
            node=None,
            slices=wanted_by(victim, self._shared),
            constraints=replace(victim.constraints, node_affinity=_unpinned(victim)),
            assignment=None,
        )
        return entry_of(pod, self._nodes.demand_of(pod), is_ordered=False)

    def _filters_after(
        self,
        pod: Pod,
        node: NodeInfo,
        victims: Collection[Pod],
        replacements: Sequence[Entry],
        steps: Steps,
    ) -> Filters:
        """Those of the plan would count a victim against its own replacement's spread."""
        state, nodes, gone = self._state, self._nodes, {victim.uid for victim in victims}
        steps.left -= (len(state.pods) + 10 * len(nodes)) // _OBJECTS_PER_STEP
        candidates = [other.observed.node for other in nodes]
        spare = [other.observed.unrequested for other in nodes]
        freed = spare[node.position] = Counter(spare[node.position])
        for victim in victims:
            freed.update(victim.requests)
        staying = tuple([other for other in state.pods.bound[node.name] if other.uid not in gone])
        snapshot = replace(state.snapshot, pods=Pods({**state.pods.bound, node.name: staying}, ()))
        waiting = [*state.waiting, *(entry.pod for entry in replacements)]
        filters = Filters(snapshot, candidates, spare, waiting, state.filters)
        filters.assume(pod, node.position)
        for outcome in state.outcomes.values():
            if isinstance(outcome, Placement):
                filters.assume(outcome.pod, nodes[outcome.node].position)
        return filters


def _unpinned(pod: Pod) -> tuple[NodeTerm, ...] | None:
    """The planner has tied a request by memory to its node, but not its replacement."""
    terms = pod.constraints.node_affinity
    if not (terms and pod.assignment):
        return terms
    pin = (Requirement("metadata.name", "In", (pod.assignment.node,)),)
    terms = tuple(t._replace(fields=t.fields[:-1]) if t.fields[-1:] == pin else t for t in terms)
    return None if terms == (NodeTerm((), ()),) else terms
