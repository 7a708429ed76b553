"""Installing and removing would pull the shared control plane from under other tests."""

import shutil
from contextlib import ExitStack

import pytest

from reslice.sandbox.controlplane import control_plane
from reslice.sandbox.processes import Process
from tests.install.site import Site
from tests.support.kubectl import ROOT


@pytest.fixture(scope="package")
def own_plane(binaries):
    """It finishes the deletion of a namespace, and makes no pods for workloads."""
    with control_plane(binaries) as plane:
        command = [
            binaries / "kube-controller-manager",
            f"--kubeconfig={plane.kubeconfig}",
            "--leader-elect=false",
            "--secure-port=0",
            "--controllers=namespace",
        ]
        with Process(command, plane.root / "kube-controller-manager.log"):
            yield plane


@pytest.fixture
def site(own_plane, tmp_path):
    for name in ("crds", "manifests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    with ExitStack() as stack:
        yield Site(own_plane, tmp_path, stack)
