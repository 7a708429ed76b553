"""Gangs: waits against the best static layout and against pod-by-pod planning."""

import argparse
import json
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

from benchmarks import referee
from benchmarks.workloads import GANGS, generate, work
from reslice.planning.replay.baselines import replay_static
from reslice.planning.replay.fleet import fleet_of, static_layouts
from reslice.planning.replay.objects import ORDERED, UNORDERED, Mode
from reslice.planning.replay.summary import format_log
from reslice.planning.replay.timeline import replay

MODEL = "H100-80GB"
MODES = {"reslice": UNORDERED, "ordered": ORDERED, "pod by pod": Mode(hides_gangs=True)}
LAYOUTS = (
    "7g.80gb",
    "4g.40gb,3g.40gb",
    "4g.40gb,2g.20gb,1g.20gb",
    "4g.40gb,2g.20gb,1g.10gb",
    "4g.40gb,1g.20gb,1g.10gb:2",
    "3g.40gb:2",
    "3g.40gb,2g.20gb:2",
    "3g.40gb,2g.20gb,1g.10gb:2",
    "3g.40gb,1g.10gb:4",
    "2g.20gb:3,1g.20gb",
    "2g.20gb:2,1g.20gb,1g.10gb:2",
    "1g.20gb:4",
    "1g.20gb,1g.10gb:6",
)


def figures(jobs, starts, nodes, gpus_per_node):
    """The referee's, which charges a pod that never ran until the end. Gangs are checked too."""
    pods = {job.name: referee.Pod(*job[:5]) for job in jobs}
    began = {start.job.name: start.start_s for start in starts}
    times = Counter(gang for gang, _ in {(j.gang, began.get(j.name)) for j in jobs if j.gang})
    if split := [gang for gang, count in times.items() if count > 1]:
        raise SystemExit(f"The pods of gang {split[0]} did not start at once.")
    waits = [began[j.name] - j.arrival_s for j in jobs if j.gang and j.name in began]
    stuck = {job.gang for job in jobs if job.gang and job.name not in began}
    report = referee.metrics(pods, began, nodes * gpus_per_node)
    return report | {"wait_gang_s": fmean(waits or [0]), "stuck": len(stuck)}


def planned(jobs, mode):
    fleet = fleet_of(GANGS.nodes, GANGS.gpus_per_node, MODEL)
    starts = list(replay(jobs, fleet, mode=MODES[mode]))
    records = [json.loads(line) for line in format_log(starts).splitlines()]
    pods = {job.name: referee.Pod(*job[:5]) for job in jobs}
    if errors := referee.check(pods, records, fleet.nodes, fleet.gpus_per_node)[1]:
        raise SystemExit(f"The referee refuses a log: {errors[0]}")
    return figures(jobs, starts, fleet.nodes, fleet.gpus_per_node)


def best_static(jobs, steps):
    """Searches, with hindsight, for each GPU's layout. All count as one node, for most freedom."""
    gpus, rng = GANGS.nodes * GANGS.gpus_per_node, random.Random(0)
    fleet = fleet_of(1, gpus, MODEL)
    known = dict(zip(LAYOUTS, static_layouts(LAYOUTS, fleet), strict=False))

    def judged(texts):
        starts = list(replay_static(jobs, fleet, [known[text] for text in texts]))
        report = figures(jobs, starts, 1, gpus)
        return (report["unstarted"], report["wait_mean_s"]), report

    best = _by_demand(jobs, known, gpus)
    least, report = judged(best)
    for _ in range(steps):
        trial = best.copy()
        for at in rng.sample(range(gpus), rng.choice((1, 1, 2, 3))):
            trial[at] = rng.choice(LAYOUTS)
        cost, its_report = judged(trial)
        if cost < least:
            best, least, report = trial, cost, its_report
    return report


def _by_demand(jobs, known, gpus):
    """Gives GPU after GPU the layout that relieves the busiest profiles most."""
    load, stock, chosen = Counter(), Counter(), []
    for job in jobs:
        load[job.profile] += job.duration_s

    def strain(text):
        slices = stock + Counter(instance.profile for instance in known[text])
        return sum(n**3 / (slices[profile] + 0.5) ** 2 for profile, n in load.items())

    for _ in range(gpus):
        chosen.append(min(LAYOUTS, key=strain))
        stock.update(instance.profile for instance in known[chosen[-1]])
    return chosen


def waits(args):
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    traces = [generate(GANGS, seed, args.pods) for seed in seeds]
    share = fmean(sum(work(j) for j in jobs if j.gang) / sum(map(work, jobs)) for jobs in traces)
    gangs = sum(len({job.gang for job in jobs if job.gang}) for jobs in traces)
    print(f"Seeds {seeds[0]} to {seeds[-1]}: {gangs} gangs, with {share:.0%} of the work.\n")
    print("| | Mean wait | Of gangs' pods | Slice-weighted | Longest | Gangs that never ran |")
    print("|---|--:|--:|--:|--:|--:|")
    with ProcessPoolExecutor(args.workers) as pool:
        runs = {mode: [pool.submit(planned, jobs, mode) for jobs in traces] for mode in args.modes}
        if args.steps:
            runs["best static"] = [pool.submit(best_static, jobs, args.steps) for jobs in traces]
        for name, futures in runs.items():
            reports = [future.result() for future in futures]
            keys = "wait_mean_s", "wait_gang_s", "wait_slice_weighted_s", "wait_max_s"
            cells = " | ".join(f"{fmean(it[key] for it in reports):.0f} s" for key in keys)
            print(f"| {name} | {cells} | {sum(it['stuck'] for it in reports)} |", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--pods", type=int, default=3000, help="and gangs, in each trace")
    parser.add_argument("--modes", nargs="*", choices=MODES, default=list(MODES))
    parser.add_argument("--steps", type=int, default=300, help="of the search for a static layout")
    parser.add_argument("--workers", type=int, default=2)
    waits(parser.parse_args(argv))


if __name__ == "__main__":
    main()
