"""Whole, carved and shared GPUs side by side, on a real kubelet with containerd."""

import json

import pytest

from reslice.sandbox.driver import SimulatedGpu, wired
from reslice.sandbox.processes import wait_until
from tests.support.stage import SHARING
from tests.support.tinyplugin import allocatable_devices

pytestmark = pytest.mark.cluster

WHOLE, TURNS, GIB = "nvidia.com/gpu", "nvidia.com/gpu.shared", "example.com/ten-gib"
PLAIN = SimulatedGpu("H100-80GB-SXM", mig=False)


def offers(node):
    found = {}
    for entry in allocatable_devices(node.kubelet):
        found.setdefault(entry.resource_name, set()).update(entry.device_ids)
    return found


def test_each_gpu_serves_its_own_kind_and_an_edit_leaves_the_others_pods_alone(stage):
    node = stage.add_node(PLAIN, SimulatedGpu("H100-80GB-SXM"), PLAIN, PLAIN, real=True)
    uuids = [node.machine.gpu_uuid(index) for index in range(4)]
    stage.share("turns", devices={"gpus": [2]}, replicas=2)
    stage.share("memory", devices={"uuids": [uuids[3]]}, shareMiB=10000, resourceName=GIB)
    stage.policy(gpus=[1])
    node.await_allocatable({"gpu": 1, "gpu.shared": 2, GIB: 8})

    stage.submit("carved", "3g.40gb")
    requests = {"whole": (WHOLE, 1), "turn": (TURNS, 1), "big": (GIB, 5), "small": (GIB, 3)}
    for name, request in requests.items():
        stage.ask(name, *request)
    stage.await_running("carved", *requests)

    slice_uuid = node.machine.instances(1)["3g.40gb@4"]
    assert offers(node) == {
        WHOLE: {uuids[0]},
        "nvidia.com/mig-3g.40gb": {slice_uuid},
        TURNS: {f"{uuids[2]}::{number}" for number in range(2)},
        GIB: {f"{uuids[3]}::{number}" for number in range(8)},
    }
    assert [node.devices(name) for name in ("carved", *requests)] == [
        [uuid] for uuid in (slice_uuid, uuids[0], uuids[2], uuids[3], uuids[3])
    ]
    environment = node.kubelet.environment(stage.namespace, "big", "main")
    assert environment["RESLICE_GPU_MEMORY_MIB"] == "50000"
    node.await_annotation("status-shares-3", f"whole={GIB}:8/8")

    stage.share("turns", devices={"gpus": [0, 2]}, replicas=3)
    stage.delete("whole")
    node.await_allocatable({"gpu.shared": 3 + 2, "mig-3g.40gb": 1, GIB: 8})
    stage.client.delete(f"{SHARING}/turns")
    stage.delete("turn")
    node.await_allocatable({"gpu": 2, "mig-3g.40gb": 1, GIB: 8})

    for name in ("carved", "big", "small"):
        [container] = stage.pod(name)["status"]["containerStatuses"]
        assert (container["ready"], container["restartCount"]) == (True, 0)


def test_a_pod_never_gets_one_card_twice(stage):
    node = stage.add_node(PLAIN, PLAIN, real=True)
    stage.share("turns", replicas=4, placement="Pack")
    node.await_allocatable({"gpu.shared": 8})
    stage.ask("both", TURNS, 2)
    assert len(set(node.devices("both"))) == 2
    for number in range(3):
        stage.ask(f"filler-{number}", TURNS)
    assert len({node.devices(f"filler-{number}")[0] for number in range(3)}) == 1

    stage.ask("late", TURNS, 2)

    stage.excused.add(stage.pod("late")["metadata"]["uid"])
    message = wait_until(lambda: stage.pod("late")["status"].get("message"), "a refusal")
    assert "must be as many different devices, but only 1 device" in message


def test_whole_gpus_are_given_by_their_links_and_with_their_numa_node(stage):
    node = stage.add_node(*wired("bridges", [PLAIN] * 4), real=True)
    stage.policy()
    node.await_allocatable({"gpu": 4})
    index = {node.machine.gpu_uuid(gpu): gpu for gpu in range(4)}

    given = {}
    for name, count in (("one", 1), ("pair", 2)):
        stage.ask(name, WHOLE, count)
        given[name] = sorted(index[uuid] for uuid in node.devices(name))

    assert given["pair"] in ([0, 1], [2, 3])
    checkpoint = node.kubelet.kubelet_dir / "device-plugins/kubelet_internal_checkpoint"
    for entry in json.loads(checkpoint.read_text())["Data"]["PodDeviceEntries"]:
        [(numa_node, ids)] = entry["DeviceIDs"].items()
        assert {index[uuid] // 2 for uuid in ids} == {int(numa_node)}


def test_a_topology_manager_keeps_no_device_from_being_withdrawn(stage):
    """Left to itself, it would give the placeholder the idle devices of NUMA node 0."""
    carved = SimulatedGpu("H100-80GB-SXM", instances=["3g.40gb@4"])
    gpus = wired("pcie", [carved, PLAIN, carved, PLAIN])
    node = stage.add_node(*gpus, real=True, config={"topologyManagerPolicy": "best-effort"})
    stage.policy(gpus=[2])
    stage.share("turns", devices={"gpus": [1, 3]}, replicas=2)
    node.await_allocatable({"mig-3g.40gb": 2, "gpu.shared": 4})

    stage.run("large", "7g.80gb")
    stage.share("turns", devices={"gpus": [1]}, replicas=2)

    node.await_allocatable({"mig-3g.40gb": 1, "mig-7g.80gb": 1, "gpu.shared": 2, "gpu": 1})
    assert "NodeProblem" not in stage.events(node.name)


def test_an_init_containers_share_comes_from_a_gpu_with_room_for_its_whole_pod(stage):
    node = stage.add_node(PLAIN, PLAIN, real=True)
    stage.share("memory", shareMiB=10000, resourceName=GIB, placement="Pack")
    node.await_allocatable({GIB: 16})
    stage.ask("first", GIB, 6)
    stage.await_running("first")
    init, main = ({"resources": {"limits": {GIB: count}}} for count in (1, 5))

    stage.run(
        "second",
        initContainers=[stage.container("init", args=["true"], **init)],
        containers=[stage.container("main", **main)],
    )

    assert node.devices("second") == node.devices("second", "init") != node.devices("first")
