"""`plan(snapshot)`: which pod gets which slices, and what must be carved for that."""

from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import replace

from reslice.model.annotations import Spec
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.profiles import WHOLE_GPU
from reslice.model.reservations import Reservation
from reslice.planning.board import Board
from reslice.planning.collector import collector_paused
from reslice.planning.commitments import honour
from reslice.planning.decisions import Change, Plan, Release
from reslice.planning.demand import with_shares
from reslice.planning.draft import Draft
from reslice.planning.eviction.evictor import Evictor
from reslice.planning.filters import Filters
from reslice.planning.gates import releases
from reslice.planning.holds import Holder
from reslice.planning.jams import lasting_from
from reslice.planning.line import Line
from reslice.planning.memory import Memory
from reslice.planning.probes import probe
from reslice.planning.queues import Queue, queues_of, rank
from reslice.planning.reasons import Explainer, not_translated
from reslice.planning.serving import Held, rest_after_holds, resume_holds
from reslice.planning.setbacks import SCOUTING_KEY, GpuFailures, Lapses, Setback, Theft, theft_key
from reslice.planning.sites import Site, with_sharing
from reslice.planning.snapshot import Snapshot

__all__ = ["Memory", "plan"]

_Stored = Mapping[str, tuple[Node, Reservation]]
"""By pod UID."""


@collector_paused()
def plan(snapshot: Snapshot, memory: Memory | None = None) -> Plan:
    """The same snapshot always gives the same plan. A `memory` of the last one only saves time."""
    shared = {policy.spec.resource_name for policy in snapshot.sharing}
    snapshot = replace(snapshot, pods=with_shares(snapshot.pods, shared))
    stored = {r.uid: (node, r) for node in snapshot.nodes for r in node.spec.reservations}
    bound, waiting, admitted, others = _sort_pods(snapshot, stored)
    memory = memory or Memory()
    draft = Draft(_board(snapshot, bound, shared, memory), snapshot.now)
    if snapshot.setbacks:
        _recall_setbacks(draft, snapshot.setbacks, [*waiting, *admitted])
    reserved = _on_live_nodes(draft.board, stored)
    for pod in admitted:
        if pod.uid in reserved:
            site, reservation = reserved[pod.uid]
            draft.record(site, reservation._replace(until=min(reservation.until, draft.new_expiry)))
    unpromised, held = _honour_commitments(draft, waiting, reserved)
    evictor = Evictor(draft, snapshot, [entry for entry in held if entry[2].victims], waiting)
    held = [entry for entry in held if not entry[2].victims]
    left_over = _serve_by_priority(draft, evictor, unpromised, held, snapshot.may_hold)
    evictor.defragment(left_over)
    evictor.conclude()
    probe(draft.board, left_over)
    draft.told += not_translated(others, snapshot.nodes)
    # Without its gate, a pod could have the scheduler preempt a second set.
    pending = [pod for pod in (*waiting, *others) if pod.uid not in evictor.evictions]
    released = tuple(releases(draft, snapshot, pending))
    return _conclude(snapshot, draft, evictor, left_over, released, memory)


def _sort_pods(
    snapshot: Snapshot, stored: _Stored
) -> tuple[dict[str, list[Pod]], list[Pod], list[Pod], list[Pod]]:
    """Into bound pods by node, waiting pods, those that only seem to wait, and other pending ones.

    The agent's word that a pod holds its slices can outrun the pod's own update. Its reservation
    then stays, or the next plan would carve for it again. That also bounds the wait where the
    holder is an earlier pod of the same name.
    """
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
    return bound, waiting, admitted, others


def _holds_already(pod: Pod, node: Node, reservation: Reservation, now: float) -> bool:
    holding = any(pod.key in holders.values() for holders in node.status.holders.values())
    return holding and reservation.until > now and not (reservation.held or pod.queued)


def _board(
    snapshot: Snapshot, bound: Mapping[str, Sequence[Pod]], shared: Set[str], memory: Memory
) -> Board:
    surveys = memory.surveys(snapshot, bound)
    filters = Filters(
        [survey.node for survey in surveys],
        [survey.spare for survey in surveys],
        nodes=snapshot.nodes,
        pods=snapshot.pods,
        namespaces=snapshot.namespaces,
        claims=snapshot.claims,
        volumes=snapshot.volumes,
        planned={WHOLE_GPU, *shared},
    )
    sites = [Site(position, survey) for position, survey in enumerate(surveys)]
    return Board(sites, filters, memory.ranking)


