"""What the pods of a gang without places are told of it as a whole."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from reslice.model.layouts import Slice
from reslice.model.text import counted, listed
from reslice.planning.bitsets import NodeMask
from reslice.planning.decisions import Eviction, Hold
from reslice.planning.demand import Entry, Gang
from reslice.planning.nodes.regions import slots_of
from reslice.planning.scoring import Nodes
from reslice.planning.sharing.requests import devices_wanted
from reslice.planning.state import CycleState
from reslice.planning.together import AllOrNone
from reslice.planning.trials import Trials


class Shortfall(NamedTuple):
    fitting: int
    """How many of its pods would have a place at once."""
    when_empty: int
    """The same at most, if no other pod ran."""
    first_without: Entry | None
    """A pod that has no place even by itself."""


class GangCounter:
    def __init__(self, state: CycleState, nodes: Nodes) -> None:
        self._state, self._trials = state, Trials(nodes, state.filters, {})
        self._now, self._empty = AllOrNone(self._trials), AllOrNone(self._trials, clears=True)
        self._known: dict[Hashable, Shortfall] = {}

    def shortfall(self, gang: Gang) -> Shortfall:
        if (kind := self._state.kind_of_gang(gang)) not in self._known:
            self._known[kind] = self._shortfall(gang)
        return self._known[kind]

    def _shortfall(self, gang: Gang) -> Shortfall:
        members, trials, live = self._state.members(gang), self._trials, self._trials.nodes.live

        def step(member: Entry, among: NodeMask) -> bool:
            if choice := trials.nodes.best(member, trials.filters.allowed(member.pod, among)):
                trials.nodes.put(choice.node.assume(choice.slices, choice.grants))
                trials.filters.assume(member.pod, choice.node.position)
            return choice is not None

        mark, domain = trials.mark(), self._roomiest(gang, self._now)
        most = sum(step(member, domain) for member in members)
        trials.revert(mark)
        when_empty = self._empty.room_for(members, self._roomiest(gang, self._empty))
        nodes, filters = trials.nodes, trials.filters
        alone = {self._state.kind(member): member for member in members}.values()
        without = (it for it in alone if not nodes.best(it, filters.allowed(it.pod, live)))
        return Shortfall(min(most, len(members) - 1), when_empty, next(without, None))

    def _roomiest(self, gang: Gang, counter: AllOrNone) -> NodeMask:
        """Returns the domain with the most room, or all nodes where the pods need share none."""
        members, nodes = self._state.members(gang), self._trials.nodes
        among = nodes.live | nodes.dry_run
        for together in gang.shared_domains:
            among &= counter.roomiest(members, together, among)
        return among


def need(gang: Gang) -> str:
    """Such as "Volcano PodGroup train needs 4 pods at once (4 x 3g.40gb)"."""
    total = Counter[str]()
    for pod in gang.pods:
        total.update(pod.slices)
    pods = counted(len(gang.pods), "more pod" if gang.bound else "pod")
    keys = [it.topology_key for it in gang.shared_domains if it.topology_key]
    within = f" within one {keys[-1]}" if keys else ""
    title = str(gang)
    return f"{title[0].upper()}{title[1:]} needs {pods} at once ({devices_wanted(total)}){within}"


def without_room(gang: Gang, shortfall: Shortfall) -> str:
    message = f"{need(gang)}, and there is room for {shortfall.fitting or 'none'}."
    if shortfall.when_empty < len(gang.pods):
        message += f" Even with no other pod there would be room for {shortfall.when_empty}."
    return f"{message} Nothing is carved until all fit."


def held(gang: Gang, holds: Sequence[Hold], nodes: Nodes) -> str:
    blockers = {
        (hold.node, nodes[hold.node].observed.holders.get(Slice(index, other)))
        for hold in holds
        for index, instance in hold.slices
        for gpu in [nodes[hold.node].gpus[index]]
        for other in gpu.taken
        if gpu.rules.masks[other] & slots_of(gpu, instance)
    }
    return (
        f"{need(gang)}. Other pods have overtaken it, so space for all of them is held on "
        f"{_on(holds)}. Still in the way: {counted(len(blockers), 'pod')}."
    )


def evicting(gang: Gang, holds: Sequence[Hold], evictions: Sequence[Eviction]) -> str:
    victims = sum(len(eviction.victims) for eviction in evictions)
    holdup = next((it.holdup for it in evictions if it.holdup), None)
    return (
        f"{need(gang)}. Space for all of them is held on {_on(holds)}, and "
        f"{counted(victims, 'pod')} of lower priority must end first."
    ) + (f" That is held up: {holdup}." if holdup else "")


def _on(holds: Sequence[Hold]) -> str:
    names = sorted({hold.node for hold in holds})
    return f"{'nodes' if names[1:] else 'node'} {listed(names, 3)}"
