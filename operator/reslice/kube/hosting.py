"""Runs a loop under kopf, which supplies signals and a few watches, and answers its probes."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import kopf
from aiohttp import web
from kubernetes.aio import client

from reslice.kube.api import REQUEST_SECONDS, Api
from reslice.kube.credentials import Token, load_configuration
from reslice.kube.listening import listening
from reslice.kube.waking import STALL_SECONDS, Pulse
from reslice.model.backoff import RECONNECTING

Resource = tuple[str, str, str]
"""Group, version and plural."""

_log = logging.getLogger(__name__)


class Host:
    def __init__(self, connection: client.ApiClient, probe_address: str | None) -> None:
        self._token = Token(connection.configuration)
        self.api = Api(connection, self._token)
        self.pulse = Pulse()
        self._configuration = connection.configuration
        self._probe_address = probe_address
        self._probe_failure: str | None = None
        self._logins = 0
        self._header: str | None = None

    async def run(
        self,
        loop: Callable[[], Coroutine[Any, Any, None]],
        wake: Callable[[], None],
        watches: Mapping[Resource, str],
        namespace: str | None = None,
        prepare: Callable[[kopf.OperatorRegistry, kopf.OperatorSettings], None] = lambda *_: None,
    ) -> bool:
        """Run `loop` until a signal, or return True if it ends by itself.

        `watches` maps resources to field selectors. Their events only call `wake`: kopf misses
        deletions during a gap, so the loop lists again. `prepare` may add handlers.

        kopf raises if a watched resource is removed, or if a watch sends an error other than 410,
        as an API server without its watch cache does when etcd has no leader.
        """
        registry, stop = kopf.OperatorRegistry(), asyncio.Event()
        self._logins = 0
        task = asyncio.create_task(loop())
        task.add_done_callback(lambda _: stop.set())

        # Only on.event, and returning nothing: every other handler makes kopf write.
        async def on_event(**_: Any) -> None:
            wake()

        # After its cleanup handlers, kopf waits five seconds for tasks that still run.
        async def on_cleanup(**_: Any) -> None:
            task.cancel()
            await asyncio.wait([task])

        for resource in watches:
            kopf.on.event(*resource, registry=registry)(on_event)
        kopf.on.cleanup(registry=registry)(on_cleanup)
        kopf.on.login(registry=registry)(self._login)
        settings = _settings(watches)
        prepare(registry, settings)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(on_cleanup)  # Also if kopf never starts.
            # After the loop's first step, in which it may name an obstacle. kopf's own probe
            # listens on one IP family only, and logs two tracebacks for each failure.
            if self._probe_address:
                await stack.enter_async_context(
                    listening(self._probe_address, "/healthz", self._probe)
                )
            await kopf.operator(
                registry=registry,
                settings=settings,
                standalone=True,
                clusterwide=namespace is None,
                namespaces=[namespace] if namespace else [],
                stop_flag=stop,
            )
        if task.done() and not task.cancelled():
            task.result()
            return True
        return False

    async def _login(self, **_: Any) -> kopf.ConnectionInfo:
        """kopf's own login prefers the pod's account to KUBECONFIG: maybe another cluster."""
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

    async def _probe(self, _: web.Request) -> web.Response:
        cause, level = self.pulse.obstacle, logging.INFO  # An ordinary start has one too.
        if not cause and self.pulse.stalled:
            cause, level = f"the loop has made no pass in {STALL_SECONDS} s", logging.ERROR
        if cause and cause != self._probe_failure:
            _log.log(level, "The probe fails: %s", cause)
        self._probe_failure = cause
        status = HTTPStatus.INTERNAL_SERVER_ERROR if cause else HTTPStatus.OK
        return web.json_response({"loop": cause or "running"}, status=status)


@contextlib.asynccontextmanager
async def hosted(probe_address: str | None) -> AsyncIterator[Host]:
    async with client.ApiClient(await load_configuration()) as connection:
        # The API server takes from this the name that managedFields and its audit log show.
        connection.user_agent = "reslice"
        yield Host(connection, probe_address)


def _proxy_in_environment(server: str) -> str | None:
    """The one that the client takes.

    With `trust_env`, aiohttp would look in a thread for each request. If kopf closes the session
    meanwhile, as it does when a token is refused, the request fails in a way that ends kopf.
    """
    url = urlsplit(server)
    return None if proxy_bypass(url.hostname or "") else getproxies().get(url.scheme)


def _settings(watches: Mapping[Resource, str]) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True
    settings.posting.enabled = False
    settings.watching.chunk_size = 500
    settings.queueing.idle_timeout = 0.1
    settings.networking.request_timeout = REQUEST_SECONDS
    # By default kopf ends the process during a long outage, and the device plugin with it.
    settings.networking.error_backoffs = RECONNECTING
    for resource, selector in watches.items():
        if selector:
            settings.watching.field_selectors[resource] = selector
    return settings
