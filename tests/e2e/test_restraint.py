"""Bad input and idleness change nothing, crash nothing and hold up nobody."""

import socket
import urllib.request

import pytest

from reslice.sandbox import deployment
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.stage import CREATE

pytestmark = pytest.mark.cluster

H100 = SimulatedGpu("H100-80GB-SXM")
CARVED = SimulatedGpu("H100-80GB-SXM", instances=["1g.10gb@0"])


def test_nothing_is_written_while_only_impossible_pods_wait(stage):
    node = stage.add_node(CARVED)
    stage.policy()
    stage.run("small", "1g.10gb")
    node.await_annotation("status-holders-0", f"1g.10gb@0={stage.namespace}/small")
    stage.submit("gated", "3g.40gb", schedulingGates=[{"name": "example.com/queue"}])
    stage.submit("typo", "3g.41gb")
    stage.submit("large", "7g.80gb")
    stage.submit("elsewhere", "3g.40gb", nodeSelector={"pool": "none"})
    stage.await_event("typo", "UnknownProfile", "Did you mean nvidia.com/mig-3g.40gb?")
    stage.await_event("large", "Fragmented", "(pod small)")
    stage.await_event("elsewhere", "NodeFiltered", "node selector")
    node.await_passes(2)
    resources = "nodes|partitionpolicies|configmaps"
    before = (
        stage.writes(resources),
        stage.client.get("/api/v1/events", fieldSelector="source=reslice"),
    )

    for number in range(3):  # Each wakes the planner and the agent.
        node.patch({"metadata": {"labels": {"poke": str(number)}}})
        node.await_passes(1)  # Writes to the Node too.

    after = (
        stage.writes(resources),
        stage.client.get("/api/v1/events", fieldSelector="source=reslice"),
    )
    assert (after[0] - 6, after[1]["items"]) == (before[0], before[1]["items"])
    assert (node.machine.changes(), stage.events("gated")) == ([], {})


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ("1g.10gb@zero,\x1b[2J", "is garbled: '1g.10gb@zero' is not an instance"),
        ("9g.99gb@0", "this GPU has no profile 9g.99gb"),
        ("4g.40gb@0,2g.20gb@2", "2g.20gb@2 overlaps"),
    ],
)
def test_a_bad_spec_is_reported_and_changes_no_gpu(stage, planner, spec, complaint):
    planner.stop()
    node = stage.add_node(CARVED, H100)

    node.annotate(spec_gpu_0=spec, spec_gpu_1="3g.40gb@4", spec_plan="by-hand")

    node.await_done()
    node.await_complaint("status-error-0", complaint)
    assert {change.gpu for change in node.machine.changes()} == {1}


def test_broken_nodes_are_reported_and_hold_up_no_other(stage):
    garbled = stage.add_node(H100)
    garbled.stop_agent()
    garbled.annotate(hardware="{not json")
    driverless = stage.add_node(H100, driver_loaded=False)
    plain = stage.add_node(SimulatedGpu.without_mig())
    good = stage.add_node(H100)
    stage.policy()

    stage.run("first", "7g.80gb")

    assert stage.pod("first")["spec"]["nodeName"] == good.name
    stage.await_event(garbled.name, "NodeProblem", "reslice.dev/hardware is garbled")
    stage.await_event(driverless.name, "NodeProblem", "Driver Not Loaded")
    assert "2 of 4 nodes" in stage.await_condition("Ready", "NodeProblem")["message"]
    plain.await_allocatable({"gpu": 1})
    driverless.machine.load_driver()
    garbled.start_agent()
    stage.run("second", "7g.80gb")
    stage.run("third", "7g.80gb")
    stage.await_condition("Ready", "Managing")


def test_a_gpu_without_mig_is_named_to_the_pod_and_the_policy(stage):
    node = stage.add_node(SimulatedGpu.without_mig())
    stage.policy(migMode="Enable")

    stage.submit("small", "1g.10gb")

    stage.await_event("small", "UnknownProfile", "NVIDIA L4")
    assert "NVIDIA L4" in stage.await_condition("Ready", "NoMigGpus")["message"]
    assert node.machine.changes() == []


def test_a_restarted_planner_finishes_the_carve_in_flight_without_a_second(stage, planner):
    nodes = stage.add_node(H100), stage.add_node(H100)
    stage.policy()
    nodes[0].machine.trouble.hold(CREATE)
    stage.submit("train", "3g.40gb")
    wait_until(lambda: stage.pod("train")["status"].get("nominatedNodeName"), "a nomination")

    assert planner.stop(grace=30) == 0
    planner.start()
    stage.submit("typo", "3g.41gb")
    stage.await_event("typo", "UnknownProfile")
    nodes[0].machine.trouble.heal()

    stage.await_running("train")
    assert [node.done(CREATE) for node in nodes] == [["3g.40gb@4"], []]


def test_the_agent_answers_probes_and_stops_cleanly(stage):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    node = stage.add_node(CARVED, flags=[f"--probe-address={address}"])
    stage.policy()
    node.await_allocatable({"mig-1g.10gb": 1})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    assert wait_until(lambda: opener.open(f"http://{address}/healthz").status, "a probe") == 200
    assert node.agent.stop(grace=30) == 0

    node.stop_agent()
    assert list((node.kubelet.kubelet_dir / "device-plugins").glob("reslice-*")) == []


def test_a_second_agent_on_one_node_refuses_to_start(stage):
    node = stage.add_node(H100)

    with deployment.agent(stage.plane, node.kubelet, node.machine) as second:
        assert wait_until(lambda: second.returncode, "the second agent to exit") == 1

    assert "another agent is using" in second.log.read_text()


def test_a_pending_mode_switch_stays_reported_when_nobody_wants_it_any_more(stage):
    node = stage.add_node(SimulatedGpu("A100-80GB", mig=False))
    node.machine.attach_client(0)
    stage.policy(migMode="Enable")
    node.await_complaint("status-error-0", "cannot turn MIG on")

    stage.policy(migMode="Keep")

    node.await_complaint("status-error-0", "a switch of its MIG mode is pending")


def test_an_edited_status_that_still_reads_well_changes_no_gpu(stage):
    node = stage.add_node(SimulatedGpu("H100-80GB-SXM", instances=["7g.80gb@0"]))
    stage.policy()
    node.await_done()
    node.stop_agent()

    node.annotate(status_gpu_0="1g.10gb@0=free")

    stage.await_event(node.name, "NodeProblem", "were edited")
    node.start_agent()
    node.await_annotation("status-gpu-0", "7g.80gb@0=free")
    stage.run("large", "7g.80gb")
    assert node.machine.changes() == []


def test_gated_pods_get_no_instance_and_go_at_once_with_the_planner_stopped(stage, planner):
    node = stage.add_node(SimulatedGpu("A100-40GB"))
    stage.policy()
    for number in range(100):
        stage.submit(f"queued-{number}", "1g.5gb", schedulingGates=[{"name": "example.com/queue"}])
    stage.submit("typo", "1g.6gb")
    stage.await_event("typo", "UnknownProfile")
    planner.stop()

    stage.client.delete(stage.pods_path)

    assert (stage.client.get(stage.pods_path)["items"], node.machine.changes()) == ([], [])
