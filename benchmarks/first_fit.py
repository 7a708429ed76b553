"""A model of a DRA driver that offers every placement, and lets the scheduler take the first.

Waiting pods are tried oldest first, on the node with the fewest pods. Carving takes no time.
"""

import heapq
import random

from reslice.model.layouts import Instance, Slice
from reslice.planning.replay.cluster import Start


def replay_first_fit(jobs, fleet, shuffles):
    """Kubernetes 1.34 `shuffles` a node's GPUs. From 1.36 it takes them in order."""
    masks, rng = fleet.grid.masks, random.Random(0)
    taken = [[0] * fleet.gpus_per_node for _ in range(fleet.nodes)]
    loads, waiting = [0] * fleet.nodes, []
    # At one instant, pods end before others arrive.
    events = [(job.arrival_s, True, job.name, job) for job in jobs]
    heapq.heapify(events)

    def order():
        gpus = range(fleet.gpus_per_node)
        return rng.sample(gpus, len(gpus)) if shuffles else gpus

    def toggle(start, step):
        loads[start.node] += step
        for gpu, instance in start.slices:
            taken[start.node][gpu] ^= masks[instance]

    while events:
        now, arrives, _, subject = heapq.heappop(events)
        if arrives:
            waiting.append(subject)
        else:
            toggle(subject, -1)
        refused = set()
        for job in [*waiting]:
            if (request := (job.profile, job.slices)) in refused:
                continue
            nodes = sorted(range(fleet.nodes), key=lambda node: (loads[node], rng.random()))
            places = (
                Start(job, now, node, _first_slices(job, fleet.grid, taken[node], order()))
                for node in nodes
            )
            if not (start := next((it for it in places if it.slices), None)):
                refused.add(request)
                continue
            waiting.remove(job)
            toggle(start, 1)
            heapq.heappush(events, (start.end_s, False, job.name, start))
            yield start


def _first_slices(job, grid, taken, gpus):
    used, found = taken.copy(), []
    for gpu in gpus:
        for start in sorted(grid.by_name[job.profile].starts):
            mask = grid.masks[instance := Instance(job.profile, start)]
            if len(found) < job.slices and not used[gpu] & mask:
                used[gpu] |= mask
                found.append(Slice(gpu, instance))
    return tuple(found) if len(found) == job.slices else None
