"""Which nodes the Cluster Autoscaler would take for idle although they are busy.

It rates a node that has its GPU label by `nvidia.com/gpu` alone, and as unused if there is none.
"""

from reslice.model.names import ACCELERATOR_LABELS
from reslice.model.neighbours.karpenter import POOL_LABEL
from reslice.model.profiles import WHOLE_GPU
from reslice.planning.nodes.observed import Observed

BUSY = 0.5
"""The default of its `--scale-down-gpu-utilization-threshold`."""


def needs_protection(observed: Observed) -> bool:
    node = observed.node
    if not node.has_provider or POOL_LABEL in node.labels:
        return False
    if node.labels.keys().isdisjoint(ACCELERATOR_LABELS):
        return False
    if node.has_scale_down_setting and not node.spec.busy:
        return False  # It is the administrator's.
    offered = node.allocatable.get(WHOLE_GPU, 0)
    if offered and offered - observed.unrequested.get(WHOLE_GPU, 0) >= BUSY * offered:
        return False
    parts = [
        gpu.occupied.bit_count() / (gpu.rules.grid.width or 1) for gpu in observed.gpus.values()
    ]
    return any(parts) and sum(parts) >= BUSY * len(node.status.gpus)
