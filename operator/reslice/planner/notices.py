"""The Events that a plan calls for."""

from collections.abc import Collection, Iterator

from reslice.kube.events import Notice, Subject
from reslice.model.pods import Pod
from reslice.model.policies import Condition
from reslice.model.text import listed
from reslice.planning.snapshot import Plan, Reason, Snapshot


def notices(snapshot: Snapshot, plan: Plan, unwritten: Collection[str]) -> Iterator[Notice]:
    reserved = {r.uid for node in snapshot.nodes for r in node.spec.reservations}
    for placement in plan.placements:
        if placement.trouble:
            what = f"{listed(placement.slices)} yet: {placement.trouble}"
            message = f"Node {placement.node} has not provided {what}. Its agent is trying again."
            yield Notice(_subject(placement.pod), Reason.CARVE_FAILED, message)
        elif placement.carving and (
            placement.node not in unwritten or placement.pod.uid in reserved
        ):
            message = f"Carving {listed(placement.slices)} of node {placement.node}."
            yield Notice(_subject(placement.pod), "Carving", message, warning=False)
    for waiting in plan.waiting:
        yield Notice(_subject(waiting.pod), waiting.reason, waiting.message)
    for node in snapshot.nodes:
        if problems := plan.problems.get(node.name):
            subject = Subject("Node", None, node.name, node.uid)
            yield Notice(subject, "NodeProblem", listed(problems, 3, "; "))


def geometry_notice(configmap: Subject, condition: Condition) -> Notice:
    warning = condition.reason != "GeometryLoaded"
    return Notice(configmap, condition.reason, condition.message, warning)


def _subject(pod: Pod) -> Subject:
    return Subject("Pod", pod.namespace, pod.name, pod.uid)
