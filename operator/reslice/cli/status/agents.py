"""Reads agents' metrics through the API server's pod proxy: usage is never written to the API."""

import asyncio
from collections.abc import Sequence
from http import HTTPStatus

from kubernetes.aio import client

from reslice.cli.status.facts import Overview
from reslice.cli.status.usage import Reading, has_sharers, parse_metrics
from reslice.kube.api import Api, ApiError, namespaced
from reslice.model.names import NAMESPACE
from reslice.model.records import Json

AGENTS = "app.kubernetes.io/name=reslice,app.kubernetes.io/component=agent"
AT_ONCE = 16
SECONDS = 5
"""For all of them together. A firewall that drops the packets must not hold up the rest."""

_PODS = namespaced(NAMESPACE, "pods")


async def read_usage(connection: client.ApiClient, overview: Overview) -> dict[str, Reading]:
    """For the nodes whose usage will be shown."""
    names = [facts.node.name for facts in overview.nodes if has_sharers(facts.node)]
    if not (names and overview.question.usage and overview.is_detailed):
        return {}
    readings = dict.fromkeys(names, Reading(cause=f"no answer from the agent within {SECONDS} s"))
    agents: dict[str, list[Json]] = {}
    api, limit = Api(connection), asyncio.Semaphore(AT_ONCE)

    async def read(name: str) -> None:
        async with limit:
            readings[name] = await _ask(api, agents.get(name, ()))

    only = f",spec.nodeName={names[0]}" * (len(names) == 1)
    try:
        running = f"status.phase=Running{only}"
        for pod in await api.list(_PODS, labelSelector=AGENTS, fieldSelector=running):
            agents.setdefault(pod["spec"].get("nodeName", ""), []).append(pod)
        async with asyncio.timeout(SECONDS):
            await asyncio.gather(*map(read, names))
    except ApiError as error:
        return dict.fromkeys(names, Reading(cause=f"cannot list the agents: {error}"))
    except TimeoutError:
        pass
    return readings


async def _ask(api: Api, pods: Sequence[Json]) -> Reading:
    """During an update a node has two agents, and only the one in charge listens."""
    cause = "the agent has no port named metrics" if pods else "no agent's pod runs on the node"
    for pod in pods:
        ports = (port for c in pod["spec"]["containers"] for port in c.get("ports") or ())
        for port in (port["containerPort"] for port in ports if port.get("name") == "metrics"):
            try:
                text = await api.get_text(f"{_PODS}/{pod['metadata']['name']}:{port}/proxy/metrics")
                return Reading(parse_metrics(text))
            except ApiError as error:
                cause = f"cannot reach the agent: {error}"
                if error.status == HTTPStatus.FORBIDDEN:
                    cause = f"you may not get pods/proxy in {NAMESPACE}"
            except (ValueError, IndexError):
                cause = "the agent's metrics cannot be read"
    return Reading(cause=cause)
