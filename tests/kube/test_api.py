"""The API client against answers that a healthy API server does not give."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import test_utils, web
from kubernetes.aio import client, config

from reslice.kube.api import Api, ApiError
from reslice.kube.credentials import NoCredentialsError, load_configuration


@contextlib.asynccontextmanager
async def connected(kubeconfig):
    """An Api on a real control plane. The other API tests share these helpers."""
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


def ask(question, **answer):
    async def respond(_):
        return web.Response(**answer)

    async def main():
        async with (
            test_utils.RawTestServer(respond) as server,
            client.ApiClient(client.Configuration(f"http://127.0.0.1:{server.port}")) as connection,
        ):
            return await question(Api(connection))

    return asyncio.run(main())


async def watch(api):
    return [event async for event in api.watch("/things", "1")]


@pytest.mark.parametrize(
    ("status", "kind", "text", "expected"),
    [
        (403, "application/json", b'{"message": "no"}', (403, "no")),
        (502, "text/html", b"<h1>Bad\n\xff</h1>", (502, "<h1>Bad \ufffd</h1>")),
        (503, "application/json", b'{"error": "busy"}', (503, '{"error": "busy"}')),
        (503, "application/json", b"[]", (503, "[]")),
    ],
)
def test_a_refusal_by_the_server_or_a_proxy_is_an_api_error(status, kind, text, expected):
    with pytest.raises(ApiError) as caught:
        ask(lambda api: api.get("/things"), status=status, body=text, content_type=kind)
    assert (caught.value.status, str(caught.value)) == expected


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), ("86400", 30), ("-1", 0), ("Fri, 01 Jan 2027 00:00:00 GMT", 0), (None, 0)],
)
def test_the_pause_that_a_busy_server_asks_for_is_bounded(header, seconds):
    with pytest.raises(ApiError) as caught:
        ask(lambda api: api.get("/things"), status=429, headers=header and {"Retry-After": header})
    assert caught.value.retry_after == seconds


def test_deleting_what_is_gone_succeeds_but_a_refusal_does_not():
    ask(lambda api: api.delete("/things/a"), status=404)
    with pytest.raises(ApiError):
        ask(lambda api: api.delete("/things/a"), status=403)


def test_an_expired_watch_is_an_api_error():
    event = {"type": "ERROR", "object": {"code": 410, "message": "too old"}}
    with pytest.raises(ApiError, match="too old") as caught:
        ask(watch, text=json.dumps(event) + "\n")
    assert caught.value.status == 410


def test_a_watch_that_breaks_off_within_an_event_counts_as_no_answer():
    with pytest.raises(ApiError) as caught:
        ask(watch, text='{"type": "ADDED", "object": {}}\n{"type": "MODI')
    assert caught.value.status == 0


def test_a_kubeconfig_that_is_missing_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setattr(
        config.kube_config, "KUBE_CONFIG_DEFAULT_LOCATION", str(tmp_path / "absent")
    )
    with pytest.raises(NoCredentialsError, match="set KUBECONFIG"):
        asyncio.run(load_configuration())
