"""What one plan passes to the next to save time. It never changes a plan's result."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from reslice.model.budgets import Budget
from reslice.model.neighbours import Neighbours
from reslice.model.neighbours.karpenter import is_initializing
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import Policy
from reslice.planning.decisions import Waiting
from reslice.planning.demand import Entry
from reslice.planning.demand.claims import Claims
from reslice.planning.demand.gangs import GangCache, Gangs
from reslice.planning.demand.pods import NONE_PENDING, PendingPods, entry_of
from reslice.planning.demand.queue import Queue
from reslice.planning.filters import Filters
from reslice.planning.filters.changes import changed_keys, changes
from reslice.planning.gpus.reports import Rulebook
from reslice.planning.index import Groupings
from reslice.planning.nodes.budgets import BudgetIndex
from reslice.planning.nodes.gpus import NodeInputs
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import Observed, observe
from reslice.planning.nodes.ownership import UNMANAGED, claimants, indexed
from reslice.planning.scoring import Nodes
from reslice.planning.sharing.policies import SharingIndex
from reslice.planning.snapshot import Snapshot

_LEAST_TURNOVER = 256


class _Seen(NamedTuple):
    node: Node
    observed: Observed | None
    """None if no policy of either kind selects the node."""


class PlanCache:
    """Each method makes one input of a plan, and does the work again only for what has changed."""

    def __init__(self) -> None:
        self.sharing_index = SharingIndex(())
        self.for_reasons = Groupings()
        """An explanation may be worked out in another thread, while the next plan is made."""
        self._groupings = Groupings()
        self._turnover = 0
        """How many nodes were observed anew since unused groupings were last dropped."""
        self._policies: tuple[Policy, ...] = ()
        self._policy_index = indexed(())
        self._rulebook = Rulebook(None)
        self._budgets: Sequence[Budget] = ()
        self._budget_index = BudgetIndex()
        self._seen: dict[str, _Seen] = {}
        self._expiring: dict[str, float] = {}
        """By name, the nodes that the passing of time alone will change."""
        self._api_nodes: Sequence[Node] = ()
        self._bound: Mapping[str, tuple[Pod, ...]] = {}
        self._now = -math.inf
        self._infos: list[NodeInfo] = []
        self._candidates: list[Node] = []
        self._spare: list[Mapping[str, int]] = []
        self._positions: dict[str, int] = {}
        self._pending, self._claims = NONE_PENDING, Claims()
        self._neighbours, self._gangs = Neighbours(), GangCache()
        self._launched_for: Mapping[str, frozenset[str]] = {}
        self._filters: Filters | None = None
        self._queue = Queue()
        self._waiting: Sequence[Pod] = ()
        self._by_memory = 0
        """How many of those ask by memory."""
        self._depends_on: object = None

    def pending(
        self, snapshot: Snapshot, unbound: Sequence[Pod]
    ) -> tuple[PendingPods, list[Waiting]]:
        """Also returns the pods for whose claims nothing can be carved."""
        unbound, not_served = self._claims.as_demand(snapshot.dra, snapshot.nodes, unbound)
        self._pending = self._pending.updated(unbound, snapshot.shared_resources)
        return self._pending, not_served

    def gangs(
        self, snapshot: Snapshot, pending: Iterable[Pod], bound: Mapping[str, tuple[Pod, ...]]
    ) -> Gangs:
        members, shared = [pod for pod in pending if pod.groups], snapshot.shared_resources
        return self._gangs.gangs(
            self._neighbours_in(snapshot), members, bound, shared, snapshot.now
        )

    def _neighbours_in(self, snapshot: Snapshot) -> Neighbours:
        known = self._neighbours
        if snapshot.neighbours is not known.objects or not known.is_valid_at(snapshot.now):
            self._neighbours = Neighbours(snapshot.neighbours, snapshot.now)
        return self._neighbours

    def nodes(self, snapshot: Snapshot, bound: Mapping[str, tuple[Pod, ...]]) -> Nodes:
        """Returns the managed nodes, in the order of their names."""
        changed = self._observe(snapshot, bound)
        seen, infos, positions = self._seen, self._infos, self._positions
        if changed is None or any((n in positions) != bool(seen[n].observed) for n in changed):
            managed = [observed for name in sorted(seen) if (observed := seen[name].observed)]
            self._infos = [NodeInfo.of(observed, at) for at, observed in enumerate(managed)]
            self._candidates = [observed.node for observed in managed]
            self._spare = [observed.unrequested for observed in managed]
            self._positions = {info.name: info.position for info in self._infos}
        else:
            for name in changed:
                if observed := seen[name].observed:
                    at = positions[name]
                    infos[at] = NodeInfo.of(observed, at)
                    self._candidates[at], self._spare[at] = observed.node, observed.unrequested
        self._drop_unused_groupings(len(seen if changed is None else changed))
        return Nodes(self._infos, self._positions, self._groupings)

    def filters(self, snapshot: Snapshot, waiting: Sequence[Pod]) -> Filters:
        candidates, spare = self._candidates.copy(), self._spare.copy()
        self._filters = Filters(snapshot, candidates, spare, waiting, self._filters)
        return self._filters

    def queue(self, waiting: Sequence[Pod], nodes: Nodes, filters: Filters) -> Queue:
        def entry(pod: Pod) -> Entry:
            is_ordered = bool(nodes.ordered and filters.suitable(pod) & nodes.ordered)
            return entry_of(pod, nodes.demand_of(pod), is_ordered)

        queue, (removed, added) = self._queue, changes(self._waiting, waiting)
        self._by_memory += _by_memory(added) - _by_memory(removed)
        queue = queue.updated([pod.uid for pod in removed], list(map(entry, added)))
        # An entry's strategy and demand also depend on the nodes.
        depends_on = nodes.ordered and (nodes.ordered, filters.candidates)
        classes_by = self._by_memory and nodes.request_classes_by
        if (depends_on, classes_by) != self._depends_on and len(added) < len(queue):
            stale = [new for old in queue.in_turn if (new := entry(old.pod)) != old]
            queue = queue.updated([new.key for new in stale], stale)
        self._queue, self._waiting, self._depends_on = queue, waiting, (depends_on, classes_by)
        return queue

    def _drop_unused_groupings(self, changed: int) -> None:
        """Each keeps alive the nodes that it judged last, with their pods: an old cluster's worth.

        Once that many nodes have changed, it would have had to judge most of them again anyway.
        """
        self._turnover += changed
        if self._turnover >= max(len(self._seen), _LEAST_TURNOVER):
            self._groupings = self._groupings.recently_used()
            self.for_reasons, self._turnover = self.for_reasons.recently_used(), 0

    def _observe(
        self, snapshot: Snapshot, bound: Mapping[str, tuple[Pod, ...]]
    ) -> list[str] | None:
        """Returns the nodes that are observed anew, or None if some have gone."""
        is_new = snapshot.policies != self._policies or snapshot.table != self._rulebook.table
        if is_new:
            self._policies, self._rulebook = snapshot.policies, Rulebook(snapshot.table)
            self._policy_index = indexed(snapshot.policies)
        if snapshot.sharing != self.sharing_index.policies:
            self.sharing_index, is_new = SharingIndex(snapshot.sharing), True
        seen, now, nodes = self._seen, snapshot.now, snapshot.nodes
        removed, added = changes(self._api_nodes, nodes)
        changed = {node.name: node for node in (nodes if is_new or now < self._now else added)}
        gone = {node.name for node in removed} - changed.keys()
        touched = changed_keys(self._bound, bound)
        with_other_pods = [name for name in touched if self._bound.get(name) != bound.get(name)]
        stale = [name for name, expires in self._expiring.items() if expires <= now]
        with_other_budgets = self._update_budgets(snapshot.budgets or ())
        before, self._launched_for = self._launched_for, self._neighbours_in(snapshot).launched_for
        stale += [n for n in changed_keys(before, self._launched_for) if self._awaits_claim(n)]
        stale += self._claims.take_changed_nodes()
        for name in (*with_other_pods, *with_other_budgets, *stale, *snapshot.retries.gpus):
            if name in seen and name not in gone:
                changed.setdefault(name, seen[name].node)
        for name in gone:
            del seen[name]
            self._expiring.pop(name, None)
        for name, node in changed.items():
            observed = self._observed(snapshot, node, bound.get(name, ()))
            seen[name] = _Seen(node, observed)
            self._expiring.pop(name, None)
            if observed and observed.expires < math.inf:
                self._expiring[name] = observed.expires
        self._api_nodes, self._bound, self._now = nodes, bound, now
        return None if gone else list(changed)

    def _awaits_claim(self, name: str) -> bool:
        return name in self._seen and is_initializing(self._seen[name].node)

    def _update_budgets(self, budgets: Sequence[Budget]) -> list[str]:
        """Returns the nodes with a pod whose budgets have changed."""
        if budgets is self._budgets:
            return []
        (removed, added), self._budgets = changes(self._budgets, budgets), budgets
        self._budget_index.update(removed, added)
        old = {(it.namespace, it.name): it.selector for it in removed}
        # Mostly only a budget's status changes, and no pod need be looked at.
        new = BudgetIndex(it for it in added if old.get((it.namespace, it.name)) != it.selector)
        return [
            name
            for name, (_, observed) in self._seen.items()
            if observed
            and (not old.keys().isdisjoint(observed.budget_names) or new.of(observed.bound))
        ]

    def _observed(self, snapshot: Snapshot, node: Node, pods: tuple[Pod, ...]) -> Observed | None:
        policies = claimants(node, self._policy_index.selecting(node.labels))
        sharing = self.sharing_index.of(node)
        if not (policies or sharing.rules):
            return None
        policy = policies[0] if policies else UNMANAGED
        live = [pod for pod in pods if not (pod.finished or pod.placeholder)]
        failures = snapshot.retries.gpus.get(node.name, {})
        budgets = self._budget_index.of(live)
        claimed = self._launched_for.get(node.name, ()) if is_initializing(node) else ()
        rest = live, failures, budgets, claimed, self._claims.allocated_on(node.name)
        return observe(NodeInputs(node, policy, sharing, self._rulebook, snapshot.now, *rest))


def _by_memory(pods: Iterable[Pod]) -> int:
    return sum([pod.memory_request is not None for pod in pods])
