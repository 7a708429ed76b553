"""What the gate keeps the real scheduler from doing to pods that ask for plain resources."""

import pytest

from reslice.model.pods import parse_pod
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.admitting import MEMORY
from tests.support.stage import CREATE, CREATE_COMPUTE

pytestmark = pytest.mark.cluster

CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"
GIB = "example.com/gib"
CARVED, PLAIN = SimulatedGpu("H100-80GB-SXM"), SimulatedGpu("H100-80GB-SXM", mig=False)


def with_priority(stage, value):
    name = f"{stage.namespace}-{abs(value)}"
    stage.client.post(CLASSES, {"metadata": {"name": name}, "value": value})
    stage.stack.callback(stage.client.delete, f"{CLASSES}/{name}")
    return {"priorityClassName": name, "terminationGracePeriodSeconds": 1}


def names(stage):
    pods = stage.client.get(stage.pods_path)["items"]
    return {pod["metadata"]["name"] for pod in pods if "deletionTimestamp" not in pod["metadata"]}


def test_the_scheduler_preempts_only_once_nothing_can_be_carved(stage):
    stage.add_node(CARVED, CARVED, real=True)
    stage.policy()
    low = with_priority(stage, -10)
    stage.start_webhook()
    stage.run("low", "3g.40gb", **low)

    for name in "abc":
        stage.submit(name, "3g.40gb")
    stage.await_running(*"abc")
    assert names(stage) == {"low", *"abc"}
    assert "affinity" not in stage.pod("a")["spec"]

    stage.run("d", "3g.40gb")
    assert names(stage) == set("abcd")

    stage.submit("e", "3g.40gb")
    wait_until(lambda: parse_pod(stage.pod("e")).unschedulable, "an autoscaler to see it")


def test_a_scheduler_that_wakes_from_a_stall_preempts_no_pod_for_a_slice_that_exists(stage):
    node = stage.add_node(CARVED)
    stage.policy()
    high = with_priority(stage, 1000)
    stage.start_webhook()
    stage.run("low", "1g.10gb")

    for count, name in enumerate("abcde", 2):
        with stage.plane.scheduler.stalled():
            for number in range(15):  # Its watch on Nodes then has more to catch up on.
                notes = {"annotations": {"example.com/churn": f"{name}{number}"}}
                stage.client.patch(f"/api/v1/nodes/{node.name}", {"metadata": notes})
            stage.submit(name, "1g.10gb", **high)
            wait_until(lambda n=count: len(stage.node(node.name).status.states[0]) == n, "a slice")
            assert parse_pod(stage.pod(name)).has_our_gate
        stage.await_running(name)

    assert names(stage) == {"low", *"abcde"}


def test_a_gpu_is_switched_rather_than_taken_also_for_another_schedulers_pod(stage):
    stage.add_node(PLAIN, CARVED)
    stage.policy(migMode="Auto")
    high = with_priority(stage, 1000)
    stage.stack.enter_context(stage.plane.start_scheduler("second-scheduler"))
    stage.start_webhook()
    stage.request("low", {"nvidia.com/gpu": 1})
    stage.await_running("low")

    stage.request("high", {"nvidia.com/gpu": 1}, schedulerName="second-scheduler", **high)

    stage.await_running("high")
    assert names(stage) == {"low", "high"}


def test_two_schedulers_do_not_bind_two_pods_for_one_new_slice(stage):
    node = stage.add_node(CARVED, CARVED)
    stage.policy()
    stage.stack.enter_context(stage.plane.start_scheduler("second-scheduler"))
    stage.start_webhook()
    # The first slice comes once neither scheduler backs off, and well before the second.
    node.machine.trouble.slow(CREATE, 2, gpu=0)
    node.machine.trouble.slow(CREATE_COMPUTE, 3, gpu=1)

    stage.submit("a", "7g.80gb", schedulerName="second-scheduler")
    stage.submit("b", "7g.80gb")

    stage.await_running("a", "b")


