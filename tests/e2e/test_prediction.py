"""`simulate` against the real scheduler, on a trace whose order depends on the gate."""

import pytest

from benchmarks.prediction import observed, predicted
from reslice.model.traces import Job
from reslice.planning.replay.objects import ORDERED, UNORDERED

pytestmark = pytest.mark.cluster

JOBS = [
    Job("first", 0, 6, "4g.40gb"),
    Job("large", 3, 1, "7g.80gb"),
    Job("same", 3, 1, "4g.40gb"),
]


def in_order(waits):
    return [job.name for job in sorted(JOBS, key=lambda job: job.arrival_s + waits[job.name])]


@pytest.mark.parametrize(
    ("mode", "order"),
    [(UNORDERED, ["first", "same", "large"]), (ORDERED, ["first", "large", "same"])],
    ids=["unordered", "ordered"],
)
def test_pods_start_in_the_predicted_order(stage, mode, order):
    assert in_order(predicted(JOBS, 1, 1, mode)) == order
    assert in_order(observed(stage, JOBS, 1, 1, mode)) == order
