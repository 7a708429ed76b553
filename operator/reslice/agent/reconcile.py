"""The agent's loop: look, offer, report, change.

There is no recovery mode. Every pass starts from what exists, so it repairs what a crash left.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from http import HTTPStatus

from reslice.agent.backend import Backend, KubeletError, Publication
from reslice.agent.changing.changes import Changes, withheld
from reslice.agent.changing.jobs import JobQueue, with_required
from reslice.agent.changing.pausing import Pausing
from reslice.agent.cluster import Cluster, View
from reslice.agent.hardware import DriverError, Hardware
from reslice.agent.hardware.devices import Obstacle, Reading, Xid
from reslice.agent.hardware.indices import updated
from reslice.agent.metering.meter import Meter
from reslice.agent.runtime.delivery import Delivery
from reslice.agent.runtime.gpu_operator import presence
from reslice.agent.standby import Standby
from reslice.agent.state.checkpoint import Checkpoint
from reslice.agent.state.health import (
    broken_gpus,
    faults_from,
    is_early,
    judged,
    standing,
    uncleared,
)
from reslice.agent.state.locks import StateLock
from reslice.agent.state.node import NodeState, gpus_of
from reslice.agent.state.old_driver import old_driver_notices
from reslice.agent.state.report import device_report
from reslice.agent.state.shapes import reported_shapes, sharing_flaw
from reslice.kube.api import ApiError
from reslice.kube.events import EventRecorder
from reslice.kube.timing import Liveness, Retry, sleep_until_set
from reslice.model.annotations import Status, is_tampered
from reslice.model.backoff import RECONNECTING
from reslice.model.nodes import Node
from reslice.model.text import printable

IDLE_SECONDS = 5
"""NVML announces no change, so the GPUs are read this often."""
UNSETTLED_SECONDS = 1

_log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Agent:
    cluster: Cluster
    hardware: Hardware
    backend: Backend
    delivery: Delivery
    checkpoint: Checkpoint
    changes: Changes
    pausing: Pausing
    standby: Standby
    meter: Meter
    liveness: Liveness
    woken: asyncio.Event
    """Asks for a pass."""
    ignored_xids: Container[int]
    _queue: JobQueue | None = field(default=None, init=False)
    _early_xids: list[Xid] = field(default_factory=list, init=False)
    _overload: Retry = field(default_factory=lambda: Retry(RECONNECTING), init=False)
    _sleep_seconds: float = field(default=0, init=False)

    def __post_init__(self) -> None:
        self._recorder = EventRecorder(self.cluster.api, self.cluster.node)

    async def run(self, lock: StateLock | None = None) -> None:
        background = [asyncio.create_task(self.hardware.run())]
        try:
            if lock:
                await self.standby.await_turn(lock, self.checkpoint)
            await self._serve_offline()  # Until devices are on offer, each pod bound here fails.
            helpers = self.meter, self.backend, self.cluster, self._recorder
            background += (asyncio.create_task(helper.run()) for helper in helpers)
            while True:
                await self._pass_and_sleep()
        finally:
            await self.backend.stop()
            await self.pausing.stop()
            # A job that is still under way could destroy what the successor has begun to offer.
            if lock and not self.hardware.working:
                lock.release()
            for task in background:
                task.cancel()

    async def _reconcile(
        self, view: View, readings: Mapping[int, Reading], queue: JobQueue
    ) -> None:
        """One pass, once the Node and the GPUs have been read."""
        node = view.node

        # Who uses what.
        state = await self._node_state(view, readings)
        view = replace(view, pods=state.usage.pods)
        self.meter.note(readings, view.raw_pods, lambda: self.backend.allowances(view, state))
        self._recorder.record(old_driver_notices(state, self.hardware.version))

        # What each GPU needs to match its spec.
        while self.hardware.failures:
            queue.failed(self.hardware.failures.pop(0), time.monotonic())
        queue.review(
            with_required(node.spec, state), readings, state.states, broken_gpus(state.faults)
        )
        awaiting_clients = await self.pausing.follow(node, readings, queue)

        # Offer the devices to the kubelet.
        if node.spec.management or node.spec.layouts or state.rules:
            await self.checkpoint.start_serving()
        kept_back = withheld(node, state, queue.imminent, self.backend.offers)
        publication = await self.backend.publish(view, state, kept_back)
        if not publication.obstacle:
            self.standby.note_fit()

        # Tell the planner.
        await self._report(node, self._status(node, state, queue, publication, awaiting_clients))

        # Finish the last change, and begin the next.
        self._look_again(await self.backend.clean_up(view, state))
        if state.unsettled or publication.other_plugin or publication.obstacle:
            self._sleep_seconds = min(self._sleep_seconds, UNSETTLED_SECONDS)
        if publication.serving:
            self._look_again(await self.changes.make(view, state, queue))

    async def _pass_and_sleep(self) -> None:
        self._sleep_seconds = IDLE_SECONDS
        self.woken.clear()
        if not await self._try_pass():
            self._look_again(UNSETTLED_SECONDS)
            await self._serve_offline()
        if self.hardware.longest_wait >= IDLE_SECONDS:
            self._sleep_seconds = min(self._sleep_seconds, UNSETTLED_SECONDS)
        self.liveness.beat()
        await sleep_until_set(self.woken, self._sleep_seconds)

    async def _try_pass(self) -> bool:
        """Returns False if the API server fails, or has asked to be left alone."""
        if self._overload.seconds_left:
            self.cluster.scheduler_lag.note_outage()
            return False
        try:
            await self._pass()
        except ApiError as error:
            _log.warning("The API server did not cooperate: %s", error)
            if not HTTPStatus.BAD_REQUEST <= error.status < HTTPStatus.TOO_MANY_REQUESTS:
                self.cluster.scheduler_lag.note_outage()
            if error.status >= HTTPStatus.TOO_MANY_REQUESTS:
                self._overload.fail(at_least=error.retry_after)
            return False
        self._overload.reset()
        return True

    async def _pass(self) -> None:
        """Reconciles, or reports on the Node what keeps it from doing so."""
        # A new fault is stamped with the Node's marks, whose next change clears it.
        has_new_fault = self.hardware.xids or any(f.boot is None for f in self.checkpoint.faults)
        view = await (self.cluster.read() if has_new_fault else self.cluster.view())
        node = view.node
        await self.pausing.restore_if_due(node)
        self.delivery.note_operator(presence(node.labels, view.raw_pods))
        if self._queue is None:
            self._queue = JobQueue(node.spec, node.status)
            # The Node remembers for an agent whose own state is lost.
            if not is_tampered(node.annotations):
                reported = {gpu.uuid: gpu.index for gpu in node.status.gpus}
                self.checkpoint.indices = updated(self.checkpoint.indices, reported)
            faults = self.checkpoint.faults + node.status.faults
            await self.checkpoint.note_faults(tuple(dict.fromkeys(faults)))
        try:
            readings = await self._read_gpus(view)
        except DriverError as error:
            await self._report(node, Status(plan=node.status.plan, error=str(error)))
            return
        try:
            await self._reconcile(view, readings, self._queue)
        except (KubeletError, ApiError) as error:
            if isinstance(error, ApiError) and error.status != HTTPStatus.FORBIDDEN:
                raise
            status = replace(node.status, gpus=gpus_of(readings), error=printable(str(error)))
            await self._report(node, status)
            self._look_again(UNSETTLED_SECONDS)

    async def _serve_offline(self) -> None:
        """Serves without the API server: a restarted kubelet fails pods whose devices are gone."""
        if self.checkpoint.serving:
            with contextlib.suppress(DriverError, KubeletError):
                await self.backend.resume(await self._node_state(None, await self._read_gpus(None)))

    def _look_again(self, seconds: float) -> None:
        if seconds < IDLE_SECONDS:
            self.cluster.expect_news()
            self._sleep_seconds = min(self._sleep_seconds, seconds)

    async def _read_gpus(self, view: View | None) -> dict[int, Reading]:
        """Also brings the records of indices and faults up to date."""
        self.hardware.indices = self.checkpoint.indices
        readings = await self.hardware.read(thorough=view is not None)
        self.checkpoint.indices = self.hardware.indices
        # A GPU that has never answered would drop out of `hardware`, and lose its spec.
        for gpu in view.node.status.gpus if view else ():
            if gpu.index in readings and readings[gpu.index].gpu is None:
                readings[gpu.index] = replace(readings[gpu.index], gpu=gpu)
        xids, self.hardware.xids = [*self._early_xids, *self.hardware.xids], []
        self._early_xids = [xid for xid in xids if is_early(xid, readings)]
        faults = [*self.checkpoint.faults, *faults_from(xids, readings, self.ignored_xids)]
        faults = judged(faults, readings, self.ignored_xids)
        if view:
            faults = uncleared(faults, view.boot, view.node.annotations)
        await self.checkpoint.note_faults(standing(faults, readings, self.hardware.hidden))
        self.meter.exporter.note_health(readings, self.checkpoint.faults)
        return readings

    async def _node_state(self, view: View | None, readings: Mapping[int, Reading]) -> NodeState:
        checkpoint, usage = self.checkpoint, await self.backend.holders(view, readings)
        offers = self.backend.offers
        if view is None:
            pods = frozenset(record.pod for record in usage.allocations.values() if record.pod)
        else:
            pods = frozenset(pod.key for pod in usage.pods)
            if not sharing_flaw(view.node.spec, gpus_of(readings)):
                checkpoint.sharing = view.node.spec.sharing
            if not offers and not checkpoint.offered:
                reported = reported_shapes(view.node.status, readings, checkpoint.sharing)
                checkpoint.shapes = {**reported, **checkpoint.shapes}
        healthy = {key for key, offer in offers.items() if offer.healthy}
        return NodeState(
            readings=readings,
            usage=usage,
            pods=pods,
            faults=checkpoint.faults,
            rules=checkpoint.sharing,
            former=checkpoint.shapes,
            on_offer=healthy | checkpoint.awaited(offers),
        )

    def _status(
        self,
        node: Node,
        state: NodeState,
        queue: JobQueue,
        publication: Publication,
        awaiting_clients: Container[int],
    ) -> Status:
        gpus = gpus_of(state.readings)
        # A GPU has one error. Of these, the last counts.
        errors = {
            **self.changes.errors(state),
            **publication.gpu_errors,
            **queue.errors,
            **{gpu: reading.error for gpu, reading in state.readings.items() if reading.error},
            **broken_gpus(state.faults),
        }
        pending = queue.hindered_by(Obstacle.PENDING_SWITCH)
        told = {gpu for gpu, failure in pending.items() if errors[gpu] == failure.message}
        errors = state.with_pending_switches(errors, told)
        offers, failures = self.backend.offers, queue.failed_steps
        return Status(
            plan=node.spec.plan if queue.done else node.status.plan,
            gpus=gpus,
            states=state.states,
            holders=state.holders,
            gpu_errors={g: printable(e) for g, e in errors.items() if g not in awaiting_clients},
            error=publication.obstacle or sharing_flaw(node.spec, gpus),
            other_plugin=publication.other_plugin,
            shares=state.shares,
            placeholder_refusal=publication.placeholder_refusal,
            counted=publication.counted,
            dra=publication.dra,
            devices=device_report(state, offers, failures) if publication.serving else None,
        )

    async def _report(self, node: Node, status: Status) -> None:
        await self.cluster.report(node, replace(status, faults=self.checkpoint.faults))
