from collections import defaultdict

import pytest

from reslice.model.annotations import decode_layout
from reslice.model.families import family_of
from reslice.model.nodes import parse_node
from reslice.model.profiles import compute_slices
from reslice.planner.metrics import (
    MAX_PROFILES,
    Capacity,
    capacity,
    count_slices,
    lost_to_fragmentation,
)
from tests.support.builders import H100, node


def counts_of(*gpus):
    return count_slices([parse_node(node(f"n{number}", gpu)) for number, gpu in enumerate(gpus)])


@pytest.mark.parametrize(
    ("model", "held", "expected"),
    [
        (H100, "", Capacity(held=0, available=7)),
        (H100, "7g.80gb@0", Capacity(held=7)),
        (H100, "1g.10gb@6", Capacity(held=1, available=6)),
        (H100, "1g.10gb@0", Capacity(held=1, available=5, fragmented=1)),
        (H100, "1g.10gb@0,1g.10gb@4", Capacity(held=2, available=3, fragmented=2)),
        (H100, "1g.10gb@0,1g.10gb@2,1g.10gb@4", Capacity(held=3, available=1, fragmented=3)),
        (H100, "3g.40gb@0", Capacity(held=3, available=3, fragmented=1)),
        ("A30", "1g.6gb@0,1g.6gb@2", Capacity(held=2, available=1, fragmented=1)),
        ("A30", "1g.6gb@0,1g.6gb@1", Capacity(held=2, available=2)),
        (H100, "3g.40gb@1", Capacity()),
    ],
)
def test_what_is_lost_is_what_better_places_would_gain(model, held, expected):
    assert capacity(family_of(model).grid, decode_layout(held)) == expected


@pytest.mark.parametrize("model", ["A30", H100])
def test_of_all_layouts_with_the_same_profiles_the_best_loses_nothing(model):
    grid, layouts = family_of(model).grid, [frozenset()]
    for instance in grid.masks:
        layouts += [old | {instance} for old in layouts if not grid.flaw(old | {instance})]
    room, best = defaultdict(int), defaultdict(int)
    for layout in layouts:
        for instance in layout:
            rest = layout - {instance}
            room[rest] = max(room[rest], compute_slices(instance.profile))

    def profiles(layout):
        return tuple(sorted(instance.profile for instance in layout))

    for layout in layouts:
        best[profiles(layout)] = max(best[profiles(layout)], room[layout])
    lost = {layout: lost_to_fragmentation(grid, layout) for layout in layouts}
    assert lost == {layout: best[profiles(layout)] - room[layout] for layout in layouts}


def test_idle_slices_are_in_nobodys_way_and_a_whole_gpu_has_no_mig_capacity():
    scattered = "1g.10gb@0=a/b,1g.10gb@4=split"
    counts = counts_of(scattered, scattered, "1g.10gb@0,1g.10gb@4", "whole=a/c")
    assert counts.capacity == Capacity(held=4, available=13, fragmented=4)
    assert counts.slices == {
        ("1g.10gb", "used"): 2,
        ("1g.10gb", "split"): 2,
        ("1g.10gb", "free"): 2,
        ("whole", "used"): 1,
    }


def test_forged_annotations_make_a_bounded_number_of_series():
    forged = [f"1g.{number}gb@0=state{number}" for number in range(100, 400)]
    slices = counts_of(*forged, "7g.80gb@0", "7g.80gb@0").slices
    assert (len(slices), sum(slices.values())) == (MAX_PROFILES + 1, 302)
    assert slices["7g.80gb", "free"] == 2
    assert {state for _, state in slices} == {"free", "other"}
