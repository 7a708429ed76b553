"""Each module starts its own clusters. A failed test shows their pods, Events and logs."""

import contextlib
import shutil

import pytest

from reslice.sandbox.processes import tail
from tests.shipped import cluster as clusters
from tests.shipped import downloads, images, node

_RUNNING = pytest.StashKey()
_SHOWN = "get pods,partitionpolicies,sharingpolicies -A -o wide", "describe nodes", "events -A"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(images.STANDINS.parent):
            item.add_marker(pytest.mark.timeout(1800))  # The first one downloads and builds.


@pytest.fixture(scope="session", autouse=True)
def _machine():
    if obstacle := node.obstacle():
        pytest.exit(f"The tests of the shipped install cannot run: {obstacle}.", returncode=1)
    downloads.install_host_programs()


@pytest.fixture(scope="session")
def working_tree():
    return images.working_tree()


@pytest.fixture(scope="session")
def released():
    return images.released()


@pytest.fixture(scope="session")
def new_cluster(tmp_path_factory, pytestconfig):
    """`with new_cluster(version, mig_modes) as cluster`. Only the logs outlast it."""

    @contextlib.contextmanager
    def start(*arguments):
        folder = tmp_path_factory.mktemp("node")
        try:
            with clusters.running(folder, *arguments) as cluster:
                pytestconfig.stash[_RUNNING] = cluster
                try:
                    yield cluster
                except Exception as error:  # The cluster will be gone when pytest reports.
                    error.add_note("\n".join(f"--- {a}\n{b}" for a, b in _evidence(cluster)))
                    raise
        finally:
            pytestconfig.stash[_RUNNING] = None
            shutil.rmtree(folder / "var-lib", ignore_errors=True)

    return start


def _evidence(cluster):
    yield "All logs", str(cluster.node.logs)
    for words in _SHOWN:
        with contextlib.suppress(OSError):
            yield f"kubectl {words}", "\n".join(cluster.kubectl(words).splitlines()[-100:])
    for log in sorted(cluster.node.logs.glob("pods/reslice-system_*/*/*.log")):
        with contextlib.suppress(OSError):
            yield f"End of {log.relative_to(cluster.node.logs)}", tail(log)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (cluster := item.config.stash.get(_RUNNING, None)):
        report.sections.extend(_evidence(cluster))
    return report
