"""The agent's loop: look, advertise, report, change.

There is no recovery mode. Every pass starts from what exists, so it repairs what a crash left.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

import kopf

from reslice.agent.changing.changes import Changes
from reslice.agent.changing.jobs import JobQueue
from reslice.agent.changing.pausing import Pausing
from reslice.agent.changing.withholding import withheld
from reslice.agent.cluster import Cluster, View
from reslice.agent.deviceplugin.allowances import Allowance, allowances
from reslice.agent.deviceplugin.backend import Offering, errors_of, shortfalls
from reslice.agent.deviceplugin.callers import Callers
from reslice.agent.deviceplugin.dry_run import DryRun
from reslice.agent.deviceplugin.kubelet import Kubelet, KubeletError
from reslice.agent.deviceplugin.server import Plugin
from reslice.agent.deviceplugin.withdrawal import Withdrawals
from reslice.agent.hardware.devices import Reading
from reslice.agent.hardware.nvml.driver import Driver, DriverError
from reslice.agent.hardware.nvml.metrics import DriverMetrics
from reslice.agent.hardware.selection import EVERY_GPU, Selection
from reslice.agent.metering.meter import Meter
from reslice.agent.runtime.delivery import Delivery
from reslice.agent.runtime.gpu_operator import presence
from reslice.agent.standby import Standby, StateLock
from reslice.agent.state.checkpoint import Checkpoint
from reslice.agent.state.health import broken_gpus, faults_from, is_early, standing, uncleared
from reslice.agent.state.node import NodeState, devices_of, gpus_of
from reslice.agent.state.shapes import reported_shapes, sharing_flaw
from reslice.agent.state.usage import Allocation, Usage, recovered, settle
from reslice.agent.watches import Handlers, Watches
from reslice.kube.api import Api, ApiError
from reslice.kube.events import EventRecorder
from reslice.kube.hosting import hosted
from reslice.kube.timing import Liveness, sleep_until_set
from reslice.model.annotations import Spec, Status
from reslice.model.backoff import RECONNECTING
from reslice.model.names import APPLICATION_XIDS
from reslice.model.nodes import Node
from reslice.model.text import printable

IDLE_SECONDS = 5
"""NVML announces no change, so the GPUs are read this often."""
RELIST_SECONDS = 30
"""Only while a watch is broken."""
UNSETTLED_SECONDS = 1
PLACEHOLDER_SECONDS = 0.25

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class AgentOptions:
    node: str
    kubelet_dir: Path
    state_dir: Path
    delivery: Delivery
    placeholder_image: str
    ignored_xids: Container[int] = APPLICATION_XIDS
    metrics_address: str | None = None
    gpus: Selection = EVERY_GPU
    pause_clients: bool = True
    reload_dcgm_exporter: bool = True


async def run_agent(
    options: AgentOptions, probe_address: str | None, *, standby: bool = False
) -> None:
    async with hosted(probe_address) as host:
        kubelet = Kubelet(options.kubelet_dir)
        lock = StateLock(options.state_dir, kubelet.plugin_dir)
        if not standby:
            lock.take()
        agent = Agent(host.api, kubelet, host.liveness, options)
        registry = kopf.OperatorRegistry()

        @kopf.on.startup(registry=registry)
        async def start(**_: Any) -> None:
            host.start(agent.run(lock))

        @kopf.on.login(registry=registry)
        async def login(**_: Any) -> kopf.ConnectionInfo:
            return await host.login()

        @kopf.on.probe(id="loop", registry=registry)
        async def probe(**_: Any) -> str:
            return host.check_loop()

        @kopf.on.cleanup(registry=registry)
        async def stop(**_: Any) -> None:
            await host.stop()

        await host.run(registry, None)


class Agent:
    def __init__(
        self, api: Api, kubelet: Kubelet, liveness: Liveness, options: AgentOptions
    ) -> None:
        self._woken = asyncio.Event()
        self._liveness = liveness
        self._ignored_xids = options.ignored_xids
        self._cluster = Cluster(api, options.node, options.placeholder_image)
        self._delivery = options.delivery
        self._delivery.common_edits.wake = self.wake
        self._driver = Driver(self._delivery.load_library, self.wake, options.gpus)
        self._kubelet = kubelet
        self._checkpoint = Checkpoint(options.state_dir)
        callers = Callers(self._cluster, kubelet, options.node)
        self._plugin = Plugin(kubelet, self._checkpoint, options.delivery, self.wake, callers)
        self._offering = Offering(self._plugin)
        self._withdrawals = Withdrawals(self._cluster, self._plugin)
        self._changes = Changes(self._driver, self._plugin, self._withdrawals)
        self._dry_run = DryRun(api, options.placeholder_image, self.wake)
        self._recorder = EventRecorder(api, options.node)
        self._pausing = Pausing(api, options.node, options.state_dir, enabled=options.pause_clients)
        self._standby = Standby(
            self._driver, self._delivery, self._cluster, liveness, options.state_dir
        )
        self._meter = Meter(
            api, options.node, options.metrics_address, reloads_dcgm=options.reload_dcgm_exporter
        )
        self._metrics = DriverMetrics(self._driver)
        self._meter.exporter.registry.register(self._metrics)
        self._queue: JobQueue | None = None
        self._view: View | None = None
        self._has_news = True
        self._rest = 0.0
        self._overloads = 0
        self._quiet_until = 0.0
        handlers = Handlers(
            self._note_spec, self.wake, self._woken.set, self._withdrawals.note_outage
        )
        self._watches = Watches(api, options.node, handlers)

    def wake(self) -> None:
        """Ask for a pass, on a fresh read of the Node and its pods."""
        self._has_news = True
        self._woken.set()

    async def run(self, lock: StateLock | None = None) -> None:
        background = [asyncio.create_task(self._driver.run())]
        try:
            if lock:
                await self._standby.await_turn(lock, self._checkpoint)
            await self._carry_on()  # Until the plugin is back, each pod that is bound here fails.
            helpers = self._meter, self._recorder, self._watches, self._dry_run
            background += (asyncio.create_task(helper.run()) for helper in helpers)
            while True:
                await self._pass_and_rest()
        finally:
            await self._withdrawals.stand_down()
            await self._pausing.stop()
            # A call that is still under way could destroy what the successor has begun to offer.
            if lock and not self._driver.working:
                lock.release()
            for task in background:
                task.cancel()

    def _note_spec(self, spec: Spec) -> None:
        """A pass can take seconds, and an assigned pod follows its reservation at once."""
        self._plugin.callers.note_spec(spec)
        self._plugin.publish(self._plugin.offers)

    async def _pass_and_rest(self) -> None:
        self._rest = IDLE_SECONDS
        self._woken.clear()
        if time.monotonic() < self._quiet_until:
            self._withdrawals.note_outage()
        if time.monotonic() < self._quiet_until or not await self._try_pass():
            self._look_again(UNSETTLED_SECONDS)
            await self._carry_on()
        if self._driver.longest_wait >= IDLE_SECONDS:
            self._rest = min(self._rest, UNSETTLED_SECONDS)
        self._liveness.beat()
        await sleep_until_set(self._woken, self._rest)

    async def _try_pass(self) -> bool:
        try:
            await self._pass()
        except ApiError as error:
            _log.warning("The API server did not cooperate: %s", error)
            if not HTTPStatus.BAD_REQUEST <= error.status < HTTPStatus.TOO_MANY_REQUESTS:
                self._withdrawals.note_outage()
            if error.status >= HTTPStatus.TOO_MANY_REQUESTS:
                self._overloads += 1
                pause = RECONNECTING.delay(self._overloads, error.retry_after)
                self._quiet_until = time.monotonic() + pause
            return False
        self._overloads = 0
        return True

    def _look_again(self, seconds: float) -> None:
        self._view, self._rest = None, min(self._rest, seconds)

    async def _pass(self) -> None:
        # Before the pods are read: a record is only ever judged by what is newer than it.
        allocations = self._checkpoint.allocations
        horizon = -math.inf if self._watches.synced else time.monotonic() - RELIST_SECONDS
        if self._has_news or self._view is None or self._view.read_at < horizon:
            self._has_news, self._view = False, None
            self._view = await self._cluster.view()
            self._plugin.callers.note(self._view)
            self._plugin.publish(self._plugin.offers)  # With or without their NUMA nodes.
        view = replace(self._view, raw_pods=self._watches.all_pods(self._view))
        await self._pausing.restore_if_due(view.node)
        self._delivery.note_operator(presence(view.node.labels, view.raw_pods))
        if self._queue is None:
            self._queue = JobQueue(view.node.spec, view.node.status)
            # The Node remembers faults for an agent whose own state is lost.
            faults = self._checkpoint.faults + view.node.status.faults
            self._checkpoint.faults = tuple(dict.fromkeys(faults))
        try:
            readings = await self._read(view)
        except DriverError as error:
            await self._report(view.node, Status(plan=view.node.status.plan, error=str(error)))
            return
        try:
            state = await self._survey(view, readings, allocations)
            self._meter.note(readings, view.raw_pods, lambda: self._allowances(view, state))
            await self._reconcile(view, state, self._queue)
        except (KubeletError, ApiError) as error:
            if isinstance(error, ApiError) and error.status != HTTPStatus.FORBIDDEN:
                raise
            status = replace(view.node.status, gpus=gpus_of(readings), error=printable(str(error)))
            await self._report(view.node, status)
            self._look_again(UNSETTLED_SECONDS)

    async def _carry_on(self) -> None:
        """Serve without the API server: a restarted kubelet fails pods whose devices are gone."""
        if not self._checkpoint.serving:
            return
        with contextlib.suppress(DriverError, KubeletError):
            readings = await self._read(None)
            holdings = await self._plugin.listing.holdings()
            listed = settle({}, holdings, (), devices_of(readings))
            usage = Usage(holdings, self._checkpoint.allocations | listed)
            holders = frozenset(a.pod for a in usage.allocations.values() if a.pod)
            state = self._state_of(readings, usage, holders)
            known = self._checkpoint.offered or self._plugin.resources
            if known and not await self._offering.other_plugin(state, ()):
                await self._offering.carry_on(state)

    async def _read(self, view: View | None) -> dict[int, Reading]:
        readings = await self._driver.read(thorough=view is not None)
        self._plugin.lingering.note_readings(readings.values(), self._plugin.held_uuids)
        # A GPU that has never answered would drop out of `hardware`, and lose its spec.
        for gpu in view.node.status.gpus if view else ():
            if gpu.index in readings and readings[gpu.index].gpu is None:
                readings[gpu.index] = replace(readings[gpu.index], gpu=gpu)
        xids = self._driver.xids
        self._driver.xids = [xid for xid in xids if is_early(xid, readings)]
        faults = [*self._checkpoint.faults, *faults_from(xids, readings, self._ignored_xids)]
        if view:
            faults = uncleared(faults, view.boot, view.node.annotations)
        await self._checkpoint.note_faults(standing(faults, readings, self._driver.hidden))
        self._offering.withdraw_faulty()
        self._metrics.note(readings, self._checkpoint.faults)
        return readings

    async def _survey(
        self, view: View, readings: Mapping[int, Reading], allocations: Mapping[str, Allocation]
    ) -> NodeState:
        holdings, devices = await self._plugin.listing.holdings(), devices_of(readings)
        devices = self._plugin.lingering.without_residents(devices)
        grants = self._kubelet.checkpoint()
        known = recovered(grants, view.pods, devices) | dict(allocations)
        await self._checkpoint.revise(allocations, settle(known, holdings, view.pods, devices))
        usage = Usage(holdings, self._checkpoint.allocations, grants)
        if not sharing_flaw(view.node.spec, gpus_of(readings)):
            self._checkpoint.sharing = view.node.spec.sharing
        if not self._plugin.resources and not self._checkpoint.offered:
            reported = reported_shapes(view.node.status, readings, self._checkpoint.sharing)
            self._checkpoint.shapes = {**reported, **self._checkpoint.shapes}
        return self._state_of(readings, usage, frozenset(pod.key for pod in view.pods))

    def _state_of(
        self, readings: Mapping[int, Reading], usage: Usage, pods: frozenset[str]
    ) -> NodeState:
        checkpoint, on_offer = self._checkpoint, self._offering.on_offer
        return NodeState(
            readings,
            usage,
            pods,
            checkpoint.faults,
            checkpoint.sharing,
            checkpoint.shapes,
            on_offer,
        )

    def _allowances(self, view: View, state: NodeState) -> list[Allowance]:
        offers, usage, gpus = self._plugin.offers, state.usage, gpus_of(state.readings)
        return allowances(view.pods, usage.holdings, usage.grants, offers, state.rules, gpus)

    async def _reconcile(self, view: View, state: NodeState, queue: JobQueue) -> None:
        node, broken = view.node, broken_gpus(state.faults)
        while self._driver.failures:
            queue.failed(*self._driver.failures.pop(0), time.monotonic())
        queue.review(node.spec, state.readings, state.states, broken)
        awaited = await self._pausing.follow(node, state.readings, queue)
        if node.spec.management or node.spec.layouts or state.rules:
            await self._checkpoint.start_serving()
        other_plugin = await self._offering.other_plugin(state, view.raw_pods)
        serving = self._checkpoint.serving and not other_plugin
        if serving:
            unusable = await self._offering.prepare(state)
            await self._withdrawals.let_last_pods_in(unusable)
            unfit = withheld(node, state, queue.imminent, self._plugin.offers)
            await self._offering.publish(node.spec, state, unfit, unusable)
            await self._withdrawals.advertise(node)
            obstacle = self._delivery.obstacles.of_node
        else:
            await self._withdrawals.stand_down()
            unusable, obstacle = {}, await self._delivery.check()
        if not obstacle:
            self._standby.note_fit()
        undeliverable = errors_of(unusable, node.spec, obstacle)
        unreadable = {gpu: r.error for gpu, r in state.readings.items() if r.error}
        errors = self._changes.reshaping.errors(state) | undeliverable | queue.errors
        errors = state.with_pending_switches(errors | unreadable | broken)
        status = Status(
            plan=node.spec.plan if queue.done else node.status.plan,
            gpus=gpus_of(state.readings),
            states=state.states,
            holders=state.holders,
            gpu_errors={g: printable(error) for g, error in errors.items() if g not in awaited},
            error=obstacle or sharing_flaw(node.spec, gpus_of(state.readings)),
            other_plugin=other_plugin,
            shares=state.shares,
            placeholder_refusal=self._dry_run.refusal(
                node, self._plugin.resources, serving=serving
            ),
        )
        await self._report(node, status)
        undersized, offers = self._plugin.undersized, self._plugin.offers
        self._recorder.record(shortfalls(undersized, state.usage, view.pods, offers))
        if await self._withdrawals.release_placeholders(view, state.being_destroyed):
            self._look_again(PLACEHOLDER_SECONDS)
        if state.unsettled or other_plugin or obstacle:
            self._rest = min(self._rest, UNSETTLED_SECONDS)
        if serving and (rest := await self._changes.make(view, state, queue)) < self._rest:
            self._look_again(rest)

    async def _report(self, node: Node, status: Status) -> None:
        if await self._cluster.report(node, replace(status, faults=self._checkpoint.faults)):
            self._view = None
