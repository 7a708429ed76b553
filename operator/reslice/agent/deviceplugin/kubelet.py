"""The kubelet's sockets and files: pod resources, its checkpoint, and plugin registration."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import grpc
from pydantic import AliasPath, BaseModel, Field

from reslice.agent.backend import KubeletError
from reslice.agent.deviceplugin.choosing.calls import Listed
from reslice.agent.state.usage import Grant, Holding
from reslice.kube.protos import (
    deviceplugin_pb2,
    deviceplugin_pb2_grpc,
    podresources_pb2,
    podresources_pb2_grpc,
)
from reslice.kube.timing import sleep_until_set
from reslice.model.profiles import WHOLE_GPU, compute_slices, profile_of

CALL_SECONDS = 5
POLL_SECONDS = 0.02
"""The kubelet allows 100 pod-resources calls a second, for all its clients together."""

SOCKET_PREFIX = "reslice-"
OPTIONS = deviceplugin_pb2.DevicePluginOptions(
    pre_start_required=True, get_preferred_allocation_available=True
)
ALLOCATING_SECONDS = 1
"""An allocation that takes longer is not waited for: its `Allocate` may never come."""
RECORDING_SECONDS = 0.1
"""For the kubelet to take in the answer to `Allocate`."""
ANSWER_SECONDS = 0.25
"""For a list that is already asked for. Every new pod on the node waits meanwhile."""


class _Entry(BaseModel):
    pod_uid: str = Field(alias="PodUID")
    container: str = Field(default="", alias="ContainerName")
    resource: str = Field(alias="ResourceName")
    ids_by_numa_node: dict[str, list[str]] = Field(alias="DeviceIDs")


class _CheckpointFile(BaseModel):
    entries: list[_Entry] | None = Field(validation_alias=AliasPath("Data", "PodDeviceEntries"))


class Kubelet:
    def __init__(self, directory: Path) -> None:
        self.plugin_dir = directory.resolve() / "device-plugins"
        self._pod_resources = directory.resolve() / "pod-resources/kubelet.sock"

    async def holdings(self) -> tuple[Holding, ...]:
        answer = await self._ask("List", podresources_pb2.ListPodResourcesRequest())
        holdings = (
            Holding(f"{pod.namespace}/{pod.name}", devices.resource_name, device_id, container.name)
            for pod in answer.pod_resources
            for container in pod.containers
            for devices in container.devices
            for device_id in devices.device_ids
        )
        return tuple(dict.fromkeys(holdings))

    async def roster(self, resource: str) -> list[Listed]:
        """Every pod that it has admitted, or is admitting."""
        answer = await self._ask("List", podresources_pb2.ListPodResourcesRequest())
        return [
            Listed(
                f"{pod.namespace}/{pod.name}",
                {c.name for c in pod.containers for d in c.devices if d.resource_name == resource},
            )
            for pod in answer.pod_resources
        ]

    async def allocatable(self) -> dict[str, set[str]]:
        """The healthy device IDs of every plugin, used or not."""
        request = podresources_pb2.AllocatableResourcesRequest()
        healthy: dict[str, set[str]] = {}
        for devices in (await self._ask("GetAllocatableResources", request)).devices:
            healthy.setdefault(devices.resource_name, set()).update(devices.device_ids)
        return healthy

    def checkpoint(self) -> tuple[Grant, ...]:
        """What it has ever granted and not yet tidied away, to init containers too.

        The file is no public interface, so it only ever adds to what is in use.
        """
        try:
            text = (self.plugin_dir / "kubelet_internal_checkpoint").read_bytes()
            entries = _CheckpointFile.model_validate_json(text).entries or ()
        except (OSError, ValueError):
            return ()
        return tuple(
            Grant(entry.pod_uid, entry.resource, device_id, entry.container)
            for entry in entries
            for ids in entry.ids_by_numa_node.values()
            for device_id in ids
        )

    @contextlib.asynccontextmanager
    async def serving(self, resource: str, servicer: Any) -> AsyncIterator[Callable[[], bool]]:
        """Serve and register one resource. Yields a check that its socket is still there."""
        socket = self.plugin_dir / f"{SOCKET_PREFIX}{_short_name(resource)}.sock"
        socket.unlink(missing_ok=True)
        server = grpc.aio.server()
        deviceplugin_pb2_grpc.add_DevicePluginServicer_to_server(servicer, server)
        server.add_insecure_port(f"unix://{socket}")
        await server.start()
        try:
            await self._register(resource, socket)
            yield socket.exists
        finally:
            await server.stop(None)

    async def _register(self, resource: str, socket: Path) -> None:
        request = deviceplugin_pb2.RegisterRequest(
            version="v1beta1", endpoint=socket.name, resource_name=resource, options=OPTIONS
        )
        async with _channel(self.plugin_dir / "kubelet.sock") as channel:
            stub = deviceplugin_pb2_grpc.RegistrationStub(channel)
            await stub.Register(request, timeout=CALL_SECONDS)

    async def _ask(self, method: str, request: object) -> Any:
        async with _channel(self._pod_resources) as channel:
            call = getattr(podresources_pb2_grpc.PodResourcesListerStub(channel), method)
            for _ in range(round(CALL_SECONDS / POLL_SECONDS)):
                try:
                    return await call(request, timeout=CALL_SECONDS)
                except grpc.aio.AioRpcError as error:
                    if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                        raise
                await asyncio.sleep(POLL_SECONDS)
        raise KubeletError(f"the kubelet keeps rate-limiting {self._pod_resources}")


def _short_name(resource: str) -> str:
    """A socket's whole path must fit in 107 bytes."""
    if resource == WHOLE_GPU or compute_slices(profile_of(resource) or ""):
        return resource.rpartition("/")[2].removeprefix("mig-")
    return hashlib.sha256(resource.encode()).hexdigest()[:12]


@contextlib.asynccontextmanager
async def _channel(socket: Path) -> AsyncIterator[grpc.aio.Channel]:
    """A new one for each call: a shared one backs off for minutes after a kubelet restart."""
    # The lists of several shared resources together can pass gRPC's usual limit.
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    try:
        async with grpc.aio.insecure_channel(f"unix://{socket}", options) as channel:
            yield channel
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.UNKNOWN:  # Its own errors have no other code.
            raise KubeletError(f"the kubelet at {socket} refuses: {error.details()}") from None
        raise KubeletError(f"cannot reach the kubelet at {socket}: {error.code().name}") from None


class Listing:
    """Asks the kubelet who holds what, but never in the middle of an allocation.

    Such a call can make the kubelet forget that allocation. If it is the placeholder's, the kubelet
    then finds no room for a pod that is on its way to another slice.
    """

    def __init__(self, kubelet: Kubelet) -> None:
        self._kubelet = kubelet
        self._quiet_until = 0.0
        self._answered = asyncio.Event()
        self._answered.set()

    async def holdings(self) -> tuple[Holding, ...]:
        while time.monotonic() < self._quiet_until:  # noqa: ASYNC110 (the end moves both ways)
            await asyncio.sleep(POLL_SECONDS)
        self._answered.clear()
        try:
            return await self._kubelet.holdings()
        finally:
            self._answered.set()

    async def begin_allocation(self) -> None:
        self._quiet_until = time.monotonic() + ALLOCATING_SECONDS
        await sleep_until_set(self._answered, ANSWER_SECONDS)

    def end_allocation(self) -> None:
        self._quiet_until = time.monotonic() + RECORDING_SECONDS
