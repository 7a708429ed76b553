"""A provider's plugin, NVIDIA's `single` strategy, and what an autoscaler gets to see."""

import re
import shutil

import pytest
import yaml

from reslice.model.data import data_folder
from reslice.sandbox.client import pod_path
from reslice.sandbox.deployment import objects_in
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.cli.doctor import neighbours
from tests.cli.doctor.patient import findings, paste
from tests.support.kubectl import ROOT
from tests.support.tinyplugin import TinyPlugin

pytestmark = pytest.mark.cluster

GPU = "nvidia.com/gpu"


def documented_policies():
    text = (ROOT / "docs/neighbours.md").read_text()
    (block,) = (it for it in re.findall(r"```yaml\n(.*?)```", text, re.S) if "keepReady" in it)
    return list(yaml.safe_load_all(block))


def is_visibly_unschedulable(pod):
    """What both the Cluster Autoscaler and Karpenter ask of a pod before they add a node."""
    reasons = [it.get("reason") for it in pod["status"].get("conditions", ())]
    return "Unschedulable" in reasons and not pod["status"].get("nominatedNodeName")


def test_on_a_managed_cloud_the_agent_reports_and_leaves_the_offer_to_the_provider(stage, tmp_path):
    node = stage.add_node(
        SimulatedGpu.without_mig(), flags=[f"--driver-root={tmp_path}"], start=False
    )
    taint = {"key": GPU, "value": "present", "effect": "NoSchedule"}
    node.patch({"metadata": {"labels": neighbours.GKE_L4}, "spec": {"taints": [taint]}})
    (agents,) = objects_in(data_folder("manifests") / "base/agent.yaml")
    placement = {
        key: agents["spec"]["template"]["spec"][key] for key in ("affinity", "tolerations")
    }
    stage.run("like-the-agent", **placement)
    rival = TinyPlugin(node.kubelet.kubelet_dir / "device-plugins", GPU)
    stage.stack.callback(rival.stop)
    rival.register()
    rival.send(["nvidia0"])  # GKE's IDs are no UUIDs.
    its_pod = neighbours.gkes_plugin(node.name)
    stage.plane.create_namespace("kube-system")
    stage.client.post("/api/v1/namespaces/kube-system/pods", its_pod)
    stage.stack.callback(stage.client.delete, pod_path(its_pod), gracePeriodSeconds=0)
    stage.policy()
    node.start_agent()
    node.await_complaint("status-error", "the NVIDIA driver is not installed yet")

    folder = tmp_path / "home/kubernetes/bin/nvidia/lib64"
    folder.mkdir(parents=True)
    shutil.copy(yaml._yaml.__file__, tmp_path / "any.so")  # The simulated driver still answers.
    (tmp_path / "any.so").rename(folder / "libnvidia-ml.so.1")
    node.wake_agent()

    node.await_complaint("hardware", "NVIDIA L4")
    node.await_complaint("status-other-plugin", "pod kube-system/nvidia-gpu-device-plugin")
    node.await_passes(2)
    assert node.offered() == {"nvidia0"}
    assert list(rival.socket.parent.glob("reslice-*")) == []
    assert node.machine.changes() == []
    told = findings(stage.plane.kubeconfig)
    assert (told["NoMig"]["nodes"], told["OtherPlugin"]["severity"]) == ([node.name], "blocker")
    paste(stage.plane, told["OtherPlugin"]["fix"])
    assert stage.node(node.name).labels["gke-no-default-nvidia-gpu-device-plugin"] == "true"
    rival.stop()
    node.wake_agent()
    wait_until(lambda: node.offered() == {node.machine.gpu_uuid(0)}, "the agent to take over")


def test_the_doctors_policy_keeps_pods_of_the_single_strategy_schedulable(stage):
    node = stage.add_node(SimulatedGpu("H100-80GB-SXM", instances=["1g.10gb@0"]))
    product = "nvidia.com/gpu.product"
    node.patch({"metadata": {"labels": {product: neighbours.SINGLE[product]}}})

    paste(stage.plane, findings(stage.plane.kubeconfig)["SingleStrategy"]["fix"])

    stage.ask("unchanged", GPU)
    stage.await_running("unchanged")
    assert node.devices("unchanged") == [node.machine.instances(0)["1g.10gb@0"]]
    told = findings(stage.plane.kubeconfig)
    assert told.keys().isdisjoint({"SingleStrategy", "PlannerDown", "AgentSilent", "OtherPlugin"})


def test_the_documented_node_group_looks_ready_and_worth_copying_to_an_autoscaler(stage):
    stage.client.apply(documented_policies())
    a100 = SimulatedGpu("A100-40GB", mig=False)
    pool = {"metadata": {"labels": {"pool": "small-slices"}}}
    first = stage.add_node(a100)
    first.patch(pool)
    first.await_allocatable({"gpu": 7})  # All-MIG, and yet not 0.
    names = [f"pod-{number}" for number in range(8)]
    for name in names[:7]:
        stage.ask(name, GPU)
    stage.await_running(*names[:7])

    stage.ask(names[7], GPU)

    stage.await_event(names[7], "Full")
    wait_until(lambda: is_visibly_unschedulable(stage.pod(names[7])), "the scheduler's refusal")
    assert (first.machine.mig_enabled(0), first.allocatable()) == (True, {"gpu": 7})
    stage.add_node(a100).patch(pool)
    stage.await_running(names[7])


def test_pods_that_fit_after_a_carve_bind_and_the_rest_stays_visible(stage):
    idle = SimulatedGpu("H100-80GB-SXM", instances=["4g.40gb@0", "3g.40gb@4"])
    node = stage.add_node(idle)
    stage.policy()
    node.await_allocatable({"mig-4g.40gb": 1, "mig-3g.40gb": 1})
    fitting = {"a": "2g.20gb", "b": "2g.20gb", "c": "1g.10gb", "d": "1g.10gb"}
    for name, profile in fitting.items():
        stage.submit(name, profile)
    stage.submit("large", "7g.80gb")

    stage.await_running(*fitting)

    wait_until(lambda: stage.events("large"), "a reason")
    wait_until(lambda: is_visibly_unschedulable(stage.pod("large")), "the scheduler's refusal")
