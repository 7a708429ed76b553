"""Finds another GPU device plugin. Two on one node would give a device to two pods."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from reslice.agent.cluster import is_device_plugin
from reslice.agent.deviceplugin.sockets import SOCKET_PREFIX
from reslice.agent.state.usage import Holding
from reslice.agent.unix_sockets import answers
from reslice.model.profiles import MIG_PREFIX, WHOLE_GPU
from reslice.model.records import Json
from reslice.model.text import listed, printable

_GPU_SOCKET = re.compile(r"nvidia(.*(gpu(?!direct)|mig)|[.]sock)|(meta|mortal|v)gpu", re.IGNORECASE)
_GPU_IMAGE = re.compile(r"(?!.*(rdma|sriov|intel-gpu)).*(nvidia|gpu|hami)", re.IGNORECASE)


def live_sockets(plugin_dir: Path) -> list[str]:
    """Other plugins' sockets that answer."""
    return [
        path.name
        for path in sorted(plugin_dir.glob("*"))
        if path.name != "kubelet.sock" and not path.name.startswith(SOCKET_PREFIX) and answers(path)
    ]


def other_plugin(
    sockets: Collection[str],
    foreign_resources: Mapping[str, Collection[str]],
    uuids: Collection[str],
    pods: Iterable[Json],
) -> str | None:
    """Describe the other plugin, if there is one.

    It is not asked for its devices: a second stream can steal a plugin's health updates.
    """
    named = [name for name in sockets if _GPU_SOCKET.search(name)]
    resources = sorted(
        resource
        for resource, ids in foreign_resources.items()
        if is_gpu_resource(resource)
        or any(uuid in device_id for device_id in ids for uuid in uuids)
    )
    # With no live socket, the resources are our own predecessor's, which the kubelet will drop.
    if not named and not (resources and sockets):
        return None
    evidence = {
        "pod": [_key(pod) for pod in pods if looks_like_gpu_plugin(pod)],
        "socket": named or sockets,
        "offering": resources,
    }
    return printable("; ".join(f"{kind} {listed(it, 3)}" for kind, it in evidence.items() if it))


def strange_holding(holdings: Iterable[Holding]) -> str | None:
    """A device that a past plugin handed out under an ID that is no UUID could be any of ours."""
    for _, resource, device_id, _ in holdings:
        if is_gpu_resource(resource) and not device_id.startswith(("GPU-", "MIG-")):
            return printable(
                f"a pod still holds {resource} under its ID {device_id}, which is no UUID"
            )
    return None


def is_gpu_resource(name: str) -> bool:
    """Not every name that starts alike: `nvidia.com/gpudirect_rdma` is a network device's."""
    return name == WHOLE_GPU or name.startswith((f"{WHOLE_GPU}.", MIG_PREFIX))


def _key(pod: Json) -> str:
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"


def looks_like_gpu_plugin(pod: Json) -> bool:
    containers = pod["spec"]["containers"]
    return is_device_plugin(pod) and any(_GPU_IMAGE.match(c["image"]) for c in containers)
