"""Probes and credentials under the real kopf, against a small server on loopback."""

import asyncio
import contextlib
import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from aiohttp import test_utils, web
from kubernetes.aio import config

from reslice.kube import api, waking
from reslice.kube.api import ApiError
from reslice.kube.hosting import hosted
from reslice.planner.process import run_planner
from tests.kube.test_api import running

THINGS = {"name": "things", "singularName": "thing", "kind": "Thing", "namespaced": False}
ANSWERS = {
    "/api": {"versions": ["v1"]},
    "/apis": {"groups": []},
    "/api/v1": {"resources": [THINGS | {"verbs": ["list", "watch"]}]},
    "/api/v1/things": {"metadata": {"resourceVersion": "1"}, "items": []},
}


class Cluster:
    def __init__(self, folder, monkeypatch):
        self.good, self.seen, self.requests = "old", [], []
        self.expiries = asyncio.Queue()
        self._file = folder / "kubeconfig"
        monkeypatch.setenv("KUBECONFIG", str(self._file))
        monkeypatch.setattr(config.kube_config, "KUBE_CONFIG_DEFAULT_LOCATION", str(self._file))

    @contextlib.asynccontextmanager
    async def serving(self):
        async with test_utils.RawTestServer(self._respond) as server:
            self.url = f"http://127.0.0.1:{server.port}"
            self.issue("old")
            yield

    def issue(self, token, suffix="", proxy=None):
        through = {"proxy-url": proxy} if proxy else {}
        kubeconfig = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
            "clusters": [{"name": "c", "cluster": {"server": self.url + suffix, **through}}],
            "users": [{"name": "c", "user": {"token": token}}],
        }
        self._file.write_text(json.dumps(kubeconfig))

    async def _respond(self, request):
        token = request.headers["Authorization"].split()[-1]
        self.seen.append((request.path, token))
        self.requests.append(request)
        if token != self.good:
            return web.json_response({"message": "Unauthorized"}, status=401)
        if "watch" in request.query:
            await (stream := web.StreamResponse()).prepare(request)
            await stream.write(json.dumps(await self.expiries.get()).encode() + b"\n")
            return stream
        found = request.path in ANSWERS
        response = web.json_response(ANSWERS.get(request.path, {}), status=200 if found else 404)
        response.force_close()  # At its end, kopf would wait for the connection's task.
        return response


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return Cluster(tmp_path, monkeypatch)


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


async def probe(address):
    async with aiohttp.ClientSession() as session, asyncio.timeout(30):
        while True:
            with contextlib.suppress(aiohttp.ClientConnectionError):
                async with session.get(f"http://{address}/healthz") as response:
                    return response.status
            await asyncio.sleep(0.02)


def test_a_refused_token_is_read_again_but_never_taken_from_another_cluster(cluster):
    async def main():
        async with cluster.serving(), hosted(None) as host:
            cluster.good = "new"
            cluster.issue("new", suffix="/another")
            with pytest.raises(ApiError, match="Unauthorized"):
                await host.api.get("/api")
            cluster.issue("new")
            await host.api.get("/api")
            assert [token for _, token in cluster.seen] == ["old", "old", "new"]

    asyncio.run(main())


def test_a_pods_own_token_is_read_again_at_once(cluster, tmp_path, monkeypatch):
    token = tmp_path / "token"
    token.write_text("old")
    load = config.incluster_config.InClusterConfigLoader._load_config

    def without_tls(loader):
        load(loader)
        loader.host, loader.ssl_ca_cert = cluster.url, None

    monkeypatch.setattr(config.incluster_config.InClusterConfigLoader, "_load_config", without_tls)
    monkeypatch.setattr(config.incluster_config, "SERVICE_TOKEN_FILENAME", str(token))
    monkeypatch.setattr(config.incluster_config, "SERVICE_CERT_FILENAME", str(token))
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "unused")

    async def main():
        async with cluster.serving(), hosted(None) as host:
            cluster.good = "new"
            token.write_text("new")
            for _ in range(2):
                await host.api.get("/api")
            assert [token for _, token in cluster.seen] == ["old", "new", "new"]

    asyncio.run(main())


class BusyThread(ThreadPoolExecutor):
    """Of two requests that each need a thread, one is answered before the other is sent."""

    def __init__(self):
        super().__init__(1)

    def submit(self, *job):
        super().submit(time.sleep, 0.1)
        return super().submit(*job)


