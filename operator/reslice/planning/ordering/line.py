"""Serves the pods that may run under `ordered: true`, strictly in turn.

Each takes the best place that is open. The first few that find none wait for the space that will
clear soonest, which is then closed to all behind them, but for pods that will be gone in time.
Those holds are chosen anew in every plan, so they follow the pods that end.
"""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from reslice.model.layouts import WHOLE, Slice
from reslice.model.pods import Pod
from reslice.model.reservations import Reservation
from reslice.planning.bitsets import members
from reslice.planning.eviction.finder import may_clear
from reslice.planning.gpus.fitting import fit
from reslice.planning.gpus.spaces import CREATED, SWITCHED, Gpus
from reslice.planning.memo import Memo
from reslice.planning.nodes.sites import Site
from reslice.planning.ordering.forecasts import Forecast, has_misled
from reslice.planning.ordering.grouping import Spot, best_spot
from reslice.planning.ordering.prospects import Prospect, Prospector
from reslice.planning.placing.choices import choice_on
from reslice.planning.placing.draft import Draft
from reslice.planning.placing.holds import (
    MOST_HOLDS,
    SHARE_OF_GPUS,
    STARVING_SECONDS,
    Held,
    expiry,
    rest_until,
)
from reslice.planning.placing.lapses import serve_after_lapse
from reslice.planning.placing.queues import Queue, rank_in_line
from reslice.planning.placing.regions import closing, slots_of
from reslice.planning.placing.rehearsals import rehearse_left_over

FIRM_SECONDS = 8 * 3600
"""After this wait a hold neither moves nor lets others in, so no wrong forecast starves a pod."""
YIELDING_SECONDS = 900
"""For so long, a pod that would strand compute lets those behind it choose first."""
IDLE_SECONDS = 1800
"""A hold may leave a slot idle for this and the pod's wait, for each of its compute slices."""
LONGEST_HOLD_SECONDS = 12 * 3600
NODES_COMPARED = 8
MOST_GROUPED = 500
"""Pods in one plan. The rest of a larger burst get the plain best fit."""
MOST_ATTEMPTS = 150
"""Searches for space to wait for, in one plan."""
MOST_BACKFILL_TRIES = 2000


class _Window(NamedTuple):
    """Held space, and for how long it would stand idle anyway."""

    seconds: float
    site: Site
    slices: tuple[Slice, ...]


