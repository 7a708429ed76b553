"""The rules that tie a pod to where other pods run. Each refuses a set of nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

from reslice.model.constraints import Spread
from reslice.model.text import counted
from reslice.planning.bitsets import union
from reslice.planning.filters.nodesets import NodeSets
from reslice.planning.filters.topology import Headcount, Presence


@dataclass(frozen=True, slots=True)
class NeedsLabel:
    filter: str
    cluster: NodeSets
    key: str

    def refused(self) -> int:
        return self.cluster.all ^ self.cluster.having(self.key)

    def describe(self, position: int) -> str:
        return f"lacks the label {self.key}, which the pod needs for its {self.filter}"


@dataclass(frozen=True, slots=True)
class Skew:
    filter = "topology spread"
    cluster: NodeSets
    spread: Spread
    headcount: Headcount
    counts_itself: bool

    def refused(self) -> int:
        fewest = self.headcount.fewest(self.spread.min_domains)
        return self.headcount.above(fewest + self.spread.max_skew - self.counts_itself)

    def describe(self, position: int) -> str:
        spread, headcount = self.spread, self.headcount
        fewest = headcount.fewest(spread.min_domains)
        domain = self.cluster.nodes[position].labels[spread.topology_key]
        baseline = (
            f"there are {headcount.domains} of {spread.min_domains} minDomains"
            if headcount.domains < spread.min_domains
            else f"the emptiest domain has {fewest}"
        )
        return (
            f"would break the pod's topology spread: {spread.topology_key}={domain} has "
            f"{counted(headcount.pods[domain], 'matching pod')}, {baseline}, "
            f"and maxSkew is {spread.max_skew}"
        )


@dataclass(frozen=True, slots=True)
class Attraction:
    filter = "pod affinity"
    cluster: NodeSets
    key: str
    presence: Presence
    founds_group: Sequence[Presence]
    """For a pod that matches its own terms, those of all terms. While all are empty, it is free."""

    def refused(self) -> int:
        if self.founds_group and not union(presence.nodes() for presence in self.founds_group):
            return 0
        return self.cluster.all ^ self.presence.nodes()

    def describe(self, position: int) -> str:
        domain = self.cluster.nodes[position].labels[self.key]
        return f"has no pod in {self.key}={domain} that the pod's affinity asks for"


@dataclass(frozen=True, slots=True)
class Repulsion:
    filter = "pod anti-affinity"
    cluster: NodeSets
    key: str
    presence: Presence
    own: bool
    """The term is this pod's, not the other's."""

    def refused(self) -> int:
        return self.presence.nodes()

    def describe(self, position: int) -> str:
        domain = self.cluster.nodes[position].labels[self.key]
        whom = (
            "that the pod's anti-affinity avoids"
            if self.own
            else "whose anti-affinity bars this one"
        )
        return f"has a pod in {self.key}={domain} {whom}"


Rule = NeedsLabel | Skew | Attraction | Repulsion
