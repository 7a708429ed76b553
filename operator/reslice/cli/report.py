"""A plan, as JSON and for people."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from reslice.cli.inventory import ASSUMED_POLICY, Cluster, node_warnings
from reslice.cli.pictures import Note, bar, notes_of
from reslice.cli.screen import Screen
from reslice.model.layouts import WHOLE, Grid, Slice, in_order
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import MigMode
from reslice.model.profiles import WHOLE_GPU, resource_of
from reslice.model.reasons import Reason
from reslice.model.records import Json
from reslice.model.text import counted, listed, printable
from reslice.planning.conditions import table_warnings
from reslice.planning.decisions import Change, Eviction, Plan, Verdict, Waiting, devices_text
from reslice.planning.estimates import PRODUCT_LABEL, split_product
from reslice.planning.sharing_status import SharingReview
from reslice.planning.snapshot import Snapshot
from reslice.planning.stock import Portion

SHOWN_GPUS = 16
SHOWN_LINES = 24
SHOWN_CAUSES = 12
NO_BUDGETS = "No PodDisruptionBudget was read. One may protect the pods that would be evicted."


@dataclass(frozen=True)
class _OfNamespace:
    whole: Plan
    namespace: str

    def waiting(self) -> Iterable[Waiting]:
        return (w for w in self.whole.waiting if w.pod.namespace == self.namespace)

    def verdicts(self, pod: Pod) -> list[Verdict]:
        return self.whole.verdicts(pod)

    def advice(self, pod: Pod) -> Eviction | None:
        return self.whole.advice(pod)


def narrowed(plan: Plan, namespace: str | None) -> Plan:
    """With one namespace's placements, holds and waiting pods. Changes and evictions all stay."""
    if not namespace:
        return plan
    return replace(
        plan,
        placements=tuple(p for p in plan.placements if p.pod.namespace == namespace),
        holds=tuple(hold for hold in plan.holds if hold.pod.namespace == namespace),
        explainer=_OfNamespace(plan, namespace),
    )


def slice_json(piece: Slice) -> Json:
    return {"gpu": piece.gpu, "profile": piece.instance.profile, "start": piece.instance.start}


def slices_json(slices: Iterable[Slice], portions: Iterable[Portion]) -> list[Json]:
    shares = {p.place: {"resource": resource_of(p.kind), "shares": p.shares} for p in portions}
    return [slice_json(piece) | shares.get(piece, {}) for piece in slices]


def victims_json(eviction: Eviction) -> list[Json]:
    return [
        {
            "pod": victim.pod.key,
            "for": eviction.pod.key,
            "node": eviction.node,
            "slices": list(map(slice_json, victim.slices)),
            "moved": victim.moved,
        }
        for victim in eviction.remaining
    ]


def victim_lines(eviction: Eviction) -> list[str]:
    return [
        f"{victim.pod.key} from {devices_text(victim.slices)} of {eviction.node} "
        + (
            "(movable; its replacement has a place)"
            if victim.moved
            else f"(priority {victim.pod.priority})"
        )
        for victim in eviction.remaining
    ]


