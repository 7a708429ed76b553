"""What `reslice explain` says of a Workload or a PodGroup."""

import json

from reslice.cli.errors import InputError
from reslice.cli.inputs.cluster import Cluster
from reslice.cli.rendering.gangs import gang_json
from reslice.cli.rendering.plans import show_notes, warnings
from reslice.cli.rendering.screen import Screen
from reslice.model.neighbours import Neighbours, PodGroup
from reslice.model.reasons import Reason
from reslice.model.records import Json
from reslice.model.text import listed
from reslice.planning.plan import Plan


def find_group(cluster: Cluster, namespace: str | None, name: str) -> PodGroup | None:
    snapshot = cluster.snapshot
    groups = Neighbours(snapshot.neighbours, snapshot.now).groups.values()
    found = [it for it in groups if it.id.name == name and namespace in (None, it.id.namespace)]
    if len({group.id.namespace for group in found}) > 1:
        raise InputError(f"several groups have that name: {listed(it.id for it in found)}; add -n")
    return next(iter(found), None)


def explain_group(group: PodGroup, cluster: Cluster, plan: Plan, as_json: bool) -> None:
    gang = next((gang for gang in plan.gangs if gang.group.id == group.id), None)
    told = gang_json(gang, plan) if gang else _without_gang(group)
    if as_json:
        notes = {"estimated": cluster.estimated, "warnings": warnings(cluster, plan, ())}
        print(json.dumps(told | notes))
        return
    screen, state = Screen(), ", ".join(filter(None, (told["state"], told["reason"])))
    screen.say(f"{group.id}: {state}", style="bold")
    screen.say(told["message"], 2)
    show_notes(screen, cluster, plan, ())


def _without_gang(group: PodGroup) -> Json:
    told: Json = {"name": f"{group.id.namespace}/{group.id.name}", "kind": group.id.system}
    told |= {"size": group.size, "pods": [], "expected": 0, "placements": [], "holds": []}
    if group.refusal:
        message = f"Nothing is carved for it: {group.refusal}."
        return told | {"state": "Waiting", "reason": Reason.NOT_ADMITTED, "message": message}
    message = "It needs no devices for several pods at once. Any pod that waits is planned alone."
    return told | {"state": "NoGang", "reason": None, "message": message}
