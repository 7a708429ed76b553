"""`plan(snapshot)`: which pod gets which slices, and what must be carved for that.

The package's `__init__.py` explains the words used here.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from reslice.model.annotations import Spec
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.reservations import Reservation
from reslice.planning.cache import PlanCache
from reslice.planning.collector import collector_paused
from reslice.planning.decisions import Change, Plan, Release
from reslice.planning.eviction.evictor import Evictor
from reslice.planning.explaining.reasons import Explainer, not_translated
from reslice.planning.nodes.jams import lasting_from
from reslice.planning.nodes.sites import Site
from reslice.planning.nodes.specs import spec_of, with_sharing
from reslice.planning.ordering.gates import releases
from reslice.planning.ordering.line import Line
from reslice.planning.placing.board import Board, filters_of
from reslice.planning.placing.commitments import honour
from reslice.planning.placing.draft import Draft
from reslice.planning.placing.holds import Held, Holder, rest_after_holds, resume_holds
from reslice.planning.placing.probes import probe
from reslice.planning.placing.queues import Queue, queues_of, rank
from reslice.planning.placing.serving import Round
from reslice.planning.setbacks import SCOUTING_KEY, GpuFailures, Lapses, Setback, Theft, theft_key
from reslice.planning.sharing.demand import with_shares
from reslice.planning.snapshot import Snapshot

__all__ = ["PlanCache", "plan"]

_Stored = Mapping[str, tuple[Node, Reservation]]
"""The reservations in the nodes' specs, by pod UID."""


class _Pods(NamedTuple):
    bound: dict[str, list[Pod]]
    """By node."""
    waiting: list[Pod]
    admitted: list[Pod]
    """They seem to wait, but an agent names them as holders. They are in `bound` too."""
    others: list[Pod]
    """Pending, but for no device that reslice offers."""


@collector_paused()
def plan(snapshot: Snapshot, memory: PlanCache | None = None) -> Plan:
    """The same snapshot always gives the same plan. A `memory` of the last one only saves time."""
    # 1. Sort the pods, and survey the nodes.
    memory = memory or PlanCache()
    snapshot = replace(snapshot, pods=with_shares(tuple(snapshot.pods), snapshot.shared_resources))
    stored = {r.uid: (node, r) for node in snapshot.nodes for r in node.spec.reservations}
    pods = _sort_pods(snapshot, stored)
    draft = Draft(_board(snapshot, pods.bound, memory), snapshot.now)
    if snapshot.setbacks:
        _recall_setbacks(draft, snapshot.setbacks, [*pods.waiting, *pods.admitted])

    # 2. Keep the promises of earlier plans and of the scheduler.
    unpromised, held = _honour_commitments(draft, pods, _on_live_nodes(draft.board, stored))
    evictor = Evictor(draft, snapshot, [h for h in held if h.reservation.victims], pods.waiting)
    held = [h for h in held if not h.reservation.victims]

    # 3. Place the other pods, one priority after another.
    left_over = _serve_by_priority(draft, evictor, unpromised, held, snapshot.may_hold)

    # 4. For those left over, move running pods, or see what a GPU offers with MIG on.
    evictor.defragment(left_over)
    evictor.ongoing.conclude()
    probe(draft.board, left_over)
    draft.told += not_translated(pods.others, snapshot.nodes)

    # 5. Open gates. Not that of a pod with a set: the scheduler could preempt a second one for it.
    pending = [p for p in (*pods.waiting, *pods.others) if p.uid not in evictor.ongoing.evictions]
    released = tuple(releases(draft, snapshot, pending))

    # 6. Turn the draft into specs.
    return _conclude(snapshot, draft, evictor, left_over, released, memory)


def _sort_pods(snapshot: Snapshot, stored: _Stored) -> _Pods:
    bound: dict[str, list[Pod]] = {node.name: [] for node in snapshot.nodes}
    waiting, admitted, others = [], [], []
    for pod in snapshot.pods:
        if pod.node:
            if not (pod.finished or pod.placeholder) and pod.node in bound:
                bound[pod.node].append(pod)
        elif not pod.waits_for_slices:
            others += [pod] if pod.is_pending else []
        elif pod.uid in stored and _holds_already(pod, *stored[pod.uid], snapshot.now):
            bound[stored[pod.uid][0].name].append(pod)
            admitted.append(pod)
        else:
            waiting.append(pod)
    return _Pods(bound, waiting, admitted, others)


def _holds_already(pod: Pod, node: Node, reservation: Reservation, now: float) -> bool:
    """The agent's word that a pod holds its slices can outrun the pod's own update.

    It counts only while the reservation does, since the holder may be an earlier pod of that name.
    """
    holding = any(pod.key in holders.values() for holders in node.status.holders.values())
    return holding and reservation.until > now and not (reservation.held or pod.has_our_gate)


def _board(snapshot: Snapshot, bound: Mapping[str, Sequence[Pod]], memory: PlanCache) -> Board:
    surveys = memory.surveys(snapshot, bound)
    filters = filters_of(snapshot, surveys, [survey.spare for survey in surveys])
    sites = [Site(position, survey) for position, survey in enumerate(surveys)]
    return Board(sites, filters, memory.ranking)


def _recall_setbacks(draft: Draft, known: Mapping[str, Setback], pods: Sequence[Pod]) -> None:
    for pod in pods:
        if isinstance(lapses := known.get(pod.uid), Lapses):
            # The clock may have been set back since.
            last_expiry = min(lapses.last_expiry, int(draft.now))
            draft.lapses[pod.uid] = replace(lapses, last_expiry=last_expiry)
        if isinstance(theft := known.get(theft_key(pod.uid)), Theft):
            draft.thefts[theft_key(pod.uid)] = theft


