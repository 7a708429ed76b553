"""Runs the replays of `reslice simulate`, and sets their figures side by side."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from reslice.cli.options import BackendName
from reslice.cli.rendering.screen import new_console
from reslice.model.layouts import Layout
from reslice.model.text import counted, listed, printable
from reslice.model.traces import Job, Trace
from reslice.planning.replay.baselines import replay_static, replay_whole, stand_ins
from reslice.planning.replay.cluster import Start
from reslice.planning.replay.fleet import Fleet
from reslice.planning.replay.objects import KNOWN_DURATIONS, UNORDERED, Mode
from reslice.planning.replay.summary import Summary, summarise
from reslice.planning.replay.timeline import fits_a_node, replay

TITLES = {"reslice": "reslice", "whole_gpus": "Whole GPUs", "static": "Static layout"}


class Run(NamedTuple):
    starts: Sequence[Start]
    summary: Summary


class Comparison(NamedTuple):
    jobs: Sequence[Job]
    fleet: Fleet
    runs: Mapping[str, Run]
    notes: Sequence[str]
    mode: Mode

    @property
    def heading(self) -> str:
        nodes, gpus = counted(self.fleet.nodes, "node"), self.fleet.gpus_per_node
        text = f"{counted(len(self.jobs), 'pod')} on {nodes} with {gpus} x {self.fleet.model}"
        if gangs := {job.gang for job in self.jobs if job.gang}:
            text += f", with {counted(len(gangs), 'gang')}"
        text += ", through DRA" * self.mode.dra
        return text + ", ordered" * self.mode.ordered + ", durations known" * self.knows_durations

    @property
    def knows_durations(self) -> bool:
        return self.mode.stated is KNOWN_DURATIONS.stated


def compare(
    trace: Trace, fleet: Fleet, layouts: Sequence[Layout], mode: Mode = UNORDERED
) -> Comparison:
    jobs = trace.jobs
    replays = {"reslice": replay(jobs, fleet, mode=mode), "whole_gpus": replay_whole(jobs, fleet)}
    if layouts:
        replays["static"] = replay_static(jobs, fleet, layouts)
    runs = {}
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not sys.stderr.isatty()) as progress:
        for key, starting in replays.items():
            starts = list(progress.track(starting, total=len(jobs), description=TITLES[key]))
            runs[key] = Run(starts, summarise(jobs, starts, fleet))
    return Comparison(jobs, fleet, runs, list(_notes(trace, fleet, layouts, runs)), mode)


def _notes(
    trace: Trace, fleet: Fleet, layouts: Sequence[Layout], runs: Mapping[str, Run]
) -> Iterator[str]:
    if not trace.has_counts:
        yield "The trace has no values in a column named count, so each pod asks for one slice."
    if too_large := [printable(job.name, 60) for job in trace.jobs if not fits_a_node(job, fleet)]:
        yield f"No node can hold all the slices of {listed(too_large, 3)}."
    sizes = Counter(job.gang for job in trace.jobs if job.gang)
    for key, run in runs.items():
        started = {start.job.gang for start in run.starts}
        if stuck := [printable(gang, 60) for gang in sizes if gang not in started]:
            yield f"{TITLES[key]}: {counted(len(stuck), 'gang')} never ran ({listed(stuck, 3)})."
    fitting = (job for job in trace.jobs if fits_a_node(job, fleet))
    if wide := sum(job.slices > fleet.gpus_per_node for job in fitting):
        yield f"With whole GPUs, {counted(wide, 'pod')} would need more GPUs than a node has."
    if layouts:
        served_by = stand_ins(trace.jobs, fleet, layouts)
        requests = Counter((j.profile, j.slices) for j in trace.jobs if fits_a_node(j, fleet))
        for (profile, count), pods in sorted(requests.items()):
            if (given := served_by.get((profile, count))) != profile:
                lack = f"no {profile}" if count == 1 else f"no node with {count} x {profile}"
                fate = f"got {given} instead" if given else "never ran"
                yield f"The static layout has {lack}: {counted(pods, 'pod')} {fate}."
    if len({frozenset(start.job for start in run.starts) for run in runs.values()}) > 1:
        yield "Waits leave out pods that never ran, which flatters a column that ran fewer."


def print_json(comparison: Comparison) -> None:
    fleet = comparison.fleet
    report = {
        "cluster": {"nodes": fleet.nodes, "gpus_per_node": fleet.gpus_per_node, "gpu": fleet.model},
        "backend": BackendName.DRA if comparison.mode.dra else BackendName.DEVICE_PLUGIN,
        "ordered": comparison.mode.ordered,
        "known_durations": comparison.knows_durations,
        **{key: asdict(run.summary) for key, run in comparison.runs.items()},
        "notes": comparison.notes,
    }
    print(json.dumps(report, indent=2))


def print_text(comparison: Comparison) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column(overflow="fold")
    for key in comparison.runs:
        table.add_column(TITLES[key], justify="right", overflow="fold")
    summaries = [run.summary for run in comparison.runs.values()]
    table.add_row("Mean wait", *(span(s.wait_mean_s) for s in summaries), style="bold")
    pods = Counter(job.profile for job in comparison.jobs)
    for profile in summaries[0].wait_by_profile_s:
        waits = (span(s.wait_by_profile_s[profile]) for s in summaries)
        table.add_row(f"  {profile} ({counted(pods[profile], 'pod')})", *waits)
    table.add_row("  weighted by compute", *(span(s.wait_slice_weighted_s) for s in summaries))
    table.add_row("95% of pods start within", *(span(s.wait_p95_s) for s in summaries))
    table.add_row("Longest wait", *(span(s.wait_max_s) for s in summaries))
    table.add_row("Utilisation", *(f"{s.utilisation:.0%}" for s in summaries), style="bold")
    if comparison.jobs[-1].arrival_s > comparison.jobs[0].arrival_s:
        shares = (f"{s.utilisation_until_last_arrival:.0%}" for s in summaries)
        table.add_row("  while pods arrive", *shares)
    table.add_row("Last pod ends after", *(span(s.makespan_s) for s in summaries))
    if any(s.unstarted for s in summaries):
        table.add_row("Pods that never ran", *(str(s.unstarted) for s in summaries), style="bold")
    console = new_console()
    console.print(f"{comparison.heading}\n")
    console.print(table)
    if comparison.notes:
        console.print("\n" + "\n".join(comparison.notes), soft_wrap=True)


def span(seconds: float | None) -> str:
    if seconds is None:
        return "never"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
