"""The planner's loop. Each pass takes a snapshot, plans, applies the plan, and reports on it."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial

from reslice.kube.api import Api, ApiError
from reslice.kube.timing import Liveness, Retry, sleep_until_set
from reslice.model.backoff import Backoff
from reslice.model.names import SCHEDULER_NAMES
from reslice.model.pods import Pod
from reslice.planner.apply import Applier, Decision
from reslice.planner.cluster import Cluster
from reslice.planner.metrics import PlannerMetrics
from reslice.planner.quarantine import Quarantine
from reslice.planner.report import Reporter
from reslice.planner.settings import RELIST_SECONDS, SettingsReader
from reslice.planner.threads import in_thread
from reslice.planner.writer import RETRY_SECONDS, Writer
from reslice.planning.nominations import nominations
from reslice.planning.plan import PlanCache, plan
from reslice.planning.snapshot import Pods, Snapshot

REPLANNING = Backoff(first=1, cap=30)
"""After a failure for which no single object is to blame."""
PLAN_LIFETIME_SECONDS = 300
"""For how long a plan stands while nothing changes, unless its `review_at` comes sooner."""
BUSY_PLAN_LIFETIME_SECONDS = 30
"""The same while pods wait. Forecasts shift with time, and `review_at` does not say when that
makes another place the better one to hold."""
BEHIND_SECONDS = 4
"""With a pass due for this long, the webhook starts to count the planner as away."""

_log = logging.getLogger(__name__)


class Planner:
    """`term` returns the Api to write with, another one for each term, or None to stand by."""

    def __init__(
        self,
        api: Api,
        liveness: Liveness,
        nominate: bool,
        term: Callable[[], Api | None] | None = None,
        metrics: PlannerMetrics | None = None,
        scheduler_names: Container[str] = SCHEDULER_NAMES,
    ) -> None:
        self._api = api
        self._liveness = liveness
        self._nominate = nominate
        self._term = term or (lambda: api)
        self._metrics = metrics or PlannerMetrics()
        self._changed = asyncio.Event()
        self._cluster = Cluster(api, scheduler_names, self.wake, self._note_pod)
        self._settings = SettingsReader(api)
        self._quarantine = Quarantine()
        self._cache = PlanCache()
        self._last: Decision | None = None
        self._retry = Retry(REPLANNING)
        self._due_since = math.inf

    def wake(self) -> None:
        self._changed.set()

    def is_behind(self) -> bool:
        """Whether it leads, but cannot read the cluster, or its plans fail or take long."""
        return time.monotonic() > self._due_since + BEHIND_SECONDS

    def settings_changed(self) -> None:
        self._settings.invalidate()
        self.wake()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._cluster.run())
            while True:
                self._begin_pass()
                if writing := self._term():
                    await self._lead(writing)
                else:
                    await self._sleep(await self._stand_by())

    async def _stand_by(self) -> float:
        """Returns the seconds until the next pass."""
        self._due_since = math.inf
        self._cluster.take_new_errors()
        await self._settings.refresh()  # A standby, too, must know the last good table.
        return self._settings.seconds_left

    async def _lead(self, writing: Api) -> None:
        """Makes passes for one term. Nothing that writes is passed on to the next."""
        self._settings.invalidate()
        try:
            # A view from before the last leader's writes would carve for its pods a second time.
            await self._cluster.catch_up()
        except ApiError as error:
            _log.warning("Cannot read what the last leader left: %s", error)
            await self._sleep(error.retry_after or RETRY_SECONDS)
            return
        async with asyncio.TaskGroup() as tasks:
            writer = Writer(tasks, self.wake)
            applier = Applier(writing, writer, self._cluster, self._metrics.note_eviction)
            reporter = Reporter(writing, self._api, writer, self._metrics, self.settings_changed)
            reporting = tasks.create_task(reporter.run(applier.evictions.recorder))
            while self._term() is writing:
                self._begin_pass()
                seconds = math.inf
                if await self._settings.refresh() and self._cluster.synced:
                    seconds = self._retry.seconds_left or await self._pass(applier, reporter)
                await self._sleep(min(seconds, self._settings.seconds_left))
            reporting.cancel()
        # That interrupts the thread that words reasons, and may leave what it caches half updated.
        self._cache, self._last = PlanCache(), None

    async def _pass(self, applier: Applier, reporter: Reporter) -> float:
        """Returns the seconds until the next pass, unless something changes before."""
        settings, unsettled = self._settings.current, applier.releases.unsettled
        snapshot, left_out = self._quarantine.admit(self._snapshot(applier))
        new_errors = self._cluster.take_new_errors()
        try:
            decision = self._last = await self._decide(snapshot)
        except Exception as error:
            return await self._recover(snapshot, error)
        self._retry.reset()
        unwritten = await applier.apply(decision, unsettled)
        self._due_since = math.inf
        reporter.report_pods(decision, unwritten)
        reporter.report_others(decision, settings, new_errors, left_out, self._cluster.unreadable())
        lag = self._cluster.scheduler_lag.seconds_left if snapshot.scheduler_may_lag else math.inf
        return min(applier.next_pass_in, _stands_until(decision) - time.time(), lag)

    def _snapshot(self, applier: Applier) -> Snapshot:
        snapshot = self._cluster.snapshot(self._settings.current, applier.unwritable_nodes())
        evicted, refusals = applier.evictions.answers()
        if self._last:
            snapshot = replace(snapshot, retries=self._last.plan.retries)
        return replace(snapshot, evicted=evicted, refusals=refusals)

    async def _decide(self, snapshot: Snapshot) -> Decision:
        if self._last and _still_stands(self._last, snapshot):
            self._metrics.note_plan_stands()
            return self._last
        with self._metrics.planning():
            return await self._plan(snapshot, self._cache)

    async def _plan(self, snapshot: Snapshot, cache: PlanCache) -> Decision:
        work = partial(_decision, snapshot, cache, self._nominate)
        return await in_thread(work, self._liveness.beat)

    async def _recover(self, failed: Snapshot, error: Exception) -> float:
        """Leaves out the object that the plan has failed on. Returns the seconds until the next."""
        _log.error("A plan has failed", exc_info=error)
        self._metrics.note_failure()
        self._cache = PlanCache()  # The plan may have left it half updated.

        async def succeeds(part: Snapshot) -> bool:
            self._liveness.beat()
            try:
                await self._plan(part, self._cache)
            except Exception:
                self._cache = PlanCache()
                return False
            return True

        last_good, cause = self._last and self._last.snapshot, type(error).__name__
        is_found = await self._quarantine.search(failed, last_good, cause, succeeds)
        return 0 if is_found else self._retry.fail()

    def _begin_pass(self) -> None:
        # Whatever happens during a pass is folded into the next one.
        self._changed.clear()
        if self._term():
            self._due_since = min(self._due_since, time.monotonic())
        self._liveness.beat()
        self._metrics.note_term(self._term)

    async def _sleep(self, seconds: float) -> None:
        self._liveness.beat()
        await sleep_until_set(self._changed, min(seconds, RELIST_SECONDS))

    def _note_pod(self, old: Pod | None, new: Pod | None) -> None:
        sharing, is_live = self._settings.current.sharing.values, self._cluster.pods.synced
        self._metrics.note_pod(old, new, sharing, is_live=is_live)


def _decision(snapshot: Snapshot, cache: PlanCache, nominate: bool) -> Decision:
    decided = plan(snapshot, cache)
    unbound = Pods.of(snapshot.pods).unbound
    return Decision(snapshot, decided, tuple(nominations(unbound, decided, nominate)))


def _stands_until(decision: Decision) -> float:
    is_busy = decision.plan.outcomes or decision.plan.gangs
    lifetime = BUSY_PLAN_LIFETIME_SECONDS if is_busy else PLAN_LIFETIME_SECONDS
    return min(decision.plan.review_at or math.inf, decision.snapshot.now + lifetime)


def _still_stands(last: Decision, snapshot: Snapshot) -> bool:
    """Whether a new plan would be the same. Unchanged objects are compared by identity alone.

    A write needs the object's latest version, which comparisons ignore.
    """
    made_at = last.snapshot.now
    return (
        not last.has_writes
        and made_at <= snapshot.now < _stands_until(last)
        and replace(snapshot, now=made_at) == last.snapshot
    )
