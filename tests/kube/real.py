"""Helpers for tests in real time, on a real control plane or a server on loopback."""

import asyncio
import contextlib

import aiohttp
from kubernetes.aio import client, config

from reslice.kube.api import Api


@contextlib.asynccontextmanager
async def connected(kubeconfig):
    """An Api on a real control plane."""
    configuration = client.Configuration()
    await config.load_kube_config(str(kubeconfig), client_configuration=configuration)
    async with client.ApiClient(configuration) as connection:
        yield Api(connection)


@contextlib.asynccontextmanager
async def running(work):
    """Yield `until(condition)`, which raises whatever ends the background work."""
    task = asyncio.create_task(work())

    async def until(condition):
        async with asyncio.timeout(30):
            while not (result := condition()):
                assert not task.done(), task.result()
                await asyncio.sleep(0.01)
        return result

    try:
        yield until
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def probe(address):
    async with aiohttp.ClientSession() as session, asyncio.timeout(30):
        while True:
            with contextlib.suppress(aiohttp.ClientConnectionError):
                async with session.get(f"http://{address}/healthz") as response:
                    return response.status
            await asyncio.sleep(0.02)
