"""The scheduler's required filters, so that nothing is carved where a pod cannot run."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain

from reslice.model.constraints import Constraints
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.profiles import WHOLE_GPU
from reslice.planning.filters.exclusive import ExclusiveClaims, may_preempt
from reslice.planning.filters.neighbours import Neighbours, is_bound
from reslice.planning.filters.nodesets import NodeSets
from reslice.planning.filters.objections import Objection, saying
from reslice.planning.filters.peers import NamespaceLabels
from reslice.planning.filters.ports import Ports
from reslice.planning.filters.resources import Resources
from reslice.planning.filters.volumes import Volumes
from reslice.planning.snapshot import Pods, Snapshot

__all__ = ["Filters", "Objection"]


class Filters:
    """Judges the pods of one plan. In a set of nodes, bit i stands for `candidates[i]`.

    `spare[i]` is that node's allocatable less its bound pods' requests. The snapshot's unbound pods
    are ignored: only those in `waiting` can be judged. MIG resources, whole GPUs and shares are
    left to the caller. `previous` only saves time.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        candidates: Sequence[Node],
        spare: Sequence[Mapping[str, int]],
        waiting: Sequence[Pod],
        previous: "Filters | None" = None,
    ) -> None:
        nodes, namespaces = snapshot.nodes, snapshot.namespaces
        pods = [*chain.from_iterable(Pods.of(snapshot.pods).bound.values()), *waiting]
        self._candidates = NodeSets(candidates)
        self._resources = Resources(spare, {WHOLE_GPU, *snapshot.shared_resources})
        self._pods, self._claims = pods, snapshot.claims
        self._storage = snapshot.claims, snapshot.volumes, snapshot.storage_classes
        self._suitable: dict[Constraints, int] = {}
        self._kinds: dict[Hashable, int] = {}
        self._known: dict[Hashable, tuple[int, Pod]] = {}
        self._involved: defaultdict[Constraints, list[Pod]] = defaultdict(list)
        for pod in pods:
            if pod.constraints.involves_pods:
                self._involved[pod.constraints].append(pod)
        self._neighbours = None
        if any(c.affinity or c.anti_affinity or c.spread for c in self._involved):
            others = [node for node in nodes if node.name not in self._candidates.positions]
            cluster = NodeSets([*candidates, *others]) if others else self._candidates
            self._neighbours = Neighbours(
                cluster, pods, self._involved, NamespaceLabels(namespaces)
            )

    @cached_property
    def _ports(self) -> Ports:
        pods = [pod for c, alike in self._involved.items() if c.ports for pod in alike]
        waiting = [pod for pod in pods if pod.waits_for_slices]
        return Ports(self._candidates, filter(is_bound, pods), waiting)

    @cached_property
    def _volumes(self) -> Volumes:
        return Volumes(self._candidates, *self._storage)

    @cached_property
    def _exclusive(self) -> ExclusiveClaims:
        return ExclusiveClaims(self._claims or (), self._pods)

    def unmountable(self, pod: Pod) -> str | None:
        """The claim that keeps the pod off every node, and why, as "claim data, which ..."."""
        if not pod.claims:
            return None
        if problem := self._volumes.problem(pod):
            return problem
        holders = self._exclusive.holders(pod)
        return next(
            (_in_use(n, other) for n, other in holders if not may_preempt(pod, other)), None
        )

    def claim_holders(self, pod: Pod) -> list[Pod]:
        """The pods that have one of its ReadWriteOncePod claims."""
        return [holder for _, holder in self._exclusive.holders(pod)] if pod.claims else []

    def suitable(self, pod: Pod) -> int:
        """The nodes that pass the filters which no other pod has a part in."""
        constraints = pod.constraints
        nodes = self._suitable.get(constraints)
        if nodes is None:
            nodes = _without(self._candidates.all, self._candidates.objections(constraints))
            self._suitable[constraints] = nodes
        return nodes

    def allowed(self, pod: Pod) -> int:
        """The nodes that pass every filter, given the pods assumed so far."""
        nodes = self._resources.narrow(self.suitable(pod), pod.requests)
        if pod.node:
            nodes &= self._candidates.named(pod.node)
        if pod.constraints.ports:
            nodes = _without(nodes, self._ports.objections(pod))
        if pod.claims:
            nodes = 0 if self.unmountable(pod) else _without(nodes, self._volume_objections(pod))
        if self._neighbours:
            for rule in self._neighbours.role(pod).rules:
                nodes ^= nodes & rule.refused()
        return nodes

    def lacking(self, pod: Pod, position: int) -> Iterator[tuple[str, int]]:
        """How much more of each resource `candidates[position]` would need."""
        return self._resources.lacking(position, pod.requests)

    def assume(self, pod: Pod, position: int) -> None:
        """Count a waiting pod as running on `candidates[position]`."""
        self._resources.take(position, pod.requests, 1)
        # What matters to no other waiting pod is not recorded, so `forget` need not undo it.
        if pod.constraints.ports and self._ports.is_contested(pod):
            self._ports.take(pod, 1 << position)
        if pod.claims:
            self.assume_claims(pod)
        if self._neighbours and self._neighbours.is_entangled(pod):
            for residents in self._neighbours.role(pod).joins:
                residents.append((pod, position))

    def assume_claims(self, pod: Pod) -> None:
        """Keep a waiting pod's ReadWriteOncePod claims from the others, wherever it will run."""
        if self._has_contested_claim(pod):
            self._exclusive.take(pod)

    def _has_contested_claim(self, pod: Pod) -> bool:
        return bool(pod.claims) and self._exclusive.is_contested(pod)

    def forget(self, pod: Pod, position: int) -> None:
        """Undo `assume`, for an independent pod."""
        self._resources.take(position, pod.requests, -1)

    def is_independent(self, pod: Pod) -> bool:
        """Resources aside, its place matters to no other waiting pod, nor theirs to it."""
        if pod.constraints.ports and self._ports.is_contested(pod):
            return False
        if pod.claims and self._has_contested_claim(pod):
            return False
        return not (self._neighbours and self._neighbours.is_entangled(pod))

    def kind(self, pod: Pod) -> Hashable:
        """Equal for pods of one namespace, with equal requests, that every filter treats alike."""
        if self._neighbours or pod.claims or pod.node or pod.memory_request:
            return self._kind_by_value(pod)
        # Pods of one template share these objects, which are slow to hash.
        identity = pod.namespace, id(pod.constraints), id(pod.requests)
        if identity not in self._known:
            self._known[identity] = self._kind_by_value(pod), pod  # The pod keeps the IDs in use.
        return self._known[identity][0]

    def _kind_by_value(self, pod: Pod) -> int:
        traits = (
            pod.namespace,
            pod.constraints,
            pod.node,
            pod.memory_request,
            self._has_contested_claim(pod) and pod.uid,
            self._neighbours and self._neighbours.role(pod),
            (self._volumes.problem(pod), *self._volumes.objections(pod)) if pod.claims else (None,),
            *pod.requests.items(),
        )
        return self._kinds.setdefault(traits, len(self._kinds))

    def objections(self, pod: Pod) -> list[Objection]:
        """Each refused node under the first filter that it fails, in the scheduler's order.

        Call `describe` before the next `assume` or `forget`: it reads the numbers of the moment.
        """
        found, left = [], self._candidates.all
        for label, refused, describe in self._overlapping_objections(pod):
            if nodes := left & refused:
                found.append(Objection(label, nodes, describe))
                left ^= nodes
        return found

    def _overlapping_objections(self, pod: Pod) -> Iterator[Objection]:
        if claim := self.unmountable(pod):
            yield _cannot_mount(claim, self._candidates.all)
        if pod.node:
            others = ~self._candidates.named(pod.node)
            yield Objection("node name", others, saying(f"is not the pod's node, {pod.node}"))
        yield from self._candidates.objections(pod.constraints)
        if pod.constraints.ports:
            yield from self._ports.objections(pod)
        yield from self._resources.objections(pod.requests)
        if pod.claims:
            yield from self._volume_objections(pod)
        if self._neighbours:
            for rule in self._neighbours.role(pod).rules:
                yield Objection(rule.filter, rule.refused(), rule.describe)

    def _volume_objections(self, pod: Pod) -> Iterator[Objection]:
        # The scheduler preempts only on the node that the pod gets, and only if its slices exist.
        for name, holder in self._exclusive.holders(pod):
            yield _cannot_mount(_in_use(name, holder), ~self._candidates.named(holder.node or ""))
        yield from self._volumes.objections(pod)


def _in_use(claim: str, holder: Pod) -> str:
    use = "in use by" if holder.node else "about to be used by"
    return f"claim {claim}, which is ReadWriteOncePod and {use} pod {holder.name}"


def _cannot_mount(claim: str, nodes: int) -> Objection:
    return Objection("volume", nodes, saying(f"cannot mount the pod's {claim}"))


def _without(nodes: int, objections: Iterable[Objection]) -> int:
    for found in objections:
        if found.nodes:
            nodes ^= nodes & found.nodes
    return nodes
