"""What is known of a node's devices: who holds them, which have drained, and what fails.

The agent says so in `status-devices`. That is absent under an older agent, in an older dump and on
a Node short of bytes. The answers are then inferred from the rest of the Node, here and only here.
"""

import math
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from reslice.model.annotations import DeviceReport, DeviceStatus, State, Step
from reslice.model.layouts import WHOLE, Layout, Slice
from reslice.model.nodes import Node
from reslice.model.pods import Pod

UNNAMED_SECONDS = 30
"""By then an agent has long seen a pod, whose devices are lost or an init container's."""
COUNT_LAG_SECONDS = 3
"""How far the agent's count of shares usually lags behind a start time, which is rounded down."""
DRAIN_SECONDS = 2
"""The agent lowers a node's counts first, and withdraws the slices once no bind is on its way."""
DOUBT_SECONDS = 10
"""Where the count cannot tell some slices from others that were asked to drain."""


class Unaccounted(NamedTuple):
    """Devices or shares that bound pods have or are about to get, and that still show as free."""

    amount: int
    review_at: float = math.inf
    """When the passing of time alone may lower the amount."""


class Undone(NamedTuple):
    """The next step towards a GPU's spec. Nothing is created until all that must go has gone."""

    step: Step
    instances: Layout


def devices_of(node: Node, bound: Sequence[Pod]) -> "ReportedDevices | InferredDevices":
    report = node.status.devices
    if report and report.is_readable:
        return ReportedDevices(node, report)
    return InferredDevices(node, bound)


@dataclass(frozen=True, slots=True)
class ReportedDevices:
    """Answers from `status-devices`."""

    node: Node
    report: DeviceReport

    def device(self, place: Slice) -> DeviceStatus:
        return self.report.device(place, _state(self.node, place))

    def shares_held(self, place: Slice, pod: Pod) -> int:
        """Returns how many shares of the device the pod is known to hold. An unshared one is 1."""
        return self.device(place).holders.get(pod.uid, 0)

    def unaccounted(self, resource: str, pods: Sequence[Pod], now: float) -> Unaccounted:
        """Returns how much of the resource these bound pods may hold, in unknown places."""
        return Unaccounted(_total(resource, [p for p in pods if p.uid not in self.report.pods]))

    def is_withheld(self, place: Slice) -> bool:
        """Whether the kubelet is known not to have the device on offer."""
        return not self.device(place).offered

    def drain_wait(self, places: Collection[Slice]) -> float | None:
        """Returns for how many seconds this answer must last before the devices count as drained.

        None means that one is still on offer, and infinity that there is no telling just now.
        """
        return None if any(self.device(place).offered for place in places) else 0

    def failing(self, gpu: int) -> Undone | None:
        """Returns what the agent keeps failing at. That may be for a spec before the present."""
        failures = {i: it for (index, i), it in self.report.failures.items() if index == gpu}
        return Undone(failures[min(failures)].step, frozenset(failures)) if failures else None


