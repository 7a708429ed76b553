"""Requests that a server never answers."""

import asyncio
import time

import pytest
from kubernetes.aio import client

from reslice.kube.api import NODES, Api, ApiError


def against_a_silent_server(scenario):
    async def main():
        asked = asyncio.Event()

        async def listen(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            asked.set()
            await reader.read()
            writer.close()

        async with await asyncio.start_server(listen, "127.0.0.1", 0) as server:
            host = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            async with client.ApiClient(client.Configuration(host)) as connection:
                await scenario(Api(connection), asked)

    asyncio.run(main())


def test_a_request_ends_with_its_time():
    async def scenario(api, _):
        with pytest.raises(ApiError, match="timed out"):
            await api.limited(lambda: 0.05).get(NODES)

    against_a_silent_server(scenario)


def test_a_task_that_is_cancelled_just_as_its_request_times_out_is_cancelled():
    """A planner that thaws after its term does both at once, and would never lead again."""

    async def scenario(api, asked):
        request = asyncio.create_task(api.limited(lambda: 2).get(NODES))
        await asked.wait()
        asyncio.get_running_loop().call_later(2, request.cancel)
        time.sleep(2)  # noqa: ASYNC251 (the freeze)

        await asyncio.wait([request])

        assert request.cancelled()

    against_a_silent_server(scenario)
