"""The main job, on a real kubelet with containerd."""

import pytest

from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.stage import CREATE, DESTROY

pytestmark = pytest.mark.cluster


def test_a_pending_pod_gets_a_slice_carved_and_runs_in_it(stage):
    node = stage.add_node(SimulatedGpu("H100-80GB-SXM"), real=True)
    stage.policy()

    stage.run("train", "3g.40gb")

    assert node.machine.instances(0) == {"3g.40gb@4": node.devices("train")[0]}
    assert (
        stage.await_event("train", "Carving") == f"Carving 3g.40gb@4 on GPU 0 of node {node.name}."
    )
    node.await_annotation("status-holders-0", f"3g.40gb@4={stage.namespace}/train")
    assert node.annotation("spec-gpu-0") == "3g.40gb@4"
    assert node.annotation("status-gpu-0") == "3g.40gb@4=used"
    assert stage.await_condition("Ready", "Managing")["status"] == "True"

    stage.delete("train")
    node.await_annotation("status-gpu-0", "3g.40gb@4=free")
    stage.run("next", "3g.40gb")
    assert (node.done(CREATE), node.done(DESTROY)) == (["3g.40gb@4"], [])


def test_idle_slices_give_way_around_a_busy_one(stage):
    layout = ["2g.10gb@0", "1g.5gb@2", "1g.5gb@3", "3g.20gb@4"]
    node = stage.add_node(SimulatedGpu("A100-40GB", instances=layout), real=True)
    stage.policy()
    busy = stage.occupy(node, "busy", 0, "1g.5gb@2")

    names = [f"small-{number}" for number in range(6)]
    for name in names:
        stage.submit(name, "1g.5gb")
    stage.await_running("busy", *names)

    instances = node.machine.instances(0)
    assert list(instances) == [f"1g.5gb@{start}" for start in range(7)]
    assert instances["1g.5gb@2"] == busy
    assert sorted(node.done(DESTROY)) == ["2g.10gb@0", "3g.20gb@4"]
    assert {node.devices(name)[0] for name in ["busy", *names]} == set(instances.values())


def test_new_slices_are_advertised_and_destroyed_ones_are_not(stage):
    node = stage.add_node(
        SimulatedGpu("A100-40GB", instances=["4g.20gb@0", "2g.10gb@4"]), real=True
    )
    stage.policy()
    stage.run("busy", "4g.20gb")

    for name in "abc":
        stage.submit(name, "1g.5gb")
    stage.await_running("busy", *"abc")

    assert list(node.machine.instances(0)) == ["4g.20gb@0", "1g.5gb@4", "1g.5gb@5", "1g.5gb@6"]
    assert node.done(DESTROY) == ["2g.10gb@4"]
    assert node.allocatable() == {"mig-4g.20gb": 1, "mig-1g.5gb": 3}
    wait_until(lambda: not stage.placeholders(), "the placeholder to go")


def test_a_notebook_with_no_cuda_process_keeps_its_slice(stage):
    layout = [f"1g.5gb@{start}" for start in range(7)]
    node = stage.add_node(SimulatedGpu("A100-40GB", instances=layout), real=True)
    stage.policy()
    notebook = stage.occupy(node, "notebook", 0, "1g.5gb@6")

    stage.run("train", "3g.20gb")

    instances = node.machine.instances(0)
    assert list(instances) == ["3g.20gb@0", "1g.5gb@4", "1g.5gb@5", "1g.5gb@6"]
    assert instances["1g.5gb@6"] == notebook
    assert stage.is_running("notebook")


def test_an_unseen_model_works_without_configuration(stage):
    node = stage.add_node(SimulatedGpu("RTX-PRO-6000-Blackwell", name="NVIDIA Z900"), real=True)
    stage.policy()

    stage.run("small", "1g.24gb")
    stage.run("media", "1g.24gb+me")

    assert '"model":"NVIDIA Z900"' in node.annotation("hardware")
    assert {*node.devices("small"), *node.devices("media")} == {*node.machine.instances(0).values()}


def test_a_pod_gets_slices_for_all_its_containers_on_one_node(stage):
    small = stage.add_node(SimulatedGpu("H100-80GB-SXM"))
    large = stage.add_node(*[SimulatedGpu("H100-80GB-SXM")] * 2, real=True)
    stage.policy()
    sidecar = stage.container("sidecar", "4g.40gb", restartPolicy="Always")
    containers = [
        stage.container("main", "4g.40gb"),
        stage.container("small", "1g.10gb", "1g.10gb"),
    ]

    stage.run("trio", containers=containers, initContainers=[sidecar])

    assert small.machine.changes() == []
    carved = {*large.machine.instances(0).values(), *large.machine.instances(1).values()}
    given = [uuid for name in ("main", "small", "sidecar") for uuid in large.devices("trio", name)]
    assert sorted(given) == sorted(carved)
    assert len(carved) == 4


def test_slices_and_whole_gpus_are_served_side_by_side(stage):
    gpus = SimulatedGpu("H100-80GB-SXM", mig=False), SimulatedGpu("H100-80GB-SXM", mig=False)
    node = stage.add_node(*gpus, SimulatedGpu.without_mig(), real=True)
    stage.policy()
    node.await_allocatable({"gpu": 3})
    whole = stage.container("main", resources={"limits": {"nvidia.com/gpu": 1}})
    stage.run("whole", containers=[whole])
    assert node.devices("whole") == [node.machine.gpu_uuid(0)]
    stage.submit("slice", "1g.10gb")
    stage.await_event("slice", "MigOff", "migMode: Enable")

    stage.policy(migMode="Enable")

    stage.await_running("whole", "slice")
    assert [node.machine.mig_enabled(gpu) for gpu in range(3)] == [False, True, False]
    assert node.allocatable() == {"gpu": 2, "mig-1g.10gb": 1}


def test_a_slice_is_carved_for_a_pod_whose_cpu_only_preemption_frees(stage):
    node = stage.add_node(SimulatedGpu("H100-80GB-SXM"), real=True)
    stage.policy()
    classes = "/apis/scheduling.k8s.io/v1/priorityclasses"
    stage.client.post(classes, {"metadata": {"name": stage.namespace}, "value": 1000})
    stage.stack.callback(stage.client.delete, f"{classes}/{stage.namespace}")
    most_cpu = {"cpu": f"{stage.node(node.name).allocatable['cpu'] * 6 // 10}m"}
    low, high = stage.container("main"), stage.container("main", "3g.40gb")
    low["resources"]["requests"] = high["resources"]["requests"] = most_cpu
    stage.run("low", containers=[low], terminationGracePeriodSeconds=1)

    stage.run("high", containers=[high], priorityClassName=stage.namespace)

    assert node.machine.instances(0) == {"3g.40gb@4": node.devices("high")[0]}
    # The CPU is free once its pod has stopped, which is before the kubelet deletes that pod.
    wait_until(lambda: len(stage.client.get(stage.pods_path)["items"]) == 1, "low to be deleted")
    assert stage.pod("high")["status"]["phase"] == "Running"
