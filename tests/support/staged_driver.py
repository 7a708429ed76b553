"""A simulated machine's driver root and /proc, with plain files for device nodes."""

import asyncio
import os
from dataclasses import replace

from reslice.agent.runtime.delivery import Delivery
from reslice.sandbox.driver import Machine, SimulatedGpu
from tests.support.fake_ctk import CONTROL_NODES, capability_minors, devices_of, write_fake_ctk


class StagedDriver:
    """One GPU with two slices, and one whole GPU. No capability node exists at first."""

    def __init__(self, folder, monkeypatch):
        gpus = [
            SimulatedGpu("A100-80GB", instances=["1g.10gb@0", "3g.40gb@4"]),
            SimulatedGpu("A100-80GB", mig=False),
        ]
        self.machine = Machine.create(folder / "machine", gpus)
        self.root, self.proc = folder / "driver-root", folder / "proc"
        for node in (*CONTROL_NODES, "/dev/nvidia0", "/dev/nvidia1"):
            _write(self.root / node.lstrip("/"), "")
        _write(self.proc / "devices", "195 nvidia\n240 nvidia-caps\n")
        monkeypatch.setattr(os, "mknod", lambda path, mode, device: path.touch())
        self._delivery = Delivery(
            driver_root=self.root,
            cdi_dir=folder / "cdi",
            nvidia_ctk=write_fake_ctk(folder, self.machine.directory),
            proc=self.proc,
        )

    def delivery(self, *strategies, **fields):
        if strategies:
            fields["strategies"] = frozenset(strategies)
        return replace(self._delivery, **fields)

    def devices(self):
        """The devices that exist now, after bringing /proc up to date with them."""
        devices = devices_of(self.machine)
        for device in (device for device in devices if device.is_slice):
            gpu = self.proc / f"driver/nvidia/capabilities/gpu{device.minor}/mig"
            instance = gpu / f"gi{device.gpu_instance_id}"
            folders = (instance, instance / f"ci{device.compute_instance_id}")
            for folder, minor in zip(folders, capability_minors(device), strict=True):
                _write(folder / "access", f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\n")
        return devices


def prepare(delivery, devices):
    return asyncio.run(delivery.prepare(devices))


def _write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
