"""Checks for reslice's own pods that fail, as in an update that has halted.

A pod's status does not tell all: a failed probe is in an Event, and its cause in the log.
"""

import asyncio
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from reslice.cli.doctor.facts import AGENTS, OUR_ROLES, Daemon, Facts
from reslice.cli.doctor.findings import Command, Finding, Severity, in_our_namespace
from reslice.kube.api import Api, ApiError, namespaced
from reslice.model.names import NAMESPACE
from reslice.model.records import Json
from reslice.model.text import counted, printable

STARTING_SECONDS = 30
"""A sound pod is ready by then."""

MOST_LOGS = 8
LOG_SECONDS = 5
"""A log comes from the node, which may not answer."""
_LEVELS = ("WARNING", "ERROR", "CRITICAL")
_COMPLAINT = re.compile(rf"(?:\S+ \S+ (?:{'|'.join(_LEVELS)})|\w*Error:|reslice:) (.+)")


def agent_rollout(facts: Facts) -> Iterator[Finding]:
    serving, groups = facts.daemons("agent"), defaultdict[str, list[Daemon]](list)
    waiting = [pod for pod in _unready(facts, "agent") if serving[pod.node].ready]
    for pod in (pod for pod in waiting if _is_late(pod, facts)):
        groups[without_numbers(pod.problem)].append(pod)
    for pods in groups.values():
        message = (
            f"The agents' update has halted, and the old agent still serves. The new pod is not "
            f"ready after {facts.now - pods[0].created:,.0f} s: {pods[0].problem}."
            f"{events_and_logs_of(pods, facts)} Correct the change, or take it back."
        )
        history = in_our_namespace(
            "rollout", "history", f"daemonset/{pods[0].daemon_set or AGENTS}"
        )
        look = (*looks_at(pods[0]), history)
        nodes = tuple(sorted({pod.node for pod in pods}))
        yield Finding(Severity.BLOCKER, "RolloutHalted", message, nodes, look=look)
    for name, count in facts.outdated_agents.items() if serving and not waiting else ():
        if refusal := facts.refusal_of(name):
            message = (
                f"The agents' update has halted, with {counted(count, 'node')} to go. "
                f"The DaemonSet reports: {refusal}."
            )
            look = (in_our_namespace("describe", f"daemonset/{name}"),)
            yield Finding(Severity.BLOCKER, "RolloutHalted", message, look=look)


def deployments(facts: Facts, role: str) -> Iterator[Finding]:
    """For the planner or the webhook, while nothing else shows that it is down."""
    pods = facts.all_daemons(role)
    late = [pod for pod in _unready(facts, role) if _is_late(pod, facts)]
    if failing := late or [pod for pod in pods if pod.crashes(facts.now)]:
        pod = failing[0]
        problem = f"is not ready: {pod.problem}" if late else f"keeps ending: {pod.restarts}"
        message = f"The {role}'s pod {pod.name} {problem}.{events_and_logs_of(failing, facts)}"
        has_sound = any(other.ready and not other.crashes(facts.now) for other in pods)
        severity = Severity.WARNING if has_sound or role == "webhook" else Severity.BLOCKER
        yield Finding(severity, "PodNotReady", message, look=looks_at(pod))


def down(facts: Facts, role: str, severity: Severity, message: str) -> Finding:
    """For the planner or the webhook, when none of its pods works."""
    code = f"{role.capitalize()}Down"
    if not (pods := list(facts.daemons(role).values())):
        look = in_our_namespace("describe", "deployment", f"reslice-{role}")
        said = " It has no pod." if facts.workloads else ""
        return Finding(severity, code, message + said, look=(look,))
    pod = pods[0]
    looks = in_our_namespace("describe", "pod", pod.name), in_our_namespace("logs", pod.name)
    said = "" if pod.ready else f" Pod {pod.name}: {pod.problem}.{events_and_logs_of(pods, facts)}"
    return Finding(severity, code, message + said, look=looks)


def _unready(facts: Facts, role: str) -> list[Daemon]:
    return [pod for pod in facts.all_daemons(role) if not (pod.ready or pod.leaving)]


def _is_late(pod: Daemon, facts: Facts) -> bool:
    return bool(pod.restarts) or facts.now - pod.created >= STARTING_SECONDS


def looks_at(pod: Daemon) -> tuple[Command, ...]:
    logs = in_our_namespace("logs", pod.name, "-c", pod.role, "--tail=50")
    return in_our_namespace("describe", "pod", pod.name), logs


async def with_events_and_logs(api: Api, facts: Facts) -> Facts:
    """Read Events and logs. They only add words to findings, so what cannot be read is left out."""
    events: dict[tuple[str, str], str] = {}
    logs: dict[str, str] = {}

    async def read_events() -> None:
        with suppress(ApiError):
            path = namespaced(NAMESPACE, "events")
            events.update(last_warnings(await api.list(path, fieldSelector="type=Warning")))

    async def read_log(pod: Daemon) -> None:
        path = f"{namespaced(NAMESPACE, 'pods')}/{pod.name}/log?container={pod.role}&tailLines=200"
        # A container that has just been restarted has not said it yet.
        for run in ("&previous=true",) if pod.ready else ("", "&previous=true"):
            with suppress(ApiError):
                if line := last_complaint(await api.get_text(path + run)):
                    logs[pod.name] = line
                    return

    daemons = facts.workloads.daemons if facts.workloads else ()
    failing = [
        pod
        for pod in daemons
        if pod.role in OUR_ROLES and not pod.leaving and (not pod.ready or pod.crashes(facts.now))
    ]
    if failing or facts.outdated_agents:
        samples = {(pod.role, without_numbers(pod.problem)): pod for pod in reversed(failing)}
        with suppress(TimeoutError):
            async with asyncio.timeout(LOG_SECONDS):
                reads = map(read_log, list(samples.values())[:MOST_LOGS])
                await asyncio.gather(read_events(), *reads)
    return replace(facts, events=events, logs=logs)


def without_numbers(message: str) -> str:
    """The same cause on another GPU, or with another count, is no new cause."""
    return re.sub(r"(?<!XID )(?<!exit code )(?<!\d)\d+", "", message)


def last_warnings(events: Iterable[Json]) -> dict[tuple[str, str], str]:
    """By the object's kind and name. BackOff only repeats what the pod's status says."""
    telling = (event for event in events if event.get("reason") != "BackOff")
    return {
        (event["involvedObject"].get("kind", ""), event["involvedObject"].get("name", "")): (
            printable(event.get("message", ""))
        )
        for event in sorted(
            telling, key=lambda e: e.get("lastTimestamp") or e.get("eventTime") or ""
        )
    }


def last_complaint(log: str) -> str | None:
    """The last warning or error, in either format of the log."""
    for line in reversed(log.splitlines()):
        if match := _COMPLAINT.match(line):
            return printable(match[1])
        with suppress(ValueError, KeyError, TypeError):
            if (entry := json.loads(line))["level"] in _LEVELS:
                return printable(str(entry["message"]))
    return None


def events_and_logs_of(pods: Sequence[Daemon], facts: Facts) -> str:
    """Sentences to append to a finding about pods that share a problem."""
    said = ""
    if pod := next((pod for pod in pods if pod.name in facts.logs), None):
        said += f" Pod {pod.name} logged: {facts.logs[pod.name].rstrip('.')}."
    if pod := next((pod for pod in pods if ("Pod", pod.name) in facts.events), None):
        said += f" An Event of pod {pod.name} says: {facts.events['Pod', pod.name].rstrip('.')}."
    return said
