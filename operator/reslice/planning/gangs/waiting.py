"""What is done for a gang that does not fit: pods are evicted for it, or space is held.

Either happens only if that gives every one of its pods a place. So two gangs never hold a part
each, and one that could not fit takes nothing.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice

from reslice.model.layouts import Instance, Slice
from reslice.model.pods import Pod
from reslice.planning.bitsets import NodeMask
from reslice.planning.decisions import Hold, Unplaced
from reslice.planning.demand import Entry, Gang
from reslice.planning.gangs.clearing import Clearing, Find, would_offer
from reslice.planning.gangs.placing import GangPlacer
from reslice.planning.gpus.fitting import compute_of, largest_profile
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.regions import fewest_blockers
from reslice.planning.preemption import Preemptor
from reslice.planning.preemption.clearing import Clearance, Clearer, Found, Steps
from reslice.planning.preemption.search import frees_enough
from reslice.planning.preemption.victims import HOPELESS, Cost, cost_of, pods_by_device
from reslice.planning.state import CycleState
from reslice.planning.strategies import LEAST_HOLD_SECONDS, STARVING_SECONDS, hold_on
from reslice.planning.together import AllOrNone

AFTER_SECONDS, PER_COMPUTE_SECONDS = 1800, 240
"""Holds leave the more idle, the larger the gang. Sooner, they were measured to lengthen waits."""
LONG_RUNNING_SECONDS = 4 * 3600
"""A pod that has run for longer, and for half of the gang's wait, may be a service."""
RENEW_BELOW_SECONDS = 600
STEPS = 60_000
"""For a whole plan."""

_NODES_COMPARED, _NODES_TRIED = 6, 64


