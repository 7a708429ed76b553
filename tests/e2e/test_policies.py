"""What policies and the geometry ConfigMap do to a running cluster."""

import pytest

from reslice.model.names import GEOMETRY_CONFIGMAP
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.stage import CREATE, DESTROY, POLICIES

pytestmark = pytest.mark.cluster

H100 = SimulatedGpu("H100-80GB-SXM")
CARVED = SimulatedGpu("H100-80GB-SXM", instances=["1g.10gb@0", "3g.40gb@4"])
ONLY_SMALL = "- models: [H100 80GB HBM3]\n  allowedGeometries:\n    - {1g.10gb: 7}\n"


def plugin_sockets(node):
    return list((node.kubelet.kubelet_dir / "device-plugins").glob("reslice-*"))


def test_a_node_without_a_policy_is_only_observed(stage):
    node = stage.add_node(CARVED, SimulatedGpu("A30", mig=False))

    stage.submit("train", "3g.40gb")

    stage.await_event("train", "NoManagedNode")
    assert node.annotation("status-gpu-0") == "1g.10gb@0=free,3g.40gb@4=free"
    assert node.annotation("status-gpu-1") == "whole=free"
    assert (node.machine.changes(), plugin_sockets(node)) == ([], [])
    stage.policy()
    stage.await_running("train")
    assert node.machine.changes() == []


def test_a_dry_run_reports_and_changes_nothing(stage):
    node = stage.add_node(CARVED, SimulatedGpu("A30", mig=False))
    stage.policy(dryRun=True, migMode="Enable")

    stage.submit("large", "7g.80gb")

    stage.await_event("large", "DryRun", "7g.80gb@0 on GPU 0")
    expected = [
        f"{node.name} GPU 0: remove 1g.10gb@0, 3g.40gb@4; create 7g.80gb@0",
        f"{node.name} GPU 1: turn MIG on",
    ]
    policy = f"{POLICIES}/default"
    wait_until(lambda: stage.client.get(policy).get("status"), "a status")
    wait_until(lambda: stage.client.get(policy)["status"].get("wouldChange") == expected, "changes")
    node.await_passes(1)
    assert [key for key in stage.node(node.name).annotations if "/spec-" in key] == []
    assert (node.machine.changes(), plugin_sockets(node)) == ([], [])


def test_deleting_the_policy_freezes_the_layout_but_its_slices_are_still_served(stage):
    node = stage.add_node(CARVED)
    stage.policy()
    node.await_allocatable({"mig-1g.10gb": 1, "mig-3g.40gb": 1})
    stage.client.delete(f"{POLICIES}/default")
    node.await_annotation("spec-gpu-0", None)
    node.stop_agent()
    node.annotate(status_gpu_0=None)
    node.start_agent()
    node.await_annotation("status-gpu-0", "1g.10gb@0=free,3g.40gb@4=free")

    stage.run("fits", "3g.40gb")
    stage.submit("other", "2g.20gb")

    stage.await_event("other", "NoManagedNode")
    assert node.machine.changes() == []


def test_slices_are_kept_ready_on_the_named_gpus_until_demand_outranks_them(stage):
    node = stage.add_node(H100, H100)
    stage.policy(gpus=[1], keepReady={"1g.10gb": 2})
    node.await_allocatable({"mig-1g.10gb": 2})

    stage.run("small", "1g.10gb")
    node.await_allocatable({"mig-1g.10gb": 3})
    stage.delete("small")
    stage.run("large", "7g.80gb")

    assert (node.machine.instances(0), list(node.machine.instances(1))) == ({}, ["7g.80gb@0"])


def test_the_younger_of_two_overlapping_policies_says_that_it_lost(stage):
    node = stage.add_node(H100)
    stage.policy("a-first")
    stage.policy("b-second", keepReady={"1g.10gb": 1})

    condition = stage.await_condition("Overlapped", "OlderPolicy", "b-second")

    assert f"{node.name} (policy a-first)" in condition["message"]
    stage.await_condition("Ready", "Managing", "a-first")
    assert node.machine.changes() == []
    stage.client.delete(f"{POLICIES}/a-first")
    node.await_allocatable({"mig-1g.10gb": 1})


def test_a_table_applies_at_once_and_outlives_a_broken_edit(stage):
    node = stage.add_node(H100)
    stage.table(ONLY_SMALL)
    stage.policy()
    stage.submit("train", "3g.40gb")
    stage.await_event("train", "GeometryForbids")

    stage.table(ONLY_SMALL + "    - {3g.40gb: two}\n")
    cause = "key table.yaml, line 4: the count of 3g.40gb must be a whole number"
    assert cause in stage.await_condition("GeometryValid", "GeometryInvalid")["message"]
    stage.await_event(GEOMETRY_CONFIGMAP, "GeometryInvalid", cause)
    stage.run("small", "1g.10gb")
    assert node.done(CREATE) == ["1g.10gb@6"]

    stage.table(ONLY_SMALL + "    - {3g.40gb: 1, 1g.10gb: 3}\n    - {3g.40gb: 3}\n")
    stage.await_running("train")
    skipped = stage.await_condition("GeometryValid", "GeometrySkipped")
    assert "line 5: skipped {3g.40gb: 3}" in skipped["message"]


def test_a_planner_that_starts_on_a_broken_table_leaves_layouts_alone(stage, planner):
    node = stage.add_node(CARVED)
    planner.stop()
    stage.table("- models: [A30\n")
    stage.policy()
    planner.start()

    stage.submit("large", "7g.80gb")
    stage.run("fits", "3g.40gb")

    stage.await_event("large", "GeometryInvalid")
    assert "No good table" in stage.await_condition("Ready", "GeometryInvalid")["message"]
    assert node.machine.changes() == []


def test_keep_restores_mig_mode_and_the_layout_after_a_reboot(stage):
    node = stage.add_node(CARVED, SimulatedGpu("H100-80GB-SXM", mig=False), status_seconds=0.5)
    stage.policy()
    node.await_done()
    node.stop_agent()
    node.await_allocatable({})

    node.machine.reboot()
    assert not node.machine.mig_enabled(0)
    node.start_agent()

    node.await_allocatable({"gpu": 1, "mig-1g.10gb": 1, "mig-3g.40gb": 1})
    assert list(node.machine.instances(0)) == ["1g.10gb@0", "3g.40gb@4"]
    assert not node.machine.mig_enabled(1)


def test_a_mode_switch_that_needs_a_reset_is_reported_and_tried_again(stage):
    node = stage.add_node(SimulatedGpu("A100-80GB", mig=False), old_driver=True)
    node.machine.attach_client(0)
    stage.policy(migMode="Enable")
    stage.submit("small", "1g.10gb")

    stage.await_event("small", "MigOff", "pending until the GPU is reset")

    node.machine.detach_client(0)
    stage.await_running("small")


def test_an_instance_that_someone_adds_by_hand_is_adopted(stage):
    node = stage.add_node(H100)
    stage.policy()
    node.await_done()

    node.machine.add_instance(0, "2g.20gb@2")

    node.await_annotation("spec-gpu-0", "2g.20gb@2")
    node.await_allocatable({"mig-2g.20gb": 1})
    assert node.done(DESTROY) == []
