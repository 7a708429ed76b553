"""The demo's story. Every sentence is printed only after it has come true."""

from collections.abc import Mapping

from rich.console import Console
from rich.padding import Padding

from reslice.cli.rendering.pictures import picture
from reslice.model.data import data_folder
from reslice.model.dra import API_VERSION
from reslice.model.dra.classes import MIG_CLASS
from reslice.model.layouts import Instance, Slice
from reslice.model.names import GEOMETRY_CONFIGMAP, GROUP, NAMESPACE, SHARING_KIND, VERSION
from reslice.model.profiles import WHOLE_GPU
from reslice.sandbox.binaries import SandboxError
from reslice.sandbox.deployment import objects_in
from reslice.sandbox.driver import Machine, SimulatedGpu
from reslice.sandbox.kubelet import StandInNode
from reslice.sandbox.observer import Observer, pod_with, slice_pod
from reslice.sandbox.processes import wait_until

NODES = {
    "hopper": [SimulatedGpu("NVIDIA H100 80GB HBM3", mig=False)] * 2,
    "ampere": [SimulatedGpu("NVIDIA A30")],
}
EMPTY_NODE = "empty", [SimulatedGpu("NVIDIA H100 80GB HBM3"), *[SimulatedGpu.without_mig()] * 2]
"""For the user's own pods. The story leaves little room, and no whole GPU."""
_STRICT_TABLE = """\
- models: [NVIDIA H100 80GB HBM3]
  allowedGeometries:
    - {3g.40gb: 1, 2g.20gb: 1, 1g.10gb: 2}
"""
_GIB = "nvidia.com/gpu-gib"
_SHARING = {
    "apiVersion": f"{GROUP}/{VERSION}",
    "kind": SHARING_KIND,
    "metadata": {"name": "by-memory"},
    "spec": {"devices": {"profiles": ["7g.80gb"]}, "resourceName": _GIB, "shareMiB": 1024},
}
_LARGE_ENOUGH = "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('30Gi')) >= 0"
_REQUEST = {"deviceClassName": MIG_CLASS, "selectors": [{"cel": {"expression": _LARGE_ENOUGH}}]}
_CLAIM_TEMPLATE = {
    "apiVersion": API_VERSION,
    "kind": "ResourceClaimTemplate",
    "metadata": {"name": "30-gib", "namespace": "default"},
    "spec": {"spec": {"devices": {"requests": [{"name": "slice", "exactly": _REQUEST}]}}},
}


