"""Space is held for a pod: its slices leave the offer while other pods still run in them."""

import json
import time

import pytest

from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until

pytestmark = pytest.mark.cluster

ONE_IDLE = SimulatedGpu("H100-80GB-SXM", instances=["1g.10gb@0"])


def await_drained(node):
    """The lower count comes first, and is taken back if the holder ends before the mark stands."""
    wait_until(lambda: not node.offered(), "the slice to be marked")
    node.await_passes(1)
    node.await_allocatable({})


def test_a_draining_slice_is_not_handed_on_and_hides_none_from_a_placeholder(stage, planner):
    planner.stop()
    gpu = SimulatedGpu("H100-80GB-SXM", instances=["1g.10gb@0", "1g.10gb@6"])
    node = stage.add_node(gpu, real=True)
    node.annotate(spec_gpu_0="1g.10gb@0,1g.10gb@6", spec_plan="1")
    stage.run("holder", "1g.10gb")
    node.await_annotation("status-gpu-0", "1g.10gb@0=free,1g.10gb@6=used")

    node.annotate(spec_drain_0="1g.10gb@6")
    node.await_allocatable({"mig-1g.10gb": 1})
    node.annotate(spec_gpu_0="1g.10gb@6", spec_plan="2")
    node.await_annotation("status-gpu-0", "1g.10gb@6=used")
    await_drained(node)
    stage.submit("next", "1g.10gb")
    stage.delete("holder")
    node.await_annotation("status-gpu-0", "1g.10gb@6=free")
    node.annotate(spec_gpu_0="7g.80gb@0", spec_drain_0=None, spec_plan="3")

    stage.run("large", "7g.80gb")
    assert "nodeName" not in stage.pod("next")["spec"]


def test_a_hold_drains_its_space_and_then_gives_it_to_the_large_pod(stage):
    """The hold is written as a planner would leave it, since a pod earns one only in minutes."""
    node = stage.add_node(ONE_IDLE, real=True)
    stage.table("- models: [H100 80GB HBM3]\n  allowedGeometries: [{1g.10gb: 1}, {7g.80gb: 1}]")
    stage.policy()
    stage.run("holder", "1g.10gb")
    stage.submit("large", "7g.80gb")
    stage.submit("next", "1g.10gb")
    hold = {"pod": f"{stage.namespace}/large", "uid": stage.pod("large")["metadata"]["uid"]}
    hold |= {"slices": ["0:7g.80gb@0"], "until": int(time.time()) + 600, "held": True}

    node.annotate(spec_reservations=json.dumps([hold]))

    stage.await_event("large", "SpaceHeld", "1g.10gb@0 on GPU 0 (pod holder)")
    node.await_annotation("spec-drain-0", "1g.10gb@0")
    await_drained(node)
    stage.delete("holder")
    stage.await_running("large")
    node.await_annotation("spec-drain-0", None)
    assert "nodeName" not in stage.pod("next")["spec"]
