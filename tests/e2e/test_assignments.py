"""Pods that ask by memory get their own devices and limits from a real kubelet.

The annotations are written by hand. RESLICE_RACE_ROUNDS=100 runs the races at full length.
"""

import os
import random

import pytest

from reslice.model.layouts import WHOLE, Slice
from reslice.model.reservations import Reservation, encode_reservations
from reslice.sandbox.driver import SimulatedGpu, wired
from reslice.sandbox.processes import wait_until
from tests.support.assigning import SHARED, ask, notes, seat

pytestmark = pytest.mark.cluster

ROUNDS = int(os.environ.get("RESLICE_RACE_ROUNDS", "2"))
FORTY_GB = SimulatedGpu("A100-40GB", mig=False)
LIMIT = "CUDA_DEVICE_MEMORY_LIMIT_0"


def shared_node(stage, gpus, shares, config=None, **terms):
    node = stage.add_node(*gpus, real=True, config=config)
    stage.share("all", **terms)
    node.await_allocatable({"gpu.shared": shares})
    return node, [node.machine.gpu_uuid(index) for index in range(len(gpus))]


def container(stage, name, shares=1, **fields):
    return stage.container(name, resources={"limits": {SHARED: shares}}, **fields)


def submit(stage, node, name, seated, **spec):
    """`seated` has each container's ask and GPU. Without any, it is a plain pod."""
    asks = [request for request, _ in seated]
    seats = [seat(uuid, request.container) for request, uuid in seated]
    containers = [container(stage, a.container, a.shares) for a in asks]
    body = {
        "metadata": {"name": name, "annotations": notes(asks, node.name, seats) if asks else {}},
        "spec": {"containers": containers or [container(stage, "main")], **spec},
    }
    body["spec"] |= {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
    stage.client.post(stage.pods_path, body)


def received(stage, node, pod, name="main"):
    variables = node.kubelet.environment(stage.namespace, pod, name)
    return variables.get(LIMIT), variables["NVIDIA_VISIBLE_DEVICES"]


def race(stage, node, deal):
    dice = random.Random(0)
    for number in range(ROUNDS):
        pods = {f"pod-{number}-{index}": seated for index, seated in enumerate(deal(dice))}
        for name in dice.sample(sorted(pods), len(pods)):
            submit(stage, node, name, pods[name])
        for name, seated in pods.items():
            assert seated or received(stage, node, name)[0] is None
            for request, uuid in seated:
                due = f"{request.memory_mib}m", uuid
                assert received(stage, node, name, request.container) == due
        stage.client.delete(stage.pods_path, gracePeriodSeconds=0)


def test_a_large_and_a_small_pod_that_start_together_each_get_their_own_limit(stage):
    node, [uuid] = shared_node(stage, [FORTY_GB], 10, replicas=10)
    race(stage, node, lambda _: [[(ask(24576), uuid)], [(ask(1024), uuid)]])


def test_equal_pods_several_containers_and_plain_pods_are_told_apart_on_two_gpus(stage):
    node, uuids = shared_node(stage, [FORTY_GB] * 2, 20, replicas=10)

    def deal(dice):
        pair = [(ask(1024, "z"), dice.choice(uuids)), (ask(2048, "a"), dice.choice(uuids))]
        return [*([(ask(8192), uuid)] for uuid in uuids), pair, []]

    race(stage, node, deal)


def test_neither_an_init_container_nor_a_topology_manager_forces_another_gpu(stage, planner):
    config = {"topologyManagerPolicy": "best-effort"}
    gpus = wired("pcie", [FORTY_GB] * 2)
    node, uuids = shared_node(stage, gpus, 8, config, shareMiB=10000)
    init = container(stage, "init", 2, args=["true"])
    planner.stop()  # It would remove the reservation.
    held = Reservation("a/b", "b", (Slice(1, WHOLE),), 2**35, assigned=True)
    node.annotate(spec_reservations=encode_reservations([held]))
    node.await_passes(2)

    submit(stage, node, "pod", [(ask(15000, shares=2), uuids[1])], initContainers=[init])

    assert received(stage, node, "pod", "init") == (None, uuids[1])
    assert received(stage, node, "pod") == ("15000m", uuids[1])

    submit(stage, node, "late", [(ask(25000, shares=3), uuids[1])])

    stage.excused.add(stage.pod("late")["metadata"]["uid"])
    message = wait_until(lambda: stage.pod("late")["status"].get("message"), "a refusal")
    assert f"has 2 x {SHARED} free, and it needs 3" in message