class Story:
    def __init__(
        self,
        console: Console,
        seen: Observer,
        machines: Mapping[str, Machine],
        kubelets: Mapping[str, StandInNode],
    ) -> None:
        self._kubelets = kubelets
        self._console = console
        self._seen = seen
        self._machines = machines

    def tell(self, is_dra: bool) -> None:
        self._policy_is_applied()
        self._pods_arrive()
        self._a_pod_waits()
        self._the_table_is_edited()
        self._demand_changes()
        (self._a_pod_has_a_claim if is_dra else self._a_slice_is_shared)()

    def _policy_is_applied(self) -> None:
        self._heading("1. A PartitionPolicy hands reslice the GPUs")
        self._seen.client.patch(
            f"/api/v1/namespaces/{NAMESPACE}/configmaps/{GEOMETRY_CONFIGMAP}",
            {"data": {"geometries.yaml": _STRICT_TABLE}},
        )
        self._apply("policy.yaml")
        for name, gpus in NODES.items():
            self._await_empty_gpus(name, len(gpus))
        self._say("MIG is on. Nothing is carved, because nothing is asked for.")
        self._draw(*NODES)

    def _pods_arrive(self) -> None:
        self._heading("2. Pods ask for slices that do not exist")
        self._run({"train": "3g.40gb", "api": "2g.20gb", "notebook": "1g.10gb", "embed": "2g.12gb"})
        self._draw(*NODES)

    def _a_pod_waits(self) -> None:
        self._heading("3. A pod asks for 7g.80gb, which the geometry table does not allow")
        self._seen.client.post(self._seen.pods_path, slice_pod("finetune", {"7g.80gb": 1}))
        message = self._seen.await_event("finetune", "GeometryForbids")
        self._say(f"finetune waits. Its Event says: {message}")

    def _the_table_is_edited(self) -> None:
        self._heading("4. The ConfigMap is edited to allow it")
        self._apply("geometries.yaml")
        self._await_slice("finetune")
        self._draw("hopper")

    def _demand_changes(self) -> None:
        self._heading("5. train ends, and smaller pods want its space")
        before = self._await_slice("notebook", tell=False)
        self._seen.delete("train")
        self._run({"rank": "2g.20gb", "test": "1g.10gb"})
        if self._await_slice("notebook", tell=False) != before:
            raise SandboxError("The notebook's slice was disturbed.")
        self._say("The idle 3g.40gb gave way. The running pods beside it were not touched.")
        self._draw("hopper")

    def _a_slice_is_shared(self) -> None:
        self._heading("6. finetune ends, and a SharingPolicy offers its slice by the GiB")
        uuid = self._await_slice("finetune", tell=False)
        self._seen.delete("finetune")
        self._seen.client.apply([_SHARING])
        total = wait_until(lambda: self._seen.node("hopper").allocatable.get(_GIB), "the shares")
        self._say(f"hopper offers {total} x {_GIB} in its place. Nothing was restarted.")
        for pod, size in {"chat": 40, "speech": 12, "vision": 6}.items():
            self._seen.client.post(self._seen.pods_path, pod_with(pod, {_GIB: size}))
            self._seen.await_running(pod)
            given = self._kubelets["hopper"].environment(self._seen.namespace, pod, "main")
            if given["NVIDIA_VISIBLE_DEVICES"] != uuid:
                raise SandboxError(f"Pod {pod} did not get the shared slice.")
            allowance = given["RESLICE_GPU_MEMORY_MIB"]
            self._say(f"{pod} asks for {size}, and runs in that slice with {allowance} MiB.")
        self._say("Unlike slices, shares isolate nothing: the allowance is only measured.")

    def _a_pod_has_a_claim(self) -> None:
        self._heading("6. finetune ends, and a pod's ResourceClaim asks for any slice of 30 GiB")
        self._seen.delete("finetune")
        pod = pod_with("chat", {})
        pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": "30-gib"}]
        pod["spec"]["containers"][0]["resources"] = {"claims": [{"name": "gpu"}]}
        self._seen.client.apply([_CLAIM_TEMPLATE])
        self._seen.client.post(self._seen.pods_path, pod)
        uuid = self._await_slice("chat")
        given = self._kubelets["hopper"].environment(self._seen.namespace, "chat", "main")
        if given["NVIDIA_VISIBLE_DEVICES"] != uuid:
            raise SandboxError("Pod chat did not get its slice.")
        self._say("That is the least that will do. The other pods came through DRA too, unchanged.")
        self._draw("hopper")

    def an_empty_node_joins(self) -> None:
        name, _ = EMPTY_NODE
        self._heading("A node joins for your own pods")

        def is_served() -> bool:
            node = self._seen.node(name)
            return bool(
                node.allocatable.get(WHOLE_GPU) or (node.status.dra and node.status.devices)
            )

        wait_until(is_served, f"the GPUs of {name}")
        self._draw(name)

    def _run(self, profiles: Mapping[str, str]) -> None:
        for name, profile in profiles.items():
            self._seen.client.post(self._seen.pods_path, slice_pod(name, {profile: 1}))
            self._await_slice(name)

    def _await_slice(self, pod: str, tell: bool = True) -> str:
        """Wait until a pod runs and its slice shows, and return the slice's UUID."""
        self._seen.await_running(pod)
        node = self._seen.pod(pod)["spec"]["nodeName"]

        def held() -> Slice | None:
            holders = self._seen.node(node).status.holders
            places = (Slice(g, i) for g in holders for i in holders[g])
            return next((p for p in places if holders[p.gpu][p.instance].endswith(f"/{pod}")), None)

        place = wait_until(held, f"the slice of {pod} to be reported")
        uuid = self._machines[node].instances(place.gpu).get(str(place.instance))
        if uuid is None:
            raise SandboxError(f"Pod {pod} holds {place}, which the driver does not have.")
        if tell:
            self._say(f"{pod} runs in {place} of {node}.")
        return uuid

    def _await_empty_gpus(self, name: str, count: int) -> None:
        empty: dict[int, dict[Instance, str]] = {gpu: {} for gpu in range(count)}
        wait_until(lambda: self._seen.node(name).status.states == empty, f"MIG mode on {name}")

    def _apply(self, example: str) -> None:
        self._seen.client.apply(objects_in(data_folder("examples") / example))

    def _heading(self, text: str) -> None:
        self._console.print(f"\n{text}", style="bold")

    def _say(self, text: str) -> None:
        self._console.print(Padding(text, (0, 2), expand=False))

    def _draw(self, *nodes: str) -> None:
        for name in nodes:
            self._console.print(picture(self._seen.node(name)), no_wrap=True)
