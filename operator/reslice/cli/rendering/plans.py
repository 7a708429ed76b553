"""The parts of a plan that `plan`, `explain` and `status` all show, as JSON and for people."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from reslice.cli.inputs.cluster import ASSUMED_POLICY, Cluster, node_warnings
from reslice.cli.rendering.screen import Screen
from reslice.model.estimates import PRODUCT_LABEL, split_product
from reslice.model.layouts import WHOLE, Slice, in_order
from reslice.model.placer import ShareGrant
from reslice.model.policies import MigMode
from reslice.model.profiles import WHOLE_GPU, resource_of
from reslice.model.reasons import Reason
from reslice.model.records import Json
from reslice.model.text import listed
from reslice.planner.policy_status import table_warnings
from reslice.planner.sharing_status import SharingReview
from reslice.planning.decisions import Change, Eviction, Placement, Waiting, devices_text
from reslice.planning.plan import Plan
from reslice.planning.snapshot import Snapshot

SHOWN_CAUSES = 12
NO_BUDGETS = "No PodDisruptionBudget was read. One may protect the pods that would be evicted."


def narrowed(plan: Plan, snapshot: Snapshot, namespace: str | None) -> Plan:
    """With one namespace's placements, holds and waiting pods. Changes and evictions all stay."""
    if not namespace:
        return plan
    ours = {pod.uid for pod in snapshot.pods if pod.namespace == namespace}
    return replace(
        plan,
        placements=tuple(p for p in plan.placements if p.pod.namespace == namespace),
        holds=tuple(hold for hold in plan.holds if hold.pod.namespace == namespace),
        gangs=tuple(gang for gang in plan.gangs if gang.group.id.namespace == namespace),
        outcomes={uid: it for uid, it in plan.outcomes.items() if uid in ours},
    )


def slice_json(piece: Slice) -> Json:
    return {"gpu": piece.gpu, "profile": piece.instance.profile, "start": piece.instance.start}


def slices_json(slices: Iterable[Slice], grants: Iterable[ShareGrant]) -> list[Json]:
    shares = {p.place: {"resource": resource_of(p.kind), "shares": p.shares} for p in grants}
    return [slice_json(piece) | shares.get(piece, {}) for piece in slices]


def placement_json(placed: Placement) -> Json:
    slices = slices_json(placed.slices, placed.shares)
    return {"pod": placed.pod.key, "node": placed.node, "slices": slices}


def waiting_json(waiting: Waiting) -> Json:
    return {"pod": waiting.pod.key, "reason": waiting.reason, "message": waiting.message}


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


def change_json(change: Change) -> Json:
    return {
        "node": change.node,
        "gpu": change.gpu,
        "create": list(map(str, in_order(change.create))),
        "destroy": list(map(str, in_order(change.destroy))),
    }


def warnings(
    cluster: Cluster, plan: Plan, shown: Sequence[Waiting], of_nodes: bool = True
) -> list[str]:
    """What was assumed or is amiss, with hints for the waiting pods that are `shown`."""
    found = []
    policy = next(iter(cluster.snapshot.policies), None)
    if policy and policy.name == ASSUMED_POLICY:
        found.append("No PartitionPolicy was found, so every GPU node counts as managed.")
        blocked = any(waiting.reason == Reason.MIG_OFF for waiting in shown)
        if blocked and policy.spec.mig_mode == MigMode.KEEP:
            found.append("To see what turning MIG on would give, add --mig-mode Enable.")
        if any(waiting.reason == Reason.MIG_ON for waiting in shown):
            found.append("To see what turning MIG off would give, add --mig-mode Auto.")
    found += _sharing_warnings(cluster.snapshot, plan, shown)
    found += cluster.warnings
    if not cluster.knows_budgets and any(eviction.remaining for eviction in plan.evictions):
        found.append(NO_BUDGETS)
    found += (f"Geometry table, {warning}." for warning in table_warnings(cluster.snapshot))
    return found + node_warnings(plan.problems if of_nodes else {})


def _sharing_warnings(snapshot: Snapshot, plan: Plan, shown: Sequence[Waiting]) -> Iterator[str]:
    """What the status of a policy would say against it. Nodes have warnings of their own."""
    for name, status in sorted(SharingReview().statuses(snapshot, plan).items()):
        ready = next(c for c in status.conditions if c.type == "Ready")
        if ready.status == "False" and ready.reason != "NodeProblem":
            yield f"SharingPolicy {name}: {ready.message}"
    if not snapshot.sharing and any(WHOLE.profile in w.pod.slices for w in shown):
        products = {node.name: node.labels.get(PRODUCT_LABEL, "") for node in snapshot.nodes}
        if single := [name for name, product in products.items() if split_product(product)[1]]:
            yield (
                f"Slices of {listed(single, 3)} go by {WHOLE_GPU} (the single strategy). To keep "
                "that, add a SharingPolicy such as examples/single-strategy.yaml."
            )


def show_notes(
    screen: Screen, cluster: Cluster, plan: Plan, shown: Sequence[Waiting], of_nodes: bool = True
) -> None:
    notes = warnings(cluster, plan, shown, of_nodes)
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


def show_waiting(screen: Screen, waiting: Iterable[Waiting], briefly: bool = False) -> None:
    groups: dict[Reason, dict[str, list[str]]] = {}
    for one in waiting:
        groups.setdefault(one.reason, {}).setdefault(one.message, []).append(one.pod.key)
    tally = Counter({reason: sum(map(len, group.values())) for reason, group in groups.items()})
    screen.heading(f"Waiting: {', '.join(f'{n} {reason}' for reason, n in tally.most_common())}")
    # Each reason gets its share of the lines, so that a rare one is not buried.
    share = 1 if briefly else max(SHOWN_CAUSES // len(groups), 2)
    for reason, _ in tally.most_common():
        causes = list(groups[reason].items())
        if briefly:
            causes.sort(key=lambda cause: -len(cause[1]))
        for message, pods in screen.first(causes, share):
            screen.say(f"{listed(pods, 3)}: {reason}", 2, "yellow")
            screen.say(message, 4)
    screen.say("`reslice explain POD` tells more, node by node.", 2, "dim")
