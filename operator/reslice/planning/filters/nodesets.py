"""Nodes indexed by label and taint, and the filters that look at nothing but the node.

In the scheduler these are NodeUnschedulable, TaintToleration and NodeAffinity.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from reslice.model.constraints import Constraints
from reslice.model.names import GPU_TAINT
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.selectors import NodeTerm, Requirement, Selector, Taint, Toleration
from reslice.planning.bitsets import NodeMask, from_flags, union
from reslice.planning.filters.changes import replaced


class Rejection(NamedTuple):
    """The nodes that one filter refuses to a pod, and why."""

    filter: str
    """A short label for a tally."""
    nodes: NodeMask
    describe: Callable[[int], str]
    """For the position of one of `nodes`, the clause that follows its name."""


def saying(text: str) -> Callable[[int], str]:
    return lambda _: text


_CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")
_GPU_TAINT_REMEDY = (
    f"Give it the toleration {{key: {GPU_TAINT}, operator: Exists}}. Where pods with whole GPUs "
    "get that by themselves, reslice's webhook adds it to other new GPU pods"
)
_CORDONED = saying("is cordoned")
_NOT_READY = saying("is not ready")
_NOT_SELECTED = saying("does not match the pod's node selector")
_NO_AFFINITY = saying("does not match the pod's node affinity")
_FIELDS_READ = attrgetter("name", "labels", "taints", "cordoned", "ready")
_SERIALS = count()
_SPARE_ANSWERS = 1024


class NodeMatch(NamedTuple):
    """The nodes that pass each test of one pod's constraints."""

    uncordoned: int
    tolerated: int
    selector: int
    affinity: int
    suitable: int
    """The nodes that are ready and pass all of them."""