def test_kopf_outlives_a_token_that_is_replaced_only_some_time_after_it_was_refused(cluster):
    async def main():
        asyncio.get_running_loop().set_default_executor(BusyThread())
        async with cluster.serving(), hosted(None) as host:
            cluster.good, done = "new", asyncio.Event()
            async with running(
                lambda: host.run(done.wait, done.set, {("", "v1", "things"): ""})
            ) as until:
                await until(lambda: len(cluster.seen) >= 2)
                cluster.issue("new")
                await until(lambda: ("/api/v1", "new") in cluster.seen)

    asyncio.run(main())


def test_a_frozen_watch_is_given_up(cluster, monkeypatch):
    monkeypatch.setattr(api, "_WATCH_SILENCE_SECONDS", 0.05)

    async def main():
        async with cluster.serving(), hosted(None) as host, asyncio.timeout(30):
            with pytest.raises(ApiError) as caught:
                await anext(host.api.watch("/api/v1/things", "1"))
            assert caught.value.status == 0

    asyncio.run(main())


def test_the_probe_fails_when_the_loop_makes_no_pass(cluster, address, monkeypatch):
    monkeypatch.setattr(waking, "STALL_SECONDS", 0)

    async def main():
        async with cluster.serving(), hosted(address) as host:
            statuses = []

            async def loop():
                statuses.append(await probe(address))

            assert await host.run(loop, lambda: None, {})
            assert statuses == [500]

    asyncio.run(main())


def test_the_probe_fails_until_an_obstacle_to_starting_is_gone(cluster, address):
    async def main():
        async with cluster.serving(), hosted(address) as host:
            host.pulse.obstacle, statuses = "no driver", []

            async def loop():
                statuses.append(await probe(address))
                host.pulse.obstacle = None
                statuses.append(await probe(address))

            assert await host.run(loop, lambda: None, {})
            assert statuses == [500, 200]

    asyncio.run(main())


@pytest.fixture
def watchable(monkeypatch):
    thing = {"metadata": {"name": "one", "uid": "1", "resourceVersion": "1"}}
    monkeypatch.setitem(ANSWERS["/api/v1/things"], "items", [thing])
    # kopf watches nothing until it has found these.
    namespaces = THINGS | {"name": "namespaces", "kind": "Namespace", "verbs": []}
    known = [*ANSWERS["/api/v1"]["resources"], namespaces]
    monkeypatch.setitem(ANSWERS["/api/v1"], "resources", known)


def test_a_watch_that_has_expired_is_reported_as_a_gap(cluster, watchable):
    async def main():
        async with cluster.serving(), hosted(None) as host:
            woken, gap = asyncio.Event(), asyncio.Event()

            async def loop():
                await asyncio.wait_for(woken.wait(), 30)
                assert not gap.is_set()
                cluster.expiries.put_nowait({"type": "ERROR", "object": {"code": 410}})
                await asyncio.wait_for(gap.wait(), 30)

            assert await host.run(loop, woken.set, {("", "v1", "things"): ""}, on_gap=gap.set)

    asyncio.run(main())


def test_any_other_error_in_a_watch_ends_the_process_rather_than_leave_it_deaf(cluster, watchable):
    async def main():
        async with cluster.serving(), hosted(None) as host, asyncio.timeout(30):
            cluster.expiries.put_nowait({"type": "ERROR", "object": {"code": 500}})
            with pytest.raises(Exception, match="watch-stream"):
                await host.run(asyncio.Event().wait, lambda: None, {("", "v1", "things"): ""})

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
                await host.run(woken.wait, woken.set, {("", "v1", "things"): ""})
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
            assert await host.run(loop, lambda: None, {})

    asyncio.run(main())


def test_the_api_server_is_told_who_writes(cluster):
    async def main():
        async with cluster.serving(), hosted(None) as host:
            await host.api.patch("/api", {})
        assert [request.headers["User-Agent"] for request in cluster.requests] == ["reslice"]

    asyncio.run(main())


def test_a_planner_without_its_crd_is_healthy_and_goes_on_once_it_has_it(
    cluster, address, monkeypatch
):
    async def main():
        async with (
            cluster.serving(),
            running(
                lambda: run_planner(identity="a", nominate=True, probe_address=address)
            ) as until,
        ):
            assert await probe(address) == 200
            monkeypatch.setitem(ANSWERS, api.POLICIES, ANSWERS["/api/v1/things"])
            await until(lambda: (api.NODES, "old") in cluster.seen)
            assert await probe(address) == 200

    asyncio.run(main())
