"""Whichever side wins a slice that is being withdrawn, no pod fails admission.

These are a few trials of each race. `benchmarks/races.py` runs many.
"""

import pytest

from tests.support import races
from tests.support.track import POD_WON, failures, run_races

pytestmark = pytest.mark.cluster

TRIALS = {
    races.arrival: 3,
    races.stall_with_new_pod: 2,
    races.stall_with_retried_pod: 2,
    races.late_volume: 2,
    races.holder_finishes: 1,
    races.holder_is_deleted: 1,
    races.holder_is_force_deleted: 2,
    races.queued_bind: 2,
}


@pytest.fixture(scope="module")
def outcomes(plane, planner):
    return run_races(plane, TRIALS, nodes=4)


@pytest.mark.parametrize("race", TRIALS)
def test_no_pod_fails_admission(outcomes, race):
    assert failures(outcomes[race]) == {}
    assert outcomes[race].total() == TRIALS[race]


def test_a_pod_that_awaits_its_volume_keeps_the_slice(outcomes):
    assert outcomes[races.late_volume].keys() == {POD_WON}
