"""For how long an update of the agent leaves a real kubelet without its devices."""

import re
import statistics
import threading
import time
from datetime import datetime

from reslice.sandbox import deployment
from reslice.sandbox.binaries import kubernetes_binaries
from reslice.sandbox.controlplane import control_plane
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.stage import stage_on

RUNS = 5
RESOURCE = "nvidia.com/mig-1g.10gb"


def plugin_gap(log):
    """By the kubelet's own log: from the end of one stream to the first list of the next."""
    lines = re.findall(rf'^I\d+ (\S+) .*\] "(.*?)".*"{RESOURCE}"', log.read_text(), re.MULTILINE)
    moments = [(datetime.strptime(at, "%H:%M:%S.%f"), message) for at, message in lines]
    lost = max(at for at, message in moments if message == "Endpoint became unhealthy")
    back = min(at for at, message in moments if at > lost and "device updates" in message)
    return (back - lost).total_seconds()


def scheduling_gap(stage, node, update):
    """From the Node's count going to 0 until it is back."""
    version = stage.client.get("/api/v1/nodes")["metadata"]["resourceVersion"]
    updating = threading.Thread(target=update)
    updating.start()
    lowered = None
    for event in stage.client.watch("/api/v1/nodes", resourceVersion=version, timeoutSeconds=60):
        if event["object"]["status"]["allocatable"][RESOURCE] == "0":
            lowered = lowered or time.monotonic()
        elif lowered:
            seconds = time.monotonic() - lowered
            updating.join()
            return seconds
    raise TimeoutError(f"{node.name} never offered its slice again")


def measure(stage, node, standby):
    def update():
        assert node.agent.stop(grace=30) == 0
        node.agent = waiting or deployment.agent(stage.plane, node.kubelet, node.machine)

    waiting = None
    if standby:
        waiting = deployment.agent(stage.plane, node.kubelet, node.machine, ["--standby"])
        log = waiting.log
        known = log.read_text().count("Standing by")
        wait_until(lambda: log.read_text().count("Standing by") > known, "the new agent to wait")
    unschedulable = scheduling_gap(stage, node, update)
    return plugin_gap(node.kubelet.process.log), unschedulable


if __name__ == "__main__":
    with control_plane(kubernetes_binaries()) as plane:
        deployment.install(plane)
        with stage_on(plane) as stage:
            gpu = SimulatedGpu("H100-80GB-SXM", instances=["1g.10gb@0"])
            node = stage.add_node(gpu, real=True)
            node.annotate(spec_gpu_0="1g.10gb@0")
            node.await_allocatable({"mig-1g.10gb": 1})
            for standby in (False, True):
                runs = [measure(stage, node, standby) for _ in range(RUNS)]
                for what, seconds in zip(
                    ("plugin", "slices"), zip(*runs, strict=True), strict=True
                ):
                    print(
                        f"standby={standby}: no {what} for {statistics.median(seconds):.2f} s "
                        f"(at most {max(seconds):.2f} s)"
                    )
