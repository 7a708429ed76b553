"""A real kubelet with containerd and runc, confined to private namespaces.

The node has its own user, mount, PID, network, IPC and UTS namespaces and sees sysctls and
cgroups read-only, so it needs no root, changes nothing on the host, and dies with its PID 1.
In exchange, pods get no resource limits and no network, and run as uid 0 only.
The node hides the host's /run, /var/lib and /var/log: keep the cache and $TMPDIR elsewhere.
"""

import os
import re
import shutil
import socket
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest

from reslice.sandbox.binaries import SandboxError
from reslice.sandbox.controlplane import HOST, ControlPlane
from reslice.sandbox.processes import Process, tail, wait_until
from tests.support.nodetools import NAMESPACES, NoRealNode, node_path, node_path_with_cdi
from tests.support.realnode import init
from tests.support.realnode.files import END_OF_ENVIRONMENT, IMAGE, KUBELET, write_files

__all__ = ["IMAGE", "RealNode", "real_node"]


class RealNode:
    def __init__(self, name: str, plane: ControlPlane, root: Path, launch: Callable[[], Process]):
        self.name = name
        self.plane = plane
        self.root = root
        self._launch = launch
        self._power_on()

    @property
    def kubelet_dir(self) -> Path:
        return self.root / "kubelet"

    @property
    def cdi_dir(self) -> Path:
        return self.root / "cdi"

    def restart_kubelet(self) -> None:
        """Kill the kubelet, and return once the next one serves. Containers keep running."""
        request = self.root / "restart"
        request.touch()
        self.process.wait_until(lambda: not request.exists(), "the kubelet to be killed")
        self.process.wait_until(self._serves, "the kubelet to serve again")

    def reboot(self) -> None:
        """Containers die and the boot ID changes. Pods stay bound, and are admitted again."""
        _stop(self)
        self._power_on()
        self._await_ready()

    def environment(self, namespace: str, pod: str, container: str) -> dict[str, str]:
        """Wait for a container to start, and return its environment.

        It must run the image's own command, which prints that; `args` then run after it.
        """
        uid = self.plane.client.get(f"/api/v1/namespaces/{namespace}/pods/{pod}")["metadata"]["uid"]
        logs = self.root / f"pods/{namespace}_{pod}_{uid}/{container}"

        def printed():
            for log in sorted(logs.glob("*.log")):
                # Each line is: time, stream, flag, text.
                lines = [line.split(" ", 3)[-1] for line in log.read_text().splitlines()]
                if END_OF_ENVIRONMENT in lines:
                    return lines[: lines.index(END_OF_ENVIRONMENT)]
            return None

        lines = wait_until(printed, f"{container} of {namespace}/{pod} to print its environment")
        return dict(line.split("=", 1) for line in lines if "=" in line)

    def _power_on(self) -> None:
        self._boot_id = str(uuid.uuid4())
        (self.root / "boot_id").write_text(self._boot_id)
        (self.root / "stop").unlink(missing_ok=True)
        self.process = self._launch()

    def _await_ready(self) -> None:
        self.process.wait_until(
            lambda: self._serves() and self._is_ready(), f"{self.name} to be Ready"
        )

    def _serves(self) -> bool:
        for service in ("device-plugins", "pod-resources"):
            with socket.socket(socket.AF_UNIX) as probe:
                probe.connect(str(self.kubelet_dir / service / "kubelet.sock"))
        return True

    def _is_ready(self) -> bool:
        status = self.plane.client.get(f"/api/v1/nodes/{self.name}")["status"]
        ready = any(c["type"] == "Ready" and c["status"] == "True" for c in status["conditions"])
        return ready and status["nodeInfo"]["bootID"] == self._boot_id


@contextmanager
def real_node(
    plane: ControlPlane, name: str, *, status_seconds: float = 10, **kubelet_config
) -> Iterator[RealNode]:
    """Join a node and yield once it is Ready. Other keywords override KubeletConfiguration.

    On exit, the Node and its pods are deleted, and a kubelet that crashed raises SandboxError.
    """
    # A plane has feature gates only for DRA, which needs CDI.
    path = _path_or_skip(node_path_with_cdi if plane and plane.feature_gates else node_path)
    port = int(plane.client.server.rpartition(":")[2])
    with ExitStack() as stack:
        # Not under the test's own directory: a socket's path holds only 107 bytes.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="node-")))
        busybox = Path(shutil.which("busybox", path=path))
        tick = {
            "nodeStatusUpdateFrequency": f"{status_seconds}s",
            "nodeStatusReportFrequency": "5m",  # Else it follows the tick, and idle nodes write.
        }
        gates = dict.fromkeys(re.findall(r"(\w+)=true", plane.feature_gates), True)
        gates = KUBELET["featureGates"] | kubelet_config.pop("featureGates", gates)
        write_files(root, busybox, tick | {"featureGates": gates} | kubelet_config)
        relay = stack.enter_context(socket.socket(socket.AF_UNIX))
        relay.bind(str(root / "api.sock"))
        init.relay(relay, socket.AF_INET, (HOST, port))
        stack.callback(relay.shutdown, socket.SHUT_RDWR)
        stack.callback(plane.remove_node, name)
        launch = partial(
            Process,
            [*NAMESPACES, f"--wd={root}", sys.executable, "-I", init.__file__, str(port),
             plane.binaries / "kubelet", f"--kubeconfig={plane.kubeconfig}",
             f"--hostname-override={name}", f"--node-ip={init.NODE_IP}",
             f"--config={root}/kubelet.json", "--v=2"],
            plane.root / f"kubelet-{name}.log",
            {"PATH": path},
        )  # fmt: skip
        node = RealNode(name, plane, root, launch)
        stack.callback(_stop, node)
        node._await_ready()
        yield node


def _path_or_skip(find: Callable[[], str]) -> str:
    try:
        return find()
    except NoRealNode as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def _stop(node: RealNode) -> None:
    """End the node's PID 1, which unshare reaps only once the whole namespace is gone."""
    with node.process as process:
        (node.root / "stop").touch()
        wait_until(lambda: process.returncode is not None, "the node's processes to end")
    if process.returncode:
        raise SandboxError(f"The kubelet of {node.name} crashed:\n{tail(process.log, 60)}")