class NodeSets:
    """Bit i stands for `nodes[i]`. A label is indexed when it is first asked for.

    Several plans and threads may share one, so an answer is stored only once it is complete.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = tuple(nodes)
        self.all = (1 << len(nodes)) - 1
        self.positions = {node.name: position for position, node in enumerate(nodes)}
        self.serial = next(_SERIALS)
        """Stands for this object in a key that should not keep it alive."""
        self._cordoned = from_flags([node.cordoned for node in nodes])
        self._ready = from_flags([node.ready for node in nodes])
        self._tainted: dict[Taint, int] = {}
        for position, node in enumerate(nodes):
            for taint in node.taints:
                self._tainted[taint] = self._tainted.get(taint, 0) | 1 << position
        self._taints: dict[tuple[str, str | None], list[Taint]] = {}
        """By key and value. An empty key and a value of None stand for any."""
        for taint in self._tainted:
            for name in {taint[:2], (taint.key, None), ("", None)}:
                self._taints.setdefault(name, []).append(taint)
        self._domains: dict[str, dict[str, int]] = {}
        self._having: dict[str, int] = {}
        self._compared: dict[Requirement, int] = {}
        self._tolerated: dict[tuple[Toleration, ...], int] = {}
        self._matches: dict[Constraints, NodeMatch] = {}

    def updated(self, nodes: Sequence[Node], waiting: Sequence[Pod]) -> "NodeSets":
        """This very object with its answers, unless the nodes differ in what the filters read."""
        old = self.nodes
        if len(nodes) != len(old):
            return NodeSets(nodes)
        for position in replaced(old, nodes):
            if _FIELDS_READ(old[position]) != _FIELDS_READ(nodes[position]):
                return NodeSets(nodes)
        self.nodes = tuple(nodes)  # No answer changes, and the old objects can be freed.
        if len(known := self._matches) > 2 * len(waiting) + _SPARE_ANSWERS:
            in_use = {pod.constraints for pod in waiting}
            self._matches = {each: known[each] for each in in_use if each in known}
            self._compared, self._tolerated = {}, {}
        return self

    @cached_property
    def _label_keys(self) -> set[str]:
        return set[str]().union(*(node.labels for node in self.nodes))

    def domains(self, key: str) -> Mapping[str, int]:
        """The nodes with each value of a label."""
        found = self._domains.get(key)
        if found is None:
            found = {}
            if key in self._label_keys:
                for position, node in enumerate(self.nodes):
                    if (value := node.labels.get(key)) is not None:
                        found[value] = found.get(value, 0) | 1 << position
                self._having[key] = union(found.values())
                self._domains[key] = found
        return found

    def domain_of(self, position: int, key: str) -> str:
        return self.nodes[position].labels[key]

    def having(self, key: str) -> int:
        return self._having[key] if self.domains(key) else 0

    def named(self, name: str) -> int:
        return 1 << self.positions[name] if name in self.positions else 0

    def meeting(self, requirement: Requirement) -> int:
        key, operator, values = requirement
        domains = self.domains(key)
        if operator in ("In", "NotIn"):
            listed = 0
            for value in values:
                listed |= domains.get(value, 0)
            return listed if operator == "In" else self.all ^ listed
        if operator in ("Exists", "DoesNotExist"):
            return self.having(key) if operator == "Exists" else self.all ^ self.having(key)
        nodes = self._compared.get(requirement)
        if nodes is None:
            nodes = union(domains[value] for value in domains if requirement.holds({key: value}))
            self._compared[requirement] = nodes
        return nodes

    def selected(self, selector: Selector) -> int:
        nodes = self.all
        for requirement in selector:
            nodes &= self.meeting(requirement)
        return nodes

    def matching(self, terms: tuple[NodeTerm, ...] | None) -> int:
        return self.all if terms is None else union(map(self._matching_term, terms))

    def _matching_term(self, term: NodeTerm) -> int:
        # An empty term matches no node, unlike an empty selector.
        nodes = self.selected(term.labels) if term.labels or term.fields else 0
        for _, operator, names in term.fields:  # The API allows no field but the name.
            listed = union(map(self.named, names))
            nodes &= listed if operator == "In" else ~listed
        return nodes

    def tolerated(self, tolerations: tuple[Toleration, ...]) -> int:
        """The nodes that have no other taints than those tolerated."""
        nodes = self._tolerated.get(tolerations)
        if nodes is None:
            taints = {taint for each in tolerations for taint in self._taints_tolerated_by(each)}
            nodes = self.all ^ union(map(self._tainted.__getitem__, self._tainted.keys() - taints))
            self._tolerated[tolerations] = nodes
        return nodes

    def _taints_tolerated_by(self, toleration: Toleration) -> Iterator[Taint]:
        key, operator, value, _ = toleration
        name = key, value if key and operator in ("", "Equal") else None
        return filter(toleration.tolerates, self._taints.get(name, ()))

    def repelling(self, tolerations: tuple[Toleration, ...]) -> int:
        """The nodes with a taint that is not tolerated."""
        return self.all ^ self.tolerated(tolerations)

    def match(self, constraints: Constraints) -> NodeMatch:
        """The answer is kept until `updated` drops it, some time after the pod has gone."""
        found = self._matches.get(constraints)
        if found is None:
            found = self._matches[constraints] = self._match(constraints)
        return found

    def _match(self, constraints: Constraints) -> NodeMatch:
        uncordoned = self.all
        if self._cordoned and not _tolerates(constraints.tolerations, _CORDON):
            uncordoned ^= self._cordoned
        tolerated = self.tolerated(constraints.tolerations)
        selector = self.selected(constraints.node_selector)
        affinity = self.matching(constraints.node_affinity)
        # The scheduler would bind a pod that tolerates the not-ready taint. It could not start.
        suitable = self._ready & uncordoned & tolerated & selector & affinity
        return NodeMatch(uncordoned, tolerated, selector, affinity, suitable)

    def rejections(self, constraints: Constraints) -> list[Rejection]:
        # Not stored: the webhook asks about pods without end, and never calls `updated`.
        match, everywhere = self._matches.get(constraints) or self._match(constraints), self.all
        taint = partial(self._describe_taint, constraints.tolerations)
        return [
            Rejection("cordon", everywhere ^ match.uncordoned, _CORDONED),
            Rejection("not ready", everywhere ^ self._ready, _NOT_READY),
            Rejection("taint", everywhere ^ match.tolerated, taint),
            Rejection("node selector", everywhere ^ match.selector, _NOT_SELECTED),
            Rejection("node affinity", everywhere ^ match.affinity, _NO_AFFINITY),
        ]

    def _describe_taint(self, tolerations: tuple[Toleration, ...], position: int) -> str:
        taint = next(t for t in self.nodes[position].taints if not _tolerates(tolerations, t))
        text = f"has the taint {taint.key}, which the pod does not tolerate"
        return f"{text}. {_GPU_TAINT_REMEDY}" if taint.key == GPU_TAINT else text


def _tolerates(tolerations: tuple[Toleration, ...], taint: Taint) -> bool:
    return any(toleration.tolerates(taint) for toleration in tolerations)
