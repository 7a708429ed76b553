"""Choosing whole GPUs: the CPU time of the slowest request, over every size, with cold caches."""

import argparse
import random
import sys
import time
from itertools import combinations

from reslice.planning.gpus import topology

LIMITS_MS = {8: 10, 16: 250, 32: None, 64: None}


def symmetric(count, score):
    links = {gpu: [0] * count for gpu in range(count)}
    for a, b in combinations(range(count), 2):
        links[a][b] = links[b][a] = score(a, b)
    return links


def topologies(count, seed):
    dice = random.Random(seed)

    def pcie(a, b):
        return 50 if a // 2 == b // 2 else 20 if 2 * a // count == 2 * b // count else 10

    scores = {
        "PCIe, two sockets": pcie,
        "bridged pairs": lambda a, b: pcie(a, b) + 1200 * (a // 2 == b // 2),
        "NVSwitch": lambda a, b: pcie(a, b) + 1800,
        "all alike": lambda a, b: 10,
        "random": lambda a, b: dice.randrange(10, 1900),
        "random, sparse": lambda a, b: pcie(a, b) + dice.choice((0, 0, 0, 0, 100, 200)),
        # The small group could always hold the bridge, so no candidate is ruled out early.
        "one bridge": lambda a, b: dice.randrange(10, 60) + 1800 * ((a, b) == (2, 5)),
    }
    return {name: symmetric(count, score) for name, score in scores.items()}


def milliseconds(links, available, required, size):
    """The least of three, since a neighbour on the same core only ever adds time."""
    times = []
    for _ in range(3):
        topology._subsets.cache_clear()
        began = time.process_time()
        chosen = topology.best_set(links, available, required, size)
        times.append(time.process_time() - began)
        assert len(chosen) == size
    return 1000 * min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    seed, too_slow = parser.parse_args().seed, False
    for count, limit in LIMITS_MS.items():
        for name, links in topologies(count, seed).items():
            slowest, size = max(
                (milliseconds(links, range(count), required, size), size)
                for size in range(1, count + 1)
                for required in ((), (count - 1,))
            )
            missed = limit is not None and slowest > limit
            verdict = f"  over the limit of {limit} ms" if missed else ""
            print(f"{count:2} GPUs  {name:18} {slowest:6.1f} ms  at size {size:2}{verdict}")
            too_slow |= missed
    sys.exit(too_slow)


if __name__ == "__main__":
    main()
