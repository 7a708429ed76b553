"""The agent's loop: look, advertise, report, change.

There is no recovery mode. Every pass starts from what exists, so it repairs what a crash left.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path

from reslice.agent.cluster import Cluster, View, pods_selector
from reslice.agent.delivery import Delivery, DeviceAddress
from reslice.agent.devices import Reading
from reslice.agent.driver import Driver, DriverError
from reslice.agent.handover import Handover, NotWithdrawnError
from reslice.agent.kubelet import Kubelet, KubeletError
from reslice.agent.ledger import Ledger, lock_state
from reslice.agent.offers import next_offers, ranking
from reslice.agent.plugin import Plugin
from reslice.agent.rivals import live_sockets, rival, strange_holding
from reslice.agent.survey import Survey, devices_of, gpus_of
from reslice.agent.usage import Allocation, Usage, recovered, settle
from reslice.agent.withholding import draining, withheld
from reslice.agent.work import Agenda, Job
from reslice.kube.api import Api, ApiError
from reslice.kube.hosting import hosted
from reslice.kube.waking import Pulse, sleep_until_set
from reslice.model.annotations import Status
from reslice.model.layouts import Slice
from reslice.model.nodes import Node
from reslice.model.text import listed, printable

IDLE_SECONDS = 5
"""NVML announces no change, so the GPUs are read this often."""
RELIST_SECONDS = 30
"""kopf does not report a pod that was deleted while its watch was broken."""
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


async def run_agent(options: AgentOptions, probe_address: str | None) -> None:
    async with hosted(probe_address) as host:
        lock_state(options.state_dir)
        agent = Agent(host.api, Kubelet(options.kubelet_dir), host.pulse, options)
        watches = {
            ("", "v1", "nodes"): f"metadata.name={options.node}",
            ("", "v1", "pods"): pods_selector(options.node),
        }
        await host.run(agent.run, agent.woken.set, watches)


class Agent:
    def __init__(self, api: Api, kubelet: Kubelet, pulse: Pulse, options: AgentOptions) -> None:
        self.woken = asyncio.Event()
        self._pulse = pulse
        self._delivery = options.delivery
        self._cluster = Cluster(api, options.node, options.placeholder_image)
        self._driver = Driver(options.delivery.driver_root)
        self._kubelet = kubelet
        self._ledger = Ledger(options.state_dir)
        self._plugin = Plugin(self._kubelet, self._ledger, options.delivery, self.woken.set)
        self._handover = Handover(self._cluster, self._plugin)
        self._agenda: Agenda | None = None
        self._view: View | None = None
        self._prepared: list[DeviceAddress] | None = None
        self._recall_at = 0.0
        self._rest = 0.0

    async def run(self) -> None:
        try:
            while True:
                self._rest = IDLE_SECONDS
                try:
                    await self._pass()
                except ApiError as error:
                    _log.warning("The API server did not cooperate: %s", error)
                    self._look_again(UNSETTLED_SECONDS)
                self._pulse.beat()
                await sleep_until_set(self.woken, self._rest)
        finally:
            await self._handover.stand_down()

    def _look_again(self, seconds: float) -> None:
        self._view, self._rest = None, min(self._rest, seconds)

    async def _pass(self) -> None:
        # Before the pods are read: a record is only ever judged by what is newer than it.
        allocations, handed_on = self._ledger.allocations, self._plugin.handed_on
        horizon = time.monotonic() - RELIST_SECONDS
        if self.woken.is_set() or self._view is None or self._view.read_at < horizon:
            self.woken.clear()
            self._view = None
            self._view = await self._cluster.view()
        view = self._view
        try:
            readings = await self._driver.read()
        except DriverError as error:
            await self._report(view.node, Status(plan=view.node.status.plan, error=str(error)))
            return
        self._plugin.note_processes(devices_of(readings), handed_on)
        try:
            await self._reconcile(view, await self._survey(view, readings, allocations))
        except (KubeletError, ApiError) as error:
            if isinstance(error, ApiError) and error.status != HTTPStatus.FORBIDDEN:
                raise
            status = replace(view.node.status, gpus=gpus_of(readings), error=printable(str(error)))
            await self._report(view.node, status)
            self._look_again(UNSETTLED_SECONDS)

    async def _survey(
        self, view: View, readings: Mapping[int, Reading], allocations: Mapping[str, Allocation]
    ) -> Survey:
        holdings = await self._kubelet.holdings()
        devices = devices_of(readings)
        known = recovered(self._kubelet.checkpoint(), view.pods, devices) | dict(allocations)
        settled = settle(known, holdings, view.pods, devices)
        await self._ledger.revise(allocations, settled)
        return Survey(
            readings,
            Usage(holdings, self._ledger.allocations),
            frozenset(pod.key for pod in view.pods),
        )

    async def _reconcile(self, view: View, survey: Survey) -> None:
        node = view.node
        agenda = self._agenda = self._agenda or Agenda(node.spec, node.status)
        agenda.review(node.spec, survey.readings, survey.states)
        if node.spec.management or node.spec.layouts:
            await self._ledger.start_serving()
        other_plugin = await self._find_rival(view, survey)
        serving = self._ledger.serving and not other_plugin
        undeliverable = {}
        if serving:
            undeliverable = await self._offer(node, survey, agenda)
        else:
            await self._handover.stand_down()
        unreadable = {gpu: r.error for gpu, r in survey.readings.items() if r.error}
        errors = survey.pending_switches | undeliverable | agenda.errors | unreadable
        status = Status(
            plan=node.spec.plan if agenda.done else node.status.plan,
            gpus=gpus_of(survey.readings),
            states=survey.states,
            holders=survey.holders,
            gpu_errors={gpu: printable(error) for gpu, error in errors.items()},
            other_plugin=other_plugin,
        )
        await self._report(node, status)
        if await self._handover.release_placeholders(view):
            self._look_again(PLACEHOLDER_SECONDS)
        if survey.unsettled or other_plugin:
            self._rest = min(self._rest, UNSETTLED_SECONDS)
        if serving:
            await self._work(view, survey, agenda)

    async def _find_rival(self, view: View, survey: Survey) -> str | None:
        sockets = live_sockets(self._kubelet.plugin_dir)
        strange = strange_holding(survey.usage.holdings)
        if not sockets:
            return strange
        known = await self._kubelet.allocatable()
        foreign = {name: ids for name, ids in known.items() if name not in self._plugin.resources}
        uuids = {gpu.uuid for gpu in gpus_of(survey.readings)}
        uuids.update(uuid for device in survey.devices for uuid in device.uuids)
        return rival(sockets, foreign, uuids, view.raw_pods) or strange

    async def _offer(self, node: Node, survey: Survey, agenda: Agenda) -> dict[int, str]:
        """Returns, by GPU, why containers could not get one of its devices."""
        devices = survey.devices
        addresses = [device.address for device in devices if device.address]
        causes = await self._delivery.prepare(addresses) if addresses != self._prepared else {}
        self._prepared = None if causes else addresses
        broken = {d.place: causes[u] for d in devices for u in d.uuids if u in causes}
        untried = [job for job in agenda.jobs if job.gpu not in agenda.errors]
        unfit = withheld(node, survey, untried, self._plugin.offers) | broken.keys()
        self._plugin.order = ranking(node.spec, devices, survey.used)
        self._plugin.publish(next_offers(self._plugin.offers, devices, unfit), survey.resources)
        await self._handover.advertise(node)
        return {gpu: f"{instance} is not offered: {why}" for (gpu, instance), why in broken.items()}

    async def _report(self, node: Node, status: Status) -> None:
        if await self._cluster.report(node, status):
            self._view = None

    async def _work(self, view: View, survey: Survey, agenda: Agenda) -> None:
        """One round of changes. Drains come last: they would hide slices from a placeholder."""
        if jobs := self._unhindered(view, agenda.next_batch(time.monotonic())):
            await self._perform(survey, agenda, jobs)
        elif not await self._recall(view, survey):
            holders = {pod.key for pod in view.pods if not pod.terminating}
            held = {d.place for d in survey.devices if survey.usage.holder(d) in holders}
            await self._handover.drain(held & draining(view.node))
            if (retry := agenda.next_retry) is not None and retry > time.monotonic():
                self._rest = min(self._rest, retry - time.monotonic())

    def _unhindered(self, view: View, jobs: list[Job]) -> list[Job]:
        chosen: list[Job] = []
        for job in jobs:
            if not self._handover.must_wait(view, _doomed([*chosen, job])):
                chosen.append(job)
        return chosen

    async def _perform(self, survey: Survey, agenda: Agenda, jobs: list[Job]) -> None:
        self._look_again(0)
        try:
            if not await self._handover.withdraw(_doomed(jobs), survey.held):
                return
        except NotWithdrawnError as error:
            errors: list[str | None] = [f"cannot withdraw its idle devices: {error}"] * len(jobs)
        else:
            errors = await asyncio.gather(*map(self._driver.perform, jobs))
        for job, cause in zip(jobs, errors, strict=True):
            if cause:
                agenda.failed(job, cause, time.monotonic())

    async def _recall(self, view: View, survey: Survey) -> bool:
        """Withdraw slices that the kubelet thinks free, but in which a process runs."""
        exposed = {o.place for o in self._plugin.offers.values() if o.healthy} & survey.squatted
        if (
            not exposed
            or time.monotonic() < self._recall_at
            or self._handover.must_wait(view, exposed)
        ):
            return False
        self._look_again(0)
        try:
            await self._handover.withdraw(exposed, survey.held)
        except NotWithdrawnError as error:
            _log.warning("Cannot withdraw %s, where a process runs: %s", listed(exposed), error)
            self._recall_at = time.monotonic() + RELIST_SECONDS
        return True


def _doomed(jobs: list[Job]) -> set[Slice]:
    return {Slice(job.gpu, instance) for job in jobs for instance in job.destroy}
