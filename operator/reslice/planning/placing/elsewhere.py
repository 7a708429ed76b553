"""The nodes whose GPUs another plugin offers. A gated pod with room there is let go."""

from collections import Counter

from reslice.model.pods import Pod
from reslice.planning.bitsets import members, union
from reslice.planning.filters.nodesets import NodeSets
from reslice.planning.placing.board import Board
from reslice.planning.snapshot import Snapshot


class Elsewhere:
    def __init__(self, board: Board, snapshot: Snapshot) -> None:
        ours = {site.name for site in board.sites if site.survey.is_served}
        self._spare = {
            node.name: Counter(node.allocatable)
            for node in snapshot.nodes
            if node.name not in ours
            and any(n and name.startswith("nvidia.com/") for name, n in node.allocatable.items())
        }
        self._nodes = NodeSets([node for node in snapshot.nodes if node.name in self._spare])
        for pod in snapshot.pods if self._spare else ():
            if pod.node and pod.node in self._spare and not (pod.finished or pod.placeholder):
                self._spare[pod.node].subtract(pod.requests)

    def node_for(self, pod: Pod) -> str | None:
        nodes = self._nodes
        if not nodes.all:
            return None
        refused = union(objection.nodes for objection in nodes.objections(pod.constraints))
        for name in (nodes.nodes[at].name for at in members(nodes.all & ~refused)):
            if all(self._spare[name][resource] >= n for resource, n in pod.requests.items()):
                return name
        return None

    def take(self, pod: Pod, node: str) -> None:
        self._spare[node].subtract(pod.requests)
