"""Why a pod waits, in words and numbers.

It judges the cluster as the plan leaves it, so that a cause outlasts the carving. Nothing is worked
out until it is asked for, and then once for all pods that are alike.
"""

import difflib
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property

from reslice.model.layouts import WHOLE, Slice, in_order
from reslice.model.pods import Pod
from reslice.model.profiles import WHOLE_GPU, is_slice, resource_of
from reslice.model.reasons import Reason
from reslice.model.requests import MemoryRequest
from reslice.model.text import counted, listed
from reslice.planning.bitsets import NodeMask, members, union
from reslice.planning.decisions import (
    Eviction,
    Hold,
    Outcome,
    Placement,
    Unplaced,
    Verdict,
    Waiting,
    devices_text,
)
from reslice.planning.demand import Demand, Entry, Gang
from reslice.planning.explain import gangs
from reslice.planning.explain.evictions import to_waiting_pod, victims_text
from reslice.planning.explain.tally import Tally
from reslice.planning.index import Groupings
from reslice.planning.memo import Memo
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.ownership import UNMANAGED
from reslice.planning.preemption import Preemptor
from reslice.planning.preemption.search import Finder
from reslice.planning.sharing.requests import request_text
from reslice.planning.state import CycleState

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


class Explanation:
    """It may be used in another thread than the next plan, but only one may be used at a time."""

    def __init__(
        self,
        state: CycleState,
        outcomes: Mapping[str, Outcome],
        preemptor: Preemptor,
        groupings: Groupings,
    ) -> None:
        self._state, self._outcomes, self._preemptor = state, outcomes, preemptor
        self._entries, self._snapshot, self._filters = state.entries, state.snapshot, state.filters
        self._nodes = state.nodes.fork(groupings)
        self._tally = Tally(self._nodes)
        self._causes: dict[Hashable, tuple[Reason, str, bool]] = {}
        self._with_devices = Memo(self._nodes_with_devices)
        self._words = Memo(self._in_words)
        self._other_nodes = Memo(self._other_nodes_with)
        self._gangs, self._of_gang = gangs.GangCounter(state, self._nodes), Memo(self._gang_cause)

    def waiting(self, uid: str) -> Waiting | None:
        """Says why a pod has no place. Returns None if it has one, or does not wait for devices."""
        outcome = self._outcomes.get(uid)
        if isinstance(outcome, Waiting):
            return outcome
        gang, has_no_room = self._state.gang_of.get(uid), outcome is Unplaced.NO_ROOM
        if gang and (has_no_room or isinstance(outcome, Hold)):
            is_extra = uid not in gang.together
            if not (is_extra and isinstance(self._outcomes[gang.key], Placement)):
                return Waiting(self._entries[uid].pod, *self._of_gang[gang])
        if isinstance(outcome, Hold):
            if outcome.victims:
                eviction = self._preemptor.evictions[uid]
                return Waiting(outcome.pod, Reason.EVICTING, to_waiting_pod(eviction))
            told = self._held(outcome)
        elif has_no_room:
            told = self._without_room(self._entries[uid])
        else:
            return None
        if told.reason in _CROWDED and (
            limit := self._preemptor.why_not(self._finder, self._entries[uid])
        ):
            return replace(told, message=f"{told.message} Nothing is evicted: {limit}.")
        return told

    def verdicts(self, uid: str) -> list[Verdict]:
        """Returns one for each managed node, the nearest to serving the waiting pod first."""
        if not (entry := self._entries.get(uid)):
            return []
        verdicts, with_devices = {}, self._with_devices[entry.demand]
        for rejection in self._filters.rejections(entry.pod):
            remedy = f"change the node or the pod, so that the {rejection.filter} filter passes"
            for node in self._nodes.among(rejection.nodes & with_devices):
                text = rejection.describe(node.position)
                verdicts[node.name] = Verdict(node.name, Reason.NODE_FILTERED, text, (), remedy)
        for node in (node for node in self._nodes if node.name not in verdicts):
            finding = self._tally.finding(node.position, entry.demand, entry.pod.memory_request)
            text, remedy, afterword, slices = finding.words()
            text = f"{text}. {afterword}" if afterword else text
            blockers = tuple((piece, _holder(node, piece)) for piece in slices)
            verdicts[node.name] = Verdict(node.name, finding.reason, text, blockers, remedy)
        return sorted(
            verdicts.values(), key=lambda v: (_NEARNESS[v.reason], len(v.blockers), v.node)
        )

    def advice(self, uid: str) -> Eviction | None:
        """Returns the set that `eviction: Defragment` would choose for a pod that has none."""
        entry = None if uid in self._state.gang_of else self._entries.get(uid)
        return entry and self._preemptor.advice(self._preemptor.finder_on(self._nodes), entry)

    def _gang_cause(self, gang: Gang) -> tuple[Reason, str, bool]:
        holds = self._state.holds_with(gang.key)
        if evictions := [it for p in gang.pods if (it := self._preemptor.evictions.get(p.uid))]:
            return Reason.EVICTING, gangs.evicting(gang, holds, evictions), True
        if holds:
            return Reason.SPACE_HELD, gangs.held(gang, holds, self._nodes), True
        shortfall = self._gangs.shortfall(gang)
        reason, message = Reason.NO_ROOM_FOR_GANG, gangs.without_room(gang, shortfall)
        if member := shortfall.first_without:
            cause, text = self._cause(member)
            reason, message = reason if cause in _CROWDED else cause, f"{message} {text}"
        return self._beside_other_plugins(self._entries[gang.key].pod, reason, message)

    def _without_room(self, entry: Entry) -> Waiting:
        if (kind := (entry.pod.priority, self._state.kind(entry))) not in self._causes:
            reason, message = self._dry_run(entry) or self._cause(entry)
            self._causes[kind] = self._beside_other_plugins(entry.pod, reason, message)
        return Waiting(entry.pod, *self._causes[kind])

    def _dry_run(self, entry: Entry) -> tuple[Reason, str] | None:
        if not (self._nodes.dry_run and (eviction := self._preemptor.dry_run(self._finder, entry))):
            return None
        policy = self._nodes[eviction.node].observed.policy
        return Reason.DRY_RUN, (
            f"Policy {policy.name} is a dry run. Otherwise the pod would get "
            f"{devices_text(eviction.slices)} of node {eviction.node}, at the cost of evicting "
            f"{victims_text(eviction.remaining, entry.pod)}."
        )

    def _cause(self, entry: Entry) -> tuple[Reason, str]:
        pod, nodes = entry.pod, self._nodes
        unshared = pod.slices.keys() - nodes.shared_kinds
        slices = set(filter(is_slice, unshared))
        if not nodes and unshared - slices - {WHOLE.profile}:
            return Reason.NOT_SHARED, f"No place for {request_text(pod)}: 0 nodes share it."
        if not nodes or (slices and not nodes.where(_has_partition_policy)):
            lack = "selects a GPU node" if self._snapshot.policies else "exists"
            verb = "carves" if slices else "plans"
            message = f"Nothing {verb} {request_text(pod)}: no PartitionPolicy {lack}."
            return Reason.NO_MANAGED_NODE, message
        if self._nodes.profiles and (unknown := slices - self._nodes.profiles):
            return Reason.UNKNOWN_PROFILE, self._unknown_profile(min(unknown))
        if claim := self._filters.unmountable(pod):
            message = f"No place for {request_text(pod)}: no node can mount the pod's {claim}."
            return Reason.NODE_FILTERED, message
        return self._nearest_node(entry)

    def _nearest_node(self, entry: Entry) -> tuple[Reason, str]:
        """Tells of the node that comes nearest to serving the pod, and counts the others."""
        pod, demand, with_devices = entry.pod, entry.demand, self._with_devices[entry.demand]
        rejections = [it for it in self._filters.rejections(pod) if it.nodes & with_devices]
        passing = ~(with_devices & union(it.nodes for it in rejections))
        groups: dict[tuple[Reason, int], int] = {}
        for (reason, blockers, _), nodes in self._tally.nodes_by_cause[demand].items():
            if nodes := nodes & passing:
                groups[reason, blockers] = groups.get((reason, blockers), 0) | nodes
        # The later a filter comes, the nearer its nodes are to passing.
        for at, rejection in enumerate(rejections):
            groups[Reason.NODE_FILTERED, -at] = rejection.nodes & with_devices
        reason, distance = min(groups, key=lambda key: (_NEARNESS[key[0]], key[1]))
        node = self._nodes.at(next(members(groups[reason, distance])))
        if reason == Reason.NODE_FILTERED:
            text = rejections[-distance].describe(node.position)
        else:
            request = demand.memory_request and pod.memory_request
            text = self._words[node.position, demand, request, pod.namespace]
        message = f"No place for {request_text(pod)}. Node {node.name} {text}."
        if len(self._nodes) > 1:
            tally: Counter[str] = Counter()
            for (kind, at), nodes in sorted(groups.items(), key=lambda g: _NEARNESS[g[0][0]]):
                by = f" by {rejections[-at].filter}" if kind == Reason.NODE_FILTERED else ""
                tally[_NEAREST_FIRST[kind] + by] += nodes.bit_count()
            parts = ", ".join(f"{count} {words}" for words, count in tally.items())
            message += f" Of {len(self._nodes)} managed nodes: {parts}."
        return reason, message

    def _nodes_with_devices(self, demand: Demand) -> NodeMask:
        causes = self._tally.nodes_by_cause[demand].items()
        return union(nodes for cause, nodes in causes if cause.has_devices)

    def _in_words(self, key: tuple[int, Demand, MemoryRequest | None, str]) -> str:
        position, demand, request, namespace = key
        text, _, afterword, blockers = self._tally.finding(position, demand, request).words()
        named = listed(_named(self._nodes.at(position), piece, namespace) for piece in blockers)
        return ". ".join(filter(None, (text, named and f"In the way: {named}", afterword)))

    def _unknown_profile(self, profile: str) -> str:
        offered, nodes = sorted(self._nodes.profiles), self._nodes
        message = f"No GPU on {counted(len(nodes), 'managed node')} has the profile {profile}."
        for nearest in difflib.get_close_matches(profile, offered, n=1, cutoff=0.5):
            message += f" Did you mean {resource_of(nearest)}?"
        message += f" On offer: {listed(offered, 24)}."
        if unavailable := nodes.where(_is_unavailable):
            first, count = next(nodes.among(unavailable)), counted(unavailable.bit_count(), "node")
            message += f" {count} unavailable, such as {first.name}: {first.observed.outage}."
        return message

    def _held(self, hold: Hold) -> Waiting:
        node = self._nodes[hold.node]
        blockers = {
            Slice(gpu, blocker): None
            for gpu, instance in hold.slices
            for clearing in node.gpus[gpu].clearings[instance.profile]
            if clearing.place == instance
            for blocker in in_order(clearing.blockers)
        }
        until = datetime.fromtimestamp(hold.until, UTC).strftime("%H:%M UTC")
        is_ordered = node.observed.policy.spec.ordered
        cause = "It is near the front of the line" if is_ordered else "Other pods have overtaken it"
        message = (
            f"{cause}, so node {hold.node} holds {devices_text(hold.slices)} for it until {until}."
        )
        if blockers:
            named = listed(_named(node, piece, hold.pod.namespace) for piece in blockers)
            message += f" Still in the way: {named}."
        return Waiting(hold.pod, Reason.SPACE_HELD, message)

    def _beside_other_plugins(
        self, pod: Pod, reason: Reason, message: str
    ) -> tuple[Reason, str, bool]:
        """Adds whether the pod is ours: other device plugins offer whole GPUs and shares too."""
        if pod.has_our_gate or pod.restriction or any(map(is_slice, pod.slices)):
            return reason, message, True
        resource, served = resource_of(min(pod.slices)), self._nodes.served
        if others := self._other_nodes[resource]:
            nodes = counted(others, "node")
            message += f" That leaves out {nodes} where another plugin offers {resource}."
            return reason, message, bool(served & self._filters.allowed(pod))
        return reason, message, resource != WHOLE_GPU or bool(served)

    def _other_nodes_with(self, resource: str) -> int:
        offering = (node for node in self._snapshot.nodes if node.allocatable.get(resource))
        infos = (self._nodes.get(node.name) for node in offering)
        return sum(not (info and info.observed.is_served) for info in infos)

    @cached_property
    def _finder(self) -> Finder:
        return self._preemptor.finder_on(self._nodes)


def _has_partition_policy(node: NodeInfo) -> bool:
    return node.observed.policy is not UNMANAGED


def _is_unavailable(node: NodeInfo) -> bool:
    return bool(node.observed.outage)


def _holder(node: NodeInfo, piece: Slice) -> str | None:
    reserved = (r.pod for r in node.reservations if piece in r.slices and not r.is_hold)
    return node.observed.holders.get(piece) or next(reserved, None)


def _named(node: NodeInfo, piece: Slice, namespace: str) -> str:
    """Events are read within a namespace, so they name no pod of another."""
    name = devices_text([piece])
    if node.observed.is_faulty(piece):
        return f"{name} (faulty)"
    if (device := node.pool.in_use.get(piece)) and device.total > 1:
        return f"{name} ({device.total - device.free} of {device.total} shares taken)"
    holder = _holder(node, piece)
    if holder is None:
        is_spare = piece in node.observed.set_aside
        return f"{name} (counted against a bound pod)" if is_spare else name
    its_namespace, _, pod = holder.partition("/")
    is_neighbour = its_namespace == namespace
    return f"{name} (pod {pod})" if is_neighbour else f"{name} (a pod of another namespace)"
