"""Each of the observer's checks of shares and evicted pods can fail."""

import pytest

from tests.chaos.evidence import PARTS, VGPU, WHOLE, Fault, Pod, Run, Terms
from tests.chaos.test_observer import ADMISSION, PROFILE, failing, pod, verdict

MISPLACED = "pods on other GPUs than assigned"
LIMITS = "pods with other limits than theirs"
OVERCOMMITTED = "GPUs with too much memory or cores given out"
EVICTED = "pods evicted without the right"
SHORT = "pods with less memory than they asked for"
MISSED = "requests by memory that the webhook missed"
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


def parts(name, shares, limit, at=10, **fields):
    runs = {"main": Run(at + 2, at + 8, ("GPU-0",), (limit,))}
    return pod(name, at, **{"profile": PARTS, "shares": shares, "runs": runs, **fields})


UNITS = [Terms(time, PARTS, [0], [WHOLE], 10, unit) for time, unit in [(0, 1500), (20, 2200)]]


@pytest.mark.parametrize(
    ("submitted", "at", "limit", "expected"),
    [
        (9, 10, 4500, set()),
        (9, 10, 4499, {SHORT}),
        (19, 30, 4500, set()),
        (23, 30, 4500, {SHORT}),
        (23, 30, 6600, set()),
    ],
)
def test_shares_have_the_size_of_the_policy_that_the_pod_found(submitted, at, limit, expected):
    found = verdict(parts("a", 3, limit, at, submitted=submitted), terms=UNITS)
    assert failing(found) == expected


@pytest.mark.parametrize(("released", "expected"), [(39, set()), (45, {SHORT})])
def test_a_gated_pod_is_not_released_to_smaller_shares(released, expected):
    late = parts("a", 3, 4500, 50, submitted=30, created=30, released=released)
    assert failing(verdict(late, terms=[*UNITS, UNITS[0]._replace(time=40)])) == expected


@pytest.mark.parametrize(("limit", "expected"), [(8034, set()), (8035, {OVERCOMMITTED})])
def test_shares_of_unlike_sizes_fit_their_gpu(limit, expected):
    assert failing(verdict(parts("a", 10, 15000), parts("b", 5, limit), terms=UNITS)) == expected


def outage(kind, start=8, over=9.5):
    return Fault(kind, None, start, over=over)


TIMES = {"submitted": 9, "created": 9.1, "released": 9.1}
GATED = TIMES | {"gated": True}


@pytest.mark.parametrize(
    ("fields", "fault", "excused"),
    [
        (TIMES, outage("webhooks-outage"), True),
        (GATED, outage("webhooks-outage"), False),
        (TIMES, outage("webhooks-outage", over=8.9), False),
        (TIMES, outage("webhooks-outage", start=9.2), False),
        (TIMES, outage("webhook-kill"), False),
        (GATED, outage("planners-outage"), True),
        (GATED, outage("planners-outage", 1, 6), False),
        (GATED, outage("planners-outage", start=9.2), False),
        (GATED, outage("planner-kill"), False),
        (TIMES | {"profile": PROFILE}, outage("webhooks-outage"), False),
    ],
)
def test_only_shares_that_missed_the_gate_may_find_no_room(fields, fault, excused):
    lost = parts("lost", 3, 0, job="a", runs={}, rejected=10, phase="Failed", **fields)
    found = verdict(lost, pod(at=50), faults=[fault])
    assert failing(found) == (set() if excused else {ADMISSION})
    assert found.lost == ({fault.kind: 1} if excused else {})


@pytest.mark.parametrize(("arrived", "excused"), [(9.5, True), (11, False)])
def test_a_pod_that_missed_the_gate_may_take_the_room_of_one_on_its_way(arrived, excused):
    lost = parts("lost", 3, 0, job="a", runs={}, rejected=10, phase="Failed", **GATED)
    other = parts("a", 8, 12000, arrived, **TIMES)
    found = verdict(lost, other, faults=[outage("webhooks-outage")], terms=UNITS)
    assert failing(found) == (set() if excused else {ADMISSION})


@pytest.mark.parametrize("kind", ["webhooks-outage", "webhook-kill", "planners-outage"])
def test_only_an_outage_of_both_webhooks_may_leave_a_request_untranslated(kind):
    lost = Pod("lost", "a", "reslice.dev/gpu-memory", mib=1, untranslated=True, **TIMES)
    found = verdict(lost, pod(at=50), faults=[outage(kind)])
    assert failing(found) == (set() if kind == "webhooks-outage" else {MISSED})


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


@pytest.mark.parametrize(
    ("unit", "fields", "is_right"),
    [
        (1000, {}, True),
        (2000, {}, False),
        (1000, {"submitted": 23}, False),
        (1000, {"released": 11}, False),
    ],
)
def test_a_gated_pod_may_be_evicted_only_after_its_shares_have_shrunk(unit, fields, is_right):
    terms = [UNITS[0], UNITS[1]._replace(unit=unit)]
    gated = Pod("a", "a", PARTS, **{"submitted": 10, "evicted": 50, "ended": 50, **fields})
    found = verdict(gated, pod("a-again", 60, job="a"), terms=terms)
    assert (failing(found), found.outdated) == (set() if is_right else {EVICTED}, is_right)


def test_an_evicted_pod_has_not_finished_its_job():
    found = verdict(pod("a", evicted=15), pod("b", 30, priority=1))
    assert failing(found) == {"servable pods that did not finish"}


@pytest.mark.parametrize(("plain_at", "is_flagged"), [(8, True), (12, False)])
def test_all_cores_need_an_empty_device_but_keep_no_plain_pod_off_it(plain_at, is_flagged):
    plain = sized("b", at=plain_at, mib=0, limit=4000, assigned=[])
    failures = failing(verdict(sized("a", cores=100), plain, terms=TERMS))

    assert (OVERCOMMITTED in failures) == is_flagged


@pytest.mark.parametrize(("created", "is_flagged"), [(6.9, True), (7.1, False)])
def test_nor_one_that_is_made_after_the_gate_has_opened_and_admitted_first(created, is_flagged):
    plain = sized("b", at=9, mib=0, limit=4000, assigned=[], created=created)
    failures = failing(verdict(sized("a", cores=100, released=7), plain, terms=TERMS))

    assert (OVERCOMMITTED in failures) == is_flagged
