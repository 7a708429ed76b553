"""Shortens a command for many nodes, where labels select exactly those."""

from collections.abc import Sequence, Set
from dataclasses import replace

from reslice.cli.doctor.findings import Command, Finding
from reslice.model.nodes import Node

MOST_NAMES = 8
_TELLING = ("nvidia.com/gpu.present", "nvidia.com/gpu.product", "nvidia.com/mig.config")
"""Preferred among equals: a reader sees at once which nodes are meant."""


def with_selectors(findings: Sequence[Finding], nodes: Sequence[Node]) -> list[Finding]:
    changed: set[str] = set()

    def shortened(command: Command) -> Command:
        if not command.nodes:
            return command
        # Not by a label that an earlier fix changes: by then it may select nothing.
        is_long = len(command.nodes) > MOST_NAMES
        selector = _selector(frozenset(command.nodes), nodes, changed) if is_long else None
        changed.add(command.words[-1].partition("=")[0].removesuffix("-"))
        return replace(command, nodes=("-l", selector)) if selector else command

    return [replace(finding, fix=tuple(map(shortened, finding.fix))) for finding in findings]


def _selector(names: Set[str], nodes: Sequence[Node], unfit: Set[str]) -> str | None:
    ours = [node.labels for node in nodes if node.name in names]
    others = [node.labels for node in nodes if node.name not in names]
    common = [
        (key, value)
        for key, value in sorted(ours[0].items())
        if key not in unfit and all(labels.get(key) == value for labels in ours)
    ]

    def left_by(label: tuple[str, str]) -> int:
        return sum(labels.get(label[0]) == label[1] for labels in others)

    chosen: list[str] = []
    while common and (others or not chosen):
        key, value = best = min(common, key=lambda it: (left_by(it), it[0] not in _TELLING))
        common.remove(best)
        chosen.append(f"{key}={value}")
        others = [labels for labels in others if labels.get(key) == value]
    return None if others else ",".join(chosen)
