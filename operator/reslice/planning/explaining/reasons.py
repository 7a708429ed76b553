"""Why each pod waits, in words and numbers."""

import difflib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property, partial

from reslice.model.layouts import WHOLE, Slice, in_order
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.profiles import WHOLE_GPU, is_slice, resource_of
from reslice.model.reasons import Reason
from reslice.model.text import counted, listed
from reslice.planning.bitsets import members
from reslice.planning.decisions import Eviction, Hold, Verdict, Waiting, devices_text
from reslice.planning.eviction.evictor import Evictor
from reslice.planning.eviction.words import to_waiting_pod, victims_text
from reslice.planning.explaining.findings import Finding, Room, lack_of_profile, lack_of_room
from reslice.planning.explaining.misfits import misfit
from reslice.planning.explaining.shortages import lack_of_kind, shortage
from reslice.planning.memo import Memo
from reslice.planning.nodes.ownership import UNMANAGED
from reslice.planning.nodes.sites import Site, nodes_of
from reslice.planning.placing.board import Demand, demand_of
from reslice.planning.placing.draft import Draft
from reslice.planning.placing.queues import Queue
from reslice.planning.sharing.demand import request_text, untranslated
from reslice.planning.snapshot import Snapshot

_NEAREST_FIRST = {
    Reason.MODE_SETTLING: "just switched",
    Reason.SWITCH_FAILED: "failing to switch",
    Reason.HELD_FOR_ANOTHER_POD: "held for another pod",
    Reason.FRAGMENTED: "fragmented",
    Reason.FULL: "full",
    Reason.GEOMETRY_FORBIDS: "forbidden by the table",
    Reason.GEOMETRY_INVALID: "without a valid table",
    Reason.MIG_OFF: "with MIG off",
    Reason.MIG_ON: "with MIG on",
    Reason.NEEDS_REBOOT: "in need of a reboot",
    Reason.SHARED: "offering only shares",
    Reason.NODE_UNAVAILABLE: "unavailable",
    Reason.NODE_FILTERED: "ruled out",
    Reason.GPU_FILTERED: "without an allowed GPU",
    Reason.TOO_LARGE: "too small",
    Reason.UNKNOWN_PROFILE: "without the profile",
    Reason.NO_MANAGED_NODE: "without a PartitionPolicy",
    Reason.NOT_SHARED: "not sharing it",
}
_CROWDED = Reason.FRAGMENTED, Reason.FULL, Reason.SPACE_HELD, Reason.GEOMETRY_FORBIDS
_NEARNESS = {reason: place for place, reason in enumerate(_NEAREST_FIRST)}


class _Findings:
    """One request against every node, whatever the pod's constraints."""

    def __init__(self, sites: Sequence[Site], rooms: Mapping[Site, Room], demand: Demand) -> None:
        request, wish = demand
        wanted = dict(request)
        only_slices = all(map(is_slice, wanted))

        def judge(site: Site) -> tuple[Finding, bool]:
            survey = site.survey
            # A short cut for nodes where neither modes nor shares can be the cause.
            if only_slices and not (wish or survey.auto_gpus or site.pool.kinds):
                lack = lack_of_profile(site, wanted)
                return lack or lack_of_room(rooms[site], request), lack is None
            if lack := lack_of_kind(site, wanted):
                return lack, False
            room = rooms[site]
            return misfit(room, request, wish) if wish else shortage(room, request), True

        self.by_position: list[Finding] = []
        self.with_profile = 0
        self.groups: dict[tuple[Reason, int], int] = {}
        """Nodes by reason and number of blockers."""
        for position, site in enumerate(sites):
            finding, has_profile = site.recall(demand, judge)
            key = finding.reason, finding.blockers
            self.by_position.append(finding)
            self.groups[key] = self.groups.get(key, 0) | 1 << position
            self.with_profile |= has_profile << position


