"""Chooses whom to evict for the entries that a plan leaves over, and sees each set through.

A set becomes a hold that names its victims, and is stored on their node. In later plans their
slices drain, they are evicted, and the entry takes the cleared space.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

from reslice.model.policies import EvictionMode
from reslice.planning.bitsets import NodeMask
from reslice.planning.decisions import Eviction, Hold
from reslice.planning.demand import Demand, Entry, Gang
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.other_plugins import OtherPlugins
from reslice.planning.preemption import sets
from reslice.planning.preemption.clearing import Clearance, Found
from reslice.planning.preemption.draining import drain_of
from reslice.planning.preemption.limits import Rate
from reslice.planning.preemption.moves import Mover
from reslice.planning.preemption.search import Finder, UnderWay, frees_enough
from reslice.planning.preemption.sets import VictimSet
from reslice.planning.preemption.victims import moved_among, slices_of
from reslice.planning.retries import Drained
from reslice.planning.scoring import Nodes
from reslice.planning.state import CycleState

LAST_CALL_SECONDS = 15
"""So close to its end, a hold might not outlast its victims."""

GUARDED = "a disruption budget protects pods in its way"
UNKNOWN_BUDGETS = "the planner cannot read PodDisruptionBudgets"
UNKNOWN_CLAIMS = "PersistentVolumeClaims were not read, so it is not known that the pod could start"


class Preemptor:
    def __init__(self, state: CycleState) -> None:
        self._state, self._snapshot = state, state.snapshot
        self._rate, self._under_way = Rate(state), UnderWay(state)
        self._preempting, self._moving = state.nodes.dra, 0
        if any(policy.spec.eviction != EvictionMode.NEVER for policy in state.snapshot.policies):
            by_mode = state.nodes.by(_eviction_mode)
            self._moving = by_mode.get(EvictionMode.DEFRAGMENT, 0)
            self._preempting |= by_mode.get(EvictionMode.PREEMPT, 0) | self._moving
        self._stored: dict[str, VictimSet] = {}
        self._standing: dict[str, VictimSet] = {}
        """By key, the stored sets that have been renewed, and the new ones."""
        self._avoided: dict[str, list[int]] = {}
        self._holdups: dict[str, str] = {}
        self._guarded: set[str] = set()
        """The entries whose search for a set has failed, and has met a budget."""
        self.evictions: dict[str, Eviction] = {}
        """By key, once `conclude` has run."""
        self.drained: dict[str, Drained] = {}
        self._note_stored_sets()

    def has_stored_set(self, entry: Entry) -> bool:
        return entry.key in self._stored

    def renew(self, entry: Entry) -> Hold | None:
        """Returns the hold of the entry's stored set, or ends the set if it no longer stands."""
        chosen = self._stored[entry.key]
        node = self._set_troubled(chosen.node, self._avoided[entry.key], False)
        self._standing[entry.key] = chosen
        if self._stands(chosen, node):
            return sets.hold_for(chosen, node)
        self.end(entry)
        return None

    def keep(self, entry: Entry) -> None:
        """Counts the entry against the resources of the node that is being cleared for it."""
        state, chosen = self._state, self._standing[entry.key]
        node = state.nodes[chosen.node]
        if not frees_enough(state, entry.pod, node, chosen.victims):
            self._holdups[entry.key] = "the node would have too little left for the pod"
        state.filters.assume(entry.pod, node.position)

    def end(self, entry: Entry) -> None:
        chosen = self._standing.pop(entry.key)
        self._under_way.remove(chosen)
        if not chosen.has_begun:
            self._rate.refund(entry.key)

    def preempt(self, unplaced: Sequence[Entry]) -> Iterator[Hold]:
        """Yields holds whose victims all have a lower priority."""
        state = self._state
        if state.nodes.dra:
            unplaced = [each for it in unplaced for each in (it, *state.fallbacks_of(it))]
        return self._choose(unplaced, self._preempting & state.nodes.live, moves=False)

    def defragment(self, unplaced: Sequence[Entry]) -> Iterator[Hold]:
        """Yields holds whose victims may also be movable pods that have a place elsewhere."""
        return self._choose(unplaced, self._moving & self._state.nodes.live, moves=True)

    def may_evict_for_gang(self, gang: Gang) -> bool:
        """A gang evicts by priority alone, and counts as one pod against the rate."""
        members = self._state.members(gang) if self._preempting else ()
        if not members or self._objection(moves=False) or any(map(self._objection_to, members)):
            return False
        is_hopeful = self._gang_finder.candidates(members[0], self._preempting, moves=False)
        return bool(is_hopeful) and all(map(self._may_evict_for, members))

    def victims_for_member(self, member: Entry, among: NodeMask) -> Found | None:
        """For a trial, which counts the victims against their budgets while it lasts."""
        state, budgets = self._state, self._under_way.budgets
        if not (found := self._gang_finder.find(member, among & self._preempting, moves=False)):
            return None
        budgets.spend(found.remaining)
        state.trials.on_revert(partial(budgets.spend, found.remaining, -1))
        victims = {victim.uid: victim for victim in found.victims}
        return Found(state.nodes[found.node], Clearance(found.slices, victims))

    def begin_for_gang(self, gang: Gang, found: Iterable[tuple[Entry, Found]]) -> dict[str, Hold]:
        """Returns, by key, the holds of the pods that have victims."""
        holds, counted_on = {}, None
        for entry, (node, (slices, victims)) in found:
            chosen = sets.victim_set(self._snapshot, entry, node, slices, victims)
            self._standing[entry.key] = chosen
            self._under_way.add(chosen)
            holds[entry.key] = sets.hold_for(chosen, node)
            counted_on = counted_on or (node.name if chosen.remaining else None)
        if counted_on:
            self._rate.count(gang.key, counted_on)
        return holds

    def conclude(self) -> None:
        for chosen in self._standing.values():
            node = self._state.nodes[chosen.node]
            holdup = self._holdup(chosen, node)
            due = not holdup and self._is_due(chosen, node)
            refusals = (self._snapshot.refusals.get(victim.uid) for victim in chosen.remaining)
            holdup = holdup or next(filter(None, refusals), None)
            eviction = sets.eviction_of(chosen, node)
            self.evictions[chosen.entry.key] = replace(eviction, due=due, holdup=holdup)
        self._wait_for_whole_gangs()
        self._rate.store()

    def _wait_for_whole_gangs(self) -> None:
        """No pod is evicted for a gang until all of its victims can be."""
        gang_of, evictions = self._state.gang_of, self.evictions
        early = {gang_of.get(key) for key, it in evictions.items() if it.remaining and not it.due}
        for key in [key for key in evictions if key in gang_of and gang_of[key] in early]:
            evictions[key] = replace(evictions[key], due=False)

    def why_not(self, finder: Finder, entry: Entry) -> str | None:
        """Says why an entry gets no set now, whether or not there is one."""
        state, among = self._state, self._preempting & self._state.nodes.live
        if not (among := among and among & state.filters.suitable(entry.pod)):
            return None
        if limit := self._objection_to(entry) or self._objection(bool(self._moving & among)):
            return limit
        is_guarded = entry.key in self._guarded or (
            self._may_evict_for(entry)
            and (
                finder.is_guarded(entry, self._preempting & state.nodes.live, moves=False)
                or finder.is_guarded(entry, self._moving & state.nodes.live, moves=True)
            )
        )
        return GUARDED if is_guarded else None

    def finder_on(self, nodes: Nodes) -> Finder:
        """Returns a finder for `why_not`, `advice` and `dry_run`, which change nothing."""
        return Finder(self._state, nodes, self._under_way, nodes.live | nodes.dry_run)

    def advice(self, finder: Finder, entry: Entry) -> Eviction | None:
        """Returns what would be evicted if every policy had `eviction: Defragment`."""
        return self._what_if(finder, entry, finder.replacing_on, finder.replacing_on)

    def dry_run(self, finder: Finder, entry: Entry) -> Eviction | None:
        """Returns what the policies that are a dry run would evict."""
        among = self._preempting & finder.nodes.dry_run
        return self._what_if(finder, entry, among, among & self._moving) if among else None

    def _note_stored_sets(self) -> None:
        """Whatever their priority, sets that are under way keep their victims and their budget."""
        state = self._state
        for key, (name, hold) in state.stored.items():
            gang = state.gang_of.get(key)
            is_extra = gang is not None and key not in gang.together
            if hold.victims and key in state.entries and not (key in state.outcomes or is_extra):
                entry, node = state.entries[key], state.nodes[name]
                self._stored[key] = sets.victim_set(
                    self._snapshot, entry, node, hold.slices, hold.victims, hold.until
                )
        for chosen in sorted(self._stored.values(), key=lambda s: (not s.has_begun, s.entry.turn)):
            key, gpus = chosen.entry.key, state.nodes[chosen.node].gpus
            if not self._under_way.budgets.covers(chosen.remaining):
                self._holdups[key] = "a disruption budget no longer allows the set"
            self._under_way.add(chosen)
            # A higher priority may take the set's space, but only if no other GPU will do.
            self._avoided[key] = [i for i in chosen.gpus if i in gpus and not gpus[i].troubled]
            self._set_troubled(chosen.node, self._avoided[key], True)

    def _set_troubled(self, name: str, indices: Sequence[int], troubled: bool) -> NodeInfo:
        node = self._state.nodes[name]
        changed = {index: node.gpus[index].but(troubled=troubled) for index in indices}
        self._state.nodes.put(node := node._replace(gpus={**node.gpus, **changed}))
        return node

    def _choose(self, unplaced: Sequence[Entry], among: NodeMask, moves: bool) -> Iterator[Hold]:
        state, budgets = self._state, self._under_way.budgets
        if not among or self._objection(moves):
            return
        # The likes of the entries that got no set, and whether a budget was in their way.
        failed: dict[Hashable, bool] = {}
        for entry in self._with_candidates(unplaced, among, moves):
            pod = entry.pod
            if entry.key in self._standing or self._objection_to(entry):
                continue
            # The search for an entry with a hold may count on that space too.
            kind = entry.key if entry.key in state.holds else state.kind(entry), entry.demand
            like = kind, pod.priority, pod.may_preempt, pod.evictability, pod.has_own_scheduler
            if like not in failed:
                refusals = budgets.refusals
                if found := self._may_evict_for(entry) and self._finder.find(entry, among, moves):
                    yield self._begin(found)
                    if self._objection(moves):
                        return
                    continue
                failed[like] = budgets.refusals > refusals
            if failed[like]:
                self._guarded.add(entry.key)

    def _with_candidates(
        self, entries: Sequence[Entry], among: NodeMask, moves: bool
    ) -> Iterator[Entry]:
        """Skips the entries whose demand and priority rule out every node: most of a backlog."""
        holds, known = self._state.holds, dict[tuple[Demand, int], bool]()
        for entry in entries:
            if entry.key in holds:
                yield entry
                continue
            if (key := (entry.demand, entry.turn[0])) not in known:
                known[key] = self._finder.candidates(entry, among, moves) is not None
            if known[key]:
                yield entry

    def _begin(self, chosen: VictimSet) -> Hold:
        entry = chosen.entry
        self._standing[entry.key] = chosen
        self._under_way.add(chosen)
        self.keep(entry)
        if chosen.remaining:
            self._rate.count(entry.key, chosen.node)
        return sets.hold_for(chosen, self._state.nodes[chosen.node])

    def _objection_to(self, entry: Entry) -> str | None:
        if entry.pod.claims and self._snapshot.claims is None:
            return UNKNOWN_CLAIMS
        return self._rate.objection_to(entry.key)

    def _objection(self, moves: bool) -> str | None:
        if self._snapshot.budgets is None:
            return UNKNOWN_BUDGETS
        # A second move would count on the place that the first one's replacements are to take.
        if moves and any(chosen.moves for chosen in self._standing.values()):
            return "pods are being moved for another pod, and one such set goes at a time"
        return self._rate.objection

    def _may_evict_for(self, entry: Entry) -> bool:
        """Not for a pod that has declined slices, nor for one whose scheduler's mind is unknown."""
        pod, attempts = entry.pod, self._state.attempts.get(entry.key)
        if pod.has_own_scheduler or (attempts and attempts.declined_nodes):
            return False
        # The scheduler has not looked at a gated pod, and may well have a place for it.
        return not (pod.has_our_gate and not pod.memory_request and self._others.node_for(pod))

    def _what_if(
        self, finder: Finder, entry: Entry, preempting: NodeMask, moving: NodeMask
    ) -> Eviction | None:
        if entry.key in self._standing or not self._may_evict_for(entry):
            return None
        found = finder.find(entry, preempting, False) or finder.find(entry, moving, True)
        return (
            sets.eviction_of(found, finder.nodes[found.node]) if found and found.remaining else None
        )

    def _stands(self, chosen: VictimSet, node: NodeInfo) -> bool:
        """Once a pod has been evicted, the set is worth waiting for until its time is up."""
        state = self._state
        allowed = state.filters.allowed_but_for_resources(chosen.entry.pod) & state.nodes.live
        if chosen.until <= state.now or not node.is_in(allowed):
            return False
        is_refused = any(victim.uid in self._snapshot.refusals for victim in chosen.remaining)
        is_refused |= chosen.entry.key in self._holdups
        is_wanted = chosen.has_begun or (sets.is_permitted(chosen, node) and not is_refused)
        return is_wanted and sets.is_possible(chosen, node)

    def _holdup(self, chosen: VictimSet, node: NodeInfo) -> str | None:
        state, entry = self._state, chosen.entry
        if not chosen.remaining:
            return None
        if self._snapshot.budgets is None:
            return UNKNOWN_BUDGETS
        if not sets.is_permitted(chosen, node):
            return "the policy or a victim no longer allows it"
        if entry.key in self._holdups:
            return self._holdups[entry.key]
        if not sets.suffices(chosen, node.without_hold(state.holds[entry.key])):
            return "a slice whose pod is not known is in the way"
        if sets.has_idle_victim(chosen, node):
            return "a victim is no longer known to hold a slice"
        moved = moved_among(chosen.remaining, entry.pod)
        mover = Mover(state, state.nodes, state.nodes.live)
        if moved and not mover.all_fit(entry.pod, node, chosen.victims, moved, self._finder.steps):
            return "the replacements no longer fit elsewhere"
        return None

    def _is_due(self, chosen: VictimSet, node: NodeInfo) -> bool:
        """Whether the victims' slices are off offer, so that they can be evicted."""
        key, now = chosen.entry.key, self._state.now
        if chosen is not self._stored.get(key) or not chosen.remaining:
            return False
        remaining = {victim.uid for victim in chosen.remaining}
        theirs = [piece for piece, _ in slices_of(node, remaining) if piece.gpu in chosen.gpus]
        drained, due_at = drain_of(node, theirs, self._snapshot.retries.drained.get(key), now)
        if drained:
            self.drained[key] = drained
        if due_at < math.inf:
            self._state.reviews.append(due_at)
        return due_at <= now < chosen.until - LAST_CALL_SECONDS

    @cached_property
    def _finder(self) -> Finder:
        return Finder(self._state, self._state.nodes, self._under_way, self._state.nodes.live)

    @cached_property
    def _gang_finder(self) -> Finder:
        """With steps of its own, so that gangs which cannot fit leave single pods theirs."""
        return Finder(self._state, self._state.nodes, self._under_way, self._state.nodes.live)

    @cached_property
    def _others(self) -> OtherPlugins:
        return OtherPlugins(self._state)


def _eviction_mode(node: NodeInfo) -> EvictionMode:
    return node.observed.policy.spec.eviction
