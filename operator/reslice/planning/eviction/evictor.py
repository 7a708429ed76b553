"""Chooses whom to evict for the pods that a plan leaves over.

Preemption has its turn with the pod's priority, before lower ones fill the space. Moves come last,
because replacements may count only on what every waiting pod has left.
"""

import heapq
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property

from reslice.model.pods import Pod
from reslice.model.policies import EvictionMode
from reslice.planning.decisions import Eviction
from reslice.planning.eviction.finder import Finder, described
from reslice.planning.eviction.limits import Allowance, Pace
from reslice.planning.eviction.ongoing import UNKNOWN_BUDGETS, Ongoing
from reslice.planning.nodes.sites import nodes_of
from reslice.planning.placing.draft import Draft
from reslice.planning.placing.elsewhere import Elsewhere
from reslice.planning.placing.holds import Held
from reslice.planning.placing.queues import Queue
from reslice.planning.snapshot import Snapshot

GUARDED = "a disruption budget protects pods in its way"
UNKNOWN_CLAIMS = "PersistentVolumeClaims were not read, so it is not known that the pod could start"

_Failed = dict[Hashable, bool]
"""The rights with which no set was found for a queue, and whether a budget was in the way."""


class Evictor:
    def __init__(
        self, draft: Draft, snapshot: Snapshot, held: Iterable[Held], waiting: Iterable[Pod]
    ) -> None:
        self._draft, self._board, self._snapshot = draft, draft.board, snapshot
        self._pace = Pace(draft, waiting)
        self._allowance = Allowance(snapshot.budgets or ())
        self._finder = Finder(draft, snapshot, self._allowance, self._board.live)
        self._preempting = self._nodes_under(EvictionMode.PREEMPT, EvictionMode.DEFRAGMENT)
        self._moving = self._nodes_under(EvictionMode.DEFRAGMENT)
        self._guarded: set[str] = set()
        """The pods whose search for a set has failed, and has met a budget."""
        self.ongoing = Ongoing(draft, snapshot, held, self._finder, self._pace)

    def preempt(self, queues: Sequence[Queue]) -> None:
        self._choose_for(queues, self._preempting & self._board.live, moves=False)

    def defragment(self, queues: Sequence[Queue]) -> None:
        self._choose_for(queues, self._moving & self._board.live, moves=True)

    def advice(self, pod: Pod) -> Eviction | None:
        """What would be evicted if every policy had `eviction: Defragment`."""
        nodes = self._board.live | self._board.rehearsals
        return self._what_if(self._another_finder(), pod, nodes, nodes)

    def rehearsal(self, pod: Pod) -> Eviction | None:
        """What the policies that are a dry run would evict."""
        dry_run = self._board.rehearsals
        preempting, moving = self._preempting & dry_run, self._moving & dry_run
        return self._what_if(self._rehearser, pod, preempting, moving) if preempting else None

    def why_not(self, pod: Pod) -> str | None:
        """Why a pod gets no set now, whether or not there is one."""
        board, preempting, moving = self._board, self._preempting, self._moving
        if not (nodes := preempting and preempting & board.live & board.filters.suitable(pod)):
            return None
        limit = self._objection_to(pod) or self._objection(bool(moving & nodes))
        return limit or (GUARDED if pod.uid in self._guarded else None)

    def _choose_for(self, queues: Sequence[Queue], nodes: int, moves: bool) -> None:
        if not nodes:
            return
        turns = (self._hopeful(queue) for queue in queues)
        for pod, failed in heapq.merge(*turns, key=lambda turn: self._board.turn_of(turn[0])):
            if self._objection(moves):
                return
            if pod.uid in self.ongoing.served or self._objection_to(pod):
                continue
            refusals = self._allowance.refusals
            if found := self._may_evict_for(pod) and self._finder.find(pod, nodes, moves):
                self.ongoing.begin(pod, found)
                continue
            failed[_rights_of(pod)] = met_a_budget = self._allowance.refusals > refusals
            if met_a_budget:
                self._guarded.add(pod.uid)

    def _hopeful(self, queue: Queue) -> Iterator[tuple[Pod, _Failed]]:
        """Skips each pod for whose like the caller has noted a failure by then."""
        failed: _Failed = {}
        for pod in queue.waiting:
            if (rights := _rights_of(pod)) not in failed:
                yield pod, failed
            elif failed[rights]:
                self._guarded.add(pod.uid)

    def _objection_to(self, pod: Pod) -> str | None:
        if pod.claims and self._snapshot.claims is None:
            return UNKNOWN_CLAIMS
        return self._pace.objection_to(pod)

    def _objection(self, moves: bool) -> str | None:
        if self._snapshot.budgets is None:
            return UNKNOWN_BUDGETS
        # A second move would count on the place that the first one's replacements are to take.
        if moves and self.ongoing.is_moving_pods:
            return "pods are being moved for another pod, and one such set goes at a time"
        return self._pace.objection

    def _may_evict_for(self, pod: Pod) -> bool:
        """Not one that has declined slices, nor one whose scheduler's mind is unknown."""
        lapses = self._draft.lapses.get(pod.uid)
        if pod.has_own_scheduler or (lapses and lapses.declined_nodes):
            return False
        # The scheduler has not looked at a gated pod, and may well have a place for it.
        return not (pod.has_our_gate and not pod.memory_request and self._elsewhere.node_for(pod))

    def _what_if(self, finder: Finder, pod: Pod, preempting: int, moving: int) -> Eviction | None:
        if pod.uid in self.ongoing.evictions or not self._may_evict_for(pod):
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
    def _elsewhere(self) -> Elsewhere:
        return Elsewhere(self._board, self._snapshot)

    def _nodes_under(self, *modes: EvictionMode) -> int:
        names = {p.name for p in self._snapshot.policies if p.spec.eviction in modes}
        sites = self._board.sites if names else ()
        return nodes_of(site for site in sites if site.survey.policy.name in names)


def _rights_of(pod: Pod) -> Hashable:
    """The pods of one queue fit alike, but may differ in their right to evict."""
    return pod.may_preempt, pod.tenure, pod.has_own_scheduler
