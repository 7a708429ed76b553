"""A set of victims that has been chosen for a pod: whether it still stands, and whom to evict."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from reslice.model.layouts import WHOLE, Instance, Slice
from reslice.model.pods import Pod
from reslice.model.policies import EvictionMode
from reslice.planning.decisions import Eviction, Hold, Victim
from reslice.planning.demand import Entry
from reslice.planning.gpus.fitting import largest_first
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.regions import slots_for
from reslice.planning.preemption.clearing import offers, vacated
from reslice.planning.preemption.victims import (
    is_preempted,
    may_evict,
    moved_among,
    pods_by_device,
    slices_of,
    stands_in_for_scheduler,
)
from reslice.planning.snapshot import Snapshot

HOLD_SECONDS = 60
"""For the evictions to be accepted. The hold then lasts while a victim's grace period does."""
OVERDUE_SECONDS = 60
"""For how long a pod is waited for once its grace period has ended."""


class VictimSet(NamedTuple):
    entry: Entry
    node: str
    slices: tuple[Slice, ...]
    uids: tuple[str, ...]
    """Of all victims, those that have gone included."""
    victims: tuple[Pod, ...]
    """Those that still exist."""
    until: int

    @property
    def remaining(self) -> list[Pod]:
        return [victim for victim in self.victims if not victim.terminating]

    @property
    def has_begun(self) -> bool:
        return len(self.remaining) < len(self.uids)

    @property
    def moves(self) -> bool:
        return any(not is_preempted(victim, self.entry.pod) for victim in self.victims)

    @property
    def gpus(self) -> set[int]:
        return {piece.gpu for piece in self.slices}


def victim_set(
    snapshot: Snapshot,
    entry: Entry,
    node: NodeInfo,
    slices: tuple[Slice, ...],
    uids: Iterable[str],
    until: int | None = None,
) -> VictimSet:
    """`until` is that of the stored hold, if the set has one."""
    uids, latest = tuple(sorted(uids)), int(snapshot.now) + HOLD_SECONDS
    victims = tuple(
        replace(pod, terminating=True) if pod.uid in snapshot.evicted else pod
        for pod in node.observed.bound
        if pod.uid in uids
    )
    ends = (int(victim.leaves_at) + OVERDUE_SECONDS for victim in victims if victim.leaves_at)
    until = max([latest if until is None else min(until, latest), *ends])
    return VictimSet(entry, node.name, slices, uids, victims, until)


def hold_for(chosen: VictimSet, node: NodeInfo) -> Hold:
    """Holds more than the slots of its slices: those of its victims too, which have to drain."""
    slots = slots_for(node, chosen.slices)
    doomed = [piece for piece, _ in slices_of(node, chosen.uids)]
    # A limit, as on the media engines, reaches across the GPU.
    is_limited = any("+me" in piece.instance.profile for piece in chosen.slices)
    if is_limited or any("+me.all" in piece.instance.profile for piece in doomed):
        doomed = [Slice(index, WHOLE) for index in slots]
    if chosen.has_begun:  # The slice of a victim that has ended drains until the pod is served.
        drains = node.observed.node.spec.drains
        doomed += [Slice(index, instance) for index in slots for instance in drains.get(index, ())]
    for index, instance in doomed:
        if index in slots:
            slots[index] |= node.gpus[index].rules.masks.get(instance, 0)
    return Hold(chosen.entry.pod, node.name, chosen.slices, chosen.until, slots, chosen.uids)


def eviction_of(chosen: VictimSet, node: NodeInfo) -> Eviction:
    pod = chosen.entry.pod
    moved = {victim.uid for victim in moved_among(chosen.victims, pod)}
    victims = (
        Victim(v, tuple(sorted(piece for piece, _ in slices_of(node, {v.uid}))), v.uid in moved)
        for v in sorted(chosen.victims, key=lambda victim: victim.key)
    )
    return Eviction(pod, node.name, chosen.slices, tuple(victims))


def is_permitted(chosen: VictimSet, node: NodeInfo) -> bool:
    mode, pod = node.observed.policy.spec.eviction, chosen.entry.pod
    is_on = mode != EvictionMode.NEVER or stands_in_for_scheduler(node)
    return all(
        is_on and may_evict(victim, pod, mode == EvictionMode.DEFRAGMENT)
        for victim in chosen.remaining
    )


def is_possible(chosen: VictimSet, node: NodeInfo) -> bool:
    """Policy, table or health may have changed, or another pod may have got in."""
    if Counter(piece.instance.profile for piece in chosen.slices) != chosen.entry.pod.slices:
        return False
    covers, is_static = node.observed.policy.spec.covers, stands_in_for_scheduler(node)
    if not all(index in node.gpus and (is_static or covers(index)) for index in chosen.gpus):
        return False
    staying = {piece for r in node.reservations if not r.is_hold for piece in r.slices}
    for index, known in pods_by_device(node.observed).items():
        others = (i for i, pod in known.items() if not (pod.terminating or pod.uid in chosen.uids))
        staying.update(Slice(index, instance) for instance in others)
    # A slice without a known holder may be that of a victim which has just gone.
    taken = (Slice(index, instance) for index in chosen.gpus for instance in node.gpus[index].taken)
    return _is_clear_without(chosen, node, [piece for piece in taken if piece not in staying])


def suffices(chosen: VictimSet, node: NodeInfo) -> bool:
    """Whether nothing but its victims is in the way. `node` must be without the set's hold."""
    return _is_clear_without(chosen, node, [piece for piece, _ in slices_of(node, chosen.uids)])


def has_idle_victim(chosen: VictimSet, node: NodeInfo) -> bool:
    """One that has just completed, say. Its eviction would free nothing."""
    holding = {pod.uid for _, pod in slices_of(node, chosen.uids)}
    return any(victim.uid not in holding for victim in chosen.remaining)


def _is_clear_without(chosen: VictimSet, node: NodeInfo, freed: Collection[Slice]) -> bool:
    return all(
        offers(
            vacated(node.gpus[index], [i for gpu, i in freed if gpu == index]).but(troubled=False),
            places,
        )
        for index, places in _largest_first(chosen, node).items()
    )


def _largest_first(chosen: VictimSet, node: NodeInfo) -> Mapping[int, Sequence[Instance]]:
    places: dict[int, list[Instance]] = {}
    for profile in dict.fromkeys(largest_first(node.gpus.values(), chosen.entry.pod.slices)):
        for index, instance in (s for s in chosen.slices if s.instance.profile == profile):
            places.setdefault(index, []).append(instance)
    return places
