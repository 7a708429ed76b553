"""Pod affinity, anti-affinity and topology spread: who is whose peer, and which rules follow."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from reslice.model.constraints import Constraints, PodTerm
from reslice.model.pods import Pod
from reslice.model.selectors import Peers
from reslice.planning.filters.nodesets import NodeSets
from reslice.planning.filters.peers import NamespaceLabels, PeerIndex
from reslice.planning.filters.rules import Attraction, NeedsLabel, Repulsion, Rule, Skew
from reslice.planning.filters.topology import Headcount, Presence, Resident, count_domains

Group = frozenset[Peers]
"""The pods that all of these include. An affinity counts only pods that match all its terms."""


@dataclass(frozen=True, slots=True, eq=False)
class Role:
    """Shared by waiting pods with equal constraints that the same selectors include."""

    rules: Sequence[Rule]
    joins: Sequence[list[Resident]]


class Neighbours:
    def __init__(
        self,
        cluster: NodeSets,
        pods: Sequence[Pod],
        alike: Mapping[Constraints, list[Pod]],
        namespace_labels: NamespaceLabels,
    ) -> None:
        """`cluster` starts with the candidates. `alike` has all pods with anti-affinity."""
        self._cluster = cluster
        self._waiting = [pod for pod in pods if pod.waits_for_slices]
        self._watchers: Counter[Group] = Counter()
        """How many waiting pods have a rule about each group."""
        for constraints, count in Counter(pod.constraints for pod in self._waiting).items():
            self._watchers.update(dict.fromkeys(_watched(constraints), count))
        self._having: defaultdict[PodTerm, list[list[Pod]]] = defaultdict(list)
        """The pods, bound or not, that have each anti-affinity term."""
        for constraints, replicas in alike.items():
            for term in constraints.anti_affinity:
                self._having[term].append(replicas)
        self._holders_by_term: dict[PodTerm, list[Resident]] = {}
        self._terms_about: defaultdict[Peers, list[PodTerm]] = defaultdict(list)
        for term in self._having:
            self._terms_about[term.peers].append(term)
        self._groups_with: defaultdict[Peers, list[Group]] = defaultdict(list)
        for group in self._watchers:
            for peers in group:
                self._groups_with[peers].append(group)
        self._index = PeerIndex({*self._terms_about, *self._groups_with}, namespace_labels)
        self._members: dict[Group, list[Resident]] = {group: [] for group in self._watchers}
        self._groups: dict[frozenset[Peers], set[Group]] = {}
        if self._members:
            self._enrol(pods, PeerIndex(self._groups_with, namespace_labels))
        self._roles: dict[tuple[Constraints, frozenset[Peers]], Role] = {}
        self._role_by_pod: dict[str, Role] = {}
        self._presences: dict[tuple[Group | PodTerm, str], Presence] = {}
        self._headcounts: dict[tuple[Peers, str, int], Headcount] = {}
        self._domain_counts: dict[tuple[str, int], int] = {}

    def role(self, pod: Pod) -> Role:
        role = self._role_by_pod.get(pod.key)
        if role is None:
            key = pod.constraints, self._index.including(pod)
            role = self._roles.get(key) or self._roles.setdefault(key, self._new_role(*key))
            self._role_by_pod[pod.key] = role
        return role

    def is_entangled(self, pod: Pod) -> bool:
        """Whether it is in a group that another waiting pod watches, or the other way round."""
        return self.role(pod) in self._entangled

    @cached_property
    def _entangled(self) -> set[Role]:
        counts = Counter(map(self.role, self._waiting))
        members: Counter[Group] = Counter()
        for (_, included), role in self._roles.items():
            members.update(dict.fromkeys(self._groups_of(included), counts[role]))
        entangled = set()
        for (constraints, included), role in self._roles.items():
            watched, joined = _watched(constraints), self._groups_of(included)
            if any(members[group] > (group in joined) for group in watched) or any(
                self._watchers[group] > (group in watched) for group in joined
            ):
                entangled.add(role)
        return entangled

    def _residents(self, pods: Iterable[Pod]) -> list[Resident]:
        positions = self._cluster.positions
        return [(p, positions[p.node]) for p in pods if p.node in positions and is_bound(p)]

    def _holders(self, term: PodTerm) -> list[Resident]:
        if term not in self._holders_by_term:
            self._holders_by_term[term] = self._residents(chain(*self._having[term]))
        return self._holders_by_term[term]

    def _enrol(self, pods: Iterable[Pod], index: PeerIndex) -> None:
        for resident in self._residents(index.sift(pods)):
            for group in self._groups_of(index.including(resident[0])):
                self._members[group].append(resident)

    def _groups_of(self, included: frozenset[Peers]) -> set[Group]:
        if included not in self._groups:
            self._groups[included] = {
                group
                for peers in included
                for group in self._groups_with.get(peers, ())
                if group <= included
            }
        return self._groups[included]

    def _new_role(self, constraints: Constraints, included: frozenset[Peers]) -> Role:
        rules = [
            *self._spread_rules(constraints, included),
            *self._affinity_rules(constraints.affinity, included),
        ]
        for peers, key in constraints.anti_affinity:
            rules.append(Repulsion(self._cluster, key, self._presence({peers}, key), own=True))
        # Sorted, because the order of a set would make the message differ from run to run.
        against = [term for peers in included for term in self._terms_about.get(peers, ())]
        for term in sorted(against, key=lambda term: term.topology_key):
            key = term.topology_key
            holders = Presence(self._cluster, key, self._holders(term))
            holders = self._presences.setdefault((term, key), holders)
            rules.append(Repulsion(self._cluster, key, holders, own=False))
        joins = [self._members[group] for group in self._groups_of(included)]
        return Role(rules, joins + [self._holders(term) for term in constraints.anti_affinity])

    def _presence(self, peers: Iterable[Peers], key: str) -> Presence:
        group = frozenset(peers)
        fresh = Presence(self._cluster, key, self._members[group])
        return self._presences.setdefault((group, key), fresh)

    def _affinity_rules(
        self, terms: Sequence[PodTerm], included: frozenset[Peers]
    ) -> Iterator[Rule]:
        group = {term.peers for term in terms}
        presences = {key: self._presence(group, key) for _, key in terms}
        founds_group = list(presences.values()) if group <= included else []
        for key, presence in presences.items():
            yield NeedsLabel(Attraction.filter, self._cluster, key)
            yield Attraction(self._cluster, key, presence, founds_group)

    def _spread_rules(self, constraints: Constraints, included: frozenset[Peers]) -> Iterator[Rule]:
        cluster = self._cluster
        labelled = cluster.all
        for spread in constraints.spread:
            labelled &= cluster.having(spread.topology_key)
        for spread in constraints.spread:
            counted = labelled
            if spread.honors_node_affinity:
                counted &= cluster.selected(constraints.node_selector)
                counted &= cluster.matching(constraints.node_affinity)
            if spread.honors_taints:
                counted &= ~cluster.repelling(constraints.tolerations)
            headcount = self._headcount(spread.peers, spread.topology_key, counted)
            yield NeedsLabel(Skew.filter, cluster, spread.topology_key)
            yield Skew(cluster, spread, headcount, counts_itself=spread.peers in included)

    def _headcount(self, peers: Peers, key: str, counted: int) -> Headcount:
        if (key, counted) not in self._domain_counts:
            self._domain_counts[key, counted] = count_domains(self._cluster, key, counted)
        members, domains = self._members[frozenset({peers})], self._domain_counts[key, counted]
        fresh = Headcount(self._cluster, key, members, counted, domains)
        return self._headcounts.setdefault((peers, key, counted), fresh)


def is_bound(pod: Pod) -> bool:
    """A terminating pod still counts, except in a spread."""
    return bool(pod.node) and not (pod.finished or pod.placeholder)


def _watched(constraints: Constraints) -> set[Group]:
    groups = {frozenset({term.peers}) for term in constraints.anti_affinity}
    groups |= {frozenset({spread.peers}) for spread in constraints.spread}
    if constraints.affinity:
        groups.add(frozenset(term.peers for term in constraints.affinity))
    return groups
