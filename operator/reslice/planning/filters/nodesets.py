"""Nodes indexed by label and taint, and the filters that look at nothing but the node."""

from collections.abc import Mapping, Sequence

from reslice.model.constraints import Constraints
from reslice.model.names import GPU_TAINT
from reslice.model.nodes import Node
from reslice.model.selectors import NodeTerm, Requirement, Selector, Taint, Toleration
from reslice.planning.bitsets import union
from reslice.planning.filters.objections import Objection, saying

_CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")
_GPU_TAINT_REMEDY = (
    f"Give it the toleration {{key: {GPU_TAINT}, operator: Exists}}. Where pods with whole GPUs "
    "get that by themselves, reslice's webhook adds it to other new GPU pods"
)
_CORDONED = saying("is cordoned")
_NOT_READY = saying("is not ready")
_NOT_SELECTED = saying("does not match the pod's node selector")
_NO_AFFINITY = saying("does not match the pod's node affinity")


class NodeSets:
    """Bit i stands for `nodes[i]`. A label is indexed when it is first asked for."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.all = (1 << len(nodes)) - 1
        self.positions = {node.name: position for position, node in enumerate(nodes)}
        self._cordoned = self._not_ready = 0
        self._tainted: dict[Taint, int] = {}
        for position, node in enumerate(nodes):
            if node.cordoned:
                self._cordoned |= 1 << position
            if not node.ready:
                self._not_ready |= 1 << position
            for taint in node.taints:
                self._tainted[taint] = self._tainted.get(taint, 0) | 1 << position
        self._domains: dict[str, dict[str, int]] = {}
        self._having: dict[str, int] = {}
        self._compared: dict[Requirement, int] = {}
        self._by_tolerations: dict[tuple[Toleration, ...], list[Objection]] = {}

    def domains(self, key: str) -> Mapping[str, int]:
        """The nodes with each value of a label."""
        if key not in self._domains:
            found = self._domains[key] = {}
            for position, node in enumerate(self.nodes):
                if (value := node.labels.get(key)) is not None:
                    found[value] = found.get(value, 0) | 1 << position
        return self._domains[key]

    def having(self, key: str) -> int:
        if key not in self._having:
            self._having[key] = union(self.domains(key).values())
        return self._having[key]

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
        if requirement not in self._compared:
            self._compared[requirement] = union(
                nodes for value, nodes in domains.items() if requirement.holds({key: value})
            )
        return self._compared[requirement]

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

    def repelling(self, tolerations: tuple[Toleration, ...]) -> int:
        """The nodes with a taint that is not tolerated."""
        return self._taint_objections(tolerations)[-1].nodes

    def objections(self, constraints: Constraints) -> list[Objection]:
        found = self._taint_objections(constraints.tolerations).copy()
        if constraints.node_selector:
            others = self.all ^ self.selected(constraints.node_selector)
            found.append(Objection("node selector", others, _NOT_SELECTED))
        if constraints.node_affinity is not None:
            others = self.all ^ self.matching(constraints.node_affinity)
            found.append(Objection("node affinity", others, _NO_AFFINITY))
        return found

    def _taint_objections(self, tolerations: tuple[Toleration, ...]) -> list[Objection]:
        if known := self._by_tolerations.get(tolerations):
            return known
        nodes = self.nodes

        def repels(taint: Taint) -> bool:
            return not any(toleration.tolerates(taint) for toleration in tolerations)

        def describe(position: int) -> str:
            taint = next(filter(repels, nodes[position].taints))
            text = f"has the taint {taint.key}, which the pod does not tolerate"
            return f"{text}. {_GPU_TAINT_REMEDY}" if taint.key == GPU_TAINT else text

        tainted = union(self._tainted[taint] for taint in filter(repels, self._tainted))
        found = self._by_tolerations[tolerations] = [
            Objection("cordon", self._cordoned if repels(_CORDON) else 0, _CORDONED),
            # The scheduler would bind a pod that tolerates the not-ready taint. It could not start.
            Objection("not ready", self._not_ready, _NOT_READY),
            Objection("taint", tainted, describe),
        ]
        return found