class Explainer:
    """Judges the cluster as the plan leaves it, so that a cause outlasts the carving."""

    def __init__(
        self, draft: Draft, evictor: Evictor, left_over: Sequence[Queue], snapshot: Snapshot
    ) -> None:
        self._evictor = evictor
        self._draft, self._left_over, self._snapshot = draft, left_over, snapshot
        self._elsewhere = Memo(self._other_nodes_with)
        self._sites, self._filters = draft.board.sites, draft.board.filters
        self._findings = Memo(partial(_Findings, self._sites, Memo(Room)))

    def waiting(self) -> Iterator[Waiting]:
        yield from self._draft.told
        holds = {hold.pod.uid: hold for hold in self._draft.holds}
        offered = frozenset[str]().union(*{site.survey.profiles for site in self._sites})
        for queue in self._left_over:
            if head := queue.head:
                cause = self._told(head, *(self._rehearsal(head) or self._cause(head, offered)))
                for pod in queue.waiting:
                    if eviction := self._evictor.ongoing.evictions.get(pod.uid):
                        yield Waiting(pod, Reason.EVICTING, to_waiting_pod(eviction))
                        continue
                    told = self._held(holds[pod.uid]) if pod.uid in holds else Waiting(pod, *cause)
                    if told.reason in _CROWDED and (limit := self._evictor.why_not(pod)):
                        told = replace(told, message=f"{told.message} Nothing is evicted: {limit}.")
                    yield told

    def advice(self, pod: Pod) -> Eviction | None:
        return self._evictor.advice(pod)

    def _rehearsal(self, pod: Pod) -> tuple[Reason, str] | None:
        if not (self._draft.board.rehearsals and (eviction := self._evictor.rehearsal(pod))):
            return None
        policy = self._draft.board.by_name[eviction.node].survey.policy
        return Reason.DRY_RUN, (
            f"Policy {policy.name} is a dry run. Otherwise the pod would get "
            f"{devices_text(eviction.slices)} of node {eviction.node}, at the cost of evicting "
            f"{victims_text(eviction.remaining, pod)}."
        )

    def verdicts(self, pod: Pod) -> list[Verdict]:
        findings = self._findings[demand_of(pod)]
        verdicts = {}
        for objection in self._filters.objections(pod):
            for position in members(objection.nodes & findings.with_profile):
                text, name = objection.describe(position), self._sites[position].name
                remedy = f"change the node or the pod, so that the {objection.filter} filter passes"
                verdicts[position] = Verdict(name, Reason.NODE_FILTERED, text, (), remedy)
        for site, finding in zip(self._sites, findings.by_position, strict=True):
            if site.position not in verdicts:
                text, remedy, afterword, slices = finding.words()
                text = f"{text}. {afterword}" if afterword else text
                blockers = tuple((piece, _holder(site, piece)) for piece in slices)
                verdicts[site.position] = Verdict(site.name, finding.reason, text, blockers, remedy)
        return sorted(
            verdicts.values(), key=lambda v: (_NEARNESS[v.reason], len(v.blockers), v.node)
        )

    def _told(self, pod: Pod, reason: Reason, message: str) -> tuple[Reason, str, bool]:
        """Other device plugins offer whole GPUs and shares too, and their pods are not ours."""
        if pod.has_our_gate or pod.memory_request or any(map(is_slice, pod.slices)):
            return reason, message, True
        resource = resource_of(min(pod.slices))
        if others := self._elsewhere[resource]:
            nodes = counted(others, "node")
            message += f" That leaves out {nodes} where another plugin offers {resource}."
            return reason, message, bool(self._served & self._filters.allowed(pod))
        return reason, message, resource != WHOLE_GPU or bool(self._served)

    @cached_property
    def _served(self) -> int:
        return nodes_of(site for site in self._sites if site.survey.is_served)

    def _other_nodes_with(self, resource: str) -> int:
        ours = {self._sites[position].name for position in members(self._served)}
        others = (node for node in self._snapshot.nodes if node.name not in ours)
        return sum(bool(node.allocatable.get(resource)) for node in others)

    @cached_property
    def _is_any_managed(self) -> bool:
        return any(site.survey.policy is not UNMANAGED for site in self._sites)

    def _cause(self, pod: Pod, offered: frozenset[str]) -> tuple[Reason, str]:
        """Tell of the node that comes nearest to serving the pod, and count the others."""
        unshared = pod.slices.keys() - self._draft.board.shared_kinds
        slices = set(filter(is_slice, unshared))
        if not self._sites and unshared - slices - {WHOLE.profile}:
            return Reason.NOT_SHARED, f"No place for {request_text(pod)}: 0 nodes share it."
        if not self._sites or (slices and not self._is_any_managed):
            lack = "selects a GPU node" if self._snapshot.policies else "exists"
            verb = "carves" if slices else "plans"
            message = f"Nothing {verb} {request_text(pod)}: no PartitionPolicy {lack}."
            return Reason.NO_MANAGED_NODE, message
        if offered and (unknown := slices - offered):
            return Reason.UNKNOWN_PROFILE, _unknown_profile(min(unknown), offered, self._sites)
        if claim := self._filters.unmountable(pod):
            message = f"No place for {request_text(pod)}: no node can mount the pod's {claim}."
            return Reason.NODE_FILTERED, message
        findings = self._findings[demand_of(pod)]
        objections = [
            objection._replace(nodes=nodes)
            for objection in self._filters.objections(pod)
            if (nodes := objection.nodes & findings.with_profile)
        ]
        filtered = sum(objection.nodes for objection in objections)
        groups = {key: nodes & ~filtered for key, nodes in findings.groups.items()}
        # The later a filter comes, the nearer its nodes are to passing.
        groups |= {(Reason.NODE_FILTERED, -at): o.nodes for at, o in enumerate(objections)}
        groups = {key: nodes for key, nodes in groups.items() if nodes}
        reason, distance = min(groups, key=lambda key: (_NEARNESS[key[0]], key[1]))
        site = self._sites[next(members(groups[reason, distance]))]
        if reason == Reason.NODE_FILTERED:
            text = objections[-distance].describe(site.position)
        else:
            text = _in_words(findings.by_position[site.position], site, pod)
        message = f"No place for {request_text(pod)}. Node {site.name} {text}."
        if len(self._sites) > 1:
            tally: Counter[str] = Counter()
            for (kind, at), nodes in sorted(groups.items(), key=lambda g: _NEARNESS[g[0][0]]):
                by = f" by {objections[-at].filter}" if kind == Reason.NODE_FILTERED else ""
                tally[_NEAREST_FIRST[kind] + by] += nodes.bit_count()
            parts = ", ".join(f"{count} {words}" for words, count in tally.items())
            message += f" Of {len(self._sites)} managed nodes: {parts}."
        return reason, message

    def _held(self, hold: Hold) -> Waiting:
        site = self._draft.board.by_name[hold.node]
        blockers = {
            Slice(gpu, blocker): None
            for gpu, instance in hold.slices
            for clearing in site.spaces[gpu].clearings[instance.profile]
            if clearing.place == instance
            for blocker in in_order(clearing.blockers)
        }
        until = datetime.fromtimestamp(hold.until, UTC).strftime("%H:%M UTC")
        is_ordered = site.survey.policy.spec.ordered
        cause = "It is near the front of the line" if is_ordered else "Other pods have overtaken it"
        message = (
            f"{cause}, so node {hold.node} holds {devices_text(hold.slices)} for it until {until}."
        )
        if blockers:
            message += f" Still in the way: {listed(_named(site, b, hold.pod) for b in blockers)}."
        return Waiting(hold.pod, Reason.SPACE_HELD, message)


