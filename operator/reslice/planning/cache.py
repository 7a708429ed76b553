"""What one plan passes to the next to save time. It never changes a plan's result."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import Policy
from reslice.planning.demand import Entry
from reslice.planning.demand.pods import NONE_PENDING, PendingPods, entries_of, pending_pods
from reslice.planning.filters import Filters
from reslice.planning.gpus.reports import Rulebook
from reslice.planning.index import Groupings
from reslice.planning.nodes.gpus import NodeInputs
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import Observed, observe
from reslice.planning.nodes.ownership import UNMANAGED, claimants, indexed
from reslice.planning.scoring import Nodes
from reslice.planning.sharing.policies import SharingIndex
from reslice.planning.snapshot import Snapshot


class _Seen(NamedTuple):
    node: Node
    pods: tuple[Pod, ...]
    observed: Observed | None
    """None if no policy of either kind selects the node."""


class PlanCache:
    """Each method makes one input of a plan, and does the work again only for what has changed."""

    def __init__(self) -> None:
        self.sharing_index = SharingIndex(())
        self.for_reasons = Groupings()
        """An explanation may be worked out in another thread, while the next plan is made."""
        self._groupings = Groupings()
        self._policies: tuple[Policy, ...] = ()
        self._policy_index = indexed(())
        self._rulebook = Rulebook(None)
        self._seen: dict[str, _Seen] = {}
        self._infos: list[NodeInfo] = []
        self._positions: dict[str, int] = {}
        self._pending = NONE_PENDING
        self._filters: Filters | None = None
        self._entries: Mapping[str, Entry] = {}
        self._classes_by: object = None

    def pending(self, snapshot: Snapshot, unbound: Sequence[Pod]) -> PendingPods:
        self._pending = pending_pods(unbound, snapshot.shared_resources, self._pending)
        return self._pending

    def nodes(self, snapshot: Snapshot, bound: Mapping[str, tuple[Pod, ...]]) -> Nodes:
        """Returns the managed nodes, in the order of their names."""
        changed = self._observe(snapshot, bound)
        seen, infos, positions = self._seen, self._infos, self._positions
        if changed is None or any((n in positions) != bool(seen[n].observed) for n in changed):
            managed = [observed for name in sorted(seen) if (observed := seen[name].observed)]
            self._infos = [NodeInfo.of(observed, at) for at, observed in enumerate(managed)]
            self._positions = {info.name: info.position for info in self._infos}
        else:
            for name in changed:
                if observed := seen[name].observed:
                    infos[positions[name]] = NodeInfo.of(observed, positions[name])
        return Nodes(self._infos, self._positions, self._groupings)

    def filters(self, snapshot: Snapshot, nodes: Nodes, waiting: Sequence[Pod]) -> Filters:
        observed = [node.observed for node in nodes]
        candidates, spare = [it.node for it in observed], [it.spare for it in observed]
        self._filters = Filters(snapshot, candidates, spare, waiting, self._filters)
        return self._filters

    def entries(
        self, waiting: Mapping[str, Pod], nodes: Nodes, filters: Filters
    ) -> Mapping[str, Entry]:
        """Returns the entries by key, in turn."""
        by_memory = any(pod.memory_request for pod in waiting.values())
        classes_by = by_memory and (nodes.models, nodes.shared_kinds)
        if by_memory and classes_by != self._classes_by:
            self._entries = {k: e for k, e in self._entries.items() if not e.pod.memory_request}
        ordered = set()
        if nodes.ordered:
            ordered = {uid for uid, pod in waiting.items() if filters.suitable(pod) & nodes.ordered}
        self._entries = entries_of(waiting, nodes.demand_of, ordered, self._entries.values())
        self._classes_by = classes_by
        return self._entries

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
        before, now, failures = self._seen, snapshot.now, snapshot.retries.gpus
        seen, changed = {}, []
        for node in snapshot.nodes:
            name = node.name
            pods, old = bound.get(name, ()), before.get(name)
            if old and not is_new and old.node is node and (old.pods is pods or old.pods == pods):
                known = old.observed
                if not known or (known.made_at <= now < known.expires and name not in failures):
                    seen[name] = old
                    continue
            seen[name] = _Seen(node, pods, self._observed(snapshot, node, pods))
            changed.append(name)
        self._seen = seen
        stayed = len(seen) - sum([name not in before for name in changed])
        return changed if stayed == len(before) else None

    def _observed(self, snapshot: Snapshot, node: Node, pods: tuple[Pod, ...]) -> Observed | None:
        policies = claimants(node, self._policy_index.selecting(node.labels))
        sharing = self.sharing_index.of(node)
        if not (policies or sharing.rules):
            return None
        policy = policies[0] if policies else UNMANAGED
        live = [pod for pod in pods if not (pod.finished or pod.placeholder)]
        failures = snapshot.retries.gpus.get(node.name, {})
        return observe(
            NodeInputs(node, policy, sharing, self._rulebook, snapshot.now, live, failures)
        )
