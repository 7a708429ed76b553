"""The evictions of one plan. Each is a hold that names its victims.

Preemption has its turn with the pod's priority, before lower ones fill the space. Moves come last,
because replacements may count only on what every waiting pod has left.
"""

from collections.abc import Hashable, Iterable, Sequence, Set
from dataclasses import replace
from functools import cached_property

from reslice.model.pods import Pod
from reslice.model.policies import EvictionMode
from reslice.model.reservations import Reservation
from reslice.planning.choices import choice_on
from reslice.planning.decisions import Eviction
from reslice.planning.draft import Draft
from reslice.planning.elsewhere import Elsewhere
from reslice.planning.eviction.draining import Drain
from reslice.planning.eviction.finder import Finder, Found, described, moved_among
from reslice.planning.eviction.limits import Allowance, Pace, is_receipt
from reslice.planning.eviction.underway import HOLD_SECONDS, Underway
from reslice.planning.queues import Queue, rank
from reslice.planning.regions import closing
from reslice.planning.serving import commit
from reslice.planning.setbacks import Drained
from reslice.planning.sites import Site
from reslice.planning.snapshot import Snapshot

DRAIN_SECONDS = 2
"""The agent lowers a node's counts first, and withdraws the slices once no bind is on its way."""
DOUBT_SECONDS = 10
"""Where the count cannot tell the victims' slices from others that were asked to drain."""
LAST_CALL_SECONDS = 15
"""So close to its end, a hold might not outlast its victims."""

UNKNOWN_BUDGETS = "the planner cannot read PodDisruptionBudgets"
GUARDED = "a disruption budget protects pods in its way"


