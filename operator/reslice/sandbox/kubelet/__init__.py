"""A stand-in kubelet: it speaks the real gRPC protocols and admits pods, but runs no container.

It needs no root, and it is meant to be as unforgiving as the real one. The contract tests run
on both. It ignores images, probes, mounts, device files, taints, affinity and deadlines, posts
no Events, and ends a deleted pod at once. `workloads` says how long a container "runs".
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from reslice.sandbox.binaries import SandboxError
from reslice.sandbox.controlplane import ControlPlane
from reslice.sandbox.kubelet.daemon import Host, Kubelet
from reslice.sandbox.kubelet.dra import cdi_dir_in
from reslice.sandbox.kubelet.nodestatus import new_node
from reslice.sandbox.processes import wait_until

__all__ = ["StandInNode", "stand_in_node"]

# For this long after a restart, the real one answers List with no pods although they run.
BLIND_SECONDS = 1


class StandInNode:
    def __init__(self, host: Host) -> None:
        self.name = host.name
        self.kubelet_dir = host.kubelet_dir
        self.cdi_dir = cdi_dir_in(host.kubelet_dir)
        self._host = host
        self._kubelet = Kubelet(host)

    def restart_kubelet(self) -> None:
        """Kill the kubelet, and return once the next one serves. Containers keep running."""
        self._stop()
        self._kubelet = Kubelet(self._host, BLIND_SECONDS)

    def reboot(self) -> None:
        """Containers die and the boot ID changes. Pods stay bound, and are admitted again."""
        self._stop()
        self._host.reboot()
        self._kubelet = Kubelet(self._host, BLIND_SECONDS)

    def environment(self, namespace: str, pod: str, container: str) -> dict[str, str]:
        """Wait for a container to start; return the variables from its spec and its plugins."""
        path = f"/api/v1/namespaces/{namespace}/pods/{pod}"
        uid = self._host.client.get(path)["metadata"]["uid"]
        workloads = self._host.workloads
        started = wait_until(
            lambda: found if (found := workloads.get(uid)) and found.started(container) else None,
            f"{container} of {namespace}/{pod} to start",
        )
        return started.environment(container)

    def _stop(self) -> None:
        self._kubelet.stop()
        if crash := self._kubelet.crash:
            raise SandboxError(f"The kubelet of {self.name} crashed: {crash}") from crash


@contextmanager
def stand_in_node(
    plane: ControlPlane, name: str, *, status_seconds: float = 10
) -> Iterator[StandInNode]:
    """Join a Ready node, whose device counts reach the API only every `status_seconds`.

    On exit, the Node and its pods are deleted, and a kubelet that crashed raises SandboxError.
    """
    with ExitStack() as stack:
        # Not under a directory of the caller's: a socket's path holds only 107 bytes.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="node-")))
        log = plane.root / f"kubelet-{name}.log"
        host = Host(name, plane.client, directory, log, status_seconds)
        plane.client.post("/api/v1/nodes", new_node(name, host.boot_id))
        stack.callback(plane.remove_node, name)
        node = StandInNode(host)
        stack.callback(node._stop)
        yield node
