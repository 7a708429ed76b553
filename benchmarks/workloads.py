"""Seeded synthetic traces for H100 80 GB GPUs. As a command, prints one as CSV."""

import argparse
import math
import random
from typing import NamedTuple

from benchmarks.referee import COMPUTE_PER_GPU, MEMORY_PER_GPU, PROFILES
from reslice.model.traces import Job, format_trace

LOAD = 0.95
MEDIAN_SECONDS = 1500
LONGEST_SECONDS = 6 * 3600
SWING_SECONDS = 12 * 3600

# Weights in the order of PROFILES, from 1g.10gb to 7g.80gb.
SMALL = (42, 10, 22, 14, 7, 5)
LARGE = (6, 3, 10, 17, 20, 44)


class Workload(NamedTuple):
    nodes: int
    gpus_per_node: int
    day: tuple[int, ...]
    night: tuple[int, ...]
    two_slice_share: float = 0
    gang_share: float = 0
    """Of the work, which comes in gangs of 2 to 16 like pods."""


WORKLOADS = {
    "small-heavy": Workload(4, 8, SMALL, SMALL),
    "large-heavy": Workload(4, 8, LARGE, LARGE),
    "day-night": Workload(4, 4, (56, 14, 22, 6, 1, 1), (24, 8, 22, 22, 12, 12), 0.03),
}
GANGS = Workload(8, 8, (56, 14, 22, 6, 1, 1), (24, 8, 22, 22, 12, 12), gang_share=1 / 3)
GANG_SIZES = (2, 2, 2, 3, 4, 4, 4, 6, 8, 8, 12, 16)


def generate(workload: Workload, seed: int, pods: int = 3000) -> list[Job]:
    """Poisson arrivals and log-normal durations, with arrivals stretched to give the load."""
    rng = random.Random(seed)
    gaps = [0, *(rng.expovariate(1) for _ in range(pods - 1))]
    draws = [(rng.random(), rng.random(), rng.lognormvariate(0, 1)) for _ in range(pods)]
    # The mix depends on the time of day, and the span on the mix. Twice is close enough.
    span = SWING_SECONDS
    for _ in range(2):
        jobs = _in_gangs(list(_jobs(workload, gaps, draws, span)), workload.gang_share, seed)
        span = gpu_seconds(jobs) / (workload.nodes * workload.gpus_per_node * LOAD)
    stretch = span / jobs[-1].arrival_s
    return [job._replace(arrival_s=round(job.arrival_s * stretch)) for job in jobs]


def _jobs(workload, gaps, draws, span):
    arrival, scale = 0, span / sum(gaps)
    for number, (gap, (size, pair, length)) in enumerate(zip(gaps, draws, strict=True)):
        arrival += gap * scale
        night = (1 - math.cos(2 * math.pi * arrival / SWING_SECONDS)) / 2
        weights = [d + (n - d) * night for d, n in zip(workload.day, workload.night, strict=True)]
        left = size * sum(weights)
        profile = next(p for p, w in zip(PROFILES, weights, strict=True) if (left := left - w) <= 0)
        duration = min(math.ceil(MEDIAN_SECONDS * length), LONGEST_SECONDS)
        slices = 2 if pair < workload.two_slice_share else 1
        yield Job(f"p{number:04}", arrival, duration, profile, slices)


def _in_gangs(jobs, share, seed):
    """Makes gangs of pods drawn at random, until they have that share of the work."""
    rng, sizes = random.Random(f"gangs {seed}"), {}
    alone, together = sum(map(work, jobs)), 0
    for job in rng.sample(jobs, len(jobs)):
        if together >= share * (alone + together):
            break
        sizes[job] = rng.choice(GANG_SIZES)
        alone, together = alone - work(job), together + sizes[job] * work(job)
    return [
        pod
        for job in jobs
        for pod in [
            job._replace(name=f"{job.name}-{at}", gang=job.name) for at in range(sizes.get(job, 0))
        ]
        or [job]
    ]


def work(job: Job) -> float:
    return PROFILES[job.profile].compute * job.slices * job.duration_s


def gpu_seconds(jobs: list[Job]) -> float:
    """What the pods need if they are packed perfectly, by compute or by memory."""
    compute = sum(PROFILES[j.profile].compute * j.slices * j.duration_s for j in jobs)
    memory = sum(PROFILES[j.profile].size * j.slices * j.duration_s for j in jobs)
    return max(compute / COMPUTE_PER_GPU, memory / MEMORY_PER_GPU)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[*WORKLOADS, "gangs"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pods", type=int, default=3000)
    parser.add_argument("--nodes", type=int)
    parser.add_argument("--gpus-per-node", type=int)
    args = parser.parse_args()
    if args.pods < 2:
        parser.error("a load needs at least 2 pods")
    workload = WORKLOADS.get(args.workload, GANGS)
    workload = workload._replace(
        nodes=args.nodes or workload.nodes,
        gpus_per_node=args.gpus_per_node or workload.gpus_per_node,
    )
    print(format_trace(generate(workload, args.seed, args.pods)), end="")


if __name__ == "__main__":
    main()
