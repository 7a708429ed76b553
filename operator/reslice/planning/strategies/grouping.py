"""Where an ordered pod goes: beside pods that end when it does, so that GPUs empty in one go.

A freed slice is not handed on there, so carving is cheap, and reusing an idle one only breaks ties.
"""

import math
from collections.abc import Iterable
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
from reslice.planning.strategies.forecasts import TYPICAL_SECONDS, Forecast, Stay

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
    (profile,), own = pod.slices, pod.duration or TYPICAL_SECONDS
    per_neighbour = 0 if pod.duration else NEIGHBOUR
    least, best, seen_empty = (True, math.inf), None, set()
    for node in nodes:
        for index, gpu in node.gpus_for(pod.restriction).items():
            if gpu in seen_empty or not (ways := _ways(gpu, profile)):
                continue
            if not gpu.taken:
                seen_empty.add(gpu)
            # Times only add to the penalty, and are dear to work out.
            neighbours = per_neighbour * len(gpu.taken)
            strands, floor = _least_penalty(gpu, profile)
            if (strands, floor + neighbours) > least:
                continue
            stays = forecast.stays(node, index)
            common = _delay(own, stays.values()) + neighbours
            for way in ways:
                penalty = common + way.penalty
                if way.half is not None:
                    last = max([stays[instance].seconds for instance in way.half], default=0)
                    penalty += HALF_DELAYED * max(own - last, 0)
                if (way.strands_compute, penalty) < least:
                    least = way.strands_compute, penalty
                    best = Choice(node, way.cost, (Slice(index, way.instance),))
    return best and Spot(best, least[0])


def _delay(seconds: float, stays: Iterable[Stay]) -> float:
    """Returns the penalty for ending at another time than the last pod of the GPU."""
    beyond = seconds - max([stay.seconds for stay in stays], default=0)
    return GPU_DELAYED * beyond if beyond > 0 else ENDS_EARLY * min(-beyond, EARLIEST_SECONDS)


@lru_cache(maxsize=1 << 14)
def _ways(gpu: GpuInfo, profile: str) -> list[_Way]:
    """Those that need no change of mode, and where nothing has been failing."""
    rules, before, ways = gpu.rules, gpu.occupied | gpu.held, []
    lower = (1 << rules.grid.width // 2) - 1
    for cost, instance in gpu.options[profile]:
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
        beside = frozenset(other for other in gpu.taken if rules.masks[other] & half)
        ways.append(_Way(penalty, compute > 0, cost, instance, beside if half & ~mask else None))
    return ways


@lru_cache(maxsize=1 << 14)
def _least_penalty(gpu: GpuInfo, profile: str) -> tuple[bool, float]:
    return min((way.strands_compute, way.penalty) for way in _ways(gpu, profile))


def _usable(rules: Rules, occupied: int) -> int:
    return reduce(or_, (mask for mask in rules.grid.masks.values() if not mask & occupied), 0)
