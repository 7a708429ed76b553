"""A plan, as JSON and for people."""

from collections.abc import Mapping

from reslice.cli.inputs.cluster import Cluster
from reslice.cli.rendering.gangs import WITHOUT_PODS, gang_json, without_pods
from reslice.cli.rendering.pictures import Note, bar, notes_of
from reslice.cli.rendering.plans import (
    change_json,
    placement_json,
    show_notes,
    show_waiting,
    slice_json,
    time_text,
    victim_lines,
    victims_json,
    waiting_json,
    warnings,
)
from reslice.cli.rendering.screen import Screen
from reslice.model.layouts import WHOLE, Grid, Slice
from reslice.model.nodes import Node
from reslice.model.records import Json
from reslice.model.text import counted, printable
from reslice.planning.decisions import Change, devices_text
from reslice.planning.plan import Plan

SHOWN_GPUS = 16
SHOWN_LINES = 24


def plan_json(cluster: Cluster, plan: Plan) -> Json:
    return {
        "placements": list(map(placement_json, plan.placements)),
        "waiting": list(map(waiting_json, plan.waiting)),
        "changes": [
            *map(change_json, plan.changes),
            *(change_json(change) | {"dryRun": True} for change in plan.dry_run_changes),
        ],
        "evictions": [entry for eviction in plan.evictions for entry in victims_json(eviction)],
        "holds": [
            {
                "pod": hold.pod.key,
                "node": hold.node,
                "slices": list(map(slice_json, hold.slices)),
                "until": time_text(hold.until),
            }
            for hold in plan.holds
        ],
        "gangs": [gang_json(gang, plan) for gang in plan.gangs],
        "estimated": cluster.estimated,
        "warnings": warnings(cluster, plan, plan.waiting),
        "now": time_text(cluster.snapshot.now),
    }


def show_plan(cluster: Cluster, plan: Plan) -> None:
    screen = Screen()
    screen.say(_summary(cluster, plan), style="bold")
    _show_changes(screen, cluster, plan)
    if plan.placements:
        screen.heading("Placements")
    for placed in screen.first(plan.placements, SHOWN_LINES):
        how = "" if placed.carving else " (exists)"
        screen.say(f"{placed.pod.key}: {placed.devices} of {placed.node}{how}", 2)
    if lines := list(without_pods(plan)):
        screen.heading(WITHOUT_PODS)
    for line in screen.first(lines, SHOWN_LINES):
        screen.say(line, 2)
    evicted = [f"{line}, for {e.pod.key}" for e in plan.evictions for line in victim_lines(e)]
    if evicted:
        screen.heading("Evictions")
    for line in screen.first(evicted, SHOWN_LINES):
        screen.say(line, 2, "red")
    if plan.holds:
        screen.heading("Space held until the pods in it end")
    for hold in screen.first(plan.holds, SHOWN_LINES):
        until = time_text(hold.until)
        screen.say(f"{hold.pod.key}: {devices_text(hold.slices)} of {hold.node}, until {until}", 2)
    if plan.waiting:
        show_waiting(screen, plan.waiting)
    show_notes(screen, cluster, plan, plan.waiting)


def _summary(cluster: Cluster, plan: Plan) -> str:
    changing = len(plan.changes) + len(plan.dry_run_changes)
    gpus = f"{counted(changing, 'GPU')} would change" if changing else "Nothing would change"
    if plan.dry_run_changes:
        gpus += f" ({len(plan.dry_run_changes)} only in a dry run)"
    if victims := sum(len(eviction.remaining) for eviction in plan.evictions):
        gpus = f"{counted(victims, 'pod')} would be evicted" + f", and {gpus}" * bool(changing)
    pods = len(plan.placements) + len(plan.waiting)
    served = f"{len(plan.placements)} of {counted(pods, 'waiting pod')} would be served"
    prefix = "Estimate: " if cluster.estimated else ""
    summary = f"{prefix}{gpus}. {served if pods else 'No pod waits for a slice'}."
    if ahead := [bool(gang.placements) for gang in plan.gangs if gang.expected]:
        summary += f" {sum(ahead)} of {counted(len(ahead), 'group')} without pods would be served."
    return summary


def _show_changes(screen: Screen, cluster: Cluster, plan: Plan) -> None:
    nodes = {node.name: node for node in cluster.snapshot.nodes}
    names: dict[tuple[str, Slice], list[str]] = {}
    expected = (it for gang in plan.gangs for it in gang.placements if it.pod.is_expected)
    for placed in (*plan.placements, *expected):
        for piece in placed.slices:
            names.setdefault((placed.node, piece), []).append(placed.pod.name)
    takers = {place: counted(len(n), "pod") if n[1:] else n[0] for place, n in names.items()}
    changes = [(c, False) for c in plan.changes] + [(c, True) for c in plan.dry_run_changes]
    for change, dry_run in screen.first(changes, SHOWN_GPUS):
        node = nodes[change.node]
        gpu = next(gpu for gpu in node.status.gpus if gpu.index == change.gpu)
        marks = [gpu.model]
        marks += ["estimated"] * (node.name in cluster.estimated) + ["dry run"] * dry_run
        screen.heading(f"{change} ({', '.join(marks)})")
        _draw_change(screen, node, gpu.grid or Grid(), change, takers)


def _draw_change(
    screen: Screen, node: Node, grid: Grid, change: Change, takers: Mapping[tuple[str, Slice], str]
) -> None:
    before = notes_of(node, change.gpu)
    after = {i: note for i, note in before.items() if i not in change.destroy}
    after |= dict.fromkeys(change.create, Note("new", "cyan"))
    for instance in after:
        if taker := takers.get((node.name, Slice(change.gpu, instance))):
            after[instance] = Note(printable(taker), "bold cyan")
    before |= {i: Note(before[i].text, "red") for i in change.destroy - {WHOLE}}
    screen.draw([*bar(grid, before, "before "), *bar(grid, after, "after  ")])
