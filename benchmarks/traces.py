"""Waits on replayed traces: against no order and no holds, or with --suite, against nos."""

import argparse
import json
import random
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks import referee
from benchmarks.first_fit import replay_first_fit
from benchmarks.workloads import WORKLOADS, generate
from reslice.model.traces import parse_trace
from reslice.planning.plan import PlanCache, plan
from reslice.planning.replay.fleet import fleet_of
from reslice.planning.replay.objects import KNOWN_DURATIONS, ORDERED, UNORDERED, Mode
from reslice.planning.replay.summary import format_log
from reslice.planning.replay.timeline import replay

WORKERS = 2
COPIES = 5
JITTER_SECONDS = 30
MEASURES = {
    "wait_slice_weighted_s": "Slice-weighted",
    "wait_work_weighted_s": "Work-weighted",
    "wait_worst_profile_s": "Worst profile",
}


def off_by_two(job):
    return job.duration_s * random.Random(job.name).choice((0.5, 2))


def stated_by_half(job):
    return job.duration_s if random.Random(job.name).random() < 0.5 else None


MODES = {
    "unordered": UNORDERED,
    "ordered": ORDERED,
    "known": KNOWN_DURATIONS,
    "wrong": Mode(True, off_by_two),
    "too-short": Mode(True, lambda job: job.duration_s / 2),
    "too-long": Mode(True, lambda job: job.duration_s * 2),
    "half-known": Mode(True, stated_by_half),
    "dra": Mode(dra=True),
    "dra-ordered": Mode(True, dra=True),
}
FIRST_FIT = {"first-fit": False, "first-fit-1.34": True}
"""No planner, and whether the scheduler shuffles a node's GPUs."""


def judged(jobs, fleet, mode="unordered", may_hold=True):
    """The referee's figures for one replay, and its CPU time."""
    memory = PlanCache()

    def decide(snapshot):
        return plan(snapshot if may_hold else replace(snapshot, may_hold=False), memory)

    began = time.process_time()
    if mode in FIRST_FIT:
        log = format_log(replay_first_fit(jobs, fleet, FIRST_FIT[mode]))
    else:
        log = format_log(replay(jobs, fleet, decide, MODES[mode]))
    seconds = time.process_time() - began
    pods = {job.name: referee.Pod(*job[:5]) for job in jobs}
    records = [json.loads(line) for line in log.splitlines()]
    report = referee.judge(pods, records, fleet.nodes, fleet.gpus_per_node)
    if not report["legal"]:
        raise SystemExit(f"The referee refuses a log: {report['errors']}")
    return report | {"cpu_s": seconds}


def jittered(jobs, seed):
    """Full queues are chaotic, so one replay of a trace says little."""
    rng = random.Random(seed)
    return [job._replace(arrival_s=job.arrival_s + rng.uniform(0, JITTER_SECONDS)) for job in jobs]


def means(futures):
    reports = [future.result() for future in futures]
    return {key: fmean(report[key] for report in reports) for key in (*MEASURES, "cpu_s")}


def against_no_holds(pool, seeds, pods, mode):
    for name, workload in WORKLOADS.items():
        fleet = fleet_of(workload.nodes, workload.gpus_per_node, "H100-80GB")
        traces = [generate(workload, seed, pods) for seed in seeds]
        held, unheld = (
            [pool.submit(judged, jobs, fleet, *how) for jobs in traces]
            for how in ((mode, True), ("unordered", False))
        )
        yield name, means(held), means(unheld)


def against_nos(pool, folder, mode):
    # The clusters' description may lie in the folder, or with the traces.
    clusters = json.loads(min(folder.rglob("clusters.json")).read_text())
    baselines = json.loads((folder / "baselines.json").read_text())
    for name, cluster in clusters.items():
        fleet = fleet_of(cluster["nodes"], cluster["gpus_per_node"], cluster["gpu"])
        trace = parse_trace((folder / "traces" / f"{name}.csv").read_bytes(), fleet.grid.by_name)
        copies = (jittered(trace.jobs, seed) for seed in range(COPIES))
        replays = [pool.submit(judged, jobs, fleet, mode) for jobs in copies]
        yield name, means(replays), baselines[name]["nos"]


def print_ratios(rows):
    print(f"| Trace | {' | '.join(MEASURES.values())} | CPU s |\n|---|--:|--:|--:|--:|")
    table = []
    for name, ours, theirs in rows:
        table.append([ours[key] / theirs[key] for key in MEASURES])
        cells = (f"{ours[key] / theirs[key]:.3f} ({ours[key]:.0f} s)" for key in MEASURES)
        print(f"| {name} | {' | '.join(cells)} | {ours['cpu_s']:.1f} |", flush=True)
    overall = (f"{geometric_mean(column):.3f}" for column in zip(*table, strict=True))
    print(f"| Geometric mean | {' | '.join(overall)} | |")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", type=Path, help="holds traces/, clusters.json, baselines.json")
    parser.add_argument("--seeds", type=int, default=COPIES, help="traces of each workload")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--pods", type=int, default=3000, help="in each generated trace")
    parser.add_argument("--mode", choices=[*MODES, *FIRST_FIT], default="unordered")
    parser.add_argument("--workers", type=int, default=WORKERS)
    args = parser.parse_args(argv)
    with ProcessPoolExecutor(args.workers) as pool:
        if args.suite:
            print(f"Waits as a ratio to nos, over {COPIES} jittered copies of each trace.\n")
            print_ratios(against_nos(pool, args.suite, args.mode))
        else:
            seeds = range(args.first_seed, args.first_seed + args.seeds)
            print(f"Waits as a ratio to no order and no holds, seeds {seeds[0]} to {seeds[-1]}.\n")
            print_ratios(against_no_holds(pool, seeds, args.pods, args.mode))


if __name__ == "__main__":
    main()
