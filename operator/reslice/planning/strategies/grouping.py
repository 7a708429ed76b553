"""Where an ordered pod goes: beside pods that end when it does, so that GPUs empty in one go.

A freed slice is not handed on there, so carving is cheap, and reusing an idle one only breaks ties.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

from reslice.model.layouts import WHOLE, Instance, Slice
from reslice.model.pods import Pod
from reslice.model.profiles import compute_slices
from reslice.planning.gpus.gpuinfo import CREATED, DESTROYED, SWITCHED, GpuInfo
from reslice.planning.gpus.rules import Rules
from reslice.planning.nodes.choices import Choice
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.strategies.forecasts import TYPICAL_SECONDS, Forecast

# Penalties. Their ratios were tuned on synthetic traces, and matter little within a factor of two.
STRANDED_COMPUTE = 10
STRANDED_SLOT = 3
LOST_PLACEMENT = 0.05
CHANGED_INSTANCE = 0.02
NEIGHBOUR = -1
"""For a pod that states no duration: a GPU with many pods is the last to empty anyway."""
GPU_DELAYED = 3 / 3600
"""For each second by which the GPU empties later."""
HALF_DELAYED = 5 / 3600
ENDS_EARLY = 1 / 3600
"""Which leaves a gap that is of use only to another small pod."""
EARLIEST_SECONDS = 2 * 3600
"""Without this limit, pods would shun the very GPUs that will not empty anyway."""


class Spot(NamedTuple):
    choice: Choice
    strands_compute: bool


class _Way(NamedTuple):
    penalty: float
    strands_compute: bool
    cost: int
    instance: Instance
    half: frozenset[Instance] | None
    """The taken instances in its half of the GPU, unless it fills that half."""


def best_spot(pod: Pod, nodes: Iterable[NodeInfo], forecast: Forecast) -> Spot | None:
    """For a pod with one slice. It strands compute only where every place would."""
    rated = (way for node in nodes for way in _rated(pod, node, forecast))
    if (best := min(rated, key=lambda entry: entry[:2], default=None)) is None:
        return None
    strands_compute, _, node, gpu, way = best
    return Spot(Choice(node, way.cost, (Slice(gpu, way.instance),)), strands_compute)


def _rated(
    pod: Pod, node: NodeInfo, forecast: Forecast
) -> Iterator[tuple[bool, float, NodeInfo, int, _Way]]:
    (profile,), own = pod.slices, pod.duration or TYPICAL_SECONDS
    for gpu, info in node.gpus_for(pod.memory_request).items():
        if not (ways := _ways(info, profile)):
            continue
        stays = forecast.stays(node, gpu)
        beyond = own - max((stay.seconds for stay in stays.values()), default=0)
        common = GPU_DELAYED * beyond if beyond > 0 else ENDS_EARLY * min(-beyond, EARLIEST_SECONDS)
        common += 0 if pod.duration else NEIGHBOUR * len(stays)
        for way in ways:
            penalty = common + way.penalty
            if way.half is not None:
                last = max((stays[instance].seconds for instance in way.half), default=0)
                penalty += HALF_DELAYED * max(own - last, 0)
            yield way.strands_compute, penalty, node, gpu, way


@lru_cache(maxsize=1 << 14)
def _ways(info: GpuInfo, profile: str) -> list[_Way]:
    """Those that need no change of mode, and where nothing has been failing."""
    rules, before, ways = info.rules, info.occupied | info.held, []
    lower = (1 << rules.grid.width // 2) - 1
    for cost, instance in info.options[profile]:
        if cost >= SWITCHED:
            continue
        mask = rules.masks[instance]
        after, half = before | mask, lower if mask & lower else rules.masks[WHOLE] ^ lower
        compute = rules.compute_left(before) - rules.compute_left(after) - compute_slices(profile)
        penalty = (
            STRANDED_COMPUTE * compute
            + STRANDED_SLOT * (_usable(rules, before) & ~_usable(rules, after) & ~mask).bit_count()
            + LOST_PLACEMENT * (rules.placements_left(before) - rules.placements_left(after))
            + CHANGED_INSTANCE * (cost // DESTROYED + (cost >= CREATED))
        )
        beside = frozenset(other for other in info.taken if rules.masks[other] & half)
        ways.append(_Way(penalty, compute > 0, cost, instance, beside if half & ~mask else None))
    return ways


def _usable(rules: Rules, occupied: int) -> int:
    return reduce(or_, (mask for mask in rules.grid.masks.values() if not mask & occupied), 0)
