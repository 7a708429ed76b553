"""DRA on the real scheduler: races with the change of a GPU, and the CPU that one pod costs."""

import argparse
from concurrent.futures import ThreadPoolExecutor

from benchmarks.meters import cpu_seconds
from reslice.model.dra import API_VERSION
from reslice.model.dra.descriptions import Description
from reslice.model.dra.slices import slice_specs
from reslice.model.families import family_of
from reslice.model.hardware import Gpu
from reslice.model.layouts import Instance
from reslice.sandbox.binaries import kubernetes_binaries
from reslice.sandbox.kubelet.nodestatus import new_node
from reslice.sandbox.observer import Observer, slice_pod
from reslice.sandbox.processes import wait_until
from tests.support.dra import SLICES, dra_plane
from tests.support.dra_races import run_dra_races
from tests.support.track import failures, is_refused

MODEL = "NVIDIA-H100-80GB-HBM3"
GPUS = 8
PODS = 10


def races(plane, options):
    outcomes = run_dra_races(plane, options.trials, nodes=options.kubelets, seed=options.seed)
    print(f"{outcomes.total()} races: {dict(outcomes)}", flush=True)
    if failures(outcomes):
        raise SystemExit(1)


def add_node(client, name):
    """With no kubelet. Each GPU has one small slice open."""
    client.post("/api/v1/nodes", new_node(name, "boot"))
    for index in range(GPUS):
        gpu = Gpu(index, f"GPU-{name}-{index}", MODEL, 81920, family_of(MODEL).grid)
        (spec,) = slice_specs(name, gpu, Description(), {Instance("1g.10gb", 0)}, is_split=False)
        spec["pool"] = spec["pool"] | {"generation": 1}
        metadata = {"name": f"{name}-{index}"}
        client.post(SLICES, {"apiVersion": API_VERSION, "metadata": metadata, "spec": spec})


def try_pod(observer, name, profile):
    """Returns once the scheduler has bound or refused it."""
    pod = slice_pod(name, {profile: 1})
    pod["spec"]["tolerations"] = [{"operator": "Exists"}]
    observer.client.post(observer.pods_path, pod)

    def is_decided():
        found = observer.pod(name)
        return "nodeName" in found["spec"] or is_refused(found)

    wait_until(is_decided, f"the scheduler to try {name}")


def scheduler(plane, options):
    observer, present = Observer(plane.client, "bench"), 0
    plane.create_namespace("bench")
    print("| Nodes | A pod that fits | One that fits nowhere |\n|--:|--:|--:|")
    for nodes in sorted(options.nodes):
        with ThreadPoolExecutor(4) as pool:
            names = (f"node-{at}" for at in range(present, nodes))
            list(pool.map(lambda name: add_node(plane.client, name), names))
        present, cells = nodes, []
        for profile in ("1g.10gb", "7g.80gb"):
            try_pod(observer, f"first-{nodes}-{profile}", profile)
            before = cpu_seconds(plane.scheduler.pid)
            for number in range(PODS):
                try_pod(observer, f"pod-{nodes}-{profile}-{number}", profile)
            cells.append(f"{1000 * (cpu_seconds(plane.scheduler.pid) - before) / PODS:.0f} ms")
        # Each further ResourceSlice would have the scheduler try the refused pods again.
        plane.client.delete(observer.pods_path, gracePeriodSeconds=0)
        print(f"| {nodes} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parts = {"races": races, "scheduler": scheduler}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--kubelets", type=int, default=4, help="that race side by side")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--nodes", type=int, nargs="+", default=[50, 500], help="for the scheduler")
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        with dra_plane(kubernetes_binaries()) as plane:
            parts[name](plane, options)
