"""Prints the findings about a cluster."""

import json
from collections import Counter
from collections.abc import Sequence

from reslice.cli.doctor.facts import Facts
from reslice.cli.doctor.findings import Command, Finding, Severity
from reslice.cli.rendering.screen import Screen
from reslice.model.estimates import PRODUCT_LABEL, split_product
from reslice.model.nodes import Node
from reslice.model.records import Json
from reslice.model.text import counted, listed, printable

MOST_OF_A_CODE = 5
_STYLES = {Severity.BLOCKER: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold"}
_DRIVER_LABELS = ("nvidia.com/cuda.driver-version.major", "nvidia.com/cuda.driver.major")


def as_json(finding: Finding, flags: Sequence[str] = ()) -> Json:
    return {
        "severity": finding.severity,
        "code": finding.code,
        "message": finding.message,
        "nodes": finding.nodes,
        "fix": [command.text(flags) for command in finding.fix],
        "look": [command.text(flags) for command in finding.look],
    }


def print_json(facts: Facts, findings: Sequence[Finding], flags: Sequence[str]) -> None:
    report = {
        "kubernetes": facts.version,
        "installed": facts.is_installed,
        "gpuNodes": _kinds(facts),
        "findings": [as_json(finding, flags) for finding in findings],
    }
    print(json.dumps(report, indent=2))


def show(facts: Facts, findings: Sequence[Finding], flags: Sequence[str]) -> None:
    screen = Screen()
    nodes = "" if facts.nodes is None else f", {counted(len(facts.gpu_nodes), 'GPU node')}"
    screen.say(f"Kubernetes {facts.version}{nodes}", style="bold")
    for kind, count in screen.first(list(_kinds(facts).items()), MOST_OF_A_CODE):
        screen.say(f"{count} with {kind}", 2)
    shown: Counter[str] = Counter()
    for finding in findings:
        shown[finding.code] += 1
        if shown[finding.code] <= MOST_OF_A_CODE:
            _show(screen, finding, flags)
    for code, count in shown.items():
        if count > MOST_OF_A_CODE:
            screen.heading(f"... and {count - MOST_OF_A_CODE:,} more of {code}; -o json lists all.")
    counts = Counter(finding.severity for finding in findings)
    verdict = listed(
        counted(counts[severity], severity) for severity in Severity if counts[severity]
    )
    blocked = "" if counts[Severity.BLOCKER] else "Nothing blocks"
    screen.heading(": ".join(filter(None, (blocked, verdict))) + ".")


def _show(screen: Screen, finding: Finding, flags: Sequence[str]) -> None:
    where = f" on {listed(finding.nodes, 3)}" if finding.nodes else ""
    print()
    screen.say(f"{finding.severity}: {finding.code}{where}", style=_STYLES[finding.severity])
    screen.say(finding.message, 2)
    for title, commands in ("Fix", finding.fix), ("Look", finding.look):
        if commands:
            screen.say(f"{title}:", 2, "dim")
        for command in commands:
            _show_command(command, flags)


def _show_command(command: Command, flags: Sequence[str]) -> None:
    """Never wrapped or cut. A here-document ends only at a mark in the first column."""
    indent = "" if command.document else "    "
    for line in command.text(flags).split("\n"):
        print(indent + printable(line, len(line)))


def _kinds(facts: Facts) -> dict[str, int]:
    kinds = Counter(_kind(node, facts.runtimes.get(node.name)) for node in facts.gpu_nodes)
    return dict(kinds.most_common())


def _kind(node: Node, runtime: str | None) -> str:
    models = Counter(gpu.model for gpu in node.status.gpus)
    gpus = listed(f"{count} x {model}" for model, count in models.items())
    gpus = gpus or split_product(node.labels.get(PRODUCT_LABEL, ""))[0] or "unknown GPUs"
    driver = next((f"driver {node.labels[k]}" for k in _DRIVER_LABELS if k in node.labels), None)
    return ", ".join(filter(None, (gpus, driver, runtime)))
