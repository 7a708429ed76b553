"""The nodes whose GPUs another plugin offers. A gated pod with room there is let go."""

from collections import Counter

from reslice.model.pods import Pod
from reslice.planning.bitsets import members, union
from reslice.planning.filters.nodesets import NodeSets
from reslice.planning.state import CycleState


class OtherPlugins:
    def __init__(self, state: CycleState) -> None:
        # An explanation's thread gets here too, so this must use none of the plan's groupings.
        ours = state.nodes.served
        others = state.snapshot.nodes if ours.bit_count() < len(state.snapshot.nodes) else ()
        self._spare = {
            node.name: Counter(node.allocatable)
            for node in others
            if not ((info := state.nodes.get(node.name)) and info.is_in(ours))
            and any(n and name.startswith("nvidia.com/") for name, n in node.allocatable.items())
        }
        self._nodes = NodeSets([node for node in others if node.name in self._spare])
        for name, spare in self._spare.items():
            for pod in state.pods.bound.get(name, ()):
                if not (pod.finished or pod.placeholder):
                    spare.subtract(pod.requests)

    def node_for(self, pod: Pod) -> str | None:
        nodes = self._nodes
        if not nodes.all:
            return None
        refused = union(rejection.nodes for rejection in nodes.rejections(pod.constraints))
        for name in (nodes.nodes[at].name for at in members(nodes.all & ~refused)):
            if all(self._spare[name][resource] >= n for resource, n in pod.requests.items()):
                return name
        return None

    def take(self, pod: Pod, node: str) -> None:
        self._spare[node].subtract(pod.requests)
