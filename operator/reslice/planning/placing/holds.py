"""Holds space for a pod that others keep overtaking.

The scheduler hands each freed slice to the next pod of its profile, so a busy GPU never changes
shape by itself. A hold leaves slots idle, and these limits are where it was measured to pay.
"""

import math
from collections.abc import Callable, Sequence, Set
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

from reslice.model.layouts import WHOLE, Slice
from reslice.model.pods import Pod
from reslice.model.profiles import compute_slices
from reslice.model.reservations import Reservation
from reslice.planning.gpus.fitting import compute_of, largest_profile
from reslice.planning.gpus.spaces import (
    IMPOSSIBLE,
    obstruction,
)
from reslice.planning.memo import Memo
from reslice.planning.nodes.sites import Site
from reslice.planning.placing.choices import choice_on
from reslice.planning.placing.draft import Draft
from reslice.planning.placing.queues import Queue, rank
from reslice.planning.placing.regions import best_region, can_hold, closing

AFTER_SECONDS = 300
"""For a large pod behind smaller ones, and for any pod behind lower priorities."""
LEAST_COMPUTE = 3
STARVING_SECONDS = 3600
"""For any pod, behind pods of any other size."""
LEAST_SECONDS = 1800
REST_SECONDS = 600
"""After a hold has expired, before its pod gets another."""
SHARE_OF_GPUS = 0.15
MOST_HOLDS = 100
FEW_BLOCKERS = 2

_MOST_ATTEMPTS = 16
_RIVALS_HEARD = 32
_NODES_TRIED = 16


class Held(NamedTuple):
    """A hold as it is stored on its node."""

    pod: Pod
    site: Site
    reservation: Reservation


def expiry(pod: Pod, site: Site, now: float) -> int:
    """Holds grow with their pod's wait, so that one of them outlasts the pods in its way."""
    share = 1 if site.survey.policy.spec.ordered else 1 / 4
    return int(now + max(LEAST_SECONDS, (now - pod.created) * share))


def rest_until(hold: Reservation, now: float) -> int:
    """Until when the pod of an expired hold gets no other. 0 if this one is in force."""
    if hold.slices and hold.until > now:
        return 0
    return min(hold.until + REST_SECONDS if hold.slices else hold.until, int(now) + REST_SECONDS)


