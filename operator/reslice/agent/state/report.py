"""What the agent says of each device on its Node, so that the planner need not guess."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from reslice.agent.state.node import NodeState
from reslice.agent.state.offers import Offers
from reslice.agent.state.usage import Usage
from reslice.model.annotations import DeviceReport, DeviceStatus, StepFailure
from reslice.model.layouts import Slice
from reslice.model.shares import uuid_of


def device_report(
    state: NodeState, offers: Offers, failures: Mapping[Slice, StepFailure]
) -> DeviceReport:
    """Call once the kubelet has confirmed `offers`."""
    holders, unlocated = _holders(state)
    offered = {offer.place for offer in offers.values() if offer.healthy}
    states = state.states
    devices = {
        place: DeviceStatus(
            states.get(place.gpu, {}).get(place.instance),
            holders.get(place, {}),
            place in offered,
            failures.get(place),
        )
        for place in state.shapes.keys() | failures.keys()
    }
    return DeviceReport.of(devices, unlocated)


def _holders(state: NodeState) -> tuple[Mapping[Slice, Counter[str]], list[str]]:
    """Each device's pods with their shares, and the admitted pods that have no known device.

    A pod is left out until all of its devices are known, or the kubelet has done with it.
    """
    places = {uuid: device.place for device in state.devices for uuid in device.uuids}
    held, ours = _held_by_uid(state.usage), set(state.resources)
    holders: dict[Slice, Counter[str]] = defaultdict(Counter)
    unlocated = []
    for pod in state.usage.pods:
        found = [(name, places[uuid_of(i)]) for name, i in held[pod.uid] if uuid_of(i) in places]
        asked = Counter({name: count for name, count in pod.requests.items() if name in ours})
        if pod.placeholder:
            # A new slice can have the UUID of the one that the placeholder was given.
            found = [(name, place) for name, place in found if name == state.shapes[place].resource]
        elif asked - Counter(name for name, _ in found) and not pod.admitted:
            continue
        elif pod.admitted and not found and (+asked or pod.slices):
            unlocated.append(pod.uid)
        for _, place in found:
            holders[place][pod.uid] += 1
    return holders, unlocated


def _held_by_uid(usage: Usage) -> Mapping[str, set[tuple[str, str]]]:
    """Each pod's resources and device IDs.

    Only the kubelet's checkpoint has UIDs. The other sources have names, and may mean an earlier
    pod of that name while this one awaits admission. The checkpoint outlasts an ended placeholder,
    whose name is never used again.
    """
    held: dict[str, set[tuple[str, str]]] = defaultdict(set)
    users = {pod.uid for pod in usage.pods if not pod.placeholder}
    for grant in usage.grants:
        if grant.pod_uid in users:
            held[grant.pod_uid].add((grant.resource, grant.device_id))
    others = (pod for pod in usage.pods if pod.uid not in held)
    uids = {pod.key: pod.uid for pod in others if pod.admitted or pod.placeholder}
    recorded = ((record.pod, record.resource, id_) for id_, record in usage.allocations.items())
    for key, resource, id_ in (*recorded, *(holding[:3] for holding in usage.holdings)):
        if key in uids:
            held[uids[key]].add((resource, id_))
    return held
