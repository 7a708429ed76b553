"""Shares the many slices of one pod out among a node's GPUs, by counts.

Best fit packs like slices together, and can run out of steps where each GPU needs a mix.
"""

from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from operator import mul, sub
from typing import NamedTuple

from reslice.model.hardware import MAX_SLOTS
from reslice.model.layouts import Instance, Slice
from reslice.model.profiles import compute_slices
from reslice.planning.gpus.gpuinfo import GpuInfo, Gpus

MIXING_STEPS = 10_000
"""Per pod and node. A step considers one load for one GPU."""

_Counts = tuple[int, ...]
_Way = tuple[Instance, ...]


class _Loads(NamedTuple):
    """The parts of a request that one GPU can hold."""

    ways: Mapping[_Counts, _Way]
    fullest: tuple[_Counts, ...]


def share_out(
    gpus: Gpus, wanted: Mapping[str, int], sizes: Mapping[str, int]
) -> tuple[Slice, ...] | None:
    """Within its steps it misses no way, though it may not find the cheapest."""
    request = tuple((profile, min(count, MAX_SLOTS)) for profile, count in wanted.items())
    loads_of = [(gpu, _loads(info, request)) for gpu, info in gpus.items()]
    slots = tuple(sizes[profile] for profile in wanted)
    measures = [  # Of what a GPU can run out of: slots, compute, media engines and each profile.
        slots,
        tuple(map(compute_slices, wanted)),
        tuple(int("+me" in profile) for profile in wanted),
        *(tuple(int(other == profile) for other in wanted) for profile in wanted),
    ]
    most = [[max(_weight(n, m) for n in loads.fullest) for m in measures] for _, loads in loads_of]
    room = [[sum(column) for column in zip(*most[at:], strict=True)] for at in range(len(gpus))]
    steps = MIXING_STEPS

    @cache
    def rest(at: int, missing: _Counts) -> tuple[Slice, ...] | None:
        nonlocal steps
        if not any(missing):
            return ()
        if at == len(gpus) or steps <= 0:
            return None
        limits = list(zip(measures, room[at], strict=True))
        if any(_weight(missing, measure) > left for measure, left in limits):
            return None
        gpu, (ways, fullest) = loads_of[at]
        steps -= len(fullest)

        def strain(load: _Counts) -> tuple[list[float], _Counts]:
            """The load that relieves the scarcest measure most leaves the most choice."""
            after = tuple(map(sub, missing, load))
            shares = (_weight(after, m) / left for m, left in limits if left)
            return sorted(shares, reverse=True), load

        for load in sorted({tuple(map(min, n, missing)) for n in fullest}, key=strain):
            after = tuple(map(sub, missing, load))
            is_full = ways.keys().isdisjoint(_one_more(load, after))
            if is_full and (tail := rest(at + 1, after)) is not None:
                return (*(Slice(gpu, instance) for instance in ways[load]), *tail)
        return None

    return rest(0, tuple(wanted.values()))


def _weight(counts: _Counts, measure: _Counts) -> int:
    return sum(map(mul, counts, measure))


@lru_cache(maxsize=256)
def _loads(info: GpuInfo, request: tuple[tuple[str, int], ...]) -> _Loads:
    """Of ways with the same counts in the same slots, only the cheapest is built upon."""
    masks = info.rules.grid.masks
    found: dict[tuple[_Counts, int], tuple[int, _Way]] = {((0,) * len(request), 0): (0, ())}
    for at, (profile, most) in enumerate(request):
        latest = found
        for _ in range(most):
            longer = [
                (cost + price, (*way, instance), _added(counts, at), occupied | masks[instance])
                for (counts, occupied), (cost, way) in latest.items()
                for price, instance in info.options[profile]
                if not occupied & masks[instance]
            ]
            latest = {
                (counts, occupied): (cost, way)
                for cost, way, counts, occupied in sorted(longer, reverse=True)
                if info.idle.issuperset(way) or info.rules.allows(info.taken.union(way))
            }
            found |= latest
    dearest_first = sorted(found.items(), key=lambda entry: entry[1], reverse=True)
    ways = {counts: way for (counts, _), (_, way) in dearest_first}
    limits = tuple(most for _, most in request)
    return _Loads(ways, tuple(n for n in ways if ways.keys().isdisjoint(_one_more(n, limits))))


def _one_more(load: _Counts, missing: _Counts) -> Iterator[_Counts]:
    return (_added(load, at) for at, count in enumerate(missing) if count)


def _added(load: _Counts, at: int) -> _Counts:
    return (*load[:at], load[at] + 1, *load[at + 1 :])
