"""The devices that a Node still shows as used, although their pod has ended.

The agent needs a moment to report them free. A pod that lost its gate in that moment, for lack of
a place, would have the scheduler preempt while its slice could be carved.
"""

from functools import cached_property

from reslice.model.annotations import State
from reslice.model.layouts import Slice
from reslice.planning.bitsets import NodeMask
from reslice.planning.demand import Demand, Entry
from reslice.planning.index import mask_of
from reslice.planning.memo import Memo
from reslice.planning.nodes.choices import choice_on
from reslice.planning.nodes.debts import unclaimed_shares
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import Observed
from reslice.planning.preemption.clearing import vacating
from reslice.planning.state import CycleState

REPORT_SECONDS = 5
"""The longest wait. The process of a force-deleted pod can keep a device for good."""


class EndedHolders:
    def __init__(self, state: CycleState) -> None:
        self._state = state
        self._with_room = Memo(self._room_for)
        self._has_victims = Memo(state.default_preemption.below)

    def may_leave_room(self, entry: Entry) -> bool:
        """Whether a pod that could preempt may have a place after an agent's next report."""
        state, pod = self._state, entry.pod
        if not (pod.may_preempt and self._has_victims[pod.priority]):
            return False
        if not ((nodes := self._with_room[entry.demand]) and nodes & state.filters.suitable(pod)):
            return False
        return not state.has_lasted(("ended holder", pod.uid), REPORT_SECONDS)

    def _room_for(self, demand: Demand) -> NodeMask:
        wanted, request = demand.wanted, demand.memory_request
        return mask_of(node for node in self._freed if choice_on(node, wanted, request))

    @cached_property
    def _freed(self) -> list[NodeInfo]:
        nodes = self._state.nodes
        return list(map(_as_freed, nodes.among(nodes.served & nodes.where(_has_ended_holders))))


def _has_ended_holders(node: NodeInfo) -> bool:
    return bool(node.observed.recall(_left_behind))


def _left_behind(observed: Observed) -> frozenset[Slice]:
    """Shares are only counted, so any device of their kind may be the one."""
    node, bound, pool = observed.node, observed.bound, observed.pool
    kinds = {kind for kind in pool.kinds if unclaimed_shares(node, bound, kind) > 0}
    shared = (place for place, device in pool.in_use.items() if device.kind in kinds)
    keys = {pod.key for pod in bound}
    unexplained = (
        place
        for gpu, states in node.status.states.items()
        for instance, state in states.items()
        if state == State.USED and (place := Slice(gpu, instance)) not in pool.in_use
        if observed.holders.get(place) not in keys
    )
    return frozenset([*shared, *(place for place in unexplained if _was_a_pods(observed, place))])


def _was_a_pods(observed: Observed, place: Slice) -> bool:
    """An init container's device has no holder's name either, nor has a foreign process's."""
    if not (report := observed.node.status.devices):
        return place in observed.holders
    device = report.device(place, State.USED)
    if device.holders:
        return not any(pod.uid in device.holders for pod in observed.bound)
    return device.offered


def _as_freed(node: NodeInfo) -> NodeInfo:
    places = node.observed.recall(_left_behind)
    pool = node.pool if places.isdisjoint(node.pool.in_use) else node.pool.emptied()
    return node._replace(gpus=vacating(node.gpus, places), pool=pool)
