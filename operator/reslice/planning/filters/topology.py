"""Where a group of pods runs, by topology domain.

Each tally follows a list of residents that only grows, and catches up when it is read. So
assuming a pod costs one append, however many rules are about it.
"""

from collections import Counter
from collections.abc import Sequence

from reslice.model.pods import Pod
from reslice.planning.filters.nodesets import NodeSets

Resident = tuple[Pod, int]
"""A pod, and the position of its node in the cluster."""


class Presence:
    """The domains that hold any of the residents."""

    def __init__(self, cluster: NodeSets, key: str, residents: Sequence[Resident]) -> None:
        self._cluster, self._key, self._residents = cluster, key, residents
        self._read = self._nodes = 0

    def nodes(self) -> int:
        if self._read < len(self._residents):
            domains, nodes = self._cluster.domains(self._key), self._cluster.nodes
            for _, position in self._residents[self._read :]:
                if (domain := nodes[position].labels.get(self._key)) is not None:
                    self._nodes |= domains[domain]
            self._read = len(self._residents)
        return self._nodes


class Headcount:
    """The residents of each domain, on those nodes that count for a spread constraint."""

    def __init__(
        self, cluster: NodeSets, key: str, residents: Sequence[Resident], counted: int, domains: int
    ) -> None:
        self._cluster, self._key, self._residents = cluster, key, residents
        self._counted, self._read = counted, 0
        self.domains = domains
        self.pods: Counter[str] = Counter()
        self._levels: dict[int, int] = {}
        """By a count above zero, the nodes of the domains with that many pods."""

    def fewest(self, min_domains: int) -> int:
        self._catch_up()
        if len(self.pods) < max(self.domains, min_domains):
            return 0
        return min(self._levels, default=0)

    def above(self, most: int) -> int:
        self._catch_up()
        crowded = 0
        for count, nodes in self._levels.items():
            if count > most:
                crowded |= nodes
        return crowded

    def _catch_up(self) -> None:
        if self._read == len(self._residents):
            return
        domains, levels = self._cluster.domains(self._key), self._levels
        for pod, position in self._residents[self._read :]:
            if pod.terminating or not self._counted >> position & 1:
                continue
            domain = self._cluster.nodes[position].labels[self._key]
            before, nodes = self.pods.get(domain, 0), domains[domain]
            self.pods[domain] = before + 1
            levels[before + 1] = levels.get(before + 1, 0) | nodes
            if before and (rest := levels.pop(before) ^ nodes):
                levels[before] = rest
        self._read = len(self._residents)


def count_domains(cluster: NodeSets, key: str, nodes: int) -> int:
    """All of `nodes` must have the label."""
    count, domains = 0, cluster.domains(key)
    while nodes:
        nodes ^= nodes & domains[cluster.nodes[nodes.bit_length() - 1].labels[key]]
        count += 1
    return count