class GangWaits:
    """One lasts for one plan."""

    def __init__(self, state: CycleState, placer: GangPlacer, preemptor: Preemptor) -> None:
        self._state, self._placer, self._preemptor = state, placer, preemptor
        self._steps, self._when_empty = Steps(STEPS), AllOrNone(state.trials, clears=True)
        self._held_on = 0
        """The nodes that suit a gang for which space is held."""
        self._failed: set[Hashable] = set()
        """The kinds of gang for which a search has failed, each with that search."""
        self.unplaced: list[Entry] = []
        """The pods of the gangs that have no places."""

    def resume(self, gang: Gang) -> Sequence[Hold]:
        """Places a gang that has holds if it fits by now, or else returns them renewed."""
        state, preemptor = self._state, self._preemptor
        evicting = [it for it in state.members(gang) if preemptor.has_stored_set(it)]
        sets = {it.key: hold for it in evicting if (hold := preemptor.renew(it))}
        is_over = self._placer.place(gang) or gang.key in state.outcomes
        if not is_over and sets and len(sets) == len(evicting):
            clearing = Clearing(state, gang)
            if clearing.still_fits(sets.values()):
                return self._leave(gang, self._holds(clearing, sets))
        for key in sets:
            preemptor.end(state.entries[key])
        if is_over:
            return ()
        return self._leave(gang, self._evict(gang) or (() if evicting else self._hold(gang)))

    def holds(self, unplaced: Sequence[Entry]) -> Iterator[Hold]:
        """Gives an outcome to the gangs among these entries, and yields their new holds."""
        for gang in [entry.gang for entry in unplaced if entry.gang]:
            if not self._placer.tell_if_kept_waiting(gang):
                holds = self._evict(gang) or (self._hold(gang) if self._is_due(gang) else ())
                yield from self._leave(gang, holds)

    def _leave(self, gang: Gang, holds: Sequence[Hold]) -> Sequence[Hold]:
        state = self._state
        members = state.unplaced_of(gang)
        state.outcomes.update({member.key: Unplaced.NO_ROOM for member in members})
        self.unplaced += members
        self._held_on |= state.filters.suitable(gang.pods[0]) if holds else 0
        return holds

    def _is_due(self, gang: Gang) -> bool:
        """Whether it has waited, others have gone first, and no gang holds on the same nodes."""
        state, attempts, pod = self._state, self._state.attempts.get(gang.key), gang.pods[0]
        due_at = gang.created + AFTER_SECONDS + PER_COMPUTE_SECONDS * gang.compute
        if attempts and attempts.declined_nodes:  # Its scheduler may refuse it for other reasons.
            due_at = max(due_at, attempts.last_expiry + STARVING_SECONDS)
        state.reviews.append(math.ceil(due_at))
        among = state.nodes.live & state.filters.suitable(pod)
        if state.now < due_at or self._held_on & among or self._steps.left <= 0:
            return False
        newest = state.nodes.by(_newest_start, pod.priority).items()
        return any(nodes & among for created, nodes in newest if created > gang.created)

    def _search(self, gang: Gang, find: Find, search: str) -> Clearing | None:
        state, nodes, members = self._state, self._state.nodes, self._state.members(gang)
        if any(not nodes.shared_kinds.isdisjoint(it.demand.wanted) for it in members):
            return None
        like = search, gang.turn[0], state.kind_of_gang(gang)
        if like in self._failed or not self._when_empty.may_fit(members, nodes.live):
            return None
        if (clearing := Clearing(state, gang)).search(self._when_empty, find):
            return clearing
        self._failed.add(like)
        return None

    def _evict(self, gang: Gang) -> Sequence[Hold]:
        preemptor = self._preemptor
        may_evict = preemptor.may_evict_for_gang(gang)
        if may_evict and (found := self._search(gang, preemptor.victims_for_member, "eviction")):
            return self._holds(found, preemptor.begin_for_gang(gang, found.victims_by_member()))
        return ()

    def _hold(self, gang: Gang) -> Sequence[Hold]:
        find, may_hold = partial(self._to_wait_for, gang.created), self._state.snapshot.may_hold
        if may_hold and (found := self._search(gang, find, "hold")):
            return self._holds(found, {})
        return ()

    def _holds(self, clearing: Clearing, sets: Mapping[str, Hold]) -> list[Hold]:
        """Those with victims come first, so that the slots of their victims are their own."""
        state, holds = self._state, list(sets.values())
        stored = [it.reservation for key in clearing.places if (it := state.stored.get(key))]
        until = min((it.until for it in stored if it.is_hold and not it.victims), default=0)
        if not RENEW_BELOW_SECONDS < until - state.now <= LEAST_HOLD_SECONDS:
            until = int(state.now) + LEAST_HOLD_SECONDS
        state.reviews.append(until - RENEW_BELOW_SECONDS)
        for key, (name, slices) in clearing.places.items():
            node, member = state.nodes[name], state.entries[key]
            holds += [] if key in sets else [hold_on(node, member, slices, until)]
            if sets:  # No other pod gets the CPU that the victims leave.
                state.filters.assume(member.pod, node.position)
        return holds

    def _to_wait_for(self, since: float, member: Entry, among: NodeMask) -> Found | None:
        """Returns the pods in the space that is held for this one already, or else the fewest."""
        state, nodes, pod = self._state, self._state.nodes, member.pod
        among &= state.filters.allowed_but_for_resources(pod)
        stored = state.stored.get(member.key)
        if stored and stored.reservation.is_hold and (node := nodes[stored.node]).is_in(among):
            slices, known = stored.reservation.slices, self._waitable(node, since)
            in_the_way = [known.get(it.gpu, {}).get(it.instance) for it in _blockers(node, slices)]
            pods = {it.uid: it for it in in_the_way if it}
            same = Clearance(slices, pods)
            is_sound = pods and would_offer(node, pod, same)
            if is_sound and frees_enough(state, pod, node, pods.values()):
                return Found(node, same)
        nearest = nodes.ascending(among, fewest_blockers, largest_profile(pod.slices))
        found = (self._fewest_on(node, pod, since) for node in islice(nearest, _NODES_TRIED))
        return min(islice(filter(None, found), _NODES_COMPARED), key=_preference, default=None)

    def _fewest_on(self, node: NodeInfo, pod: Pod, since: float) -> Found | None:
        if self._steps.left <= 0 or not node.debt.keys().isdisjoint(pod.slices):
            return None
        gpus, best = node.gpus_for(pod.restriction), list[Clearance]()
        clearer = Clearer(gpus, self._waitable(node, since), lambda _: True, self._steps)

        def bound() -> Cost:
            return cost_of(best[-1].victims.values()) if best else HOPELESS

        for clearance in clearer.clearances(pod.slices, bound):
            victims = clearance.victims.values()
            if victims and frees_enough(self._state, pod, node, victims):
                best.append(clearance)
        return Found(node, best[-1]) if best else None

    def _waitable(self, node: NodeInfo, since: float) -> dict[int, dict[Instance, Pod]]:
        """Returns the pods whose end is worth waiting for. A hold for a service would never end.

        The limit grows with the gang's wait, so a stream of long jobs does not starve it.
        """
        now, gone = self._state.now, self._state.vacated
        longest = max(LONG_RUNNING_SECONDS, (now - since) / 2)
        return {
            gpu: {
                instance: pod
                for instance, pod in pods.items()
                if pod.uid not in gone and _ends_within(pod, longest, now)
            }
            for gpu, pods in pods_by_device(node.observed).items()
        }


def _ends_within(pod: Pod, seconds: float, now: float) -> bool:
    """Going by its age, or by the duration that it states."""
    age = now - (pod.started or now)
    return age <= seconds or 0 <= (pod.duration or 0) - age <= seconds


def _newest_start(node: NodeInfo, priority: int) -> float:
    """Returns when the youngest pod up to this priority was made, of those that have a place."""
    pods = (*node.observed.contenders, *(it.pod for it in node.placements))
    return max([pod.created for pod in pods if pod.priority <= priority], default=-math.inf)


def _blockers(node: NodeInfo, slices: Sequence[Slice]) -> Iterator[Slice]:
    for gpu, instance in (piece for piece in slices if piece.gpu in node.gpus):
        for blockers, place in node.gpus[gpu].clearings[instance.profile]:
            yield from (Slice(gpu, blocker) for blocker in blockers if place == instance)


def _preference(found: Found) -> tuple[int, int]:
    victims = found.clearance.victims.values()
    return len(victims), sum(compute_of(pod.slices) for pod in victims)
