"""The kubelet's side of DRA, for one driver: it registers the plugin, and has claims prepared.

Every container of a pod gets the variables of all its claims' CDI devices.
"""

import json
import threading
from collections.abc import Callable
from pathlib import Path

import grpc

from reslice.kube.api import DRA
from reslice.kube.protos import dra_pb2 as api
from reslice.kube.protos import dra_pb2_grpc, pluginregistration_pb2, pluginregistration_pb2_grpc
from reslice.model.pods import parse_pod
from reslice.sandbox.client import Client
from reslice.sandbox.kubelet.workloads import Workload

DEADLINE_SECONDS = 45
RETRY_SECONDS = 1  # The real one takes over a minute.
SCAN_SECONDS = 0.2


class DraManager:
    def __init__(
        self,
        kubelet_dir: Path,
        client: Client,
        stopped: threading.Event,
        wake: Callable[[Workload], None],
        log: Callable[[str], None],
    ) -> None:
        self._registry, self._cdi_dir = kubelet_dir / "plugins_registry", cdi_dir_in(kubelet_dir)
        self._registry.mkdir(exist_ok=True)
        self._client, self._stopped, self._wake, self._log = client, stopped, wake, log
        self._socket: Path | None = None
        self._asked: set[str] = set()

    def scan(self) -> None:
        """Register a new socket, if there is one, and then pause."""
        socket = next(self._registry.glob("*.sock"), None)
        if socket and socket != self._socket:
            status = pluginregistration_pb2.RegistrationStatus(plugin_registered=True)
            try:
                with grpc.insecure_channel(f"unix://{socket}") as channel:
                    stub = pluginregistration_pb2_grpc.RegistrationStub(channel)
                    stub.GetInfo(pluginregistration_pb2.InfoRequest(), timeout=DEADLINE_SECONDS)
                    self._socket = socket
                    stub.NotifyRegistrationStatus(status, timeout=DEADLINE_SECONDS)
            except grpc.RpcError:
                self._socket = None
        self._stopped.wait(SCAN_SECONDS)

    def allow(self, workload: Workload) -> bool:
        """Whether the pod's claims are prepared. If not, `wake` is called once they are."""
        pod = parse_pod(workload.pod)
        if not pod.resource_claims or workload.claims:
            return True
        if pod.uid not in self._asked:
            self._asked.add(pod.uid)
            threading.Thread(target=self._prepare, args=(workload,), daemon=True).start()
        return False

    def release(self, workload: Workload, others: list[Workload]) -> None:
        """Unprepare the claims that no other pod has. Raises ConnectionError."""
        shared = {claim.uid for other in others for claim in other.claims}
        if claims := [claim for claim in workload.claims if claim.uid not in shared]:
            self._call("NodeUnprepareResources", claims)
        workload.claims = ()

    def _prepare(self, workload: Workload) -> None:
        while not (workload.outcome or self._stopped.is_set()):
            try:
                claims = self._claims_of(workload)
                answers = self._call("NodePrepareResources", claims)
                ids = [i for it in answers for device in it.devices for i in device.cdi_device_ids]
                workload.claim_variables = self._variables(ids)
            except OSError as error:
                self._log(f"{workload.pod['metadata']['name']}: cannot prepare its claims: {error}")
                self._stopped.wait(RETRY_SECONDS)
            else:
                workload.claims = tuple(claims)
                self._wake(workload)
                return

    def _claims_of(self, workload: Workload) -> list[api.Claim]:
        pod = parse_pod(workload.pod)
        path = f"{DRA}/namespaces/{pod.namespace}/resourceclaims"
        found = (self._client.get(f"{path}/{it.claim}")["metadata"] for it in pod.resource_claims)
        return [api.Claim(namespace=pod.namespace, uid=it["uid"], name=it["name"]) for it in found]

    def _call(self, method: str, claims: list[api.Claim]) -> list[api.NodePrepareResourceResponse]:
        if not self._socket:
            raise ConnectionError("no DRA plugin is registered")
        try:
            with grpc.insecure_channel(f"unix://{self._socket}") as channel:
                call = getattr(dra_pb2_grpc.DRAPluginStub(channel), method)
                answers = call(api.Claims(claims=claims), timeout=DEADLINE_SECONDS).claims
        except grpc.RpcError as error:
            raise ConnectionError(error.details()) from None
        if refusal := next((it.error for it in answers.values() if it.error), None):
            raise ConnectionError(refusal)
        return list(answers.values())

    def _variables(self, ids: list[str]) -> dict[str, str]:
        specs = (json.loads(path.read_bytes()) for path in self._cdi_dir.glob("*.json"))
        edits = {
            f"{s['kind']}={it['name']}": it["containerEdits"] for s in specs for it in s["devices"]
        }
        if missing := [name for name in ids if name not in edits]:
            raise FileNotFoundError(f"unresolvable CDI devices {missing}")
        return dict(text.split("=", 1) for name in ids for text in edits[name].get("env", ()))


def cdi_dir_in(kubelet_dir: Path) -> Path:
    return kubelet_dir / "cdi"
