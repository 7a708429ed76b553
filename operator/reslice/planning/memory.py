"""What one plan passes to the next to save time. It never changes a plan's result."""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache

from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import Policy
from reslice.model.selectors import selects
from reslice.model.sharing import Sharing
from reslice.planning.allotment import Allotment, allot
from reslice.planning.board import Ranking
from reslice.planning.jams import by_node
from reslice.planning.ownership import UNMANAGED, claimants
from reslice.planning.reports import Rulebook
from reslice.planning.snapshot import Snapshot
from reslice.planning.survey import Survey

_NOTHING_SHARED = Allotment((), (), {})
_MOST_KINDS = 1 << 13


class Allotments:
    """Under one set of policies. Most nodes are alike in all that `allot` looks at."""

    def __init__(self, policies: tuple[Sharing, ...]) -> None:
        self.policies = policies
        self._by_kind: dict[Hashable, Allotment] = {}
        self._by_node: dict[str, tuple[Node, Allotment]] = {}

    def of(self, node: Node) -> Allotment:
        if not (self.policies or node.spec.sharing or node.spec.shared_resources):
            return _NOTHING_SHARED
        known = self._by_node.get(node.name)
        if not known or known[0] is not node:
            if max(len(self._by_kind), len(self._by_node)) > _MOST_KINDS:
                self._by_kind, self._by_node = {}, {}
            if (kind := self._kind(node)) not in self._by_kind:
                self._by_kind[kind] = allot(node, self.policies)
            known = self._by_node[node.name] = node, self._by_kind[kind]
        return known[1]

    def _kind(self, node: Node) -> Hashable:
        gpus = node.status.gpus
        selected = tuple(
            selects(spec.node_selector.requirements, node.labels)
            and tuple(map(spec.devices.selects, gpus))
            for spec in (policy.spec for policy in self.policies)
        )
        return (
            selected,
            tuple([(gpu.index, gpu.memory_mib, gpu.grid) for gpu in gpus]),
            node.spec.sharing,
            tuple([(name, not node.capacity.get(name)) for name in node.spec.shared_resources]),
        )


class Memory:
    def __init__(self) -> None:
        self._policies: tuple[Policy, ...] = ()
        self._rulebook = Rulebook(None)
        self._surveys: dict[str, Survey] = {}
        self.allotments = Allotments(())
        self.ranking = lru_cache(maxsize=256)(Ranking)

    def surveys(self, snapshot: Snapshot, bound: Mapping[str, Sequence[Pod]]) -> list[Survey]:
        """One for each managed node, by name. Only nodes that have changed are surveyed anew."""
        if snapshot.policies != self._policies or snapshot.table != self._rulebook.table:
            self._policies, self._rulebook = snapshot.policies, Rulebook(snapshot.table)
            self._surveys = {}
        if snapshot.sharing != self.allotments.policies:
            self.allotments, self._surveys = Allotments(snapshot.sharing), {}
        surveys, now, failures = {}, snapshot.now, by_node(snapshot.setbacks)
        for node in snapshot.nodes:
            pods, old = bound.get(node.name, ()), self._surveys.get(node.name)
            is_same = old and old.node is node and old.bound == pods and node.name not in failures
            if old and is_same and old.made <= now < old.expires:
                surveys[node.name] = old
                continue
            policies, allotment = claimants(node, snapshot.policies), self.allotments.of(node)
            if policies or allotment.rules:
                policy, known = policies[0] if policies else UNMANAGED, failures.get(node.name, {})
                surveys[node.name] = Survey(
                    node, policy, allotment, self._rulebook, now, pods, known
                )
        self._surveys = surveys
        return [surveys[name] for name in sorted(surveys)]
