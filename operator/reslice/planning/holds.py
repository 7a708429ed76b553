"""Holds space for a large pod that small ones keep overtaking.

The scheduler hands each freed slice to the next pod of its profile, so a busy GPU never empties
by itself. A hold leaves slots idle, and these limits are where it was measured to pay.
"""

import math
from collections.abc import Iterable, Sequence, Set
from functools import cached_property
from itertools import islice

from reslice.model.annotations import Reservation
from reslice.model.layouts import Layout, Slice
from reslice.model.pods import Pod
from reslice.model.profiles import compute_slices
from reslice.planning.draft import Draft
from reslice.planning.fitting import compute_of, largest_first, largest_profile
from reslice.planning.queues import Queue, rank
from reslice.planning.sites import Site
from reslice.planning.spaces import IMPOSSIBLE, Memo, Space, Spaces, obstruction

AFTER_SECONDS = 300
LEAST_SECONDS = 1800
"""A hold lasts this long or a quarter of its pod's wait, so in the end it outlasts its blockers."""
REST_SECONDS = 600
"""After a hold has expired, before its pod gets another."""
LEAST_COMPUTE = 3
SHARE_OF_GPUS = 0.15
MOST_HOLDS = 100
FEW_BLOCKERS = 2

_MOST_ATTEMPTS = 16
_RIVALS_HEARD = 32
_NODES_TRIED = 16


def closing(spaces: Spaces, slices: Iterable[Slice], closed: bool) -> Spaces:
    after = dict(spaces)
    for gpu, instance in slices:
        mask, before = after[gpu].rules.grid.masks[instance], after[gpu].closed
        after[gpu] = after[gpu].but(closed=before | mask if closed else before & ~mask)
    return after


def can_hold(spaces: Spaces, slices: Iterable[Slice]) -> bool:
    """Whether a stored hold still makes sense: the policy or the table may have changed."""
    return all(
        (space := spaces.get(gpu))
        and space.carvable
        and space.rules.allows(frozenset({instance}))
        and not space.closed & space.rules.grid.masks[instance]
        for gpu, instance in slices
    )


