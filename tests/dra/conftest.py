"""These tests have a control plane of their own, since DRA needs feature gates on 1.34."""

import pytest

from reslice.sandbox import deployment
from tests.conftest import LOG_DIRECTORY
from tests.support.dra import dra_plane, dra_stage
from tests.support.stage import check_log


@pytest.fixture(scope="module")
def plane(binaries, pytestconfig):
    usual = pytestconfig.stash.get(LOG_DIRECTORY, None)
    with dra_plane(binaries) as plane:
        pytestconfig.stash[LOG_DIRECTORY] = plane.root
        yield plane
    pytestconfig.stash[LOG_DIRECTORY] = usual


@pytest.fixture(scope="module")
def planner(plane):
    with deployment.planner(plane) as process:
        yield process


@pytest.fixture
def stage(plane, planner):
    with dra_stage(plane) as stage:
        yield stage
    assert planner.returncode is None
    check_log(plane.root / "planner.log")
