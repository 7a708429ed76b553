"""A device plugin of plain IDs, and a test's view of one kubelet, for the contract tests."""

import queue
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc

from reslice.kube.protos import deviceplugin_pb2 as api
from reslice.kube.protos import deviceplugin_pb2_grpc as rpc
from reslice.kube.protos import podresources_pb2, podresources_pb2_grpc
from reslice.sandbox.processes import wait_until
from tests.support.realnode import IMAGE

OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]


class TinyPlugin(rpc.DevicePluginServicer):
    """Gives containers DEVICES. Tests replace the `on_*` functions to interfere."""

    def __init__(self, directory, resource, pre_start=False):
        self.resource = resource
        self.pre_start = pre_start
        self.pre_starts = []  # (IDs, seconds left)
        self.on_pre_start = lambda: None
        self.socket = directory / f"{secrets.token_hex(4)}.sock"
        self.preferences = []  # (available, must include, size)
        self.allocations = []
        self.on_preference = list
        self.on_allocate = lambda: None
        self.disconnected = threading.Event()
        self._updates = queue.SimpleQueue()
        self._server = grpc.server(ThreadPoolExecutor(4))
        rpc.add_DevicePluginServicer_to_server(self, self._server)
        self._server.add_insecure_port(f"unix://{self.socket}")
        self._server.start()

    def register(self, **overrides):
        fields = {
            "version": "v1beta1",
            "endpoint": self.socket.name,
            "resource_name": self.resource,
        }
        address = f"unix://{self.socket.parent}/kubelet.sock"
        with grpc.insecure_channel(address, OWN_CONNECTION) as channel:
            rpc.RegistrationStub(channel).Register(api.RegisterRequest(**fields | overrides))

    def send(self, healthy, unhealthy=()):
        self._updates.put(
            [api.Device(ID=device, health="Healthy") for device in healthy]
            + [api.Device(ID=device, health="Unhealthy") for device in unhealthy]
        )

    def stop(self):
        self._server.stop(None).wait()

    def GetDevicePluginOptions(self, request, context):
        return api.DevicePluginOptions(
            get_preferred_allocation_available=True, pre_start_required=self.pre_start
        )

    def ListAndWatch(self, request, context):
        if context.add_callback(lambda: self._updates.put(None)):
            for devices in iter(self._updates.get, None):
                yield api.ListAndWatchResponse(devices=devices)
        self.disconnected.set()

    def GetPreferredAllocation(self, request, context):
        (asked,) = request.container_requests
        self.preferences.append(
            (
                set(asked.available_deviceIDs),
                set(asked.must_include_deviceIDs),
                asked.allocation_size,
            )
        )
        answer = {"deviceIDs": self.on_preference() or []}
        return api.PreferredAllocationResponse(container_responses=[answer])

    def Allocate(self, request, context):
        (asked,) = request.container_requests
        self.allocations.append(set(asked.devices_ids))
        self.on_allocate()
        answer = {"envs": {"DEVICES": ",".join(sorted(asked.devices_ids))}}
        return api.AllocateResponse(container_responses=[answer])

    def PreStartContainer(self, request, context):
        self.pre_starts.append((set(request.devices_ids), context.time_remaining()))
        self.on_pre_start()
        return api.PreStartContainerResponse()


@contextmanager
def lister_of(node):
    address = f"unix://{node.kubelet_dir}/pod-resources/kubelet.sock"
    with grpc.insecure_channel(address, OWN_CONNECTION) as channel:
        yield podresources_pb2_grpc.PodResourcesListerStub(channel)


def _ask(node, method, request):
    def answer():
        try:
            with lister_of(node) as lister:
                return getattr(lister, method)(request)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise
        return None

    return wait_until(answer, "the rate limit to let a call through")


def allocatable_devices(node):
    request = podresources_pb2.AllocatableResourcesRequest()
    return _ask(node, "GetAllocatableResources", request).devices


