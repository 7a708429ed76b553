"""Removes our gate from pods that no planner is going to release."""

import asyncio
import logging
from collections.abc import AsyncIterator
from http import HTTPStatus

from reslice.kube.api import PODS, Api, ApiError, ignoring, namespaced, pod_path
from reslice.kube.gating import ungated
from reslice.model.names import GATE
from reslice.model.records import Json
from reslice.webhook.heartbeat import Heartbeat

_ATTEMPTS = 5

_log = logging.getLogger(__name__)


def key_of(pod: Json) -> str:
    return "{namespace}/{name}".format_map(pod["metadata"])


async def gated_pods(api: Api, namespace: str | None = None, name: str = "") -> AsyncIterator[Json]:
    path = namespaced(namespace, "pods") if namespace else PODS
    selector = "spec.nodeName=" + (f",metadata.name={name}" if name else "")
    async for page in api.pages(path, fieldSelector=selector):
        for pod in page["items"]:
            if {"name": GATE} in pod["spec"].get("schedulingGates", ()):
                yield pod


async def release(api: Api, pod: Json) -> bool:
    """False if it has gone, or someone else was quicker."""
    metadata = pod["metadata"]
    path = pod_path(metadata["namespace"], metadata["name"])
    for _ in range(_ATTEMPTS - 1):
        with ignoring(HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
            await api.patch(path, ungated(pod))
            return True
        found = [p async for p in gated_pods(api, metadata["namespace"], metadata["name"])]
        if not found:
            return False
        (pod,) = found
    await api.patch(path, ungated(pod))
    return True


async def release_while_given_up(api: Api, heartbeat: Heartbeat) -> None:
    """Again and again, since the other replica may go on gating for a moment."""
    while True:
        if not heartbeat.is_given_up:
            await asyncio.sleep(heartbeat.poll_seconds)
            continue
        try:
            await _release_all(api, heartbeat)
        except ApiError as error:
            _log.warning("Cannot list gated pods: %s", error)
        await asyncio.sleep(heartbeat.stale_seconds / 10)


async def _release_all(api: Api, heartbeat: Heartbeat) -> None:
    async for pod in gated_pods(api):
        if not heartbeat.is_given_up:
            break
        key = key_of(pod)
        try:
            if await release(api, pod):
                fields = {"pod": key, "reason": "Released"}
                _log.warning("Released pod %s, because no planner leads", key, extra=fields)
        except ApiError as error:
            _log.warning("Cannot release pod %s: %s", key, error, extra={"pod": key})
