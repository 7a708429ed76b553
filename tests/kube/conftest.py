import pytest

from tests.kube.loopback import Cluster


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return Cluster(tmp_path, monkeypatch)
