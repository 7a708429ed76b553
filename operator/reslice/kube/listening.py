"""The HTTP server of the probes and the metrics."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler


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
