"""Requests to the API server, in raw JSON: the client's models cost four times the CPU."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import aiohttp
import msgspec
from kubernetes.aio import client

from reslice.kube.kubeconfig import Token
from reslice.model.dra import API_VERSION
from reslice.model.names import (
    GEOMETRY_CONFIGMAP,
    GROUP,
    NAMESPACE,
    POLICY_PLURAL,
    SHARING_PLURAL,
    VERSION,
)
from reslice.model.records import Json
from reslice.model.text import printable

NODES = "/api/v1/nodes"
PODS = "/api/v1/pods"
NAMESPACES = "/api/v1/namespaces"
CLAIMS = "/api/v1/persistentvolumeclaims"
VOLUMES = "/api/v1/persistentvolumes"
PRIORITY_CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"
STORAGE_CLASSES = "/apis/storage.k8s.io/v1/storageclasses"
BUDGETS = "/apis/policy/v1/poddisruptionbudgets"
DRA = f"/apis/{API_VERSION}"
POLICIES = f"/apis/{GROUP}/{VERSION}/{POLICY_PLURAL}"
SHARING_POLICIES = f"/apis/{GROUP}/{VERSION}/{SHARING_PLURAL}"
OUR_CONFIGMAPS = f"{NAMESPACES}/{NAMESPACE}/configmaps"

# Field selectors.
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
GEOMETRIES_ONLY = f"metadata.name={GEOMETRY_CONFIGMAP}"

REQUEST_SECONDS = 15
_WATCH_SECONDS = 20
_WATCH_SILENCE_SECONDS = 30
"""The server ends each watch sooner, so only a frozen connection reaches it."""
_LONGEST_RETRY_AFTER = 30


def namespaced(namespace: str, plural: str) -> str:
    return f"/api/v1/namespaces/{namespace}/{plural}"


def pod_path(namespace: str, name: str) -> str:
    return f"{namespaced(namespace, 'pods')}/{name}"


def last_write(raw: Json) -> float | None:
    """When a field of the object last changed, in whole seconds by the API server's clock."""
    stamps = (entry.get("time") for entry in raw["metadata"].get("managedFields") or ())
    return max((datetime.fromisoformat(s).timestamp() for s in stamps if s), default=None)


class ApiError(Exception):
    """A refusal, or, with status 0, no answer."""

    def __init__(self, status: int, message: str, retry_after: int = 0) -> None:
        super().__init__(printable(message))
        self.status = status
        self.retry_after = retry_after
        """The seconds of peace that a busy server asks for."""


