"""Checks that each node's agent runs, reports and keeps up. Nodes with one cause are grouped."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from reslice.cli.doctor.facts import REQUIRED, Daemon, Facts
from reslice.cli.doctor.findings import (
    Command,
    Finding,
    Severity,
    in_our_namespace,
    kubectl,
    labelling,
)
from reslice.model.annotations import is_tampered
from reslice.model.nodes import Node
from reslice.model.records import Json
from reslice.model.selectors import node_terms, selector_from, selects
from reslice.planning.nodes.health import faults_in_words
from reslice.planning.nodes.progress import ANSWER_SECONDS, asked_at

_PRESENT = "nvidia.com/gpu.present"


class _Trouble(NamedTuple):
    code: str
    message: str
    blocks: bool = True


def agents(facts: Facts) -> Iterator[Finding]:
    if not facts.is_installed:
        return
    pods = facts.daemons("agent")
    groups: dict[tuple[str, str, Severity], tuple[str, list[Node]]] = {}
    for node, severity in facts.concerned:
        for code, message, blocks in _troubles(node, pods.get(node.name), facts):
            # The same cause on another GPU, or with another count, is no new cause.
            cause = re.sub(r"(?<!XID )(?<!\d)\d+", "", message)
            key = code, cause, severity if blocks else Severity.WARNING
            groups.setdefault(key, (message, []))[1].append(node)
    for (code, _, severity), (message, nodes) in sorted(
        groups.items(), key=lambda group: -len(group[1][1])
    ):
        names = tuple(dict.fromkeys(node.name for node in nodes))
        if code == "AgentNotScheduled" and _needs_only_the_label(nodes, facts):
            fix = (labelling(names, f"{_PRESENT}=true"),)
            yield Finding(severity, code, message, names, fix=fix)
        else:
            look = _looks(code, nodes[0], pods.get(names[0]))
            yield Finding(severity, code, message, names, look=look)


def _troubles(node: Node, pod: Daemon | None, facts: Facts) -> Iterator[_Trouble]:
    if outage := _outage(node, pod, facts):
        yield outage
        return
    asked = asked_at(node, facts.now)
    if asked and facts.now - asked >= ANSWER_SECONDS:
        yield _Trouble("AgentLags", f"The agent has owed a plan for {facts.now - asked:.0f} s.")
    if is_tampered(node.annotations):
        yield _Trouble("AgentError", "The agent's annotations were edited, and not restored.")
    for gpu, error in node.status.gpu_errors.items():
        yield _Trouble("GpuError", f"GPU {gpu}: {error}.", blocks=False)
    for gpu, words in faults_in_words(node).items():
        yield _Trouble("GpuFault", f"GPU {gpu}: {words}.", blocks=False)
    if pod and (template := facts.agent_template):
        wanted = template["containers"][0]["image"]
        if pod.image != wanted:
            message = f"The agent still runs {pod.image}, and its DaemonSet has {wanted}."
            yield _Trouble("AgentOutdated", message, blocks=False)


def _outage(node: Node, pod: Daemon | None, facts: Facts) -> _Trouble | None:
    template = facts.agent_template
    if not node.ready:
        return _Trouble("NodeNotReady", "The node is not ready.", blocks=False)
    if pod and not pod.ready and not node.status.error:
        return _Trouble("AgentDown", f"The agent's pod is not ready: {pod.trouble}.")
    if template and not pod and not _admits(template, node.labels):
        return _Trouble("AgentNotScheduled", "The agent's DaemonSet does not select the node.")
    if template and facts.workloads and not pod:
        return _Trouble("AgentMissing", "The agent's DaemonSet has no pod there.")
    if node.status.error:
        return _Trouble("AgentError", f"The agent reports: {node.status.error}.")
    if not node.status.gpus:
        return _Trouble("AgentSilent", "No agent has reported the GPUs.")
    return None


def _admits(template: Json, labels: Mapping[str, str]) -> bool:
    terms = node_terms(template.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED))
    return selects(selector_from(template.get("nodeSelector")), labels) and (
        terms is None or any(selects(term.labels, labels) for term in terms)
    )


def _needs_only_the_label(nodes: list[Node], facts: Facts) -> bool:
    template = facts.agent_template or {}
    return all(_admits(template, {**node.labels, _PRESENT: "true"}) for node in nodes)


def _looks(code: str, node: Node, pod: Daemon | None) -> tuple[Command, ...]:
    """On the first node of the group."""
    if code in ("NodeNotReady", "GpuFault"):
        return (kubectl("describe", "node", node.name),)
    if pod is None or code == "AgentOutdated":
        return (in_our_namespace("describe", "daemonset", "reslice-agent"),)
    logs = in_our_namespace("logs", pod.name, "-c", "agent", "--tail=50")
    if code == "AgentDown":
        return in_our_namespace("describe", "pod", pod.name), logs
    inventory = "reslice", "doctor", "--local"
    return logs, in_our_namespace("exec", pod.name, "-c", "agent", "--", *inventory)
