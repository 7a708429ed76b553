"""Which jobs follow from a spec, and when they are tried."""

from dataclasses import replace

import pytest

from reslice.agent.changing.jobs import JobQueue
from reslice.agent.hardware.devices import Device, JobFailure, Reading
from reslice.model.annotations import (
    Management,
    Status,
    decode_labelled,
    decode_spec,
    encode_layout,
)
from reslice.model.families import family_of
from reslice.model.hardware import Gpu
from reslice.model.layouts import Slice

H100 = Gpu(0, "GPU-0", "H100", 81559, family_of("H100-80GB-SXM").grid)


def spec(*layouts, plan="1"):
    annotations = {f"reslice.dev/spec-gpu-{gpu}": text for gpu, text in enumerate(layouts)}
    return decode_spec(annotations | {"reslice.dev/spec-plan": plan})


def review(queue, wanted, *statuses, gpu=H100, error=None, pending=False):
    """Returns what each job would destroy and create."""
    states = dict(enumerate(map(decode_labelled, statuses)))
    readings = {
        index: Reading(
            gpu, tuple(Device(Slice(index, i), (), None, 0) for i in found), error, pending
        )
        for index, found in states.items()
    }
    queue.review(wanted, readings, {} if error else states)
    return [(encode_layout(job.destroy), encode_layout(job.create)) for job in queue.jobs]


@pytest.fixture
def queue():
    return JobQueue(spec(), Status())


@pytest.mark.parametrize(
    ("wanted", "status", "jobs"),
    [
        ("3g.40gb@4", "3g.40gb@4=used", []),
        ("3g.40gb@4", "3g.40gb@4=split", []),
        ("whole", "whole=used", []),
        ("1g.10gb@0,3g.40gb@4", "3g.40gb@4=used", [("", "1g.10gb@0")]),
        ("2g.20gb@0,3g.40gb@4", "1g.10gb@0=free,3g.40gb@4=used", [("1g.10gb@0", "2g.20gb@0")]),
        ("3g.40gb@4", "3g.40gb@4=incomplete", [("", "3g.40gb@4")]),
        ("", "3g.40gb@4=incomplete", [("3g.40gb@4", "")]),
        ("", "whole=free", [("whole", "")]),
        ("whole", "3g.40gb@4=free", [("3g.40gb@4", "whole")]),
    ],
)
def test_a_job_is_the_difference_between_spec_and_gpu(queue, wanted, status, jobs):
    assert review(queue, spec(wanted), status) == jobs
    assert queue.done == (not jobs)
    assert queue.errors == {}


@pytest.mark.parametrize(
    "status", ["1g.10gb@0=free,1g.10gb@1=used", "3g.40gb@0=split", "whole=used"]
)
def test_nothing_is_touched_while_something_in_the_way_is_in_use(queue, status):
    assert review(queue, spec("7g.80gb@0"), status) == []
    assert queue.done


def test_a_gpu_without_a_spec_is_left_alone(queue):
    assert review(queue, spec(), "3g.40gb@4=incomplete") == []


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("3g.40gb", "is garbled"),
        ("whole,1g.10gb@0", "is garbled"),
        ("5g.50gb@0", "no profile 5g.50gb"),
        ("3g.40gb@1", "starts at 0, 4"),
        ("3g.40gb@0,1g.10gb@2", "overlaps"),
        ("1g.10gb+me@0,1g.10gb+me@1", "at most 1"),
    ],
)
def test_a_bad_spec_changes_nothing_on_its_gpu_and_holds_up_no_other(queue, bad, cause):
    assert review(queue, spec(bad, "7g.80gb@0"), "1g.10gb@6=free", "") == [("", "7g.80gb@0")]
    assert list(queue.errors) == [0]
    assert cause in queue.errors[0]


def test_specs_for_a_gpu_without_mig_and_for_a_missing_one_are_explained(queue):
    l4 = replace(H100, model="L4", grid=None)
    assert review(queue, spec("", ""), "whole=free", gpu=l4) == []
    assert queue.errors == {
        0: "its spec cannot be built: the L4 has no MIG",
        1: "its spec names GPU 1, which the node lacks or --gpus hides",
    }


@pytest.mark.parametrize(
    ("wanted", "status", "jobs"),
    [
        ("whole", "whole=free", [("whole", "", True)]),
        ("whole", "whole=used", []),
        ("3g.40gb@0,3g.40gb@4", "3g.40gb@0=free,3g.40gb@4=used", []),
        ("3g.40gb@4", "", [("", "3g.40gb@4", True)]),
        ("3g.40gb@0,3g.40gb@4", "3g.40gb@4=free", [("", "3g.40gb@0", False)]),
        ("", "whole=free", [("whole", "", False)]),
    ],
)
def test_auto_cancels_an_unwanted_switch_with_all_of_the_gpu_withdrawn(queue, wanted, status, jobs):
    auto = replace(spec(wanted), management=Management(name="default", mig_mode="Auto"))
    found = review(queue, auto, status, pending=True)
    assert [(*change, job.cancels) for change, job in zip(found, queue.jobs, strict=True)] == jobs


def test_an_unreadable_gpu_gets_no_job(queue):
    assert review(queue, spec(""), "1g.10gb@0=free", error="lost") == []


def test_what_someone_adds_after_a_plan_is_adopted_until_a_new_plan_removes_it(queue):
    review(queue, spec(""), "")
    assert review(queue, spec(""), "3g.40gb@4=free") == []
    assert review(queue, spec("", plan="2"), "3g.40gb@4=free") == [("3g.40gb@4", "")]


@pytest.mark.parametrize(
    ("status", "jobs"),
    [
        (Status(plan="1"), []),
        (Status(plan="0"), [("3g.40gb@4", "")]),
        (Status(plan="1", gpu_errors={0: "cannot destroy"}), [("3g.40gb@4", "")]),
    ],
    ids=["finished", "interrupted", "failed"],
)
def test_a_restarted_agent_resumes_only_an_unfinished_plan(status, jobs):
    assert review(JobQueue(spec(""), status), spec(""), "3g.40gb@4=free") == jobs


@pytest.mark.parametrize(("status", "destroy"), [("", ""), ("whole=free", "whole")])
def test_what_a_reboot_took_is_restored(status, destroy):
    wanted = spec("3g.40gb@4")
    assert review(JobQueue(wanted, Status(plan="1")), wanted, status) == [(destroy, "3g.40gb@4")]


def test_a_failing_job_is_reported_and_retried_ever_later(queue):
    now, pauses = 0, []
    review(queue, spec("7g.80gb@0"), "")
    for _ in range(2000):
        (job,) = queue.due(now)
        queue.failed(JobFailure(job, "no room"), now)
        review(queue, spec("7g.80gb@0"), "")
        assert (queue.done, queue.errors, queue.due(now)) == (True, {0: "no room"}, [])
        pauses.append(queue.next_retry - now)
        now = queue.next_retry
    assert pauses[:4] == [0.5, 1, 2, 4]
    assert pauses[-1] == max(pauses) == 300


@pytest.mark.parametrize(
    ("wanted", "status"), [("7g.80gb@0", "7g.80gb@0=free"), ("3g.40gb@4", "")], ids=["met", "new"]
)
def test_a_failure_ends_with_its_target(queue, wanted, status):
    review(queue, spec("7g.80gb@0"), "")
    queue.failed(JobFailure(queue.jobs[0], "no room"), 0)
    review(queue, spec(wanted), status)
    assert (queue.errors, queue.next_retry, queue.due(0)) == ({}, None, queue.jobs)
