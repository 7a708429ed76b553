"""Runs a process's handlers under kopf, and does what all three `handlers.py` have in common.

Of kopf's handlers for objects, register only `on.event`, and return nothing from it: every other
one makes kopf write an annotation, a status or a finalizer.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Collection, Coroutine, Iterator
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import kopf
from aiohttp import web
from kopf._cogs.clients import scanning, watching
from kubernetes.aio import client

from reslice.kube.api import REQUEST_SECONDS, Api
from reslice.kube.informer import STEADY_SECONDS
from reslice.kube.kubeconfig import Token, load_configuration
from reslice.kube.serving import listening
from reslice.kube.timing import Liveness, Retry
from reslice.model.backoff import RECONNECTING

_log = logging.getLogger(__name__)


class Host:
    """A process's connection to the cluster, its background tasks and its probe."""

    def __init__(self, connection: client.ApiClient, probe_address: str | None) -> None:
        self._token = Token(connection.configuration)
        self.api = Api(connection, self._token)
        self.liveness = Liveness()
        self._configuration = connection.configuration
        self._probe_address = probe_address
        self._probe_failure: str | None = None
        self._logins = 0
        self._header: str | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._task_ended = asyncio.Event()

    async def run(
        self, registry: kopf.OperatorRegistry, memo: object, namespace: str | None = None
    ) -> None:
        """Run kopf until a signal comes, or a started task ends. Raises what that task raised.

        Each handler gets `memo`. With `namespace`, kopf watches namespaced resources only there.
        """
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.stop)  # kopf skips its cleanup if startup was cut short.
            stack.enter_context(_outliving_api_errors())
            if self._probe_address:
                await stack.enter_async_context(
                    _serving_probes(self._probe_address, registry, memo)
                )
            await kopf.operator(
                registry=registry,
                memo=memo,
                settings=_settings(),
                standalone=True,
                clusterwide=namespace is None,
                namespaces=[namespace] if namespace else [],
                stop_flag=self._task_ended,
            )
        for task in self._tasks:
            if not task.cancelled():
                task.result()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        """For `on.startup`: run `work` in the background. Its end ends the process."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._task_ended.set())
        self._tasks.append(task)

    async def stop(self) -> None:
        """For `on.cleanup`: cancel what was started. kopf would first wait five seconds for it."""
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def login(self) -> kopf.ConnectionInfo:
        """For `on.login`. kopf's own login would prefer a pod's account to KUBECONFIG."""
        configuration = self._configuration
        if self._logins and not await self._token.reload(self._header):
            await asyncio.sleep(1)
        header = self._header = await self._token.header()
        self._logins += 1
        return kopf.ConnectionInfo(
            # kopf ends the process if it gets the very credentials that were refused before.
            priority=self._logins,
            server=configuration.host,
            ca_path=configuration.ssl_ca_cert,
            insecure=not configuration.verify_ssl,
            token=header.split()[-1] if header else None,
            certificate_path=configuration.cert_file,
            private_key_path=configuration.key_file,
            proxy_url=configuration.proxy or _proxy_in_environment(configuration.host),
        )

    def check_loop(self) -> str:
        """For `on.probe`. Raises if the loop has not started, cannot start, or hangs."""
        cause, logged = self.liveness.failure, self._probe_failure
        self._probe_failure = cause
        if not cause:
            return "running"
        if cause != logged:
            # An ordinary start has an obstacle too.
            hangs = self.liveness.stalled and not self.liveness.obstacle
            _log.log(logging.ERROR if hangs else logging.INFO, "The probe fails: %s", cause)
        raise kopf.PermanentError(cause)


@contextlib.asynccontextmanager
async def hosted(probe_address: str | None) -> AsyncIterator[Host]:
    async with client.ApiClient(await load_configuration()) as connection:
        # The API server takes from this the name that managedFields and its audit log show.
        connection.user_agent = "reslice"
        yield Host(connection, probe_address)


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True
    settings.posting.enabled = False
    settings.watching.chunk_size = 500
    settings.queueing.idle_timeout = 0.1
    settings.networking.request_timeout = REQUEST_SECONDS
    # By default kopf ends the process during a long outage, and the device plugin with it.
    settings.networking.error_backoffs = RECONNECTING
    return settings


def _serving_probes(
    address: str, registry: kopf.OperatorRegistry, memo: object
) -> contextlib.AbstractAsyncContextManager[None]:
    """Answers /healthz from the `on.probe` handlers, in place of kopf's own server.

    That one listens on one IP family, opens only after `on.startup`, repeats a good answer for ten
    seconds, and logs two tracebacks for each bad one.
    """
    probes: list[Any] = [
        handler
        for handler in registry._activities.get_all_handlers()
        if handler.activity == "probe"
    ]

    async def answer(_: web.Request) -> web.Response:
        results, status = {}, HTTPStatus.OK
        for probe in probes:
            try:
                results[probe.id] = await probe.fn(memo=memo)
            except kopf.PermanentError as error:
                results[probe.id], status = str(error), HTTPStatus.INTERNAL_SERVER_ERROR
        return web.json_response(results, status=status)

    return listening(address, "/healthz", answer)


@contextlib.contextmanager
def _outliving_api_errors() -> Iterator[None]:
    """Makes kopf try its discovery and its watches again, whatever has gone wrong with them.

    kopf retries a request that is refused or gets no answer. But it ends the process if a watch
    sends an error other than 410, as when etcd has no leader; if a watched CRD is removed; or if
    a proxy cuts an answer short. It has no setting for these.
    """
    scan_resources, infinite_watch = scanning.scan_resources, watching.infinite_watch

    async def scan(**arguments: Any) -> Collection[kopf.Resource]:
        retry = Retry(RECONNECTING)
        while True:
            try:
                return await scan_resources(**arguments)
            except Exception as error:
                _log.warning("Cannot discover the API's resources: %r", error)
            await asyncio.sleep(retry.fail())

    async def watch(**arguments: Any) -> AsyncIterator[Any]:
        retry = Retry(RECONNECTING)
        while True:
            began = time.monotonic()
            try:
                async for event in infinite_watch(**arguments):
                    yield event
            except Exception as error:
                _log.warning("Cannot watch %s: %r", arguments["resource"].plural, error)
            if time.monotonic() - began >= STEADY_SECONDS:
                retry.reset()
            await asyncio.sleep(retry.fail())

    scanning.scan_resources, watching.infinite_watch = scan, watch
    try:
        yield
    finally:
        scanning.scan_resources, watching.infinite_watch = scan_resources, infinite_watch


def _proxy_in_environment(server: str) -> str | None:
    """The proxy that the client takes.

    With `trust_env`, aiohttp would look in a thread for each request. If kopf closes the session
    meanwhile, as it does when a token is refused, the request fails in a way that ends kopf.
    """
    url = urlsplit(server)
    return None if proxy_bypass(url.hostname or "") else getproxies().get(url.scheme)
