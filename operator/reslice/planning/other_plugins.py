"""The nodes whose GPUs another plugin offers. A gated pod with room there is let go."""

from collections import Counter

from reslice.model.pods import Pod
from reslice.model.profiles import resource_of
from reslice.planning.bitsets import NodeMask, from_flags, members
from reslice.planning.filters.changes import is_on_node
from reslice.planning.filters.nodesets import NodeSets
from reslice.planning.memo import Memo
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
            for pod in filter(is_on_node, state.pods.bound.get(name, ())):
                spare.subtract(pod.requests)
        self._with_some = Memo(self._nodes_with_some)

    def __bool__(self) -> bool:
        return bool(self._nodes.all)

    def node_for(self, pod: Pod) -> str | None:
        nodes = self._nodes
        if not nodes.all or (pod.selection and pod.selection.parts):
            return None
        among = nodes.match(pod.constraints).suitable
        for kind in pod.slices:
            among &= self._with_some[resource_of(kind)]
        for name in (nodes.nodes[at].name for at in members(among)):
            if all(self._spare[name][resource] >= n for resource, n in pod.requests.items()):
                return name
        return None

    def take(self, pod: Pod, node: str) -> None:
        spare = self._spare[node]
        spare.subtract(pod.requests)
        for resource in (name for name in self._with_some if spare[name] <= 0):
            self._with_some[resource] &= ~self._nodes.named(node)

    def give_back(self, pod: Pod, node: str) -> None:
        spare = self._spare[node]
        spare.update(pod.requests)
        for resource in (name for name in self._with_some if spare[name] > 0):
            self._with_some[resource] |= self._nodes.named(node)

    def _nodes_with_some(self, resource: str) -> NodeMask:
        return from_flags([self._spare[node.name][resource] > 0 for node in self._nodes.nodes])
