"""Whichever side wins a slice that is being withdrawn, no pod fails admission.

These are a few trials of each race. `benchmarks/races.py` runs many.
"""

import pytest

from tests.support import races
from tests.support.track import FAST_TICK, POD_WON, USUAL_TICK, failures, run_races

pytestmark = pytest.mark.cluster

TRIALS = {
    races.arrival: 3,
    races.stall_with_new_pod: 2,
    races.stall_with_retried_pod: 2,
    races.late_volume: 2,
    races.holder_finishes: 1,
    races.holder_is_deleted: 1,
    races.holder_is_force_deleted: 2,
    races.holder_vanishes_at_the_mark: 2,
    races.queued_bind: 2,
}


@pytest.fixture(scope="module")
def outcomes(plane, planner):
    drains = {race: TRIALS[race] for race in races.DRAINS}
    others = {race: trials for race, trials in TRIALS.items() if race not in drains}
    found = run_races(plane, others, nodes=4, tick=FAST_TICK)
    return found | run_races(plane, drains, nodes=3, tick=USUAL_TICK)


@pytest.mark.parametrize("race", TRIALS)
def test_no_pod_fails_admission(outcomes, race):
    assert failures(outcomes[race]) == {}
    assert outcomes[race].total() == TRIALS[race]


def test_a_pod_that_awaits_its_volume_keeps_the_slice(outcomes):
    assert outcomes[races.late_volume].keys() == {POD_WON}
