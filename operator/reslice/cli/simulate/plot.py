"""The picture that `reslice simulate --plot` draws."""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from reslice.cli.simulate.report import TITLES, Comparison, span
from reslice.planning.replay.summary import compute_of, total_compute

_COLOURS = {"reslice": "#0072b2", "whole_gpus": "#d55e00", "static": "#999999"}


def draw(comparison: Comparison) -> Figure:
    figure = Figure(figsize=(12, 6.5), dpi=120, layout="constrained")
    axes = figure.subplot_mosaic("AB;AC", width_ratios=(2, 3))
    _waits(axes["A"], comparison)
    _history(axes["B"], axes["C"], comparison)
    for panel in axes.values():
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(comparison.heading)
    figure.legend(
        *axes["A"].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure


def _waits(panel: Axes, comparison: Comparison) -> None:
    profiles = list(comparison.runs["reslice"].summary.wait_by_profile_s)
    height = 0.8 / len(comparison.runs)
    for position, (key, run) in enumerate(comparison.runs.items()):
        waits = list(run.summary.wait_by_profile_s.values())
        bars = panel.barh(
            [row - 0.4 + (position + 0.5) * height for row in range(len(profiles))],
            [wait or 0 for wait in waits],
            height,
            color=_COLOURS[key],
            label=_label(key, run.summary.unstarted),
        )
        panel.bar_label(bars, [span(wait) for wait in waits], padding=3, fontsize=8)
    panel.set_yticks(range(len(profiles)), profiles)
    panel.invert_yaxis()
    panel.margins(x=0.2)
    panel.set(title="Mean wait", xticks=[])
    panel.set_xlim(left=0)
    panel.spines["bottom"].set_visible(False)


def _label(key: str, unstarted: int) -> str:
    return f"{TITLES[key]} ({unstarted} never ran)" if unstarted else TITLES[key]


def _history(used: Axes, queue: Axes, comparison: Comparison) -> None:
    first, total = comparison.jobs[0].arrival_s, total_compute(comparison.fleet)
    longest = max(run.summary.makespan_s or 0 for run in comparison.runs.values())
    unit, seconds = ("Hours", 3600) if longest >= 7200 else ("Minutes", 60)

    def trace(panel: Axes, key: str, spans: Iterable[tuple[float, float, int]]) -> None:
        steps = Counter({first: 0})
        for begin, end, amount in spans:
            steps[begin] += amount
            steps[end] -= amount
        times = sorted(steps)
        levels = list(accumulate(steps[at] for at in times))
        elapsed = [(at - first) / seconds for at in times]
        panel.step(elapsed, levels, where="post", color=_COLOURS[key], linewidth=1)

    for key, run in reversed(list(comparison.runs.items())):
        trace(used, key, ((s.start_s, s.end_s, compute_of(s.job)) for s in run.starts))
        trace(queue, key, ((s.job.arrival_s, s.start_s, 1) for s in run.starts))
    used.set(title="Compute in use", ylim=(0, total * 1.03), yticks=[0, total / 2, total])
    used.yaxis.set_major_formatter(PercentFormatter(total, decimals=0))
    queue.sharex(used)
    queue.set(title="Waiting pods", xlabel=f"{unit} since the first arrival")
    queue.set_ylim(0, max(queue.get_ylim()[1], 1))
    queue.yaxis.set_major_locator(MaxNLocator(integer=True))
