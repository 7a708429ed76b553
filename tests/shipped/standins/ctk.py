#!/opt/reslice/bin/python
"""A stand-in for `nvidia-ctk cdi generate`, which the image gets in place of the Go stage's.

Like the real one, it loads NVML from the driver's root, and leaves out nodes that it cannot find.
"""

import argparse
import ctypes
import json
import re
import sys
from contextlib import suppress
from pathlib import Path

import pynvml

LIBRARIES = "usr/lib/x86_64-linux-gnu"
CONTROL_NODES = "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"


def parse():
    """Accept the real flags that this can honour, and refuse all others."""
    parser = argparse.ArgumentParser("nvidia-ctk", allow_abbrev=False)
    parser.add_argument("--version", action="version", version="a stand-in for nvidia-ctk")
    parser.add_argument("group", choices=["cdi"])
    parser.add_argument("command", choices=["generate"])
    parser.add_argument("--mode", choices=["nvml"], required=True)
    parser.add_argument("--format", choices=["json"], required=True)
    parser.add_argument("--device-name-strategy", choices=["uuid"])
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--vendor", default="nvidia.com")
    parser.add_argument("--class", default="gpu", dest="class_")
    parser.add_argument("--driver-root", type=Path, default=Path("/"))
    parser.add_argument("--dev-root", type=Path)
    parser.add_argument("--nvidia-cdi-hook-path", type=Path, default="/usr/bin/nvidia-cdi-hook")
    parser.add_argument("--device-id", choices=["none"])
    return parser.parse_args()


def devices():
    """Yield the UUID and node names of each slice, and of each GPU whose MIG is off."""
    for index in range(pynvml.nvmlDeviceGetCount()):
        gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
        minor = pynvml.nvmlDeviceGetMinorNumber(gpu)
        if not pynvml.nvmlDeviceGetMigMode(gpu)[0]:
            yield pynvml.nvmlDeviceGetUUID(gpu), [f"nvidia{minor}"]
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
            with suppress(pynvml.NVMLError_NotFound):
                mig = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot)
                yield pynvml.nvmlDeviceGetUUID(mig), [f"nvidia{minor}", *capabilities(minor, mig)]


def capabilities(minor, mig):
    gi, ci = pynvml.nvmlDeviceGetGpuInstanceId(mig), pynvml.nvmlDeviceGetComputeInstanceId(mig)
    folder = Path(f"/proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{gi}")
    for access in (folder / "access", folder / f"ci{ci}/access"):
        yield "nvidia-caps/nvidia-cap" + re.search(r"Minor: (\d+)", access.read_text())[1]


def generate(flags):
    def nodes(names):
        found = {name: (flags.dev_root or flags.driver_root) / "dev" / name for name in names}
        return [
            {"path": f"/dev/{name}", "hostPath": str(path)}
            for name, path in found.items()
            if path.exists()
        ]

    libraries = flags.driver_root / LIBRARIES
    ctypes.CDLL(str(libraries / "libnvidia-ml.so.1"))  # pynvml then finds it by its soname.
    pynvml.nvmlInit()
    if flags.device_id == "none":
        entries = {"none": {"env": ["NVCT_EMPTY_DEVICE="]}}
    else:  # As the released agent calls it.
        entries = {uuid: {"deviceNodes": nodes(names)} for uuid, names in devices()}
    hook = flags.nvidia_cdi_hook_path
    return {
        "cdiVersion": "0.5.0",
        "kind": f"{flags.vendor}/{flags.class_}",
        "devices": [{"name": name, "containerEdits": edits} for name, edits in entries.items()],
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": nodes(CONTROL_NODES),
            "hooks": [
                {
                    "hookName": "createContainer",
                    "path": str(hook),
                    "args": [hook.name, "update-ldcache", "--folder", f"/{LIBRARIES}"],
                }
            ],
            "mounts": [
                {
                    "hostPath": str(library),
                    "containerPath": f"/{LIBRARIES}/{library.name}",
                    "options": ["ro", "nosuid", "nodev", "rbind", "rprivate"],
                }
                for library in libraries.glob("libcuda.so.*.*")
            ],
        },
    }


if __name__ == "__main__":
    flags = parse()
    try:
        flags.output.write_text(json.dumps(generate(flags)))
    except (OSError, pynvml.NVMLError) as error:
        sys.exit(f"failed to generate CDI spec: {error!r}")