class Line:
    def __init__(
        self, draft: Draft, pods: Sequence[Pod], held: Sequence[Held], may_hold: bool
    ) -> None:
        self._draft, self._board, self._now = draft, draft.board, draft.now
        self._ordered = draft.board.ordered
        self._pods = pods
        self._earlier = {pod.uid: (site, reservation) for pod, site, reservation in held}
        self._forecast = Forecast(draft)
        self._prospector = Prospector(draft, self._forecast)
        self._groupings, self._tries = MOST_GROUPED, MOST_BACKFILL_TRIES
        self._attempts = MOST_ATTEMPTS if may_hold else 0
        self._awaited: Counter[int] = Counter()
        """By node, the pods that wait for space there."""
        self._own_holds: list[tuple[Site, tuple[Slice, ...]]] = []
        """Those that are not firm yet."""
        self._windows: list[_Window] = []
        self._most_waiting = Memo(self._share_of_gpus)

    def holds_for(self, pod: Pod) -> bool:
        """Whether the line holds space for it. Not if it may be bound to an unordered node."""
        board = self._board
        if not board.is_in_line(pod) or not board.shared_kinds.isdisjoint(pod.slices):
            return False
        return pod.has_our_gate or not board.filters.suitable(pod) & board.live & ~self._ordered

    def reconsiders(self, pod: Pod) -> bool:
        """Whether its hold is chosen anew in each plan."""
        return self.holds_for(pod) and not self._is_firm(pod)

    def serve(self, queues: Sequence[Queue]) -> None:
        """The queues of one priority. No lower one may backfill their holds."""
        self._windows = []
        yielding = self._in_turn(queues, is_first_pass=True)
        if self._windows:
            self._backfill(queues)
        self._in_turn(yielding, is_first_pass=False)
        rehearse_left_over(self._draft, queues)

    def skip_needless_drains(self, left_over: Sequence[Queue]) -> None:
        """Only a pod without a gate can take a freed slice before the planner hears of it."""
        if not self._own_holds:
            return
        exposed = (
            queue for queue in left_over if not all(pod.has_our_gate for pod in queue.waiting)
        )
        ungated = {profile for queue in exposed for profile in queue.wanted}
        for site, slices in self._own_holds:
            if any(reservation.victims for reservation in site.reservations):
                continue  # An eviction may have taken the hold's place, and waits for the drain.
            for gpu, place in slices:
                space = site.spaces[gpu]
                slots = slots_of(space, place)
                site.undrained |= {
                    Slice(gpu, instance)
                    for instance in site.survey.reports[gpu].layout
                    if instance.profile not in ungated
                    and not space.rules.masks[instance] & space.closed & ~slots
                }

    def _in_turn(self, queues: Sequence[Queue], is_first_pass: bool) -> list[Queue]:
        """Returns the queues that have let others choose first."""
        heap = [(rank_in_line(q.head), at, q.served) for at, q in enumerate(queues) if q.head]
        heapq.heapify(heap)
        yielding = []
        while heap:
            _, at, turn = heapq.heappop(heap)
            queue = queues[at]
            pod = queue.pods[turn]
            if pod.uid in self._draft.lapses:
                queue.served += serve_after_lapse(self._draft, pod)
                if queue.head and is_first_pass:
                    self._wait_for_space(pod, queue.compute)
                continue
            # Behind a pod that has found no place, none like it does.
            spot = self._spot(pod) if turn == queue.served else None
            if spot and is_first_pass and self._yields(pod, spot):
                yielding.append(queue)
                continue
            if spot:
                self._draft.commit(pod, spot.choice)
                queue.served += 1
            elif not (is_first_pass and self._wait_for_space(pod, queue.compute)):
                continue
            if turn + 1 < len(queue.pods):
                heapq.heappush(heap, (rank_in_line(queue.pods[turn + 1]), at, turn + 1))
        return yielding

    def _yields(self, pod: Pod, spot: Spot) -> bool:
        return spot.strands_compute and self._now < pod.created + YIELDING_SECONDS

    def _spot(self, pod: Pod) -> Spot | None:
        """Beside pods that end when it does if it wants one plain slice, or else the best fit."""
        board = self._board
        nodes = board.live_nodes_for(pod)
        if not (plain := board.best(pod, nodes)):
            return None
        site, (cost, slices), _ = plain
        profile, nodes = slices[0].instance.profile, nodes & self._ordered & ~board.delicate
        is_simple = len(slices) == 1 and cost < SWITCHED and board.is_only_slices(pod.slices)
        is_kept_ready = cost < CREATED and profile in site.survey.policy.spec.keep_ready
        if is_simple and site.is_in(nodes) and self._groupings and not is_kept_ready:
            self._groupings -= 1
            sites = islice(board.cheapest_first(profile, nodes), NODES_COMPARED)
            return best_spot(pod, sites, self._forecast) or Spot(plain, False)
        return Spot(plain, False)

    def _wait_for_space(self, pod: Pod, compute: int) -> bool:
        """Returns whether the next pod like it may still have a chance."""
        if not self._attempts or not self.holds_for(pod):
            return False
        site, stored = self._earlier.get(pod.uid) or (None, None)
        if stored and self._now < rest_until(stored, self._now):
            return True
        nodes = self._board.filters.allowed(pod) & self._ordered
        if not nodes or not self._is_near_the_front(pod, nodes):
            return False
        self._attempts -= 1
        waited = max(self._now - pod.created, 0)
        most_idle = compute * (IDLE_SECONDS + waited) if waited < STARVING_SECONDS else math.inf
        earlier = (site, stored.slices) if site and stored and stored.until > self._now else None
        if not (found := self._prospector.best(pod, nodes, most_idle, earlier)):
            self._draft.reviews.append(math.ceil(pod.created + STARVING_SECONDS))
            return False
        site, prospect = found
        self._prospector.mark_awaited(site, prospect.slices)
        self._awaited[site.position] += 1
        if not prospect.opens_at_once or self._may_be_jumped(pod, site, prospect.slices[0]):
            is_same = earlier == (site, tuple(sorted(prospect.slices)))
            self._hold(pod, site, prospect, stored.until if stored and is_same else None)
        return True

    def _may_be_jumped(self, pod: Pod, site: Site, piece: Slice) -> bool:
        """Whether a pod without a gate would be handed the slice in the way, once that is free."""
        space, is_starving = site.spaces[piece.gpu], self._now >= pod.created + STARVING_SECONDS
        slots = slots_of(space, piece.instance)
        return any(
            rank_in_line(rival) > rank_in_line(pod)
            and (is_starving or rival.priority < pod.priority)
            and (pod.has_our_gate or blocker.profile not in pod.slices)
            for blocker in space.taken
            if space.rules.masks[blocker] & slots
            and (rival := self._last_ungated.get(blocker.profile))
        )

    @cached_property
    def _last_ungated(self) -> dict[str, Pod]:
        """By profile, the pod without a gate that is furthest back in the line."""
        ungated = sorted((pod for pod in self._pods if not pod.has_our_gate), key=rank_in_line)
        return {profile: pod for pod in ungated for profile in pod.slices}

    def _is_near_the_front(self, pod: Pod, nodes: int) -> bool:
        """Counted among its own nodes, so that one pool's backlog costs another nothing."""
        if len(self._draft.holds) >= self._most_waiting[self._board.live]:
            return False
        ahead = sum(count for at, count in self._awaited.items() if nodes >> at & 1)
        return ahead < self._most_waiting[nodes] or self._is_firm(pod)

    def _share_of_gpus(self, nodes: int) -> int:
        gpus = 0
        for position in members(nodes):
            gpus += len(self._board.sites[position].spaces)
            if SHARE_OF_GPUS * gpus >= MOST_HOLDS:
                return MOST_HOLDS
        return math.ceil(SHARE_OF_GPUS * gpus)

    def _is_firm(self, pod: Pod) -> bool:
        return self._now >= pod.created + FIRM_SECONDS

    def _hold(self, pod: Pod, site: Site, prospect: Prospect, until: int | None) -> None:
        now, slices = self._now, tuple(sorted(prospect.slices))
        until = until or max(expiry(pod, site, now), int(now + 2 * prospect.seconds))
        if self._is_firm(pod):
            until = expiry(pod, site, now)
        else:
            until = min(until, int(now) + LONGEST_HOLD_SECONDS)
            self._own_holds.append((site, slices))
            # A switch of MIG mode must not wait for a guest's own to settle.
            is_open = prospect.window and WHOLE.profile not in pod.slices
            # A guest would outlast the pods that can be evicted, and so protect them.
            if is_open and not may_clear(pod, site, slices):
                self._windows.append(_Window(prospect.window, site, slices))
        self._board.rearrange(site, closing(site.spaces, slices, True))
        self._draft.hold(pod, site, Reservation(pod.key, pod.uid, slices, until, held=True))

    def _backfill(self, queues: Sequence[Queue]) -> None:
        """Lets pods into held space that will have ended before the pods in the way."""
        board, holding = self._board, {hold.pod.uid for hold in self._draft.holds}
        for seconds, site, slices in sorted(self._windows, key=lambda window: window.seconds):
            spaces = closing(site.spaces, slices, False)
            guests = [
                (rank_in_line(pod), at, pod)
                for at, queue in enumerate(queues)
                if (head := queue.head) and self._might_fit(head, site, spaces)
                for pod in queue.waiting
                if pod.duration and pod.duration <= seconds and pod.uid not in holding
            ]
            full = set()
            for _, at, pod in sorted(guests, key=lambda guest: guest[:2]):
                if at in full or pod.namespace in self._distrusted:
                    continue
                choice = choice_on(
                    site, pod.slices, closing(site.spaces, slices, False), pod.memory_request
                )
                is_allowed = site.is_in(board.filters.allowed(pod))
                if choice and is_allowed and choice.fit.cost < SWITCHED:
                    self._draft.commit(pod, choice)
                    queues[at].serve(pod)
                else:
                    full.add(at)

    def _might_fit(self, pod: Pod, site: Site, spaces: Gpus) -> bool:
        self._tries -= 1
        is_plain = self._board.is_only_slices(pod.slices) and pod.uid not in self._draft.lapses
        return self._tries > 0 and is_plain and fit(spaces, pod.slices) is not None

    @cached_property
    def _distrusted(self) -> set[str]:
        """The namespaces whose word on durations is worth nothing at present."""
        pods = (pod for site in self._board.sites for pod in site.survey.bound)
        return {pod.namespace for pod in pods if has_misled(pod, self._now)}
