"""The scheduler's required filters, so that nothing is carved where a pod cannot run.

    nodesets    NodeUnschedulable, TaintToleration, NodeAffinity
    resources   NodeResourcesFit, NodePorts
    volumes     VolumeBinding, VolumeZone, VolumeRestrictions
    topology    PodTopologySpread, InterPodAffinity
    selections  which pods the selectors of those two select
    changes     what has changed since the last plan

Each filter has two parts. An index of the cluster is immutable, and passes from plan to plan. The
pods that one plan has assumed are laid over it, and stay with that plan.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.profiles import WHOLE_GPU
from reslice.planning.bitsets import NodeMask
from reslice.planning.filters.changes import NO_PODS, Changes, PodChanges, PodState, is_on_node
from reslice.planning.filters.nodesets import NodeSets, Rejection, saying
from reslice.planning.filters.resources import NodePorts, NodeResourcesFit, PortUsers
from reslice.planning.filters.selections import Selections
from reslice.planning.filters.topology import PodTopology
from reslice.planning.filters.volumes import (
    Storage,
    VolumeBinding,
    VolumeRestrictions,
    cannot_mount,
)
from reslice.planning.snapshot import Pods, Snapshot

__all__ = ["Filters", "NodeSets", "Rejection"]

_SPARE_KINDS = 1024


class _Indexes(NamedTuple):
    """What one plan's filters pass to the next. Nothing in here depends on an assumed pod."""

    pods: PodState = NO_PODS
    candidates: NodeSets | None = None
    cluster: NodeSets | None = None
    """The candidates, and then the other nodes. None unless a pod selects other pods."""
    storage: Storage = Storage()
    ports: PortUsers = PortUsers()
    selections: Selections = Selections()


_NOTHING = _Indexes()


