"""Checks of the nodes that are to be served through DRA. Their agents report all else."""

from collections.abc import Iterator

from reslice.cli.doctor.facts import DRA_AGENTS, Facts, wants_dra
from reslice.cli.doctor.findings import Finding, Severity
from reslice.model.dra.devices import Version
from reslice.model.names import BACKEND_LABEL

_GATE_ON_FROM = Version(1, 36, 0)


def dra(facts: Facts) -> Iterator[Finding]:
    nodes = [node for node, _ in facts.concerned]
    names = tuple(node.name for node in nodes if wants_dra(node) and not node.status.dra)
    if names and facts.agent_template and not facts.template_of(DRA_AGENTS):
        message = (
            f"The label {BACKEND_LABEL}=dra has no effect, since this install has no agents for "
            "DRA. Install manifests/dra, or set the chart's dra.enabled."
        )
        yield Finding(Severity.WARNING, "DraNotInstalled", message, names)
    served = [(node.name, node.status.dra) for node in nodes if node.status.dra]
    if names := tuple(name for name, status in served if not status.has_verified_cdi):
        message = (
            f"It is unverified that {facts.runtimes.get(names[0]) or 'the container runtime'} has "
            "CDI turned on. Without it, a pod with a claim starts without its device."
        )
        yield Finding(Severity.WARNING, "CdiUnverified", message, names)
    if names := tuple(name for name, _ in served if _lacks_gate_by_default(facts.version)):
        message = (
            "It is unverified that the kubelet has the feature gate DRAExtendedResource. Without "
            "it, the first pod with a plain request starts without its device, and the agent then "
            "offers nothing."
        )
        yield Finding(Severity.NOTE, "KubeletGateUnverified", message, names)


def _lacks_gate_by_default(version: str) -> bool:
    return (Version.parse(version.removeprefix("v")) or _GATE_ON_FROM) < _GATE_ON_FROM
