"""Without a placeholder nothing is withdrawn, and no placeholder is left behind."""

from contextlib import contextmanager

import pytest

from reslice.model.names import NAMESPACE
from reslice.sandbox.client import ApiError
from reslice.sandbox.observer import slice_pod
from reslice.sandbox.processes import wait_until
from tests.support.stage import OUR_PODS, stage_on
from tests.support.track import PROFILE, SLICE, Track

pytestmark = pytest.mark.cluster

QUOTAS = f"/api/v1/namespaces/{NAMESPACE}/resourcequotas"


@pytest.fixture
def track(plane, planner):
    with stage_on(plane) as stage:
        yield Track(stage, real=False)


@contextmanager
def no_quota(track):
    def is_enforced():
        try:
            track.client.post(OUR_PODS, slice_pod("probe", {}), dryRun="All")
        except ApiError as error:
            return "exceeded quota" in error.message
        return False

    nothing = {"pods": "0"}
    track.client.post(QUOTAS, {"metadata": {"name": "none"}, "spec": {"hard": nothing}})
    try:
        # The controller manager would fill this in.
        track.client.patch(f"{QUOTAS}/none/status", {"status": {"hard": nothing, "used": nothing}})
        wait_until(is_enforced, "the quota to be enforced")
        yield
    finally:
        track.client.delete(f"{QUOTAS}/none")


@contextmanager
def no_room_for_pods(track):
    path = f"/api/v1/nodes/{track.node.name}/status"

    def allow(pods):
        counts = {"pods": pods}
        track.client.patch(path, {"status": {"capacity": counts, "allocatable": counts}})

    usual = track.client.get(path)["status"]["capacity"]["pods"]
    allow("0")
    try:
        track.await_refusal(witness := track.submit("witness"))
        track.stage.delete(witness)
        yield
    finally:
        allow(usual)


@pytest.mark.parametrize(
    ("obstacle", "cause"), [(no_quota, "exceeded quota: none"), (no_room_for_pods, "Too many pods")]
)
def test_without_a_placeholder_nothing_is_withdrawn_and_status_says_why(track, obstacle, cause):
    node = track.node
    before = node.machine.changes()

    with obstacle(track):
        track.withdraw()

        node.await_complaint("status-error-0", cause)
        assert node.machine.changes() == before
        assert node.offered() == set(node.machine.instances(0).values())
        assert node.allocatable() == {f"mig-{PROFILE}": 1}

    node.await_annotation("status-gpu-0", "")
    node.await_annotation("status-error-0", None)


def test_a_placeholder_that_a_killed_agent_left_unscheduled_is_deleted_by_the_next(track):
    node = track.node
    with no_room_for_pods(track):
        track.withdraw()
        wait_until(track.placeholders, "a placeholder")
        node.stop_agent()
        track.order(SLICE)

        node.start_agent()

        wait_until(lambda: not track.placeholders(), "the placeholder to go")
    node.await_done()
    wait_until(node.offered, "the slice to be on offer")
    track.stage.await_running(track.submit())
    assert node.machine.changes() == []