class Holder:
    """Makes the new holds of one plan."""

    def __init__(self, draft: Draft, is_in_line: Callable[[Pod], bool]) -> None:
        self._is_in_line = is_in_line
        self._draft, self._board, self._now = draft, draft.board, draft.now
        self._attempts = 0
        self._nearest = Memo(partial(nearest_first, draft.board.sites))

    def hold_for(self, queues: Sequence[Queue], excused: Set[str]) -> None:
        """`queues` hold the pods of one priority that are left over."""
        if len(self._draft.holds) >= self._most_holds:
            return  # The end of a hold brings the next plan.
        left_over = {q.head.uid: q for q in queues if q.head and not self._is_in_line(q.head)}
        if not left_over:
            return
        heads = sorted((queue.head for queue in queues if queue.head), key=lambda p: p.created)
        for head in sorted((head for head in heads if head.uid in left_over), key=rank):
            for pod in left_over[head.uid].waiting:
                if pod.uid not in excused and not self._hold(pod, heads):
                    break

    def _hold(self, pod: Pod, heads: Sequence[Pod]) -> bool:
        starving_at = math.ceil(pod.created + STARVING_SECONDS)
        is_urgent = compute_of(pod.slices) >= LEAST_COMPUTE or pod.priority > self._lowest_priority
        due_at = math.ceil(pod.created + AFTER_SECONDS) if is_urgent else starving_at
        self._draft.reviews += due_at, starving_at
        if self._now < due_at or len(self._draft.holds) >= self._most_holds:
            return False
        if not (found := self._find(pod, heads)):
            return False
        site, slices = found
        self._board.rearrange(site, closing(site.spaces, slices, True))
        self._draft.hold(
            pod, site, Reservation(pod.key, pod.uid, slices, expiry(pod, site, self._now), True)
        )
        return True

    @cached_property
    def _most_holds(self) -> int:
        gpus = sum(len(site.spaces) for site in self._board.sites)
        return min(math.ceil(SHARE_OF_GPUS * gpus), MOST_HOLDS)

    @cached_property
    def _lowest_priority(self) -> float:
        return min((site.survey.lowest_priority for site in self._board.sites), default=math.inf)

    def _find(self, pod: Pod, heads: Sequence[Pod]) -> tuple[Site, tuple[Slice, ...]] | None:
        if self._attempts >= _MOST_ATTEMPTS:
            return None
        if not (nodes := self._board.live_nodes_for(pod)):
            return None
        self._attempts += 1
        nearest = self._nearest[largest_profile(pod.slices)]
        sites = list(islice((site for site in nearest if site.is_in(nodes)), _NODES_TRIED))
        rivals = [(other, self._board.filters.allowed(other)) for other in heads[:_RIVALS_HEARD]]
        if not any(self._is_being_overtaken(pod, site, rivals) for site in sites):
            return None
        # The first hold may drain whatever younger pods want, so that no pod starves.
        # Further ones are made only where they cost little.
        is_first = all(self._is_in_line(hold.pod) for hold in self._draft.holds)
        horizon = pod.created if is_first else (pod.created + self._now) / 2
        needy = [
            (next(iter(other.slices)), wanted_on)
            for other, wanted_on in rivals
            if other.created < horizon and other is not pod and sum(other.slices.values()) == 1
        ]
        most = math.inf if is_first else FEW_BLOCKERS
        regions = []
        for site in sites:
            spared = {profile for profile, wanted_on in needy if site.is_in(wanted_on)}
            outranks = self._is_starving(pod) or pod.priority > site.survey.lowest_priority
            below = math.inf if outranks else compute_of(pod.slices)
            kinds = site.survey.profiles | {WHOLE.profile}
            drainable = {p for p in kinds - spared if compute_slices(p) < below}
            if region := best_region(site, pod, most, drainable):
                regions.append((region, site))
        if not regions:
            return None
        region, site = min(regions, key=lambda choice: choice[0][:2])
        return site, region.slices

    def _is_starving(self, pod: Pod) -> bool:
        return self._now >= pod.created + STARVING_SECONDS

    def _is_being_overtaken(self, pod: Pod, site: Site, rivals: Sequence[tuple[Pod, int]]) -> bool:
        """It has happened, and lately or with more to come. Once, long ago, is no starvation."""
        ahead = [other for other in site.survey.contenders if self._overtakes(other, pod)]
        lately = pod.created + (self._now - pod.created) / 4
        coming = (other for other, nodes in rivals if site.is_in(nodes))
        return bool(ahead) and (
            any(other.created > lately for other in ahead)
            or any(self._overtakes(other, pod) for other in coming)
        )

    def _overtakes(self, other: Pod, pod: Pod) -> bool:
        if other.created <= pod.created or other.priority > pod.priority:
            return False
        if not other.slices or other.slices == pod.slices:
            return False
        is_smaller = compute_of(other.slices) < compute_of(pod.slices)
        return is_smaller or other.priority < pod.priority or self._is_starving(pod)


def nearest_first(sites: Sequence[Site], profile: str) -> list[Site]:
    measure, key = obstruction(profile), ("fewest blockers", profile)

    def fewest_blockers(site: Site) -> tuple[int, int]:
        return min(map(measure, site.spaces.values()), default=(IMPOSSIBLE, 0))

    return sorted(sites, key=lambda site: site.recall(key, fewest_blockers))


def resume_holds(
    draft: Draft, held: Sequence[Held], is_reconsidered: Callable[[Pod], bool]
) -> tuple[list[Pod], list[Pod]]:
    """Serve the pods that space is held for, if they fit by now.

    Returns those that keep their hold, and those that are ordinary pods again.
    """
    board, standing, released = draft.board, [], []
    for pod, site, reservation in held:
        usable = site.is_in(board.live_nodes_for(pod))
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
        nodes = board.live_nodes_for(pod)
        held_open = closing(site.spaces, reservation.slices, False)
        if choice := choice_on(site, pod.slices, held_open, pod.memory_request) or board.best(
            pod, nodes
        ):
            board.rearrange(site, held_open)
            draft.commit(pod, choice)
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
