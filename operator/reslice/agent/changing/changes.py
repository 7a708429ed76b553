"""One round of changes to a node: jobs, recalls, new shapes and drains."""

import logging
import math
import time
from collections.abc import Iterable

from reslice.agent.changing.jobs import JobQueue
from reslice.agent.changing.reshaping import Reshaping
from reslice.agent.changing.withholding import draining
from reslice.agent.cluster import View
from reslice.agent.deviceplugin.server import Plugin
from reslice.agent.deviceplugin.withdrawal import NotWithdrawnError, Withdrawals
from reslice.agent.hardware.devices import Job
from reslice.agent.hardware.nvml.driver import Driver
from reslice.agent.state.node import NodeState
from reslice.agent.state.offers import full_devices
from reslice.model.layouts import Slice
from reslice.model.text import listed

RECALL_PAUSE_SECONDS = 30

_log = logging.getLogger(__name__)


class Changes:
    def __init__(self, driver: Driver, plugin: Plugin, withdrawals: Withdrawals) -> None:
        self._driver = driver
        self._plugin = plugin
        self._withdrawals = withdrawals
        self._recall_at = 0.0
        self.reshaping = Reshaping(withdrawals)

    async def make(self, view: View, state: NodeState, queue: JobQueue) -> float:
        """Returns for how long the loop may rest.

        Drains come last: they would hide slices from a placeholder.
        """
        if jobs := self._unhindered(view, queue.next_batch(time.monotonic())):
            started = await self._start(state, queue, jobs)
            # A job's end wakes the loop.
            return math.inf if started and len(jobs) == len(queue.jobs) else 0
        if await self._recall(view, state):
            return 0
        if not (rest := await self.reshaping.step(view, state, self._plugin.offers)):
            return 0
        staying, drains = {pod.key for pod in view.pods if not pod.terminating}, draining(view.node)
        full = full_devices(self._plugin.offers, state.usage.holdings).items() if drains else ()
        await self._withdrawals.drain(view, {p: h for p, h in full if p in drains and h <= staying})
        pause = (queue.next_retry or 0) - time.monotonic()
        return min(rest, pause if pause > 0 else math.inf)

    def _unhindered(self, view: View, jobs: list[Job]) -> list[Job]:
        chosen: list[Job] = []
        for job in jobs:
            if not self._withdrawals.must_wait(view, _doomed([*chosen, job])):
                chosen.append(job)
        return chosen

    async def _start(self, state: NodeState, queue: JobQueue, jobs: list[Job]) -> bool:
        try:
            withdrawn = await self._withdrawals.withdraw(_doomed(jobs), state.held)
        except NotWithdrawnError as error:
            for job in jobs:
                queue.failed(job, f"cannot withdraw its idle devices: {error}", time.monotonic())
            return False
        if withdrawn:
            for job in jobs:
                self._driver.start(job)
        return withdrawn

    async def _recall(self, view: View, state: NodeState) -> bool:
        """Withdraw slices that the kubelet thinks free, but in which a process runs."""
        exposed = {o.place for o in self._plugin.offers.values() if o.healthy} & state.squatted
        if (
            not exposed
            or time.monotonic() < self._recall_at
            or self._withdrawals.must_wait(view, exposed)
        ):
            return False
        try:
            await self._withdrawals.withdraw(exposed, state.held)
        except NotWithdrawnError as error:
            _log.warning("Cannot withdraw %s, where a process runs: %s", listed(exposed), error)
            self._recall_at = time.monotonic() + RECALL_PAUSE_SECONDS
        return True


def _doomed(jobs: Iterable[Job]) -> set[Slice]:
    return {Slice(job.gpu, instance) for job in jobs for instance in job.destroy}
