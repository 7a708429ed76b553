"""When a pod is let through our scheduling gate, and which devices are recorded on it."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import filterfalse

from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.model.policies import EvictionMode
from reslice.model.profiles import WHOLE_PROFILE, is_slice, resource_of
from reslice.model.requests import ANY_GPU
from reslice.planning.bitsets import members
from reslice.planning.decisions import Placement, Release
from reslice.planning.explaining.shortages import could_ever_hold
from reslice.planning.memo import Memo
from reslice.planning.nodes.sites import Site, nodes_of
from reslice.planning.ordering.races import Races
from reslice.planning.ordering.scouts import send_scouts
from reslice.planning.placing.board import Board
from reslice.planning.placing.draft import Draft
from reslice.planning.placing.elsewhere import Elsewhere
from reslice.planning.sharing.grants import assigned_devices, assignment_of
from reslice.planning.snapshot import Snapshot


def releases(draft: Draft, snapshot: Snapshot, pending: Sequence[Pod]) -> Iterator[Release]:
    """`pending` are all pods that wait, for devices or only at our gate."""
    board, races = draft.board, Races(draft, snapshot)
    for placement in draft.placements:
        pod = placement.pod
        if pod.has_our_gate and pod.memory_request and races.could_lose(placement):
            continue
        if (pod.has_our_gate or pod.memory_request) and (release := _to_place(placement, board)):
            yield release
    placed = {placement.pod.uid for placement in draft.placements}
    unplaced = [pod for pod in pending if pod.uid not in placed]
    keeper, kept = _Keeper(board, snapshot), []
    gated = (pod for pod in unplaced if pod.has_our_gate and _may_go_unassigned(pod, board))
    for pod in sorted(gated, key=board.turn_of):
        if cause := keeper.cause_to_release(pod):
            yield Release(pod, cause)
        else:
            kept.append(pod)
    # No autoscaler adds a node for a pod that cannot mount its claims.
    kept, unplaced = (list(filterfalse(board.filters.unmountable, p)) for p in (kept, unplaced))
    yield from send_scouts(draft, snapshot, kept, unplaced)
    for site in board.sites:
        if site.survey.wishful:
            yield from site.recall("corrections", lambda site: tuple(_corrections(site)))


def _to_place(placement: Placement, board: Board) -> Release | None:
    pod, site = placement.pod, board.by_name[placement.node]
    is_ready = not placement.carving and all(_is_on_offer(site, s) for s in placement.slices)
    assignment = pod.memory_request and assignment_of(
        pod.memory_request, site.survey.node, placement.slices, placement.shares
    )
    # A pod without a gate is bound whenever the scheduler likes, so its record cannot wait.
    if is_ready if pod.has_our_gate else assignment != pod.assignment:
        return Release(pod, f"it gets {placement.devices}", site.name, assignment or None)
    return None


def _is_on_offer(site: Site, place: Slice) -> bool:
    """A device that awaits its shape would leave the scheduler counting the shares of others."""
    if not site.survey.pool.is_shared(place):
        return True
    stock = site.pool.device(place)
    tally = site.survey.node.status.shares.get(place.gpu, {}).get(place.instance)
    return tally is not None and (tally.resource, tally.total) == (
        resource_of(stock.kind),
        stock.total,
    )


def _may_go_unassigned(pod: Pod, board: Board) -> bool:
    """The scheduler knows nothing of a shared device's memory, nor of GPU types."""
    if not pod.memory_request:
        return True
    is_unshared = all(kind == WHOLE_PROFILE or is_slice(kind) for kind in pod.slices)
    is_unshared &= all(ask.shares == 1 for ask in pod.memory_request.asks)
    return (
        is_unshared
        and board.shared_kinds.isdisjoint(pod.slices)
        and pod.memory_request.gpus == ANY_GPU
    )


def _corrections(site: Site) -> Iterator[Release]:
    """Where another pod took its slice first, a pod got one like it."""
    survey = site.survey
    for pod in survey.wishful:
        held = [place for place, holder in survey.holders.items() if holder == pod.key]
        asked = (
            Counter(a.resource for a in pod.memory_request.asks for _ in range(a.count))
            if pod.memory_request
            else {}
        )
        # Only one of the pods that share a device is named as its holder.
        unshared = Counter(s.instance.resource for s in held if not site.pool.is_shared(s))
        is_known = pod.admitted and unshared == asked
        recorded = set(assigned_devices(pod, survey.node))
        if pod.memory_request and is_known and recorded != set(held):
            assignment = assignment_of(pod.memory_request, survey.node, held, ())
            yield Release(pod, "it holds other devices", site.name, assignment)


class _Keeper:
    """Judges the gated pods that have no place."""

    def __init__(self, board: Board, snapshot: Snapshot) -> None:
        self._board, self._snapshot = board, snapshot
        self._by_kind: dict[Hashable, str | None] = {}
        self._preemptible = Memo(self._with_lower_priority)

    def cause_to_release(self, pod: Pod) -> str | None:
        if not pod.slices:
            return "it asks for no GPU"
        if (kind := (pod.priority, self._board.filters.kind(pod))) not in self._by_kind:
            self._by_kind[kind] = self._lasting_cause(pod)
        return self._by_kind[kind] or (None if pod.memory_request else self._room_elsewhere(pod))

    def _lasting_cause(self, pod: Pod) -> str | None:
        board = self._board
        nodes = board.filters.suitable(pod) & (board.live if pod.memory_request else board.ordered)
        if not any(_could_hold(board.sites[position], pod) for position in members(nodes)):
            return (
                "no node could hold it" if pod.memory_request else "no ordered policy can serve it"
            )
        for kind in pod.slices:
            nodes &= self._preemptible[kind, pod.priority]
        return "the scheduler may preempt a pod for it" if nodes else None

    def _with_lower_priority(self, demand: tuple[str, int]) -> int:
        return nodes_of(site for site in self._board.sites if _could_preempt(site, *demand))

    @cached_property
    def _elsewhere(self) -> Elsewhere:
        return Elsewhere(self._board, self._snapshot)

    def _room_elsewhere(self, pod: Pod) -> str | None:
        if not (node := self._elsewhere.node_for(pod)):
            return None
        self._elsewhere.take(pod, node)
        return f"node {node}, which reslice does not serve, has room for it"


def _could_hold(site: Site, pod: Pod) -> bool:
    key = "could hold", pod.memory_request, *pod.requests.items()
    return site.survey.recall(key, could_ever_hold, site, pod)


def _could_preempt(site: Site, kind: str, priority: int) -> bool:
    """A gate would otherwise take away what a PriorityClass has always done."""
    survey = site.survey
    is_left_to_it = survey.policy.spec.eviction == EvictionMode.NEVER
    return is_left_to_it and survey.least_priorities.get(kind, priority) < priority