@dataclass(frozen=True, slots=True)
class InferredDevices:
    """The same answers from counts, names and times. Where those leave doubt, callers must wait."""

    node: Node
    bound: Sequence[Pod]

    def shares_held(self, place: Slice, pod: Pod) -> int:
        """A device has one holder's name, and that may be of an earlier pod."""
        status, (gpu, instance) = self.node.status, place
        tally = status.shares.get(gpu, {}).get(instance)
        is_named = status.holders.get(gpu, {}).get(instance) == pod.key
        return int(is_named and pod.admitted and (tally is None or tally.used == 1))

    def unaccounted(self, resource: str, pods: Sequence[Pod], now: float) -> Unaccounted:
        new = [p for p in pods if p.requests.get(resource) and _is_new(p, now, UNNAMED_SECONDS)]
        tallies = (tally for gpu in self.node.status.shares.values() for tally in gpu.values())
        if used := [tally.used for tally in tallies if tally.resource == resource]:
            missing = min(_total(resource, self.bound) - sum(used), _total(resource, new))
            # The count also seems right if it still has a pod that ended instead of one that began.
            newest = [p for p in new if not p.assignment and _is_new(p, now, COUNT_LAG_SECONDS)]
            amount = max(missing, _total(resource, newest))
        else:
            amount = _total(resource, [pod for pod in new if not self._is_named(pod, resource)])
        starts = (pod.started for pod in new if pod.started is not None)
        ends = (at + seconds for at in starts for seconds in (COUNT_LAG_SECONDS, UNNAMED_SECONDS))
        return Unaccounted(amount, min((at for at in ends if at > now), default=math.inf))

    def is_withheld(self, place: Slice) -> bool:
        return place.instance in self.node.spec.drains.get(place.gpu, ())

    def drain_wait(self, places: Collection[Slice]) -> float | None:
        """Compares allocatable with what it would be if all had drained that is asked to."""
        node, gpus = self.node, {place.gpu for place in places}
        resources = {place.instance.resource for place in places}
        excess = {r: node.allocatable.get(r, 0) - self._offered_once_drained(r) for r in resources}
        if all(count <= 0 for count in excess.values()):
            return DRAIN_SECONDS
        if all(count <= self._undrainable(name, gpus) for name, count in excess.items()):
            return DOUBT_SECONDS
        if all(count <= self._being_carved(name) for name, count in excess.items()):
            return math.inf
        return None

    def failing(self, gpu: int) -> Undone | None:
        """Takes any error of the GPU for the reason that it differs from its spec."""
        return undone(self.node, gpu) if gpu in self.node.status.gpu_errors else None

    def _is_named(self, pod: Pod, resource: str) -> bool:
        holders = (item for gpu in self.node.status.holders.values() for item in gpu.items())
        named = sum(key == pod.key and i.resource == resource for i, key in holders)
        return pod.admitted and named >= pod.requests[resource]

    def _offered_once_drained(self, resource: str) -> int:
        spec, status, count = self.node.spec, self.node.status, 0
        for gpu, states in status.states.items():
            tallies, draining = status.shares.get(gpu, {}), spec.drains.get(gpu, ())
            for instance, state in states.items():
                if tally := tallies.get(instance):
                    count += tally.total * (tally.resource == resource)
                elif instance.resource == resource and state in (State.FREE, State.USED):
                    # Only a device in use can drain, and an idle whole GPU is never destroyed.
                    count += instance not in draining or (instance == WHOLE and state == State.FREE)
        return count

    def _undrainable(self, resource: str, except_on: Set[int]) -> int:
        """Counts the slices that are asked to drain, but whose holder is terminating or unknown."""
        status, staying = self.node.status, {pod.key for pod in self.bound if not pod.terminating}
        return sum(
            instance.resource == resource
            and _state(self.node, Slice(gpu, instance)) == State.USED
            and status.holders.get(gpu, {}).get(instance) not in staying
            for gpu, instances in self.node.spec.drains.items()
            if gpu not in except_on
            for instance in instances
        )

    def _being_carved(self, resource: str) -> int:
        """The agent advertises a new slice before it reports it."""
        spec = self.node.spec
        if spec.plan in (None, self.node.status.plan):
            return 0
        return sum(
            instance.resource == resource
            and _state(self.node, Slice(gpu, instance)) in (None, State.INCOMPLETE)
            for gpu, layout in spec.layouts.items()
            for instance in layout
        )


def undone(node: Node, gpu: int) -> Undone | None:
    """Compares a GPU with its spec. None also for a switch of mode, or if a pod is in the way."""
    states, target = node.status.states.get(gpu), node.spec.layouts.get(gpu)
    if states is None or target is None or WHOLE in target or WHOLE in states:
        return None
    if doomed := frozenset(states) - target:
        is_idle = all(states[instance] in (State.FREE, State.INCOMPLETE) for instance in doomed)
        return Undone(Step.DESTROY, doomed) if is_idle else None
    missing = frozenset(i for i in target if states.get(i) in (None, State.INCOMPLETE))
    return Undone(Step.CREATE, missing) if missing else None


def _state(node: Node, place: Slice) -> str | None:
    return node.status.states.get(place.gpu, {}).get(place.instance)


def _total(resource: str, pods: Sequence[Pod]) -> int:
    return sum(pod.requests.get(resource, 0) for pod in pods)


def _is_new(pod: Pod, now: float, seconds: int) -> bool:
    return not pod.admitted or (pod.started is not None and now < pod.started + seconds)
