"""A small API server on loopback, with a token and a kubeconfig, for the real kopf and client."""

import asyncio
import contextlib
import json
import socket

from aiohttp import test_utils, web
from kubernetes.aio import config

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
        self.refuse_watch = lambda: None
        self._file = folder / "kubeconfig"
        monkeypatch.setenv("KUBECONFIG", str(self._file))
        monkeypatch.setattr(config.kube_config, "KUBE_CONFIG_DEFAULT_LOCATION", str(self._file))

    @contextlib.asynccontextmanager
    async def serving(self, host="127.0.0.1"):
        async with test_utils.RawTestServer(self._respond, host=host.strip("[]")) as server:
            self.url = f"http://{host}:{server.port}"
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
            if (refusal := self.refuse_watch()) is not None:
                return refusal
            await (stream := web.StreamResponse()).prepare(request)
            await stream.write(json.dumps(await self.expiries.get()).encode() + b"\n")
            return stream
        found = request.path in ANSWERS
        response = web.json_response(ANSWERS.get(request.path, {}), status=200 if found else 404)
        response.force_close()  # At its end, kopf would wait for the connection's task.
        return response


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"
