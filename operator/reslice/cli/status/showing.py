"""The overview for people: a picture of each node, or a summary where they are many."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from reslice.cli.inputs.cluster import node_warnings
from reslice.cli.rendering.gangs import WITHOUT_PODS, without_pods
from reslice.cli.rendering.pictures import Note, bar, cut_notes, notes_of
from reslice.cli.rendering.plans import show_notes, show_waiting, time_text
from reslice.cli.rendering.screen import Screen
from reslice.cli.status.document import devices_by_state, document
from reslice.cli.status.facts import NodeFacts, Overview
from reslice.cli.status.usage import Reading, Source, Usage, shared_devices, usage_of
from reslice.model.annotations import State
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Grid, Slice, in_order
from reslice.model.text import counted, listed
from reslice.planning.decisions import devices_text

SHOWN_LINES = 8
MANY_WAITING = 20
"""With more, each reason shows only its commonest cause."""


def show(overview: Overview, readings: Mapping[str, Reading]) -> None:
    if overview.question.as_json:
        now = time_text(overview.cluster.snapshot.now)
        print(json.dumps(document(overview, readings) | {"now": now}))
    else:
        draw(Screen(), overview, readings)


def draw(screen: Screen, overview: Overview, readings: Mapping[str, Reading]) -> None:
    screen.say(_headline(overview), style="bold")
    if overview.is_detailed:
        for facts in overview.nodes:
            _draw_node(screen, facts, usage_of(facts, overview, readings))
    else:
        _summarise(screen, overview)
    placed = [f"{p.pod.key}: {p.devices} of {p.node}" for p in overview.placed]
    _section(screen, "Placed, and not bound yet", placed)
    _section(screen, WITHOUT_PODS, list(without_pods(overview.plan)))
    if waiting := overview.plan.waiting:
        show_waiting(screen, waiting, briefly=len(waiting) > MANY_WAITING)
    show_notes(screen, overview.cluster, overview.plan, overview.plan.waiting, of_nodes=False)
    if not overview.is_detailed:
        screen.heading("`reslice status NODE` draws a node, and -o wide all of them.")


def _headline(overview: Overview) -> str:
    nodes, states = overview.nodes, sum(devices_by_state(overview).values(), Counter[str]())
    gpus = sum(len(facts.node.status.gpus) for facts in nodes)
    troubled = sum(bool(facts.problems) for facts in nodes)
    pending = len(overview.plan.waiting) + len(overview.placed)
    parts = [
        f"{counted(len(nodes), 'node')} with {counted(gpus, 'GPU')}",
        f"{states[State.USED]} of {counted(states.total(), 'device')} in use",
        f"{counted(pending, 'pod')} waiting",
        *[f"{counted(troubled, 'node')} with problems"] * bool(troubled),
    ]
    return ", ".join(parts) + "."


def _section(screen: Screen, title: str, lines: Sequence[str], style: str = "") -> None:
    if lines:
        screen.heading(title)
    for line in screen.first(lines, SHOWN_LINES):
        screen.say(line, 2, style)


def _regime(facts: NodeFacts) -> str:
    if not facts.policy:
        return "no PartitionPolicy"
    return f"policy {facts.policy.name}" + ", dry run" * facts.policy.spec.dry_run


def _draw_node(screen: Screen, facts: NodeFacts, usage: Usage | None) -> None:
    screen.heading(f"{facts.node.name} ({_regime(facts) if facts.node.has_gpus else 'no GPU'})")
    for problem in facts.problems:
        screen.say(f"Problem: {problem}", 2, "red")
    for gpu in facts.node.status.gpus:
        _draw_gpu(screen, facts, gpu)
    for line in _in_flight(facts):
        screen.say(line[0].upper() + line[1:], 2, "cyan")
    if usage and usage.uses:
        _show_usage(screen, usage)


def _draw_gpu(screen: Screen, facts: NodeFacts, gpu: Gpu) -> None:
    status, grid = facts.node.status, gpu.grid or Grid()
    notes, holders = notes_of(facts.node, gpu.index), status.holders.get(gpu.index, {})
    shared = shared_devices(facts.node)
    for instance, note in notes.items():
        if (place := Slice(gpu.index, instance)) in facts.drains:
            note = Note(note.text, "cyan")
        if (tally := shared.get(place)) and status.states[gpu.index][instance] != State.FAULTY:
            unit = f" {tally.resource}" * (instance == WHOLE)
            note = Note(f"{tally.used}/{tally.total}{unit}", note.style)
        notes[instance] = note
    screen.say(f"GPU {gpu.index}: {gpu.model}", 2, "dim")
    if gpu.index not in status.states:
        screen.say("Its layout is not known.", 4)
    elif WHOLE not in notes and grid.flaw(notes):
        screen.say(listed((f"{i}={notes[i].text}" for i in in_order(notes)), 32), 4)
    else:
        screen.draw(bar(grid, notes))
        cut = [i for i in cut_notes(grid, notes) if i in holders]
        if named := [f"{i}: {holders[i]}" for i in cut if Slice(gpu.index, i) not in shared]:
            screen.say(", ".join(named), 4, "dim")


def _in_flight(facts: NodeFacts) -> Iterator[str]:
    for change in facts.changes:
        yield f"changing {str(change).removeprefix(f'{change.node} ')}"
    if facts.drains:
        yield f"draining {devices_text(facts.drains)}"
    for r in facts.reservations:
        if r.is_hold:
            yield f"holding {devices_text(r.slices)} for {r.pod}, until {time_text(r.until)}"
    for victim, pod in facts.evictions:
        yield f"evicting {victim.key} for {pod}" + " (terminating)" * victim.terminating


def _show_usage(screen: Screen, usage: Usage) -> None:
    def mebibytes(count: int | None) -> str:
        return "-" if count is None else f"{count} MiB"

    is_measured = usage.source == Source.AGENT
    estimate = f"Allowances from the pods' requests, and no usage: {usage.cause}"
    screen.say("Usage, as the agent measures it:" if is_measured else estimate, 2)
    rows = [
        (
            use.pod,
            use.container or "(all)",
            "-" if use.gpu is None else str(use.gpu),
            use.resource,
            mebibytes(use.allowance_mib),
            mebibytes(use.memory_mib)
            + " OVER" * ((use.memory_mib or 0) > (use.allowance_mib or 0)),
            "-" if use.utilization is None else f"{use.utilization:.0%}",
        )
        for use in usage.uses
    ]
    titles = "POD", "CONTAINER", "GPU", "RESOURCE", "ALLOWANCE", "MEMORY", "COMPUTE"
    screen.table([row if is_measured else row[:5] for row in (titles, *rows)], 4)


def _summarise(screen: Screen, overview: Overview) -> None:
    nodes = overview.nodes
    _table(screen, ("MODEL", "GPUS", "MIG OFF", "IDLE"), _models(nodes))
    devices = [
        (profile, n[State.USED], n[State.FREE], n.total() - n[State.USED] - n[State.FREE])
        for profile, n in devices_by_state(overview).items()
    ]
    _table(screen, ("PROFILE", "USED", "FREE", "OTHER"), devices)
    shares: dict[str, list[int]] = {}
    for tally in (t for facts in nodes for t in shared_devices(facts.node).values()):
        used, total = shares.get(tally.resource, (0, 0))
        shares[tally.resource] = [used + tally.used, total + tally.total]
    _table(screen, ("SHARES OF", "USED", "TOTAL"), [(k, *n) for k, n in sorted(shares.items())])
    _table(screen, ("UNDER", "NODES"), Counter(map(_regime, nodes)).most_common())
    problems = node_warnings({facts.node.name: facts.problems for facts in nodes})
    _section(screen, "Problems", problems, "red")
    changing = [f"{facts.node.name}: {line}" for facts in nodes for line in _in_flight(facts)]
    _section(screen, "In flight", changing, "cyan")


def _models(nodes: Sequence[NodeFacts]) -> list[tuple[object, ...]]:
    gpus, whole, idle = Counter[str](), Counter[str](), Counter[str]()
    for facts in nodes:
        for gpu in facts.node.status.gpus:
            states = facts.node.status.states.get(gpu.index)
            gpus[gpu.model] += 1
            whole[gpu.model] += WHOLE in (states or ())
            idle[gpu.model] += states is not None and set(states.values()) <= {State.FREE}
    return [(model, count, whole[model], idle[model]) for model, count in gpus.most_common()]


def _table(screen: Screen, titles: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        screen.say("")
        screen.table([titles, *([str(cell) for cell in row] for row in rows)], 0)
