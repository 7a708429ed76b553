"""No pod loses a slice, or fails admission, because another pod wants the space."""

from itertools import groupby

import pynvml
import pytest

from reslice.model.names import NAMESPACE, PLACEHOLDER_PRIORITY_CLASS
from reslice.sandbox import deployment
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.stage import CREATE, CREATE_COMPUTE, DESTROY
from tests.support.tinyplugin import TinyPlugin

pytestmark = pytest.mark.cluster

ONE_IDLE = SimulatedGpu("H100-80GB-SXM", instances=["1g.10gb@0"])


def test_a_slice_is_out_of_the_schedulers_hands_before_it_is_destroyed(stage):
    node = stage.add_node(ONE_IDLE, real=True, status_seconds=0.5)
    stage.policy()
    node.await_allocatable({"mig-1g.10gb": 1})
    node.machine.trouble.hold("nvmlComputeInstanceDestroy")

    stage.submit("large", "7g.80gb")
    wait_until(
        lambda: node.machine.trouble.is_held("nvmlComputeInstanceDestroy"), "the destroy to begin"
    )

    (placeholder,) = stage.placeholders()
    assert placeholder["spec"]["nodeName"] == node.name
    assert placeholder["status"]["phase"] == "Pending"
    assert node.allocatable() == {}
    stage.submit("late", "1g.10gb")
    node.machine.trouble.heal()
    stage.await_running("large")
    stage.await_event("late", "Full", "7g.80gb@0 on GPU 0 (pod large)")
    wait_until(lambda: not stage.placeholders(), "the placeholder to go")


def test_a_pod_that_is_on_its_way_to_a_slice_wins(stage):
    """The scheduler has chosen the node, but binds only once a volume exists."""
    node = stage.add_node(ONE_IDLE, real=True)
    stage.policy()
    node.await_allocatable({"mig-1g.10gb": 1})
    name, claims = stage.namespace, f"/api/v1/namespaces/{stage.namespace}/persistentvolumeclaims"
    storage = {"storageClassName": name, "accessModes": ["ReadWriteOnce"]}
    stage.client.post(
        "/apis/storage.k8s.io/v1/storageclasses",
        {
            "metadata": {"name": name},
            "provisioner": "a.b/c",
            "volumeBindingMode": "WaitForFirstConsumer",
        },
    )
    request = {"resources": {"requests": {"storage": "1Mi"}}}
    claim = stage.client.post(claims, {"metadata": {"name": "data"}, "spec": storage | request})
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    stage.submit("first", "1g.10gb", volumes=volumes)
    wait_until(lambda: "selected-node" in str(stage.client.get(f"{claims}/data")), "a node choice")

    node.annotate(spec_gpu_0="7g.80gb@0", spec_plan="by-hand")
    stage.submit("large", "7g.80gb")
    node.await_complaint("status-error-0", "Insufficient nvidia.com/mig-1g.10gb")

    reference = {"namespace": name, "name": "data", "uid": claim["metadata"]["uid"]}
    volume = {"capacity": {"storage": "1Mi"}, "hostPath": {"path": "/tmp"}, "claimRef": reference}
    stage.client.post(
        "/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": storage | volume}
    )
    bound = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    stage.client.patch(f"{claims}/data", {"metadata": bound, "spec": {"volumeName": name}})
    stage.client.patch(f"{claims}/data/status", {"status": {"phase": "Bound"}})
    stage.await_running("first")
    assert node.machine.changes() == []


def test_nothing_is_withdrawn_while_the_scheduler_is_stalled(stage):
    node = stage.add_node(ONE_IDLE)
    stage.policy()
    node.await_allocatable({"mig-1g.10gb": 1})

    with stage.plane.scheduler.stalled():
        stage.submit("large", "7g.80gb")
        node.await_complaint("status-error-0", "the scheduler has not answered")
        assert node.machine.changes() == []

    stage.await_running("large")


def test_a_refused_placeholder_withdraws_nothing_and_says_why(stage):
    node = stage.add_node(ONE_IDLE)
    stage.policy()
    stage.client.delete(f"/apis/scheduling.k8s.io/v1/priorityclasses/{PLACEHOLDER_PRIORITY_CLASS}")
    stage.stack.callback(deployment.install, stage.plane)

    stage.submit("large", "7g.80gb")

    stage.await_event(
        node.name, "NodeProblem", f"no PriorityClass with name {PLACEHOLDER_PRIORITY_CLASS}"
    )
    assert (node.machine.changes(), node.allocatable()) == ([], {"mig-1g.10gb": 1})
    deployment.install(stage.plane)
    stage.await_running("large")


