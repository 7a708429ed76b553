"""What the planner's Events say. Nothing here does I/O."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from reslice.kube.events import Notice, Subject
from reslice.model.layouts import WHOLE
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import Condition
from reslice.model.reasons import Reason
from reslice.model.text import listed
from reslice.planner.policy_status import LEFT_OUT, PLANNING_FAILED
from reslice.planner.quarantine import LeftOut
from reslice.planning.decisions import Placement
from reslice.planning.plan import Plan
from reslice.planning.snapshot import Snapshot

CARVING = "Carving"
REASON_UNKNOWN = "ReasonUnknown"

_log = logging.getLogger(__name__)


class PodNotices:
    """What one plan has to say to each pending pod. `unwritten` are the nodes that lack its spec.

    A fault in working out one pod's reason costs only that pod's reason.
    """

    def __init__(self, snapshot: Snapshot, plan: Plan, unwritten: Collection[str]) -> None:
        self._snapshot = snapshot
        self._plan = plan
        self._unwritten = unwritten
        self._has_logged = False

    def of(self, pod: Pod) -> Notice | None:
        try:
            if isinstance(placement := self._plan.outcomes.get(pod.uid), Placement):
                return self._of_placement(placement)
            waiting = self._plan.explanation.waiting(pod.uid)
        except Exception as error:
            self._log_failure(pod)
            message = (
                "It has no place yet, and is still planned for. Working out why has failed "
                f"({type(error).__name__}). That is a bug in reslice; see the planner's log."
            )
            return Notice(subject_of(pod), REASON_UNKNOWN, message)
        if waiting and waiting.is_ours:
            return Notice(subject_of(pod), waiting.reason, waiting.message)
        return None

    def reason_of(self, pod: Pod) -> str | None:
        """The reason in `of(pod)`. Pods that are alike share the work of finding it."""
        try:
            if isinstance(placement := self._plan.outcomes.get(pod.uid), Placement):
                return self._reason_of_placement(placement)
            waiting = self._plan.explanation.waiting(pod.uid)
            return waiting.reason if waiting and waiting.is_ours else None
        except Exception:
            self._log_failure(pod)
            return REASON_UNKNOWN

    def places(self, pod: Pod) -> bool:
        return isinstance(self._plan.outcomes.get(pod.uid), Placement)

    def of_new_carves(self) -> Iterator[tuple[Pod, Notice]]:
        """For the placements on nodes whose spec this plan changes."""
        specs = self._plan.specs
        for placement in self._plan.placements if specs else ():
            if placement.node in specs and (notice := self._of_placement(placement)):
                yield placement.pod, notice

    @cached_property
    def _reserved_before(self) -> set[str]:
        nodes = (node for node in self._snapshot.nodes if node.name in self._unwritten)
        return {reservation.uid for node in nodes for reservation in node.spec.reservations}

    def _reason_of_placement(self, placement: Placement) -> str | None:
        if placement.trouble:
            return Reason.CARVE_FAILED
        if placement.node in self._unwritten and placement.pod.uid not in self._reserved_before:
            return None
        return CARVING if placement.carving else None

    def _of_placement(self, placement: Placement) -> Notice | None:
        subject, node = subject_of(placement.pod), placement.node
        if not (reason := self._reason_of_placement(placement)):
            return None
        if placement.trouble:
            what = f"{placement.devices} yet: {placement.trouble}"
            message = f"Node {node} has not provided {what}. Its agent is trying again."
            return Notice(subject, reason, message)
        is_whole = all(piece.instance == WHOLE for piece in placement.slices)
        verb = "Turning MIG off to provide" if is_whole else "Carving"
        return Notice(subject, reason, f"{verb} {placement.devices} of node {node}.", warning=False)

    def _log_failure(self, pod: Pod) -> None:
        """Once for each plan, since one fault may strike thousands of pods."""
        if not self._has_logged:
            _log.exception("Cannot work out why pod %s waits", pod.key, extra={"pod": pod.key})
        self._has_logged = True


def of_problems(snapshot: Snapshot, plan: Plan) -> Iterator[Notice]:
    troubled = {name: problems for name, problems in plan.problems.items() if problems}
    for node in snapshot.nodes if troubled else ():
        if node.name in troubled:
            yield _node_problem(node, troubled[node.name])


def of_new_errors(
    snapshot: Snapshot, plan: Plan, new_errors: Mapping[str, Collection[str]]
) -> Iterator[Notice]:
    """An agent's error can be over before a plan has seen it."""
    for node in snapshot.nodes if new_errors else ():
        if node.name in new_errors and node.name in plan.problems:
            standing = agent_errors(node)
            over = [f"{e} (now over)" for e in new_errors[node.name] if e not in standing]
            if problems := [*over, *plan.problems[node.name]]:
                yield _node_problem(node, problems)


def of_left_out(entries: Iterable[LeftOut]) -> Iterator[Notice]:
    """A policy is told in its status instead."""
    for entry in entries:
        if isinstance(entry.culprit, Pod | Node):
            message = LEFT_OUT.format(cause=entry.cause)
            yield Notice(subject_of(entry.culprit), PLANNING_FAILED, message)


def of_unreadable(causes: Iterable[tuple[Subject, str]]) -> Iterator[Notice]:
    for subject, cause in causes:
        message = f"reslice cannot read this {subject.kind.lower()}, and plans without it: {cause}"
        yield Notice(subject, "Unreadable", message, refreshed=False)


def of_geometry(configmap: Subject, condition: Condition) -> Notice:
    warning = condition.reason != "GeometryLoaded"
    return Notice(configmap, condition.reason, condition.message, warning)


def agent_errors(node: Node) -> list[str]:
    status = node.status
    errors = [f"GPU {gpu}: {cause}" for gpu, cause in sorted(status.gpu_errors.items())]
    faults = [f"GPU {fault.gpu}: {fault}" for fault in status.faults]
    return [*filter(None, [status.error]), *errors, *faults]


def subject_of(subject: Pod | Node) -> Subject:
    if isinstance(subject, Node):
        return Subject("Node", None, subject.name, subject.uid)
    return Subject("Pod", subject.namespace, subject.name, subject.uid)


def _node_problem(node: Node, problems: Sequence[str]) -> Notice:
    return Notice(subject_of(node), "NodeProblem", listed(problems, 3, "; "))
