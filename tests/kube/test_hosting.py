"""Probes, logins and watches under the real kopf, against a small server on loopback."""

import asyncio
import itertools
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor

import kopf
import pytest

from reslice.kube import timing
from reslice.kube.hosting import hosted
from tests.kube.loopback import free_address
from tests.kube.real import probe, running
from tests.support.apiserver import Response


class BusyThread(ThreadPoolExecutor):
    """Of two requests that each need a thread, one is answered before the other is sent."""

    def __init__(self):
        super().__init__(1)

    def submit(self, *job):
        super().submit(time.sleep, 0.1)
        return super().submit(*job)


async def run(host, loop, on_thing=None):
    """The least that a `handlers.py` has."""
    registry = kopf.OperatorRegistry()

    @kopf.on.startup(registry=registry)
    async def start(**_):
        host.liveness.beat()
        host.start(loop())

    @kopf.on.login(registry=registry)
    async def login(**_):
        return await host.login()

    @kopf.on.probe(id="loop", registry=registry)
    async def check(**_):
        return host.check_loop()

    @kopf.on.cleanup(registry=registry)
    async def stop(**_):
        await host.stop()

    async def note(**_):
        on_thing()

    if on_thing:
        kopf.on.event("", "v1", "things", registry=registry)(note)
    await host.run(registry, None)


def test_kopf_outlives_a_token_that_is_replaced_only_some_time_after_it_was_refused(cluster):
    async def main():
        asyncio.get_running_loop().set_default_executor(BusyThread())
        async with cluster.serving(), hosted(None) as host:
            cluster.good, done = "new", asyncio.Event()
            async with running(lambda: run(host, done.wait, done.set)) as until:
                await until(lambda: len(cluster.seen) >= 2)
                cluster.issue("new")
                await until(lambda: ("/api/v1", "new") in cluster.seen)

    asyncio.run(main())


@pytest.fixture
def address():
    return free_address()


def test_the_probe_fails_when_the_loop_makes_no_pass(cluster, address, monkeypatch):
    monkeypatch.setattr(timing, "STALL_SECONDS", 0)

    async def main():
        async with cluster.serving(), hosted(address) as host:
            statuses = []

            async def loop():
                statuses.append(await probe(address))

            await run(host, loop)
            assert statuses == [500]

    asyncio.run(main())


def test_the_probe_fails_until_an_obstacle_to_starting_is_gone(cluster, address):
    async def main():
        async with cluster.serving(), hosted(address) as host:
            host.liveness.obstacle, statuses = "no driver", []

            async def loop():
                statuses.append(await probe(address))
                host.liveness.obstacle = None
                statuses.append(await probe(address))

            await run(host, loop)
            assert statuses == [500, 200]

    asyncio.run(main())


@pytest.mark.parametrize(("obstacle", "level"), [("no driver", "INFO"), (None, "ERROR")])
def test_a_probe_that_keeps_failing_logs_one_line(
    cluster, address, caplog, monkeypatch, obstacle, level
):
    monkeypatch.setattr(timing, "STALL_SECONDS", 0)
    caplog.set_level(logging.INFO, "reslice")

    async def main():
        async with cluster.serving(), hosted(address) as host:

            async def loop():
                host.liveness.obstacle = obstacle
                assert [await probe(address) for _ in range(5)] == [500] * 5

            await run(host, loop)

    asyncio.run(main())
    (line,) = caplog.records
    assert (line.levelname, line.exc_info) == (level, None)
    assert (obstacle or "no pass") in line.message


def test_a_probe_address_that_is_taken_ends_the_process_and_its_tasks(cluster):
    async def main():
        async with cluster.serving(), hosted(cluster.url.removeprefix("http://")) as host:
            ended = asyncio.Event()

            async def loop():
                try:
                    await asyncio.Event().wait()
                finally:
                    ended.set()

            host.start(loop())
            await asyncio.sleep(0)
            with pytest.raises(OSError, match="address already in use"):
                await run(host, loop)
            assert ended.is_set()

    asyncio.run(main())


def test_an_error_in_a_started_task_ends_the_process(cluster):
    async def loop():
        raise OSError("no socket")

    async def main():
        async with cluster.serving(), hosted(None) as host:
            await run(host, loop)

    with pytest.raises(OSError, match="no socket"):
        asyncio.run(main())


