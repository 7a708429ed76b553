"""The HTTP server of the probes and the metrics, and what the processes' metrics share."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

RETRY_SECONDS = 2
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"

_log = logging.getLogger(__name__)
_Family = TypeVar("_Family", CounterMetricFamily, GaugeMetricFamily)


def labelled(
    kind: type[_Family], name: str, text: str, label: str, values: Mapping[str, float]
) -> _Family:
    family = kind(name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family


def zeros(keys: Iterable[str]) -> dict[str, int]:
    """A counter that first appears at 1 has no rate, and a gauge that is absent is not 0."""
    return dict.fromkeys(keys, 0)


def host_and_port(address: str) -> tuple[str | None, int]:
    """Splits HOST:PORT. For the host None, asyncio listens on each IP family of the kernel."""
    host, _, port = address.rpartition(":")
    return host.strip("[]") or None, int(port)


@contextlib.asynccontextmanager
async def listening(address: str, path: str, handler: Handler) -> AsyncIterator[None]:
    """Answers GET requests for `path`. Raises OSError if the address cannot be had."""
    application = web.Application()
    application.router.add_get(path, handler)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *host_and_port(address)).start()
        except UnicodeError as error:
            raise OSError(f"{address} has no valid host name: {error}") from None
        yield
    finally:
        await runner.cleanup()


async def serve_metrics(address: str, render: Callable[[], Awaitable[bytes]]) -> None:
    """Keeps trying: the process that this one takes over from may still hold the port."""

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=await render(), headers={"Content-Type": _TEXT_FORMAT})

    told = False
    while True:
        try:
            async with listening(address, "/metrics", metrics):
                _log.info("Serving metrics on %s", address)
                await asyncio.Event().wait()
        except OSError as error:
            if not told:
                _log.warning("Cannot serve metrics on %s, and will keep trying: %s", address, error)
            told = True
        await asyncio.sleep(RETRY_SECONDS)
