"""Starts one round of changes to a node, and says which devices must stay off offer for them."""

import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Iterable

from reslice.agent.backend import Backend, NotWithdrawnError
from reslice.agent.changing.jobs import RETRY, JobQueue
from reslice.agent.cluster import Cluster, View
from reslice.agent.hardware import Hardware
from reslice.agent.hardware.devices import Job, JobFailure
from reslice.agent.state.node import NodeState
from reslice.agent.state.offers import Offers
from reslice.kube.timing import Retry
from reslice.model.layouts import WHOLE, Slice
from reslice.model.nodes import Node
from reslice.model.text import listed

RECALL_PAUSE_SECONDS = 30

_log = logging.getLogger(__name__)


class Changes:
    def __init__(self, cluster: Cluster, hardware: Hardware, backend: Backend) -> None:
        self._cluster = cluster
        self._hardware = hardware
        self._backend = backend
        self._recall_at = 0.0
        self._unreshaped: dict[Slice, tuple[float, str]] = {}
        """When the withdrawal of each for a new shape last failed, and why."""
        self._reshaping = Retry(RETRY)

    def errors(self, state: NodeState) -> dict[int, str]:
        return {
            place.gpu: f"cannot withdraw {place.instance} to share it as its policy says: {cause}"
            for place, (_, cause) in self._unreshaped.items()
            if place in state.reshapable
        }

    async def make(self, view: View, state: NodeState, queue: JobQueue) -> float:
        """Takes the first step that is due. Returns the seconds until the next one is.

        Drains come last: they would hide slices from a placeholder.
        """
        if jobs := self._unhindered(view, queue.next_batch(time.monotonic())):
            started = await self._start(view, state, queue, jobs)
            # A job's end wakes the loop.
            return math.inf if started and len(jobs) == len(queue.jobs) else 0
        if await self._recall(view, state):
            return 0
        if not (seconds := await self._reshape(view, state)):
            return 0
        if drains := _draining(view.node):
            await self._backend.drain(view, state, drains)
        pause = (queue.next_retry or 0) - time.monotonic()
        return min(seconds, pause if pause > 0 else math.inf)

    def _unhindered(self, view: View, jobs: list[Job]) -> list[Job]:
        chosen: list[Job] = []
        for job in jobs:
            if self._backend.can_withdraw(view, _doomed([*chosen, job])):
                chosen.append(job)
        return chosen

    async def _start(self, view: View, state: NodeState, queue: JobQueue, jobs: list[Job]) -> bool:
        try:
            withdrawn = await self._withdraw(view, state, _doomed(jobs))
        except NotWithdrawnError as error:
            message = f"cannot withdraw its idle devices: {error}"
            for job in jobs:
                queue.failed(JobFailure(job, message), time.monotonic())
            return False
        if withdrawn:
            for job in jobs:
                self._hardware.start(job)
        return withdrawn

    async def _recall(self, view: View, state: NodeState) -> bool:
        """Withdraws slices that the kubelet thinks free, but in which a process runs."""
        exposed = self._on_offer & state.squatted
        is_due = exposed and time.monotonic() >= self._recall_at
        if not (is_due and self._backend.can_withdraw(view, exposed)):
            return False
        try:
            await self._withdraw(view, state, exposed)
        except NotWithdrawnError as error:
            _log.warning("Cannot withdraw %s, where a process runs: %s", listed(exposed), error)
            self._recall_at = time.monotonic() + RECALL_PAUSE_SECONDS
        return True

    async def _reshape(self, view: View, state: NodeState) -> float:
        """Withdraws idle devices that a policy now shares otherwise, for a pass to offer anew.

        Returns the seconds until that is next due.
        """
        due = self._on_offer & state.reshapable
        self._unreshaped = {place: f for place, f in self._unreshaped.items() if place in due}
        if not self._unreshaped:
            self._reshaping.reset()
        places = due - self._unreshaped.keys()
        if self._unreshaped and not places:
            if seconds := self._reshaping.seconds_left:
                return seconds
            # Alone, or one device that the placeholder can never get would hold up all.
            places = {min(due, key=self._unreshaped.__getitem__)}
        places -= state.parked
        if not (places and self._backend.can_withdraw(view, places)):
            return math.inf
        try:
            await self._withdraw(view, state, places)
        except NotWithdrawnError as error:
            self._unreshaped |= dict.fromkeys(places, (time.monotonic(), str(error)))
            self._reshaping.fail()
        return 0

    async def _withdraw(self, view: View, state: NodeState, places: Collection[Slice]) -> bool:
        """Returns False, like a withdrawal that a pod has won, if the view proves out of date."""
        if not places:
            return True
        is_current = _agrees(view, await self._cluster.read())
        return is_current and await self._backend.withdraw(state, places)

    @property
    def _on_offer(self) -> set[Slice]:
        return {offer.place for offer in self._backend.offers.values() if offer.healthy}


def _agrees(view: View, fresh: View) -> bool:
    """Whether the spec still wants the same, and no pod is missing that could hold a device."""
    old, new = view.node.spec, fresh.node.spec
    known = {pod.uid for pod in view.pods}
    missing = (pod for pod in fresh.pods if pod.admitted and pod.uid not in known)
    return (
        (old.layouts, old.sharing, old.management) == (new.layouts, new.sharing, new.management)
    ) and not any("/" in resource for pod in missing for resource in pod.requests)


def _doomed(jobs: Iterable[Job]) -> set[Slice]:
    return {Slice(job.gpu, instance) for job in jobs for instance in job.destroy}


def withheld(node: Node, state: NodeState, imminent: Collection[Job], offers: Offers) -> set[Slice]:
    """Devices that stay off offer if they are. Only `Backend.withdraw` takes a device off."""
    doomed = _doomed(imminent)
    withdrawn = {offer.place for offer in offers.values() if not offer.healthy}
    return (
        state.taken_unbeknown
        # Also if the spec has changed its mind since the job began.
        | state.being_destroyed
        | (_draining(node) & (state.used | withdrawn))
        # Offering a drained slice between its pod's end and its own would hand it on after all.
        | (doomed & withdrawn)
        | _unannounced_switches(node, state, doomed)
        # CUDA may fail on a GPU that awaits a reset, and a pod on it would put the switch off.
        | {place for place in state.shapes if state.readings[place.gpu].switch_pending}
        # While a leaving placeholder has part of the memory, a large pod would be refused.
        | {place for place in state.parked if state.shapes[place].by_memory}
    )


def _draining(node: Node) -> set[Slice]:
    drains = node.spec.drains
    return {Slice(gpu, instance) for gpu in drains for instance in drains[gpu]}


def _unannounced_switches(node: Node, state: NodeState, doomed: set[Slice]) -> set[Slice]:
    """Whole GPUs that the scheduler has not heard of and need not: they are going back to MIG.

    After a reboot, offering them would let a whole-GPU pod take the place of the node's slices.
    """
    switching = {place for place in doomed if place.instance == WHOLE}
    staying: Counter[str] = Counter()
    for place, shape in state.shapes.items():
        staying[shape.resource] += 0 if place in switching else shape.size
    names = {place: state.shapes[place].resource for place in switching}
    return {p for p, name in names.items() if node.allocatable.get(name, 0) <= staying[name]}
