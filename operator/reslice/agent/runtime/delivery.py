"""How a container gets its devices. The choices are those of NVIDIA's device plugin."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from uuid import uuid4

from reslice.agent.gpus.devices import DeviceAddress
from reslice.agent.gpus.driver_root import provide_capability_nodes
from reslice.agent.runtime import cdi
from reslice.agent.runtime.mounts import DEVICES_FOLDER, HostMount
from reslice.kube.protos import deviceplugin_pb2

_VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
_SHARED_NODES = (
    "/dev/nvidiactl",
    "/dev/nvidia-uvm",
    "/dev/nvidia-uvm-tools",
    "/dev/nvidia-modeset",
)


class Strategy(StrEnum):
    ENVVAR = "envvar"
    VOLUME_MOUNTS = "volume-mounts"
    CDI_ANNOTATIONS = "cdi-annotations"
    CDI_CRI = "cdi-cri"


@dataclass(frozen=True)
class Delivery:
    strategies: frozenset[Strategy] = frozenset({Strategy.ENVVAR})
    pass_device_specs: bool = False
    # Where we see the driver's root. None: at the same path as the host does.
    driver_root: Path | None = None
    host_driver_root: Path = Path("/")
    cdi_dir: Path = Path("/var/run/cdi")
    nvidia_ctk: str | Path = "nvidia-ctk"
    # The container runtime runs this program, so it is a path on the host.
    cdi_hook: Path = Path("/usr/bin/nvidia-cdi-hook")
    proc: Path = Path("/proc")
    mounts: tuple[HostMount, ...] = ()

    def response(
        self, devices: Sequence[DeviceAddress]
    ) -> deviceplugin_pb2.ContainerAllocateResponse:
        """Answer `Allocate` for one container. Raises OSError if device specs are unknown."""
        uuids = [device.uuid for device in devices]
        cdi_names = [f"{cdi.KIND}={uuid}" for uuid in uuids]
        response = deviceplugin_pb2.ContainerAllocateResponse()
        if Strategy.VOLUME_MOUNTS in self.strategies:
            response.envs[_VISIBLE_DEVICES] = DEVICES_FOLDER
            for uuid in uuids:
                response.mounts.add(
                    container_path=f"{DEVICES_FOLDER}/{uuid}", host_path="/dev/null"
                )
        elif Strategy.ENVVAR in self.strategies:
            response.envs[_VISIBLE_DEVICES] = ",".join(uuids)
        if Strategy.CDI_ANNOTATIONS in self.strategies:
            # The kubelet merges the answers for a container's resources, one value per key.
            response.annotations[f"cdi.k8s.io/reslice_{uuid4()}"] = ",".join(cdi_names)
        if Strategy.CDI_CRI in self.strategies:
            for name in cdi_names:
                response.cdi_devices.add(name=name)
        if self.pass_device_specs:
            nodes = [node for node in _SHARED_NODES if self._exists(node)]
            nodes += [node for device in devices for node in self._own_nodes(device)]
            for node in dict.fromkeys(nodes):
                host_path = str(self.host_driver_root / node.lstrip("/"))
                response.devices.add(container_path=node, host_path=host_path, permissions="rw")
        for mount in self.mounts:
            response.mounts.add(**mount._asdict())
        return response

    async def prepare(self, devices: Sequence[DeviceAddress]) -> Mapping[str, str]:
        """Get all of the node's devices ready. Return, by UUID, why one cannot be given out."""
        uses_cdi = bool(self.strategies & {Strategy.CDI_ANNOTATIONS, Strategy.CDI_CRI})
        if not (uses_cdi or self.pass_device_specs):
            return {}
        nodes, unknown = await asyncio.to_thread(self._survey, devices)
        if not uses_cdi:
            return unknown

        needs = {
            device.uuid: cdi.Needs(nodes.get(device.uuid, ()), 2 if device.is_slice else 0)
            for device in devices
        }
        toolkit = cdi.Toolkit(self.nvidia_ctk, self._root, self.host_driver_root, self.cdi_hook)
        causes = await cdi.refresh(self.cdi_dir, toolkit, needs)
        if self.pass_device_specs:
            return causes | unknown
        # Our own survey failing matters only where nvidia-ctk failed too, and often says why.
        return {
            uuid: f"{cause}; {unknown[uuid]}" if uuid in unknown else cause
            for uuid, cause in causes.items()
        }

    @property
    def _root(self) -> Path:
        return self.driver_root or self.host_driver_root

    def _exists(self, node: str) -> bool:
        return (self._root / node.lstrip("/")).exists()

    def _survey(
        self, devices: Sequence[DeviceAddress]
    ) -> tuple[dict[str, list[str]], dict[str, str]]:
        nodes, unknown = {}, {}
        for device in devices:
            try:
                nodes[device.uuid] = self._own_nodes(device)
            except OSError as error:
                unknown[device.uuid] = str(error)
        return nodes, unknown

    def _own_nodes(self, device: DeviceAddress) -> list[str]:
        try:
            if device.minor is None:
                raise OSError("NVML reports no minor number for the GPU")
            gpu = f"/dev/nvidia{device.minor}"
            if not self._exists(gpu):
                raise OSError(f"{gpu} is missing below {self._root}; nvidia-smi creates it")
            if device.gpu_instance_id is None:
                return [gpu]
            if device.compute_instance_id is None:
                raise OSError("NVML reports no compute instance for the slice")
            ids = (device.minor, device.gpu_instance_id, device.compute_instance_id)
            return [gpu, *provide_capability_nodes(self._root, self.proc, *ids)]
        except OSError as error:
            raise OSError(f"cannot determine the device nodes of {device.uuid}: {error}") from error
