"""The cluster fixtures, of which each worker has its own, and settings that save time.

A failed test that used the cluster shows the ends of the logs.
"""

import functools
import gc
import os

import pytest
import typer.testing

from reslice.sandbox import deployment
from reslice.sandbox.binaries import kubernetes_binaries
from reslice.sandbox.controlplane import control_plane
from reslice.sandbox.kubelet import stand_in_node
from reslice.sandbox.processes import tail
from tests.support.forking import Forked
from tests.support.realnode import real_node

LOG_DIRECTORY = pytest.StashKey()
LOG_SIZES = pytest.StashKey()


@pytest.fixture(scope="session", autouse=True)
def _forked_daemons():
    """The tests of the demo still start planner and agent the ordinary way."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deployment, "Process", Forked)
        patch.setenv("KUBECONFIG", os.devnull)  # The fork server must not know the user's cluster.
        yield


@pytest.fixture(scope="session", autouse=True)
def _savings():
    with pytest.MonkeyPatch.context() as patch:
        # Typer would build all commands anew for each call, which takes longer than most run.
        patch.setattr(typer.testing, "_get_command", functools.cache(typer.main.get_command))
        # Kubernetes' programs spend much of a short life collecting garbage.
        patch.setenv("GOGC", "400")
        yield


@pytest.fixture(scope="session")
def binaries():
    return kubernetes_binaries()


@pytest.fixture(scope="session")
def plane(binaries, pytestconfig):
    """One control plane for all tests. Log to `plane.root / "NAME.log"` to be shown on failure."""
    with control_plane(binaries) as plane:
        pytestconfig.stash[LOG_DIRECTORY] = plane.root
        yield plane


@pytest.fixture(scope="session", params=["real", "stand-in"])
def kubelet(request, plane):
    """`with kubelet(name, status_seconds=...) as node`, once for each kind of kubelet."""
    return functools.partial({"real": real_node, "stand-in": stand_in_node}[request.param], plane)


def pytest_collection_finish():
    """The collector would walk every imported module and collected test, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def _log_sizes(config):
    directory = config.stash.get(LOG_DIRECTORY, None)
    return {log: log.stat().st_size for log in sorted(directory.glob("*.log"))} if directory else {}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    item.stash[LOG_SIZES] = _log_sizes(item.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and "plane" in item.fixturenames:
        before = item.stash.get(LOG_SIZES, {})
        for log, size in _log_sizes(item.config).items():
            if size > before.get(log, 0):  # Earlier tests' nodes and processes are only noise.
                report.sections.append((f"End of {log.name}", tail(log, 40)))
    return report