def _on_live_nodes(board: Board, stored: _Stored) -> dict[str, tuple[Site, Reservation]]:
    return {
        uid: (site, reservation)
        for uid, (node, reservation) in stored.items()
        if (site := board.by_name.get(node.name)) and not site.survey.dry_run
    }


def _honour_commitments(
    draft: Draft, pods: _Pods, reserved: Mapping[str, tuple[Site, Reservation]]
) -> tuple[list[Pod], list[Held]]:
    """Returns the pods that still need a place: those without a hold, and those with one."""
    for pod in pods.admitted:  # Without its reservation, the next plan would carve for it again.
        if pod.uid in reserved:
            site, reservation = reserved[pod.uid]
            draft.record(site, reservation._replace(until=min(reservation.until, draft.new_expiry)))
    unpromised: list[Pod] = []
    to_check: list[Pod] = []
    for pod in pods.waiting:
        is_new = not (pod.unschedulable or pod.has_our_gate)
        has_promise = pod.nominated_node or pod.assignment or pod.uid in reserved
        (to_check if is_new or has_promise else unpromised).append(pod)
    carves = {uid: (site, r) for uid, (site, r) in reserved.items() if not r.held}
    held = []
    for pod in honour(draft, sorted(to_check, key=rank), carves):
        if pod.uid in reserved and pod.uid not in carves:
            held.append(Held(pod, *reserved[pod.uid]))
        else:
            unpromised.append(pod)
    return unpromised, held


def _serve_by_priority(
    draft: Draft, evictor: Evictor, pods: list[Pod], held: list[Held], may_hold: bool
) -> list[Queue]:
    """Returns the queues, of which only the pods without a place are left."""
    board, filters, ongoing = draft.board, draft.board.filters, evictor.ongoing

    def kind(pod: Pod) -> Hashable:
        return pod.uid if pod.uid in draft.lapses else filters.kind(pod)

    priorities = {entry.pod.priority for entry in held} | ongoing.priorities
    by_priority: dict[int, list[Pod]] = {priority: [] for priority in priorities}
    for pod in pods:
        by_priority.setdefault(pod.priority, []).append(pod)
    line = Line(draft, pods, held, may_hold)
    holder, left_over = Holder(draft, line.holds_for), []
    for priority in sorted(by_priority, reverse=True):
        # Stored holds come into force only now, so that they keep no higher priority waiting.
        its_holds = [entry for entry in held if entry.pod.priority == priority]
        ordinary = by_priority[priority] + ongoing.enforce(priority)
        holding, lifted = resume_holds(draft, its_holds, line.reconsiders)
        holding += ongoing.resume(priority)

        queues = queues_of(ordinary + lifted, kind if draft.lapses else filters.kind)
        Round(draft, [queue for queue in queues if not board.is_in_line(queue.pods[0])]).run()
        line.serve([queue for queue in queues if board.is_in_line(queue.pods[0])])

        # Those that found no place may have others evicted, or else get space held.
        resting = rest_after_holds(draft, its_holds)
        unserved = queues + [Queue([pod]) for pod in holding]
        evictor.preempt(unserved)
        if may_hold:
            holder.hold_for(queues, resting | ongoing.served)
        left_over += unserved
    line.skip_needless_drains(left_over)
    return left_over


def _wanted_whole(board: Board, left_over: list[Queue]) -> int:
    """The nodes where keepReady must not turn MIG on, since a pod may be waiting for the GPU."""
    nodes = 0
    for queue in left_over:
        if queue.head and not board.is_only_slices(queue.wanted):
            nodes |= board.filters.allowed(queue.head)
    return nodes


def _conclude(
    snapshot: Snapshot,
    draft: Draft,
    evictor: Evictor,
    left_over: list[Queue],
    released: tuple[Release, ...],
    memory: PlanCache,
) -> Plan:
    board = draft.board
    changes: list[Change] = []
    rehearsed: list[Change] = []
    specs = {}
    wanted_whole = _wanted_whole(board, left_over)
    for site in board.sites:
        its_changes, spec = spec_of(site, draft.now, site.is_in(wanted_whole))
        draft.reviews += site.survey.turning_points
        if its_changes:
            (rehearsed if site.survey.dry_run else changes).extend(its_changes)
        if spec is not None:
            specs[site.name] = spec
    for node in snapshot.nodes:
        if node.name not in board.by_name:  # No policy selects it any more.
            spec = with_sharing(Spec(node.spec.plan), memory.allotments.of(node))
            specs |= {} if spec == node.spec else {node.name: spec}
    draft.reviews += [site.survey.answer_due for site in board.sites if site.survey.answer_due]
    failures: dict[str, GpuFailures] = {
        f"gpu/{site.name}/{gpu}": failed
        for site in board.sites
        for gpu, failed in site.survey.failures.items()
    }
    draft.reviews += [lasting_from(f.attempt) for f in failures.values() if f.attempt]
    scouting = {SCOUTING_KEY: draft.scouting} if draft.scouting else {}
    return Plan(
        placements=tuple(draft.placements),
        holds=tuple(draft.holds),
        evictions=tuple(evictor.ongoing.evictions.values()),
        releases=released,
        changes=tuple(changes),
        rehearsed=tuple(rehearsed),
        specs=specs,
        problems={site.name: site.survey.problems for site in board.sites},
        setbacks={
            **draft.lapses,
            **draft.thefts,
            **failures,
            **scouting,
            **evictor.ongoing.drained,
        },
        review_at=min((at for at in draft.reviews if at > draft.now), default=None),
        explainer=Explainer(draft, evictor, left_over, snapshot),
    )
