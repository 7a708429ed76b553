"""A cluster with reslice installed, as one end-to-end test or benchmark uses it."""

import re
import secrets
from collections import Counter
from contextlib import ExitStack, contextmanager

from reslice.model.names import GATE, GEOMETRY_CONFIGMAP, NAMESPACE
from reslice.model.pods import effective_request
from reslice.sandbox import deployment
from reslice.sandbox.controlplane import HOST, reserve_port
from reslice.sandbox.driver import Machine
from reslice.sandbox.kubelet import stand_in_node
from reslice.sandbox.observer import Observer, slice_pod
from reslice.sandbox.processes import wait_until
from tests.support.realnode import IMAGE, real_node
from tests.support.tinyplugin import allocatable_devices

POLICIES = "/apis/reslice.dev/v1alpha1/partitionpolicies"
SHARING = "/apis/reslice.dev/v1alpha1/sharingpolicies"
OUR_PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
CONFIGMAP = f"/api/v1/namespaces/{NAMESPACE}/configmaps/{GEOMETRY_CONFIGMAP}"

CREATE = "nvmlDeviceCreateGpuInstanceWithPlacement"
DESTROY = "nvmlGpuInstanceDestroy"
CREATE_COMPUTE = "nvmlGpuInstanceCreateComputeInstance"
PASS_BEGINS = "nvmlDeviceGetCount"


class GpuNode:
    def __init__(self, stage, kubelet, machine, flags):
        self.name = kubelet.name
        self.kubelet = kubelet
        self.machine = machine
        self.flags = flags
        self.agent = None
        self._stage = stage

    def start_agent(self):
        self.agent = deployment.agent(self._stage.plane, self.kubelet, self.machine, self.flags)

    def stop_agent(self):
        if self.agent:
            self.agent.stop()
        self.agent = None

    def start_second_agent(self, *flags):
        """It shares the first one's log. Assign it to `agent` once it has taken over."""
        plane, flags = self._stage.plane, [*self.flags, *flags]
        second = deployment.agent(plane, self.kubelet, self.machine, flags)
        return self._stage.stack.enter_context(second)

    def reboot(self, new_uuids=False):
        """Every pod with a device fails, as with any plugin: the kubelet is up before the agent."""
        self.stop_agent()
        doomed = self._pods_with_devices()
        self._stage.excused |= doomed
        self.kubelet.reboot()
        self.machine.reboot(new_uuids)
        wait_until(lambda: doomed.isdisjoint(self._pods_with_devices()), "pods to be turned away")
        self.start_agent()

    def _pods_with_devices(self):
        live = f"spec.nodeName={self.name},status.phase!=Failed,status.phase!=Succeeded"
        return {
            pod["metadata"]["uid"]
            for pod in self._stage.client.get("/api/v1/pods", fieldSelector=live)["items"]
            if any(name.startswith("nvidia.com/") for name in effective_request(pod["spec"]))
        }

    def annotation(self, key):
        return self._stage.node(self.name).annotations.get(f"reslice.dev/{key}")

    def annotate(self, **values):
        annotations = {f"reslice.dev/{key.replace('_', '-')}": v for key, v in values.items()}
        self.patch({"metadata": {"annotations": annotations}})

    def patch(self, body):
        self._stage.client.patch(f"/api/v1/nodes/{self.name}", body)

    def await_annotation(self, key, value):
        wait_until(lambda: self.annotation(key) == value, f"{key} of {self.name} to be {value!r}")

    def await_complaint(self, key, saying):
        return wait_until(
            lambda: saying in (text := self.annotation(key) or "") and text,
            f"{key} of {self.name} to say {saying!r}",
        )

    def allocatable(self):
        counts = self._stage.node(self.name).allocatable
        return {
            name.removeprefix("nvidia.com/"): n for name, n in counts.items() if "/" in name and n
        }

    def offered(self):
        """The IDs that the kubelet holds to be healthy."""
        return {i for entry in allocatable_devices(self.kubelet) for i in entry.device_ids}

    def wake_agent(self):
        """NVML announces no change, so the agent would take up to 5 s to notice one."""
        self.patch({"metadata": {"annotations": {"example.com/wake": secrets.token_hex(4)}}})

    def await_allocatable(self, counts):
        wait_until(lambda: self.allocatable() == counts, f"{self.name} to offer {counts}")

    def await_done(self):
        def done():
            node = self._stage.node(self.name)
            return node.spec.plan and node.spec.plan == node.status.plan

        wait_until(done, f"{self.name} to be done with its plan")

    def await_passes(self, count):
        """Let the agent start `count` more passes. Each begins by counting the GPUs."""
        for _ in range(count):
            self.machine.trouble.hold(PASS_BEGINS)
            self.wake_agent()
            wait_until(lambda: self.machine.trouble.is_held(PASS_BEGINS), "the agent's next pass")
            self.machine.trouble.release(PASS_BEGINS)

    def done(self, call):
        """The instances for which `call` succeeded, in order."""
        return [c.instance for c in self.machine.changes() if c.call == call and not c.status]

    def devices(self, pod, container="main"):
        """The UUIDs that a container was really given."""
        environment = self.kubelet.environment(self._stage.namespace, pod, container)
        return environment["NVIDIA_VISIBLE_DEVICES"].split(",")


