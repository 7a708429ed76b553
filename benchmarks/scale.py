"""`plan()` at 5,000 nodes of eight GPUs with 10,000 waiting pods."""

import gc
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from benchmarks.clusters import NOW, big_cluster, pod
from reslice.model.nodes import parse_node
from reslice.model.pods import parse_pod
from reslice.model.policies import parse_policy
from reslice.planning.plan import Memory, plan
from reslice.planning.snapshot import Snapshot


def snapshot_of(objects):
    def parsed(kind, parse):
        return tuple(parse(raw) for raw in objects if raw["kind"] == kind)

    policies = parsed("PartitionPolicy", parse_policy)
    return Snapshot(NOW, parsed("Node", parse_node), parsed("Pod", parse_pod), policies)


def measure(nodes, full):
    """CPU seconds for a first plan, its reasons included, and for the plan after one new pod."""
    snapshot = snapshot_of(big_cluster(nodes, 2 * nodes, full=full))
    gc.collect()
    memory, began = Memory(), time.process_time()
    decided = plan(snapshot, memory)
    counts = len(decided.placements), len(decided.waiting)
    first = time.process_time() - began

    # The pods that got a place have been bound, and the rest still wait.
    placed = {placement.pod.uid for placement in decided.placements}
    pods = tuple(each for each in snapshot.pods if each.uid not in placed)
    later = []
    for number in range(7):
        began = time.process_time()
        pods += (parse_pod(pod(f"new-{number}", "1g.10gb", age=0)),)
        decided = plan(replace(snapshot, pods=pods), memory)
        later.append(time.process_time() - began)
        assert any(p.pod is pods[-1] for p in (*decided.placements, *decided.waiting))
    return first, statistics.median(later), counts


def in_new_process(*arguments):
    """So that no memo is warm."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(measure, *arguments).result()


if __name__ == "__main__":
    for full in (False, True):
        small, _, _ = in_new_process(500, full)
        first, later, (placed, waiting) = in_new_process(5000, full)
        print(
            f"{'full' if full else 'half full'}: {placed} placed, {waiting} wait; first plan "
            f"{first:.2f} s, {first / small:.1f} times a tenth; one new pod {later * 1000:.0f} ms"
        )
