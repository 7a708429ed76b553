"""An API server in memory beneath the real `Api`, and an event loop whose clock jumps."""

import asyncio
import contextlib
import copy
import json
import selectors
import time
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from reslice.kube.api import Api
from tests.support.builders import START


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 1.0
        selector = selectors.DefaultSelector()
        selector.select = self._jump
        super().__init__(selector)

    def _jump(self, seconds):
        self.now += seconds + 1e-6
        return []

    def time(self):
        return self.now

    def run_in_executor(self, _, function, *arguments):
        async def call():
            return function(*arguments)

        return self.create_task(call())


def in_virtual_time(test):
    """Makes an async test a plain one."""

    def run(*arguments, **fixtures):
        with asyncio.Runner(loop_factory=_Loop) as runner:
            clock = runner.get_loop().time
            with mock.patch.multiple(time, monotonic=clock, time=lambda: START + clock()):
                runner.run(test(*arguments, **fixtures))

    run.__wrapped__ = test
    return run


class Request(NamedTuple):
    at: float
    who: str
    method: str
    path: str
    query: dict
    body: dict | None


class Response(contextlib.nullcontext):
    def __init__(self, status, body=None, chunks=None, retry_after=0):
        super().__init__(self)
        self.headers = {"Retry-After": str(retry_after)} if retry_after else {}
        self.status, self.ok, self._text = status, status < 400, json.dumps(body)
        self.content = SimpleNamespace(iter_any=lambda: chunks)

    async def read(self):
        return self._text

    async def text(self, **_):
        return self._text


class Server:
    def __init__(self):
        self.objects, self.requests, self.history = {}, [], []
        self.meddle = lambda request: None
        """May return an error's status, a whole Response, or seconds of delay as a float."""
        self.lag = lambda request: 0
        """For a watch, the seconds by which its events are late."""
        self._changed = asyncio.Event()

    def api(self, who):
        async def param_serialize(method, path, query_params, body, **_):
            return method, path, dict(query_params), body

        async def call_api(*request, _request_timeout):
            response = await self._serve(Request(time.monotonic(), who, *request))
            return SimpleNamespace(response=response)

        return Api(SimpleNamespace(param_serialize=param_serialize, call_api=call_api))

    def writes(self, who=None):
        return [r for r in self.requests if r.method != "GET" and who in (None, r.who)]

    def put(self, collection, raw):
        metadata = raw["metadata"]
        metadata.setdefault("uid", metadata["name"])
        metadata |= {"resourceVersion": str(len(self.history) + 1), "generation": 1}
        self.objects[f"{collection}/{metadata['name']}"] = raw
        self.history.append((time.monotonic(), collection, copy.deepcopy(raw)))
        self._changed.set()
        self._changed = asyncio.Event()
        return raw

    def edit(self, path, patch):
        return self.put(path.rpartition("/")[0], merged(self.objects[path], patch))

    async def _serve(self, request):
        self.requests.append(request)
        if isinstance(meddling := self.meddle(request), int):
            return Response(meddling, {"message": "refused"})
        if isinstance(meddling, Response):
            return meddling
        await asyncio.sleep(meddling or 0.001)
        path = request.path.removesuffix("/status").replace("/namespaces/team/pods", "/pods")
        if "watch" in request.query:
            return Response(200, chunks=self._watch(request))
        if "limit" in request.query:
            found = (raw for key, raw in self.objects.items() if key.rpartition("/")[0] == path)
            items = [raw for raw in found if _selected(raw, request)]
            metadata = {"resourceVersion": str(len(self.history))}
            return Response(200, {"metadata": metadata, "items": items})
        return Response(*self._on_object(request.method, path, copy.deepcopy(request.body)))

    def _on_object(self, method, path, body):
        if method == "POST":
            exists = f"{path}/{body['metadata']['name']}" in self.objects
            return (409, {}) if exists else (201, self.put(path, body))
        if path not in self.objects:
            return 404, {}
        if method == "GET":
            return 200, self.objects[path]
        # A patch without a precondition ends the test here.
        if body["metadata"]["resourceVersion"] != self.objects[path]["metadata"]["resourceVersion"]:
            return 409, {}
        return 200, self.edit(path, body)

    async def _watch(self, request):
        position = int(request.query["resourceVersion"])
        while True:
            if position == len(self.history):
                await self._changed.wait()
            at, collection, raw = self.history[position]
            position += 1
            if collection == request.path and _selected(raw, request):
                if lag := self.lag(request):
                    await asyncio.sleep(at + lag - time.monotonic())
                yield json.dumps({"type": "MODIFIED", "object": raw}).encode() + b"\n"


def _selected(raw, request):
    selector = request.query.get("fieldSelector", "")
    failed = raw.get("status", {}).get("phase") == "Failed"
    bound = "spec.nodeName=," in selector and raw["spec"].get("nodeName")
    return failed == (selector == "status.phase=Failed") and not bound


def merged(stored, patch):
    if not isinstance(patch, dict):
        return patch
    stored = stored or {}
    both = stored | {key: merged(stored.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in both.items() if value is not None}
