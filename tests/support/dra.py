"""A cluster with `manifests/dra/` installed, on a control plane that has the feature gates."""

from contextlib import ExitStack, contextmanager

from reslice.kube.api import DRA
from reslice.model.dra.devices import locate
from reslice.sandbox import deployment
from reslice.sandbox.controllers import OF_CLAIMS, controller_manager
from reslice.sandbox.controlplane import control_plane
from reslice.sandbox.processes import wait_until
from tests.support.claims import template, with_claims
from tests.support.stage import Stage

SLICES = f"{DRA}/resourceslices"


@contextmanager
def dra_plane(binaries, gates=deployment.DRA_GATES):
    with control_plane(binaries, feature_gates=gates) as plane:
        deployment.install(plane)
        deployment.install_dra(plane)
        with controller_manager(plane, OF_CLAIMS):
            yield plane


class DraStage(Stage):
    def add_dra_node(self, *gpus, flags=(), real=True, **options):
        node = self.add_node(*gpus, real=real, start=False, **options)
        node.flags = [*self.dra_flags(node), *flags]
        node.start_agent()
        wait_until(lambda: self.node(node.name).status.dra, f"the agent of {node.name} to report")
        return node

    def dra_flags(self, node):
        return ["--backend=dra", f"--cdi-dir={node.kubelet.cdi_dir}"]

    def create(self, source):
        source["metadata"]["namespace"] = self.namespace
        self.client.apply([source])
        return source

    def claim_for(self, name, *requests, spec=None, **fields):
        """Submits a pod with a claim of its own, from a template."""
        self.submit_with(name, self.create(template(name, *requests, **fields)), **spec or {})

    def submit_with(self, name, *sources, **spec):
        self.client.post(self.pods_path, with_claims(self.pod_asking(name, {}, **spec), *sources))

    def slices(self, node):
        return self.client.get(SLICES, fieldSelector=f"spec.nodeName={node.name}")["items"]

    def opened(self, node):
        """The places of the devices that a class could select, as text."""
        return {
            str(locate(spec["pool"]["name"], device["name"])[1])
            for spec in (each["spec"] for each in self.slices(node))
            for device in spec.get("devices") or ()
            if device["attributes"]["type"]["string"] != "closed"
        }

    def await_opened(self, node, *places):
        wait_until(lambda: self.opened(node) == set(places), f"{node.name} to open {places}")

    def given(self, node, pod, container="main"):
        """The places of the devices that a container was really given, as text."""
        uuids, places = node.devices(pod, container), {}
        for gpu in self.node(node.name).status.gpus:
            instances = node.machine.instances(gpu.index)
            places |= {uuid: f"{name} on GPU {gpu.index}" for name, uuid in instances.items()}
            places[gpu.uuid] = f"whole on GPU {gpu.index}"
        return sorted(places[uuid] for uuid in uuids)

    def kubelets_word(self, pod):
        """Why the kubelet could not prepare the pod's claims."""
        selector = f"involvedObject.name={pod},reason=FailedPrepareDynamicResources"
        events = self.client.get(
            f"/api/v1/namespaces/{self.namespace}/events", fieldSelector=selector
        )
        return " ".join(event["message"] for event in events["items"])


@contextmanager
def dra_stage(plane):
    with ExitStack() as stack:
        stack.callback(plane.client.delete, SLICES)
        stage = DraStage(plane, stack)
        yield stage
        stage.check_promises()
