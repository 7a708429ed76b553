"""What a check finds, and the commands that go with it."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from reslice.cli.rendering.objects import as_yaml
from reslice.model.names import GROUP, NAMESPACE, VERSION
from reslice.model.records import Json

_END = "EOF"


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
