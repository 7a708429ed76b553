"""One round of changes to a node: jobs, recalls, new shapes and drains."""

import logging
import math
import time
from collections.abc import Iterable

from reslice.agent.changing.agenda import Agenda
from reslice.agent.changing.handover import Handover, NotWithdrawnError
from reslice.agent.changing.reshaping import Reshaping
from reslice.agent.changing.withholding import draining
from reslice.agent.cluster import View
from reslice.agent.gpus.driver import Driver
from reslice.agent.gpus.jobs import Job
from reslice.agent.kubelet.plugin import Plugin
from reslice.agent.state.offers import full_devices
from reslice.agent.state.survey import Survey
from reslice.model.layouts import Slice
from reslice.model.text import listed

RECALL_PAUSE_SECONDS = 30

_log = logging.getLogger(__name__)


class Changes:
    def __init__(self, driver: Driver, plugin: Plugin, handover: Handover) -> None:
        self._driver = driver
        self._plugin = plugin
        self._handover = handover
        self._recall_at = 0.0
        self.reshaping = Reshaping(handover)

    async def make(self, view: View, survey: Survey, agenda: Agenda) -> float:
        """Returns for how long the loop may rest.

        Drains come last: they would hide slices from a placeholder.
        """
        if jobs := self._unhindered(view, agenda.next_batch(time.monotonic())):
            started = await self._start(survey, agenda, jobs)
            # A job's end wakes the loop.
            return math.inf if started and len(jobs) == len(agenda.jobs) else 0
        if await self._recall(view, survey):
            return 0
        if not (rest := await self.reshaping.step(view, survey, self._plugin.offers)):
            return 0
        staying, drains = {pod.key for pod in view.pods if not pod.terminating}, draining(view.node)
        full = full_devices(self._plugin.offers, survey.usage.holdings).items() if drains else ()
        await self._handover.drain(view, {p: h for p, h in full if p in drains and h <= staying})
        pause = (agenda.next_retry or 0) - time.monotonic()
        return min(rest, pause if pause > 0 else math.inf)

    def _unhindered(self, view: View, jobs: list[Job]) -> list[Job]:
        chosen: list[Job] = []
        for job in jobs:
            if not self._handover.must_wait(view, _doomed([*chosen, job])):
                chosen.append(job)
        return chosen

    async def _start(self, survey: Survey, agenda: Agenda, jobs: list[Job]) -> bool:
        try:
            withdrawn = await self._handover.withdraw(_doomed(jobs), survey.held)
        except NotWithdrawnError as error:
            for job in jobs:
                agenda.failed(job, f"cannot withdraw its idle devices: {error}", time.monotonic())
            return False
        if withdrawn:
            for job in jobs:
                self._driver.start(job)
        return withdrawn

    async def _recall(self, view: View, survey: Survey) -> bool:
        """Withdraw slices that the kubelet thinks free, but in which a process runs."""
        exposed = {o.place for o in self._plugin.offers.values() if o.healthy} & survey.squatted
        if (
            not exposed
            or time.monotonic() < self._recall_at
            or self._handover.must_wait(view, exposed)
        ):
            return False
        try:
            await self._handover.withdraw(exposed, survey.held)
        except NotWithdrawnError as error:
            _log.warning("Cannot withdraw %s, where a process runs: %s", listed(exposed), error)
            self._recall_at = time.monotonic() + RECALL_PAUSE_SECONDS
        return True


def _doomed(jobs: Iterable[Job]) -> set[Slice]:
    return {Slice(job.gpu, instance) for job in jobs for instance in job.destroy}