def _recall_setbacks(draft: Draft, known: Mapping[str, Setback], pods: Sequence[Pod]) -> None:
    for pod in pods:
        if isinstance(lapses := known.get(pod.uid), Lapses):
            # The clock may have been set back since.
            last_expiry = min(lapses.last_expiry, int(draft.now))
            draft.setbacks[pod.uid] = replace(lapses, last_expiry=last_expiry)
        if isinstance(theft := known.get(theft_key(pod.uid)), Theft):
            draft.thefts[theft_key(pod.uid)] = theft


def _on_live_nodes(board: Board, stored: _Stored) -> dict[str, tuple[Site, Reservation]]:
    return {
        uid: (site, reservation)
        for uid, (node, reservation) in stored.items()
        if (site := board.by_name.get(node.name)) and not site.survey.dry_run
    }


def _honour_commitments(
    draft: Draft, pods: list[Pod], reserved: Mapping[str, tuple[Site, Reservation]]
) -> tuple[list[Pod], list[Held]]:
    """Returns the pods that still need a place: those without a hold, and those with one."""
    plain: list[Pod] = []
    special: list[Pod] = []
    for pod in pods:
        is_plain = (pod.refused or pod.queued) and not (
            pod.nominated_node or pod.assignment or pod.uid in reserved
        )
        (plain if is_plain else special).append(pod)
    carves = {uid: entry for uid, entry in reserved.items() if not entry[1].held}
    held = []
    for pod in honour(draft, sorted(special, key=rank), carves):
        if pod.uid in reserved and pod.uid not in carves:
            held.append((pod, *reserved[pod.uid]))
        else:
            plain.append(pod)
    return plain, held


def _serve_by_priority(
    draft: Draft, evictor: Evictor, pods: list[Pod], held: list[Held], may_hold: bool
) -> list[Queue]:
    """A hold counts only from its own priority on, so it keeps no higher one waiting."""

    filters = draft.board.filters

    def kind(pod: Pod) -> Hashable:
        return pod.uid if pod.uid in draft.setbacks else filters.kind(pod)

    classes: dict[int, list[Pod]] = {pod.priority: [] for pod, _, _ in held}
    classes |= {priority: [] for priority in evictor.priorities}
    for pod in pods:
        classes.setdefault(pod.priority, []).append(pod)
    line = Line(draft, pods, held, may_hold)
    holder, left_over = Holder(draft, line.holds_for), []
    for priority in sorted(classes, reverse=True):
        ours = [entry for entry in held if entry[0].priority == priority]
        classes[priority] += evictor.close(priority)
        holding, released = resume_holds(draft, ours, line.reconsiders)
        holding += evictor.resume(priority)
        queues = queues_of(classes[priority] + released, kind if draft.setbacks else filters.kind)
        line.serve(queues)
        resting = rest_after_holds(draft, ours)
        left_over += (unserved := queues + [Queue([pod]) for pod in holding])
        evictor.preempt(unserved)
        if may_hold:
            holder.hold_for(queues, resting | draft.setbacks.keys() | evictor.served)
    line.spare_drains(left_over)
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
    memory: Memory,
) -> Plan:
    board = draft.board
    changes: list[Change] = []
    rehearsed: list[Change] = []
    specs = {}
    wanted_whole = _wanted_whole(board, left_over)
    for site in board.sites:
        its_changes, spec = site.conclude(draft.now, bool(wanted_whole >> site.position & 1))
        draft.reviews += site.survey.turning_points
        if its_changes:
            (rehearsed if site.survey.dry_run else changes).extend(its_changes)
        if spec is not None:
            specs[site.name] = spec
    for node in snapshot.nodes if len(board.sites) < len(snapshot.nodes) else ():
        if node.name not in board.by_name:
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
        evictions=tuple(evictor.evictions.values()),
        releases=released,
        changes=tuple(changes),
        rehearsed=tuple(rehearsed),
        specs=specs,
        problems={site.name: site.survey.problems for site in board.sites},
        setbacks={**draft.setbacks, **draft.thefts, **failures, **scouting, **evictor.drained},
        review_at=min((at for at in draft.reviews if at > draft.now), default=None),
        explainer=Explainer(draft, evictor, left_over, snapshot),
    )
