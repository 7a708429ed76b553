"""Planner and agents run as processes of their own, under the shipped ServiceAccounts."""

import pytest

from reslice.sandbox import deployment
from tests.support.stage import check_log, stage_on


class Planner:
    def __init__(self, plane):
        self._plane = plane
        self.process = None

    def start(self):
        self.process = self.process or deployment.planner(self._plane)

    def stop(self, grace=0):
        status = self.process and self.process.stop(grace)
        self.process = None
        return status


@pytest.fixture(scope="module")
def planner(plane):
    deployment.install(plane)
    planner = Planner(plane)
    yield planner
    planner.stop()


@pytest.fixture
def stage(plane, planner):
    planner.start()
    with stage_on(plane) as stage:
        yield stage
    assert planner.process is None or planner.process.returncode is None
    check_log(plane.root / "planner.log")
