"""A short trace in real time, beside what `simulate` says of it.

The API server, scheduler, webhook, planner and agents are real. The kubelets are stand-ins, and
the GPUs simulated.
"""

import argparse
import random
import time
from collections import deque
from statistics import fmean

from benchmarks.workloads import WORKLOADS, generate
from reslice.model.names import DURATION_ANNOTATION
from reslice.model.profiles import resource_of
from reslice.planning.replay.fleet import fleet_of
from reslice.planning.replay.objects import KNOWN_DURATIONS, ORDERED, UNORDERED
from reslice.planning.replay.summary import compute_of
from reslice.planning.replay.timeline import replay
from reslice.sandbox import deployment
from reslice.sandbox.binaries import kubernetes_binaries
from reslice.sandbox.controlplane import control_plane
from reslice.sandbox.driver import SimulatedGpu
from tests.support.stage import stage_on

MODEL = "H100-80GB-SXM"
MODES = {"unordered": UNORDERED, "ordered": ORDERED, "known": KNOWN_DURATIONS}
POLL_SECONDS = 0.1
TICK_SECONDS = 3
"""Times are multiples of it, so that a lag of a second does not swap two events."""
MEDIAN_SECONDS = 30
LAGGED_COPIES = 20
PATIENCE_SECONDS = 60
"""With nothing running and nothing more to come."""


def short_trace(seed, pods, nodes, gpus):
    """Like `small-heavy`, but much faster, and at four times the load, so that pods queue."""
    workload = WORKLOADS["small-heavy"]._replace(nodes=nodes, gpus_per_node=gpus)
    jobs, ticks = generate(workload, seed, pods), MEDIAN_SECONDS / 1500 / TICK_SECONDS
    return [
        job._replace(
            arrival_s=round(job.arrival_s * ticks / 4) * TICK_SECONDS,
            duration_s=min(max(round(job.duration_s * ticks), 3), 25) * TICK_SECONDS,
        )
        for job in jobs
    ]


def predicted(jobs, nodes, gpus, mode):
    starts = replay(jobs, fleet_of(nodes, gpus, MODEL), mode=mode)
    return {start.job.name: start.start_s - start.job.arrival_s for start in starts}


def spread(jobs, nodes, gpus, mode):
    """The least and most mean wait when pods come and go up to a second late, as real ones do."""
    means, rng = [], random.Random(0)
    stated = {job.name: mode.stated(job) for job in jobs}  # Which knows nothing of the lag.
    mode = mode._replace(stated=lambda job: stated[job.name])
    for _ in range(LAGGED_COPIES):
        lagged = [
            job._replace(
                arrival_s=job.arrival_s + rng.random(), duration_s=job.duration_s + rng.random()
            )
            for job in jobs
        ]
        means.append(fmean(predicted(lagged, nodes, gpus, mode).values()))
    return f"{min(means):.1f} to {max(means):.1f} s"


def observed(stage, jobs, nodes, gpus, mode):
    """Each pod's wait until it is bound. It is deleted once it has run for its duration."""
    joined = [stage.add_node(*[SimulatedGpu(MODEL)] * gpus) for _ in range(nodes)]
    stage.policy(ordered=mode.ordered)
    for node in joined:
        node.await_done()
    if mode.ordered:
        stage.start_webhook()
        stage.await_admission({resource_of("1g.10gb"): 1})
    coming, by_name = deque(jobs), {job.name: job for job in jobs}
    waits, endings, began, active = {}, {}, time.monotonic(), 0
    while len(waits) < len(jobs):
        now = time.monotonic() - began
        for name in [name for name, at in endings.items() if at <= now]:
            stage.client.delete(f"{stage.pods_path}/{name}")
            del endings[name]
        while coming and coming[0].arrival_s <= now:
            job = coming.popleft()
            hint = {DURATION_ANNOTATION: f"{s}s"} if (s := mode.stated(job)) else None
            stage.request(job.name, {resource_of(job.profile): job.slices}, hint)
        for pod in stage.client.get(stage.pods_path, fieldSelector="spec.nodeName!=")["items"]:
            job = by_name[pod["metadata"]["name"]]
            if job.name not in waits:
                waits[job.name], endings[job.name] = now - job.arrival_s, now + job.duration_s
        active = now if coming or endings else active
        if now > active + PATIENCE_SECONDS:
            raise TimeoutError(f"never bound: {sorted(by_name.keys() - waits)}")
        time.sleep(POLL_SECONDS)
    return waits


def row(name, jobs, ours, real):
    def weighted(waits):
        return fmean([waits[job.name] for job in jobs], [compute_of(job) for job in jobs])

    errors = sorted(abs(real[job.name] - ours[job.name]) for job in jobs)
    return (
        f"| {name} | {fmean(ours.values()):.1f} s, {fmean(real.values()):.1f} s "
        f"| {weighted(ours):.1f} s, {weighted(real):.1f} s | {errors[len(errors) // 2]:.1f} s "
        f"| {sum(error <= 5 for error in errors)} of {len(errors)} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pods", type=int, default=40)
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--gpus-per-node", type=int, default=1)
    parser.add_argument("--mode", choices=MODES, action="append")
    args = parser.parse_args()
    shape = args.nodes, args.gpus_per_node
    jobs = short_trace(args.seed, args.pods, *shape)
    print(
        "| Mode | Mean wait: predicted, real | Slice-weighted | Median error | Within 5 s", end=""
    )
    print(" | Predicted mean, with lags |\n|---|--:|--:|--:|--:|--:|")
    with control_plane(kubernetes_binaries()) as plane:
        deployment.install(plane)
        with deployment.planner(plane):
            for name in args.mode or MODES:
                with stage_on(plane) as stage:
                    real = observed(stage, jobs, *shape, MODES[name])
                figures = row(name, jobs, predicted(jobs, *shape, MODES[name]), real)
                print(f"{figures} {spread(jobs, *shape, MODES[name])} |", flush=True)


if __name__ == "__main__":
    main()
