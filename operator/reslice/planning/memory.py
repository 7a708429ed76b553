"""What one plan passes to the next to save time. It never changes a plan's result."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from reslice.model.pods import Pod
from reslice.model.policies import Policy
from reslice.planning.board import Ranking
from reslice.planning.jams import by_node
from reslice.planning.ownership import claimants
from reslice.planning.snapshot import Snapshot
from reslice.planning.survey import Rulebook, Survey


class Memory:
    def __init__(self) -> None:
        self._policies: tuple[Policy, ...] = ()
        self._rulebook = Rulebook(None)
        self._surveys: dict[str, Survey] = {}
        self.ranking = lru_cache(maxsize=64)(Ranking)

    def surveys(self, snapshot: Snapshot, bound: Mapping[str, Sequence[Pod]]) -> list[Survey]:
        """One for each managed node, by name. Only nodes that have changed are surveyed anew."""
        if snapshot.policies != self._policies or snapshot.table != self._rulebook.table:
            self._policies, self._rulebook = snapshot.policies, Rulebook(snapshot.table)
            self._surveys = {}
        surveys, now, failures = {}, snapshot.now, by_node(snapshot.setbacks)
        for node in snapshot.nodes:
            pods, old = bound.get(node.name, ()), self._surveys.get(node.name)
            is_same = old and old.node is node and old.bound == pods and node.name not in failures
            if old and is_same and old.made <= now < old.expires:
                surveys[node.name] = old
            elif policies := claimants(node, snapshot.policies):
                known = failures.get(node.name, {})
                surveys[node.name] = Survey(node, policies[0], self._rulebook, now, pods, known)
        self._surveys = surveys
        return [surveys[name] for name in sorted(surveys)]
