"""The API client against answers that a healthy API server does not give."""

import asyncio
import json
import time

import pytest
from aiohttp import test_utils, web
from kubernetes.aio import client

from reslice.kube.api import NODES, Api, ApiError
from reslice.kube.hosting import hosted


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


def test_a_frozen_watch_is_given_up(cluster, monkeypatch):
    monkeypatch.setattr("reslice.kube.api._WATCH_SILENCE_SECONDS", 0.05)

    async def main():
        async with cluster.serving(), hosted(None) as host, asyncio.timeout(30):
            with pytest.raises(ApiError) as caught:
                await anext(host.api.watch("/api/v1/things", "0"))
            assert caught.value.status == 0

    asyncio.run(main())
