"""Sees the chosen sets through, from plan to plan. Each is a hold that names its victims."""

from collections.abc import Iterable, Set
from dataclasses import replace

from reslice.model.pods import Pod
from reslice.model.reservations import Reservation
from reslice.planning.decisions import Eviction
from reslice.planning.eviction.draining import Drain
from reslice.planning.eviction.finder import Finder, Found, described, moved_among
from reslice.planning.eviction.limits import Pace
from reslice.planning.eviction.underway import HOLD_SECONDS, Underway
from reslice.planning.placing.choices import choice_on
from reslice.planning.placing.draft import Draft
from reslice.planning.placing.holds import Held
from reslice.planning.placing.regions import closing
from reslice.planning.setbacks import Drained
from reslice.planning.snapshot import Snapshot

DRAIN_SECONDS = 2
"""The agent lowers a node's counts first, and withdraws the slices once no bind is on its way."""
DOUBT_SECONDS = 10
"""Where the count cannot tell the victims' slices from others that were asked to drain."""
LAST_CALL_SECONDS = 15
"""So close to its end, a hold might not outlast its victims."""

UNKNOWN_BUDGETS = "the planner cannot read PodDisruptionBudgets"


class Ongoing:
    def __init__(
        self, draft: Draft, snapshot: Snapshot, held: Iterable[Held], finder: Finder, pace: Pace
    ) -> None:
        self._draft, self._board, self._snapshot = draft, draft.board, snapshot
        self._finder, self._allowance, self._pace = finder, finder.allowance, pace
        self._stored = [Underway(*entry, snapshot) for entry in held]
        self._standing: list[Underway] = []
        """The stored sets that have been found to stand, and the new ones."""
        self._holdups: dict[str, str] = {}
        self.evictions: dict[str, Eviction] = {}
        """By the waiting pod's UID, once `conclude` has run."""
        self.drained: dict[str, Drained] = {}
        # Whatever their priority, sets that are under way keep their victims and their budget.
        turn_of = self._board.turn_of
        for underway in sorted(self._stored, key=lambda u: (not u.has_begun, turn_of(u.pod))):
            if not self._allowance.covers(underway.remaining):
                self._holdups[underway.pod.uid] = "a disruption budget no longer allows the set"
            self._claim(underway)
            self._board.rearrange(underway.site, underway.shunned())

    @property
    def priorities(self) -> set[int]:
        return {underway.pod.priority for underway in self._stored}

    @property
    def served(self) -> Set[str]:
        """The UIDs of the pods that have a set."""
        return {underway.pod.uid for underway in self._standing}

    @property
    def is_moving_pods(self) -> bool:
        return any(underway.moves for underway in self._standing)

    def enforce(self, priority: int) -> list[Pod]:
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
            nodes = board.live_nodes_for(pod)
            there = site.is_in(nodes) and choice_on(site, pod.slices, opened, pod.memory_request)
            if choice := there or board.best(pod, nodes):
                board.rearrange(site, opened)
                draft.commit(pod, choice)
                draft.placements[-1] = replace(draft.placements[-1], cleared=True)
                self._standing.remove(underway)
                self._end(underway)
            else:
                self._hold(underway)
                holding.append(pod)
        return holding

    def begin(self, pod: Pod, found: Found) -> None:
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

    def conclude(self) -> None:
        for underway in self._standing:
            holdup = self._holdup(underway)
            due = not holdup and self._is_due(underway)
            refusals = (self._snapshot.refusals.get(victim.uid) for victim in underway.remaining)
            holdup = holdup or next(filter(None, refusals), None)
            eviction = described(underway.pod, underway.found)
            self.evictions[underway.pod.uid] = replace(eviction, due=due, holdup=holdup)
        self._pace.store()

    def _lift_hold(self, pod: Pod) -> None:
        """Ends its ordinary hold, or the pause that follows one."""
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
        """Keeps other sets off its victims, its GPUs and its part of the budgets."""
        self._allowance.spend(underway.remaining)
        self._finder.spared.update(underway.hold.victims)
        self._finder.spoken_for.update((underway.site.name, s.gpu) for s in underway.hold.slices)

    def _end(self, underway: Underway) -> None:
        if not underway.has_begun:
            self._pace.refund(underway.pod)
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
        """Whether the victims' slices have been off offer for long enough to evict them."""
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
