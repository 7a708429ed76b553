"""Checks that each node's agent runs, reports and keeps up. Nodes with one cause are grouped."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from reslice.cli.doctor.facts import Daemon, Facts
from reslice.cli.doctor.failing_pods import events_and_logs_of, looks_at, without_numbers
from reslice.cli.doctor.findings import (
    Command,
    Finding,
    Severity,
    in_our_namespace,
    kubectl,
    labelling,
)
from reslice.model.annotations import is_tampered
from reslice.model.constraints import parse_constraints
from reslice.model.names import NAMESPACE
from reslice.model.nodes import Node
from reslice.model.records import Json
from reslice.model.selectors import Requirement
from reslice.model.text import listed
from reslice.planning.nodes.health import faults_in_words
from reslice.planning.nodes.progress import ANSWER_SECONDS, asked_at

_PRESENT = "nvidia.com/gpu.present"
_SHAPE = "reslice-agent-placeholder-shape"


class _Problem(NamedTuple):
    code: str
    message: str
    severity: Severity | None = None
    """None: it blocks once a policy selects the node."""


def agents(facts: Facts) -> Iterator[Finding]:
    if not facts.is_installed:
        return
    pods = facts.daemons("agent")
    groups: dict[tuple[str, str, Severity], tuple[str, list[Node]]] = {}
    problems = [
        (node, problem._replace(severity=problem.severity or severity))
        for node, severity in facts.concerned
        for problem in _problems(node, pods.get(node.name), facts)
    ]
    # Wherever it is, an agent that fails holds up the next update of all.
    concerned = {node.name for node, _ in facts.concerned}
    for node in (node for node in facts.nodes or () if node.name not in concerned and node.ready):
        pod = pods.get(node.name)
        if pod and not pod.leaving and (problem := _of_the_pod(node, pod, facts)):
            problems.append((node, problem))
    for node, (code, message, weight) in problems:
        key = code, without_numbers(message), weight or Severity.WARNING
        groups.setdefault(key, (message, []))[1].append(node)
    for (code, _, severity), (message, nodes) in sorted(
        groups.items(), key=lambda group: -len(group[1][1])
    ):
        names = tuple(dict.fromkeys(node.name for node in nodes))
        if code == "AgentNotScheduled" and _needs_only_the_label(nodes, facts):
            fix = (labelling(names, f"{_PRESENT}=true"),)
            yield Finding(severity, code, message, names, fix=fix)
        else:
            look = _looks(code, nodes[0], pods.get(names[0]), facts)
            said = events_and_logs_of([pods[name] for name in names if name in pods], facts)
            yield Finding(severity, code, message + said, names, look=look)


def _problems(node: Node, pod: Daemon | None, facts: Facts) -> Iterator[_Problem]:
    if outage := _outage(node, pod, facts):
        yield outage
        return
    asked = asked_at(node, facts.now)
    if asked and facts.now - asked >= ANSWER_SECONDS:
        yield _Problem("AgentLags", f"The agent has owed a plan for {facts.now - asked:.0f} s.")
    if is_tampered(node.annotations):
        yield _Problem("AgentError", "The agent's annotations were edited, and not restored.")
    if refusal := node.status.placeholder_refusal:
        message = (
            f"No idle slice can be withdrawn, because the API server refuses the agent's "
            f"placeholder pods: {refusal.rstrip('.')}. Exempt the namespace {NAMESPACE} from what "
            f"changes or limits pods, or add the change to alsoAllowed in the policy {_SHAPE}."
        )
        yield _Problem("PlaceholderRefused", message)
    for gpu, error in node.status.gpu_errors.items():
        severity = Severity.BLOCKER if "not offered" in error else Severity.WARNING
        yield _Problem("GpuError", f"GPU {gpu}: {error}.", severity)
    for gpu, words in faults_in_words(node).items():
        yield _Problem("GpuFault", f"GPU {gpu}: {words}.", Severity.WARNING)
    if pod and (template := facts.template_of(facts.agents_for(node))):
        wanted = template["containers"][0]["image"]
        if pod.image != wanted:
            message = f"The agent still runs {pod.image}, and its DaemonSet has {wanted}."
            yield _Problem("AgentOutdated", message, Severity.WARNING)


def _outage(node: Node, pod: Daemon | None, facts: Facts) -> _Problem | None:
    daemon_set = facts.agents_for(node)
    template, refusal = facts.template_of(daemon_set), facts.refusal_of(daemon_set)
    if not node.ready:
        return _Problem("NodeNotReady", "The node is not ready.", Severity.WARNING)
    if pod and (problem := _of_the_pod(node, pod, facts)):
        return problem
    if template and not pod and (unmet := _unmet(template, node.labels)):
        wanted = listed(" ".join((r.key, r.operator, *r.values[:3])) for r in unmet)
        message = f"The agent's DaemonSet does not select the node. It wants: {wanted}."
        return _Problem("AgentNotScheduled", message)
    if template and facts.workloads and not pod:
        cause = f" It reports: {refusal}." if refusal else ""
        severity = Severity.BLOCKER if cause else None
        return _Problem("AgentMissing", f"The agent's DaemonSet has no pod there.{cause}", severity)
    if node.status.error:
        return _Problem("AgentError", f"The agent reports: {node.status.error}.", Severity.BLOCKER)
    if not node.status.gpus:
        return _Problem("AgentSilent", "No agent has reported the GPUs.")
    return None


def _of_the_pod(node: Node, pod: Daemon, facts: Facts) -> _Problem | None:
    if not pod.ready:
        code, message = "AgentDown", f"The agent's pod is not ready: {pod.problem}."
    elif pod.crashes(facts.now):
        code, message = "AgentDown", f"The agent keeps ending: {pod.restarts}."
    else:
        return None
    if node.status.error:
        code, message = "AgentError", f"{message} It last reported: {node.status.error}."
    return _Problem(code, message, Severity.BLOCKER)


def _unmet(template: Json, labels: Mapping[str, str]) -> list[Requirement]:
    """What the labels lack for the nearest of the pod template's alternatives."""
    wanted = parse_constraints(template, NAMESPACE, {})
    alternatives = [term.labels for term in wanted.node_affinity or ()] or [()]
    selectors = (wanted.node_selector + alternative for alternative in alternatives)
    return min(([r for r in selector if not r.holds(labels)] for selector in selectors), key=len)


def selects_node(template: Json, labels: Mapping[str, str]) -> bool:
    return not _unmet(template, labels)


def _needs_only_the_label(nodes: list[Node], facts: Facts) -> bool:
    templates = ((facts.template_of(facts.agents_for(node)) or {}, node) for node in nodes)
    return all(selects_node(it, {**node.labels, _PRESENT: "true"}) for it, node in templates)


def _looks(code: str, node: Node, pod: Daemon | None, facts: Facts) -> tuple[Command, ...]:
    """On the first node of the group."""
    if code in ("NodeNotReady", "GpuFault"):
        return (kubectl("describe", "node", node.name),)
    if code == "PlaceholderRefused":
        injectors = kubectl("get", "mutatingwebhookconfigurations")
        policy = kubectl("get", "validatingadmissionpolicy", _SHAPE, "-o", "yaml")
        return injectors, in_our_namespace("get", "resourcequotas,limitranges"), policy
    if pod is None or code == "AgentOutdated":
        return (in_our_namespace("describe", "daemonset", facts.agents_for(node)),)
    describing, logs = looks_at(pod)
    if code == "AgentDown" or not pod.ready:
        return describing, logs
    inventory = "reslice", "doctor", "--local"
    return logs, in_our_namespace("exec", pod.name, "-c", "agent", "--", *inventory)
