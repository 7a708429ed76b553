"""Checks for pods of ours that fail beside ones that work, as in an update that has halted."""

from collections import defaultdict
from collections.abc import Iterator

from reslice.cli.doctor.facts import Daemon, Facts
from reslice.cli.doctor.findings import Command, Finding, Severity, in_our_namespace
from reslice.cli.doctor.symptoms import symptoms_of, without_numbers
from reslice.model.text import counted

STARTING_SECONDS = 30
"""A sound pod is ready by then."""
_AGENTS = "daemonset/reslice-agent"


def agent_rollout(facts: Facts) -> Iterator[Finding]:
    serving, groups = facts.daemons("agent"), defaultdict[str, list[Daemon]](list)
    waiting = [pod for pod in _unready(facts, "agent") if serving[pod.node].ready]
    for pod in (pod for pod in waiting if _is_late(pod, facts)):
        groups[without_numbers(pod.trouble)].append(pod)
    for pods in groups.values():
        message = (
            f"The agents' update has halted, and the old agent still serves. The new pod is not "
            f"ready after {facts.now - pods[0].created:,.0f} s: {pods[0].trouble}."
            f"{symptoms_of(pods, facts)} Correct the change, or take it back."
        )
        look = (*looks_at(pods[0]), in_our_namespace("rollout", "history", _AGENTS))
        nodes = tuple(sorted({pod.node for pod in pods}))
        yield Finding(Severity.BLOCKER, "RolloutHalted", message, nodes, look=look)
    if facts.outdated_agents and not waiting and serving and (refusal := facts.agent_refusal):
        message = (
            f"The agents' update has halted, with {counted(facts.outdated_agents, 'node')} to go. "
            f"The DaemonSet reports: {refusal}."
        )
        look = (in_our_namespace("describe", _AGENTS),)
        yield Finding(Severity.BLOCKER, "RolloutHalted", message, look=look)


def deployments(facts: Facts, role: str) -> Iterator[Finding]:
    """For the planner or the webhook, while nothing else shows that it is down."""
    pods = facts.all_daemons(role)
    late = [pod for pod in _unready(facts, role) if _is_late(pod, facts)]
    if ailing := late or [pod for pod in pods if pod.crashes(facts.now)]:
        pod = ailing[0]
        trouble = f"is not ready: {pod.trouble}" if late else f"keeps ending: {pod.restarts}"
        message = f"The {role}'s pod {pod.name} {trouble}.{symptoms_of(ailing, facts)}"
        has_sound = any(other.ready and not other.crashes(facts.now) for other in pods)
        severity = Severity.WARNING if has_sound or role == "webhook" else Severity.BLOCKER
        yield Finding(severity, "PodNotReady", message, look=looks_at(pod))


def _unready(facts: Facts, role: str) -> list[Daemon]:
    return [pod for pod in facts.all_daemons(role) if not (pod.ready or pod.leaving)]


def _is_late(pod: Daemon, facts: Facts) -> bool:
    return bool(pod.restarts) or facts.now - pod.created >= STARTING_SECONDS


def looks_at(pod: Daemon) -> tuple[Command, ...]:
    logs = in_our_namespace("logs", pod.name, "-c", pod.role, "--tail=50")
    return in_our_namespace("describe", "pod", pod.name), logs
