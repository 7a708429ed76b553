"""One plan for a tight burst, against the exact optimum of an integer program.

Cases come from seeds, or with `--cases FILE` from JSON that states each one's optimum.
"""

import argparse
import json
import time
from pathlib import Path
from random import Random

from scipy.optimize import Bounds, LinearConstraint, milp

from benchmarks.clusters import (
    GRID,
    MIX,
    POLICY,
    draw_profile,
    node_with_pods,
    pod,
    random_layout,
    snapshot_of,
)
from reslice.model.layouts import Instance
from reslice.model.profiles import compute_slices
from reslice.planning.plan import plan

SHAPES = [[4], [8], [2, 2], [4, 4], [8, 8], [4, 4, 4], [2, 2, 2, 2], [4, 4, 4, 4], [1] * 8]


def random_case(seed):
    """Partly used GPUs, and a little more demand than they have compute left."""
    random = Random(seed)
    nodes = [
        [random_layout(random, random.randint(0, 6)) for _ in range(gpus)]
        for gpus in random.choice(SHAPES)
    ]
    room = sum(7 - sum(compute_slices(i.profile) for i in gpu) for node in nodes for gpu in node)
    left, pending = room * random.uniform(0.9, 1.3), []
    while left > 0:
        pending.append((draw_profile(random), 2 if random.random() < 0.1 else 1))
        left -= compute_slices(pending[-1][0]) * pending[-1][1]
    return nodes, pending, optimum(nodes, pending)


def optimum(nodes, pending):
    """One variable for each free placement, and one for each pod on each node."""
    places = [
        (n, g, place)
        for n, node in enumerate(nodes)
        for g, used in enumerate(node)
        for profile in MIX
        for place in GRID.placements(profile)
        if not GRID.in_way(place, used)
    ]
    seats = [(n, p) for n in range(len(nodes)) for p in range(len(pending))]
    no_places, no_seats = [0] * len(places), [0] * len(seats)
    one_per_slot = [
        [(n, g) == gpu and GRID.masks[place] >> slot & 1 for n, g, place in places] + no_seats
        for gpu in {(n, g) for n, g, _ in places}
        for slot in range(GRID.width)
    ]
    one_node_per_pod = [no_places + [p == pod for _, p in seats] for pod in range(len(pending))]
    enough_slices = [
        [-(n == node and place.profile == profile) for n, _, place in places]
        + [(n == node and pending[p][0] == profile) * pending[p][1] for n, p in seats]
        for node in range(len(nodes))
        for profile in MIX
    ]
    gains = no_places + [compute_slices(pending[p][0]) * pending[p][1] for _, p in seats]
    result = milp(
        [-gain for gain in gains],
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=[
            LinearConstraint(one_per_slot + one_node_per_pod, ub=1),
            LinearConstraint(enough_slices, ub=0),
        ],
    )
    assert result.success
    return round(-result.fun)


def stored_case(case):
    nodes = [
        [frozenset(Instance(**used) for used in gpu["used"]) for gpu in node["gpus"]]
        for node in case["nodes"]
    ]
    return nodes, [(p["profile"], p["count"]) for p in case["pending"]], case["optimum_slices"]


def served(nodes, pending):
    objects = [POLICY, *(pod(f"p{n}", *request) for n, request in enumerate(pending))]
    for number, node in enumerate(nodes):
        objects += node_with_pods(f"n{number}", [dict.fromkeys(gpu, True) for gpu in node])
    snapshot = snapshot_of(objects)
    began = time.process_time()
    slices = [piece for placement in plan(snapshot).placements for piece in placement.slices]
    return sum(compute_slices(s.instance.profile) for s in slices), time.process_time() - began


def report(cases):
    results = [(*served(nodes, pending), best) for nodes, pending, best in cases]
    assert all(ours <= best for ours, _, best in results)
    share = sum(ours for ours, _, _ in results) / sum(best for _, _, best in results)
    optimal = sum(ours == best for ours, _, best in results)
    seconds = sorted(seconds for _, seconds, _ in results)
    print(
        f"{share:.2%} of the optimum; {optimal} of {len(results)} cases optimal; "
        f"CPU median {seconds[len(seconds) // 2]:.3f} s, most {seconds[-1]:.2f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path)
    if path := parser.parse_args().cases:
        report([stored_case(case) for case in json.loads(path.read_text())])
    else:
        report([random_case(seed) for seed in range(1000, 1200)])
