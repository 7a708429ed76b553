"""What a pod on a DRA node lives through, and when such a node offers nothing."""

import os
import signal
import time

import pynvml
import pytest

from reslice.kube.api import DRA
from reslice.model.dra.devices import device_name, pool_name
from reslice.model.layouts import Instance, Slice
from reslice.sandbox.client import ApiError, Client
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.claims import claim, of_profile
from tests.support.dra import SLICES
from tests.support.stage import CREATE, DESTROY

pytestmark = pytest.mark.cluster

H100 = "H100-80GB-SXM"
SMALL = "1g.10gb@0"
ONE_IDLE = SimulatedGpu(H100, instances=[SMALL])
KUBELETS_RETRY_SECONDS = 60


def serving(stage, gpu=ONE_IDLE, **options):
    node = stage.add_dra_node(gpu, **options)
    stage.policy()
    stage.await_opened(node, *(f"{instance} on GPU 0" for instance in gpu.instances))
    return node


def bind_late(stage, node, name, instance, **fields):
    """Plays a scheduler that chose a device while it was open, and only now binds its pod."""
    source = stage.create(claim(name, of_profile(instance.partition("@")[0])))
    stage.submit_with(name, source, schedulerName="played")
    device = device_name(Slice(0, Instance.parse(instance)))
    result = {"request": "r0", "driver": "gpu.nvidia.com", "pool": pool_name(node.name, 0)}
    status = {
        "allocation": {"devices": {"results": [result | {"device": device} | fields]}},
        "reservedFor": [
            {"resource": "pods", "name": name, "uid": stage.pod(name)["metadata"]["uid"]}
        ],
    }
    path = f"{DRA}/namespaces/{stage.namespace}/resourceclaims/{name}/status"
    stage.client.patch(path, {"status": status})
    binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": node.name}}
    stage.client.post(f"{stage.pods_path}/{name}/binding", binding)


def test_a_pod_that_meets_a_dead_agent_waits_and_runs_without_the_kubelets_long_pause(stage):
    node = serving(stage)
    node.stop_agent()

    stage.submit("early", "1g.10gb")
    wait_until(lambda: stage.kubelets_word("early"), "the kubelet to miss its plugin")
    failed_at = time.monotonic()
    node.start_agent()

    assert stage.given(node, "early") == [f"{SMALL} on GPU 0"]
    assert "reslice.dev/prepare-again" in stage.pod("early")["metadata"]["annotations"]
    assert time.monotonic() < failed_at + KUBELETS_RETRY_SECONDS


def test_pods_outlive_a_killed_agent_a_kubelet_restart_and_a_reboot(stage):
    node = serving(stage)
    stage.run("service", "1g.10gb", restartPolicy="Always")

    (agent,) = node.agent.children()
    os.kill(agent, signal.SIGKILL)
    stage.run("after-kill", "2g.20gb", restartPolicy="Always")
    node.kubelet.restart_kubelet()
    stage.run("after-restart", "3g.40gb", restartPolicy="Always")
    assert stage.pod("service")["status"]["containerStatuses"][0]["restartCount"] == 0

    node.stop_agent()
    node.kubelet.reboot()
    node.machine.reboot(new_uuids=True)
    for spec in node.kubelet.cdi_dir.iterdir():
        spec.unlink()
    node.start_agent()

    def has_restarted(name):
        (status,) = stage.pod(name)["status"]["containerStatuses"]
        return status["ready"] and status["restartCount"]

    names = "service", "after-kill", "after-restart"
    wait_until(lambda: all(map(has_restarted, names)), "all to run again")
    uuids = node.machine.instances(0).values()
    specs = "".join(spec.read_text() for spec in node.kubelet.cdi_dir.iterdir())
    assert [specs.count(uuid) for uuid in uuids] == [1, 1, 1]


def test_a_pod_that_is_bound_for_a_device_that_has_gone_has_it_made_again(stage):
    node = serving(stage, SimulatedGpu(H100, instances=["7g.80gb@0"]))

    bind_late(stage, node, "late", "1g.10gb@3")

    assert stage.given(node, "late") == ["1g.10gb@3 on GPU 0"]
    assert node.done(DESTROY) == ["7g.80gb@0"]
    stage.submit("large", "7g.80gb")
    assert "pod late" in stage.await_event("large", "Fragmented")


def test_a_running_pod_is_not_named_to_the_planner_when_its_device_turns_faulty(stage):
    node = serving(stage)
    stage.run("runs", "1g.10gb")

    node.machine.raise_xid(0, 79)
    node.await_complaint("status-faults", "79")
    node.await_passes(2)

    assert stage.node(node.name).status.dra.unprepared == {}


def test_a_pod_that_another_driver_has_left_can_be_deleted_and_the_node_then_serves(stage):
    node = serving(stage)
    bind_late(stage, node, "left", SMALL, pool=node.name)
    node.await_complaint("status-other-plugin", "devices from NVIDIA's DRA driver")
    assert any((node.kubelet.kubelet_dir / "plugins_registry").glob("reslice-*.sock"))

    stage.delete("left")

    stage.await_opened(node, f"{SMALL} on GPU 0")


def test_a_device_that_is_allocated_twice_goes_to_the_second_pod_only_after_the_first(stage):
    node = serving(stage)
    stage.run("first", "1g.10gb")

    bind_late(stage, node, "second", SMALL)

    node.await_complaint("status-dra", "is still another pod's")
    assert not stage.is_running("second")
    stage.delete("first")
    assert stage.given(node, "second") == [f"{SMALL} on GPU 0"]


