"""Gated pods, the real scheduler, and the planner under its own account."""

import pytest

from reslice.model.names import GATE, NAMESPACE, REQUEST_ANNOTATION
from reslice.model.pods import parse_pod
from reslice.model.requests import ContainerRequest, MemoryRequest, encode_request
from reslice.sandbox.client import ApiError, Client
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.observer import pod_with
from reslice.sandbox.processes import wait_until
from tests.support.gating import SHARED

pytestmark = pytest.mark.cluster

OURS, KUEUES = {"name": GATE}, {"name": "kueue.x-k8s.io/admission"}


def submit_share(stage, name, mib, **spec):
    request = MemoryRequest(
        containers=(ContainerRequest(container="main", resource=SHARED, memory_mib=mib),)
    )
    body = pod_with(name, {SHARED: 1})
    body["metadata"]["annotations"] = {REQUEST_ANNOTATION: encode_request(request, {})}
    body["spec"] |= {"schedulingGates": [OURS], **spec}
    stage.client.post(stage.pods_path, body)


def test_a_freed_gpu_goes_to_the_first_in_line_and_another_gate_is_respected(stage):
    stage.add_node(SimulatedGpu("H100-80GB-SXM"))
    stage.policy(ordered=True)
    stage.run("first", "1g.10gb", schedulingGates=[OURS])
    stage.submit("large", "7g.80gb", schedulingGates=[OURS])
    stage.submit("queued", "1g.10gb", schedulingGates=[KUEUES, OURS])
    stage.await_event("large", "SpaceHeld")
    stage.delete("first")
    stage.await_running("large")
    assert stage.pod("queued")["spec"]["schedulingGates"] == [KUEUES, OURS]

    stage.client.patch(f"{stage.pods_path}/queued", {"spec": {"schedulingGates": [OURS]}})
    stage.await_event("queued", "Full")
    stage.delete("large")
    stage.await_running("queued")


def test_assignments_pin_their_pods_and_outlast_the_planner(stage, planner):
    nodes = [stage.add_node(SimulatedGpu("H100-80GB-SXM", mig=False)) for _ in range(2)]
    stage.share("turns", replicas=10, placement="Pack")
    for node in nodes:
        node.await_allocatable({"gpu.shared": 10})
    terms = [
        {"matchExpressions": [{"key": "absent", "operator": "DoesNotExist"}]},
        {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["other"]}]},
    ]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    submit_share(stage, "a", 30000, affinity={"nodeAffinity": required})
    submit_share(stage, "b", 30000)
    stage.await_running("a", "b")
    planner.stop()
    submit_share(stage, "c", 60000)
    submit_share(stage, "d", 30000)
    planner.start()
    stage.await_running("c")
    stage.await_event("d", "Full", "usable MiB free")

    pods = [parse_pod(stage.pod(name)) for name in "abc"]
    assert [pod.node for pod in pods] == [nodes[0].name, nodes[0].name, nodes[1].name]
    assert all(pod.assignment.node == pod.node for pod in pods)
    assert stage.pod("d")["spec"]["schedulingGates"] == [OURS]


def test_the_planner_may_change_nothing_else_of_a_pods_spec(stage):
    stage.submit("a", "1g.10gb", schedulingGates=[KUEUES, OURS])
    config = stage.plane.client.kubeconfig_for(NAMESPACE, "reslice-planner", stage.plane.root / "p")
    client, path = Client(config), f"{stage.pods_path}/a"
    wait_until(lambda: client.get(path), "the roles to take effect")
    containers = stage.pod("a")["spec"]["containers"]
    for spec, saying in (
        ({"containers": [containers[0] | {"image": "another"}]}, "may not change spec.containers"),
        ({"activeDeadlineSeconds": 1}, "may not change spec.activeDeadlineSeconds"),
        ({"schedulingGates": None}, "may remove no gate but"),
    ):
        with pytest.raises(ApiError, match=saying):
            client.patch(path, {"spec": spec})
    gates = {"schedulingGates": [KUEUES]}
    assert client.patch(path, {"spec": gates})["spec"]["schedulingGates"] == [KUEUES]
