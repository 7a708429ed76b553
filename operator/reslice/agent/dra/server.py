"""The socket in `plugins_registry/`, and the kubelet's calls on it.

A pass answers each call to prepare a claim, so no device is handed out while it is being changed.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import grpc

from reslice.agent.unix_sockets import answers
from reslice.kube.protos import dra_pb2 as messages
from reslice.kube.protos import dra_pb2_grpc, pluginregistration_pb2, pluginregistration_pb2_grpc
from reslice.kube.timing import sleep_until_set
from reslice.model.dra import DRIVER
from reslice.model.text import printable

PREPARE_SECONDS = 40
"""Below the kubelet's 45 s, so that the pod is told the cause. Its next try takes over a minute."""
REGISTRATION_SECONDS = 5
"""The kubelet looks for new sockets once a second."""
_PREFIX = "reslice-"


class Call:
    """The kubelet waits for one claim."""

    def __init__(self, uid: str) -> None:
        self.uid = uid
        self.holdup = "the agent has not seen its pod and its allocation yet"
        self.answer: asyncio.Future[Sequence[messages.Device] | str] = asyncio.Future()
        """The devices, or why there will be none."""


class Server:
    def __init__(
        self,
        kubelet_dir: Path,
        wake: Callable[[], None],
        unprepare: Callable[[str], Awaitable[None]],
    ) -> None:
        self.calls: list[Call] = []
        self.on_failure: Callable[[str], None] = lambda _: None
        """Hears the UID of each claim that the kubelet was refused."""
        self._folder = kubelet_dir.resolve() / "plugins_registry"
        self._wake, self._unprepare = wake, unprepare
        self._server: grpc.aio.Server | None = None
        self._path = self._folder
        self._heard = asyncio.Event()
        self._refusal: str | None = None

    @property
    def other_driver(self) -> str | None:
        """The socket of NVIDIA's own driver, if that runs here."""
        return next((it.name for it in self._folder.glob(f"{DRIVER}*") if answers(it)), None)

    @property
    def obstacle(self) -> str | None:
        """Why the kubelet would not call."""
        if not self._heard.is_set():
            return f"the kubelet has not registered the DRA plugin in {self._folder}"
        return self._refusal and printable(f"the kubelet refuses the DRA plugin: {self._refusal}")

    async def start(self) -> None:
        """Listens, unless it does so already, and gives the kubelet some time to notice."""
        if self._server and self._path.is_socket():
            return
        await self.stop()
        for left in self._folder.glob(f"{_PREFIX}*.sock"):
            left.unlink(missing_ok=True)
        # Under its last name, the kubelet might take the socket for one that it has registered.
        self._path = self._folder / f"{_PREFIX}{secrets.token_hex(3)}.sock"
        server = grpc.aio.server()
        pluginregistration_pb2_grpc.add_RegistrationServicer_to_server(self, server)
        dra_pb2_grpc.add_DRAPluginServicer_to_server(self, server)
        with contextlib.suppress(RuntimeError):  # The folder is missing, which `obstacle` shows.
            server.add_insecure_port(f"unix://{self._path}")
            await server.start()
            self._server = server
            await sleep_until_set(self._heard, REGISTRATION_SECONDS)

    async def stop(self) -> None:
        server, self._server = self._server, None
        self._heard.clear()
        if server:
            await server.stop(None)
            self._path.unlink(missing_ok=True)

    async def GetInfo(self, request: Any, context: Any) -> pluginregistration_pb2.PluginInfo:
        """With no endpoint in the answer, the kubelet makes its calls on this same socket."""
        versions = ["v1.DRAPlugin"]
        return pluginregistration_pb2.PluginInfo(
            type="DRAPlugin", name=DRIVER, supported_versions=versions
        )

    async def NotifyRegistrationStatus(
        self, request: pluginregistration_pb2.RegistrationStatus, context: Any
    ) -> pluginregistration_pb2.RegistrationStatusResponse:
        self._refusal = None if request.plugin_registered else request.error or "it names no cause"
        self._heard.set()
        self._wake()
        return pluginregistration_pb2.RegistrationStatusResponse()

    async def NodePrepareResources(
        self, request: messages.Claims, context: Any
    ) -> messages.NodePrepareResourcesResponse:
        calls = [Call(claim.uid) for claim in request.claims]
        self.calls += calls
        self._wake()
        try:
            if calls:
                await asyncio.wait([call.answer for call in calls], timeout=PREPARE_SECONDS)
        finally:
            self.calls = [call for call in self.calls if call not in calls]
        response = messages.NodePrepareResourcesResponse()
        for call in calls:
            answer = call.answer.result() if call.answer.done() else call.holdup
            if isinstance(answer, str):
                response.claims[call.uid].error = answer
                self.on_failure(call.uid)
            else:
                response.claims[call.uid].devices.extend(answer)
        return response

    async def NodeUnprepareResources(
        self, request: messages.Claims, context: Any
    ) -> messages.NodeUnprepareResourcesResponse:
        response = messages.NodeUnprepareResourcesResponse()
        for claim in request.claims:
            await self._unprepare(claim.uid)
            response.claims[claim.uid].SetInParent()
        self._wake()
        return response
