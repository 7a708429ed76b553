"""The Events that a plan calls for."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from reslice.kube.events import Notice, Subject
from reslice.model.layouts import WHOLE
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import Condition
from reslice.model.reasons import Reason
from reslice.model.text import listed
from reslice.planning.decisions import Plan
from reslice.planning.snapshot import Snapshot


def notices(snapshot: Snapshot, plan: Plan, unwritten: Collection[str]) -> Iterator[Notice]:
    reserved = {r.uid for node in snapshot.nodes for r in node.spec.reservations}
    for placement in plan.placements:
        if placement.trouble:
            what = f"{placement.devices} yet: {placement.trouble}"
            message = f"Node {placement.node} has not provided {what}. Its agent is trying again."
            yield Notice(subject_of(placement.pod), Reason.CARVE_FAILED, message)
        elif placement.carving and (
            placement.node not in unwritten or placement.pod.uid in reserved
        ):
            is_whole = all(piece.instance == WHOLE for piece in placement.slices)
            verb = "Turning MIG off to provide" if is_whole else "Carving"
            message = f"{verb} {placement.devices} of node {placement.node}."
            yield Notice(subject_of(placement.pod), "Carving", message, warning=False)
    for waiting in plan.waiting:
        if waiting.is_ours:
            yield Notice(subject_of(waiting.pod), waiting.reason, waiting.message)
    for node in snapshot.nodes:
        if problems := plan.problems.get(node.name):
            yield _node_notice(node, problems)


class Mishaps:
    """What agents have newly reported. It can be over before a plan has seen it."""

    def __init__(self) -> None:
        self._standing: dict[str, list[str]] = {}
        self._new: dict[str, dict[str, None]] = {}

    def note(self, node: Node) -> None:
        before, causes = self._standing.pop(node.name, []), _reported(node)
        if causes:
            self._standing[node.name] = causes
        if new := [cause for cause in causes if cause not in before]:
            self._new.setdefault(node.name, {}).update(dict.fromkeys(new))

    def take(self) -> Mapping[str, Collection[str]]:
        """By node, since the last call."""
        new, self._new = self._new, {}
        return new


def mishap_notices(
    snapshot: Snapshot, plan: Plan, mishaps: Mapping[str, Collection[str]]
) -> Iterator[Notice]:
    for node in snapshot.nodes:
        if node.name in mishaps and node.name in plan.problems:
            standing = _reported(node)
            over = [f"{cause} (now over)" for cause in mishaps[node.name] if cause not in standing]
            if problems := [*over, *plan.problems[node.name]]:
                yield _node_notice(node, problems)


def _reported(node: Node) -> list[str]:
    status = node.status
    errors = [f"GPU {gpu}: {cause}" for gpu, cause in sorted(status.gpu_errors.items())]
    faults = [f"GPU {fault.gpu}: {fault}" for fault in status.faults]
    return [*filter(None, [status.error]), *errors, *faults]


def _node_notice(node: Node, problems: Sequence[str]) -> Notice:
    subject = Subject("Node", None, node.name, node.uid)
    return Notice(subject, "NodeProblem", listed(problems, 3, "; "))


def geometry_notice(configmap: Subject, condition: Condition) -> Notice:
    warning = condition.reason != "GeometryLoaded"
    return Notice(configmap, condition.reason, condition.message, warning)


def subject_of(pod: Pod) -> Subject:
    return Subject("Pod", pod.namespace, pod.name, pod.uid)
