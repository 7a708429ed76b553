"""The webhook as a process: kopf's admission server, and the tasks that feed it."""

import asyncio
import gc
import logging
import math
import tempfile
from collections.abc import AsyncIterator, Container, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import kopf

from reslice.kube.hosting import Host, hosted
from reslice.kube.listening import host_and_port
from reslice.model.names import SCHEDULER_NAMES
from reslice.model.records import Json
from reslice.planning.sizing.refusals import ImpossibleError
from reslice.webhook.cluster import Cluster
from reslice.webhook.heartbeat import Heartbeat
from reslice.webhook.release import release_while_given_up
from reslice.webhook.tls import Identity, follow_files, issue_own
from reslice.webhook.translation import Admitted, admit, readmit

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    address: str
    probe_address: str | None
    certificate_dir: Path | None
    certificate_seconds: float
    stale_seconds: float
    assumed_models: Sequence[str]
    memory_factor: int
    scheduler_names: Container[str] = SCHEDULER_NAMES


async def run_webhook(options: Options) -> None:
    logging.getLogger("kopf.objects").disabled = True  # It takes a refusal for a failure.
    async with hosted(options.probe_address) as host:
        with tempfile.TemporaryDirectory(prefix="reslice-") as folder:
            webhook = Webhook(host, Identity(Path(folder)), options)
            await host.run(webhook.run, lambda: None, {}, prepare=webhook.register)


class Webhook:
    def __init__(self, host: Host, identity: Identity, options: Options) -> None:
        self._host = host
        self._identity = identity
        self._options = options
        self._cluster = Cluster(host.api, options.assumed_models)
        self._heartbeat = Heartbeat(options.stale_seconds)
        self._has_read_lease = asyncio.Event()

    def register(self, registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings) -> None:
        settings.admission.server = self._serve
        kopf.on.mutate("", "v1", "pods", id="pods", registry=registry)(self._review)

    async def run(self) -> None:
        api, options = self._host.api, self._options
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._cluster.run())
            tasks.create_task(self._heartbeat.run(api, self._has_read_lease.set))
            tasks.create_task(release_while_given_up(api, self._heartbeat))
            if options.certificate_dir:
                tasks.create_task(follow_files(self._identity, options.certificate_dir))
            else:
                lifetime = timedelta(seconds=options.certificate_seconds)
                tasks.create_task(issue_own(self._identity, api, lifetime))
            while True:
                self._host.pulse.beat()
                await asyncio.sleep(10)

    async def _serve(self, fn: kopf.WebhookFn) -> AsyncIterator[kopf.WebhookClientConfig]:
        """Until the port opens, pods pass unchanged. Half a cache would refuse good ones."""
        for ready in (self._cluster.synced, self._identity.loaded, self._has_read_lease):
            await ready.wait()
        gc.freeze()  # A full collection of all that was read would stall a request.
        host, port = host_and_port(self._options.address)
        async with kopf.WebhookServer(
            addr=host,
            port=port,
            context=self._identity.context,
            certfile=self._identity.file,
            pkeyfile=self._identity.file,
            file_check_interval=math.inf,  # kopf would close the port to load a new certificate.
        ) as server:
            async for config in server(_without_uid(fn)):
                _log.info("Listening on %s", self._options.address)
                yield config

    async def _review(
        self, body: kopf.Body, patch: kopf.Patch, warnings: list[str], **cause: Any
    ) -> None:
        pod, old = dict(body), cause.get("old")
        name = _name_of(pod)
        try:
            admitted = await self._admitted(pod, old and dict(old))
            decisions = "; ".join(admitted.decisions)
        except ImpossibleError as error:
            _log.info("Refused pod %s: %s", name, error, extra={"pod": name, "reason": "Refused"})
            raise kopf.AdmissionError(str(error), code=422) from None
        except Exception:
            # kopf would refuse the pod.
            _log.exception("Admitting pod %s unchanged", name, extra={"pod": name})
            return
        warnings += admitted.warnings
        if admitted.pod != pod:
            patch.fns.append(lambda stored: stored.update(admitted.pod))  # type: ignore[typeddict-item]
            if decisions and not old and not cause.get("dryrun"):
                fields = {"pod": name, "reason": "Admitted"}
                _log.info("Admitted pod %s: %s", name, decisions, extra=fields)

    async def _admitted(self, pod: Json, stored: Json | None) -> Admitted:
        if stored:
            return readmit(pod, stored)
        catalogue = await self._cluster.catalogue()
        may_gate, options = not self._heartbeat.is_stale, self._options
        return admit(pod, catalogue, may_gate, options.memory_factor, options.scheduler_names)


def _without_uid(fn: kopf.WebhookFn) -> kopf.WebhookFn:
    """kopf would keep a memo under each updated pod's UID for good: it sees no deletions."""

    async def review(request: Any, **details: Any) -> Any:
        request.get("request", {}).get("object", {}).get("metadata", {}).pop("uid", None)
        return await fn(request, **details)

    return review


def _name_of(pod: Json) -> str:
    metadata = pod.get("metadata") or {}
    return f"{metadata.get('namespace')}/{metadata.get('name') or metadata.get('generateName')}"
