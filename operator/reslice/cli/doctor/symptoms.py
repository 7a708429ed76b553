"""What a pod's status does not tell: a failed probe is in an Event, and its cause in the log."""

import asyncio
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from reslice.cli.doctor.facts import OUR_ROLES, Daemon, Facts
from reslice.kube.api import Api, ApiError, namespaced
from reslice.model.names import NAMESPACE
from reslice.model.records import Json
from reslice.model.text import printable

MOST_LOGS = 8
SECONDS = 5
"""A log comes from the node, which may not answer."""
_LEVELS = ("WARNING", "ERROR", "CRITICAL")
_COMPLAINT = re.compile(rf"(?:\S+ \S+ (?:{'|'.join(_LEVELS)})|\w*Error:|reslice:) (.+)")


async def with_symptoms(api: Api, facts: Facts) -> Facts:
    """They only add words to findings, so what cannot be read is left out."""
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
    ailing = [
        pod
        for pod in daemons
        if pod.role in OUR_ROLES and not pod.leaving and (not pod.ready or pod.crashes(facts.now))
    ]
    if ailing or facts.outdated_agents:
        samples = {(pod.role, without_numbers(pod.trouble)): pod for pod in reversed(ailing)}
        with suppress(TimeoutError):
            async with asyncio.timeout(SECONDS):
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


def symptoms_of(pods: Sequence[Daemon], facts: Facts) -> str:
    """Sentences to append to a finding about pods that share a trouble."""
    said = ""
    if pod := next((pod for pod in pods if pod.name in facts.logs), None):
        said += f" Pod {pod.name} logged: {facts.logs[pod.name].rstrip('.')}."
    if pod := next((pod for pod in pods if ("Pod", pod.name) in facts.events), None):
        said += f" An Event of pod {pod.name} says: {facts.events['Pod', pod.name].rstrip('.')}."
    return said
