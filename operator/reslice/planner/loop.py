"""The planner's loop: snapshot, plan, write, tell."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Mapping
from dataclasses import replace
from http import HTTPStatus

from reslice.kube.api import (
    CLAIMS,
    NAMESPACES,
    NODES,
    PODS,
    POLICIES,
    UNFINISHED,
    VOLUMES,
    Api,
    ApiError,
)
from reslice.kube.events import Announcer
from reslice.kube.hosting import hosted
from reslice.kube.mirror import Mirror
from reslice.kube.waking import Pulse, sleep_until_set
from reslice.model.annotations import Spec, encode_layout, is_tampered
from reslice.model.names import GROUP, NAMESPACE, POLICY_PLURAL, VERSION
from reslice.model.nodes import Node, parse_node
from reslice.model.pods import Pod, parse_pod
from reslice.model.policies import Condition
from reslice.model.records import Json
from reslice.model.storage import parse_claim, parse_namespace, parse_volume
from reslice.planner.notices import geometry_notice, notices
from reslice.planner.settings import CONFIGMAP_SELECTOR, Settings, read_settings
from reslice.planner.writes import write_nomination, write_policy_status, write_spec
from reslice.planning.conditions import geometry_condition, policy_statuses, unreadable_status
from reslice.planning.nominations import nominations
from reslice.planning.plan import Memory, plan
from reslice.planning.snapshot import Plan, Setback, Snapshot

RELIST_SECONDS = 30
"""kopf does not report a policy or ConfigMap that was deleted while its watch was broken."""
RETRY_SECONDS = 1
CONFLICT_SECONDS = 0.05

_log = logging.getLogger(__name__)


async def run_planner(*, nominate: bool, probe_address: str | None) -> None:
    async with hosted(probe_address) as host:
        await _wait_for_crd(host.api)
        planner = Planner(host.api, host.pulse, nominate)
        watches = {
            (GROUP, VERSION, POLICY_PLURAL): "",
            ("", "v1", "configmaps"): CONFIGMAP_SELECTOR,
        }
        await host.run(planner.run, planner.settings_changed, watches, NAMESPACE)


async def _wait_for_crd(api: Api) -> None:
    """kopf looks for a resource once, and would never watch one that is installed later."""
    while True:
        try:
            await api.get(POLICIES, limit=1)
            return
        except ApiError as error:
            hint = "; apply crds/" if error.status == HTTPStatus.NOT_FOUND else ""
            _log.warning("Cannot list PartitionPolicies: %s%s", error, hint)
            await asyncio.sleep(RETRY_SECONDS)


def _relevant_pod(raw: Json) -> Pod | None:
    pod = parse_pod(raw)
    return pod if pod.node or pod.waits_for_slices else None


def _checked_node(raw: Json) -> Node:
    node = parse_node(raw)
    if is_tampered(node.annotations) and not node.status.error:
        cause = "its status annotations were edited, and its agent has not yet put them right"
        return replace(node, status=replace(node.status, error=cause))
    return node


def _has_news(decided: Plan) -> bool:
    """A carve can be over by the next plan, and its pod would never get its Event."""
    return any(p.carving and p.node in decided.specs for p in decided.placements)


class Planner:
    def __init__(self, api: Api, pulse: Pulse, nominate: bool) -> None:
        self._api = api
        self._pulse = pulse
        self._nominate = nominate
        self._changed = asyncio.Event()
        self._nodes = Mirror(api, NODES, _checked_node, self._changed.set)
        self._namespaces = Mirror(api, NAMESPACES, parse_namespace, self._changed.set)
        self._claims = Mirror(api, CLAIMS, parse_claim, self._changed.set)
        self._volumes = Mirror(api, VOLUMES, parse_volume, self._changed.set)
        self._pods = Mirror(api, PODS, _relevant_pod, self._changed.set, fieldSelector=UNFINISHED)
        self._mirrors = self._nodes, self._pods, self._namespaces, self._claims, self._volumes
        self._memory = Memory()
        self._announcer = Announcer(api)
        self._settings = Settings()
        self._relist_at = 0.0
        self._tell_at = 0.0
        self._setbacks: Mapping[str, Setback] = {}
        self._rest = 0.0

    def settings_changed(self) -> None:
        self._relist_at = 0
        self._changed.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._announcer.run())
            for mirror in self._mirrors:
                tasks.create_task(mirror.run())
            while True:
                # Whatever happens during a pass is folded into the next one.
                self._changed.clear()
                self._rest = RELIST_SECONDS
                if await self._refresh_settings() and all(m.synced for m in self._mirrors):
                    await self._pass()
                    self._pulse.beat()
                await sleep_until_set(self._changed, self._rest)

    async def _refresh_settings(self) -> bool:
        if time.monotonic() < self._relist_at:
            return True
        self._relist_at = time.monotonic() + RELIST_SECONDS
        try:
            self._settings = await read_settings(self._api, self._settings)
        except ApiError as error:
            _log.warning("Cannot read the policies and the ConfigMap: %s", error)
            self._relist_at, self._rest = 0, RETRY_SECONDS
            return False
        return True

    async def _pass(self) -> None:
        snapshot = Snapshot(
            now=time.time(),
            nodes=self._nodes.values(),
            pods=self._pods.values(),
            policies=self._settings.policies,
            table=self._settings.geometries.table,
            setbacks=self._setbacks,
            namespaces=self._namespaces.values(),
            claims=self._claims.values(),
            volumes=self._volumes.values(),
        )
        decided = await asyncio.to_thread(plan, snapshot, self._memory)
        self._setbacks = decided.setbacks
        unwritten = await self._write_specs(snapshot, decided)
        await self._write_nominations(snapshot, decided, unwritten)
        if decided.review_at is not None:
            self._rest = min(self._rest, decided.review_at - time.time())
        # In a large cluster, the telling takes longer than the plan. A waiting change goes first.
        if not self._changed.is_set() or time.monotonic() >= self._tell_at or _has_news(decided):
            await self._tell(snapshot, decided, unwritten)

    async def _tell(self, snapshot: Snapshot, decided: Plan, unwritten: set[str]) -> None:
        geometries = self._settings.geometries
        geometry = geometry_condition(snapshot, geometries.error)
        about_table = (
            [geometry_notice(geometries.configmap, geometry)] if geometries.configmap else []
        )
        self._announcer.announce([*notices(snapshot, decided, unwritten), *about_table])
        await self._write_statuses(snapshot, decided, geometry)
        self._tell_at = time.monotonic() + RETRY_SECONDS

    async def _write_specs(self, snapshot: Snapshot, decided: Plan) -> set[str]:
        """Returns the nodes that could not be written."""

        async def write(node: Node, spec: Spec) -> str | None:
            answer = await self._attempt(f"node {node.name}", write_spec(self._api, node, spec))
            if answer is None:
                return node.name
            self._nodes.update(answer)
            for gpu, layout in spec.layouts.items():
                if layout != node.spec.layouts.get(gpu):
                    _log.info(
                        "Plan %s, %s GPU %d: [%s]", spec.plan, node.name, gpu, encode_layout(layout)
                    )
            return None

        writes = (
            write(n, decided.specs[n.name]) for n in snapshot.nodes if n.name in decided.specs
        )
        return {name for name in await asyncio.gather(*writes) if name}

    async def _write_nominations(
        self, snapshot: Snapshot, decided: Plan, unwritten: set[str]
    ) -> None:
        writes = (
            self._attempt(f"pod {pod.key}", write_nomination(self._api, pod, nomination))
            for pod, nomination in nominations(snapshot.pods, decided, self._nominate)
            if nomination.node not in unwritten
        )
        for answer in filter(None, await asyncio.gather(*writes)):
            self._pods.update(answer)

    async def _write_statuses(self, snapshot: Snapshot, decided: Plan, geometry: Condition) -> None:
        stored = self._settings.stored
        statuses = policy_statuses(snapshot, decided, geometry) | {
            name: unreadable_status(cause) for name, cause in self._settings.unreadable.items()
        }
        for name, status in statuses.items():
            write = write_policy_status(self._api, stored[name], status)
            if answer := await self._attempt(f"policy {name}", write):
                stored[name] = answer
            else:
                self._relist_at = 0

    async def _attempt(self, what: str, write: Awaitable[Json]) -> Json | None:
        """One object's failure must not hold up the others. The next pass decides afresh."""
        try:
            return await write
        except ApiError as error:
            outdated = error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
            if not outdated:
                _log.warning("Cannot write %s: %s", what, error)
            self._rest = min(self._rest, CONFLICT_SECONDS if outdated else RETRY_SECONDS)
            return None
