"""The answer to the kubelet's `Allocate` for one container."""

from uuid import uuid4

from reslice.agent.runtime.cdi import qualified_name
from reslice.agent.runtime.delivery import Prepared
from reslice.agent.runtime.discovery import Platform
from reslice.agent.runtime.extras import IMEX
from reslice.agent.runtime.settings import DEVICES_FOLDER, Strategy
from reslice.kube.protos.deviceplugin_pb2 import ContainerAllocateResponse

_VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"


def response_for(prepared: Prepared) -> ContainerAllocateResponse:
    platform, shared_nodes, devices = prepared
    response = ContainerAllocateResponse()
    channels = [extra for extra in platform.extras if extra.class_ == IMEX]
    _name_for_runtime(response, platform, list(devices), [channel.name for channel in channels])
    _name_by_cdi(response, platform, list(devices))
    if platform.pass_device_specs:
        nodes = [*shared_nodes, *(node for own in devices.values() for node in own.compute)]
        for node in dict.fromkeys([*nodes, *(node for it in channels for node in it.nodes)]):
            host_path = platform.driver.dev.host_path(node)
            response.devices.add(container_path=node, host_path=host_path, permissions="rw")
    for mount in platform.mounts:
        response.mounts.add(**mount._asdict())
    return response


def _name_for_runtime(
    response: ContainerAllocateResponse, platform: Platform, uuids: list[str], channels: list[str]
) -> None:
    """Say it as NVIDIA's container runtime reads it."""
    if Strategy.VOLUME_MOUNTS in platform.strategies:
        response.envs[_VISIBLE_DEVICES] = DEVICES_FOLDER
        for name in (*uuids, *(f"imex/{channel}" for channel in channels)):
            response.mounts.add(container_path=f"{DEVICES_FOLDER}/{name}", host_path="/dev/null")
    elif Strategy.ENVVAR in platform.strategies:
        response.envs[_VISIBLE_DEVICES] = ",".join(uuids)
        if channels:
            response.envs["NVIDIA_IMEX_CHANNELS"] = ",".join(channels)
    response.envs.update({f"NVIDIA_{feature.name}": "enabled" for feature in platform.features})


def _name_by_cdi(response: ContainerAllocateResponse, platform: Platform, uuids: list[str]) -> None:
    names = [qualified_name("gpu", uuid) for uuid in uuids]
    names += [qualified_name(extra.class_, extra.name) for extra in platform.extras]
    if platform.is_detected and platform.uses_cdi and _VISIBLE_DEVICES not in response.envs:
        # Where containerd has CDI off, NVIDIA's runtime resolves these. It would otherwise heed
        # the image's own value, which in CUDA's images is `all`.
        response.envs[_VISIBLE_DEVICES] = ",".join(names)
    if Strategy.CDI_ANNOTATIONS in platform.strategies:
        # The kubelet merges the answers for a container's resources, one value per key.
        response.annotations[f"cdi.k8s.io/reslice_{uuid4()}"] = ",".join(names)
    if Strategy.CDI_CRI in platform.strategies:
        for name in names:
            response.cdi_devices.add(name=name)
