"""The state of the cluster as planner and agents have recorded it. Nothing here does I/O."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property

from reslice.cli.errors import InputError
from reslice.cli.inputs.cluster import ASSUMED_POLICY, Cluster, bound_pods
from reslice.cli.rendering.plans import narrowed
from reslice.model.annotations import is_tampered
from reslice.model.layouts import Slice, in_order
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import Policy
from reslice.model.reservations import Reservation
from reslice.model.text import listed, quoted
from reslice.planning.decisions import Change, Placement
from reslice.planning.nodes.health import faults_in_words
from reslice.planning.nodes.ownership import claimants
from reslice.planning.plan import Plan, plan

DRAWN_GPUS = 32
"""With more, and no node named, a summary takes the pictures' place."""


@dataclass(frozen=True, slots=True)
class Question:
    nodes: tuple[str, ...] = ()
    namespace: str | None = None
    as_json: bool = False
    wide: bool = False
    usage: bool = True

    def is_about(self, namespace: str) -> bool:
        return self.namespace in (None, "", namespace)


@dataclass(frozen=True, slots=True)
class NodeFacts:
    node: Node
    policy: Policy | None
    problems: tuple[str, ...]
    changes: tuple[Change, ...]
    """What the spec asks for, and the agent has yet to do."""
    drains: tuple[Slice, ...]
    reservations: tuple[Reservation, ...]
    """Those of pods, while they last."""
    evictions: tuple[tuple[Pod, str], ...]
    """Each victim that still exists, with the pod that it makes way for."""
    pods: tuple[Pod, ...]


@dataclass(frozen=True)
class Overview:
    question: Question
    cluster: Cluster
    plan: Plan
    nodes: tuple[NodeFacts, ...]

    @property
    def is_detailed(self) -> bool:
        asked = self.question
        gpus = sum(len(facts.node.status.gpus) or 1 for facts in self.nodes)
        return bool(asked.nodes or asked.wide or asked.as_json) or gpus <= DRAWN_GPUS

    @cached_property
    def placed(self) -> list[Placement]:
        """The pods that have a place on these nodes, and are not bound yet."""
        names = {facts.node.name for facts in self.nodes}
        return [placed for placed in self.plan.placements if placed.node in names]

    def check_names(self) -> None:
        known = [node.name for node in self.cluster.snapshot.nodes]
        for name in self.question.nodes:
            if name not in known:
                near = listed(get_close_matches(name, known), 3, " or ")
                hint = near and f"; did you mean {near}?"
                raise InputError(f"there is no node {quoted(name)}{hint}")


def as_it_is(cluster: Cluster) -> Cluster:
    """`plan` assumes a policy where a cluster has none. The planner does not."""
    policies = tuple(p for p in cluster.snapshot.policies if p.name != ASSUMED_POLICY)
    return replace(cluster, snapshot=replace(cluster.snapshot, policies=policies))


def overview_of(cluster: Cluster, question: Question) -> Overview:
    snapshot = cluster.snapshot
    decided = narrowed(plan(snapshot), snapshot, question.namespace)
    bound = bound_pods(snapshot.pods)
    nodes = tuple(
        _facts(node, cluster, decided.problems, tuple(bound.get(node.name, ())))
        for node in snapshot.nodes
        if (node.name in question.nodes if question.nodes else node.has_gpus)
    )
    return Overview(question, cluster, decided, nodes)


def _facts(
    node: Node, cluster: Cluster, judged: Mapping[str, tuple[str, ...]], pods: tuple[Pod, ...]
) -> NodeFacts:
    selecting = claimants(node, cluster.snapshot.policies)
    reservations = tuple(
        r for r in node.spec.reservations if r.slices and r.pod and r.until > cluster.snapshot.now
    )
    victims = {uid: r.pod for r in reservations for uid in r.victims}
    # The planner's words come first. It does not judge a node that no policy selects.
    problems = list(judged.get(node.name, ()))
    for cause, text in _reported(node):
        problems += [] if any(cause in known for known in problems) else [text]
    return NodeFacts(
        node,
        next((policy for policy in selecting if policy.name != ASSUMED_POLICY), None),
        tuple(problems),
        tuple(_changes(node)),
        tuple(
            Slice(gpu, instance)
            for gpu, layout in sorted(node.spec.drains.items())
            for instance in in_order(layout)
        ),
        reservations,
        tuple((pod, victims[pod.uid]) for pod in pods if pod.uid in victims),
        pods,
    )


def _reported(node: Node) -> Iterator[tuple[str, str]]:
    """Each cause, with the sentence for it."""
    status = node.status
    flags = {
        "it is not ready": not node.ready,
        "it is cordoned": node.cordoned,
        "its status annotations were edited by hand": is_tampered(node.annotations),
        "no agent has reported its GPUs": node.has_gpus and not (status.gpus or status.error),
    }
    yield from ((cause, cause) for cause, holds in flags.items() if holds)
    if status.error:
        yield status.error, status.error
    if status.other_plugin:
        yield status.other_plugin, f"another GPU device plugin serves it: {status.other_plugin}"
    for causes in (status.gpu_errors, node.spec.garbled, faults_in_words(node)):
        yield from ((cause, f"GPU {gpu}: {cause}") for gpu, cause in sorted(causes.items()))


def _changes(node: Node) -> Iterator[Change]:
    for gpu, wanted in sorted(node.spec.layouts.items()):
        if gpu in node.status.states and wanted != (have := frozenset(node.status.states[gpu])):
            yield Change(node.name, gpu, wanted - have, have - wanted)
