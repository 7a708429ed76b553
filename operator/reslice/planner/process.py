"""The planner as a process: its Lease, its probe, its metrics, and the watches on its settings."""

import asyncio
import logging
from collections.abc import Container
from http import HTTPStatus

from reslice.kube.api import GEOMETRIES_ONLY, POLICIES, Api, ApiError
from reslice.kube.hosting import Host, hosted
from reslice.kube.lease import Lease
from reslice.kube.metrics import serve
from reslice.model.names import (
    GROUP,
    NAMESPACE,
    PLANNER_LEASE,
    POLICY_PLURAL,
    SCHEDULER_NAMES,
    VERSION,
)
from reslice.planner.loop import Planner
from reslice.planner.metrics import PlannerMetrics
from reslice.planner.writer import RETRY_SECONDS

_WATCHES = {(GROUP, VERSION, POLICY_PLURAL): "", ("", "v1", "configmaps"): GEOMETRIES_ONLY}

_log = logging.getLogger(__name__)


async def run_planner(
    *,
    identity: str,
    nominate: bool,
    probe_address: str | None,
    metrics_address: str | None = None,
    scheduler_names: Container[str] = SCHEDULER_NAMES,
) -> None:
    metrics = PlannerMetrics()
    serving = (
        asyncio.create_task(serve(metrics_address, metrics.render)) if metrics_address else None
    )
    try:
        await _run(identity, nominate, probe_address, metrics, scheduler_names)
    finally:
        if serving:
            serving.cancel()


async def _run(
    identity: str,
    nominate: bool,
    probe_address: str | None,
    metrics: PlannerMetrics,
    scheduler_names: Container[str],
) -> None:
    async with hosted(probe_address) as host:
        if not await _wait_for_crd(host):
            return
        lease = Lease(host.api, PLANNER_LEASE, identity, host.pulse)
        planner = Planner(host.api, host.pulse, nominate, lease.term, metrics, scheduler_names)

        async def run() -> None:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(lease.run(planner.wake))
                await planner.run()

        try:
            await host.run(run, planner.settings_changed, _WATCHES, NAMESPACE)
        finally:
            await lease.release()


async def _wait_for_crd(host: Host) -> bool:
    """Returns False on a signal.

    kopf looks for a resource once, and would never watch one that is installed later. So until
    then another kopf, which watches nothing, answers the probes.
    """

    async def wait() -> None:
        while not await _has_crd(host.api):
            host.pulse.beat()
            await asyncio.sleep(RETRY_SECONDS)

    return await _has_crd(host.api) or await host.run(wait, lambda: None, {})


async def _has_crd(api: Api) -> bool:
    try:
        await api.get(POLICIES, limit=1)
    except ApiError as error:
        hint = "; apply crds/" if error.status == HTTPStatus.NOT_FOUND else ""
        _log.warning("Cannot list PartitionPolicies: %s%s", error, hint)
        return False
    return True
