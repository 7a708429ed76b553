"""Gangs, and work that has no pods yet, as `plan`, `explain` and `status` show them."""

from collections import Counter
from collections.abc import Iterator

from reslice.cli.rendering.plans import placement_json, slice_json
from reslice.model.records import Json
from reslice.model.text import counted, listed
from reslice.planning.decisions import GangOutcome
from reslice.planning.plan import Plan
from reslice.planning.sharing.requests import devices_wanted

WITHOUT_PODS = "Work that has no pods yet"


def gang_json(gang: GangOutcome, plan: Plan) -> Json:
    waiting = plan.explanation.waiting(gang.key)
    return {
        "name": f"{gang.group.id.namespace}/{gang.group.id.name}",
        "kind": gang.group.id.system,
        "size": gang.group.size,
        "pods": [pod.key for pod in gang.pods if not pod.is_expected],
        "expected": gang.expected,
        "state": "Waiting" if waiting else "Placed",
        "reason": waiting and waiting.reason,
        "message": waiting.message if waiting else _places(gang),
        "placements": list(map(placement_json, gang.placements)),
        "holds": [
            {"pod": hold.pod.key, "node": hold.node, "slices": list(map(slice_json, hold.slices))}
            for hold in gang.holds
        ],
    }


def without_pods(plan: Plan) -> Iterator[str]:
    """Yields a line for each gang that is carved ahead for. The others show as their pods."""
    for gang in (gang for gang in plan.gangs if gang.expected):
        told = gang_json(gang, plan)
        state = f"{told['reason']}. " if told["reason"] else ""
        yield f"{gang.group.id}: {state}{told['message']}"


def _places(gang: GangOutcome) -> str:
    total = Counter[str]()
    for placement in gang.placements:
        total.update(placement.pod.slices)
    if not total:
        return "It has room on nodes that another device plugin serves."
    nodes = sorted({placement.node for placement in gang.placements})
    pods = counted(len(gang.placements), "pod")
    return f"It is about to get {devices_wanted(total)} on {listed(nodes, 4)}, for {pods}."
