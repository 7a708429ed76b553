"""The device nodes through which a container reaches a GPU or a slice."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from reslice.agent.hardware.devices import DeviceAddress
from reslice.agent.hardware.driver_root import provide_capability_nodes
from reslice.agent.runtime.roots import Root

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
