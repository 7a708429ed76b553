"""`plan()` at 5,000 nodes of eight GPUs with 10,000 waiting pods."""

import gc
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from random import Random

from benchmarks.clusters import NOW, POLICY, big_cluster, pod, snapshot_of
from reslice.model.pods import parse_pod
from reslice.model.policies import parse_policy
from reslice.planning.plan import PlanCache, plan


def carried_out(snapshot, decided):
    """The cluster once the agents have carved and the placed pods run."""
    seats = {(p.node, piece): p.pod.key for p in decided.placements for piece in p.slices}

    def updated(node):
        spec, old = decided.specs[node.name], node.status
        holders = {
            gpu: {
                instance: holder
                for instance in layout
                if (holder := seats.get((node.name, (gpu, instance))))
                or (holder := old.holders.get(gpu, {}).get(instance))
            }
            for gpu, layout in spec.layouts.items()
        }
        states = {
            gpu: {instance: "used" if instance in holders[gpu] else "free" for instance in layout}
            for gpu, layout in spec.layouts.items()
        }
        spec = replace(spec, reservations=tuple(r for r in spec.reservations if r.is_hold))
        status = replace(old, plan=spec.plan, states=states, holders=holders)
        return replace(node, spec=spec, status=status)

    nodes = {p.pod.uid: p.node for p in decided.placements}
    return replace(
        snapshot,
        nodes=tuple(updated(n) if n.name in decided.specs else n for n in snapshot.nodes),
        pods=tuple(
            replace(p, node=nodes[p.uid], admitted=True, has_our_gate=False)
            if p.uid in nodes
            else p
            for p in snapshot.pods
        ),
    )


def in_order(snapshot):
    """Under `ordered: true`: the waiting pods are gated, and every pod states a duration."""
    random = Random(0)

    def timed(pod):
        duration = 1500 * random.lognormvariate(0, 1)
        if pod.node:
            return replace(pod, duration=duration, started=NOW - duration * random.random())
        return replace(pod, duration=duration, has_our_gate=True, unschedulable=False)

    policies = (parse_policy(POLICY | {"spec": {"ordered": True}}),)
    return replace(snapshot, pods=tuple(map(timed, snapshot.pods)), policies=policies)


def measure(nodes, full, ordered=False):
    """CPU seconds for a first plan, its reasons included, and for the plan after one new pod."""
    snapshot = snapshot_of(big_cluster(nodes, 2 * nodes, full=full))
    snapshot = in_order(snapshot) if ordered else snapshot
    gc.collect()
    gc.freeze()  # Making the cluster is not part of planning.
    memory, began = PlanCache(), time.process_time()
    decided = plan(snapshot, memory)
    counts = len(decided.placements), len(decided.waiting)
    first = time.process_time() - began

    while decided.specs:
        snapshot = carried_out(snapshot, decided)
        decided = plan(snapshot, memory)
    len(decided.waiting)
    later = []
    for number in range(7):
        began = time.process_time()
        new = parse_pod(pod(f"new-{number}", "1g.10gb", age=0))
        decided = plan(replace(snapshot, pods=(*snapshot.pods, new)), memory)
        later.append(time.process_time() - began)
        assert any(entry.pod is new for entry in (*decided.placements, *decided.waiting))
    return first, statistics.median(later), counts


def median_run(*arguments):
    """The median of three runs, each in a process of its own, so that no memo is warm."""
    runs = []
    for _ in range(3):
        with ProcessPoolExecutor(1) as pool:
            runs.append(pool.submit(measure, *arguments).result())
    return [statistics.median(figures) for figures in zip(*runs, strict=True)]


if __name__ == "__main__":
    for ordered, full in product((False, True), repeat=2):
        small, _, _ = median_run(500, full, ordered)
        first, later, (placed, waiting) = median_run(5000, full, ordered)
        print(
            f"{'full' if full else 'half full'}{', ordered' * ordered}: {placed} placed, "
            f"{waiting} wait; first plan {first:.2f} s, "
            f"{first / small:.1f} times a tenth; one new pod {later * 1000:.0f} ms"
        )