def test_past_the_gate_a_new_slice_that_wakes_two_schedulers_goes_to_its_own_pod(stage):
    stage.stack.enter_context(stage.plane.start_scheduler("second"))
    node = stage.add_node(CARVED, real=True)
    stage.policy()
    node.machine.trouble.hold(CREATE)
    stage.submit("first", "7g.80gb", schedulerName="second")
    wait_until(lambda: node.machine.trouble.is_held(CREATE), "the carve")
    stage.submit("rival", "7g.80gb")
    wait_until(
        lambda: parse_pod(stage.pod("rival")).unschedulable, "the default scheduler's verdict"
    )

    node.machine.trouble.release(CREATE)

    stage.await_running("first")
    assert "nodeName" not in stage.pod("rival")["spec"]
    stage.delete("first")
    stage.await_running("rival")


def test_shares_go_where_one_gpu_has_room_or_wait_and_nobody_is_preempted(stage):
    def run(name, count, **spec):
        stage.request(name, {GIB: count}, terminationGracePeriodSeconds=1, **spec)
        stage.await_running(name)
        return stage.pod(name)["spec"]["nodeName"]

    node, other = stage.add_node(PLAIN, PLAIN, real=True), stage.add_node(PLAIN)
    stage.share("memory", shareMiB=1024, resourceName=GIB)
    high = with_priority(stage, 1000)
    node.await_allocatable({GIB: 158})
    other.await_allocatable({GIB: 79})
    stage.start_webhook()
    here = {"nodeSelector": {"kubernetes.io/hostname": node.name}}
    for name in "ab":
        run(name, 40, **here)
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}
    preferred = [{"weight": 100, "preference": term}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}

    assert run("elsewhere", 48, affinity=affinity) == other.name

    for name in "cd":
        run(name, 30, **here)
    stage.request("high", {GIB: 60}, **here, **high)
    stage.await_event("high", "Full", "usable MiB free")
    assert names(stage) == {*"abcd", "elsewhere", "high"}

    stage.delete(*(name for name in "abcd" if node.devices(name) == node.devices("a")))
    stage.await_running("high")
    environment = node.kubelet.environment(stage.namespace, "high", "main")
    assert environment["RESLICE_GPU_MEMORY_MIB"] == str(60 * 1024)
    assert "CUDA_DEVICE_MEMORY_LIMIT_0" not in environment


def test_a_sidecar_and_its_main_container_each_get_a_gpu_that_has_room(stage):
    node = stage.add_node(PLAIN, PLAIN, real=True)
    stage.share("memory", shareMiB=1024, resourceName=GIB)
    node.await_allocatable({GIB: 158})
    stage.start_webhook()
    stage.await_admission({GIB: 60})
    sidecar = stage.container("sidecar", resources={"limits": {GIB: 50}}, restartPolicy="Always")

    stage.request("pair", {GIB: 60}, initContainers=[sidecar])

    stage.await_running("pair")
    assert node.devices("pair") != node.devices("pair", "sidecar")
    for container, gib in ("main", 60), ("sidecar", 50):
        environment = node.kubelet.environment(stage.namespace, "pair", container)
        assert environment["RESLICE_GPU_MEMORY_MIB"] == str(gib * 1024)


def test_after_an_edit_no_pod_gets_the_smaller_shares_that_are_still_on_offer(stage):
    node = stage.add_node(PLAIN)
    stage.share("memory", shareMiB=10000, resourceName=GIB)
    node.await_allocatable({GIB: 8})
    stage.start_webhook()
    stage.ask("old", GIB)
    stage.await_running("old")

    stage.share("memory", shareMiB=20000, resourceName=GIB)
    stage.await_admission({GIB: 1})
    stage.ask("new", GIB)

    stage.await_event("new", "Full")
    stage.delete("old")
    stage.await_running("new")
    environment = node.kubelet.environment(stage.namespace, "new", "main")
    assert environment["RESLICE_GPU_MEMORY_MIB"] == "20000"


def test_a_pod_whose_node_goes_between_its_release_and_its_bind_is_evicted(stage):
    node = stage.add_node(PLAIN)
    stage.share("turns", replicas=4)
    node.await_allocatable({"gpu.shared": 4})
    stage.start_webhook()
    stage.request("pinned", {MEMORY: "8Gi"}, schedulerName="late-scheduler")
    wait_until(lambda: parse_pod(stage.pod("pinned")).assignment, "its release")

    node.stop_agent()
    stage.client.delete(f"/api/v1/nodes/{node.name}")

    wait_until(lambda: not names(stage), "its eviction")
    stage.await_event("pinned", "Evicted", f"pinned to node {node.name}, which is gone")