def time_text(seconds: float) -> str:
    return datetime.fromtimestamp(min(seconds, 2**37), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def plan_json(cluster: Cluster, plan: Plan) -> Json:
    return {
        "placements": [
            {"pod": p.pod.key, "node": p.node, "slices": slices_json(p.slices, p.shares)}
            for p in plan.placements
        ],
        "waiting": [
            {"pod": w.pod.key, "reason": w.reason, "message": w.message} for w in plan.waiting
        ],
        "changes": [
            *map(change_json, plan.changes),
            *(change_json(change) | {"dryRun": True} for change in plan.rehearsed),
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
        "estimated": cluster.estimated,
        "warnings": warnings(cluster, plan),
        "now": time_text(cluster.snapshot.now),
    }


def change_json(change: Change) -> Json:
    return {
        "node": change.node,
        "gpu": change.gpu,
        "create": list(map(str, in_order(change.create))),
        "destroy": list(map(str, in_order(change.destroy))),
    }


def warnings(cluster: Cluster, plan: Plan, of_nodes: bool = True) -> list[str]:
    found = []
    policy = next(iter(cluster.snapshot.policies), None)
    if policy and policy.name == ASSUMED_POLICY:
        found.append("No PartitionPolicy was found, so every GPU node counts as managed.")
        blocked = any(waiting.reason == Reason.MIG_OFF for waiting in plan.waiting)
        if blocked and policy.spec.mig_mode == MigMode.KEEP:
            found.append("To see what turning MIG on would give, add --mig-mode Enable.")
        if any(waiting.reason == Reason.MIG_ON for waiting in plan.waiting):
            found.append("To see what turning MIG off would give, add --mig-mode Auto.")
    found += _sharing_warnings(cluster.snapshot, plan)
    found += cluster.warnings
    if not cluster.knows_budgets and any(eviction.remaining for eviction in plan.evictions):
        found.append(NO_BUDGETS)
    found += (f"Geometry table, {warning}." for warning in table_warnings(cluster.snapshot))
    return found + node_warnings(plan.problems if of_nodes else {})


def _sharing_warnings(snapshot: Snapshot, plan: Plan) -> Iterator[str]:
    """What the status of a policy would say against it. Nodes have warnings of their own."""
    for name, status in sorted(SharingReview().statuses(snapshot, plan).items()):
        ready = next(c for c in status.conditions if c.type == "Ready")
        if ready.status == "False" and ready.reason != "NodeProblem":
            yield f"SharingPolicy {name}: {ready.message}"
    if not snapshot.sharing and any(WHOLE.profile in w.pod.slices for w in plan.waiting):
        products = {node.name: node.labels.get(PRODUCT_LABEL, "") for node in snapshot.nodes}
        if single := [name for name, product in products.items() if split_product(product)[1]]:
            yield (
                f"Slices of {listed(single, 3)} go by {WHOLE_GPU} (the single strategy). To keep "
                "that, add a SharingPolicy such as examples/single-strategy.yaml."
            )


def show_notes(screen: Screen, cluster: Cluster, plan: Plan, of_nodes: bool = True) -> None:
    notes = warnings(cluster, plan, of_nodes)
    if cluster.estimated:
        notes.insert(
            0,
            f"This is an estimate: reslice has never run on {listed(cluster.estimated, 3)}, so "
            "the layouts there are inferred from allocatable and bound pods.",
        )
    if notes:
        screen.heading("Notes")
    for note in screen.first(notes, SHOWN_CAUSES):
        screen.say(note, 2, "yellow")


def show_plan(cluster: Cluster, plan: Plan) -> None:
    screen = Screen()
    screen.say(_summary(cluster, plan), style="bold")
    _show_changes(screen, cluster, plan)
    if plan.placements:
        screen.heading("Placements")
    for placed in screen.first(plan.placements, SHOWN_LINES):
        how = "" if placed.carving else " (exists)"
        screen.say(f"{placed.pod.key}: {placed.devices} of {placed.node}{how}", 2)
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
    show_notes(screen, cluster, plan)


def _summary(cluster: Cluster, plan: Plan) -> str:
    changing = len(plan.changes) + len(plan.rehearsed)
    gpus = f"{counted(changing, 'GPU')} would change" if changing else "Nothing would change"
    if plan.rehearsed:
        gpus += f" ({len(plan.rehearsed)} only in a dry run)"
    if victims := sum(len(eviction.remaining) for eviction in plan.evictions):
        gpus = f"{counted(victims, 'pod')} would be evicted" + f", and {gpus}" * bool(changing)
    pods = len(plan.placements) + len(plan.waiting)
    served = f"{len(plan.placements)} of {counted(pods, 'waiting pod')} would be served"
    prefix = "Estimate: " if cluster.estimated else ""
    return f"{prefix}{gpus}. {served if pods else 'No pod waits for a slice'}."


def _show_changes(screen: Screen, cluster: Cluster, plan: Plan) -> None:
    nodes = {node.name: node for node in cluster.snapshot.nodes}
    names: dict[tuple[str, Slice], list[str]] = {}
    for placed in plan.placements:
        for piece in placed.slices:
            names.setdefault((placed.node, piece), []).append(placed.pod.name)
    takers = {place: counted(len(n), "pod") if n[1:] else n[0] for place, n in names.items()}
    changes = [(c, False) for c in plan.changes] + [(c, True) for c in plan.rehearsed]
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


def show_waiting(screen: Screen, waiting: Iterable[Waiting]) -> None:
    groups: dict[Reason, dict[str, list[str]]] = {}
    for one in waiting:
        groups.setdefault(one.reason, {}).setdefault(one.message, []).append(one.pod.key)
    tally = Counter({reason: sum(map(len, group.values())) for reason, group in groups.items()})
    screen.heading(f"Waiting: {', '.join(f'{n} {reason}' for reason, n in tally.most_common())}")
    # Each reason gets its share of the lines, so that a rare one is not buried.
    share = max(SHOWN_CAUSES // len(groups), 2)
    for reason, _ in tally.most_common():
        for message, pods in screen.first(list(groups[reason].items()), share):
            screen.say(f"{listed(pods, 3)}: {reason}", 2, "yellow")
            screen.say(message, 4)
    screen.say("`reslice explain POD` tells more, node by node.", 2, "dim")
