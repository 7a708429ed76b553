"""When a request by memory has its place, but must keep its gate a little longer.

The scheduler binds a pod for any like device of the node. The agent must refuse it if its share
was assigned on another one, or if the device is on a GPU that the pod excludes. So the gate opens
once nobody else can get the pod's devices first: the agent has accounted for the bound pods of
that resource, and no ungated pod or placeholder of it is coming. A shared device needs only room
for all of those pods, or a steady stream of them would keep the gate shut for good.
"""

import math

from reslice.model.device_status import devices_of
from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.model.profiles import resource_of
from reslice.planning.decisions import Placement
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.progress import in_flight
from reslice.planning.sharing.grants import assigned_devices
from reslice.planning.state import CycleState


def could_lose(state: CycleState, node: NodeInfo, placement: Placement) -> bool:
    """Whether the pod's devices might be another's by the time that the kubelet admits it."""
    pod, shared = placement.pod, [grant.place for grant in placement.shares]
    places = placement.slices if node.restricts(pod.memory_request) else shared
    return any(
        _may_go_to_placeholder(state, node, place)
        or _wanted_by_others(state, node, place) > _room_for_others(node, pod, place)
        for place in places
    )


def _wanted_by_others(state: CycleState, node: NodeInfo, place: Slice) -> int:
    """Returns how much of the device's resource is going to pods that could end up on it."""
    observed, resource = node.observed, resource_of(node.pool.device(place).kind)
    bound = observed.bound
    coming = [placement.pod for placement in node.placements if not placement.pod.has_our_gate]
    if node.pool.is_shared(place):  # A pod gets the shares that it was assigned, or none at all.
        bound = [p for p in bound if place in (assigned_devices(p, observed.node) or [place])]
        coming = [pod for pod in coming if not pod.memory_request]
    unaccounted = devices_of(observed.node, observed.bound).unaccounted(resource, bound, state.now)
    if unaccounted.amount and unaccounted.review_at < math.inf:
        state.reviews.append(unaccounted.review_at)
    return unaccounted.amount + sum(pod.requests.get(resource, 0) for pod in coming)


def _room_for_others(node: NodeInfo, pod: Pod, place: Slice) -> float:
    """Returns the shares that the plan leaves free, or 0 for an unshared device.

    It is below 0 if the scheduler might not bind the pod at once, since any pod could then come.
    """
    observed, device = node.observed, node.pool.device(place)
    if node.pool.is_shared(place):
        return device.free
    # The placeholder for a slice that is to go will count against the scheduler's sum.
    doomed = (observed.reports[index].layout - gpu.layout for index, gpu in node.gpus.items())
    if any(instance.profile == device.kind for layout in doomed for instance in layout):
        return -1
    resource = resource_of(device.kind)
    return min(0, observed.unrequested.get(resource, math.inf) - pod.requests[resource])


def _may_go_to_placeholder(state: CycleState, node: NodeInfo, place: Slice) -> bool:
    """Whether a placeholder may have the device, which shows as free, or may be sent for it."""
    stored, resource = node.observed.node, resource_of(node.pool.device(place).kind)
    # An agent that is still at an older plan may be about to withdraw any idle device.
    if (
        in_flight(stored)
        and place.gpu in stored.spec.layouts
        and place not in node.observed.holders
    ):
        return True
    pods = state.pods.bound.get(node.name, ())
    return any(pod.placeholder and not pod.finished and resource in pod.requests for pod in pods)
