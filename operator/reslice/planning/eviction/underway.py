"""A set that is stored on its node: whether it still stands, and whether to evict now."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reslice.model.layouts import Instance, Slice
from reslice.model.pods import Pod
from reslice.model.policies import EvictionMode
from reslice.model.reservations import Reservation
from reslice.planning.eviction.clearing import offers, vacated
from reslice.planning.eviction.draining import Drain, drain_of
from reslice.planning.eviction.finder import (
    OVERDUE_SECONDS,
    Found,
    closed_for,
    is_preempted,
    may_evict,
    slices_of,
)
from reslice.planning.eviction.tenants import tenants_of
from reslice.planning.gpus.fitting import largest_first
from reslice.planning.gpus.spaces import Gpus
from reslice.planning.nodes.sites import Site
from reslice.planning.snapshot import Snapshot

HOLD_SECONDS = 60
"""For the evictions to be accepted. The hold then lasts while a victim's grace period does."""


class Underway:
    def __init__(self, pod: Pod, site: Site, hold: Reservation, snapshot: Snapshot) -> None:
        self.pod, self.site, now = pod, site, snapshot.now
        self.victims = [
            replace(other, terminating=True) if other.uid in snapshot.evicted else other
            for other in site.survey.bound
            if other.uid in hold.victims
        ]
        self.remaining = [victim for victim in self.victims if not victim.terminating]
        self.has_begun = len(self.remaining) < len(hold.victims)
        ends = (int(v.leaves_at) + OVERDUE_SECONDS for v in self.victims if v.leaves_at)
        self.hold = hold._replace(until=max([min(hold.until, int(now) + HOLD_SECONDS), *ends]))
        self._shunned: list[int] = []
        self._closed: dict[int, int] = {}
        self._places: dict[int, list[Instance]] = {}
        wanted = largest_first(site.spaces.values(), pod.slices)
        for profile in dict.fromkeys(wanted):
            for gpu, instance in (s for s in hold.slices if s.instance.profile == profile):
                self._places.setdefault(gpu, []).append(instance)

    @property
    def found(self) -> Found:
        return Found(self.site, self.hold.slices, tuple(self.victims))

    @property
    def moves(self) -> bool:
        return any(not is_preempted(victim, self.pod) for victim in self.victims)

    def is_possible(self) -> bool:
        """Policy, table or health may have changed, or another pod may have got in."""
        site, hold = self.site, self.hold
        if Counter(piece.instance.profile for piece in hold.slices) != self.pod.slices:
            return False
        if not all(g in site.spaces and site.survey.policy.spec.covers(g) for g in self._places):
            return False
        staying = {piece for r in site.reservations if not r.held for piece in r.slices}
        for gpu, known in tenants_of(site.survey).items():
            others = (i for i, p in known.items() if not (p.terminating or p.uid in hold.victims))
            staying.update(Slice(gpu, instance) for instance in others)
        # A slice without a known holder may be that of a victim which has just gone.
        return self._is_clear_without(
            {
                gpu: [i for i in site.spaces[gpu].taken if Slice(gpu, i) not in staying]
                for gpu in self._places
            }
        )

    def suffices(self) -> bool:
        """Whether nothing but its victims is in the way."""
        freed: dict[int, list[Instance]] = {}
        for (gpu, instance), _ in slices_of(self.site, self.hold.victims):
            freed.setdefault(gpu, []).append(instance)
        return self._is_clear_without(freed)

    def has_idle_victim(self) -> bool:
        """One that has just completed, say. Its eviction would free nothing."""
        holding = {pod.uid for _, pod in slices_of(self.site, self.hold.victims)}
        return any(victim.uid not in holding for victim in self.remaining)

    def _is_clear_without(self, freed: Mapping[int, Sequence[Instance]]) -> bool:
        spaces = self.opened()
        return all(
            offers(vacated(spaces[gpu], freed.get(gpu, ())).but(troubled=False), places)
            for gpu, places in self._places.items()
        )

    def is_permitted(self) -> bool:
        mode = self.site.survey.policy.spec.eviction
        return not self.remaining or (
            mode != EvictionMode.NEVER
            and all(may_evict(v, self.pod, mode == EvictionMode.DEFRAGMENT) for v in self.remaining)
        )

    def shunned(self) -> Gpus:
        """For higher priorities: they may take its space, but only if no other GPU will do."""
        spaces = self.site.spaces
        self._shunned = [g for g in self._places if g in spaces and not spaces[g].troubled]
        return {**spaces, **{gpu: spaces[gpu].but(troubled=True) for gpu in self._shunned}}

    def unshunned(self) -> Gpus:
        spaces = self.site.spaces
        return {**spaces, **{gpu: spaces[gpu].but(troubled=False) for gpu in self._shunned}}

    def closed(self) -> Gpus:
        """A slice whose victim has ended goes on draining until the pod is served."""
        site = self.site
        after = closed_for(site, self.hold.slices, self.hold.victims)
        for gpu in self._places:
            slots, masks = after[gpu].closed, after[gpu].rules.masks
            for instance in site.survey.node.spec.drains.get(gpu, ()) if self.has_begun else ():
                slots |= masks.get(instance, 0)
            after[gpu] = after[gpu].but(closed=slots)
            self._closed[gpu] = slots & ~site.spaces[gpu].closed
        return after

    def opened(self) -> Gpus:
        spaces = self.site.spaces
        ours = {g: spaces[g].but(closed=spaces[g].closed & ~s) for g, s in self._closed.items()}
        return {**spaces, **ours}

    def drain(self) -> Drain:
        remaining = {victim.uid for victim in self.remaining}
        theirs = [s for s, _ in slices_of(self.site, remaining) if s.gpu in self._places]
        return drain_of(self.site, theirs)
