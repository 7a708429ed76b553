"""The planner's loop: snapshot, plan, write, tell."""

import asyncio
import logging
import time
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

from reslice.kube.api import (
    BUDGETS,
    CLAIMS,
    NAMESPACES,
    NODES,
    PODS,
    STORAGE_CLASSES,
    UNFINISHED,
    VOLUMES,
    Api,
    ApiError,
)
from reslice.kube.informer import Informer
from reslice.kube.timing import Liveness, sleep_until_set
from reslice.model.annotations import is_tampered
from reslice.model.backoff import RECONNECTING, Backoff
from reslice.model.budgets import parse_budget
from reslice.model.names import SCHEDULER_NAMES
from reslice.model.nodes import Node, parse_node
from reslice.model.pods import Pod, parse_pod
from reslice.model.policies import EvictionMode
from reslice.model.records import Json
from reslice.model.sharing import may_wait_for_devices
from reslice.model.storage import (
    VolumeClaim,
    parse_claim,
    parse_namespace,
    parse_storage_class,
    parse_volume,
)
from reslice.planner.executor import Executor
from reslice.planner.metrics import PlannerMetrics
from reslice.planner.notices import Mishaps
from reslice.planner.settings import Settings, read_settings
from reslice.planner.writer import RETRY_SECONDS
from reslice.planning.decisions import Plan
from reslice.planning.plan import PlanCache, plan
from reslice.planning.setbacks import Setback
from reslice.planning.snapshot import Snapshot

RELIST_SECONDS = 30
"""kopf does not report a policy or ConfigMap that was deleted while its watch was broken."""
REPLANNING = Backoff(first=1, cap=30)

_log = logging.getLogger(__name__)


def _unusable(node: Node, cause: str) -> Node:
    return replace(node, status=replace(node.status, error=node.status.error or cause))


def _has_news(decided: Plan) -> bool:
    """Whether a carve begins. It can be over by the next plan, too late for its pod's Event."""
    return any(p.carving and p.node in decided.specs for p in decided.placements)


