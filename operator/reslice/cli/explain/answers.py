"""What `reslice explain` says of one pod."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from reslice.cli.errors import InputError
from reslice.cli.inputs.cluster import Cluster
from reslice.cli.inputs.pod_status import problem_in
from reslice.cli.rendering.gangs import gang_json
from reslice.cli.rendering.plans import (
    NO_BUDGETS,
    show_notes,
    slice_json,
    slices_json,
    time_text,
    victim_lines,
    victims_json,
    warnings,
)
from reslice.cli.rendering.screen import Screen
from reslice.model.layouts import Slice, in_order
from reslice.model.placer import ShareGrant
from reslice.model.pods import Pod
from reslice.model.policies import EvictionMode
from reslice.model.reasons import Reason
from reslice.model.records import Json
from reslice.model.text import counted, listed, quoted
from reslice.planning.decisions import Eviction, Placement, Verdict, Waiting, devices_text
from reslice.planning.plan import Plan
from reslice.planning.sharing.requests import wanted_by

SHOWN_PER_REASON = 5


@dataclass(frozen=True, slots=True)
class Answer:
    pod: Pod
    state: str
    message: str
    node: str | None = None
    slices: Sequence[Slice] = ()
    reason: Reason | None = None
    verdicts: Sequence[Verdict] = ()
    shares: Sequence[ShareGrant] = ()
    eviction: Eviction | None = None
    advice: Eviction | None = None
    """What would let it run, where nothing is being evicted for it."""


def find_pod(pods: Collection[Pod], namespace: str | None, name: str, usual: str | None) -> Pod:
    """Where several namespaces have the name, the one in `usual` is meant."""
    named = [pod for pod in pods if pod.name == name]
    found = [pod for pod in named if namespace in (None, pod.namespace)]
    if len(found) > 1:
        found = [pod for pod in found if pod.namespace == usual] or found
    if len(found) > 1:
        raise InputError(f"several pods have that name: {listed(p.key for p in found)}; add -n")
    if found:
        return found[0]
    waiting = {pod.name: pod for pod in pods if pod.is_pending or pod.has_other_gate}
    near = named or [waiting[other] for other in difflib.get_close_matches(name, waiting)]
    hint = f"; did you mean {listed((pod.key for pod in near), 3, ' or ')}?" if near else ""
    where = f" in namespace {quoted(namespace)}" if namespace else ""
    raise InputError(f"there is no pod {quoted(name)}{where}{hint}")


def answer_for(pod: Pod, cluster: Cluster, plan: Plan) -> Answer:
    if refusal := cluster.refusals.get(pod.key):
        return Answer(pod, "Refused", f"The webhook would refuse it: {refusal}.")
    if pod.finished:
        return Answer(pod, "Finished", _ending(pod, cluster), pod.node)
    if pod.terminating:
        return Answer(pod, "Terminating", "It is being deleted.", pod.node)
    if pod.placeholder:
        message = "It is a placeholder, which keeps pods off slices that are about to be removed."
        return Answer(pod, "Placeholder", message, pod.node)
    if pod.node:
        return _bound(pod, pod.node, cluster)
    return _pending(pod, cluster, plan)


def _pending(pod: Pod, cluster: Cluster, plan: Plan) -> Answer:
    waiting = plan.explanation.waiting(pod.uid)
    if waiting and waiting.reason in (Reason.NOT_TRANSLATED, Reason.TOO_COMPLEX):
        return Answer(pod, "Waiting", waiting.message, reason=waiting.reason)
    shared = {policy.spec.resource_name for policy in cluster.snapshot.sharing}
    is_ours = pod.uid in plan.outcomes or wanted_by(pod, shared)
    if pod.resource_claims and not (is_ours or pod.has_other_gate):
        message = (
            "Nothing is carved for its ResourceClaims. They are missing, allocated already, "
            "planned for with another pod or for another driver, or no node is served through DRA."
        )
        return Answer(pod, "NoSlices", message)
    if not (is_ours or pod.resource_claims):
        asked = sorted(name for name in pod.requests if "/" in name)
        only = f", only for {listed(asked)}" if asked else ""
        message = f"It asks for no slice, GPU or share{only}, so it is left to the scheduler."
        return Answer(pod, "NoSlices", message)
    if pod.has_other_gate:
        message = "It has scheduling gates. Nothing is carved for it until they are removed."
        groups = {membership.group for membership in pod.groups}
        if gang := next((it for it in plan.gangs if it.expected and it.group.id in groups), None):
            told = gang_json(gang, plan)["message"]
            message = f"It has scheduling gates, and is planned for as {gang.group.id}. {told}"
        return Answer(pod, "Gated", message)
    if placed := next((p for p in plan.placements if p.pod.key == pod.key), None):
        return _placed(placed, plan)
    if waiting is None:
        return Answer(pod, "Waiting", "The scheduler has not looked at it yet.")
    return Answer(
        pod,
        "Waiting",
        waiting.message,
        reason=waiting.reason,
        verdicts=plan.explanation.verdicts(pod.uid),
        eviction=next((e for e in plan.evictions if e.pod.key == pod.key), None),
        advice=plan.explanation.advice(pod.uid),
    )


def _ending(pod: Pod, cluster: Cluster) -> str:
    status = cluster.statuses[pod.key]
    if status.get("phase") != "Failed":
        return "It has finished, and needs no slice."
    cause = problem_in(status) or "its status does not say why"
    return f"It has failed, and will not be started again: {cause}."


def _bound(pod: Pod, name: str, cluster: Cluster) -> Answer:
    slices = [
        Slice(gpu, instance)
        for node in cluster.snapshot.nodes
        if node.name == name
        for gpu, holders in sorted(node.status.holders.items())
        for instance in in_order(holders)
        if holders[instance] == pod.key
    ]
    if slices:
        message = f"It does not wait: it holds {devices_text(slices)} of node {name}."
    elif pod.admitted:
        message = f"It does not wait: it is on node {name}."
    else:
        message = f"It is bound to node {name}, whose kubelet has yet to admit it."
    has_devices = pod.resource_claims or any("/" in resource for resource in pod.requests)
    if has_devices and (problem := problem_in(cluster.statuses[pod.key])):
        message += f" But {problem}."
    return Answer(pod, "Bound", message, name, slices)


def _placed(placed: Placement, plan: Plan) -> Answer:
    gpus = {piece.gpu for piece in placed.slices}
    steps = [c for c in plan.changes if c.node == placed.node and c.gpu in gpus and placed.carving]
    how = f"First, on {listed(steps, 4, '. On ')}." if steps else "Nothing has to be carved."
    message = f"It is about to get {placed.devices} of node {placed.node}. {how}"
    return Answer(placed.pod, "Placed", message, placed.node, placed.slices, shares=placed.shares)


def answer_json(answer: Answer, cluster: Cluster, plan: Plan) -> Json:
    return {
        "pod": answer.pod.key,
        "state": answer.state,
        "reason": answer.reason,
        "message": answer.message,
        "node": answer.node,
        "slices": slices_json(answer.slices, answer.shares),
        "nodes": [
            {
                "node": verdict.node,
                "reason": verdict.reason,
                "message": verdict.text,
                "blockers": [slice_json(piece) | {"pod": pod} for piece, pod in verdict.blockers],
                "remedy": verdict.remedy,
            }
            for verdict in answer.verdicts
        ],
        "evictions": victims_json(answer.eviction) if answer.eviction else [],
        "advice": answer.advice and _advice_json(answer.advice),
        "estimated": cluster.estimated,
        "warnings": warnings(_with_advice(cluster, answer, plan), plan, _shown(answer, plan)),
    }


def _advice_json(advice: Eviction) -> Json:
    return {
        "eviction": _mode_for(advice),
        "node": advice.node,
        "slices": list(map(slice_json, advice.slices)),
        "evictions": victims_json(advice),
    }


def _mode_for(advice: Eviction) -> EvictionMode:
    moves = any(victim.moved for victim in advice.victims)
    return EvictionMode.DEFRAGMENT if moves else EvictionMode.PREEMPT


def _shown(answer: Answer, plan: Plan) -> list[Waiting]:
    """Only this pod: to word the reasons of a whole backlog takes long."""
    waiting = plan.explanation.waiting(answer.pod.uid) if answer.reason else None
    return [waiting] if waiting else []


def _with_advice(cluster: Cluster, answer: Answer, plan: Plan) -> Cluster:
    if not answer.advice or cluster.knows_budgets or any(e.remaining for e in plan.evictions):
        return cluster
    return replace(cluster, warnings=(*cluster.warnings, NO_BUDGETS))


def show_answer(answer: Answer, cluster: Cluster, plan: Plan) -> None:
    screen = Screen()
    state = f"{answer.state}, {answer.reason}" if answer.reason else answer.state
    screen.say(f"{answer.pod.key}: {state}", style="bold")
    screen.say(answer.message, 2)
    for hold in plan.holds:
        if hold.pod.key == answer.pod.key:
            until = time_text(hold.until)
            screen.say(
                f"{devices_text(hold.slices)} of {hold.node} is held for it until {until}.", 2
            )
    if answer.eviction and answer.eviction.remaining:
        screen.heading("Evictions")
        _show_victims(screen, answer.eviction)
    if advice := answer.advice:
        screen.heading(f"Advice: evicting {counted(len(advice.remaining), 'pod')} would make room")
        _show_victims(screen, advice)
        place = f"{devices_text(advice.slices)} of {advice.node}"
        mode = f"A policy with `eviction: {_mode_for(advice)}` does this"
        screen.say(f"It would get {place}. {mode}, at a limited rate.", 2, "green")
    # Nodes that would be told the same share one entry.
    groups: dict[Reason, dict[object, list[Verdict]]] = {}
    for verdict in answer.verdicts:
        same = (verdict.text, verdict.blockers, verdict.remedy)
        groups.setdefault(verdict.reason, {}).setdefault(same, []).append(verdict)
    for reason, group in groups.items():
        screen.heading(f"{reason}: {counted(sum(map(len, group.values())), 'node')}")
        for alike in screen.first(list(group.values()), SHOWN_PER_REASON):
            _show_verdicts(screen, alike)
    if answer.node or answer.reason:
        show_notes(screen, _with_advice(cluster, answer, plan), plan, _shown(answer, plan))


def _show_victims(screen: Screen, eviction: Eviction) -> None:
    for line in screen.first(victim_lines(eviction), 16):
        screen.say(line, 2)


def _show_verdicts(screen: Screen, alike: Sequence[Verdict]) -> None:
    verdict = alike[0]
    names = listed((v.node for v in alike), 4)
    screen.say(f"{'Each of ' * (len(alike) > 1)}{names} {verdict.text}.", 2)
    for piece, holder in screen.first(verdict.blockers, 8, indent=4):
        who = f"pod {holder}" if holder else "holder unknown"
        screen.say(f"In the way: {devices_text([piece])}, {who}", 4)
    if verdict.remedy:
        screen.say(f"Remedy: {verdict.remedy}", 4, "green")
