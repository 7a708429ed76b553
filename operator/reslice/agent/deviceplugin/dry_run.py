"""Finds out whether the API server would admit a placeholder, before a withdrawal needs one.

Another admission controller, or a quota, can have every placeholder refused. First carves need
none, so nobody would notice until the first repartition.
"""

import asyncio
import logging
import re
from collections.abc import Callable, Collection
from http import HTTPStatus

from reslice.agent.deviceplugin.placeholder import NO_DEVICE, placeholder_pod
from reslice.agent.state.usage import PLACEHOLDER_PREFIX
from reslice.kube.api import Api, ApiError, namespaced
from reslice.kube.timing import Retry
from reslice.model.backoff import Backoff
from reslice.model.names import NAMESPACE
from reslice.model.nodes import Node
from reslice.model.records import Json

ADMITTED_SECONDS = 1800
"""Between two dry runs that succeed. Each passes through every admission webhook of the cluster."""
RETRY = Backoff(first=5, cap=300)
_NO_VERDICT = (HTTPStatus.UNAUTHORIZED, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)

_log = logging.getLogger(__name__)


class DryRun:
    """Creates a placeholder with dryRun=All once the agent serves, and then now and then."""

    def __init__(self, api: Api, image: str, wake: Callable[[], None]) -> None:
        self._api = api
        self._image = image
        self._wake = wake
        self._serving = asyncio.Event()
        self._pod: Json = {}
        self._refusal: str | None = None

    def refusal(self, node: Node, resources: Collection[str], *, serving: bool) -> str | None:
        """The latest refusal, for the Node's status. This also says what to try next."""
        if not serving:
            self._serving.clear()
            return None
        if not self._pod:  # A restart must not clear the report, only to write it again.
            self._refusal = node.status.placeholder_refusal
        counts = dict.fromkeys(resources or [NO_DEVICE], 1)
        self._pod = placeholder_pod(node.name, node.uid, counts, self._image)
        # A refusal quotes the name, and a generated one would make each refusal news.
        self._pod["metadata"]["name"] = f"{PLACEHOLDER_PREFIX}dry-run"
        self._serving.set()
        return self._refusal

    async def run(self) -> None:
        retry = Retry(RETRY)
        while await self._serving.wait():
            if await self._try():
                retry.reset()
                await asyncio.sleep(ADMITTED_SECONDS)
            else:
                await asyncio.sleep(retry.fail())

    async def _try(self) -> bool:
        try:
            await self._api.create(namespaced(NAMESPACE, "pods"), self._pod, dryRun="All")
        except ApiError as error:
            if _is_refusal(error):
                self._note(str(error))
            return False
        self._note(None)
        return True

    def _note(self, refusal: str | None) -> None:
        if _without_numbers(refusal) == _without_numbers(self._refusal):
            return
        if refusal:
            _log.warning("A placeholder pod would be refused: %s", refusal)
        else:
            _log.info("A placeholder pod would be admitted again")
        self._refusal = refusal
        self._wake()


def _is_refusal(error: ApiError) -> bool:
    """A busy or absent server says nothing about the pod. A webhook that is down refuses it."""
    if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return "failed calling webhook" in str(error)
    return error.status >= HTTPStatus.BAD_REQUEST and error.status not in _NO_VERDICT


def _without_numbers(refusal: str | None) -> str | None:
    """A quota's usage, a port or a request's ID changes each time, and is not worth a write."""
    return refusal and re.sub(r"\S*\d\S*", "0", refusal)
