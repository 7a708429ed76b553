"""When a pod has its place, but must keep its gate a little longer.

Every pod waits until the scheduler counts room for it, since that would otherwise preempt, but only
until its reservation ends, unless a carve explains it: the count may stay low for good. One that
has pods to preempt also waits for the agent's word that the scheduler has seen that count. Any like
device will do for most.

Others need their very devices: the agent must refuse them if their shares fit no other one, or if
the device is on a GPU that they exclude. They wait until nobody else can get there first: their
reservation is stored, the agent offers the device and has accounted for the bound pods of that
resource, and no ungated pod or placeholder of it is coming.

A shared device needs only room for all of those pods, or a
steady stream of them would keep the gate shut for good.
"""

import math
from collections.abc import Sequence

from reslice.model.device_status import devices_of
from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.model.profiles import resource_of
from reslice.model.reservations import Reservation
from reslice.planning.decisions import Placement
from reslice.planning.gates.rivals import Rivals
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.progress import in_flight
from reslice.planning.sharing.grants import assigned_devices
from reslice.planning.state import CycleState

COUNTING_SECONDS = 30
"""For a scheduler to confirm a count. Some never answer."""


def needs_its_devices(node: NodeInfo, placement: Placement) -> Sequence[Slice]:
    """Returns the devices of a placement for which not every other of their resource would do."""
    request = placement.pod.memory_request
    if node.restricts(request):
        return placement.slices
    shared = [grant for grant in placement.shares if node.pool.device(grant.place).total > 1]
    if request:
        return [grant.place for grant in placement.shares]
    return [grant.place for grant in shared] if sum(grant.shares for grant in shared) > 1 else ()


class Races:
    """Judges the placements of one plan, in turn."""

    def __init__(self, state: CycleState) -> None:
        self._state, self._rivals = state, Rivals(state)
        self._released: set[str] = set()

    def note_released(self, pod: Pod) -> None:
        self._released.add(pod.uid)

    def could_lose(self, node: NodeInfo, placement: Placement) -> bool:
        """Whether the pod's devices might be another's by the time that the kubelet admits it."""
        pod = placement.pod
        if node.observed.is_dra:  # The scheduler goes by no count there, and no pod fails.
            devices = devices_of(node.observed.node, node.observed.bound)
            is_closed = any(map(devices.is_withheld, placement.slices))
            return is_closed and not self._has_waited_out_its_reservation(pod, node)
        if any(
            self._is_unknown_to_agent(node, pod, place)
            or devices_of(node.observed.node, node.observed.bound).is_withheld(place)
            or self._may_go_to_placeholder(node, place)
            or self._wanted_by_others(node, pod, place) > _room_for_others(node, pod, place)
            for place in needs_its_devices(node, placement)
        ):
            return True
        spare = {kind: self._counted_room(node, pod, kind) - n for kind, n in pod.slices.items()}
        if min(spare.values()) < 0:
            # Pods that are nominated for slices yet to come lower the count only until those do.
            carving = [it.pod for it in node.placements if it.carving]
            will_pass = all(n + _total(carving, resource_of(k)) >= 0 for k, n in spare.items())
            if will_pass or not self._has_waited_out_its_reservation(pod, node):
                return True
        if all(_unseen(node, pod, kind) <= max(spare[kind], 0) for kind in spare):
            return False
        has_waited = self._state.has_lasted(("uncounted", pod.uid), COUNTING_SECONDS)
        return not has_waited or self._state.snapshot.scheduler_may_lag

    def _is_unknown_to_agent(self, node: NodeInfo, pod: Pod, place: Slice) -> bool:
        """Whether the device's reservation has yet to be written.

        Until then the agent steers no pod away from it, and this plan has not seen the newest pods.
        """
        old, new = self._stored(pod, node), _reservation_of(pod, node)
        return bool(new and new.assigned) and not (old and old.assigned and place in old.slices)

    def _has_waited_out_its_reservation(self, pod: Pod, node: NodeInfo) -> bool:
        old = self._stored(pod, node)
        return bool(old and not old.is_hold and old.until <= self._state.now)

    def _stored(self, pod: Pod, node: NodeInfo) -> Reservation | None:
        name, old = self._state.stored.get(pod.uid) or (None, None)
        return old if name == node.name else None

    def _counted_room(self, node: NodeInfo, pod: Pod, kind: str) -> float:
        """Returns the least that the scheduler could count as free when it tries the pod."""
        observed, resource = node.observed, resource_of(kind)
        if not (count := observed.node.allocatable.get(resource)):
            # The kubelet zeroes the count of an agent that is away. The pod may have better luck
            # on another node, but one that has victims would preempt there.
            reservation = _reservation_of(pod, node)
            return 0 if count == 0 and reservation and reservation.scheduler else math.inf
        withdrawn = max(_doomed(node, kind), self._held_by_placeholders(node, resource))
        # The scheduler counts a nominated pod against all but higher ones, even behind its gate.
        others = (it.pod for it in node.placements if it.pod.uid != pod.uid)
        ahead = [it for it in others if it.priority >= pod.priority or self._is_coming(it)]
        room = observed.unrequested[resource] - withdrawn - _total(ahead, resource)
        for rival in self._rivals.of(pod, kind, 1 << node.position):
            if room < pod.slices[kind]:
                break
            if not any(rival.uid == placement.pod.uid for placement in node.placements):
                room -= rival.slices[kind]
        return room

    def _is_coming(self, pod: Pod) -> bool:
        return not pod.has_our_gate or pod.uid in self._released

    def _wanted_by_others(self, node: NodeInfo, pod: Pod, place: Slice) -> int:
        """Returns how much of the device's resource is going to pods that could end up on it."""
        state, observed = self._state, node.observed
        resource = resource_of(node.pool.device(place).kind)
        bound = observed.bound
        coming = [it.pod for it in node.placements if self._is_coming(it.pod)]
        if gang := state.gang_of.get(pod.uid):  # None of them is bound before this one.
            coming = [it for it in coming if it.uid not in gang.together]
        if pod.memory_request:  # It has an assignment, like those that go through the gate with it.
            coming = [it for it in coming if not (it.has_our_gate and it.memory_request)]
        if pod.memory_request and node.pool.is_shared(place):
            bound = [p for p in bound if place in (assigned_devices(p, observed.node) or [place])]
            coming = [it for it in coming if not assigned_devices(it, observed.node)]
        devices = devices_of(observed.node, observed.bound)
        unaccounted = devices.unaccounted(resource, bound, state.now)
        if unaccounted.amount and unaccounted.review_at < math.inf:
            state.reviews.append(unaccounted.review_at)
        return unaccounted.amount + _total(coming, resource)

    def _may_go_to_placeholder(self, node: NodeInfo, place: Slice) -> bool:
        """Whether a placeholder may have the device, which shows as free, or may be sent for it."""
        stored = node.observed.node
        # An agent that is still at an older plan may be about to withdraw any idle device.
        if (
            in_flight(stored)
            and place.gpu in stored.spec.layouts
            and place not in node.observed.holders
        ):
            return True
        return bool(self._held_by_placeholders(node, resource_of(node.pool.device(place).kind)))

    def _held_by_placeholders(self, node: NodeInfo, resource: str) -> int:
        pods = self._state.pods.bound.get(node.name, ())
        return _total([pod for pod in pods if pod.placeholder and not pod.finished], resource)


