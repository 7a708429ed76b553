"""A real, throw-away etcd, API server and scheduler on loopback."""

import json
import random
import secrets
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from http import HTTPStatus
from pathlib import Path

from reslice.model.names import DEFAULT_SCHEDULER
from reslice.sandbox.binaries import SandboxError
from reslice.sandbox.client import ApiError, Client, pod_path, write_kubeconfig
from reslice.sandbox.processes import Process
from reslice.webhook.certificates import issued

HOST = "127.0.0.1"
PORTS = range(21000, 22000)  # Below the ephemeral range, so no outgoing connection takes one.


class ApiServer:
    """Can be stopped and started again: etcd keeps the objects, and tokens stay good."""

    def __init__(self, launch: Callable[[], Process], client: Client) -> None:
        self._launch = launch
        self._client = client
        self.process: Process | None = None

    def start(self) -> None:
        """Returns once it is ready. A watch from before an object's last change has expired."""
        self.process = self.process or self._launch()
        self.process.wait_until(lambda: self._client.get("/readyz"), "the API server to be ready")

    def stop(self) -> None:
        if self.process:
            self.process.stop()
        self.process = None

    @contextmanager
    def outage(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self.start()


@dataclass(frozen=True)
class ControlPlane:
    binaries: Path
    root: Path  # Holds a *.log file per process. Deleted on exit.
    kubeconfig: Path  # A cluster administrator's.
    client: Client
    scheduler: Process
    api_server: ApiServer
    start_scheduler: Callable[[str], AbstractContextManager[Process]]
    """Runs another kube-scheduler, for the pods that have this `schedulerName`."""
    feature_gates: str = ""
    """As the flag of that name takes them."""

    def create_namespace(self, name: str) -> None:
        self.client.create_namespace(name)

    def remove_node(self, name: str) -> None:
        """Delete a Node and its pods, which would otherwise wait for its kubelet forever."""
        with suppress(ApiError):
            self.client.delete(f"/api/v1/nodes/{name}")
        for pod in self.client.get("/api/v1/pods", fieldSelector=f"spec.nodeName={name}")["items"]:
            with suppress(ApiError):
                self.client.delete(pod_path(pod), gracePeriodSeconds=0)


@contextmanager
def control_plane(
    binaries: Path, api_server_flags: Sequence[str] = (), feature_gates: Sequence[str] = ()
) -> Iterator[ControlPlane]:
    """Yield a cluster with no nodes, ready for pods in the namespace `default`.

    There is no controller manager: Deployments and Jobs make no pods, nothing is
    garbage-collected, and a deleted namespace stays Terminating.
    """
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="reslice-")))
        etcd_port, peer_port, api_port = (reserve_port(stack) for _ in range(3))
        authority = _write_certificates(root)
        token = secrets.token_hex(16)
        (root / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")

        def kubeconfig_at(port: int, name: str) -> Path:
            return write_kubeconfig(root / name, f"https://{HOST}:{port}", authority, token)

        def start(name: str, *flags: str, **env: str) -> Process:
            return stack.enter_context(
                Process([binaries / name, *flags], root / f"{name}.log", env)
            )

        etcd_url, peer_url = f"http://{HOST}:{etcd_port}", f"http://{HOST}:{peer_port}"
        start(
            "etcd",
            f"--data-dir={root}/etcd",
            f"--listen-client-urls={etcd_url}",
            f"--advertise-client-urls={etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--unsafe-no-fsync",
            # Else, on etcd 3.4, a watch with no resourceVersion fails on a quiet resource.
            # The API server waits 3 s for such a notice. Each one costs CPU for every kind.
            # Not a flag: an etcd that has dropped the option would refuse to start.
            ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL="1s",
        ).wait_until(lambda: _listens(etcd_port), "etcd to listen")

        kubeconfig = kubeconfig_at(api_port, "kubeconfig")
        client = Client(kubeconfig)
        gates = ",".join(f"{gate}=true" for gate in feature_gates)
        serving = (
            f"--feature-gates={gates}",
            f"--bind-address={HOST}",
            f"--tls-cert-file={root}/tls.pem",
            f"--tls-private-key-file={root}/tls.pem",
        )
        launch = partial(
            start,
            "kube-apiserver",
            *serving,
            f"--secure-port={api_port}",
            f"--etcd-servers={etcd_url}",
            f"--advertise-address={HOST}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--authorization-mode=Node,RBAC",
            f"--token-auth-file={root}/tokens.csv",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={root}/tls.pem",
            f"--service-account-signing-key-file={root}/tls.pem",
            "--allow-privileged",
            # Only the controller manager would lift the not-ready taint that this adds.
            "--disable-admission-plugins=TaintNodesByCondition",
            *api_server_flags,
        )
        api_server = ApiServer(launch, client)
        api_server.start()

        @contextmanager
        def start_scheduler(name: str) -> Iterator[Process]:
            with ExitStack() as own:
                port, config = reserve_port(own), root / f"{name}.json"
                config.write_text(_scheduler_config(name, kubeconfig))
                flags = *serving, f"--secure-port={port}", f"--config={config}"
                log = root / f"{'kube-scheduler' if name == DEFAULT_SCHEDULER else name}.log"
                process = own.enter_context(Process([binaries / "kube-scheduler", *flags], log))
                probe = Client(kubeconfig_at(port, f"{name}-probe"))
                process.wait_until(lambda: _is_ready(probe), f"{name} to be ready")
                yield process

        client.create_namespace("default")
        scheduler = stack.enter_context(start_scheduler(DEFAULT_SCHEDULER))
        yield ControlPlane(
            binaries, root, kubeconfig, client, scheduler, api_server, start_scheduler, gates
        )


def _scheduler_config(name: str, kubeconfig: Path) -> str:
    return json.dumps(
        {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(kubeconfig)},
            "leaderElection": {"leaderElect": False},
            "profiles": [{"schedulerName": name}],
        }
    )


def reserve_port(stack: ExitStack) -> int:
    """Pick a TCP port, and hold the UDP port of that number as a lock against other sandboxes."""
    lock = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    for port in random.SystemRandom().sample(PORTS, len(PORTS)):
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            lock.bind((HOST, port))
            return port
    raise SandboxError(f"No port from {PORTS[0]} to {PORTS[-1]} is free on {HOST}.")


def _is_ready(scheduler: Client) -> bool:
    try:
        return bool(scheduler.get("/readyz"))
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return bool(scheduler.get("/healthz"))  # Before 1.31, a scheduler has no other probe.


def _listens(port: int) -> bool:
    with socket.create_connection((HOST, port)):
        return True


def _write_certificates(root: Path) -> str:
    """Write a key and a certificate for HOST, and return their authority's certificate."""
    issue = issued([HOST], datetime.now(UTC), timedelta(days=365))
    (root / "tls.pem").write_bytes(issue.pem)
    return issue.authority.decode()
