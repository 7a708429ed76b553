"""What one container is given for its devices, under any back end."""

from typing import NamedTuple

from reslice.agent.runtime.cdi import qualified_name
from reslice.agent.runtime.delivery import Prepared
from reslice.agent.runtime.extras import IMEX
from reslice.agent.runtime.settings import DEVICES_FOLDER, HostMount, Strategy

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"


class ContainerEdits(NamedTuple):
    variables: dict[str, str]
    mounts: list[HostMount]
    nodes: dict[str, str]
    """By path in the container, each device node's path on the host."""
    cdi_devices: list[str]


def edits_for(prepared: Prepared) -> ContainerEdits:
    platform, shared_nodes, devices = prepared
    channels = [extra for extra in platform.extras if extra.class_ == IMEX]
    variables, mounts = _for_nvidias_runtime(prepared, [channel.name for channel in channels])
    names = [qualified_name("gpu", uuid) for uuid in devices]
    names += [qualified_name(extra.class_, extra.name) for extra in platform.extras]
    if platform.is_detected and platform.uses_cdi:
        # Where containerd has CDI off, NVIDIA's runtime resolves these. It would otherwise heed
        # the image's own value, which in CUDA's images is `all`.
        variables.setdefault(VISIBLE_DEVICES, ",".join(names))
    nodes = [*shared_nodes, *(node for own in devices.values() for node in own.compute)]
    nodes += [node for channel in channels for node in channel.nodes]
    return ContainerEdits(
        variables,
        [*mounts, *platform.mounts],
        {it: platform.driver.dev.host_path(it) for it in nodes if platform.pass_device_specs},
        names if platform.uses_cdi else [],
    )


def _for_nvidias_runtime(
    prepared: Prepared, channels: list[str]
) -> tuple[dict[str, str], list[HostMount]]:
    platform, uuids = prepared.platform, list(prepared.devices)
    variables, names = {f"NVIDIA_{feature.name}": "enabled" for feature in platform.features}, []
    if Strategy.VOLUME_MOUNTS in platform.strategies:
        variables[VISIBLE_DEVICES] = DEVICES_FOLDER
        names = [*uuids, *(f"imex/{channel}" for channel in channels)]
    elif Strategy.ENVVAR in platform.strategies:
        variables[VISIBLE_DEVICES] = ",".join(uuids)
        variables |= {"NVIDIA_IMEX_CHANNELS": ",".join(channels)} if channels else {}
    return variables, [HostMount("/dev/null", f"{DEVICES_FOLDER}/{it}", False) for it in names]