class Webhook:
    """The shipped component, with its process on loopback. It is removed with the stage."""

    def __init__(self, stage):
        self.address = f"{HOST}:{reserve_port(stage.stack)}"
        self.processes = []
        self._plane = stage.plane
        self.log = stage.plane.root / f"webhook-{stage.namespace}.log"
        self.log.touch()
        stage.stack.callback(self.stop)
        stage.stack.callback(deployment.remove_webhook, stage.plane)
        deployment.install_webhook(stage.plane, self.address)

    def start(self, *flags, wait=True):
        """One more replica."""
        process = deployment.webhook(self._plane, self.address, flags, self.log.stem)
        self.processes.append(process)
        if wait:
            process.wait_until(lambda: deployment.webhook_answers(self._plane), "the webhook")
        return process

    def stop(self):
        while self.processes:
            self.processes.pop().stop()


class Stage(Observer):
    def __init__(self, plane, stack):
        super().__init__(plane.client, f"test-{secrets.token_hex(3)}")
        self.plane = plane
        self.stack = stack
        self.nodes = []
        self.webhook = None
        self.excused = set()  # The UIDs of pods that may fail.
        plane.create_namespace(self.namespace)
        stack.callback(self.client.patch, CONFIGMAP, {"data": None, "binaryData": None})
        stack.callback(self.client.delete, POLICIES)
        stack.callback(self.client.delete, SHARING)
        for pods in (self.pods_path, OUR_PODS):
            stack.callback(self.client.delete, pods, gracePeriodSeconds=0)

    def add_node(
        self, *gpus, real=False, flags=(), status_seconds=10, start=True, config=None, **driver
    ):
        name = f"{self.namespace}-{len(self.nodes)}"
        join = real_node if real else stand_in_node
        kubelet = self.stack.enter_context(
            join(self.plane, name, status_seconds=status_seconds, **config or {})
        )
        node = GpuNode(self, kubelet, Machine.create(self.plane.root / name, gpus, **driver), flags)
        self.nodes.append(node)
        self.stack.callback(node.stop_agent)
        if start:
            node.start_agent()
            wait_until(lambda: self.node(name).has_gpus, f"the agent of {name} to report")
        return node

    def start_webhook(self, *flags):
        """Once it returns, the webhook knows every node and policy that was there before."""
        self.webhook = self.webhook or Webhook(self)
        self.webhook.start(*flags)
        return self.webhook

    def pod_asking(self, name, limits, annotations=None, **spec):
        body = slice_pod(name, {}, IMAGE)
        body["metadata"]["annotations"] = annotations or {}
        body["spec"]["containers"][0]["resources"]["limits"] = limits
        body["spec"] |= spec
        return body

    def request(self, name, limits, annotations=None, **spec):
        """Submit a pod with any limits, and return it as it was admitted."""
        return self.client.post(self.pods_path, self.pod_asking(name, limits, annotations, **spec))

    def await_admission(self, limits, resource=None, gated=True):
        """Until the webhook has seen a new node or policy, and makes this of such a pod."""

        def is_admitted():
            body = self.pod_asking("trial", limits)
            spec = self.client.post(self.pods_path, body, dryRun="All")["spec"]
            has_gate = {"name": GATE} in spec.get("schedulingGates", ())
            return has_gate == gated and resource in (None, *effective_request(spec))

        wait_until(is_admitted, f"the webhook to turn {limits} into {resource}, {gated=}")

    def policy(self, name="default", **spec):
        body = {"apiVersion": "reslice.dev/v1alpha1", "kind": "PartitionPolicy", "spec": spec}
        self.client.apply([body | {"metadata": {"name": name}}])

    def share(self, name, **spec):
        body = {"apiVersion": "reslice.dev/v1alpha1", "kind": "SharingPolicy", "spec": spec}
        self.client.apply([body | {"metadata": {"name": name}}])

    def await_condition(self, kind, reason, policy="default"):
        def condition():
            status = self.client.get(f"{POLICIES}/{policy}").get("status", {})
            found = (c for c in status.get("conditions", ()) if c["type"] == kind)
            return next((c for c in found if c["reason"] == reason), None)

        return wait_until(condition, f"{kind} of policy {policy} to be {reason}")

    def table(self, text):
        self.client.patch(CONFIGMAP, {"data": {"table.yaml": text}})

    def container(self, name, *profiles, **fields):
        (container,) = slice_pod(name, Counter(profiles), IMAGE)["spec"]["containers"]
        return container | {"name": name, **fields}

    def submit(self, name, *profiles, **spec):
        body = slice_pod(name, Counter(profiles), IMAGE)
        body["spec"] |= spec
        self.client.post(self.pods_path, body)

    def ask(self, name, resource, count=1):
        """Submit a pod for any resource."""
        self.submit(
            name, containers=[self.container("main", resources={"limits": {resource: count}})]
        )

    def run(self, name, *profiles, **spec):
        self.submit(name, *profiles, **spec)
        self.await_running(name)

    def occupy(self, node, name, gpu, instance):
        """Run a pod in one particular idle slice, by keeping the others busy meanwhile."""
        profile, instances = instance.partition("@")[0], node.machine.instances(gpu)
        others = [u for i, u in instances.items() if i.startswith(f"{profile}@") and i != instance]
        pids = [node.machine.start_process(uuid) for uuid in others]
        node.await_passes(2)
        wait_until(lambda: node.allocatable().get(f"mig-{profile}") == 1, "one slice on offer")
        self.run(name, profile)
        for pid in pids:
            node.machine.end_process(pid)
        assert node.devices(name) == [instances[instance]]
        wait_until(
            lambda: node.annotation(f"status-gpu-{gpu}").count("=used") == 1, "one slice in use"
        )
        return instances[instance]

    def placeholders(self):
        return self.client.get(OUR_PODS)["items"]

    def writes(self, resources="nodes|pods|partitionpolicies|configmaps|events"):
        """How many writes the API server has been asked for, those that changed nothing too."""
        pattern = rf'^apiserver_request_total{{.*resource="({resources})".*verb="(\w+)".*}} (\d+)$'
        lines = re.findall(pattern, self.client.get("/metrics"), re.MULTILINE)
        return sum(int(count) for _, verb, count in lines if verb not in ("GET", "LIST", "WATCH"))

    def failed_pods(self):
        pods = self.client.get(self.pods_path)["items"]
        failed = [p["metadata"] for p in pods if p["status"]["phase"] == "Failed"]
        return [pod["name"] for pod in failed if pod["uid"] not in self.excused]

    def check_promises(self):
        assert self.failed_pods() == []
        for node in self.nodes:
            assert node.agent is None or node.agent.returncode is None
            check_log(self.plane.root / f"agent-{node.name}.log")
        if self.webhook:
            assert all(process.returncode is None for process in self.webhook.processes)
            assert "Traceback" not in self.webhook.log.read_text()


def check_log(log):
    text = log.read_text()
    assert "Traceback" not in text
    assert not re.search(r"is forbidden: User .* cannot", text), "a missing RBAC verb"


@contextmanager
def stage_on(plane):
    with ExitStack() as stack:
        stage = Stage(plane, stack)
        yield stage
        stage.check_promises()
