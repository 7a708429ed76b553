"""The device nodes through which a container reaches a GPU or a slice."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from reslice.agent.hardware.devices import DeviceAddress
from reslice.agent.hardware.driver_root import Root

CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
SHARED_NODES = (*CONTROL_NODES, "/dev/nvidia-modeset")


class DeviceNodes(NamedTuple):
    compute: tuple[str, ...] = ()
    drm: tuple[str, ...] = ()
    links: tuple[str, ...] = ()
    """Of the DRM nodes in /dev/dri/by-path, each as TARGET::LINK."""


def nodes_of(device: DeviceAddress, dev: Root, kernel_root: Path, *, graphics: bool) -> DeviceNodes:
    """Raises OSError if one is missing. A slice's capability nodes are created if need be."""
    try:
        compute = _compute_nodes(device, dev, kernel_root / "proc")
    except OSError as error:
        raise OSError(f"cannot determine the device nodes of {device.uuid}: {error}") from error
    if not (graphics and device.pci_bus_id):
        return DeviceNodes(compute)
    # NVML pads the domain to eight digits, and the kernel to four.
    domain, _, rest = device.pci_bus_id.lower().partition(":")
    bus_id = f"{domain.lstrip('0'):0>4}:{rest}"
    cards = sorted(kernel_root.glob(f"sys/bus/pci/devices/{bus_id}/drm/*"))
    drm = tuple(filter(dev.has, (f"/dev/dri/{card.name}" for card in cards)))
    links = []
    for link in (f"dev/dri/by-path/pci-{bus_id}-{kind}" for kind in ("card", "render")):
        with contextlib.suppress(OSError):
            if f"/dev/dri/{(target := (dev.seen / link).readlink()).name}" in drm:
                links.append(f"{target}::/{link}")
    return DeviceNodes(compute, drm, tuple(links))


def _compute_nodes(device: DeviceAddress, dev: Root, proc: Path) -> tuple[str, ...]:
    if device.minor is None:
        raise OSError("NVML reports no minor number for the GPU")
    gpu = f"/dev/nvidia{device.minor}"
    if not dev.has(gpu):
        raise OSError(f"{gpu} is missing below {dev.seen}; nvidia-smi creates it")
    if device.gpu_instance_id is None:
        return (gpu,)
    if device.compute_instance_id is None:
        raise OSError("NVML reports no compute instance for the slice")
    ids = (device.minor, device.gpu_instance_id, device.compute_instance_id)
    return (gpu, *provide_capability_nodes(dev.seen, proc, *ids))


def provide_capability_nodes(
    root: Path, proc: Path, gpu_minor: int, gpu_instance_id: int, compute_instance_id: int
) -> list[str]:
    """Name a slice's two capability nodes, after making sure that they exist below `root`.

    NVML creates them only in its caller's own /dev, which the container runtime never sees.
    """
    instance = proc / f"driver/nvidia/capabilities/gpu{gpu_minor}/mig/gi{gpu_instance_id}"
    (major,) = _numbers(proc / "devices", r"(\d+) nvidia-caps$")
    paths = []
    for access in (instance / "access", instance / f"ci{compute_instance_id}/access"):
        minor, mode = _numbers(access, r"DeviceFileMinor: (\d+)", r"DeviceFileMode: (\d+)")
        path = f"dev/nvidia-caps/nvidia-cap{minor}"
        _make_node(root / path, major, minor, mode)
        paths.append(f"/{path}")
    return paths


def _numbers(file: Path, *patterns: str) -> Iterator[int]:
    text = file.read_text()
    for pattern in patterns:
        if not (match := re.search(pattern, text, re.MULTILINE)):
            raise OSError(f"{file} has no line that matches '{pattern}'")
        yield int(match[1])


def _make_node(node: Path, major: int, minor: int, mode: int) -> None:
    number = os.makedev(major, minor)
    # The major number can change when the kernel module is loaded again.
    if node.is_char_device() and node.stat().st_rdev != number:
        node.unlink()
    if not node.exists():
        node.parent.mkdir(exist_ok=True)
        try:
            os.mknod(node, stat.S_IFCHR | mode, number)
        except OSError as error:
            raise OSError(f"cannot create {node}: {error.strerror}") from error
