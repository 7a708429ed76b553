"""What was read from a cluster. None means that the caller could not read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from reslice.cli.doctor.findings import Severity
from reslice.model.names import BACKEND_LABEL, GKE_ACCELERATOR, GROUP, NAMESPACE
from reslice.model.nodes import Node
from reslice.model.policies import Policy
from reslice.model.records import Json
from reslice.model.selectors import Toleration, selects
from reslice.model.sharing import Sharing
from reslice.model.tables import Table
from reslice.planning.nodes.ownership import claimants

MPS_CAPABLE = "nvidia.com/mps.capable"
OPERATORS_PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
OUR_ROLES = ("agent", "planner", "webhook")
AGENTS, DRA_AGENTS = "reslice-agent", "reslice-agent-dra"
OPT_OUTS = {
    f"{GROUP}/agent": ("false",),
    "nvidia.com/gpu.workload.config": ("vm-passthrough", "vm-vgpu"),
}
"""The labels that keep the agent off a node."""
SETTLED_SECONDS = 300
"""A container that has run this long is past its startup probe, and no longer crash-looping."""
_GPU_LABELS = (
    GKE_ACCELERATOR,
    "k8s.amazonaws.com/accelerator",
    "kubernetes.azure.com/accelerator",
    "feature.node.kubernetes.io/pci-10de.present",
    "feature.node.kubernetes.io/pci-0302_10de.present",
    "feature.node.kubernetes.io/pci-0300_10de.present",
)


class Right(NamedTuple):
    verb: str
    group: str
    resource: str
    """With its subresource, as in `pods/status`."""
    namespace: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.verb} {self.resource}" + (f" in {self.namespace}" if self.namespace else "")


class Refusal(NamedTuple):
    """A read that failed."""

    right: Right
    forbidden: bool
    cause: str


@dataclass(frozen=True, slots=True)
class Daemon:
    """A pod of reslice, of the GPU Operator, or of another device plugin."""

    role: str
    namespace: str
    name: str
    node: str
    ready: bool
    problem: str
    """Why it is not ready."""
    image: str
    env: Mapping[str, str]
    node_selector: Mapping[str, str]
    daemon_set: str | None
    created: float
    leaving: bool
    restarts: str | None
    """How often a container was restarted, and how it last ended."""
    retried_at: float | None
    """When a container that keeps ending was last started."""
    settings: Mapping[str, str]
    """Of NVIDIA's plugin, from its variables and flags, by `Setting.key`."""
    privileged: bool

    def crashes(self, now: float) -> bool:
        """Between two crashes, a pod is ready."""
        return self.retried_at is not None and now - self.retried_at < SETTLED_SECONDS


class Unplaced(NamedTuple):
    """A pod that asks for an extended resource, and for which the scheduler has found no node."""

    key: str
    resources: frozenset[str]
    tolerations: tuple[Toleration, ...]
    scheduler: str


@dataclass(frozen=True, slots=True)
class Workloads:
    """The few things that matter about all pods."""

    daemons: Sequence[Daemon] = ()
    gated: Sequence[str] = ()
    holding_whole: frozenset[str] = frozenset()
    """The nodes with a pod that asked for `nvidia.com/gpu`."""
    refused: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By MIG resource, the pods for which the scheduler has found no node."""
    holding: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By node, the pods with a resource of NVIDIA's, but for those of DaemonSets."""
    unplaced: Sequence[Unplaced] = ()


@dataclass(frozen=True, slots=True)
class Shipped:
    """This release's own files."""

    crd_folder: str
    manifest_folder: str
    crds: Mapping[str, Json]
    rights: Mapping[str, Sequence[Right]]
    """By ServiceAccount."""