class Api:
    def __init__(
        self,
        connection: client.ApiClient,
        token: Token | None = None,
        seconds_left: Callable[[], float] = lambda: REQUEST_SECONDS,
    ) -> None:
        self._connection = connection
        self._token = token
        self._seconds_left = seconds_left

    def limited(self, seconds_left: Callable[[], float]) -> "Api":
        """An Api whose requests, watches aside, end in the time left, or are not sent at all."""
        return Api(self._connection, self._token, seconds_left)

    async def get(self, path: str, **query: object) -> Json:
        return await self._call("GET", path, None, query)

    async def get_dated(self, path: str) -> tuple[Json, float | None]:
        """With the time by the server's clock, if it tells."""
        answer, response = await self._exchange("GET", path, None, {})
        try:
            return answer, parsedate_to_datetime(response.headers.get("Date", "")).timestamp()
        except ValueError:
            return answer, None

    async def get_text(self, path: str) -> str:
        """With no time limit of its own."""
        async with self._open("GET", path, None, {}, aiohttp.ClientTimeout) as response:
            return await response.text(errors="replace")

    async def create(self, path: str, body: Json, **query: object) -> Json:
        return await self._call("POST", path, body, query)

    async def patch(self, path: str, body: Json) -> Json:
        return await self._call("PATCH", path, body, {})

    async def delete(self, path: str) -> None:
        with ignoring(HTTPStatus.NOT_FOUND):
            await self._call("DELETE", path, None, {})

    async def pages(self, path: str, **query: object) -> AsyncIterator[Json]:
        position = ""
        while True:
            page = await self.get(path, limit=500, **query, **{"continue": position})
            yield page
            if not (position := page["metadata"].get("continue")):
                return

    async def list(self, path: str, **query: object) -> list[Json]:
        return [item async for page in self.pages(path, **query) for item in page["items"]]

    async def watch(
        self,
        path: str,
        version: str,
        on_open: Callable[[], object] = lambda: None,
        /,
        **query: object,
    ) -> AsyncIterator[Json]:
        """Yield events until the server ends the watch, which it does a few times a minute."""
        query |= {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": _WATCH_SECONDS,
        }
        limits = aiohttp.ClientTimeout(connect=REQUEST_SECONDS, sock_read=_WATCH_SILENCE_SECONDS)
        began, event = time.monotonic(), None
        async with self._open("GET", path, None, query, lambda: limits) as response:
            on_open()
            async for line in _lines(response):
                event = _decoded(line)
                if event["type"] == "ERROR":
                    status = event["object"]
                    pause = _seconds((status.get("details") or {}).get("retryAfterSeconds", 0))
                    raise ApiError(status["code"], status["message"], pause)
                yield event
        # A server whose cache is not ready may do this to every watch, and the caller would spin.
        if event is None and time.monotonic() - began < 1:
            raise ApiError(0, f"GET {path}: the watch was closed at once")

    async def _call(
        self, method: str, path: str, body: Json | None, query: Mapping[str, object]
    ) -> Json:
        return (await self._exchange(method, path, body, query))[0]

    async def _exchange(
        self, method: str, path: str, body: Json | None, query: Mapping[str, object]
    ) -> tuple[Json, aiohttp.ClientResponse]:
        def limits() -> aiohttp.ClientTimeout:
            if self._seconds_left() <= 0:
                raise ApiError(0, f"{method} {path}: not sent, because the term is over")
            return aiohttp.ClientTimeout()

        try:
            # Not aiohttp's `total`, which swallows a cancellation that comes at the same moment.
            async with (
                asyncio.timeout(min(self._seconds_left(), REQUEST_SECONDS)),
                self._open(method, path, body, query, limits) as response,
            ):
                return _decoded(await response.read()), response
        except TimeoutError:
            raise ApiError(0, f"{method} {path}: timed out") from None

    @contextlib.asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        body: Json | None,
        query: Mapping[str, object],
        limits: Callable[[], aiohttp.ClientTimeout],
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"

        async def send() -> aiohttp.ClientResponse:
            request = await self._connection.param_serialize(
                method,
                path,
                query_params=list(query.items()),
                header_params={"Content-Type": kind, "Accept": "application/json"},
                body=body,
                auth_settings=["BearerToken"],
            )
            answer = await self._connection.call_api(*request, _request_timeout=limits())
            response: aiohttp.ClientResponse = answer.response
            return response

        try:
            response = await send()
            if response.status == HTTPStatus.UNAUTHORIZED and self._token:
                await response.read()
                if await self._token.reload(response.request_info.headers.get("Authorization")):
                    response = await send()
            async with response:
                if not response.ok:
                    message = _message(await response.text(errors="replace"))
                    pause = _seconds(response.headers.get("Retry-After", ""))
                    raise ApiError(response.status, message, pause)
                yield response
        except (aiohttp.ClientError, TimeoutError, json.JSONDecodeError) as error:
            cause = str(error) or "timed out"
            raise ApiError(0, f"{method} {path}: {cause}") from error


async def _lines(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """aiohttp refuses a very long line, and any user can make a pod that large."""
    rest = b""
    async for chunk in response.content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line
    if rest:
        yield rest


def _decoded(text: bytes) -> Json:
    """msgspec is twice as fast, but refuses a lone surrogate, which Python's own parser reads."""
    try:
        decoded: Json = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        decoded = json.loads(text)
    return decoded


def _message(refusal: str) -> str:
    """The API server sends a Status. A proxy in front of it may send anything."""
    try:
        return str(json.loads(refusal)["message"])
    except (ValueError, KeyError, TypeError):
        return refusal


def _seconds(retry_after: str | int) -> int:
    """The API server sends seconds. A proxy may send a date, or ask for hours."""
    try:
        return min(max(int(retry_after), 0), _LONGEST_RETRY_AFTER)
    except ValueError:
        return 0


@contextlib.contextmanager
def ignoring(*statuses: HTTPStatus) -> Iterator[None]:
    """`contextlib.suppress` for an ApiError with one of these."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise
