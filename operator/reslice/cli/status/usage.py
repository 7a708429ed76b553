"""Who uses how much of a node's shared devices. Nothing here does I/O."""

import math
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from reslice.cli.status.facts import NodeFacts, Overview
from reslice.model.layouts import Slice
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.shares import Tally, shape_of

_FIGURES = {
    "reslice_container_gpu_memory_bytes": "memory",
    "reslice_container_gpu_memory_allowance_bytes": "allowance",
    "reslice_container_gpu_utilization_ratio": "utilization",
}


class Source(StrEnum):
    AGENT = "agent"
    PODS = "pods"


class Use(NamedTuple):
    """What is not known is None."""

    pod: str
    container: str | None
    resource: str
    gpu: int | None
    allowance_mib: int | None
    memory_mib: int | None = None
    utilization: float | None = None


class Reading(NamedTuple):
    """An agent's metrics, or why there are none."""

    uses: tuple[Use, ...] | None = None
    cause: str = ""


class Usage(NamedTuple):
    source: Source
    cause: str
    uses: tuple[Use, ...]


def shared_devices(node: Node) -> dict[Slice, Tally]:
    """A device with one share only has another name."""
    return {
        Slice(gpu, instance): tally
        for gpu, tallies in node.status.shares.items()
        for instance, tally in tallies.items()
        if tally.total > 1
    }


def has_sharers(node: Node) -> bool:
    return any(tally.used for tally in shared_devices(node).values())


def parse_metrics(text: str) -> tuple[Use, ...]:
    """Only a container on a shared device has an allowance."""
    from prometheus_client.parser import text_string_to_metric_families

    rows: dict[tuple[str, ...], dict[str, float]] = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples if family.name in _FIGURES else ():
            keys = ("namespace", "pod", "container", "resource", "gpu", "uuid")
            row = rows.setdefault(tuple(sample.labels.get(key, "") for key in keys), {})
            if math.isfinite(sample.value):
                row[_FIGURES[family.name]] = sample.value
    return tuple(
        Use(
            f"{namespace}/{pod}",
            container,
            resource,
            int(gpu),
            int(row["allowance"]) >> 20,
            int(row["memory"]) >> 20 if "memory" in row else None,
            row.get("utilization"),
        )
        for (namespace, pod, container, resource, gpu, _), row in sorted(rows.items())
        if "allowance" in row
    )


def usage_of(facts: NodeFacts, overview: Overview, readings: Mapping[str, Reading]) -> Usage | None:
    if not has_sharers(facts.node):
        return None
    uses, cause = readings.get(facts.node.name, Reading(cause="the agent was not asked"))
    source = Source.AGENT if uses else Source.PODS
    if uses == ():
        cause = "the agent has metered no container"
    found = uses or _allowances(facts.node, facts.pods)
    asked = overview.question
    return Usage(source, cause, tuple(u for u in found if asked.is_about(u.pod.partition("/")[0])))


def _allowances(node: Node, pods: tuple[Pod, ...]) -> Iterator[Use]:
    """The API does not record which device a pod has, unless the planner assigned it."""
    shared, gpus = shared_devices(node), {gpu.index: gpu for gpu in node.status.gpus}
    units: dict[str, set[int]] = {}
    for place, tally in shared.items():
        if tally.used and place.gpu in gpus:
            shape = shape_of(node.spec.sharing, gpus[place.gpu], place.instance)
            # A device in use keeps its old shape when the policy changes.
            is_current = (shape.resource, shape.shares) == (tally.resource, tally.total)
            units.setdefault(tally.resource, set()).add(shape.mib if is_current else 0)
    alone = {
        (holder, instance.resource)
        for gpu, holders in node.status.holders.items()
        for instance, holder in holders.items()
        if Slice(gpu, instance) not in shared
    }
    for pod in sorted(pods, key=lambda pod: pod.key):
        for resource in sorted(units.keys() & pod.requests.keys()):
            if (pod.key, resource) not in alone:
                unit = min(units[resource]) if len(units[resource]) == 1 else 0
                yield from _of_pod(pod, resource, unit)


def _of_pod(pod: Pod, resource: str, unit: int) -> Iterator[Use]:
    asks = (
        [ask for ask in pod.memory_request.containers if ask.resource == resource]
        if pod.memory_request
        else []
    )
    if not asks:
        yield Use(pod.key, None, resource, None, pod.requests[resource] * unit or None)
    seats = pod.assignment.devices if pod.assignment else ()
    for ask in asks:
        mib = None if ask.memory_percent else ask.memory_mib or ask.shares * unit or None
        gpus: list[int | None] = [seat.gpu for seat in seats if seat.container == ask.container]
        for gpu in gpus or [None] * ask.count:
            yield Use(pod.key, ask.container, resource, gpu, mib)
