"""Serves the pods of one priority: held ones, then best fit, then a search, then new holds."""

import heapq
from collections.abc import Callable, Sequence, Set

from reslice.model.pods import Pod
from reslice.model.profiles import is_slice
from reslice.model.reasons import Reason
from reslice.model.reservations import Reservation
from reslice.model.text import counted
from reslice.planning.choices import Choice, choice_on
from reslice.planning.decisions import Waiting, devices_text
from reslice.planning.draft import Draft
from reslice.planning.fitting import taking
from reslice.planning.holds import expiry, rest_until
from reslice.planning.lapses import retry_at
from reslice.planning.queues import Queue, rank
from reslice.planning.regions import can_hold, closing
from reslice.planning.search import Pick, repack
from reslice.planning.setbacks import Lapses
from reslice.planning.sites import Site
from reslice.planning.spaces import CREATED, DESTROYED, SWITCHED, TROUBLED, Spaces

Held = tuple[Pod, Site, Reservation]


def resume_holds(
    draft: Draft, held: Sequence[Held], is_reconsidered: Callable[[Pod], bool]
) -> tuple[list[Pod], list[Pod]]:
    """Serve the pods that space is held for, if they fit by now.

    Returns those that keep their hold, and those that are ordinary pods again.
    """
    board, standing, released = draft.board, [], []
    for pod, site, reservation in held:
        usable = (board.filters.allowed(pod) & board.live) >> site.position & 1
        in_force = reservation.until > draft.now and reservation.slices
        if is_reconsidered(pod):
            released.append(pod)
        elif in_force and usable and can_hold(site, reservation.slices, pod.slices):
            board.rearrange(site, closing(site.spaces, reservation.slices, True))
            until = min(reservation.until, expiry(pod, site, draft.now))
            standing.append((pod, site, reservation._replace(until=until)))
        else:
            released.append(pod)
    holding = []
    for pod, site, reservation in standing:
        nodes = board.filters.allowed(pod) & board.live
        held_open = closing(site.spaces, reservation.slices, False)
        if choice := choice_on(site, pod.slices, held_open, pod.wish) or board.best(pod, nodes):
            board.rearrange(site, held_open)
            commit(draft, pod, choice)
        else:
            draft.hold(pod, site, reservation)
            holding.append(pod)
    return holding, released


def rest_after_holds(draft: Draft, held: Sequence[Held]) -> set[str]:
    """An expired hold stays on record, without slices, for as long as its pod gets no other."""
    served = {placement.pod.uid for placement in draft.placements} if held else set()
    resting = set()
    for pod, site, reservation in held:
        if draft.now < (until := rest_until(reservation, draft.now)) and pod.uid not in served:
            draft.record(site, Reservation(pod.key, pod.uid, (), until, held=True))
            resting.add(pod.uid)
    return resting


class Round:
    """Best fit for the queues of one priority, and a search if pods are left over."""

    def __init__(self, draft: Draft, queues: Sequence[Queue]) -> None:
        self._draft, self._board, self._queues = draft, draft.board, queues
        self._picks: list[Pick] = []
        self._bases: dict[int, Spaces] = {}

    def run(self) -> None:
        self._best_fit()
        if self._picks and any(queue.head for queue in self._queues):
            fresh = [q for q in self._queues if q.pods[0].uid not in self._draft.setbacks]
            picks = repack(self._draft, self._picks, self._bases, fresh)
            changed, self._picks = sorted(map(id, picks)) != sorted(map(id, self._picks)), picks
            if changed:
                self._best_fit()  # A pod that the search left out may fit elsewhere.
        taken: dict[Queue, int] = {}
        for queue, position, slices in self._picks:
            pod, taken[queue] = queue.pods[taken.get(queue, 0)], taken.get(queue, 0) + 1
            self._draft.reserve(pod, self._board.sites[position], slices, self._draft.new_expiry)
        rehearse_left_over(self._draft, self._queues)

    def _best_fit(self) -> None:
        heap = [(rank(q.head), index) for index, q in enumerate(self._queues) if q.head]
        heapq.heapify(heap)
        while heap:
            index = heapq.heappop(heap)[1]
            queue = self._queues[index]
            if self._serve(queue, queue.pods[queue.served]):
                queue.served += 1
                if head := queue.head:
                    heapq.heappush(heap, (rank(head), index))

    def _serve(self, queue: Queue, pod: Pod) -> bool:
        board, setback = self._board, self._draft.setbacks.get(pod.uid)
        nodes = board.filters.allowed(pod) & board.live
        choice = (
            _second_try(self._draft, pod, setback, nodes) if setback else board.best(pod, nodes)
        )
        if choice is None:
            return bool(setback) and _excuse(self._draft, pod, nodes)
        site, (_, slices), _ = choice
        base = self._bases.setdefault(site.position, site.spaces)
        if setback or board.delicate >> site.position & 1 or not board.is_movable(pod):
            self._bases[site.position] = taking(base, slices)
            commit(self._draft, pod, choice)
        else:
            board.place(pod, site, slices)
            self._picks.append(Pick(queue, site.position, slices))
        return True


