"""All that `plan()` depends on."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from itertools import chain

from reslice.model.budgets import Budget
from reslice.model.neighbours import Neighbour
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import Policy
from reslice.model.sharing import Sharing
from reslice.model.storage import Namespace, StorageClass, Volume, VolumeClaim
from reslice.model.tables import Table
from reslice.planning.retries import NO_RETRIES, RetryState


@dataclass(frozen=True, slots=True)
class Pods(Collection[Pod]):
    """A cluster's pods, indexed by node.

    A caller that plans again and again keeps each node's tuple while its pods are unchanged. A plan
    then costs nothing for the bound pods of that node.
    """

    bound: Mapping[str, tuple[Pod, ...]]
    unbound: tuple[Pod, ...]

    @staticmethod
    def of(pods: Iterable[Pod]) -> "Pods":
        if isinstance(pods, Pods):
            return pods
        by_node: dict[str, list[Pod]] = {"": []}
        for pod in pods:
            by_node.setdefault(pod.node or "", []).append(pod)
        bound = {node: tuple(its_pods) for node, its_pods in by_node.items()}
        unbound = bound.pop("")
        return Pods(bound, unbound)

    def __iter__(self) -> Iterator[Pod]:
        return chain(chain.from_iterable(self.bound.values()), self.unbound)

    def __len__(self) -> int:
        return sum(map(len, self.bound.values())) + len(self.unbound)

    def __contains__(self, pod: object) -> bool:
        return any(pod == other for other in self)


@dataclass(frozen=True, slots=True)
class Snapshot:
    now: float
    nodes: tuple[Node, ...]
    pods: Collection[Pod]
    """Any collection will do, and `Pods` is the fastest."""
    policies: tuple[Policy, ...]
    table: Table | None = field(default_factory=Table)
    """None if the ConfigMap is broken and no good table is known."""
    retries: RetryState = NO_RETRIES
    """From the previous plan."""
    namespaces: tuple[Namespace, ...] = ()
    claims: tuple[VolumeClaim, ...] | None = ()
    """None if they were not read. A claim then rules out no node, but its pod evicts nothing."""
    volumes: tuple[Volume, ...] | None = ()
    """None if they were not read."""
    storage_classes: tuple[StorageClass, ...] | None = None
    """None if they were not read. Any class is then taken to wait for its claim's pod."""
    may_hold: bool = True
    """Whether any strategy may hold space. Only benchmarks turn it off, to show what holds gain."""
    sharing: tuple[Sharing, ...] = ()
    has_all_sharing: bool = True
    """False while a policy is left out, which must not pass for its deletion."""
    budgets: tuple[Budget, ...] | None = ()
    """None if they cannot be read. Nothing is evicted then."""
    evicted: Set[str] = frozenset()
    """The UIDs of pods whose eviction was accepted, although they may not show it yet."""
    refusals: Mapping[str, str] = field(default_factory=dict)
    """By UID, why the API server has lately refused to evict a pod."""
    neighbours: tuple[Neighbour, ...] = ()
    """The objects of gang schedulers, batch queues and autoscalers."""
    dra: tuple[Neighbour, ...] = ()
    """ResourceClaims, their templates, and DeviceClasses."""
    scheduler_may_lag: bool = False
    """The API server has just been away, so the scheduler may not know the Nodes' counts."""

    @property
    def shared_resources(self) -> set[str]:
        return {policy.spec.resource_name for policy in self.sharing}
