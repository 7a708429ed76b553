"""What the GPU Operator's validator needs of a node: some capacity under NVIDIA's names.

Without any, as when all GPUs are in MIG mode and empty, validation fails. A driver upgrade then
leaves the node cordoned, and by default goes on to no other node.
"""

from collections import defaultdict

from reslice.model.annotations import State
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Instance
from reslice.model.profiles import MIG_PREFIX, WHOLE_GPU, compute_slices
from reslice.model.shares import shape_of
from reslice.planning.gpus.spaces import Gpus
from reslice.planning.nodes.survey import Survey

VALIDATOR_LABEL = "nvidia.com/gpu.deploy.operator-validator"
_COUNTED = (WHOLE_GPU, MIG_PREFIX)
"""Both are prefixes to the validator."""
_NEVER_OFFERED = (State.INCOMPLETE, State.SPLIT)


def candidates(survey: Survey, spaces: Gpus) -> list[tuple[str, list[int]]]:
    """Profiles that would satisfy it, smallest first, each with its GPUs. None if none is needed.

    No GPU is switched to MIG mode for this.
    """
    # During a driver upgrade, the value is `paused-for-driver-upgrade`.
    if not survey.node.labels.get(VALIDATOR_LABEL, "").startswith(("true", "paused")):
        return []
    status = survey.node.status
    gpus = [gpu for gpu in status.gpus if gpu.index in spaces]
    found: dict[tuple[int, int, str], list[int]] = defaultdict(list)
    for gpu in gpus:
        states = status.states.get(gpu.index, {})
        offered = (i for i in spaces[gpu.index].layout if states.get(i) not in _NEVER_OFFERED)
        if any(_counts(survey, gpu, instance) for instance in offered):
            return []
    for gpu in gpus:
        if gpu.grid and WHOLE not in spaces[gpu.index].layout:
            for profile in gpu.grid.profiles:
                if _counts(survey, gpu, Instance(profile.name, 0)):
                    rank = profile.size, compute_slices(profile.name), profile.name
                    found[rank].append(gpu.index)
    return [(name, indices) for (_, _, name), indices in sorted(found.items())]


def _counts(survey: Survey, gpu: Gpu, instance: Instance) -> bool:
    return shape_of(survey.allotment.rules, gpu, instance).resource.startswith(_COUNTED)