def test_a_slice_that_an_init_container_held_is_kept_across_an_agent_restart(stage):
    node = stage.add_node(ONE_IDLE, real=True)
    stage.policy()
    init = stage.container("init", "1g.10gb", args=["sleep", "0"])
    stage.run("prepared", initContainers=[init])
    node.stop_agent()
    node.annotate(status_gpu_0=None)
    node.start_agent()
    node.await_annotation("status-gpu-0", "1g.10gb@0=used")

    stage.submit("large", "7g.80gb")

    stage.await_event("large", "Fragmented")
    assert node.machine.changes() == []
    stage.delete("prepared")
    stage.await_running("large")


def test_a_slice_that_a_process_outside_kubernetes_uses_is_neither_offered_nor_destroyed(stage):
    node = stage.add_node(ONE_IDLE, start=False)
    pid = node.machine.start_process(node.machine.instances(0)["1g.10gb@0"])
    node.start_agent()
    stage.policy()

    stage.submit("large", "7g.80gb")

    stage.await_event("large", "Fragmented", "1g.10gb@0")
    node.await_done()
    assert (node.machine.changes(), node.allocatable()) == ([], {})
    node.machine.end_process(pid)
    stage.await_running("large")


def test_a_busy_node_is_taken_over_from_a_plugin_with_the_single_strategy(stage):
    node = stage.add_node(ONE_IDLE, real=True, start=False, status_seconds=0.5)
    uuid = node.machine.instances(0)["1g.10gb@0"]
    rival = TinyPlugin(node.kubelet.kubelet_dir / "device-plugins", "nvidia.com/gpu")
    stage.stack.callback(rival.stop)
    rival.register()
    rival.send([uuid])
    stage.run(
        "old", containers=[stage.container("main", resources={"limits": {"nvidia.com/gpu": 1}})]
    )
    node.start_agent()
    stage.policy()

    stage.submit("new", "1g.10gb")

    stage.await_event("new", "NodeUnavailable", "another GPU device plugin")
    assert rival.socket.name in stage.await_event(node.name, "NodeProblem", "nvidia.com/gpu")
    assert list(rival.socket.parent.glob("reslice-*")) == []
    rival.stop()
    stage.await_running("old", "new")
    assert node.devices("new") != [uuid]
    assert node.allocatable() == {"mig-1g.10gb": 1}
    assert node.done(DESTROY) == []


def test_a_failed_compute_instance_is_tried_again(stage):
    node = stage.add_node(SimulatedGpu("H100-80GB-SXM"))
    node.machine.trouble.fail(CREATE_COMPUTE, pynvml.NVML_ERROR_UNKNOWN)
    stage.policy()

    stage.run("api", "2g.20gb")

    assert list(node.machine.instances(0).values()) == node.devices("api")
    node.await_annotation("status-error-0", None)


def test_a_pod_goes_to_another_gpu_when_one_keeps_failing(stage):
    node = stage.add_node(*[SimulatedGpu("H100-80GB-SXM")] * 2)
    node.machine.trouble.fail(CREATE, pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES, times=None, gpu=0)
    stage.policy()

    stage.submit("api", "2g.20gb")

    assert "Insufficient Resources" in stage.await_event("api", "CarveFailed", "trying again")
    stage.await_running("api")
    assert list(node.machine.instances(1).values()) == node.devices("api")


@pytest.mark.parametrize("call", ["nvmlComputeInstanceDestroy", DESTROY, CREATE, CREATE_COMPUTE])
def test_the_next_agent_finishes_what_a_killed_one_began(stage, call):
    node = stage.add_node(ONE_IDLE)
    stage.policy()
    node.machine.trouble.hold(call)
    stage.submit("large", "7g.80gb")
    wait_until(lambda: node.machine.trouble.is_held(call), f"the agent to call {call}")

    node.stop_agent()
    node.machine.trouble.heal()
    node.start_agent()

    stage.await_running("large")
    assert node.machine.instances(0) == {"7g.80gb@0": node.devices("large")[0]}
    wait_until(lambda: not stage.placeholders(), f"the placeholders in {NAMESPACE} to go")


def test_the_agent_serves_a_restarted_kubelet(stage):
    node = stage.add_node(ONE_IDLE, real=True)
    stage.policy()
    stage.run("before", "1g.10gb")

    node.kubelet.restart_kubelet()
    stage.run("after", "3g.40gb")

    assert stage.is_running("before")
    assert node.done(DESTROY) == []


