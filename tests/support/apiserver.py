"""The API server of every test that starts no cluster.

`api()` connects the product's `Api` to it in memory, and `tests/kube/loopback.py` serves it over
HTTP. Stored objects are never changed in place, so readers share them.
"""

import asyncio
import contextlib
import itertools
import json
import time
from collections import defaultdict
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import NamedTuple

import aiohttp

from reslice.kube.api import Api, ApiError

EPOCH = 1_800_000_000
"""The time of day at which a virtual clock shows 0."""
ONE_WAY_SECONDS = 0.002
PLACEHOLDER_PRIORITY = 1_000_000


class Request(NamedTuple):
    at: float
    who: str
    method: str
    path: str
    query: dict
    body: dict | None

    @property
    def kind(self):
        return _parse(self.path).kind

    @property
    def name(self):
        return _parse(self.path).name or (self.body or {}).get("metadata", {}).get("name", "")


class Response(contextlib.nullcontext):
    """Has what the product reads of aiohttp's. `chunks` makes it a stream."""

    def __init__(self, status, body=None, chunks=None, retry_after=0):
        super().__init__(self)
        self.headers = {"Retry-After": str(retry_after)} if retry_after else {}
        self.status, self.ok, self._text = status, status < 400, json.dumps(body)
        self.chunks, self.content = chunks, self

    def iter_any(self):
        return self.chunks

    async def read(self):
        return self._text

    async def text(self, **_):
        return self._text


class Change(NamedTuple):
    """Its position in the history, counted from 1, is its resourceVersion."""

    at: float
    kind: str
    old: dict | None
    new: dict | None