@dataclass(frozen=True)
class Facts:
    shipped: Shipped
    now: float
    """By the API server's clock."""
    version: str = ""
    user: str | None = None
    refusals: Sequence[Refusal] = ()
    served: frozenset[str] | None = None
    """The plurals of our API group."""
    crds: Mapping[str, Json] = field(default_factory=dict)
    nodes: Sequence[Node] | None = None
    runtimes: Mapping[str, str] = field(default_factory=dict)
    """By node, such as `containerd://1.7.27`."""
    workloads: Workloads | None = None
    daemon_sets: Mapping[tuple[str, str], Json] | None = None
    """By namespace and name, the spec of its pods."""
    policies: Sequence[Policy] | None = None
    sharing: Sequence[Sharing] | None = None
    stored_policies: Sequence[Json] = ()
    """Of both kinds, with their status. Also those that this release cannot read."""
    unreadable_policies: Mapping[tuple[str, str], str] = field(default_factory=dict)
    objects: Mapping[str, Json | None] = field(default_factory=dict)
    """Single objects by resource, as `reading` names them. None: it does not exist. A missing
    key: it could not be read."""
    overlays: Sequence[Json] | None = None
    """Karpenter's NodeOverlays."""
    table: Table | None = None
    """Read only together with those."""
    lacking: Mapping[str, Sequence[Right]] = field(default_factory=dict)
    """By ServiceAccount. Under the empty name, what the caller lacks to install."""
    outdated_agents: Mapping[str, int] = field(default_factory=dict)
    """By DaemonSet, how many nodes have no pod of it as it is now, if any."""
    events: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """The last warning about each object in our namespace, by kind and name."""
    logs: Mapping[str, str] = field(default_factory=dict)
    """The last complaint of some pods of ours that fail, by name."""
    webhook_answers: bool | None = None
    """Whether the webhook changed a pod in a dry run. None if there was no such run."""

    def is_absent(self, resource: str) -> bool:
        return resource in self.objects and self.objects[resource] is None

    @property
    def is_installed(self) -> bool:
        return bool(self.served or self.agent_template or self.objects.get("leases"))

    @property
    def agent_template(self) -> Json | None:
        return self.template_of(AGENTS)

    def template_of(self, daemon_set: str) -> Json | None:
        return (self.daemon_sets or {}).get((NAMESPACE, daemon_set))

    def agents_for(self, node: Node) -> str:
        """Returns the DaemonSet that is to serve the node."""
        return DRA_AGENTS if wants_dra(node) and self.template_of(DRA_AGENTS) else AGENTS

    def refusal_of(self, daemon_set: str) -> str | None:
        """Returns why it could not create a pod."""
        return self.events.get(("DaemonSet", daemon_set))

    def all_daemons(self, role: str) -> list[Daemon]:
        return [d for d in self.workloads.daemons if d.role == role] if self.workloads else []

    def daemons(self, role: str) -> dict[str, Daemon]:
        """By node. During an update a node has two agents, and the ready one counts."""
        found = sorted(
            self.all_daemons(role), key=lambda daemon: (daemon.ready, not daemon.leaving)
        )
        return {daemon.node: daemon for daemon in found}

    @cached_property
    def gpu_nodes(self) -> list[Node]:
        return sorted(filter(_has_gpus, self.nodes or ()), key=lambda node: node.name)

    @cached_property
    def policy_of(self) -> dict[str, Policy]:
        found = ((node, claimants(node, self.policies or ())) for node in self.gpu_nodes)
        return {node.name: selecting[0] for node, selecting in found if selecting}

    @cached_property
    def concerned(self) -> list[tuple[Node, Severity]]:
        """The nodes that reslice serves or may come to, each with what a problem there amounts to.

        Where policies exist and leave a node out, its present plugin is meant to stay.
        """
        found = []
        for node in (node for node in self.gpu_nodes if not has_opted_out(node)):
            policy = self.policy_of.get(node.name)
            is_shared = any(
                selects(sharing.spec.node_selector.requirements, node.labels)
                for sharing in self.sharing or ()
            )
            if is_shared or node.spec.management or (policy and not policy.spec.dry_run):
                found.append((node, Severity.BLOCKER))
            elif policy or not self.policies or self._is_awaited(node):
                found.append((node, Severity.WARNING))
        return found

    def _is_awaited(self, node: Node) -> bool:
        """A policy selects it, although the planner does not know of its GPUs yet."""
        selectors = (policy.spec.node_selector.requirements for policy in self.policies or ())
        return any(selects(selector, node.labels) for selector in selectors)


def wants_dra(node: Node) -> bool:
    return node.labels.get(BACKEND_LABEL) == "dra"


def has_opted_out(node: Node) -> bool:
    return any(node.labels.get(label) in values for label, values in OPT_OUTS.items())


def _has_gpus(node: Node) -> bool:
    return (
        node.has_gpus
        or any(node.labels.get(label, "false") != "false" for label in _GPU_LABELS)
        or any(count and name.startswith("nvidia.com/") for name, count in node.capacity.items())
    )
