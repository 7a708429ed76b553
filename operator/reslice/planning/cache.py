"""What one plan passes to the next to save time. It never changes a plan's result."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from reslice.model.pods import Pod
from reslice.model.policies import Policy
from reslice.planning.gpus.reports import Rulebook
from reslice.planning.nodes.baseline import Givens
from reslice.planning.nodes.jams import by_node
from reslice.planning.nodes.ownership import UNMANAGED, claimants
from reslice.planning.nodes.survey import Survey
from reslice.planning.placing.board import Ranking
from reslice.planning.sharing.allotment import Allotments
from reslice.planning.snapshot import Snapshot


class PlanCache:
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
            if old and is_same and old.made_at <= now < old.expires:
                surveys[node.name] = old
                continue
            policies, allotment = claimants(node, snapshot.policies), self.allotments.of(node)
            if policies or allotment.rules:
                policy, known = policies[0] if policies else UNMANAGED, failures.get(node.name, {})
                givens = Givens(node, policy, allotment, self._rulebook, now, pods, known)
                surveys[node.name] = Survey(givens)
        self._surveys = surveys
        return [surveys[name] for name in sorted(surveys)]
