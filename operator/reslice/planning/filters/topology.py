"""Where a pod may run, given where others do: PodTopologySpread and InterPodAffinity."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from reslice.model.constraints import Constraints, Spread
from reslice.model.pods import Pod
from reslice.model.text import counted
from reslice.planning.bitsets import NodeMask, union
from reslice.planning.filters.changes import Counts
from reslice.planning.filters.nodesets import NodeSets, Rejection, saying
from reslice.planning.filters.selections import (
    Selection,
    Selections,
    affinity_selection,
    selections_of,
)

_SPREAD, _AFFINITY, _ANTI_AFFINITY = "topology spread", "pod affinity", "pod anti-affinity"
_OWN_TERM = "that the pod's anti-affinity avoids"
_OTHERS_TERM = "whose anti-affinity bars this one"


class _DomainCounts:
    """How many pods of a selection each topology domain has."""

    def __init__(self) -> None:
        self.pods: dict[str, int] = {}
        """By domain. None has zero."""
        self.levels: dict[int, int] = {}
        """By a count above zero, the nodes of the domains with that many pods."""
        self.occupied = 0
        """The nodes of the domains with any pod."""
        self.assumed = 0
        """How many of the selection's assumed pods have been looked at."""

    def copy(self) -> "_DomainCounts":
        other = _DomainCounts()
        other.pods, other.levels = self.pods.copy(), self.levels.copy()
        other.occupied = self.occupied
        return other

    def add(self, domain: str, nodes: NodeMask, pods: int) -> None:
        before, levels = self.pods.get(domain, 0), self.levels
        self.pods[domain] = after = before + pods
        levels[after] = levels.get(after, 0) | nodes
        if not before:
            self.occupied |= nodes
        elif rest := levels.pop(before) ^ nodes:
            levels[before] = rest

    def fewest(self, eligible: int, min_domains: int) -> int:
        """The count of the emptiest domain, which is zero while there are too few domains."""
        if len(self.pods) < min_domains or eligible & self.occupied != eligible:
            return 0
        return min(self.levels, default=0)

    def above(self, most: int) -> int:
        crowded = 0
        for pods, nodes in self.levels.items():
            if pods > most:
                crowded |= nodes
        return crowded


class _Members:
    """The bound and the assumed pods of one selection.

    The counts catch up with `assumed` when they are read. So assuming a pod costs one append,
    however many terms are about it.
    """

    def __init__(self, cluster: NodeSets, bound: Counts[tuple[str, bool]] | None) -> None:
        self._cluster, self._bound = cluster, bound
        self.assumed: list[int] = []
        """The position of each pod's node."""
        self._counts: dict[tuple[str, int | None], _DomainCounts] = {}

    def counts(self, key: str, eligible: int | None = None) -> _DomainCounts:
        """A spread gives its `eligible` nodes. Only pods there count, unless terminating."""
        if not self.assumed:
            return self._bound_counts(key, eligible)
        counts = self._counts.get((key, eligible))
        if counts is None:
            counts = self._counts[key, eligible] = self._bound_counts(key, eligible).copy()
        if counts.assumed < len(self.assumed):
            self._add(counts, key, eligible, [(at, 1) for at in self.assumed[counts.assumed :]])
            counts.assumed = len(self.assumed)
        return counts

    def forget_last(self) -> None:
        self.assumed.pop()
        count = len(self.assumed)
        self._counts = {key: it for key, it in self._counts.items() if it.assumed <= count}

    def _bound_counts(self, key: str, eligible: int | None) -> _DomainCounts:
        bound, positions = self._bound, self._cluster.positions
        if not bound:
            return _DomainCounts()

        def count() -> _DomainCounts:
            counts = _DomainCounts()
            pods = (
                (positions[node], pods)
                for (node, is_terminating), pods in bound.items()
                if node in positions and (eligible is None or not is_terminating)
            )
            self._add(counts, key, eligible, pods)
            return counts

        return bound.derived((self._cluster.serial, key, eligible), count)

    def _add(
        self, counts: _DomainCounts, key: str, eligible: int | None, pods: Iterable[tuple[int, int]]
    ) -> None:
        """`pods` are positions, each with a number of pods."""
        nodes, domains = self._cluster.nodes, self._cluster.domains(key)
        by_domain: dict[str, int] = {}
        for position, number in pods:
            domain = nodes[position].labels.get(key)
            if domain is not None and (eligible is None or eligible >> position & 1):
                by_domain[domain] = by_domain.get(domain, 0) + number
        for domain, number in by_domain.items():
            counts.add(domain, domains[domain], number)


