"""A stand-in for `nvidia-ctk cdi generate` that lists the devices of a simulated machine.

It assumes that every device node exists, unless a test has staged a driver root in which
dev/nvidiactl is a plain file. Then it omits missing nodes and exits with 0, as the real one does.
"""

import argparse
import json
import re
import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path

import pynvml
import yaml

from reslice.agent.gpus.devices import DeviceAddress
from reslice.sandbox.driver import Machine

CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
LIBCUDA = "/usr/lib64/libcuda.so.580.65.06"


def write_fake_ctk(folder: Path, machine_dir: Path) -> Path:
    program = folder / "nvidia-ctk"
    command = shlex.join([sys.executable, "-P", __file__, str(machine_dir.resolve())])
    program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    program.chmod(0o755)
    return program


def devices_of(machine: Machine) -> list[DeviceAddress]:
    """Every slice, and every GPU that is not in MIG mode."""
    machine.install()
    try:
        pynvml.nvmlInit()
        return [device for gpu in range(machine.gpu_count()) for device in _on_gpu(machine, gpu)]
    finally:
        machine.uninstall()


def _on_gpu(machine, gpu):
    minor = machine.minor_number(gpu)
    if not machine.mig_enabled(gpu):
        yield DeviceAddress(machine.gpu_uuid(gpu), minor)
        return
    parent = pynvml.nvmlDeviceGetHandleByIndex(gpu)
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, index)
        except pynvml.NVMLError_NotFound:
            continue
        yield DeviceAddress(
            pynvml.nvmlDeviceGetUUID(handle),
            minor,
            pynvml.nvmlDeviceGetGpuInstanceId(handle),
            pynvml.nvmlDeviceGetComputeInstanceId(handle),
        )


def capability_minors(device: DeviceAddress) -> tuple[int, int]:
    """The driver's numbering: 15 GPU instances a GPU, each followed by 8 compute instances."""
    first = 3 + 9 * (15 * device.minor + device.gpu_instance_id)
    return first, first + 1 + device.compute_instance_id


def nodes_of(device: DeviceAddress) -> list[str]:
    minors = capability_minors(device) if device.is_slice else ()
    return [f"/dev/nvidia{device.minor}", *(f"/dev/nvidia-caps/nvidia-cap{n}" for n in minors)]


def _cdi_name(text):
    if not re.fullmatch(r"[A-Za-z]([\w.-]*[A-Za-z0-9])?", text):
        raise ValueError(text)
    return text


def _parse(arguments):
    """The real flags that it can honour. It refuses all others, and abbreviations."""
    parser = argparse.ArgumentParser("nvidia-ctk", allow_abbrev=False)
    parser.add_argument("group", choices=["cdi"])
    parser.add_argument("command", choices=["generate"])
    parser.add_argument("--output", type=Path)
    parser.add_argument("--format", choices=["json", "yaml"], default="yaml")
    parser.add_argument("--mode", "--discovery-mode", choices=["auto", "nvml"])
    parser.add_argument("--driver-root", type=Path, default=Path("/"))
    parser.add_argument("--dev-root", type=Path)
    parser.add_argument("--device-name-strategy", choices=["index", "uuid"], action="append")
    parser.add_argument(
        "--nvidia-cdi-hook-path", "--nvidia-ctk-path", default="/usr/bin/nvidia-cdi-hook"
    )
    parser.add_argument("--vendor", "--cdi-vendor", type=_cdi_name, default="nvidia.com")
    parser.add_argument("--class", "--cdi-class", type=_cdi_name, default="gpu", dest="class_")
    return parser.parse_args(arguments)


def _spec(flags, devices):
    dev_root = flags.dev_root or flags.driver_root
    staged = (dev_root / "dev/nvidiactl").is_file()

    def device_nodes(paths):
        found = {path: dev_root / path.lstrip("/") for path in paths}
        return [
            {"path": path} | ({} if str(host) == path else {"hostPath": str(host)})
            for path, host in found.items()
            if host.exists() or not staged
        ]

    named = {
        device.uuid if strategy == "uuid" else str(index): nodes_of(device)
        for index, device in enumerate(devices)
        for strategy in flags.device_name_strategy or ("index", "uuid")
    }
    named["all"] = [node for device in devices for node in nodes_of(device)]
    hook = flags.nvidia_cdi_hook_path
    return {
        "cdiVersion": "0.5.0",
        "kind": f"{flags.vendor}/{flags.class_}",
        "devices": [
            {"name": name, "containerEdits": {"deviceNodes": device_nodes(paths)}}
            for name, paths in named.items()
        ],
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": device_nodes(CONTROL_NODES),
            "hooks": [
                {
                    "hookName": "createContainer",
                    "path": hook,
                    "args": [Path(hook).name, "update-ldcache", "--folder", "/usr/lib64"],
                }
            ],
            "mounts": [
                {
                    "hostPath": str(flags.driver_root / LIBCUDA.lstrip("/")),
                    "containerPath": LIBCUDA,
                    "options": ["ro", "nosuid", "nodev", "rbind", "rprivate"],
                }
            ],
        },
    }


def _fail(message):
    sys.exit(f'time="{datetime.now(UTC).isoformat()}" level=error msg="{message}"')


def _main(machine_dir, *arguments):
    flags = _parse(arguments)
    try:
        spec = _spec(flags, devices_of(Machine(Path(machine_dir))))
    except pynvml.NVMLError as error:
        _fail(f"failed to generate CDI spec: {error}")
    if not all(device["containerEdits"]["deviceNodes"] for device in spec["devices"]):
        _fail("failed to write spec: invalid device, empty device edits")
    text = json.dumps(spec) if flags.format == "json" else yaml.safe_dump(spec)
    if flags.output:
        flags.output.write_text(text)
    else:
        print(text)


if __name__ == "__main__":
    _main(*sys.argv[1:])
