import contextlib
import time

import pytest

from reslice.agent.metering import processes
from tests.agent.metering.host import Host
from tests.agent.metering.node import Node
from tests.sandbox.test_driver import booting


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "PROC", tmp_path / "proc")
    with contextlib.closing(Host(tmp_path / "proc")) as host:
        yield host


@pytest.fixture
def node(host, tmp_path, monkeypatch):
    for boot in booting(tmp_path):
        with contextlib.closing(Node(host, boot)) as node:
            monkeypatch.setattr(time, "monotonic", node.clock)
            monkeypatch.setattr(time, "clock_gettime", node.since_boot)
            yield node
