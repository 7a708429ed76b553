"""Under `migMode: Auto`, turns MIG on where only that shows whether a GPU suits a pod.

Older drivers list no profiles while MIG is off, and `geometries/` does not know every model.
"""

from collections.abc import Sequence

from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE
from reslice.model.profiles import compute_slices, is_slice
from reslice.planning.gpus.spaces import Lock
from reslice.planning.nodes.sites import Site
from reslice.planning.placing.board import Board
from reslice.planning.placing.queues import Queue


def probe(board: Board, left_over: Sequence[Queue]) -> None:
    """One GPU at a time in the cluster, and none of a model that is known to lack the profiles."""
    auto = [site for site in board.sites if site.survey.auto_gpus]
    gpus = [(site, gpu) for site in auto for gpu in site.survey.unlisted]
    if not gpus or any(_is_being_probed(site, gpu) for site, gpu in gpus):
        return
    listed = (gpu for site in board.sites for gpu in site.survey.node.status.gpus)
    known = {gpu.model: gpu.grid.by_name for gpu in listed if gpu.grid and gpu.grid.profiles}
    for queue in left_over:
        if not queue.head or not all(is_slice(p) and compute_slices(p) for p in queue.wanted):
            continue
        nodes = board.live_nodes_for(queue.head)
        for site, gpu in gpus:
            may_suit = gpu.model not in known or queue.wanted.keys() <= known[gpu.model].keys()
            if site.is_in(nodes) and may_suit and _turn_on(board, site, gpu):
                return


def _is_being_probed(site: Site, gpu: Gpu) -> bool:
    return WHOLE not in site.spaces[gpu.index].layout and not site.survey.outage


def _turn_on(board: Board, site: Site, gpu: Gpu) -> bool:
    """Not beside an empty GPU of its model: the pod waits for another reason then."""
    space, survey = site.spaces[gpu.index], site.survey
    alike = {other.index for other in survey.node.status.gpus if other.model == gpu.model}
    is_needless = any(not site.spaces[index].layout for index in alike & survey.auto_gpus)
    if is_needless or space.taken or space.closed or space.traits.lock != Lock.NONE:
        return False
    board.rearrange(site, {**site.spaces, gpu.index: space.but(idle=frozenset())})
    return True
