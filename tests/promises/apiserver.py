"""An API server in memory. Stored objects are never changed in place, so readers share them."""

import asyncio
import itertools
import json
from collections import defaultdict
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import NamedTuple

import aiohttp

from reslice.kube.api import Api, ApiError
from reslice.kube.timing import sleep_until_set
from tests.kube.virtual import Response, merged

EPOCH = 1_800_000_000
ONE_WAY_SECONDS = 0.002
PLACEHOLDER_PRIORITY = 1_000_000


class Change(NamedTuple):
    """Its position in the history, counted from 1, is its resourceVersion."""

    time: float
    kind: str
    old: dict | None
    new: dict | None


class Write(NamedTuple):
    time: float
    who: str
    method: str
    kind: str
    name: str
    body: dict | None


def name_of(raw):
    return raw["metadata"]["name"]


def is_finished(pod):
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def is_placeholder(pod):
    return pod["metadata"]["namespace"] == "reslice-system"


def requests_of(pod):
    """The pods here have at most one container that asks for devices."""
    containers = [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]
    limits = (container.get("resources", {}).get("limits", {}) for container in containers)
    return {resource: int(count) for each in limits for resource, count in each.items()}


def _parse(path):
    """Returns namespace, kind, name and subresource."""
    parts = path.split("/")[3 if path.startswith("/api/") else 4 :]
    namespace = None
    if parts[0] == "namespaces" and len(parts) > 2:
        namespace, parts = parts[1], parts[2:]
    return namespace, *[*parts, None, None][:3]


def _selects(raw, namespace, query):
    if raw is None or namespace not in (None, raw["metadata"].get("namespace")):
        return False
    for term in filter(None, query.get("fieldSelector", "").split(",")):
        field, _, value = term.partition("=")
        section, key = field.rstrip("!").split(".")
        if (raw.get(section, {}).get(key, "") == value) == field.endswith("!"):
            return False
    labels = raw["metadata"].get("labels", {})
    terms = (term.partition("=") for term in query.get("labelSelector", "").split(",") if term)
    return all(labels.get(key) == value if sign else key in labels for key, sign, value in terms)


