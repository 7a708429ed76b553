"""Planner and agents run as processes of their own, under the shipped ServiceAccounts."""

import contextlib

import pytest

from reslice.kube.lease import LEASES
from reslice.model.names import PLANNER_LEASE
from reslice.sandbox import deployment
from reslice.sandbox.client import ApiError
from tests.support.stage import check_log, stage_on


class Planner:
    def __init__(self, plane):
        self._plane = plane
        self.process = None

    def start(self):
        # Under one name, a planner that was killed need not wait for its own Lease to lapse.
        self.process = self.process or deployment.planner(self._plane, ["--identity=planner"])

    def stop(self, grace=0):
        status = self.process and self.process.stop(grace)
        self.process = None
        return status


@pytest.fixture(scope="module")
def planner(plane):
    deployment.install(plane)
    _delete_lease(plane)
    planner = Planner(plane)
    yield planner
    planner.stop()
    _delete_lease(plane)


def _delete_lease(plane):
    """Other tests' planners share this control plane, under other names."""
    with contextlib.suppress(ApiError):
        plane.client.delete(f"{LEASES}/{PLANNER_LEASE}")


@pytest.fixture
def stage(plane, planner):
    planner.start()
    with stage_on(plane) as stage:
        yield stage
    assert planner.process is None or planner.process.returncode is None
    check_log(plane.root / "planner.log")
