"""Each of the observer's checks of sized and evicted pods can fail."""

import pytest

from tests.chaos.evidence import VGPU, WHOLE, Pod, Run, Terms
from tests.chaos.test_observer import PROFILE, failing, pod, verdict

MISPLACED = "pods on other GPUs than assigned"
LIMITS = "pods with other limits than theirs"
OVERCOMMITTED = "GPUs with too much memory or cores given out"
EVICTED = "pods evicted without the right"
TERMS = [Terms(0, VGPU, [0, 1], [WHOLE], 4)]


def sized(name, at=10, mib=9000, gpu=0, limit=None, **fields):
    runs = {"main": Run(at + 2, at + 8, (f"GPU-{gpu}",), (limit or mib,))}
    return pod(name, at, **{"profile": VGPU, "mib": mib, "assigned": [0], "runs": runs, **fields})


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (sized("b", cores=60), set()),
        (sized("b", gpu=1), {MISPLACED}),
        (sized("b", mib=1000, limit=9000), {LIMITS}),
        (sized("b", mib=14034), set()),
        (sized("b", mib=14035), {OVERCOMMITTED}),
        (sized("b", at=19, mib=14035), set()),
        (sized("b", cores=61), {OVERCOMMITTED}),
    ],
)
def test_a_request_by_memory_gets_its_gpu_its_limit_and_its_room(second, expected):
    assert failing(verdict(sized("a", cores=40), second, terms=TERMS)) == expected


def test_all_cores_mean_no_other_sharer():
    found = verdict(sized("a"), sized("b", cores=100), terms=TERMS)
    assert failing(found) == {OVERCOMMITTED}


@pytest.mark.parametrize(
    ("victim", "claimant", "expected"),
    [
        ({}, {"priority": 1}, set()),
        ({"movable": True}, {}, set()),
        ({}, {}, {EVICTED}),
        ({"movable": True, "priority": 1}, {}, {EVICTED}),
        ({"protected": True}, {"priority": 1}, {EVICTED}),
        ({}, {"priority": 1, "submitted": 17}, {EVICTED}),
        ({}, {"priority": 1, "bound": 9}, {EVICTED}),
    ],
)
def test_an_eviction_needs_a_pod_that_waits_and_may_ask_for_it(victim, claimant, expected):
    again = pod("a-again", 50, job="a", submitted=20)
    found = verdict(pod("a", evicted=15, **victim), pod("b", 30, **claimant), again)
    assert failing(found) == expected


@pytest.mark.parametrize(("ended", "expected"), [(14, set()), (9, {EVICTED})])
def test_a_pod_that_was_deleted_while_it_waited_justifies_no_later_eviction(ended, expected):
    gone = Pod("b", "a", PROFILE, priority=1, ended=ended)
    assert failing(verdict(pod("a", evicted=15), gone, pod("a-again", 50, job="a"))) == expected


def test_an_evicted_pod_has_not_finished_its_job():
    found = verdict(pod("a", evicted=15), pod("b", 30, priority=1))
    assert failing(found) == {"servable pods that did not finish"}
