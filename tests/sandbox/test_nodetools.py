"""A machine that cannot run a real node must say so, and must not pass in CI."""

import pytest

from tests.support.nodetools import NoRealNode, node_path
from tests.support.realnode import real_node


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    (tmp_path / "unshare").write_text("#!/bin/sh")
    (tmp_path / "unshare").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    node_path.cache_clear()
    yield tmp_path
    node_path.cache_clear()


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", NoRealNode)])
def test_without_tools_or_apt_tests_skip_but_fail_in_ci(bare_machine, monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    either = (pytest.skip.Exception, NoRealNode)
    with pytest.raises(either, match="Install containerd, runc") as raised, real_node(None, "node"):
        pass
    assert raised.type is outcome


def test_refused_namespaces_are_explained(bare_machine):
    (bare_machine / "unshare").write_text("#!/bin/sh\necho not permitted >&2; exit 1")
    with pytest.raises(NoRealNode, match=r"user namespaces.*not permitted"):
        node_path()
