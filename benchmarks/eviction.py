"""`plan()` on 5,000 full nodes with 10,000 waiting pods, under each `eviction`."""

import gc
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from random import Random

from benchmarks.clusters import POLICY, big_cluster, snapshot_of
from reslice.planning.plan import PlanCache, plan

MOVABLE = {
    "ownerReferences": [{"kind": "ReplicaSet", "controller": True}],
    "annotations": {"reslice.dev/movable": "true"},
}


def cluster(nodes, mode, priorities):
    """Half of the running pods are movable."""
    random, (_, *objects) = Random(0), big_cluster(nodes, 2 * nodes, full=True)
    for raw in objects:
        if "nodeName" in raw.get("spec", ()):
            raw["spec"]["priority"] = random.choice(priorities)
            raw["metadata"] |= MOVABLE if random.random() < 0.5 else {}
    return snapshot_of([POLICY | {"spec": {"eviction": mode}}, *objects])


def measure(nodes, mode, priorities):
    """CPU seconds for a first plan with its reasons, and for the same plan again."""
    snapshot = cluster(nodes, mode, priorities)
    gc.collect()
    gc.freeze()
    memory, began = PlanCache(), time.process_time()
    decided = plan(snapshot, memory)
    len(decided.waiting)
    first, began = time.process_time() - began, time.process_time()
    plan(replace(snapshot), memory)
    return first, time.process_time() - began, len(decided.evictions)


if __name__ == "__main__":
    for mode, priorities in (
        ("Never", (0, 10, 50)),
        ("Preempt", (0, 10, 50)),
        ("Defragment", (0, 10, 50)),
        ("Defragment", (100,)),
    ):
        runs = []
        for _ in range(3):
            with ProcessPoolExecutor(1) as pool:
                runs.append(pool.submit(measure, 5000, mode, priorities).result())
        first, again, sets = map(statistics.median, zip(*runs, strict=True))
        print(f"{mode}, running at {priorities}: {sets} sets; {first:.2f} s, again {again:.2f} s")