class Holder:
    """Makes the new holds of one plan."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._board, self._now = draft, draft.board, draft.now
        self._attempts = 0
        self._nearest = Memo(self._nearest_first)

    def hold_for(self, queues: Sequence[Queue], excused: Set[str]) -> None:
        """`queues` hold the pods of one priority that are left over."""
        large = [queue for queue in queues if queue.head and queue.compute >= LEAST_COMPUTE]
        heads = sorted((queue.head for queue in queues if queue.head), key=lambda p: p.created)
        for queue in sorted(large, key=lambda queue: rank(queue.pods[queue.served])):
            for pod in queue.waiting:
                if pod.uid not in excused and not self._hold(pod, heads):
                    break

    def _hold(self, pod: Pod, heads: Sequence[Pod]) -> bool:
        if self._now < pod.created + AFTER_SECONDS:
            self._draft.reviews.append(math.ceil(pod.created + AFTER_SECONDS))
            return False
        if len(self._draft.holds) >= self._most_holds or not (found := self._find(pod, heads)):
            return False
        site, slices = found
        self._board.rearrange(site, closing(site.spaces, slices, True))
        until = int(self._now + max(LEAST_SECONDS, (self._now - pod.created) / 4))
        self._draft.hold(pod, site, Reservation(pod.key, pod.uid, slices, until, held=True))
        return True

    @cached_property
    def _most_holds(self) -> int:
        gpus = sum(len(site.spaces) for site in self._board.sites)
        return min(math.ceil(SHARE_OF_GPUS * gpus), MOST_HOLDS)

    def _find(self, pod: Pod, heads: Sequence[Pod]) -> tuple[Site, tuple[Slice, ...]] | None:
        nodes = self._board.filters.allowed(pod) & self._board.live
        self._attempts += bool(nodes)
        if not nodes or self._attempts > _MOST_ATTEMPTS:
            return None
        largest = largest_profile(pod.slices)
        allowed = (site for site in self._nearest[largest] if nodes >> site.position & 1)
        sites = list(islice(allowed, _NODES_TRIED))
        rivals = [(other, self._board.filters.allowed(other)) for other in heads[:_RIVALS_HEARD]]
        if not any(self._is_being_overtaken(pod, site, rivals) for site in sites):
            return None
        # The first hold may drain whatever younger pods want, so that no large pod starves.
        # Further ones are made only where they cost little.
        is_first = not self._draft.holds
        horizon = pod.created if is_first else (pod.created + self._now) / 2
        needy = [
            (next(iter(other.slices)), wanted_on)
            for other, wanted_on in rivals
            if other.created < horizon and sum(other.slices.values()) == 1
        ]
        most = math.inf if is_first else FEW_BLOCKERS
        choices = []
        for site in sites:
            spared = {profile for profile, wanted_on in needy if wanted_on >> site.position & 1}
            if region := _region(site, pod, spared, most):
                choices.append((*region, site))
        if not choices:
            return None
        _, slices, site = min(choices, key=lambda choice: choice[0])
        return site, slices

    def _is_being_overtaken(self, pod: Pod, site: Site, rivals: Sequence[tuple[Pod, int]]) -> bool:
        """It has happened, and lately or with more to come. Once, long ago, is no starvation."""
        ahead = [other for other in site.survey.bound if _overtakes(other, pod)]
        lately = pod.created + (self._now - pod.created) / 4
        return any(other.created > lately for other in ahead) or (
            bool(ahead)
            and any(
                nodes >> site.position & 1 and _overtakes(other, pod) for other, nodes in rivals
            )
        )

    def _nearest_first(self, profile: str) -> list[Site]:
        measure = obstruction(profile)

        def fewest_blockers(site: Site) -> tuple[int, int]:
            return min(map(measure, site.spaces.values()), default=(IMPOSSIBLE, 0))

        key = "fewest blockers", profile
        return sorted(self._board.sites, key=lambda site: site.recall(key, fewest_blockers))


def _overtakes(other: Pod, pod: Pod) -> bool:
    return (
        other.created > pod.created
        and other.priority <= pod.priority
        and 0 < compute_of(other.slices) < compute_of(pod.slices)
    )


def _region(
    site: Site, pod: Pod, spared: set[str], most: float
) -> tuple[tuple[int, int], tuple[Slice, ...]] | None:
    """A place for each of the pod's slices with the fewest small pods in it, and their count."""
    spaces, compute = site.spaces, compute_of(pod.slices)
    count, weight = 0, 0
    slices: list[Slice] = []
    if compute > sum(space.rules.compute_left(0) for space in spaces.values()):
        return None
    for profile in largest_first(spaces.values(), pod.slices):
        options = [
            (len(blockers), sum(compute_slices(b.profile) for b in blockers), Slice(gpu, place))
            for gpu, space in spaces.items()
            if space.carvable and not space.troubled
            for blockers, place in space.clearings[profile]
            if len(blockers) <= most
            and _is_open(space, Slice(gpu, place), blockers, slices)
            and all(
                compute_slices(blocker.profile) < compute
                and blocker.profile not in spared
                and Slice(gpu, blocker) in site.survey.holders
                for blocker in blockers
            )
        ]
        if not options:
            return None
        blockers_here, compute_here, chosen = min(options)
        count, weight = count + blockers_here, weight + compute_here
        slices.append(chosen)
        spaces = closing(spaces, [chosen], True)
    return ((count, weight), tuple(slices)) if count else None


def _is_open(space: Space, piece: Slice, blockers: Layout, mine: Sequence[Slice]) -> bool:
    """Only what lies in the held slots is drained, so nothing else may stand in the way."""
    grid, together = space.rules.grid, {instance for gpu, instance in mine if gpu == piece.gpu}
    return (
        not space.closed & grid.masks[piece.instance]
        and grid.in_way(piece.instance, blockers) == blockers
        and (not together or space.rules.allows(frozenset({*together, piece.instance})))
    )
