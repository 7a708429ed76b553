"""What the kubelet knows of pods and devices: its pod-resources socket, and its checkpoint."""

import asyncio
import time
from pathlib import Path
from typing import Any

import grpc
from pydantic import AliasPath, BaseModel, Field

from reslice.agent.backend import KubeletError
from reslice.agent.deviceplugin.choosing.calls import Listed
from reslice.agent.deviceplugin.sockets import CALL_SECONDS, channel_to, plugin_folder
from reslice.agent.state.usage import Grant, Holding
from reslice.kube.protos import (
    podresources_pb2,
    podresources_pb2_grpc,
)
from reslice.kube.timing import sleep_until_set

POLL_SECONDS = 0.02
"""The kubelet allows 100 pod-resources calls a second, for all its clients together."""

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
    registered: dict[str, Any] | None = Field(
        default=None, validation_alias=AliasPath("Data", "RegisteredDevices")
    )


class Kubelet:
    def __init__(self, directory: Path) -> None:
        self.plugin_dir = plugin_folder(directory)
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
        entries = (stored.entries if (stored := self._stored()) else None) or ()
        return tuple(
            Grant(entry.pod_uid, entry.resource, device_id, entry.container)
            for entry in entries
            for ids in entry.ids_by_numa_node.values()
            for device_id in ids
        )

    def registered(self) -> list[str]:
        """The resources that it takes for a device plugin's, even if that has ended."""
        return list((stored.registered if (stored := self._stored()) else None) or ())

    def _stored(self) -> _CheckpointFile | None:
        try:
            text = (self.plugin_dir / "kubelet_internal_checkpoint").read_bytes()
            return _CheckpointFile.model_validate_json(text)
        except (OSError, ValueError):
            return None

    async def _ask(self, method: str, request: object) -> Any:
        async with channel_to(self._pod_resources, KubeletError) as channel:
            call = getattr(podresources_pb2_grpc.PodResourcesListerStub(channel), method)
            for _ in range(round(CALL_SECONDS / POLL_SECONDS)):
                try:
                    return await call(request, timeout=CALL_SECONDS)
                except grpc.aio.AioRpcError as error:
                    if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                        raise
                await asyncio.sleep(POLL_SECONDS)
        raise KubeletError(f"the kubelet keeps rate-limiting {self._pod_resources}")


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