class Evictor:
    def __init__(
        self,
        draft: Draft,
        snapshot: Snapshot,
        held: Iterable[tuple[Pod, Site, Reservation]],
        waiting: Iterable[Pod],
    ) -> None:
        self._draft, self._board, self._snapshot = draft, draft.board, snapshot
        self._stored = [Underway(*entry, snapshot) for entry in held]
        receipts = [
            (site, reservation)
            for site in self._board.sites
            for reservation in site.survey.node.spec.reservations
            if is_receipt(reservation)
        ]
        self._pace = Pace(draft, receipts, {pod.uid for pod in waiting} if receipts else set())
        self._allowance = Allowance(snapshot.budgets or ())
        self._finder = Finder(draft, snapshot, self._allowance, self._board.live)
        self._standing: list[Underway] = []
        self._holdups: dict[str, str] = {}
        self._guarded: set[str] = set()
        """The pods whose search for a set has failed, and has met a budget."""
        self.evictions: dict[str, Eviction] = {}
        self.drained: dict[str, Drained] = {}
        # Whatever their priority, sets that are under way keep their victims and their budget.
        for underway in sorted(self._stored, key=lambda u: (not u.has_begun, rank(u.pod))):
            if not self._allowance.covers(underway.remaining):
                self._holdups[underway.pod.uid] = "a disruption budget no longer allows the set"
            self._claim(underway)
            self._board.rearrange(underway.site, underway.shunned())

    @property
    def priorities(self) -> set[int]:
        return {underway.pod.priority for underway in self._stored}

    def close(self, priority: int) -> list[Pod]:
        """Puts the stored holds of one priority in force. Returns the pods that lose theirs."""
        released = []
        for underway in (u for u in self._stored if u.pod.priority == priority):
            self._board.rearrange(underway.site, underway.unshunned())
            if self._stands(underway):
                self._board.rearrange(underway.site, underway.closed())
                self._standing.append(underway)
            else:
                self._end(underway)
                released.append(underway.pod)
        return released

    def resume(self, priority: int) -> list[Pod]:
        """Serves those of their pods that fit by now, there or elsewhere. Returns the others."""
        draft, board, holding = self._draft, self._board, []
        for underway in [u for u in self._standing if u.pod.priority == priority]:
            pod, site, opened = underway.pod, underway.site, underway.opened()
            nodes = board.filters.allowed(pod) & board.live
            there = nodes >> site.position & 1 and choice_on(site, pod.slices, opened, pod.wish)
            if choice := there or board.best(pod, nodes):
                board.rearrange(site, opened)
                commit(draft, pod, choice)
                draft.placements[-1] = replace(draft.placements[-1], cleared=True)
                self._standing.remove(underway)
                self._end(underway)
            else:
                self._hold(underway)
                holding.append(pod)
        return holding

    def preempt(self, queues: Sequence[Queue]) -> None:
        self._choose_for(queues, self._with_modes[0] & self._board.live, moves=False)

    def defragment(self, queues: Sequence[Queue]) -> None:
        self._choose_for(queues, self._with_modes[1] & self._board.live, moves=True)

    def conclude(self) -> None:
        for underway in self._standing:
            holdup = self._holdup(underway)
            due = not holdup and self._is_due(underway)
            refusals = (self._snapshot.refusals.get(victim.uid) for victim in underway.remaining)
            holdup = holdup or next(filter(None, refusals), None)
            eviction = described(underway.pod, underway.found)
            self.evictions[underway.pod.uid] = replace(eviction, due=due, holdup=holdup)
        self._pace.store()

    @property
    def served(self) -> Set[str]:
        """The UIDs of the pods that have a set."""
        return {underway.pod.uid for underway in self._standing}

    def advice(self, pod: Pod) -> Eviction | None:
        nodes = self._board.live | self._board.rehearsals
        return self._what_if(self._another_finder(), pod, nodes, nodes)

    def rehearsal(self, pod: Pod) -> Eviction | None:
        """What the policies that are a dry run would evict."""
        preempting, moving = (nodes & self._board.rehearsals for nodes in self._with_modes)
        return self._what_if(self._rehearser, pod, preempting, moving) if preempting else None

    def excuse(self, pod: Pod) -> str | None:
        """Why a pod gets no set now, whether or not there is one."""
        board, (preempting, moving) = self._board, self._with_modes
        if not (nodes := preempting and preempting & board.live & board.filters.suitable(pod)):
            return None
        limit = self._pace.objection_to(pod) or self._objection(bool(moving & nodes))
        return limit or (GUARDED if pod.uid in self._guarded else None)

    def _what_if(self, finder: Finder, pod: Pod, preempting: int, moving: int) -> Eviction | None:
        if pod.uid in self.evictions or not self._is_worthy(pod):
            return None
        found = finder.find(pod, preempting, False) or finder.find(pod, moving, True)
        eviction = found and described(pod, found)
        return eviction if eviction and eviction.remaining else None

    @cached_property
    def _rehearser(self) -> Finder:
        return self._another_finder()

    def _another_finder(self) -> Finder:
        nodes = self._board.live | self._board.rehearsals
        finder = Finder(self._draft, self._snapshot, self._allowance, nodes)
        finder.spared, finder.spoken_for = self._finder.spared, self._finder.spoken_for
        return finder

    @cached_property
    def _with_modes(self) -> tuple[int, int]:
        """The nodes whose policies preempt, and those whose policies move pods too."""
        return self._with_mode(EvictionMode.PREEMPT), self._with_mode(EvictionMode.DEFRAGMENT)

    def _with_mode(self, least: EvictionMode) -> int:
        modes = {least, EvictionMode.DEFRAGMENT}
        names = {p.name for p in self._snapshot.policies if p.spec.eviction in modes}
        sites = self._board.sites if names else ()
        return sum(1 << site.position for site in sites if site.survey.policy.name in names)

    def _is_worthy(self, pod: Pod) -> bool:
        """Not one that has declined slices, nor one whose scheduler's mind is unknown."""
        lapses = self._draft.setbacks.get(pod.uid)
        if pod.has_own_scheduler or (lapses and lapses.declined_nodes):
            return False
        # The scheduler has not looked at a gated pod, and may well have a place for it.
        return not (pod.queued and not pod.wish and self._elsewhere.node_for(pod))

    @cached_property
    def _elsewhere(self) -> Elsewhere:
        return Elsewhere(self._board, self._snapshot)

    def _choose_for(self, queues: Sequence[Queue], nodes: int, moves: bool) -> None:
        if not nodes:
            return
        heads = sorted((rank(q.head), at) for at, q in enumerate(queues) if q.head)
        for _, at in heads:
            failed: dict[Hashable, bool] = {}
            for pod in queues[at].waiting:
                # The pods of one queue fit alike, but may differ in their right to evict.
                if (rights := (pod.may_preempt, pod.tenure, pod.has_own_scheduler)) in failed:
                    if failed[rights]:
                        self._guarded.add(pod.uid)
                    continue
                if self._objection(moves):
                    return
                if pod.uid in self.served or self._pace.objection_to(pod):
                    continue
                refusals = self._allowance.refusals
                if found := self._is_worthy(pod) and self._finder.find(pod, nodes, moves):
                    self._begin(pod, found)
                else:
                    failed[rights] = self._allowance.refusals > refusals
                    if failed[rights]:
                        self._guarded.add(pod.uid)

    def _objection(self, moves: bool) -> str | None:
        if self._snapshot.budgets is None:
            return UNKNOWN_BUDGETS
        # A second move would count on the place that the first one's replacements are to take.
        if moves and any(u.moves for u in self._standing):
            return "pods are being moved for another pod, and one such set goes at a time"
        return self._pace.objection

    def _begin(self, pod: Pod, found: Found) -> None:
        site, slices, victims = found
        self._lift_hold(pod)
        gpus = {piece.gpu for piece in slices}
        for other in self._finder.outranked_holds(pod, site):
            if any(piece.gpu in gpus for piece in other.slices):
                self._lift_hold(other.pod)
        uids = tuple(sorted(victim.uid for victim in victims))
        until = int(self._draft.now) + HOLD_SECONDS
        hold = Reservation(pod.key, pod.uid, slices, until, held=True, victims=uids)
        underway = Underway(pod, site, hold, self._snapshot)
        self._board.rearrange(site, underway.closed())
        self._claim(underway)
        self._standing.append(underway)
        self._hold(underway)
        if underway.remaining:
            self._pace.count(pod, site)

    def _lift_hold(self, pod: Pod) -> None:
        """An ordinary one, or the rest after it."""
        self._draft.holds[:] = [hold for hold in self._draft.holds if hold.pod.uid != pod.uid]
        for site in [site for site in self._board.sites if site.reservations]:
            for reservation in (r for r in site.reservations if r.uid == pod.uid):
                self._board.rearrange(site, closing(site.spaces, reservation.slices, False))
                site.reservations = tuple(r for r in site.reservations if r.uid != pod.uid)

    def _hold(self, underway: Underway) -> None:
        pod, site = underway.pod, underway.site
        if not self._finder.frees_enough(pod, site, underway.victims):
            self._holdups[pod.uid] = "the node would have too little left for the pod"
        self._board.filters.assume(pod, site.position)
        self._draft.hold(pod, site, underway.hold)

    def _claim(self, underway: Underway) -> None:
        self._allowance.spend(underway.remaining)
        self._finder.spared.update(underway.hold.victims)
        self._finder.spoken_for.update((underway.site.name, s.gpu) for s in underway.hold.slices)

    def _end(self, underway: Underway) -> None:
        if not underway.has_begun:
            self._pace.excuse(underway.pod)
        self._allowance.spend(underway.remaining, -1)
        self._finder.spared -= set(underway.hold.victims) - self._snapshot.refusals.keys()
        self._finder.spoken_for -= {(underway.site.name, s.gpu) for s in underway.hold.slices}

    def _stands(self, underway: Underway) -> bool:
        """Once a pod has been evicted, the set is worth waiting for until its time is up."""
        board, position = self._board, underway.site.position
        nodes = board.filters.allowed(replace(underway.pod, requests={})) & board.live
        if underway.hold.until <= self._draft.now or not nodes >> position & 1:
            return False
        is_refused = any(victim.uid in self._snapshot.refusals for victim in underway.remaining)
        is_refused |= underway.pod.uid in self._holdups
        is_wanted = underway.has_begun or (underway.is_permitted() and not is_refused)
        return is_wanted and underway.is_possible()

    def _holdup(self, underway: Underway) -> str | None:
        pod, site = underway.pod, underway.site
        if not underway.remaining:
            return None
        if self._snapshot.budgets is None:
            return UNKNOWN_BUDGETS
        if not underway.is_permitted():
            return "the policy or a victim no longer allows it"
        if pod.uid in self._holdups:
            return self._holdups[pod.uid]
        if not underway.suffices():
            return "a slice whose pod is not known is in the way"
        if underway.has_idle_victim():
            return "a victim is no longer known to hold a slice"
        moved, finder = moved_among(underway.remaining, pod), self._finder
        if moved and not finder.mover.all_fit(
            pod, site, site.spaces, underway.victims, moved, finder.steps
        ):
            return "the replacements no longer fit elsewhere"
        return None

    def _is_due(self, underway: Underway) -> bool:
        if underway not in self._stored or not underway.remaining:
            return False
        now, drain, is_due = self._draft.now, underway.drain(), False
        for name, states, seconds in (
            ("drained", {Drain.DONE}, DRAIN_SECONDS),
            ("likely drained", {Drain.DONE, Drain.LIKELY}, DOUBT_SECONDS),
        ):
            known = self._snapshot.setbacks.get(key := f"{name}/{underway.pod.uid}")
            if drain in states:
                since = min(known.since, now) if isinstance(known, Drained) else now
                self.drained[key] = Drained(since)
                self._draft.reviews.append(since + seconds)
                is_due |= since + seconds <= now
            elif drain is Drain.UNCHANGED and isinstance(known, Drained):
                self.drained[key] = known  # Or each carve on a busy node would restart the wait.
        return is_due and now < underway.hold.until - LAST_CALL_SECONDS