class Filters:
    """Judges the pods of one plan. In a set of nodes, bit i stands for `candidates[i]`.

    `spare[i]` is that node's allocatable less its bound pods' requests. The snapshot's unbound pods
    are ignored: only those in `waiting` can be judged, though `suitable` takes any pod. MIG
    resources, whole GPUs and shares are left to the caller.

    `previous` only saves time: the work is then for the objects that are not the very same. None of
    its assumed pods carry over, it is not kept, and another thread may go on using it.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        candidates: Sequence[Node],
        spare: Sequence[Mapping[str, int]],
        waiting: Sequence[Pod],
        previous: "Filters | None" = None,
    ) -> None:
        old = previous._indexes if previous else _NOTHING
        pods = PodChanges(old.pods, PodState(Pods.of(snapshot.pods).bound, tuple(waiting)))
        nodes = _node_sets(old.candidates, candidates, waiting)
        storage, outdated = old.storage.updated(snapshot, pods)
        ports, selections = old.ports, old.selections
        # In many clusters no pod has ever had a host port, an affinity or a spread constraint.
        if selections is not _NOTHING.selections or pods.may_involve_pods():
            ports = ports.updated(pods)
            selections, reselected = selections.updated(pods, snapshot.namespaces)
            outdated = [*outdated, *reselected]
        cluster = None
        if selections.in_use.labels:
            others = [node for node in snapshot.nodes if node.name not in nodes.positions]
            cluster = _node_sets(old.cluster, [*candidates, *others], waiting) if others else nodes
        self._indexes: _Indexes = _Indexes(pods.now, nodes, cluster, storage, ports, selections)

        self._candidates = nodes
        self._topology = PodTopology(cluster, selections) if cluster else None
        self.planned = {WHOLE_GPU, *snapshot.shared_resources}
        """The resources that are left to the caller, beside MIG ones."""
        digits = previous._resources.known_digits if previous else {}
        self._resources: NodeResourcesFit = NodeResourcesFit(spare, self.planned, digits)

        self._undoings: list[tuple[Callable[[Pod, int], None], Pod, int]] = []

        self._kinds: dict[int, Hashable | None] = {}
        """By `id`, for every waiting pod. None until it is asked for."""
        self._distinct_kinds: dict[Hashable, Hashable] = {}
        """Makes equal kinds the same object, which is faster to compare."""
        if previous and nodes is old.candidates:
            self._inherit_kinds(previous, pods.waiting, outdated)
        else:
            self._kinds = dict.fromkeys(map(id, waiting))

    def _inherit_kinds(
        self, previous: "Filters", waiting: Changes[Pod], outdated: Iterable[Pod]
    ) -> None:
        self._kinds, self._distinct_kinds = previous._kinds.copy(), previous._distinct_kinds
        for pod in waiting.removed:
            self._kinds.pop(id(pod), None)
        for pod in chain(waiting.added, outdated):
            self._kinds[id(pod)] = None
        if len(self._distinct_kinds) > 2 * len(self._kinds) + _SPARE_KINDS:
            self._distinct_kinds = {kind: kind for kind in self._kinds.values()}

    @property
    def candidates(self) -> NodeSets:
        """It is the same object from plan to plan while `suitable` gives the same answers."""
        return self._candidates

    @cached_property
    def _ports(self) -> NodePorts:
        return NodePorts(self._candidates, self._indexes.ports)

    @cached_property
    def _binding(self) -> VolumeBinding:
        return VolumeBinding(self._candidates, self._indexes.storage)

    @cached_property
    def _restrictions(self) -> VolumeRestrictions:
        return VolumeRestrictions(self._candidates, self._indexes.storage, self._indexes.pods.bound)

    def suitable(self, pod: Pod) -> NodeMask:
        """The nodes that pass the filters which no other pod has a part in."""
        return self._candidates.match(pod.constraints).suitable

    def selected(self, pod: Pod) -> NodeMask:
        """The nodes that its selector and affinity allow. A cordon or a taint may be gone soon."""
        match = self._candidates.match(pod.constraints)
        return match.selector & match.affinity

    def allowed(self, pod: Pod, among: NodeMask = -1) -> NodeMask:
        """Those of `among` that pass every filter, given the pods assumed so far."""
        if not (nodes := among & self._candidates.match(pod.constraints).suitable):
            return 0
        nodes = self._resources.narrow(nodes, pod.requests)
        return self._clear_of_rivals(pod, self._mountable(pod, nodes))

    def with_resources_for(self, pod: Pod, times: int, among: NodeMask) -> NodeMask:
        """Those of `among` that have the CPU, memory and so on for so many such pods."""
        return self._resources.narrow(among, {k: n * times for k, n in pod.requests.items()})

    def allowed_but_for_resources(self, pod: Pod) -> NodeMask:
        return self._clear_of_rivals(pod, self._mountable(pod, self.suitable(pod)))

    def preemption_candidates(self, pod: Pod, among: NodeMask) -> NodeMask:
        """Those of `among` where only resources, or that node's own pods, may be in the way."""
        nodes = among & self.suitable(pod)
        short = nodes ^ self._resources.narrow(nodes, pod.requests)
        hosts = self._ports.hosts_of_rivals(pod) if pod.constraints.ports else 0
        hosts |= self._topology.hosts_of_rivals(pod) if self._topology else 0
        if not (nodes := nodes & (short | hosts)):
            return 0
        nodes = self._mountable(pod, nodes)
        return nodes & hosts | self._clear_of_rivals(pod, nodes & short)

    def passes_without(self, pod: Pod, position: int, gone: Sequence[Pod]) -> bool:
        """Whether ports and topology would allow the node, without these of its pods."""
        node, topology = 1 << position, self._topology
        if pod.constraints.ports:
            node = _without(node, self._ports.without(_on_node(gone)).rejections(pod))
        if topology and (pod.constraints.involves_pods or self._indexes.selections.including(pod)):
            node = _without(node, topology.without(_on_node(gone), pod).rejections(pod))
        return bool(node)

    def _mountable(self, pod: Pod, nodes: NodeMask) -> NodeMask:
        if pod.node:
            nodes &= self._candidates.named(pod.node)
        if pod.claims:
            nodes = 0 if self.unmountable(pod) else _without(nodes, self._volume_rejections(pod))
        return nodes

    def _clear_of_rivals(self, pod: Pod, nodes: NodeMask) -> NodeMask:
        if pod.constraints.ports:
            nodes = _without(nodes, self._ports.rejections(pod))
        if self._topology and nodes:
            nodes = _without(nodes, self._topology.rejections(pod))
        return nodes

    def rejections(self, pod: Pod) -> list[Rejection]:
        """Each refused node under the first filter that it fails, in the scheduler's order.

        Call `describe` before the next `assume` or `forget`: it reads the numbers of the moment.
        """
        found, left = [], self._candidates.all
        for label, refused, describe in self._overlapping_rejections(pod):
            if nodes := left & refused:
                found.append(Rejection(label, nodes, describe))
                left ^= nodes
            if not left:
                break
        return found

    def _overlapping_rejections(self, pod: Pod) -> Iterator[Rejection]:
        if claim := self.unmountable(pod):
            yield cannot_mount(claim, self._candidates.all)
        if pod.node:
            others = ~self._candidates.named(pod.node)
            yield Rejection("node name", others, saying(f"is not the pod's node, {pod.node}"))
        if self.suitable(pod) != self._candidates.all:
            yield from self._candidates.rejections(pod.constraints)
        if pod.constraints.ports:
            yield from self._ports.rejections(pod)
        yield from self._resources.rejections(pod.requests)
        if pod.claims:
            yield from self._volume_rejections(pod)
        if self._topology:
            yield from self._topology.rejections(pod)

    def _volume_rejections(self, pod: Pod) -> Iterator[Rejection]:
        return chain(self._restrictions.rejections(pod), self._binding.rejections(pod))

    def lacking(self, pod: Pod, position: int) -> Iterator[tuple[str, int]]:
        """How much more of each resource `candidates[position]` would need."""
        return self._resources.lacking(position, pod.requests)

    def unmountable(self, pod: Pod) -> str | None:
        """The claim that keeps the pod off every node, and why, as "claim data, which ..."."""
        if not pod.claims:
            return None
        return self._binding.problem(pod) or self._restrictions.problem(pod)

    def claim_holders(self, pod: Pod) -> list[Pod]:
        """The pods that have one of the pod's ReadWriteOncePod claims."""
        return [holder for _, holder in self._restrictions.holders(pod)] if pod.claims else []

    def assume(self, pod: Pod, position: int) -> None:
        """Count a waiting pod as running on `candidates[position]`."""
        self._resources.take(position, pod.requests, 1)
        self._undoings.append((self.forget, pod, position))
        # What matters to no other waiting pod is not recorded.
        if pod.constraints.ports and self._ports.is_contested(pod):
            self._ports.assume(pod, position)
        if pod.claims:
            self.assume_claims(pod)
        if self._topology and self._topology.is_contested(pod):
            self._topology.assume(pod, position)

    def assume_claims(self, pod: Pod) -> None:
        """Keep a waiting pod's ReadWriteOncePod claims from the others, wherever it will run."""
        if pod.claims and self._restrictions.is_contested(pod):
            self._restrictions.assume(pod)

    def forget(self, pod: Pod, position: int) -> None:
        """Undo `assume`: the latest, unless the pod is independent."""
        self._resources.take(position, pod.requests, -1)
        if pod.constraints.ports and self._ports.is_contested(pod):
            self._ports.forget(pod, position)
        if pod.claims:
            self._restrictions.forget(pod)
        if self._topology and self._topology.is_contested(pod):
            self._topology.forget(pod)

    def assume_gone(self, pod: Pod, position: int) -> None:
        """Count a bound pod's resources as free. Its ports and labels still count."""
        self._resources.take(position, pod.requests, -1)
        self._undoings.append((self._assume_back, pod, position))

    def _assume_back(self, pod: Pod, position: int) -> None:
        self._resources.take(position, pod.requests, 1)

    @property
    def mark(self) -> int:
        return len(self._undoings)

    def revert(self, mark: int) -> None:
        """Take back all that was assumed since `mark` was read."""
        while len(self._undoings) > mark:
            undo, pod, position = self._undoings.pop()
            undo(pod, position)

    def is_independent(self, pod: Pod) -> bool:
        """Resources aside, the pod's place matters to no other waiting pod, nor theirs to it."""
        if pod.constraints.ports and self._ports.is_contested(pod):
            return False
        if pod.claims and self._restrictions.is_contested(pod):
            return False
        return not (self._topology and self._topology.is_contested(pod))

    def kind(self, pod: Pod) -> Hashable:
        """Equal for pods of one namespace, with equal requests, that every filter treats alike."""
        kind = self._kinds.get(id(pod))
        if kind is None:
            kind = frozenset([self._traits(pod)])  # Unlike a tuple, it remembers its hash.
            kind = self._distinct_kinds.setdefault(kind, kind)
            if id(pod) in self._kinds:
                self._kinds[id(pod)] = kind
        return kind

    def _traits(self, pod: Pod) -> Hashable:
        mounts: tuple[Hashable, ...] = ()
        if pod.claims:
            rival = pod.uid if self._restrictions.is_contested(pod) else None
            mounts = rival, self._binding.problem(pod), *self._binding.rejections(pod)
        return (
            pod.namespace,
            pod.constraints,
            pod.node,
            pod.restriction,
            pod.fallbacks,
            (self._topology and self._indexes.selections.including(pod)) or None,
            mounts if any(mounts) else None,
            *pod.requests.items(),
        )


def _node_sets(old: NodeSets | None, nodes: Sequence[Node], waiting: Sequence[Pod]) -> NodeSets:
    return old.updated(nodes, waiting) if old else NodeSets(nodes)


def _on_node(pods: Iterable[Pod]) -> list[Pod]:
    return list(filter(is_on_node, pods))


def _without(nodes: NodeMask, rejections: Iterable[Rejection]) -> int:
    for rejection in rejections:
        nodes ^= nodes & rejection.nodes
        if not nodes:
            break
    return nodes