class ApiServer:
    """Objects are kept by name alone: no two namespaces here use the same one."""

    def __init__(self, loop):
        self.loop = loop
        self.objects = defaultdict(dict)
        self.history = []
        self.writes = []
        """The product's but for its Lease, also those that were refused or changed nothing."""
        self.lag = defaultdict(float)
        """By client: how late its watches are."""
        self.lost_answers = defaultdict(int)
        """By client: how many of its next writes land without an answer."""
        self.refuses_placeholders = False
        self.down = False
        self.expiries = 0
        self._news = asyncio.Event()
        self._serials = itertools.count(1)

    @property
    def version(self):
        return len(self.history)

    def stir(self):
        self._news.set()
        self._news = asyncio.Event()

    def set_down(self, down):
        self.loop.note("api", "is down" if down else "is up")
        self.down = down
        self.stir()

    def expire_watches(self):
        self.expiries += 1
        self.stir()

    async def reachable(self):
        """How Kubernetes' own components wait out an outage."""
        await asyncio.sleep(ONE_WAY_SECONDS)
        while self.down:
            await self._news.wait()

    async def changes(self, who, position, check=lambda: None):
        """Yields each change after `position` with its version, as late as `who` is to see it."""
        while True:
            check()
            if position == self.version or self.down:
                await self._news.wait()
                continue
            change = self.history[position]
            if (wait := change.time + ONE_WAY_SECONDS + self.lag[who] - self.loop.now) > 0:
                await sleep_until_set(self._news, wait)
            else:
                position += 1
                yield position, change

    def get(self, kind, name):
        if name not in self.objects[kind]:
            raise ApiError(404, f"{kind} {name} not found")
        return self.objects[kind][name]

    def create(self, kind, body, namespace=None):
        serial, metadata = next(self._serials), body["metadata"]
        name = metadata.get("name") or f"{metadata['generateName']}{serial}"
        if name in self.objects[kind]:
            raise ApiError(409, f"{kind} {name} already exists")
        filled = {"name": name, "namespace": namespace, "uid": f"uid-{serial}", "generation": 1}
        new = merged(body, {"metadata": filled | {"creationTimestamp": self.timestamp()}})
        if kind == "pods":
            new["status"] = {"phase": "Pending"}
            if is_placeholder(new):
                if self.refuses_placeholders:
                    raise ApiError(403, "exceeded quota: pods, used 0, limited 0")
                new["spec"] |= {"priority": PLACEHOLDER_PRIORITY, "preemptionPolicy": "Never"}
        return self._store(kind, None, new)

    def patch(self, kind, name, body):
        old = self.get(kind, name)
        for key in ("resourceVersion", "uid"):
            if body.get("metadata", {}).get(key) not in (None, old["metadata"][key]):
                raise ApiError(409, f"{kind} {name} has been modified")
        new = merged(old, body)
        return old if new == old else self._store(kind, old, new)

    def delete(self, kind, name, force=False):
        old = self.get(kind, name)
        if force or kind != "pods" or not old["spec"].get("nodeName") or is_finished(old):
            self._store(kind, old, None)
        elif "deletionTimestamp" not in old["metadata"]:
            self.patch(kind, name, {"metadata": {"deletionTimestamp": self.timestamp()}})
        return old

    def evict(self, name, options):
        """No controller gives a budget back what it has spent."""
        pod = self.get("pods", name)
        if options["preconditions"].get("uid") not in (None, pod["metadata"]["uid"]):
            raise ApiError(409, f"pod {name} is another one")
        labels, is_real = pod["metadata"].get("labels", {}), "dryRun" not in options
        for key, budget in list(self.objects["poddisruptionbudgets"].items()):
            if budget["spec"]["selector"]["matchLabels"].items() <= labels.items():
                if not (allowed := budget["status"]["disruptionsAllowed"]):
                    raise ApiError(429, "it would violate the pod's disruption budget")
                left = {"status": {"disruptionsAllowed": allowed - is_real}}
                self.patch("poddisruptionbudgets", key, left)
        return self.delete("pods", name) if is_real else {}

    def timestamp(self):
        return datetime.fromtimestamp(EPOCH + self.loop.now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    def answer(self, method, path, body, query):
        namespace, kind, name, subresource = _parse(path)
        if method == "GET" and name is None:
            items = [raw for raw in self.objects[kind].values() if _selects(raw, namespace, query)]
            return {"metadata": {"resourceVersion": str(self.version)}, "items": items}
        if method == "GET":
            return self.get(kind, name)
        if subresource == "eviction":
            return self.evict(name, body["deleteOptions"])
        if method == "POST":
            return self.create(kind, body, namespace)
        if method == "DELETE":
            return self.delete(kind, name)
        assert method == "PATCH", method
        ignored = "spec" if subresource == "status" else "status"
        return self.patch(kind, name, {key: body[key] for key in body if key != ignored})

    def _store(self, kind, old, new):
        if new is None:
            del self.objects[kind][name_of(old)]
        else:
            new = merged(new, {"metadata": {"resourceVersion": str(self.version + 1)}})
            self.objects[kind][name_of(new)] = new
        self.history.append(Change(self.loop.now, kind, old, new))
        self.stir()
        return new


def connect(server, process):
    return Api(_Connection(server, process))


class _Connection:
    """Stands beneath the product's `Api`, in place of HTTP."""

    def __init__(self, server, process):
        self._server, self._process = server, process

    async def param_serialize(self, method, path, query_params, body, **_):
        return method, path, dict(query_params), json.loads(json.dumps(body))

    async def call_api(self, method, path, query, body, _request_timeout):
        self._process.require_life()
        await asyncio.sleep(ONE_WAY_SECONDS)
        self._require_server()
        try:
            if "watch" in query:
                response = Response(200, chunks=self._watch(path, query))
            elif method == "GET":
                response = Response(200, self._server.answer(method, path, None, query))
            elif "dryRun" in query and not path.endswith("/eviction"):
                response = Response(200, body)
            else:
                response = Response(200, self._write(method, path, body))
        except ApiError as error:
            response = Response(error.status, {"message": str(error)})
        await asyncio.sleep(ONE_WAY_SECONDS)
        return SimpleNamespace(response=response)

    def _write(self, method, path, body):
        server, who = self._server, self._process.name
        _, kind, name, _ = _parse(path)
        if kind == "leases":
            return server.answer(method, path, body, {})
        name = name or body["metadata"].get("name", "")

        def write():
            server.writes.append(Write(server.loop.now, who, method, kind, name, body))
            server.loop.note(who, f"{method} {kind} {name} {_gist(kind, body)}")
            try:
                return server.answer(method, path, body, {})
            except ApiError as error:
                server.loop.note("api", f"{error.status}: {error}")
                raise

        answer = self._process.effect(f"{method} {path}", write)
        if server.lost_answers[who]:
            server.lost_answers[who] -= 1
            raise aiohttp.ClientError("the answer was lost")
        return answer

    def _require_server(self):
        if self._server.down:
            raise aiohttp.ClientError("connection refused")

    async def _watch(self, path, query):
        server, expiries = self._server, self._server.expiries
        namespace, kind, _, _ = _parse(path)

        def check():
            self._require_server()
            if server.expiries != expiries:
                raise ApiError(410, "too old resource version")

        def event(what, raw):
            return json.dumps({"type": what, "object": raw}).encode() + b"\n"

        since = int(query["resourceVersion"])
        async for position, change in server.changes(self._process.name, since, check):
            if change.kind != kind:
                continue
            before = _selects(change.old, namespace, query)
            if _selects(change.new, namespace, query):
                yield event("MODIFIED" if before else "ADDED", change.new)
            elif before:
                last = merged(change.old, {"metadata": {"resourceVersion": str(position)}})
                yield event("DELETED", last)


def _gist(kind, body):
    if body is None or kind in ("partitionpolicies", "sharingpolicies"):
        return ""
    if kind == "events":
        return f"{body.get('reason', '')}: {body['message']}"
    if "spec" in body:
        return requests_of(body)
    notes = body.get("metadata", {}).get("annotations", {})
    shown = {k: v for k, v in notes.items() if not k.endswith(("/hardware", "/status-seal"))}
    shown |= body.get("metadata", {}).get("labels", {})
    shown |= body.get("status", {}).get("allocatable", {})
    return " ".join(f"{key.rpartition('/')[2]}=[{value}]" for key, value in shown.items())
