"""A GPU node's files below one folder, with plain files for its device nodes."""

import _ctypes
import json
import shutil
from dataclasses import replace
from pathlib import Path

from reslice.agent.hardware.devices import Device, DeviceAddress
from reslice.agent.runtime.cdi import SPEC_FILE
from reslice.agent.runtime.delivery import Delivery
from reslice.agent.runtime.settings import Settings
from reslice.model.layouts import WHOLE, Instance, Slice
from tests.support.fake_ctk import CONTROL_NODES, HOOKS, write_fake_ctk

VERSION = "580.65.06"
OPERATOR_DRIVER, OPERATOR_TOOLKIT = "/run/nvidia/driver", "/usr/local/nvidia/toolkit"
TOOLKIT_READY = "/run/nvidia/validations/toolkit-ready"
GKE = "/home/kubernetes/bin/nvidia"
CDI_ON = '[nvidia-container-runtime]\nmode = "cdi"\n'
CDI_OFF = '[nvidia-container-runtime]\nmode = "auto"\n'


def slice_of(gpu, instance_id, profile="1g.10gb", **changes):
    address = DeviceAddress(
        f"MIG-{gpu}-{instance_id}", gpu, instance_id, 0, f"00000000:0{gpu}:00.0"
    )
    address = replace(address, **changes)
    return Device(Slice(gpu, Instance(profile, instance_id)), (address.uuid,), address, 0)


def whole(gpu):
    address = DeviceAddress(f"GPU-{gpu}", gpu, pci_bus_id=f"00000000:0{gpu}:00.0")
    return Device(Slice(gpu, WHOLE), (address.uuid,), address, 0)


def capability_minors(gpu, instance_id):
    """The driver's numbering: 15 GPU instances a GPU, each followed by 8 compute instances."""
    first = 3 + 9 * (15 * gpu + instance_id)
    return first, first + 1


def nodes_of(device):
    gpu, instance_id = device.address.minor, device.address.gpu_instance_id
    minors = () if instance_id is None else capability_minors(gpu, instance_id)
    return [f"/dev/nvidia{gpu}", *(f"/dev/nvidia-caps/nvidia-cap{n}" for n in minors)]


class StagedHost:
    """Has two GPUs in /proc, and at first neither a driver nor a toolkit."""

    def __init__(self, folder):
        self.root, self.state = folder / "host", folder / "state"
        self.cdi_dir = self.path("/run/cdi")
        self.state.mkdir(parents=True)
        self.ctk = write_fake_ctk(folder)
        self.write("/proc/devices", "195 nvidia\n240 nvidia-caps\n")
        self.write("/proc/sys/kernel/random/boot_id", "first\n")
        self.show_capabilities()

    def show_capabilities(self):
        for gpu, instance_id in ((gpu, it) for gpu in range(2) for it in range(15)):
            instance = f"/proc/driver/nvidia/capabilities/gpu{gpu}/mig/gi{instance_id}"
            for name, minor in zip(("", "/ci0"), capability_minors(gpu, instance_id), strict=True):
                text = f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\n"
                self.write(f"{instance}{name}/access", text)

    def path(self, *parts):
        return self.root.joinpath(*(part.lstrip("/") for part in parts))

    def write(self, path, text="", mode=0o644):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(text)
        self.path(path).chmod(mode)

    def remove(self, path):
        shutil.rmtree(self.path(path)) if self.path(path).is_dir() else self.path(path).unlink()

    def install_driver(self, root="/", folder="usr/lib64", dev_root=None, version=VERSION):
        for old in self.path(root, folder).glob("lib*"):
            old.unlink()
        for name in ("libnvidia-ml", "libcuda"):
            self.write(f"{root}/{folder}/{name}.so.{version}")
        self.path(root, folder, "libnvidia-ml.so.1").symlink_to(f"libnvidia-ml.so.{version}")
        for node in (*CONTROL_NODES, "/dev/nvidia0", "/dev/nvidia1"):
            self.write(f"{dev_root or root}{node}")
        return self

    def make_library_loadable(self, root):
        """Any shared library will do beside the simulated driver."""
        shutil.copy(_ctypes.__file__, self.path(root, f"usr/lib64/libnvidia-ml.so.{VERSION}"))

    def make_capability_nodes(self, dev_root="/"):
        """For an agent that may not call mknod."""
        for minor in range(capability_minors(2, 0)[0]):
            self.write(f"{dev_root}/dev/nvidia-caps/nvidia-cap{minor}")
        return self

    def install_hook(self, path, known=HOOKS):
        """It exits with 3 on any other command, as before toolkit 1.18."""
        self.write(
            path, f'#!/bin/sh\ncase "$*" in *{"*|*".join(known)}*) ;; *) exit 3; esac', 0o755
        )
        return self

    def install_operators_toolkit(self, config=CDI_ON, folder=OPERATOR_TOOLKIT):
        self.install_hook(f"{folder}/nvidia-cdi-hook")
        self.write(f"{folder}/.config/nvidia-container-runtime/config.toml", config)
        if config == CDI_ON:
            spec = f"containerEdits:\n  hooks:\n    - path: {folder}/nvidia-cdi-hook\n"
            self.write("/run/cdi/management.nvidia.com-gpu.yaml", spec)
        self.write(TOOLKIT_READY)
        return self

    def delivery(self, *strategies, **changes):
        """As the default install sets it up."""
        settings = Settings(
            frozenset(strategies) or None,
            pass_device_specs=True,
            host_root=self.root,
            cdi_dir=self.cdi_dir,
            nvidia_ctk=self.ctk,
            kernel_root=self.root,
        )
        return Delivery(replace(settings, **changes), self.state)

    def spec(self, file=SPEC_FILE):
        return json.loads((self.cdi_dir / file).read_text())

    def listed(self, file=SPEC_FILE):
        return {
            device["name"]: [node["path"] for node in device["containerEdits"]["deviceNodes"]]
            for device in self.spec(file)["devices"]
        }

    @property
    def ctk_runs(self):
        runs = Path(self.ctk.parent, "runs")
        return len(runs.read_text().splitlines()) if runs.exists() else 0
