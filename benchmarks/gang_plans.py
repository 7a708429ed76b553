"""The CPU time of one plan with 500 gangs, against one with as many single pods."""

import argparse
import time
from dataclasses import replace
from random import Random

import msgspec

from benchmarks.clusters import big_cluster, draw_profile, pod, snapshot_of
from benchmarks.workloads import GANG_SIZES
from reslice.model.constraints import REQUIRED
from reslice.model.neighbours import kueue, schedulers
from reslice.model.pods import parse_pod
from reslice.planning.plan import plan
from reslice.planning.snapshot import Pods

RACK = "example.com/rack"
NODES_PER_RACK = 16
MOST_RATIO = 1.5


def drawn(count, seed, full):
    """Yields each gang's name and pods."""
    rng = Random(seed)
    for number in range(count):
        profile = rng.choice(["3g.40gb", "4g.40gb", "7g.80gb"]) if full else draw_profile(rng)
        spec = {
            "age": rng.randint(5, 900),
            "cpu": rng.choice("124"),
            "priority": rng.choice([0, 0, 100]),
        }
        name = f"gang-{number}"
        yield name, [pod(f"{name}-{at}", profile, **spec) for at in range(rng.choice(GANG_SIZES))]


def singles(name, pods):
    return pods, []


def coscheduled(name, pods):
    group = {"metadata": {"name": name, "namespace": "default"}, "spec": {"minMember": len(pods)}}
    labels = {"labels": {"scheduling.x-k8s.io/pod-group": name}}
    marked = [raw | {"metadata": raw["metadata"] | labels} for raw in pods]
    return marked, [msgspec.convert(group, schedulers.CoschedulingGroup)]


def in_a_rack(kind):
    """Gives the pods an affinity to each other."""

    def shape(name, pods):
        term = {"labelSelector": {"matchLabels": {"app": name}}, "topologyKey": RACK}
        affinity = {"affinity": {"podAffinity": {REQUIRED: [term]}}}
        pods, objects = kind(name, pods)
        labels = {"labels": pods[0]["metadata"]["labels"] | {"app": name}}
        changed = [
            it | {"metadata": it["metadata"] | labels, "spec": it["spec"] | affinity} for it in pods
        ]
        return changed, objects

    return shape


def workload(name, pods):
    pod_set = {"count": len(pods), "template": pods[0], "topologyRequest": {"required": RACK}}
    waits = {"type": "QuotaReserved", "status": "False", "reason": "TopologyPlacementFailed"}
    raw = {"spec": {"podSets": [pod_set]}, "status": {"conditions": [waits]}}
    return [], [
        msgspec.convert(raw | {"metadata": pods[0]["metadata"] | {"name": name}}, kueue.Workload)
    ]


CASES = {
    "Gangs": (coscheduled, singles),
    "Gangs that keep to a rack by affinity": (in_a_rack(coscheduled), in_a_rack(singles)),
    "Kueue Workloads for one rack each": (workload, singles),
}


def seconds(cluster, gangs, shape, runs):
    """The least of so many plans from scratch, each with the reasons of all that wait."""
    shaped = [shape(name, pods) for name, pods in gangs]
    waiting = [parse_pod(raw) for pods, _ in shaped for raw in pods]
    objects = tuple(each for _, some in shaped for each in some)
    snapshot = replace(cluster, pods=Pods.of([*cluster.pods, *waiting]), neighbours=objects)
    samples = []
    for _ in range(runs):
        began = time.process_time()
        decided = plan(snapshot)
        list(
            map(decided.explanation.waiting, [*decided.outcomes, *(it.key for it in decided.gangs)])
        )
        samples.append(time.process_time() - began)
    expected = sum(len(gang.placements) for gang in decided.gangs if gang.expected)
    return min(samples), len(decided.placements) + expected


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2000)
    parser.add_argument("--gangs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args(argv)
    print(
        f"| Cluster | Waiting | Pods placed | CPU | As single pods | Ratio (at most {MOST_RATIO}) |"
    )
    print("|---|---|--:|--:|--:|--:|")
    for full in False, True:
        objects = big_cluster(args.nodes, 0, args.seed, full=full)
        for number, raw in enumerate(raw for raw in objects if raw["kind"] == "Node"):
            raw["metadata"]["labels"][RACK] = str(number // NODES_PER_RACK)
        cluster, gangs = snapshot_of(objects), list(drawn(args.gangs, args.seed, full))
        for name, shapes in CASES.items():
            (ours, placed), (alone, _) = (seconds(cluster, gangs, it, args.runs) for it in shapes)
            cells = f"{placed} | {ours:.2f} s | {alone:.2f} s | {ours / alone:.2f}"
            print(f"| {'Full' if full else 'Half full'} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
