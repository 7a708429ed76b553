"""The planner's start on a real API server with 1,000 nodes and 10,000 pods. No kubelet runs."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.clusters import POLICY, big_cluster, create
from benchmarks.meters import cpu_seconds, peak_mib
from reslice.sandbox import deployment
from reslice.sandbox.binaries import kubernetes_binaries
from reslice.sandbox.controlplane import control_plane
from reslice.sandbox.processes import wait_until

NODES, PODS, WAITING = 1000, 10_000, 2000


def populate(plane):
    objects = big_cluster(NODES, WAITING)
    pods = [body for body in objects if body["kind"] == "Pod"][-PODS:]
    for namespace in {body["metadata"]["namespace"] for body in pods}:
        plane.create_namespace(namespace)
    nodes = [body for body in objects if body["kind"] == "Node"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda body: create(plane.client, body), nodes + pods))
    plane.client.apply([POLICY | {"metadata": {"name": "default"}}])
    assert (len(nodes), len(pods)) == (NODES, PODS)


if __name__ == "__main__":
    with control_plane(kubernetes_binaries()) as plane:
        deployment.install(plane)
        plane.scheduler.stop()  # The pods must still wait when the planner starts.
        populate(plane)
        with deployment.planner(plane) as planner:
            wait_until(lambda: " INFO Plan " in planner.log.read_text(), "a first write", 300)
            decided = cpu_seconds(planner.pid)
            # The policy's status is the last thing that a pass writes.
            policy = "/apis/reslice.dev/v1alpha1/partitionpolicies/default"
            wait_until(lambda: plane.client.get(policy).get("status"), "the pass to end", 300)
            written = cpu_seconds(planner.pid)
            print(
                f"CPU s to the first plan's first write: {decided:.1f}; to its last: {written:.1f}"
            )
            print(f"peak memory: {peak_mib(planner.pid):.0f} MiB")
