"""reslice on a sandbox cluster: its real processes, under the shipped accounts."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import yaml

from reslice.model.data import data_folder
from reslice.model.names import ASSIGNMENT_ANNOTATION, NAMESPACE
from reslice.model.records import Json
from reslice.sandbox.client import ApiError
from reslice.sandbox.controlplane import ControlPlane
from reslice.sandbox.driver import Machine
from reslice.sandbox.observer import pod_with
from reslice.sandbox.processes import Process, wait_until

_BASE = ("namespace", "admission", "rbac", "priorityclass", "geometries")
"""Not the workloads: the sandbox runs them as plain processes."""
DRA_GATES = ("DRAPartitionableDevices", "DRAExtendedResource")
_DRA = ("admission", "rbac", "classes")
_WEBHOOK = ("admission", "rbac", "certificates", "configuration")


class KubeletNode(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def kubelet_dir(self) -> Path: ...


def objects_in(path: Path) -> list[Json]:
    return list(yaml.load_all(path.read_bytes(), yaml.CSafeLoader))


def install(plane: ControlPlane) -> None:
    files = [
        *data_folder("crds").glob("*.yaml"),
        *(data_folder("manifests") / "base" / f"{name}.yaml" for name in _BASE),
    ]
    plane.client.apply(body for path in files for body in objects_in(path))
    plane.create_namespace(NAMESPACE)
    wait_until(lambda: _policies_in_force(plane), "the admission policies to take effect")


def install_dra(plane: ControlPlane) -> None:
    """What `manifests/dra/` adds. The plane needs `DRA_GATES`, and a controller for claims."""
    files = (data_folder("manifests") / "dra" / f"{name}.yaml" for name in _DRA)
    plane.client.apply(body for path in files for body in objects_in(path))


def _policies_in_force(plane: ControlPlane) -> bool:
    """The server loads them in order, up to a second late. This tries the last one."""
    forbidden = {"metadata": {"name": "reslice-never-create-this"}}
    try:
        plane.client.post(f"/api/v1/namespaces/{NAMESPACE}/configmaps", forbidden, dryRun="All")
    except ApiError as error:
        return "ValidatingAdmissionPolicy" in error.message
    return False


def planner(
    plane: ControlPlane, flags: Sequence[str] = (), name: str = "planner", module: str = "reslice"
) -> Process:
    """`name` is that of its log and kubeconfig in `plane.root`."""
    command = [sys.executable, "-m", module, "planner", *flags]
    return _start(plane, "reslice-planner", name, command)


def install_webhook(plane: ControlPlane, address: str) -> None:
    """The shipped objects, except that the API server calls `address` and not a Service."""
    objects = _webhook_objects()
    for body in objects:
        for entry in body.get("webhooks", ()):
            path = entry["clientConfig"]["service"]["path"]
            entry["clientConfig"] = {"url": f"https://{address}{path}"}
    plane.client.apply(objects)


def remove_webhook(plane: ControlPlane) -> None:
    for body in reversed(_webhook_objects()):
        with suppress(ApiError):
            plane.client.delete(plane.client.path_of(body))


def _webhook_objects() -> list[Json]:
    folder = data_folder("manifests") / "base/webhook"
    return [body for name in _WEBHOOK for body in objects_in(folder / f"{name}.yaml")]


def webhook(
    plane: ControlPlane, address: str, flags: Sequence[str] = (), name: str = "webhook"
) -> Process:
    """Several may have one address, and then share its connections as behind a Service."""
    command = [sys.executable, "-m", "reslice", "webhook", f"--address={address}", *flags]
    return _start(plane, "reslice-webhook", name, command)


def webhook_answers(plane: ControlPlane) -> bool:
    """It takes the assignment off every new pod."""
    trial = pod_with("trial", {})
    trial["metadata"]["annotations"] = {ASSIGNMENT_ANNOTATION: ""}
    admitted = plane.client.post("/api/v1/namespaces/default/pods", trial, dryRun="All")
    return ASSIGNMENT_ANNOTATION not in admitted["metadata"].get("annotations", {})


def agent(
    plane: ControlPlane, node: KubeletNode, machine: Machine, flags: Sequence[str] = ()
) -> Process:
    command = [
        *(sys.executable, "-m", "reslice.sandbox.driver", str(machine.directory)),
        *("reslice", "agent", f"--node={node.name}", f"--kubelet-dir={node.kubelet_dir}"),
        *(f"--state-dir={machine.directory / 'agent'}", *flags),
    ]
    its_node = {"apiVersion": "v1", "kind": "Node", "name": node.name}
    return _start(plane, "reslice-agent", f"agent-{node.name}", command, its_node)


def _start(
    plane: ControlPlane,
    account: str,
    name: str,
    command: Sequence[str],
    bound_to: Json | None = None,
) -> Process:
    kubeconfig = plane.root / f"{name}.kubeconfig"
    plane.client.kubeconfig_for(NAMESPACE, account, kubeconfig, bound_to)
    # The user's own settings could point the agent at the real driver.
    unset = {variable: "" for variable in os.environ if variable.startswith("RESLICE_")}
    # The client copies certificates to temporary files, which a killed process leaves behind.
    env = unset | {"KUBECONFIG": str(kubeconfig), "TMPDIR": str(plane.root)}
    return Process(command, plane.root / f"{name}.log", env)