@pytest.fixture
def watchable(cluster):
    cluster.server.create("things", {"metadata": {"name": "one"}})


def test_kopf_retries_a_refused_watch_ever_later_and_lists_no_more(cluster, watchable):
    async def main():
        times, done = [], asyncio.Event()

        def refuse(request):
            if "watch" not in request.query:
                return None
            times.append(time.monotonic())
            if len(times) == 4:
                done.set()
            return 429 if len(times) % 2 else 503

        cluster.server.meddle = refuse
        async with cluster.serving(), hosted(None) as host, asyncio.timeout(60):
            await run(host, done.wait, lambda: None)
        pauses = [b - a for a, b in itertools.pairwise(times)]
        assert all(pause >= least for pause, least in zip(pauses, (1, 2, 4), strict=True))
        things = [request for request in cluster.requests if request.path.endswith("things")]
        assert sum("watch" not in request.query for request in things) == 1

    asyncio.run(main())


@pytest.mark.parametrize(
    ("status", "text"),
    [
        (200, '{"type": "ERROR", "object": {"code": 500}}\n'),
        (200, '{"type": "ADD'),
        (404, "{}"),
        (400, "{}"),
    ],
    ids=["etcd has no leader", "cut short", "CRD removed", "bad request"],
)
def test_kopf_outlives_any_error_in_a_watch_and_hears_the_next_change(
    cluster, watchable, status, text
):
    async def chunks():
        yield text.encode()

    async def main():
        answers, heard = [Response(status, chunks=chunks())], []
        cluster.server.meddle = lambda r: answers.pop() if answers and "watch" in r.query else None
        async with (
            cluster.serving(),
            hosted(None) as host,
            running(lambda: run(host, asyncio.Event().wait, lambda: heard.append(1))) as until,
        ):
            await until(lambda: len(heard) == 2)  # Once from each list.
            cluster.server.patch("things", "one", {"spec": {"size": 2}})
            await until(lambda: len(heard) == 3)

    asyncio.run(main())


def test_kopf_outlives_a_garbled_answer_to_its_discovery(cluster, watchable, caplog):
    async def main():
        cluster.garbled, heard = {"/api"}, []
        async with (
            cluster.serving(),
            hosted(None) as host,
            running(lambda: run(host, asyncio.Event().wait, lambda: heard.append(1))) as until,
        ):
            await until(lambda: "Cannot discover" in caplog.text)
            cluster.garbled.clear()
            await until(lambda: heard)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("in_kubeconfig", "variables", "is_proxied"),
    [
        (True, {}, True),
        (False, {"http_proxy": "{url}"}, True),
        (False, {"http_proxy": "{url}", "no_proxy": "example.com,127.0.0.1"}, False),
        (False, {"https_proxy": "{url}"}, False),
    ],
)
def test_kopf_takes_the_same_proxy_as_the_client(
    cluster, watchable, monkeypatch, in_kubeconfig, variables, is_proxied
):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    async def main():
        async with cluster.serving():
            cluster.issue("old", proxy=in_kubeconfig and cluster.url)
            for name, value in variables.items():
                monkeypatch.setenv(name, value.format(url=cluster.url))
            async with hosted(None) as host, asyncio.timeout(30):
                woken = asyncio.Event()
                await host.api.get("/api")
                await run(host, woken.wait, woken.set)
        # Only to a proxy does a request name the whole URL.
        assert {r.raw_path.startswith(cluster.url) for r in cluster.requests} == {is_proxied}

    asyncio.run(main())


@pytest.mark.parametrize("requests", [1, 2, 3])
def test_a_stop_while_kopf_is_still_looking_for_resources_is_a_clean_one(cluster, requests):
    async def loop():
        while len(cluster.requests) < requests:  # noqa: ASYNC110 (to stop at that very moment)
            await asyncio.sleep(0)

    async def main():
        asyncio.get_running_loop().set_default_executor(BusyThread())
        async with cluster.serving(), hosted(None) as host, asyncio.timeout(30):
            await run(host, loop)

    asyncio.run(main())


def test_the_api_server_is_told_who_writes(cluster):
    async def main():
        async with cluster.serving(), hosted(None) as host:
            await host.api.patch("/api", {})
        assert [request.headers["User-Agent"] for request in cluster.requests] == ["reslice"]

    asyncio.run(main())
