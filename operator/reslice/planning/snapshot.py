"""All that `plan()` depends on."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from reslice.model.budgets import Budget
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import Policy
from reslice.model.sharing import Sharing
from reslice.model.storage import Namespace, StorageClass, Volume, VolumeClaim
from reslice.model.tables import Table
from reslice.planning.setbacks import (
    Setback,
)


@dataclass(frozen=True, slots=True)
class Snapshot:
    now: float
    nodes: tuple[Node, ...]
    pods: tuple[Pod, ...]
    policies: tuple[Policy, ...]
    table: Table | None = field(default_factory=Table)
    """None if the ConfigMap is broken and no good table is known."""
    setbacks: Mapping[str, Setback] = field(default_factory=dict)
    """From the previous plan. `Lapses` are under their pod's UID."""
    namespaces: tuple[Namespace, ...] = ()
    claims: tuple[VolumeClaim, ...] | None = ()
    """None if they were not read. A claim then rules out no node, but its pod evicts nothing."""
    volumes: tuple[Volume, ...] | None = ()
    """None if they were not read."""
    storage_classes: tuple[StorageClass, ...] | None = None
    """None if they were not read. Any class is then taken to wait for its claim's pod."""
    may_hold: bool = True
    """Whether space may be held for a pod that is being overtaken."""
    sharing: tuple[Sharing, ...] = ()
    budgets: tuple[Budget, ...] | None = ()
    """None if they cannot be read. Nothing is evicted then."""
    evicted: Set[str] = frozenset()
    """The UIDs of pods whose eviction was accepted, although they may not show it yet."""
    refusals: Mapping[str, str] = field(default_factory=dict)
    """By UID, why the API server has lately refused to evict a pod."""

    @property
    def shared_resources(self) -> set[str]:
        return {policy.spec.resource_name for policy in self.sharing}
