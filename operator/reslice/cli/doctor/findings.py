"""What a check finds, and the commands that go with it."""

import shlex
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from enum import StrEnum

from reslice.cli.rendering.objects import as_yaml
from reslice.model.names import GROUP, NAMESPACE, VERSION
from reslice.model.nodes import Node
from reslice.model.records import Json

_END = "EOF"

MOST_NAMES = 8
_TELLING = ("nvidia.com/gpu.present", "nvidia.com/gpu.product", "nvidia.com/mig.config")
"""Preferred among equals: a reader sees at once which nodes are meant."""


class Severity(StrEnum):
    BLOCKER = "blocker"
    WARNING = "warning"
    NOTE = "note"


@dataclass(frozen=True, slots=True)
class Command:
    words: tuple[str, ...]
    nodes: tuple[str, ...] = ()
    """Their names, or a selector for them. They go after the first three words."""
    document: Json | None = None
    """For standard input."""
    is_for_caller: bool = True
    """False if an administrator must run it, whose kubeconfig is another."""

    def text(self, flags: Sequence[str] = ()) -> str:
        """For a POSIX shell, which expands nothing in it. `flags` name the cluster."""
        words = [*self.words[:3], *self.nodes, *self.words[3:]]
        if words[0] == "kubectl" and self.is_for_caller:
            words[1:1] = flags
        elif words[0] == "reslice":
            words += flags
        if self.document is None:
            return shlex.join(words)
        # No line of a mapping in YAML can be the bare end mark.
        body = as_yaml([self.document])
        return f"{shlex.join(words)} <<'{_END}'\n{body}{_END}"


@dataclass(frozen=True, slots=True)
class Finding:
    severity: Severity
    code: str
    """Scripts match on it, so it is never renamed."""
    message: str
    nodes: tuple[str, ...] = ()
    fix: tuple[Command, ...] = ()
    """In order. Afterwards, the finding is gone."""
    look: tuple[Command, ...] = ()
    """Where no command can fix it: those that show the cause. They change nothing."""


def blocks(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == Severity.BLOCKER for finding in findings)


def kubectl(*words: str) -> Command:
    return Command(("kubectl", *words))


def in_our_namespace(*words: str) -> Command:
    return kubectl("-n", NAMESPACE, *words)


def applying(document: Json) -> Command:
    return Command(("kubectl", "apply", "-f", "-"), document=document)


def applying_policy(kind: str, name: str, spec: Json) -> Command:
    about = {"apiVersion": f"{GROUP}/{VERSION}", "kind": kind, "metadata": {"name": name}}
    return applying(about | {"spec": spec})


def labelling(nodes: Iterable[str], change: str) -> Command:
    return Command(("kubectl", "label", "node", "--overwrite", change), tuple(nodes))


def with_selectors(findings: Sequence[Finding], nodes: Sequence[Node]) -> list[Finding]:
    """Shorten each command for many nodes, where labels select exactly those."""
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
