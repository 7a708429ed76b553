"""Under `migMode: Auto`, turns MIG on where only that shows whether a GPU suits a pod.

Older drivers list no profiles while MIG is off, and `geometries/` does not know every model.
"""

from collections.abc import Sequence

from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE
from reslice.model.profiles import compute_slices, is_slice
from reslice.planning.demand import Entry
from reslice.planning.gpus.gpuinfo import Lock
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.state import CycleState


def discover_profiles(state: CycleState, unplaced: Sequence[Entry]) -> None:
    """One GPU at a time in the cluster, and none of a model that is known to lack the profiles."""
    nodes = state.nodes
    if not (unplaced and nodes.auto):
        return
    unlisted = [
        (n, gpu) for n in nodes.among(nodes.where(_has_unlisted)) for gpu in n.observed.unlisted
    ]
    if not unlisted or any(_is_being_tried(node, gpu) for node, gpu in unlisted):
        return
    listed = (gpu for node in nodes for gpu in node.observed.node.status.gpus)
    known = {gpu.model: gpu.grid.by_name for gpu in listed if gpu.grid and gpu.grid.profiles}
    candidates = [(node, gpu) for node, gpu in unlisted if _may_turn_on(node, gpu)]
    for entry in unplaced if candidates else ():
        wanted = entry.demand.wanted
        if not all(is_slice(profile) and compute_slices(profile) for profile in wanted):
            continue
        allowed = state.live_nodes_for(entry)
        for node, gpu in candidates:
            may_suit = gpu.model not in known or wanted.keys() <= known[gpu.model].keys()
            if may_suit and node.is_in(allowed):
                empty = node.gpus[gpu.index].but(idle=frozenset())
                nodes.put(node._replace(gpus={**node.gpus, gpu.index: empty}), makes_room=True)
                return


def _has_unlisted(node: NodeInfo) -> bool:
    return bool(node.observed.unlisted)


def _is_being_tried(node: NodeInfo, gpu: Gpu) -> bool:
    return WHOLE not in node.gpus[gpu.index].layout and not node.observed.outage


def _may_turn_on(node: NodeInfo, gpu: Gpu) -> bool:
    """Not beside an empty GPU of its model: the pod waits for another reason then."""
    info, observed = node.gpus[gpu.index], node.observed
    alike = {other.index for other in observed.node.status.gpus if other.model == gpu.model}
    is_needless = any(not node.gpus[index].layout for index in alike & observed.auto_gpus)
    return not (is_needless or info.taken or info.held) and info.traits.lock == Lock.NONE
