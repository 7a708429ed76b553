"""What NVIDIA's driver puts on a node: a library, device nodes and files in /proc.

The library is standins/nvml.c, and the device nodes are dead.
"""

import ctypes
import itertools
from dataclasses import dataclass

from tests.shipped import downloads
from tests.shipped.commands import run, write
from tests.shipped.images import STANDINS
from tests.shipped.node import make_device

VERSION = "580.65.06"
LIBRARIES = "usr/lib/x86_64-linux-gnu"
ROOT = "/var/lib/driver"
"""Where the files wait on the node, until a platform puts them in their place."""
PROC_HOOK = f"{ROOT}/proc/hook"

_GPU_MAJOR, _CAPS_MAJOR, _UVM_MAJOR = 195, 510, 511
_CONTROL_NODES = {
    "nvidiactl": (_GPU_MAJOR, 255),
    "nvidia-uvm": (_UVM_MAJOR, 0),
    "nvidia-uvm-tools": (_UVM_MAJOR, 1),
}
_PROC_DEVICES = f"""Character devices:
{_GPU_MAJOR} nvidia
{_GPU_MAJOR} nvidiactl
{_CAPS_MAJOR} nvidia-caps
{_UVM_MAJOR} nvidia-uvm

Block devices:
"""
# A kernel module shows its files in every /proc. runc refuses such mounts, so a hook makes them.
_PROC_HOOK = f"""#!/bin/sh -e
cat >/dev/null
mount --bind {ROOT}/proc/devices proc/devices
mount --bind {ROOT}/proc/driver proc/driver
"""


@dataclass(frozen=True)
class Device:
    """A slice, or with the profile `whole` a GPU whose MIG is off."""

    uuid: str
    profile: str
    gpu: int
    minor: int
    instance_id: int | None = None
    serial: int | None = None
    """Differs when an instance is made again in the same place."""

    def nodes(self):
        """Return the major and minor number of each node that a container needs, by its path."""
        nodes = _CONTROL_NODES | {f"nvidia{self.minor}": (_GPU_MAJOR, self.minor)}
        if self.instance_id is not None:
            for minor in _capability_minors(self.minor, self.instance_id):
                nodes[f"nvidia-caps/nvidia-cap{minor}"] = _CAPS_MAJOR, minor
        return {f"/dev/{name}": numbers for name, numbers in nodes.items()}


class Driver:
    def __init__(self, node, mig_modes):
        # Not through the node's mounts, which the loaded library would keep alive.
        root = node.folder / "var-lib/driver"
        write(root / "dev/gpus/state", "")
        minors = range(len(mig_modes))
        nodes = _CONTROL_NODES | {f"nvidia{minor}": (_GPU_MAJOR, minor) for minor in minors}
        for name, numbers in nodes.items():
            make_device(root / "dev" / name, *numbers)
        _write_proc(root / "proc", minors)
        self._library = ctypes.CDLL(str(_write_libraries(root / LIBRARIES)))
        for mig in mig_modes:
            assert self._library.addGpu(mig) == 0

    def devices(self):
        lines = (line.split() for line in self._describe()[1:])
        return [Device(uuid, profile, *map(int, numbers)) for uuid, profile, *numbers in lines]

    def slices(self):
        """Return the profiles of the slices that exist, sorted."""
        return sorted(device.profile for device in self.devices() if device.profile != "whole")

    def changes(self):
        """Return how many calls have tried to change a GPU."""
        return int(self._describe()[0])

    def raise_xid(self, gpu, xid):
        assert self._library.raiseXid(gpu, xid) == 0

    def _describe(self):
        text = ctypes.create_string_buffer(1 << 16)
        assert self._library.describe(text) == 0
        return text.value.decode().splitlines()


def _write_libraries(folder):
    write(folder / f"libcuda.so.{VERSION}", "")
    library = folder / f"libnvidia-ml.so.{VERSION}"
    run(
        *("cc", "-std=gnu11", "-Wall", "-fPIC", "-shared", f'-DDRIVER_VERSION="{VERSION}"'),
        *("-isystem", downloads.nvml_headers(), "-Wl,-Bsymbolic,-soname,libnvidia-ml.so.1"),
        *(STANDINS / "nvml.c", "-o", library),
    )
    (folder / "libnvidia-ml.so.1").symlink_to(library.name)
    return library


def _capability_minors(gpu_minor, instance_id):
    """The driver's numbering: 15 GPU instances a GPU, each followed by 8 compute instances."""
    first = 3 + 9 * (15 * gpu_minor + instance_id)
    return first, first + 1


def _write_proc(folder, gpu_minors):
    write(folder / "hook", _PROC_HOOK, 0o755)
    write(folder / "devices", _PROC_DEVICES)
    for gpu, gi in itertools.product(gpu_minors, range(15)):
        for name, minor in zip(
            (f"gi{gi}", f"gi{gi}/ci0"), _capability_minors(gpu, gi), strict=True
        ):
            write(
                folder / f"driver/nvidia/capabilities/gpu{gpu}/mig/{name}/access",
                f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\nDeviceFileModify: 1\n",
            )
