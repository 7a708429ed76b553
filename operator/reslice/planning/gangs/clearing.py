"""Finds a place for each pod of a gang as if some running pods were gone. It changes nothing."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.planning.bitsets import NodeMask, union
from reslice.planning.decisions import Hold
from reslice.planning.demand import Entry, Gang
from reslice.planning.gpus.fitting import largest_first
from reslice.planning.nodes.choices import Choice
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.preemption.clearing import Clearance, Found, offers, vacating
from reslice.planning.preemption.victims import slices_of
from reslice.planning.state import CycleState
from reslice.planning.together import AllOrNone

Find = Callable[[Entry, NodeMask], Found | None]
"""Returns a place on one of these nodes for a pod that has none, and who would have to go."""


class Place(NamedTuple):
    node: str
    slices: tuple[Slice, ...]


class Clearing:
    def __init__(self, state: CycleState, gang: Gang) -> None:
        self._state, self._gang = state, gang
        self._members = state.unplaced(state.members(gang))
        self._stored = {
            member.key: Place(stored.node, stored.reservation.slices)
            for member in self._members
            if (stored := state.stored.get(member.key)) and stored.reservation.is_hold
        }
        self.places: dict[str, Place] = {}
        """By key, in the order in which they were found."""
        self._gone: dict[str, Sequence[Pod]] = {}
        """By the key of the pod for whose place they go."""

    def search(self, all_or_none: AllOrNone, find: Find) -> bool:
        """Returns whether all have a place. If nobody is in the way, room is not what they lack."""
        state, members, together = self._state, self._members, self._gang.together
        if not any(together.values()):  # No other pod is to move into space that has cleared.
            members = sorted(members, key=lambda it: not self._stored_choice(it, -1))
        first = union(state.filters.candidates.named(it.node) for it in self._stored.values())
        mark = state.trials.mark()
        fits = all_or_none.run(
            members, together, partial(self._step, find), state.nodes.live, first
        )
        state.trials.revert(mark)
        return fits and any(self._gone.values())

    def still_fits(self, sets: Iterable[Hold]) -> bool:
        """Whether each pod would have the space that is held for it, without these victims."""
        state, mark = self._state, self._state.trials.mark()
        for hold in sets:
            bound = state.nodes[hold.node].observed.bound
            self._vacate(state.nodes[hold.node], [it for it in bound if it.uid in hold.victims])
        members = sorted(self._members, key=lambda member: -member.demand.compute)
        fits = all(self._take(it, self._stored_choice(it, -1), ()) for it in members)
        state.trials.revert(mark)
        return fits

    def victims_by_member(self) -> Iterator[tuple[Entry, Found]]:
        """Gives all victims of a GPU to its first pod, since a GPU has one set at a time."""
        state, first = self._state, dict[tuple[str, int], str]()
        victims: dict[str, dict[str, Pod]] = {}
        for key, (name, slices) in self.places.items():
            keys = [first.setdefault((name, piece.gpu), key) for piece in slices]
            for pod in self._gone[key]:
                victims.setdefault(key if key in keys else keys[0], {})[pod.uid] = pod
        for key, pods in victims.items():
            name, slices = self.places[key]
            yield state.entries[key], Found(state.nodes[name], Clearance(slices, pods))

    def _step(self, find: Find, member: Entry, among: NodeMask) -> bool:
        """A pod stays in its held space if that is clear, or else takes any that is free."""
        state = self._state
        if choice := self._stored_choice(member, among) or state.best(member, among):
            return self._take(member, choice, ())
        if not (found := find(member, among)):
            return False
        node, (slices, victims) = found
        self._vacate(node, victims.values())
        choice = self._choice(member, Place(node.name, slices), among)
        return self._take(member, choice, list(victims.values()))

    def _take(self, member: Entry, choice: Choice | None, gone: Sequence[Pod]) -> bool:
        if choice:
            self._state.assume(member, choice)
            self.places.pop(member.key, None)  # It may be from a domain that was too small.
            self.places[member.key] = Place(choice.node.name, tuple(sorted(choice.slices)))
            self._gone[member.key] = gone
        return choice is not None

    def _stored_choice(self, member: Entry, among: NodeMask) -> Choice | None:
        place = self._stored.get(member.key)
        return self._choice(member, place, among) if place else None

    def _choice(self, member: Entry, place: Place, among: NodeMask) -> Choice | None:
        node = self._state.nodes[place.node]
        is_open = node.is_in(among) and _offers(node, member.pod, place.slices)
        may_run = is_open and self._state.may_run_on(member, node)
        return Choice(node, 0, place.slices) if may_run else None

    def _vacate(self, node: NodeInfo, pods: Collection[Pod]) -> None:
        state = self._state
        for pod in pods:
            state.vacated.add(pod.uid)
            state.trials.on_revert(partial(state.vacated.discard, pod.uid))
            state.filters.assume_gone(pod, node.position)
        state.nodes.put(_without(node, {pod.uid for pod in pods}), makes_room=True)


def would_offer(node: NodeInfo, pod: Pod, clearance: Clearance) -> bool:
    return _offers(_without(node, clearance.victims), pod, clearance.slices)


def _without(node: NodeInfo, uids: Collection[str]) -> NodeInfo:
    freed = (place for place, _ in slices_of(node, uids))
    return node._replace(gpus=vacating(node.gpus, freed))


def _offers(node: NodeInfo, pod: Pod, slices: Sequence[Slice]) -> bool:
    profiles = largest_first(node.gpus.values(), pod.slices)
    if sorted(profiles) != sorted(piece.instance.profile for piece in slices):
        return False
    ordered = sorted(slices, key=lambda piece: profiles.index(piece.instance.profile))
    return all(
        index in node.gpus and offers(node.gpus[index], [i for gpu, i in ordered if gpu == index])
        for index in {piece.gpu for piece in slices}
    )
