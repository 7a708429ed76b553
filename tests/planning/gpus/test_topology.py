"""The choice of whole GPUs, against go-gpuallocator's answers and against brute force."""

import json
import random
from functools import cache
from itertools import combinations
from pathlib import Path

import pytest

from benchmarks.topology import symmetric, topologies
from reslice.planning.gpus import topology
from reslice.planning.gpus.topology import best_set, least_missed

RECORDED = json.loads(Path(__file__).with_name("topology-cases.json").read_text())
LINKS = {name: dict(enumerate(rows)) for name, rows in RECORDED["topologies"].items()}
PCIE, BRIDGED = LINKS["pcie-8-two-socket"], LINKS["bridge-8"]


def score(links, gpus):
    return sum(links[a][b] for a, b in combinations(gpus, 2))


def total_with(links, available, chosen):
    """The score of the best partition that holds `chosen`."""

    @cache
    def best(gpus):
        if len(gpus) < len(chosen) or len(chosen) == 1:
            return score(links, gpus) if len(chosen) > 1 else 0
        groups = combinations(gpus, len(chosen))
        return max(score(links, group) + best(gpus.difference(group)) for group in groups)

    return score(links, chosen) + best(frozenset(available).difference(chosen))


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["id"])
def test_it_matches_or_beats_go_gpuallocator(case):
    links, available = LINKS[case["topology"]], case["available"]
    chosen = best_set(links, available, case["required"], case["size"])
    assert len(set(chosen)) == len(case["chosen"])
    if chosen:
        assert set(case["required"]) <= set(chosen) <= set(available)
        assert score(links, chosen) >= score(links, case["chosen"])
        assert total_with(links, available, chosen) == case["partition_score"]


@pytest.mark.parametrize("seed", range(40))
def test_it_equals_brute_force_on_random_topologies(seed):
    dice = random.Random(seed)
    values = dice.choice([(10, 20), (10, 10, 10, 50, 1210), range(2000)])
    links = symmetric(14, lambda a, b: dice.choice(values))
    available = dice.sample(range(14), 1 + seed % 10)

    def merit(group):
        others = set(available).difference(group)
        return total_with(links, available, group), score(links, group), score(links, others)

    for size in range(1, len(available) + 1):
        required = set(dice.sample(available, min(size, dice.choice((0, 0, 1, 2)))))
        groups = [g for g in combinations(sorted(available), size) if required.issubset(g)]
        assert best_set(links, available, required, size) == max(groups, key=merit)


@pytest.mark.parametrize(
    ("links", "available", "size", "expected"),
    [
        (PCIE, [0, 1, 2, 3, 4, 5], 2, (4, 5)),
        (PCIE, [0, 1, 2, 3, 7], 1, (7,)),
        (BRIDGED, [0, 1, 2, 3, 4, 6, 7], 1, (4,)),
    ],
)
def test_among_equals_large_sets_stay_intact(links, available, size, expected):
    assert best_set(links, available, (), size) == expected


@pytest.mark.parametrize(("required", "size"), [((), 0), ((), -1), ((), 4), ((7,), 2), ((0, 1), 1)])
def test_an_impossible_request_gets_nothing(required, size):
    assert best_set(PCIE, [0, 1, 2, 2], required, size) == ()


def test_unknown_links_give_the_lowest_indices_and_one_side_of_a_link_is_enough():
    assert best_set({0: (), 9: (0,)}, [9, 3, 0, 5], [5], 2) == (0, 5)
    assert best_set({0: (), 3: BRIDGED[3]}, range(4), (), 2) == (2, 3)
    assert least_missed({}, {5, 2}) == [2, 5]


@pytest.mark.parametrize("size", [1, 2, 3, 8, 31, 32, 63, 64])
def test_among_64_gpus_bridges_stay_whole_and_even_splits_are_the_best(size):
    links = topologies(64, seed=0)["bridged pairs"]
    for required in ((), (37,)):
        chosen = best_set(links, range(64), required, size)
        assert len(set(chosen)) == size
        assert set(required) <= set(chosen)
        assert sum(gpu ^ 1 in chosen for gpu in chosen) == size // 2 * 2
        if 64 % size == 0:
            assert score(links, chosen) == score(links, range(size))


def test_the_search_for_large_nodes_comes_close_to_the_exact_one(monkeypatch):
    def total(links, size):
        return total_with(links, range(10), best_set(links, range(10), (), size))

    cases = [(topologies(10, seed)["random"], size) for seed in range(8) for size in (3, 4, 5, 7)]
    exact = [total(*case) for case in cases]
    monkeypatch.setattr(topology, "EXACT_GPUS", 0)
    assert sum(total(*case) for case in cases) >= 0.98 * sum(exact)


def test_the_least_missed_are_loners_and_then_the_partners_of_those_taken():
    free = [0, 1, 2, 3, 4, 6, 7]
    least_missed(BRIDGED, free).clear()  # The cache must not be the caller's to change.
    assert least_missed(BRIDGED, free) == [4, 6, 7, 0, 1, 2, 3]