def commit(draft: Draft, pod: Pod, choice: Choice) -> None:
    draft.board.place(pod, choice.site, choice.fit.slices, choice.portions)
    draft.reserve(pod, choice.site, choice.fit.slices, draft.new_expiry, choice.portions)


def rehearse_left_over(draft: Draft, queues: Sequence[Queue]) -> None:
    for queue in queues if draft.board.rehearsals else ():
        while queue.head and _rehearse(draft, queue.head):
            queue.served += 1


def serve_after_setback(draft: Draft, pod: Pod) -> bool:
    """Returns whether the pod has been dealt with."""
    nodes = draft.board.filters.allowed(pod) & draft.board.live
    if choice := _second_try(draft, pod, draft.setbacks[pod.uid], nodes):
        commit(draft, pod, choice)
    return bool(choice) or _excuse(draft, pod, nodes)


def _second_try(draft: Draft, pod: Pod, setback: Lapses, nodes: int) -> Choice | None:
    """After a pause, try new places first. Carve in an old one only if the slice is gone.

    A failed carve is no reason to leave a sound place unused, even during the pause.
    """
    is_pausing = draft.now < retry_at(setback)
    if is_pausing and setback.reason != Reason.CARVE_FAILED:
        return None
    board = draft.board
    failed = _among(
        draft, {node for node, _ in setback.failed_gpus} - setback.declined_nodes, nodes
    )
    known = _mask([*failed, *_among(draft, setback.declined_nodes, nodes)])
    choices = [board.best(pod, nodes & ~known)]
    for site in failed:
        sound = {g: s for g, s in site.spaces.items() if (site.name, g) not in setback.failed_gpus}
        choices.append(choice_on(site, pod.slices, sound, pod.wish))
    untried = min(filter(None, choices), key=lambda choice: choice.fit.cost, default=None)
    if is_pausing:
        return untried if untried and untried.fit.cost < TROUBLED else None
    return untried or board.best(pod, nodes & ~_mask(_stocked(draft, pod, nodes)))


def _excuse(draft: Draft, pod: Pod, nodes: int) -> bool:
    """Whether a pod's setback, rather than a lack of room, is why it waits."""
    setback = draft.setbacks[pod.uid]
    if draft.now < retry_at(setback):
        draft.reviews.append(retry_at(setback))
    elif _rehearse(draft, pod):
        return True
    elif not _stocked(draft, pod, nodes):
        return False
    draft.told.append(Waiting(pod, setback.reason, setback.message))
    return True


def _stocked(draft: Draft, pod: Pod, nodes: int) -> list[Site]:
    """Nodes that the scheduler has declined for a pod although they have its slices."""
    declined = _among(draft, draft.setbacks[pod.uid].declined_nodes, nodes)
    choices = filter(
        None, (choice_on(site, pod.slices, site.spaces, pod.wish) for site in declined)
    )
    return [site for site, found, _ in choices if found.cost % TROUBLED < CREATED]


def _among(draft: Draft, names: Set[str], nodes: int) -> list[Site]:
    sites = (draft.board.by_name.get(name) for name in sorted(names))
    return [site for site in sites if site and nodes >> site.position & 1]


def _mask(sites: Sequence[Site]) -> int:
    return sum(1 << site.position for site in sites)


def _rehearse(draft: Draft, pod: Pod) -> bool:
    board = draft.board
    choice = board.best(pod, board.filters.allowed(pod) & board.rehearsals)
    if not choice:
        return False
    site, (cost, slices), portions = choice
    is_offered = site.survey.is_served or not any(map(is_slice, pod.slices))
    if is_offered and cost % TROUBLED < CREATED and all(map(site.survey.exists, slices)):
        draft.expect(pod, choice)
        return True
    board.place(pod, site, slices, portions)
    price = counted(cost % SWITCHED // DESTROYED, "idle slice")
    if switches := cost % TROUBLED // SWITCHED:
        price += f" and the MIG mode of {counted(switches, 'GPU')}"
    message = (
        f"Policy {site.survey.policy.name} is a dry run. Otherwise the pod would get "
        f"{devices_text(slices, portions)} of node {site.name}, at the cost of {price}."
    )
    draft.told.append(Waiting(pod, Reason.DRY_RUN, message))
    return True