def test_the_process_of_a_force_deleted_pod_keeps_the_next_out_of_its_slice(stage):
    node = serving(stage, SimulatedGpu(H100, instances=["7g.80gb@0"]))
    stage.claim_for("old", of_profile("7g.80gb"))
    pid = node.machine.start_process(*node.devices("old"))

    stage.client.delete(f"{stage.pods_path}/old", gracePeriodSeconds=0)
    bind_late(stage, node, "new", "7g.80gb@0")

    node.await_complaint("status-dra", "7g.80gb@0 on GPU 0")
    assert not stage.is_running("new")
    node.machine.end_process(pid)
    stage.await_running("new")


def test_a_pod_whose_device_cannot_be_made_is_named_to_the_planner(stage):
    node = serving(stage, SimulatedGpu(H100))
    node.machine.trouble.fail(CREATE, pynvml.NVML_ERROR_UNKNOWN, times=1000)

    bind_late(stage, node, "doomed", SMALL)

    node.await_complaint("status-error-0", "cannot create")
    unprepared = stage.node(node.name).status.dra.unprepared
    assert unprepared == {
        stage.pod("doomed")["metadata"]["uid"]: f"{SMALL} on GPU 0 does not exist"
    }


def test_a_pod_keeps_its_slice_although_an_old_client_drops_its_claim_from_its_status(stage):
    node = serving(stage)
    stage.run("kept", "1g.10gb")
    node.stop_agent()
    (node.machine.directory / "agent/state.json").unlink()

    dropped = {"status": {"extendedResourceClaimStatus": None}}
    stage.client.patch(f"{stage.pods_path}/kept/status", dropped)
    node.start_agent()

    node.await_passes(2)
    assert node.annotation("status-holders-0") == f"{SMALL}={stage.namespace}/kept"


def test_a_faulty_slice_closes(stage):
    node = serving(stage, SimulatedGpu(H100, instances=[SMALL, "3g.40gb@4"]))

    node.machine.raise_xid(0, 79)

    stage.await_opened(node)


def test_resource_slices_that_are_deleted_or_edited_are_put_right_and_otherwise_left_alone(stage):
    node = serving(stage)
    (published,) = stage.slices(node)

    stage.client.patch(f"{SLICES}/{published['metadata']['name']}", {"spec": {"devices": []}})
    stage.await_opened(node, f"{SMALL} on GPU 0")
    stage.client.delete(f"{SLICES}/{published['metadata']['name']}")
    stage.await_opened(node, f"{SMALL} on GPU 0")

    node.await_done()
    node.await_passes(2)
    before = stage.writes("resourceslices|pods")
    node.await_passes(3)
    assert stage.writes("resourceslices|pods") == before


def test_a_kubelet_that_starts_a_pod_without_its_devices_is_offered_no_more(stage):
    two = SimulatedGpu(H100, instances=[SMALL, "3g.40gb@4"])
    node = serving(stage, two, config={"featureGates": {}})

    stage.run("bare", "1g.10gb")

    assert "NVIDIA_VISIBLE_DEVICES" not in node.kubelet.environment(stage.namespace, "bare", "main")
    node.await_complaint("status-error", "feature gate DRAExtendedResource")
    stage.await_opened(node)


def test_a_node_moves_from_the_device_plugin_to_dra_and_back(stage):
    node = stage.add_node(ONE_IDLE, real=True)
    stage.policy()
    stage.run("old", "1g.10gb")

    node.stop_agent()
    node.flags = stage.dra_flags(node)
    node.start_agent()
    node.await_complaint("status-other-plugin", f"given devices to {stage.namespace}/old")
    assert stage.slices(node) == []
    assert stage.is_running("old")

    stage.delete("old")
    node.await_complaint("status-other-plugin", "for 5 minutes")
    node.patch({"spec": {"unschedulable": True}})
    (node.kubelet.kubelet_dir / "device-plugins/kubelet_internal_checkpoint").unlink()
    node.kubelet.restart_kubelet()
    node.await_annotation("status-other-plugin", None)
    stage.await_opened(node, f"{SMALL} on GPU 0")
    node.await_allocatable({})
    node.patch({"spec": {"unschedulable": False}})
    stage.run("between", "1g.10gb")
    assert "extendedResourceClaimStatus" in stage.pod("between")["status"]
    assert stage.given(node, "between") == [f"{SMALL} on GPU 0"]

    stage.delete("between")
    node.agent.stop(grace=30)
    assert stage.opened(node) == set()
    node.flags = []
    node.start_agent()
    stage.run("new", "1g.10gb")
    assert "extendedResourceClaimStatus" not in stage.pod("new")["status"]
    assert stage.node(node.name).status.dra is None
    assert node.machine.changes() == []


def test_the_agent_may_write_only_its_own_resource_slices_and_one_annotation(stage):
    node = serving(stage)
    stage.run("own", "1g.10gb")
    stage.submit("unbound", "7g.80gb")
    agent = Client(stage.plane.root / f"agent-{node.name}.kubeconfig")
    spec = stage.slices(node)[0]["spec"]
    retry = {"metadata": {"annotations": {"reslice.dev/prepare-again": "1"}}}

    agent.patch(f"{stage.pods_path}/own", retry)
    for name, patch in [
        ("unbound", retry),
        ("own", {"metadata": {"annotations": {"example.com/note": "1"}}}),
        ("own", {"metadata": {"labels": {"app": "other"}}}),
        ("own", {"spec": {"activeDeadlineSeconds": 1}}),
    ]:
        with pytest.raises(ApiError, match="the agent may change"):
            agent.patch(f"{stage.pods_path}/{name}", patch)
    for change in {"nodeName": "another"}, {"driver": "net.example.com"}:
        with pytest.raises(ApiError, match="for its own node"):
            agent.post(SLICES, {"metadata": {"name": "foreign"}, "spec": spec | change})
