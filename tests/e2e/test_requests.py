"""Requests by memory from end to end: webhook, planner, scheduler, kubelet and agent."""

import pytest

from reslice.model.data import data_folder
from reslice.model.pods import parse_pod
from reslice.sandbox.deployment import objects_in
from reslice.sandbox.driver import SimulatedGpu
from tests.support.admitting import MEMORY, V_COUNT, V_PERCENT

pytestmark = pytest.mark.cluster


def example(stage, name):
    """Apply its policy, and return its pod."""
    *policies, pod = objects_in(data_folder("examples") / name)
    stage.client.apply(policies)
    return pod


def test_ten_gib_run_in_a_slice_that_is_carved_for_them(stage):
    node = stage.add_node(SimulatedGpu("A100-80GB"))
    stage.policy()
    stage.start_webhook()

    stage.client.post(stage.pods_path, example(stage, "by-memory.yaml"))

    stage.await_running("ten-gib-model")
    ((instance, uuid),) = node.machine.instances(0).items()
    assert (instance.partition("@")[0], [uuid]) == ("1g.20gb", node.devices("ten-gib-model"))

    saved = stage.pod("ten-gib-model")
    del saved["spec"]["nodeName"]
    metadata = {"name": "copy", "annotations": saved["metadata"]["annotations"]}
    copy = parse_pod(stage.client.post(stage.pods_path, saved | {"metadata": metadata}))
    assert (copy.has_our_gate, copy.assignment, copy.constraints.node_affinity) == (
        True,
        None,
        None,
    )
    stage.await_running("copy")


def test_a_pod_from_while_the_webhook_was_down_runs_or_is_told_why_not(stage):
    stage.add_node(SimulatedGpu("A100-80GB"))
    stage.policy(ordered=True)
    stage.start_webhook().stop()

    stage.request("by-memory", {MEMORY: "1Gi"})

    stage.run("plain", "1g.10gb")
    stage.await_event("by-memory", "NotTranslated", "webhook")


def test_volcanos_pods_share_a_gpu_with_their_own_limits(stage):
    def limit(pod):
        environment = node.kubelet.environment(stage.namespace, pod, "main")
        return environment["CUDA_DEVICE_MEMORY_LIMIT_0"]

    node = stage.add_node(SimulatedGpu("A100-80GB", mig=False))
    pod = example(stage, "volcano.yaml")
    stage.start_webhook()

    stage.client.post(stage.pods_path, pod)
    stage.request("half", {V_COUNT: 1, V_PERCENT: 50})
    stage.await_running("vgpu-job", "half")
    stage.request("too-much", {MEMORY: "40Gi"})

    assert (limit("vgpu-job"), limit("half")) == ("3000m", "40960m")
    stage.await_event("too-much", "Full", "37960 of 81920 usable MiB free")
    stage.delete("half")
    stage.await_running("too-much")
