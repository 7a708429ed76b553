"""A stand-in for `nvidia-ctk cdi generate --device-id=none`, over a staged driver's root.

As the real one does, it leaves out the nodes that it cannot find, and still exits with 0.
"""

import argparse
import json
import re
import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path

CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
HOOKS = ("update-ldcache", "enable-cuda-compat", "disable-device-node-modification")
HOOKS += ("update-application-profile",)
_FOLDERS = ("usr/lib64", "usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "lib64")


def write_fake_ctk(folder: Path) -> Path:
    """Each run adds a line to `runs` beside the program."""
    program, command = folder / "nvidia-ctk", shlex.join([sys.executable, "-IS", __file__])
    program.write_text(f'#!/bin/sh\necho "$@" >> {folder}/runs\nexec {command} "$@"\n')
    program.chmod(0o755)
    return program


def _cdi_name(text):
    if not re.fullmatch(r"[A-Za-z]([\w.-]*[A-Za-z0-9])?", text):
        raise ValueError(text)
    return text


def _parse(arguments):
    """The real flags that it can honour. It refuses all others, and abbreviations."""
    parser = argparse.ArgumentParser("nvidia-ctk", allow_abbrev=False)
    parser.add_argument("group", choices=["cdi"])
    parser.add_argument("command", choices=["generate"])
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--format", choices=["json"], required=True)
    parser.add_argument("--mode", choices=["auto", "nvml"])
    parser.add_argument("--device-id", choices=["none"], required=True)
    parser.add_argument("--driver-root", type=Path, default=Path("/"))
    parser.add_argument("--dev-root", type=Path)
    parser.add_argument("--library-search-path", type=Path, action="append")
    parser.add_argument("--nvidia-cdi-hook-path", default="/usr/bin/nvidia-cdi-hook")
    parser.add_argument("--vendor", type=_cdi_name, default="nvidia.com")
    parser.add_argument("--class", type=_cdi_name, default="gpu", dest="class_")
    return parser.parse_args(arguments)


def _spec(flags):
    root, hook = flags.driver_root, flags.nvidia_cdi_hook_path
    folders = flags.library_search_path or [root / folder for folder in _FOLDERS]
    libraries = [library for folder in folders for library in folder.glob("libcuda.so.*.*")]
    if not libraries:
        message = "failed to generate CDI spec: libcuda.so.*.* not found"
        sys.exit(f'time="{datetime.now(UTC).isoformat()}" level=error msg="{message}"')
    nodes = {path: (flags.dev_root or root) / path.lstrip("/") for path in CONTROL_NODES}
    command = [Path(hook).name, *(["hook"] if Path(hook).name == "nvidia-ctk" else [])]
    return {
        "cdiVersion": "0.5.0",
        "kind": f"{flags.vendor}/{flags.class_}",
        "devices": [{"name": "none", "containerEdits": {"env": ["NVCT_EMPTY_DEVICE="]}}],
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": [
                {"path": path, "major": 240}
                | ({} if str(host) == path else {"hostPath": str(host)})
                for path, host in nodes.items()
                if host.exists()
            ],
            "hooks": [
                {"hookName": "createContainer", "path": hook, "args": [*command, name]}
                for name in HOOKS
            ],
            "mounts": [
                {
                    "hostPath": str(it),
                    "containerPath": f"/{it.relative_to(root)}",
                    "options": ["ro"],
                }
                for it in libraries
            ],
        },
    }


if __name__ == "__main__":
    flags = _parse(sys.argv[1:])
    flags.output.write_text(json.dumps(_spec(flags)))
