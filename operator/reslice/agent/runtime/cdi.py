"""The node's CDI specs. The agent writes each device's entry, around nvidia-ctk's common edits."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from reslice.agent.runtime.device_nodes import CONTROL_NODES, DeviceNodes
from reslice.agent.runtime.discovery import Platform

# Kinds and file names are those of NVIDIA's plugin. A device named in two files resolves in
# neither, and containers that the plugin served still ask for these kinds when they restart.
VENDOR = "k8s.device-plugin.nvidia.com"
SPEC_FILE = f"{VENDOR}-gpu.json"
_VERSION = "0.5.0"
"""The first with `hostPath`. A runtime rejects a spec whose version is newer than itself."""
_INDEX = re.compile(r"\d+(:\d+)?")

Spec = dict[str, Any]


def qualified_name(class_: str, name: str) -> str:
    return f"{VENDOR}/{class_}={name}"


def hook_command(hook: Path) -> list[str]:
    """A hook's arguments, up to its name."""
    return [hook.name, "hook"] if hook.name == "nvidia-ctk" else [hook.name]


def edits(owner: Spec, kind: str) -> list[Spec]:
    return (owner.get("containerEdits") or {}).get(kind) or []


def read(file: Path) -> Spec:
    """An absent or garbled file resolves nothing, like an empty one."""
    try:
        spec: Spec = json.loads(file.read_bytes())
        # Walks every field that is read later.
        _INDEX.match(spec["cdiVersion"])
        for entry in spec["devices"]:
            _INDEX.match(entry["name"])
        for owner in (spec, *spec["devices"]):
            for kind, key in (("deviceNodes", "path"), ("mounts", "hostPath"), ("hooks", "path")):
                for edit in edits(owner, kind):
                    "".join([edit[key], edit.get("hostPath", ""), *edit.get("args", ())])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
    return spec if spec.get("kind") == f"{VENDOR}/gpu" else {}


def flaw(spec: Spec, platform: Platform) -> str | None:
    """Why a container would not start with the spec's common edits, or would lack the driver."""
    driver = platform.driver
    nodes = {it["path"]: it.get("hostPath") or it["path"] for it in edits(spec, "deviceNodes")}
    if missing := [node for node in CONTROL_NODES if nodes.get(node) != driver.dev.host_path(node)]:
        return f"nvidia-ctk did not find {', '.join(missing)} in the driver's root"
    if any(hook["path"] != str(platform.cdi_hook) for hook in edits(spec, "hooks")):
        return f"the CDI spec calls another hook than {platform.cdi_hook}"
    wanted = [(driver.dev, path) for path in nodes.values()]
    wanted += [(driver.root, mount["hostPath"]) for mount in edits(spec, "mounts")]
    for root, path in wanted:
        if not (path.startswith(top := root.host_path("")) and root.has(path.removeprefix(top))):
            return f"the CDI spec needs {path}, which is not in the driver's root"
    return None


def publish(
    folder: Path,
    common: Spec,
    platform: Platform,
    devices: Mapping[str, DeviceNodes],
    held: Collection[str],
) -> None:
    """Make the specs list these devices, by UUID, and no stale one. Raises OSError."""
    entries = {uuid: _device_edits(platform, nodes) for uuid, nodes in devices.items()}
    entries = dict(_inherited(read(folder / SPEC_FILE), entries.values(), held)) | entries
    _write(folder, "gpu", common, entries)
    for class_ in {extra.class_ for extra in platform.extras}:
        extras = (extra for extra in platform.extras if extra.class_ == class_)
        _write(folder, class_, {}, {it.name: _edits(platform, it.nodes, it.files) for it in extras})


def _edits(platform: Platform, nodes: Iterable[str], files: Iterable[str] = ()) -> Spec:
    dev, root = platform.driver.dev, platform.driver.root
    options = ["ro", "nosuid", "nodev", "rbind", "rprivate"]
    mounts = [
        {"hostPath": root.host_path(f), "containerPath": f, "options": options} for f in files
    ]
    listed = [{"path": node, "hostPath": dev.host_path(node)} for node in nodes]
    return {"deviceNodes": listed} | ({"mounts": mounts} if mounts else {})


def _device_edits(platform: Platform, nodes: DeviceNodes) -> Spec:
    found = _edits(platform, (*nodes.compute, *nodes.drm))
    if nodes.links:
        links = (word for link in nodes.links for word in ("--link", link))
        args = [*hook_command(platform.cdi_hook), "create-symlinks", *links]
        found["hooks"] = [
            {"hookName": "createContainer", "path": str(platform.cdi_hook), "args": args}
        ]
    return found


def _inherited(
    published: Spec, current: Iterable[Spec], held: Collection[str]
) -> Iterator[tuple[str, Spec]]:
    """The earlier entries that a container may still need in order to restart."""
    by_nodes = {_compute_nodes(found["deviceNodes"]): found for found in current}
    listed = frozenset[str]().union(*by_nodes)
    for entry in published.get("devices", ()):
        name, nodes = entry["name"], _compute_nodes(edits(entry, "deviceNodes"))
        if _INDEX.fullmatch(name) and nodes in by_nodes:  # NVIDIA's plugin, by `deviceIDStrategy`.
            yield name, by_nodes[nodes]
        elif name in held and nodes and nodes.isdisjoint(listed):  # Its GPU is hidden, or silent.
            yield name, entry["containerEdits"]


def _compute_nodes(nodes: Iterable[Spec]) -> frozenset[str]:
    return frozenset(it["path"] for it in nodes if re.match(r"/dev/nvidia(\d|-caps/)", it["path"]))


def _write(folder: Path, class_: str, common: Spec, entries: Mapping[str, Spec]) -> None:
    write(folder / f"{VENDOR}-{class_}.json", f"{VENDOR}/{class_}", common, entries)


def write(file: Path, kind: str, common: Spec, entries: Mapping[str, Spec]) -> None:
    """Makes the file list these devices' edits, by name. Raises OSError."""
    spec = {
        "cdiVersion": max(common.get("cdiVersion", _VERSION), _VERSION),
        "kind": kind,
        "containerEdits": common.get("containerEdits", {}),
        "devices": [{"name": name, "containerEdits": found} for name, found in entries.items()],
    }
    content = json.dumps(spec).encode() + b"\n"
    try:
        if not entries:
            file.unlink(missing_ok=True)  # Runtimes reject a spec with no devices.
        elif not (file.is_file() and file.read_bytes() == content):
            # Runtimes watch the folder and read every *.json and *.yaml file at once.
            draft = file.with_suffix(".tmp")
            file.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(content)
            draft.replace(file)
    except OSError as error:
        raise OSError(f"cannot write {file}: {error.strerror}") from error
