"""The fake API server on loopback, with a token and a kubeconfig, for the real kopf and client."""

import contextlib
import json
import socket
import time

from aiohttp import test_utils, web
from kubernetes.aio import config

from reslice.model.names import GROUP, VERSION
from tests.support.apiserver import ApiServer, Request

_CORE, _OURS = "/api/v1", f"/apis/{GROUP}/{VERSION}"
_DISCOVERED = {
    _CORE: {"things": "Thing", "namespaces": "Namespace", "configmaps": "ConfigMap"},
    _OURS: {"partitionpolicies": "PartitionPolicy", "sharingpolicies": "SharingPolicy"},
}
"""What kopf can find. It watches nothing until it has found the namespaces."""


class Cluster:
    def __init__(self, folder, monkeypatch):
        self.server = ApiServer()
        self.missing = set()
        """Kinds, such as `partitionpolicies`, whose CRD is not installed."""
        self.garbled = set()
        """Paths whose answer is an empty object."""
        self.good, self.seen, self.requests = "old", [], []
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
        if request.path in self.garbled:
            return _closing(web.json_response({}))
        if found := self._discovery(request.path):
            return _closing(web.json_response(found))
        is_served = request.path.startswith(("/api/", "/apis/"))
        if not is_served or self.missing.intersection(request.path.split("/")):
            return _closing(web.json_response({"message": "not found"}, status=404))
        body = await request.json() if request.can_read_body else None
        parts = request.method, request.path, dict(request.query), body
        answer = await self.server.serve(Request(time.monotonic(), token, *parts))
        head = {"status": answer.status, "headers": answer.headers}
        if answer.chunks is None:
            return _closing(web.json_response(text=await answer.text(), **head))
        await (stream := web.StreamResponse(**head)).prepare(request)
        async for chunk in answer.chunks:
            await stream.write(chunk)
        return stream

    def _discovery(self, path):
        if path == "/api":
            return {"versions": ["v1"]}
        if path == "/apis":
            version = {"groupVersion": f"{GROUP}/{VERSION}", "version": VERSION}
            return {"groups": [{"name": GROUP, "preferredVersion": version, "versions": [version]}]}
        return path in _DISCOVERED and {
            "resources": [
                {"name": plural, "singularName": kind.lower(), "kind": kind}
                | {"namespaced": plural == "configmaps", "verbs": ["list", "watch"]}
                for plural, kind in _DISCOVERED[path].items()
                if plural not in self.missing
            ]
        }


def _closing(response):
    response.force_close()  # At its end, kopf would wait for the connection's task.
    return response


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"
