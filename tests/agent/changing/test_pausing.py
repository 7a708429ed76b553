"""When the clients are paused, over days."""

import itertools

from reslice.agent.changing.jobs import Failure
from reslice.agent.changing.pausing import Pauses
from reslice.agent.hardware.devices import Obstacle


def failure(at):
    return Failure(frozenset(), True, "held", Obstacle.OTHER_CLIENT, 1, at, at)


def rests_between_pauses(pauses, seconds):
    """Of a GPU whose switch fails every 10 s."""
    beginnings = []
    for now in seconds:
        before, pauses = pauses, pauses.after({0: failure(now)}, {0: False}, now)
        if pauses.ends_at and not before.ends_at:
            beginnings.append(now)
    return pauses, [(b - a - 60) // 60 for a, b in itertools.pairwise(beginnings)]


def test_pauses_in_vain_grow_rarer_until_the_gpu_has_its_mode():
    pauses, minutes = rests_between_pauses(Pauses(), range(0, 24 * 3600, 10))
    assert minutes == [5, 20, 80, 320, 360, 360]

    pauses = pauses.after({}, {0: True}, 24 * 3600)

    assert rests_between_pauses(pauses, range(24 * 3600, 25 * 3600, 10))[1] == [5, 20]


def test_a_failure_from_before_the_rest_ended_begins_no_pause():
    resting = Pauses(None, {0: True}, in_vain=1, ended_at=0)

    assert resting.after({0: failure(299)}, {0: False}, 400).ends_at is None
    assert resting.after({0: failure(301)}, {0: False}, 400).ends_at == 460
