"""A few of the races that `python -m benchmarks.dra` runs by the hundred."""

import pytest

from tests.support.dra_races import run_dra_races
from tests.support.track import failures

pytestmark = pytest.mark.cluster


def test_no_two_pods_are_bound_for_the_same_slots_as_a_gpu_changes(plane):
    outcomes = run_dra_races(plane, 4, nodes=1)
    assert (failures(outcomes), outcomes.total()) == ({}, 4)