def _room_for_others(node: NodeInfo, pod: Pod, place: Slice) -> float:
    """Returns the shares that the plan leaves free, or 0 for an unshared device.

    It is below 0 if the scheduler might not bind the pod at once, since any pod could then come.
    """
    observed, device = node.observed, node.pool.device(place)
    if node.pool.is_shared(place):
        # Without an assignment, the agent may give the pod the devices of any other that is coming.
        return device.free if pod.memory_request else 0
    if _doomed(node, device.kind):
        return -1
    resource = resource_of(device.kind)
    return min(0, observed.unrequested.get(resource, math.inf) - pod.requests[resource])


def _reservation_of(pod: Pod, node: NodeInfo) -> Reservation | None:
    return next((it for it in node.reservations if it.uid == pod.uid), None)


def _unseen(node: NodeInfo, pod: Pod, kind: str) -> int:
    """Returns how much of the count the pod's scheduler has yet to confirm, if it is asked."""
    reservation, stored, resource = (
        _reservation_of(pod, node),
        node.observed.node,
        resource_of(kind),
    )
    if not (reservation and reservation.scheduler):
        return 0
    seen = stored.status.counted.get(reservation.scheduler, {})
    return stored.allocatable.get(resource, 0) - seen.get(resource, 0)


def _doomed(node: NodeInfo, kind: str) -> int:
    """Counts the idle devices that are to go. Their placeholder will count against the sum."""
    reports = node.observed.reports
    layouts = (reports[index].layout - gpu.layout for index, gpu in node.gpus.items())
    return sum(instance.profile == kind for layout in layouts for instance in layout)


def _total(pods: Sequence[Pod], resource: str) -> int:
    return sum([pod.requests.get(resource, 0) for pod in pods])
