"""What a safeguard costs a pod: from its creation to its bind, and with no planner to answer.

Each pod is timed with and without the gate, in turns, on a real scheduler and a stand-in kubelet.
"""

import os
import statistics
import time
from functools import partial

from reslice.model.names import GATE
from reslice.sandbox import deployment
from reslice.sandbox.binaries import kubernetes_binaries
from reslice.sandbox.controlplane import control_plane
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.stage import stage_on

RUNS = 10
GIB = "example.com/gib"
HIGH = {"priorityClassName": "high"}


def seconds_to_bind(stage, limits, is_gated, **spec):
    version = stage.client.get(stage.pods_path)["metadata"]["resourceVersion"]
    began = time.monotonic()
    created = stage.request("timed", limits, **spec)
    assert ({"name": GATE} in created["spec"].get("schedulingGates", ())) == is_gated
    for event in stage.client.watch(stage.pods_path, resourceVersion=version, timeoutSeconds=60):
        if event["object"]["spec"].get("nodeName"):
            seconds = time.monotonic() - began
            stage.await_running("timed")
            stage.delete("timed")
            return seconds
    raise TimeoutError("the pod was never bound")


def compare(stage, what, plain, gated, prepare=lambda: None, **spec):
    times = {False: [], True: []}
    for _ in range(RUNS):
        for is_gated, limits, more in (False, plain, {}), (True, gated, spec):
            prepare()
            wait_until(lambda: is_idle(stage), "the node to be idle")
            times[is_gated].append(seconds_to_bind(stage, limits, is_gated, **more))
    without, behind = (
        f"median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s"
        for seconds in times.values()
    )
    print(f"{what}: {without} without the gate; {behind} with it")


def is_idle(stage):
    node = stage.node(stage.nodes[0].name)
    holders = (pod for of_gpu in node.status.holders.values() for pod in of_gpu.values())
    is_used = any(not pod.endswith("victim") for pod in holders)
    return not (is_used or node.spec.reservations or stage.placeholders())


def main(plane, stage):
    stage.add_node(*(SimulatedGpu("H100-80GB-SXM", mig=not gpu) for gpu in range(3)))
    stage.policy(gpus=[0])
    stage.share("memory", shareMiB=1024, resourceName=GIB, devices={"gpus": [1, 2]})
    high = {"metadata": {"name": "high"}, "value": 1000}
    plane.client.post("/apis/scheduling.k8s.io/v1/priorityclasses", high)
    stage.start_webhook()
    small, whole = {"nvidia.com/mig-1g.10gb": 1}, {"nvidia.com/mig-7g.80gb": 1}
    rest = {"nvidia.com/mig-4g.40gb": 1, "nvidia.com/mig-2g.20gb": 1}
    with deployment.planner(plane):
        seconds_to_bind(stage, small, False)
        compare(stage, "an idle slice", small, small, **HIGH)
        compare(stage, "shares", {GIB: 1}, {GIB: 8})
        compare(
            stage, "a carve", small, small, lambda: seconds_to_bind(stage, whole, False), **HIGH
        )
        stage.run("victim", "1g.10gb")
        compare(stage, "an idle slice, with a pod to preempt", small, small, **HIGH)
        other = partial(seconds_to_bind, stage, rest, False)
        compare(stage, "a carve, with a pod to preempt", small, small, other, **HIGH)
        if has_survived := bool(stage.client.get(stage.pods_path)["items"]):
            stage.delete("victim")
    print(f"with no planner: bound after {seconds_to_bind(stage, small, True, **HIGH):.1f} s")
    print(f"load average {os.getloadavg()[0]:.1f}")
    if not has_survived:
        raise SystemExit("A pod was preempted although there was room.")


if __name__ == "__main__":
    with control_plane(kubernetes_binaries()) as plane:
        deployment.install(plane)
        with stage_on(plane) as stage:
            main(plane, stage)