class Bench:
    """A namespace and a resource name of its own let tests share a node."""

    def __init__(self, plane, node, stack):
        self.plane = plane
        self.client = plane.client
        self.node = node
        self.namespace = f"contract-{secrets.token_hex(4)}"
        self.resource = f"example.com/{self.namespace}"
        self.pods = f"/api/v1/namespaces/{self.namespace}/pods"
        self._stack = stack
        plane.create_namespace(self.namespace)
        stack.callback(self.client.delete, self.pods, gracePeriodSeconds=0)

    def unregistered_plugin(self, **options):
        plugin = TinyPlugin(self.node.kubelet_dir / "device-plugins", self.resource, **options)
        self._stack.callback(plugin.stop)
        return plugin

    def plugin(self, healthy, unhealthy=(), **options):
        """IDs are single letters, so "ab" is two devices."""
        plugin = self.unregistered_plugin(**options)
        plugin.register()
        self.offer(plugin, healthy, unhealthy)
        return plugin

    def offer(self, plugin, healthy, unhealthy=()):
        plugin.send(healthy, unhealthy)
        self.await_allocatable(healthy)

    def await_allocatable(self, ids):
        wait_until(lambda: self.allocatable() == set(ids), f"the kubelet to have {set(ids)}")

    def allocatable(self):
        return self._ids(allocatable_devices(self.node))

    def pod_resources(self):
        pods = _ask(self.node, "List", podresources_pb2.ListPodResourcesRequest()).pod_resources
        return [pod for pod in pods if pod.namespace == self.namespace]

    def listed(self):
        """What List says, as {pod: {container: IDs}}."""
        return {
            pod.name: {container.name: self._ids(container.devices) for container in pod.containers}
            for pod in self.pod_resources()
        }

    def _ids(self, devices):
        return {i for d in devices if d.resource_name == self.resource for i in d.device_ids}

    def counts(self):
        """The Node's capacity and allocatable."""
        status = self.client.get(f"/api/v1/nodes/{self.node.name}")["status"]
        return status["capacity"].get(self.resource), status["allocatable"].get(self.resource)

    def await_counts(self, capacity, allocatable):
        wanted = str(capacity), str(allocatable)
        wait_until(lambda: self.counts() == wanted, f"the Node to show {wanted}")

    def patch_counts(self, count):
        counts = {self.resource: str(count)}
        status = {"capacity": counts, "allocatable": counts}
        self.client.patch(f"/api/v1/nodes/{self.node.name}/status", {"status": status})

    def container(self, name="main", devices=1, **fields):
        limits = {self.resource: devices} if devices else {}
        return {"name": name, "image": IMAGE, "resources": {"limits": limits}, **fields}

    def bind(self, name, *containers, **spec):
        """Create a pod on the node, past the scheduler. By default it asks for one device."""
        self._create(name, containers, {"nodeName": self.node.name, **spec})

    def submit(self, name, *containers, **spec):
        selector = {"kubernetes.io/hostname": self.node.name}
        self._create(name, containers, {"nodeSelector": selector, **spec})

    def _create(self, name, containers, spec):
        spec = {"containers": containers or [self.container()], "restartPolicy": "Never", **spec}
        self.client.post(self.pods, {"metadata": {"name": name}, "spec": spec})

    def status(self, name):
        return self.client.get(f"{self.pods}/{name}")["status"]

    def await_status(self, name, condition, what):
        def reached():
            status = self.status(name)
            assert condition(status) or status["phase"] != "Failed", status
            return condition(status) and status

        return wait_until(reached, f"{name} to be {what}")

    def await_phase(self, name, phase):
        return self.await_status(name, lambda status: status["phase"] == phase, phase)

    def await_ready(self, name):
        def ready(status):
            return ("Ready", "True") in [
                (c["type"], c["status"]) for c in status.get("conditions", ())
            ]

        return self.await_status(name, ready, "ready")

    def await_admitted(self, name):
        return self.await_status(name, lambda status: "containerStatuses" in status, "admitted")

    def await_gone(self, name):
        selector = f"metadata.name={name}"
        wait_until(
            lambda: not self.client.get(self.pods, fieldSelector=selector)["items"], f"{name} to go"
        )

    def devices(self, name, container="main"):
        """What a container really got."""
        return set(self.node.environment(self.namespace, name, container)["DEVICES"].split(","))


@contextmanager
def bench_on(plane, node):
    with ExitStack() as stack:
        yield Bench(plane, node, stack)
