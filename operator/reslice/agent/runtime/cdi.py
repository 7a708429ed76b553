"""The node's CDI spec: nvidia-ctk generates it, and only complete entries are published."""

import asyncio
import contextlib
import json
import logging
import re
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_log = logging.getLogger(__name__)

# Kind and file name are those of NVIDIA's plugin. A device named in two files resolves in
# neither, and containers that the plugin served still ask for this kind when they restart.
VENDOR = "k8s.device-plugin.nvidia.com"
KIND = f"{VENDOR}/gpu"
SPEC_FILE = f"{VENDOR}-gpu.json"

TIMEOUT_SECONDS = 30.0
_CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")

Spec = dict[str, Any]


@dataclass(frozen=True)
class Toolkit:
    """How to run nvidia-ctk. `root` is the driver as we see it; the rest are host paths."""

    program: str | Path
    root: Path
    host_root: Path
    hook: Path


@dataclass(frozen=True)
class Needs:
    """What a device's entry must list: these nodes, and so many capability nodes."""

    nodes: Collection[str]
    capabilities: int


async def refresh(folder: Path, toolkit: Toolkit, devices: Mapping[str, Needs]) -> dict[str, str]:
    """Make the spec list exactly the usable devices. Return why each other one is not usable."""
    file = folder / SPEC_FILE
    published = _read(file)
    failure = None
    try:
        # nvidia-ctk fails on a node with no devices.
        spec = await _generate(toolkit) if devices else {}
    except OSError as error:
        _log.warning("Keeping the previous CDI spec: %s", error)
        spec, failure = published, str(error)

    faults = _faults(spec, devices)
    usable = devices.keys() - faults.keys()
    entries = [entry for entry in spec.get("devices", ()) if entry["name"] in usable]
    try:
        if not entries:
            # Runtimes reject a spec with no devices.
            file.unlink(missing_ok=True)
        elif (wanted := spec | {"devices": entries}) != published:
            _write(file, wanted)
    except OSError as error:
        failure = f"cannot write {file}: {error.strerror}"
        _log.warning("Keeping the previous CDI spec: %s", failure)
        faults = _faults(published, devices)
    return {uuid: failure or fault for uuid, fault in faults.items()}


def _faults(spec: Spec, devices: Mapping[str, Needs]) -> dict[str, str]:
    """nvidia-ctk leaves out nodes that it cannot find, and still exits with 0."""
    entries = {entry["name"]: entry for entry in spec.get("devices", ())}
    faults = {}
    for uuid, needs in devices.items():
        if uuid not in entries:
            faults[uuid] = "nvidia-ctk does not list it"
            continue
        nodes = {node["path"] for node in _edits(spec, "deviceNodes")}
        nodes |= {node["path"] for node in _edits(entries[uuid], "deviceNodes")}
        capabilities = sum(node.startswith("/dev/nvidia-caps/") for node in nodes)
        if missing := [node for node in (*_CONTROL_NODES, *needs.nodes) if node not in nodes]:
            faults[uuid] = f"nvidia-ctk did not find {', '.join(missing)} in the driver's root"
        elif capabilities < needs.capabilities:
            faults[uuid] = (
                f"nvidia-ctk found {capabilities} of its {needs.capabilities} nodes "
                "in /dev/nvidia-caps"
            )
    return faults


def _edits(owner: Spec, kind: str) -> list[Spec]:
    return (owner.get("containerEdits") or {}).get(kind) or []


async def _generate(toolkit: Toolkit) -> Spec:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "spec.json")
        await _run(
            Path(scratch, "log"),
            toolkit.program,
            "cdi",
            "generate",
            "--mode=nvml",
            f"--vendor={VENDOR}",
            "--class=gpu",
            "--device-name-strategy=uuid",
            f"--driver-root={toolkit.root}",
            f"--nvidia-cdi-hook-path={toolkit.hook}",
            "--format=json",
            f"--output={output}",
        )
        spec = _read(output)
    if not spec:
        raise OSError(f"{toolkit.program} wrote no valid CDI spec")
    for owner in (spec, *spec["devices"]):
        for edit in (*_edits(owner, "deviceNodes"), *_edits(owner, "mounts")):
            if (path := Path(edit.get("hostPath", ""))).is_relative_to(toolkit.root):
                edit["hostPath"] = str(toolkit.host_root / path.relative_to(toolkit.root))
    return spec


async def _run(log: Path, program: str | Path, *arguments: str) -> None:
    with log.open("wb") as sink:
        try:
            process = await asyncio.create_subprocess_exec(
                program, *arguments, stdout=sink, stderr=sink
            )
        except OSError as error:
            raise OSError(f"cannot run {program}: {error.strerror}") from error
    try:
        status = await asyncio.wait_for(process.wait(), TIMEOUT_SECONDS)
    except TimeoutError:
        raise OSError(f"{program} did not finish within {TIMEOUT_SECONDS:g} s") from None
    finally:
        # A process that is stuck in the GPU driver outlives SIGKILL.
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            process.kill()
            await asyncio.wait_for(process.wait(), 1)
    if status != 0:
        raise OSError(f"{program} exited with status {status}: {_last_message(log)}")


def _last_message(log: Path) -> str:
    """Drop the timestamp: a cause that differs on each retry would be written each time."""
    line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    return re.sub(r'^time="[^"]*" level=\w+ msg="?|"$', "", line) or "no message"


def _read(file: Path) -> Spec:
    """An absent or garbled file resolves nothing, like an empty one."""
    try:
        spec: Spec = json.loads(file.read_bytes())
        # Walks every field that this module reads later.
        _faults(spec, {entry["name"]: Needs((), 0) for entry in spec["devices"]})
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
    return spec if spec.get("kind") == KIND else {}


def _write(file: Path, spec: Spec) -> None:
    # Runtimes watch the folder and read every *.json and *.yaml file at once.
    draft = file.with_suffix(".tmp")
    file.parent.mkdir(parents=True, exist_ok=True)
    draft.write_text(json.dumps(spec, indent=2) + "\n")
    draft.replace(file)
