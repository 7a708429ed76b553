"""The overview as JSON."""

from collections import Counter
from collections.abc import Mapping

from reslice.cli.rendering.gangs import gang_json
from reslice.cli.rendering.plans import (
    change_json,
    placement_json,
    slice_json,
    time_text,
    waiting_json,
    warnings,
)
from reslice.cli.status.facts import NodeFacts, Overview
from reslice.cli.status.usage import Reading, Usage, usage_of
from reslice.model.hardware import Gpu
from reslice.model.layouts import Instance, in_order
from reslice.model.nodes import Node
from reslice.model.records import Json


def devices_by_state(overview: Overview) -> dict[str, Counter[str]]:
    """By profile."""
    counts: dict[str, Counter[str]] = {}
    for facts in overview.nodes:
        for states in facts.node.status.states.values():
            for instance, state in states.items():
                counts.setdefault(instance.profile, Counter())[state] += 1
    return dict(sorted(counts.items()))


def document(overview: Overview, readings: Mapping[str, Reading]) -> Json:
    """Without the time, so that equal states compare equal."""
    return {
        "summary": {
            "nodes": len(overview.nodes),
            "gpus": sum(len(facts.node.status.gpus) for facts in overview.nodes),
            "devices": devices_by_state(overview),
            "waiting": Counter(waiting.reason for waiting in overview.plan.waiting),
        },
        "nodes": [_node(f, usage_of(f, overview, readings)) for f in overview.nodes],
        "placements": list(map(placement_json, overview.placed)),
        "waiting": list(map(waiting_json, overview.plan.waiting)),
        "gangs": [gang_json(gang, overview.plan) for gang in overview.plan.gangs],
        "estimated": overview.cluster.estimated,
        "warnings": warnings(
            overview.cluster, overview.plan, overview.plan.waiting, of_nodes=False
        ),
    }


def _node(facts: NodeFacts, usage: Usage | None) -> Json:
    node = facts.node
    return {
        "name": node.name,
        "policy": facts.policy and facts.policy.name,
        "dryRun": bool(facts.policy and facts.policy.spec.dry_run),
        "problems": facts.problems,
        "gpus": [_gpu(node, gpu) for gpu in node.status.gpus],
        "changes": list(map(change_json, facts.changes)),
        "drains": list(map(slice_json, facts.drains)),
        "reservations": [
            {
                "pod": r.pod,
                "slices": list(map(slice_json, r.slices)),
                "held": r.is_hold,
                "until": time_text(r.until),
            }
            for r in facts.reservations
        ],
        "evictions": [
            {"pod": victim.key, "for": pod, "terminating": victim.terminating}
            for victim, pod in facts.evictions
        ],
        "usage": usage and _usage(usage),
    }


def _gpu(node: Node, gpu: Gpu) -> Json:
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "model": gpu.model,
        "slots": gpu.grid.width if gpu.grid else 0,
        "devices": [
            _device(node, gpu.index, instance)
            for instance in in_order(node.status.states.get(gpu.index, ()))
        ],
    }


def _device(node: Node, gpu: int, instance: Instance) -> Json:
    tally = node.status.shares.get(gpu, {}).get(instance)
    return {
        "profile": instance.profile,
        "start": instance.start,
        "state": node.status.states[gpu][instance],
        "holder": node.status.holders.get(gpu, {}).get(instance),
        "shares": tally and tally._asdict(),
    }


def _usage(usage: Usage) -> Json:
    containers = [
        {
            "pod": use.pod,
            "container": use.container,
            "resource": use.resource,
            "gpu": use.gpu,
            "allowanceMiB": use.allowance_mib,
            "memoryMiB": use.memory_mib,
            "utilization": use.utilization,
        }
        for use in usage.uses
    ]
    return {"source": usage.source, "cause": usage.cause or None, "containers": containers}
