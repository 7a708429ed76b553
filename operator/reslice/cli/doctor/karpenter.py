"""Checks that Karpenter adds nodes for slices, and only for as many as a node can offer."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from reslice.cli.doctor.facts import Facts
from reslice.cli.doctor.findings import Command, Finding, Severity, applying, kubectl
from reslice.cli.doctor.policies import has_mig
from reslice.model.estimates import estimate
from reslice.model.neighbours.karpenter import POOL_LABEL
from reslice.model.nodes import Node
from reslice.model.profiles import WHOLE_GPU, compute_slices, profile_of, resource_of, variant
from reslice.model.quantities import amounts
from reslice.model.records import Json
from reslice.model.selectors import selector_from, selects
from reslice.model.text import listed
from reslice.planning.gpus.fitting import best_slice, fit, taking
from reslice.planning.gpus.gpuinfo import Gpus, empty_gpu
from reslice.planning.gpus.reports import Rulebook

_TYPE = "node.kubernetes.io/instance-type"


def karpenter(facts: Facts) -> Iterator[Finding]:
    if facts.overlays is None:
        return
    groups: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node, _ in facts.concerned:
        is_carved = has_mig(node) and WHOLE_GPU not in node.spec.shared_resources
        if POOL_LABEL in node.labels and _TYPE in node.labels and is_carved:
            groups[node.labels[POOL_LABEL], node.labels[_TYPE]].append(node)
    for (pool, kind), nodes in groups.items():
        overlays = [it for it in facts.overlays if _promised(it) and _selects(it, nodes[0])]
        gpus, names = _empty_gpus(nodes[0], facts), tuple(node.name for node in nodes)
        layout = _layout(gpus, facts)
        left_out = {p for p in _profiles(gpus) if not variant(p)} - layout.keys()
        rest = f" It has no room for {listed(sorted(left_out))} as well." if left_out else ""
        if not overlays:
            message = (
                f"Karpenter does not know that a {kind} of pool {pool} has slices, so it adds no "
                "node for their pods. A NodeOverlay tells it, and needs its feature gate "
                "NodeOverlay."
            )
            name = re.sub("[^a-z0-9]+", "-", f"reslice-{pool}-{kind}".lower()).strip("-")
            fix = (_overlay(name, _requirements(pool, kind), layout),) if layout else ()
            look = () if fix else (kubectl("describe", "nodepool", pool),)
            code = "KarpenterBlindToSlices"
            yield Finding(Severity.WARNING, code, message + rest, names, fix, look)
        for overlay in (it for it in overlays if layout and not fit(gpus, _promised(it))):
            name = overlay["metadata"]["name"]
            message = (
                f"NodeOverlay {name} promises more slices than a {kind} can offer at once. "
                "Karpenter may launch a node for pods that exclude each other, and would then "
                f"never remove it. This promises one layout instead.{rest}"
            )
            capacity = dict.fromkeys(map(resource_of, _promised(overlay))) | _capacity(layout)
            patch = json.dumps({"spec": {"capacity": capacity}})
            fix = (kubectl("patch", "nodeoverlay", name, "--type=merge", "-p", patch),)
            yield Finding(Severity.WARNING, "OverlayPromisesTooMuch", message, names, fix)


def _promised(overlay: Json) -> dict[str, int]:
    """By profile."""
    with suppress(ValueError):
        capacity = amounts(overlay["spec"].get("capacity")).items()
        return {p: count for name, count in capacity if count > 0 and (p := profile_of(name))}
    return {}


def _selects(overlay: Json, node: Node) -> bool:
    return selects(selector_from(expressions=overlay["spec"].get("requirements")), node.labels)


def _empty_gpus(node: Node, facts: Facts) -> Gpus:
    rulebook, policy = Rulebook(facts.table), facts.policy_of.get(node.name)
    return {
        gpu.index: empty_gpu(rulebook.rules(gpu.model, gpu.grid))
        for gpu in estimate(node, ()).node.status.gpus
        if gpu.grid and (not policy or policy.spec.covers(gpu.index))
    }


def _profiles(gpus: Gpus) -> list[str]:
    """Returns those that can be carved, the smallest first."""
    names = {name for gpu in gpus.values() for name in gpu.rules.placements if gpu.options[name]}
    return sorted(names, key=lambda name: (compute_slices(name), name))


def _layout(gpus: Gpus, facts: Facts) -> Counter[str]:
    """Returns one of each profile as far as they fit together, and then more of them in turn.

    Those for which pods wait come first. Whatever part of it a node is launched for can be built.
    """
    awaited = {profile_of(name) for name in (facts.workloads.refused if facts.workloads else ())}
    usual = [p for p in _profiles(gpus) if p in awaited or not variant(p)]
    counts, left = Counter[str](), gpus
    for profile in sorted(usual, key=lambda profile: profile not in awaited):
        if found := fit(gpus, {**counts, profile: 1}):
            counts[profile], left = 1, taking(gpus, found.slices)
    growing = sorted(counts, key=compute_slices, reverse=True)
    while growing:
        if found := best_slice(left, profile := growing.pop(0)):
            counts[profile], left = counts[profile] + 1, taking(left, found.slices)
            growing.append(profile)
    return counts


def _requirements(pool: str, kind: str) -> list[Json]:
    labels = {POOL_LABEL: pool, _TYPE: kind}
    return [{"key": key, "operator": "In", "values": [value]} for key, value in labels.items()]


def _capacity(layout: Mapping[str, int]) -> dict[str, str]:
    return {resource_of(profile): str(count) for profile, count in sorted(layout.items())}


def _overlay(name: str, requirements: list[Json], layout: Mapping[str, int]) -> Command:
    about = {"apiVersion": "karpenter.sh/v1alpha1", "kind": "NodeOverlay"}
    spec = {"requirements": requirements, "capacity": _capacity(layout)}
    return applying({**about, "metadata": {"name": name}, "spec": spec})