class PodTopology:
    """Judges spread, affinity and anti-affinity during one plan."""

    def __init__(self, cluster: NodeSets, selections: Selections) -> None:
        """`cluster` starts with the candidates. Pods on the other nodes count too."""
        self._cluster, self._selections = cluster, selections
        self._members: dict[Selection, _Members] = {}
        self._avoided: dict[Selection, dict[str, int]] = {}
        """By topology key, the nodes that the anti-affinity of assumed pods closes."""
        self._avoided_before: list[int] = []
        """What each term of an assumed pod has found there, for `forget`."""

    def is_contested(self, pod: Pod) -> bool:
        """Whether the pod's terms select another waiting pod, or another's terms select it."""
        known = self._selections
        for selection in known.including(pod):
            for uid in known.users.get(selection, ()):
                if uid != pod.uid:
                    return True
        for selection in selections_of(pod.constraints) if pod.constraints.involves_pods else ():
            for uid in known.waiting.get(selection, ()):
                if uid != pod.uid:
                    return True
        return False

    def assume(self, pod: Pod, position: int) -> None:
        for selection in self._selections.including(pod):
            members = self._members_of(selection)
            if not members:
                members = self._members[selection] = _Members(self._cluster, None)
            members.assumed.append(position)
        for peers, key in pod.constraints.anti_affinity:
            closed = self._avoided.setdefault((peers,), {})
            self._avoided_before.append(closed.get(key, 0))
            closed[key] = closed.get(key, 0) | self._domain_around(position, key)

    def forget(self, pod: Pod) -> None:
        """Undoes the latest `assume`."""
        for selection in self._selections.including(pod):
            self._members[selection].forget_last()
        for peers, key in reversed(pod.constraints.anti_affinity):
            self._avoided[(peers,)][key] = self._avoided_before.pop()

    def without(self, gone: Sequence[Pod], pod: Pod) -> "PodTopology":
        """Returns the filter as it would be without these bound pods, to judge `pod` alone."""
        other = PodTopology(self._cluster, known := self._selections.without(gone))
        other._avoided = self._avoided
        for selection in selections_of(pod.constraints) & self._members.keys():
            members = _Members(self._cluster, known.bound.members.get(selection))
            members.assumed = self._members[selection].assumed
            other._members[selection] = members
        return other

    def hosts_of_rivals(self, pod: Pod) -> NodeMask:
        """Returns the nodes with a bound pod that a spread or an anti-affinity holds against it."""
        known, constraints, hosts = self._selections, pod.constraints, 0
        for terms in constraints.spread, constraints.anti_affinity:
            for term in terms:
                if peers := known.bound.members.get((term.peers,)):
                    hosts |= _hosts(self._cluster, peers, itemgetter(0))
        for selection in known.including(pod) if known.avoided else ():
            if avoiders := known.avoided.get(selection):
                hosts |= _hosts(self._cluster, avoiders, itemgetter(1))
        return hosts

    def _members_of(self, selection: Selection) -> _Members | None:
        """None if no pod of the selection is bound or assumed."""
        members = self._members.get(selection)
        if not members and (bound := self._selections.bound.members.get(selection)):
            members = self._members[selection] = _Members(self._cluster, bound)
        return members

    def _domain_around(self, position: int, key: str) -> int:
        domain = self._cluster.nodes[position].labels.get(key)
        return 0 if domain is None else self._cluster.domains(key)[domain]

    def rejections(self, pod: Pod) -> Iterator[Rejection]:
        constraints, memberships = pod.constraints, self._selections.including(pod)
        if constraints.spread:
            yield from self._by_spread(constraints, memberships)
        if constraints.affinity:
            yield from self._by_affinity(constraints, memberships)
        for peers, key in constraints.anti_affinity:
            if members := self._members_of((peers,)):
                describe = partial(self._describe_neighbour, key, _OWN_TERM)
                yield Rejection(_ANTI_AFFINITY, members.counts(key).occupied, describe)
        if memberships and (self._avoided or self._selections.avoided):
            yield from self._by_anti_affinity_of_others(memberships)

    def _without_label(self, key: str, label: str) -> Iterator[Rejection]:
        if (labelled := self._cluster.having(key)) != self._cluster.all:
            text = f"lacks the label {key}, which the pod needs for its {label}"
            yield Rejection(label, self._cluster.all ^ labelled, saying(text))

    def _by_spread(
        self, constraints: Constraints, memberships: frozenset[Selection]
    ) -> Iterator[Rejection]:
        cluster, labelled = self._cluster, None
        for spread in constraints.spread:
            yield from self._without_label(spread.topology_key, _SPREAD)
            if not (members := self._members_of((spread.peers,))):
                continue
            if labelled is None:
                labelled = cluster.all
                for other in constraints.spread:
                    labelled &= cluster.having(other.topology_key)
            eligible, match = labelled, cluster.match(constraints)
            if spread.honors_node_affinity:
                eligible &= match.selector & match.affinity
            if spread.honors_taints:
                eligible &= match.tolerated
            counts = members.counts(spread.topology_key, eligible)
            fewest = counts.fewest(eligible, spread.min_domains)
            itself = (spread.peers,) in memberships
            if crowded := counts.above(fewest + spread.max_skew - itself):
                describe = partial(self._describe_skew, spread, counts, eligible)
                yield Rejection(_SPREAD, crowded, describe)

    def _by_affinity(
        self, constraints: Constraints, memberships: frozenset[Selection]
    ) -> Iterator[Rejection]:
        selection = affinity_selection(constraints)
        members = self._members_of(selection)
        occupied = {
            key: members.counts(key).occupied if members else 0 for _, key in constraints.affinity
        }
        # The first pod of a group that wants to be together would otherwise never start.
        is_first = selection in memberships and not any(occupied.values())
        for key, nodes in occupied.items():
            yield from self._without_label(key, _AFFINITY)
            if not is_first:
                describe = partial(self._describe_absence, key)
                yield Rejection(_AFFINITY, self._cluster.all ^ nodes, describe)

    def _by_anti_affinity_of_others(self, memberships: frozenset[Selection]) -> Iterator[Rejection]:
        closed: dict[str, int] = {}
        for selection in memberships:
            for by_key in self._avoided_by_bound_pods(selection), self._avoided.get(selection, {}):
                for key, nodes in by_key.items():
                    closed[key] = closed.get(key, 0) | nodes
        # Sorted, because the order of a set would make the message differ from run to run.
        for key in sorted(closed):
            describe = partial(self._describe_neighbour, key, _OTHERS_TERM)
            yield Rejection(_ANTI_AFFINITY, closed[key], describe)

    def _avoided_by_bound_pods(self, selection: Selection) -> dict[str, int]:
        terms, positions = self._selections.avoided.get(selection), self._cluster.positions
        if not terms:
            return {}

        def closed() -> dict[str, int]:
            by_key = Counter[str]()
            for key, node in terms:
                if node in positions:
                    by_key[key] |= self._domain_around(positions[node], key)
            return by_key

        return terms.derived(self._cluster.serial, closed)

    def _describe_neighbour(self, key: str, whom: str, position: int) -> str:
        return f"has a pod in {key}={self._cluster.domain_of(position, key)} {whom}"

    def _describe_absence(self, key: str, position: int) -> str:
        domain = self._cluster.domain_of(position, key)
        return f"has no pod in {key}={domain} that the pod's affinity asks for"

    def _describe_skew(
        self, spread: Spread, counts: _DomainCounts, eligible: int, position: int
    ) -> str:
        key, domain = spread.topology_key, self._cluster.domain_of(position, spread.topology_key)
        domains = self._count_domains(key, eligible, spread.min_domains)
        baseline = (
            f"there are {domains} of {spread.min_domains} minDomains"
            if domains < spread.min_domains
            else f"the emptiest domain has {counts.fewest(eligible, spread.min_domains)}"
        )
        return (
            f"would break the pod's topology spread: {key}={domain} has "
            f"{counted(counts.pods[domain], 'matching pod')}, {baseline}, "
            f"and maxSkew is {spread.max_skew}"
        )

    def _count_domains(self, key: str, nodes: NodeMask, most: int) -> int:
        """All of `nodes` must have the label."""
        count = 0
        while nodes and count < most:
            nodes ^= nodes & self._domain_around(nodes.bit_length() - 1, key)
            count += 1
        return count


def _hosts(cluster: NodeSets, row: Counts[Any], node_of: Callable[[Any], str]) -> NodeMask:
    return row.derived(
        (cluster.serial, _hosts), lambda: union(map(cluster.named, map(node_of, row)))
    )