async def _watch_once(is_needed: asyncio.Event, informer: Informer[Any]) -> None:
    """Watches a kind from when it is needed. No plan waits for it: older RBAC forbids the list."""
    await is_needed.wait()
    await informer.run()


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
        self._scheduler_names = scheduler_names
        self._api = api
        self._liveness = liveness
        self._nominate = nominate
        self._term = term or (lambda: api)
        self._metrics = metrics or PlannerMetrics()
        self._changed = asyncio.Event()
        self._nodes = Informer(api, NODES, self._checked_node, self.wake)
        self._namespaces = Informer(api, NAMESPACES, parse_namespace, self.wake)
        self._claims = Informer(api, CLAIMS, self._noted_claim, self.wake)
        self._volumes = Informer(api, VOLUMES, parse_volume, self.wake)
        self._pods: Informer[Pod] = Informer(
            api, PODS, self._relevant_pod, self.wake, fieldSelector=UNFINISHED
        )
        self._informers = self._nodes, self._pods, self._namespaces, self._claims, self._volumes
        self._budgets = Informer(api, BUDGETS, parse_budget, self.wake)
        self._may_evict = asyncio.Event()
        self._classes = Informer(api, STORAGE_CLASSES, parse_storage_class, self.wake)
        self._needs_classes = asyncio.Event()
        self._memory = PlanCache()
        self._mishaps = Mishaps()
        self._settings = Settings()
        self._relist_at = 0.0
        """When the settings are read again."""
        self._retry_at, self._failures = 0.0, 0
        """Before when they are not, after how many failures in a row."""
        self._plan_at, self._failed_plans = 0.0, 0
        """The same for plans."""
        self._tell_at = 0.0
        """When Events and statuses are due, however busy the loop is."""
        self._setbacks: Mapping[str, Setback] = {}
        self._rest = 0.0
        """The longest sleep after this round, in seconds."""

    def wake(self) -> None:
        self._changed.set()

    def settings_changed(self) -> None:
        self._relist_at = self._retry_at = 0
        self.wake()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for informer in self._informers:
                tasks.create_task(informer.run())
            tasks.create_task(_watch_once(self._may_evict, self._budgets))
            tasks.create_task(_watch_once(self._needs_classes, self._classes))
            while True:
                self._begin_round()
                if (writing := self._term()) is None:
                    # A standby, too, must know the last good table.
                    await self._refresh_settings()
                    self._mishaps.take()
                elif await self._catch_up():
                    await self._lead(writing)
                    continue
                await self._end_round()

    def _begin_round(self) -> None:
        # Whatever happens during a round is folded into the next one.
        self._changed.clear()
        self._liveness.beat()
        self._rest = RELIST_SECONDS
        self._metrics.note_term(self._term)
        if self._pods.synced:
            self._metrics.waits.tidy(self._pods.values)

    async def _end_round(self) -> None:
        self._liveness.beat()
        await sleep_until_set(self._changed, self._rest)

    async def _catch_up(self) -> bool:
        """A view from before the last leader's writes would carve for its pods a second time."""
        self._relist_at = self._retry_at = 0
        try:
            await self._nodes.catch_up()
            await self._pods.catch_up(fieldSelector=f"spec.nodeName=,{UNFINISHED}")
        except ApiError as error:
            _log.warning("Cannot read what the last leader left: %s", error)
            self._rest = error.retry_after or RETRY_SECONDS
            return False
        return True

    async def _lead(self, writing: Api) -> None:
        async with asyncio.TaskGroup() as tasks:
            on_evicted = self._metrics.note_eviction
            executor = Executor(
                writing, self._api, tasks, self.wake, self._nodes, self._pods, on_evicted
            )
            posting = tasks.create_task(executor.post_events())
            while self._term() is writing:
                self._begin_round()
                if await self._refresh_settings() and all(m.synced for m in self._informers):
                    await self._try_pass(executor)
                await self._end_round()
            posting.cancel()

    async def _refresh_settings(self) -> bool:
        if time.monotonic() < self._relist_at:
            return True
        if (wait := self._retry_at - time.monotonic()) > 0:
            self._rest = min(self._rest, wait)
            return False
        self._relist_at = time.monotonic() + RELIST_SECONDS
        try:
            self._settings = await read_settings(self._api, self._settings)
        except ApiError as error:
            _log.warning("Cannot read the policies and the ConfigMap: %s", error)
            self._failures += 1
            wait = RECONNECTING.delay(self._failures, error.retry_after)
            self._relist_at, self._retry_at = 0, time.monotonic() + wait
            self._rest = min(self._rest, wait)
            return False
        self._failures = 0
        if any(p.spec.eviction != EvictionMode.NEVER for p in self._settings.partitioning.values):
            self._may_evict.set()
        return True

    def _relevant_pod(self, raw: Json) -> Pod | None:
        pod = parse_pod(raw, self._scheduler_names)
        self._metrics.note_pod(pod, self._settings.sharing.values, is_live=self._pods.synced)
        return pod if pod.node or may_wait_for_devices(pod) else None

    def _noted_claim(self, raw: Json) -> VolumeClaim:
        claim = parse_claim(raw)
        if claim.pending_class:
            self._needs_classes.set()
        return claim

    def _checked_node(self, raw: Json) -> Node:
        node = parse_node(raw)
        self._mishaps.note(node)
        if is_tampered(node.annotations):
            cause = "its status annotations were edited, and its agent has not yet put them right"
            return _unusable(node, cause)
        return node

    def _snapshot(self, executor: Executor) -> Snapshot:
        unwritable, (evicted, refusals) = executor.writer.begin_pass(), executor.evicting.answers()

        def usable(node: Node) -> Node:
            cause = unwritable.get(f"node {node.name}")
            return _unusable(node, f"the planner cannot write to it: {cause}") if cause else node

        return Snapshot(
            now=time.time(),
            nodes=tuple(map(usable, self._nodes.values())),
            pods=self._pods.values(),
            policies=self._settings.partitioning.values,
            table=self._settings.geometries.table,
            setbacks=self._setbacks,
            namespaces=self._namespaces.values(),
            claims=self._claims.values(),
            volumes=self._volumes.values(),
            storage_classes=self._classes.values() if self._classes.synced else None,
            sharing=self._settings.sharing.values,
            budgets=self._budgets.values() if self._budgets.synced else None,
            evicted=evicted,
            refusals=refusals,
        )

    async def _try_pass(self, executor: Executor) -> None:
        """Outlives a bug in planning: the standby would meet the same snapshot, and end too."""
        if (wait := self._plan_at - time.monotonic()) <= 0:
            try:
                await self._pass(executor)
            except Exception:
                self._failed_plans += 1
                wait = REPLANNING.delay(self._failed_plans)
                _log.exception("A plan has failed, and is tried again in %g s", wait)
                self._metrics.note_failure()
                self._memory, self._plan_at = PlanCache(), time.monotonic() + wait
            else:
                self._failed_plans = 0
                return
        self._rest = min(self._rest, wait)

    async def _pass(self, executor: Executor) -> None:
        snapshot, mishaps = self._snapshot(executor), self._mishaps.take()
        unsettled = executor.releaser.unsettled
        with self._metrics.planning():
            decided = await asyncio.to_thread(plan, snapshot, self._memory)
        self._setbacks = decided.setbacks
        unwritten = await executor.write_specs(snapshot, decided)
        await executor.write_nominations(snapshot, decided, unwritten, self._nominate)
        await executor.writer.write(
            executor.releaser.writes(decided.releases, unwritten | unsettled)
        )
        await executor.writer.write(executor.evicting.writes(decided.evictions, unwritten))
        # In a large cluster, Events and statuses take longer than the plan. So while changes keep
        # coming, they are worked out only once a second.
        urgent = mishaps or time.monotonic() >= self._tell_at or _has_news(decided)
        if urgent or not self._changed.is_set():
            if not await executor.tell(self._settings, snapshot, decided, unwritten, mishaps):
                self._relist_at = 0
            self._metrics.note_plan(snapshot, decided)
            self._tell_at = time.monotonic() + RETRY_SECONDS
        self._rest = min(self._rest, executor.writer.rest, executor.evicting.rest)
        if decided.review_at is not None:
            self._rest = min(self._rest, decided.review_at - time.time())
