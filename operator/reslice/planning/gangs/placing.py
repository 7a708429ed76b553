"""Reserves a place for every pod of a gang, or for none."""

from collections import Counter
from collections.abc import Hashable
from functools import cached_property, partial

from reslice.model.layouts import WHOLE
from reslice.model.reasons import Reason
from reslice.planning.bitsets import NodeMask, union
from reslice.planning.decisions import Unplaced, Waiting
from reslice.planning.demand import Entry, Gang
from reslice.planning.gpus.fitting import fit
from reslice.planning.nodes.choices import Choice
from reslice.planning.other_plugins import OtherPlugins
from reslice.planning.state import CycleState
from reslice.planning.together import AllOrNone, Step


class GangPlacer:
    """One lasts for one plan."""

    def __init__(self, state: CycleState) -> None:
        self._state, self._together = state, AllOrNone(state.trials)
        self._hopeless: set[Hashable] = set()
        """The kinds of gang that were found not to fit, each with the nodes."""

    def place(self, gang: Gang) -> bool:
        """Gives each pod its cheapest place. Nodes where the gang has not started come last."""
        state, live = self._state, self._state.nodes.live
        if self.tell_if_kept_waiting(gang):
            return False
        attempts = state.attempts.get(gang.key)
        tried = union(map(state.filters.candidates.named, attempts.nodes)) if attempts else 0
        is_placed = bool(tried and self._place(gang, live & ~tried)) or self._place(gang, live)
        return is_placed and self._place_extras(gang, self.reserve)

    def place_by(self, gang: Gang, step: Step, in_domains: bool = True) -> bool:
        """`step` gives one pod an outcome."""
        members = self._state.unplaced(self._state.members(gang))
        together = gang.together if in_domains else {}
        is_placed = self._together.run(members, together, step, -1)
        return is_placed and self._place_extras(gang, step)

    def reserve(self, member: Entry, among: NodeMask) -> bool:
        if choice := self._state.best(member, among):
            self._state.reserve(member, choice)
        return choice is not None

    def tell_if_kept_waiting(self, gang: Gang) -> bool:
        """Tells its pods, and returns True, if a gang must wait whatever room there is."""
        state, attempts, size = self._state, self._state.attempts.get(gang.key), gang.group.size
        if gang.group.refusal:
            told = Reason.NOT_ADMITTED, f"Nothing is carved for {gang}: {gang.group.refusal}."
        elif gang.missing:
            state.reviews.append(gang.gathers_until)
            message = (
                f"Only {size - gang.missing} of the {size} pods that {gang} needs at once are "
                "there to be scheduled. Nothing is carved until all are."
            )
            told = Reason.GANG_INCOMPLETE, message
        elif stuck := sum(self._can_never_run(pod.uid) for pod in gang.pods):
            message = (
                f"{stuck} of the {size} pods that {gang} needs at once cannot run as they are."
            )
            told = Reason.GANG_INCOMPLETE, message
        elif attempts and state.now < attempts.retry_at:
            state.reviews.append(attempts.retry_at)
            told = attempts.reason, f"All {size} pods of {gang} had a place. {attempts}"
        else:
            return False
        for member in state.unplaced_of(gang):
            state.mark_waiting(member, *told)
        return True

    def _place(self, gang: Gang, among: NodeMask) -> bool:
        state, together = self._state, self._together
        members = state.unplaced(state.members(gang))
        # Until one has failed, trying costs less than looking first.
        is_hopeful = not self._hopeless or (
            together.may_fit(members, among)
            and (state.kind_of_gang(gang), among) not in self._hopeless
        )
        if is_hopeful:
            if together.run(members, gang.together, self.reserve, among):
                return True
            if len(set(map(state.kind, members))) > 1 and self._pack(gang, members, among):
                return True
            self._hopeless.add((state.kind_of_gang(gang), among))
        if not self._others or any(gang.together.values()):
            return False
        return together.run(members, {}, self._leave_or_reserve, among)

    def _pack(self, gang: Gang, members: list[Entry], among: NodeMask) -> bool:
        """Unlike pods can be in each other's way. Those with the fewest nodes then go first."""
        state = self._state
        if not any(member.pod.constraints.affinity for member in members):
            nodes = {it.key: state.live_nodes_for(it).bit_count() for it in members}
            members = sorted(members, key=lambda it: (gang.together[it.key], nodes[it.key]))
        return self._together.run(members, gang.together, partial(self._tightly, members), among)

    def _tightly(self, members: list[Entry], member: Entry, among: NodeMask) -> bool:
        """Takes a place that leaves room for the others, rather than a slice that is idle."""
        state, wanted = self._state, member.demand.wanted
        if not (choice := state.best(member, among)):
            return False
        node = choice.node
        if state.nodes.is_only_slices(member.demand) and not (member.pod.restriction or node.debt):
            rest = sum((Counter(it.demand.wanted) for it in state.unplaced(members)), Counter())
            bare = {index: gpu.but(idle=gpu.idle & {WHOLE}) for index, gpu in node.gpus.items()}
            if found := fit(node.gpus, rest) or fit(bare, wanted):
                own = ([s for s in found.slices if s.instance.profile == p] for p in wanted)
                slices = (s for some in own for s in some[: wanted[some[0].instance.profile]])
                choice = Choice(node, found.cost, tuple(slices))
        state.reserve(member, choice)
        return True

    def _can_never_run(self, key: str) -> bool:
        outcome = self._state.outcomes.get(key)
        is_stranded = isinstance(outcome, Waiting) and outcome.reason is Reason.NODE_UNAVAILABLE
        return is_stranded or key in self._state.outdated

    def _place_extras(self, gang: Gang, step: Step) -> bool:
        """The pods beyond its minimum are of use only once that has its places."""
        state = self._state
        for extra in state.unplaced(state.extras(gang)):
            if not (step(extra, -1) or self.reserve(extra, -1)):
                state.outcomes[extra.key] = Unplaced.NO_ROOM
        return True

    def _leave_or_reserve(self, member: Entry, among: NodeMask) -> bool:
        return self.leave_to_other_plugin(member) or self.reserve(member, among)

    def leave_to_other_plugin(self, member: Entry) -> bool:
        """A gang may span our nodes and those that another device plugin serves."""
        state, pod, others = self._state, member.pod, self._others
        if pod.memory_request or not (name := others.node_for(pod)):
            return False
        others.take(pod, name)
        state.trials.on_revert(partial(others.give_back, pod, name))
        state.outcomes[member.key] = Unplaced.UNTRIED
        return True

    @cached_property
    def _others(self) -> OtherPlugins:
        return OtherPlugins(self._state)
