"""Which whole GPUs to hand out together, by how well they are connected.

`links[i][j]` scores a pair, and a set scores the sum of its pairs. A row may be missing or empty.
A partition splits the free GPUs into groups of the size asked for, and one smaller group of the
rest. It scores the sum of its groups, so the best one also serves the requests that follow.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import combinations
from operator import add

EXACT_GPUS = 16
"""Each further GPU would about triple the search."""
_SWAP_ROUNDS = 20

Links = Mapping[int, Sequence[int]]
_Pairs = list[list[int]]
"""By position among the free GPUs."""


def best_set(
    links: Links, available: Collection[int], required: Collection[int], size: int
) -> tuple[int, ...]:
    """The best group of any best partition. Among equals, the one that the others miss least.

    Empty if the request cannot be met. Beyond `EXACT_GPUS`, the partition may not be the best.
    """
    free, wanted = sorted(set(available)), set(required)
    if size < 1 or not len(wanted) <= size <= len(free) or not wanted.issubset(free):
        return ()
    pairs = _pairs(links, free)
    pinned = [position for position, gpu in enumerate(free) if gpu in wanted]
    search = _exact if len(free) <= EXACT_GPUS else _approximate
    return tuple(free[position] for position in sorted(search(pairs, pinned, size)))


def least_missed(links: Links, free: Collection[int]) -> list[int]:
    """Each next one is the least connected to those that would remain."""
    return list(_least_missed(tuple((gpu, tuple(links.get(gpu, ()))) for gpu in sorted(set(free)))))


@lru_cache(maxsize=4096)
def _least_missed(rows: tuple[tuple[int, tuple[int, ...]], ...]) -> tuple[int, ...]:
    free = [gpu for gpu, _ in rows]
    pairs = _pairs(dict(rows), free)
    ties = dict(enumerate(map(sum, pairs)))
    order = []
    while ties:
        lost = min(ties, key=ties.__getitem__)
        ties = {other: tie - pairs[lost][other] for other, tie in ties.items() if other != lost}
        order.append(free[lost])
    return tuple(order)


def _pairs(links: Links, free: list[int]) -> _Pairs:
    """One GPU's word is enough, since the other may not have been read."""
    rows = [links.get(gpu, ()) for gpu in free]
    said = [[row[gpu] if gpu < len(row) else 0 for gpu in free] for row in rows]
    places = range(len(free))
    return [[max(said[a][b], said[b][a]) if a != b else 0 for b in places] for a in places]


def _exact(pairs: _Pairs, pinned: list[int], size: int) -> list[int]:
    """Sets are bit masks here."""
    places, everyone = range(len(pairs)), (1 << len(pairs)) - 1
    groups, rest = divmod(len(pairs), size)
    scores = _scores(pairs)
    totals = _BestTotals(scores, size)
    bits, held = [1 << place for place in places], sum(1 << place for place in pinned)
    others = combinations([bit for bit in bits if not bit & held], size - len(pinned))
    candidates = [sum(companions, held) for companions in others]
    candidates.sort(key=lambda group: (scores[group], scores[everyone ^ group]), reverse=True)
    best_rest = max(scores[sum(group)] for group in combinations(bits, rest))
    best_other = max(scores[sum(group)] for group in combinations(bits, size)) if pinned else 0
    chosen, best = 0, -1
    for group in candidates:
        # With nothing pinned, each partition that has a better group than this has been seen.
        other = best_other if pinned else scores[group]
        if scores[group] + (groups - 1) * other + best_rest <= best:
            break
        if (total := scores[group] + totals[everyone ^ group]) > best:
            chosen, best = group, total
    return [place for place in places if chosen >> place & 1]


def _scores(pairs: _Pairs) -> list[int]:
    """Of every set. Each GPU doubles the list."""
    scores = [0]
    for place, row in enumerate(pairs):
        gains = [0]
        for score in row[:place]:
            gains += [gain + score for gain in gains]
        scores += list(map(add, scores, gains))
    return scores


class _BestTotals(dict[int, int]):
    """The score of each set's best partition, found when first asked for."""

    def __init__(self, scores: list[int], size: int) -> None:
        self._scores, self._size = scores, size

    def __missing__(self, gpus: int) -> int:
        scores, size, count = self._scores, self._size, gpus.bit_count()
        if count <= size or size == 1:
            return scores[gpus] if count <= size else 0
        # The small group goes first. Full ones have no order, so the first GPU's goes next.
        first, wanted = (0, count % size) if count % size else (gpus & -gpus, size - 1)
        others = gpus ^ first
        totals = scores if count <= 2 * size else self
        # By bytes, whose subsets are few enough to be listed once.
        lows, highs = _subsets(others & 0xFF), _subsets(others & ~0xFF)
        best = 0
        for taken in range(max(0, wanted + 1 - len(highs)), min(wanted + 1, len(lows))):
            few, many = lows[taken], highs[wanted - taken]
            if len(few) > len(many):
                few, many = many, few
            for part in few:
                group, left = first | part, others ^ part
                for more in many:
                    if (total := scores[group + more] + totals[left - more]) > best:
                        best = total
        self[gpus] = best
        return best


@cache
def _subsets(gpus: int) -> list[list[int]]:
    """By size."""
    bits = [1 << place for place in range(gpus.bit_length()) if gpus >> place & 1]
    return [list(map(sum, combinations(bits, size))) for size in range(len(bits) + 1)]


def _approximate(pairs: _Pairs, pinned: list[int], size: int) -> list[int]:
    groups = _grown(pairs, pinned, size)
    for _ in range(_SWAP_ROUNDS):
        swapped = [_swap(pairs, pinned, one, other) for one, other in combinations(groups, 2)]
        if not any(swapped):
            break

    def merit(group: list[int]) -> tuple[int, int]:
        inner = sum(pairs[a][b] for a, b in combinations(group, 2))
        return inner, -sum(sum(pairs[place]) for place in group)

    return groups[0] if pinned else max((g for g in groups if len(g) == size), key=merit)


def _grown(pairs: _Pairs, pinned: list[int], size: int) -> list[list[int]]:
    """Each group starts at the strongest link that is left, and takes its closest neighbours."""
    left = [place for place in range(len(pairs)) if place not in pinned]
    groups, group = [], list(pinned)
    while left:
        if len(group) == size:
            groups.append(group)
            group = []
        pulls = [_pull(pairs, p, group) if group else max(pairs[p][q] for q in left) for p in left]
        strongest = max(pulls)
        closest = [place for place, pull in zip(left, pulls, strict=True) if pull == strongest]
        group.append(min(closest, key=lambda place: _pull(pairs, place, left)))
        left.remove(group[-1])
    return [*groups, group]


def _swap(pairs: _Pairs, pinned: list[int], one: list[int], other: list[int]) -> bool:
    """Makes the best exchange between two groups, if any gains."""
    urges = {place: _pull(pairs, place, other) - _pull(pairs, place, one) for place in one + other}
    movable = [place for place in one if place not in pinned]
    gains = ((urges[a] - urges[b] - 2 * pairs[a][b], a, b) for a in movable for b in other)
    gain, a, b = max(gains, default=(0, 0, 0))
    if gain > 0:
        one[one.index(a)], other[other.index(b)] = b, a
    return gain > 0


def _pull(pairs: _Pairs, place: int, group: Iterable[int]) -> int:
    return sum(map(pairs[place].__getitem__, group))