def not_translated(pods: Sequence[Pod], nodes: Sequence[Node]) -> Iterator[Waiting]:
    """Volcano's own plugin may offer its names, and those pods are not ours."""
    is_offered = Memo[str, bool](lambda name: any(node.allocatable.get(name) for node in nodes))
    for pod in pods:
        names = [name for name in untranslated(pod) if not is_offered[name]]
        if names and not pod.has_own_scheduler:
            message = (
                f"0 of {counted(len(nodes), 'node')} offer {listed(names)}. reslice's webhook "
                "translates such a request when a pod is created, but it was down or not installed "
                "then, or skips this namespace. Once it runs, delete the pod and create it anew."
            )
            yield Waiting(pod, Reason.NOT_TRANSLATED, message)


def _in_words(finding: Finding, site: Site, reader: Pod) -> str:
    text, _, afterword, blockers = finding.words()
    named = listed(_named(site, piece, reader) for piece in blockers)
    return ". ".join(filter(None, (text, named and f"In the way: {named}", afterword)))


def _unknown_profile(profile: str, offered: frozenset[str], sites: Sequence[Site]) -> str:
    message = f"No GPU on {counted(len(sites), 'managed node')} has the profile {profile}."
    for nearest in difflib.get_close_matches(profile, sorted(offered), n=1, cutoff=0.5):
        message += f" Did you mean {resource_of(nearest)}?"
    message += f" On offer: {listed(sorted(offered), 24)}."
    if unavailable := [site for site in sites if site.survey.outage]:
        first, count = unavailable[0], counted(len(unavailable), "node")
        message += f" {count} unavailable, such as {first.name}: {first.survey.outage}."
    return message


def _holder(site: Site, piece: Slice) -> str | None:
    reserved = (r.pod for r in site.reservations if piece in r.slices and not r.held)
    return site.survey.holders.get(piece) or next(reserved, None)


def _named(site: Site, piece: Slice, reader: Pod) -> str:
    """Events are read within a namespace, so they name no pod of another."""
    name = devices_text([piece])
    if site.survey.is_faulty(piece):
        return f"{name} (faulty)"
    if (stock := site.pool.in_use.get(piece)) and stock.total > 1:
        return f"{name} ({stock.total - stock.free} of {stock.total} shares taken)"
    holder = _holder(site, piece)
    if holder is None:
        is_spare = piece in site.survey.set_aside
        return f"{name} (counted against a bound pod)" if is_spare else name
    namespace, _, pod = holder.partition("/")
    is_neighbour = namespace == reader.namespace
    return f"{name} (pod {pod})" if is_neighbour else f"{name} (a pod of another namespace)"