class ApiServer:
    """A kind is a plural such as `pods`. Objects are kept by name, whatever their namespace."""

    def __init__(self, clock=lambda: time.monotonic(), note=lambda who, what: None):
        self.objects = defaultdict(dict)
        self.history, self.requests = [], []
        self.meddle = lambda request: None
        """May return an error's status, a whole Response, or seconds of delay as a float."""
        self.lag = defaultdict(float)
        """By client, or by client and kind: the seconds by which its watches are late."""
        self.lost_answers = defaultdict(int)
        """By client: how many of its next writes land without an answer. A Lease's do not count."""
        self.demands_preconditions = True
        """A client's patch that names no resourceVersion then fails the test."""
        self.refuses_placeholders = False
        self.served = []
        """The APIs of other projects, each as group/version."""
        self.down = False
        self._clock, self._note = clock, note
        self._expiries = 0
        self._waiters = {}
        self._serials = itertools.count(1)

    # Objects, as a test or a model of Kubernetes changes them

    @property
    def version(self):
        return len(self.history)

    def timestamp(self):
        return datetime.fromtimestamp(EPOCH + self._clock(), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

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

    def put(self, collection, raw):
        """Stores a builder's object with its status and age, under a path such as PODS."""
        kind, name = _parse(collection).kind, name_of(raw)
        new = json.loads(json.dumps(raw))
        new["metadata"] = {"uid": name, "generation": 1} | new["metadata"]
        return self._store(kind, self.objects[kind].get(name), new)

    def read(self, path):
        """`get`, by the object's path."""
        return self.get(*_parse(path)[1:3])

    def edit(self, path, body):
        """`patch`, by the object's path."""
        return self.patch(*_parse(path)[1:3], body)

    def _store(self, kind, old, new):
        if new is None:
            del self.objects[kind][name_of(old)]
        else:
            new = merged(new, {"metadata": {"resourceVersion": str(self.version + 1)}})
            self.objects[kind][name_of(new)] = new
        self.history.append(Change(self._clock(), kind, old, new))
        self.stir(kind)
        return new

    # Watches and outages

    def set_down(self, down):
        self._note("api", "is down" if down else "is up")
        self.down = down
        self.stir()

    def expire_watches(self):
        self._expiries += 1
        self.stir()

    def stir(self, kind=None):
        """Has the watchers of a kind, or all of them, look again. Call it after a change of lag."""
        for waiter, kinds in self._waiters.items():
            if kind is None or kind in kinds:
                _wake(waiter)

    async def reachable(self):
        """Waits out an outage, as Kubernetes' own components do."""
        await asyncio.sleep(ONE_WAY_SECONDS)
        while self.down:
            await self._stirred(())

    async def changes(self, who, kinds, position, check=lambda: None):
        """Yields each change after `position` with its version, as late as `who` is to see it."""
        while True:
            check()
            while position < self.version and self.history[position].kind not in kinds:
                position += 1
            if position >= self.version or self.down:
                await self._stirred(kinds)
                continue
            change = self.history[position]
            lag = self.lag[who] + self.lag[who, change.kind]
            if (wait := change.at + ONE_WAY_SECONDS + lag - self._clock()) > 0:
                await self._stirred(kinds, wait)
            else:
                position += 1
                yield position, change

    async def _stirred(self, kinds, seconds=None):
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        timer = seconds and loop.call_later(seconds, _wake, waiter)
        self._waiters[waiter] = kinds
        try:
            await waiter
        finally:
            del self._waiters[waiter]
            if timer:
                timer.cancel()

    # Clients

    def api(self, who, commit=lambda request, write: write()):
        """The product's client, with this server in place of HTTP. `commit` wraps each write."""

        async def param_serialize(method, path, query_params, body, **_):
            return method, path, dict(query_params), body and json.loads(json.dumps(body))

        async def call_api(*request, _request_timeout):
            response = await self.serve(Request(self._clock(), who, *request), commit)
            return SimpleNamespace(response=response)

        return Api(SimpleNamespace(param_serialize=param_serialize, call_api=call_api))

    def writes(self, who=None):
        """Also those that were refused or changed nothing."""
        return [r for r in self.requests if r.method != "GET" and who in (None, r.who)]

    async def serve(self, request, commit=lambda request, write: write()):
        self.requests.append(request)
        if isinstance(meddling := self.meddle(request), int):
            return Response(meddling, {"message": "refused"})
        if isinstance(meddling, Response):
            return meddling
        await asyncio.sleep(meddling or ONE_WAY_SECONDS)
        self._require_up()
        try:
            response = self._respond(request, commit)
        except ApiError as error:
            response = Response(error.status, {"message": str(error)})
        await asyncio.sleep(ONE_WAY_SECONDS)
        return response

    def _respond(self, request, commit):
        _, who, method, path, query, body = request
        if "watch" in query:
            return Response(200, chunks=self._watch(request))
        if method == "GET":
            return Response(200, self.answer(method, path, None, query))
        if "dryRun" in query and not path.endswith("/eviction"):
            return Response(200, body)
        answer = commit(request, lambda: self.answer(method, path, body, {}))
        if self.lost_answers[who] and request.kind != "leases":
            self.lost_answers[who] -= 1
            raise aiohttp.ClientError("the answer was lost")
        return Response(200, answer)

    def answer(self, method, path, body, query):
        if path == "/apis":
            return {"groups": [{"versions": [{"groupVersion": it}]} for it in self.served]}
        namespace, kind, name, subresource = _parse(path)
        if method == "GET" and name is None:
            selects = _selector(namespace, query)
            items = list(filter(selects, self.objects[kind].values()))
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
        if self.demands_preconditions:
            assert "resourceVersion" in body["metadata"], f"{path} is patched blindly"
        ignored = "spec" if subresource == "status" else "status"
        return self.patch(kind, name, {key: body[key] for key in body if key != ignored})

    def _require_up(self):
        if self.down:
            raise aiohttp.ClientError("connection refused")

    async def _watch(self, request):
        namespace, kind, _, _ = _parse(request.path)
        selects, expiries = _selector(namespace, request.query), self._expiries

        def check():
            self._require_up()
            if self._expiries != expiries:
                raise ApiError(410, "too old resource version")

        since = int(request.query["resourceVersion"])
        try:
            async for position, change in self.changes(request.who, (kind,), since, check):
                if selects(change.new):
                    yield event("MODIFIED" if selects(change.old) else "ADDED", change.new)
                elif selects(change.old):
                    last = merged(change.old, {"metadata": {"resourceVersion": str(position)}})
                    yield event("DELETED", last)
        except ApiError as error:
            yield event("ERROR", {"code": error.status, "message": str(error)})


def event(what, raw):
    """A line of a watch."""
    return json.dumps({"type": what, "object": raw}).encode() + b"\n"


def merged(stored, patch):
    if not isinstance(patch, dict):
        return patch
    stored = stored or {}
    both = stored | {key: merged(stored.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in both.items() if value is not None}


def name_of(raw):
    return raw["metadata"]["name"]


def is_finished(pod):
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def is_placeholder(pod):
    return pod["metadata"]["namespace"] == "reslice-system"


class _Address(NamedTuple):
    namespace: str | None
    kind: str
    name: str | None = None
    subresource: str | None = None


def _parse(path):
    parts = path.split("/")[3 if path.startswith("/api/") else 4 :] or ["apis"]
    if parts[0] == "namespaces" and len(parts) > 2:
        return _Address(*parts[1:])
    return _Address(None, *parts)


def _selector(namespace, query):
    fields = [term.partition("=") for term in query.get("fieldSelector", "").split(",") if term]
    labels = [term.partition("=") for term in query.get("labelSelector", "").split(",") if term]

    def selects(raw):
        if raw is None or namespace not in (None, raw["metadata"].get("namespace")):
            return False
        for field, _, value in fields:
            section, key = field.rstrip("!").split(".")
            if (raw.get(section, {}).get(key, "") == value) == field.endswith("!"):
                return False
        has = raw["metadata"].get("labels", {})
        return all(has.get(key) == value if sign else key in has for key, sign, value in labels)

    return selects


def _wake(waiter):
    if not waiter.done():
        waiter.set_result(None)