def test_a_gpu_whose_slice_cannot_be_withdrawn_holds_up_no_other(stage, planner):
    """With its state lost, the agent does not know of a slice that an init container holds."""
    planner.stop()
    node = stage.add_node(ONE_IDLE, SimulatedGpu("H100-80GB-SXM", instances=["2g.20gb@0"]))
    node.annotate(spec_gpu_0="1g.10gb@0")
    stage.run("prepared", initContainers=[stage.container("init", "1g.10gb", args=["sleep", "0"])])
    node.stop_agent()
    (node.machine.directory / "agent/state.json").unlink()
    node.annotate(spec_gpu_0="", spec_gpu_1="", spec_plan="by-hand")

    node.start_agent()

    node.await_annotation("status-gpu-1", "")
    assert node.done(DESTROY) == ["2g.20gb@0"]


def test_nothing_is_served_while_a_pod_holds_a_device_that_cannot_be_identified(stage):
    node = stage.add_node(ONE_IDLE, start=False, status_seconds=0.5)
    past = TinyPlugin(node.kubelet.kubelet_dir / "device-plugins", "nvidia.com/gpu")
    stage.stack.callback(past.stop)
    past.register()
    past.send(["nvidia0/gi7"])
    whole = stage.container("main", resources={"limits": {"nvidia.com/gpu": 1}})
    stage.run("old", containers=[whole])
    past.stop()
    node.start_agent()
    stage.policy()

    stage.submit("large", "7g.80gb")

    stage.await_event("large", "NodeUnavailable")
    stage.await_event(node.name, "NodeProblem", "nvidia0/gi7")
    assert node.machine.changes() == []
    stage.delete("old")
    stage.await_running("large")


def test_a_stopping_agent_takes_its_devices_from_the_scheduler_first(stage):
    node = stage.add_node(ONE_IDLE, real=True, status_seconds=60)
    stage.policy()
    node.await_allocatable({"mig-1g.10gb": 1})

    assert node.agent.stop(grace=30) == 0

    assert node.allocatable() == {}
    stage.submit("small", "1g.10gb")
    node.start_agent()
    stage.await_running("small")


def test_it_does_so_just_after_the_kubelet_has_reported(stage):
    node = stage.add_node(ONE_IDLE, real=True, status_seconds=4)
    stage.policy()
    node.await_allocatable({"mig-1g.10gb": 1})
    query = {"fieldSelector": f"metadata.name={node.name}", "timeoutSeconds": 1}
    version = stage.client.get("/api/v1/nodes")["metadata"]["resourceVersion"]

    assert node.agent.stop(grace=30) == 0

    events = stage.client.watch("/api/v1/nodes", resourceVersion=version, **query)
    statuses = (event["object"]["status"] for event in events)
    name = "nvidia.com/mig-1g.10gb"
    counts = [(it["capacity"][name], it["allocatable"][name]) for it in statuses]
    changes = [pair for pair, _ in groupby(counts)]
    assert changes[-3:] == [("2", "1"), ("1", "1"), ("1", "0")]
    node.start_agent()
    node.await_allocatable({"mig-1g.10gb": 1})


def test_a_slice_is_recalled_while_the_process_of_a_force_deleted_pod_lives_on(stage):
    node = stage.add_node(ONE_IDLE)
    stage.policy()
    stage.run("old", "1g.10gb")
    (uuid,) = node.devices("old")
    pid = node.machine.start_process(uuid)

    stage.client.delete(f"{stage.pods_path}/old", gracePeriodSeconds=0)

    node.await_allocatable({})
    stage.run("new", "1g.10gb")
    assert node.devices("new") != [uuid]
    node.machine.end_process(pid)
    node.await_allocatable({"mig-1g.10gb": 2})


def test_a_pod_that_inherits_a_force_deleted_pods_slice_waits_for_its_process(stage, planner):
    planner.stop()
    node = stage.add_node(ONE_IDLE, real=True)
    node.annotate(spec_gpu_0="1g.10gb@0")
    stage.run("old", "1g.10gb")
    (uuid,) = node.devices("old")
    pid = node.machine.start_process(uuid)
    stage.submit("new", "1g.10gb")
    # A refused placeholder lets the waiting pod win the slice for certain.
    stage.client.delete(f"/apis/scheduling.k8s.io/v1/priorityclasses/{PLACEHOLDER_PRIORITY_CLASS}")
    stage.stack.callback(deployment.install, stage.plane)

    stage.client.delete(f"{stage.pods_path}/old", gracePeriodSeconds=0)

    node.await_annotation("status-holders-0", f"1g.10gb@0={stage.namespace}/new")
    stage.run("bystander")
    node.await_passes(3)
    assert not stage.is_running("new")
    node.machine.end_process(pid)
    stage.await_running("new")
    assert node.devices("new") == [uuid]
