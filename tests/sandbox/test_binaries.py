import fcntl
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reslice.sandbox import binaries as module
from reslice.sandbox.binaries import REQUIRED, SandboxError, building, kubernetes_binaries


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "reslice"


def add_programs(directory, names=REQUIRED):
    directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        (directory / name).touch(0o755)
    return directory


def test_a_named_directory_is_used_as_it_is(tmp_path, cache):
    assert kubernetes_binaries(add_programs(tmp_path / "mine")) == tmp_path / "mine"
    assert not cache.exists()


def test_a_named_directory_is_told_what_it_lacks(tmp_path):
    add_programs(tmp_path, ["etcd"])
    (tmp_path / "kube-scheduler").touch(0o644)
    with pytest.raises(SandboxError, match="lacks these programs: kube-apiserver, kube-scheduler"):
        kubernetes_binaries(tmp_path)


def test_a_filled_cache_needs_no_installer(cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    cached = add_programs(cache / f"kubernetes-{module.VERSION}/bin")
    assert kubernetes_binaries() == cached


def test_a_missing_installer_names_the_extra(cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(SandboxError, match=r"py-rattler.*`sandbox` extra"):
        kubernetes_binaries()


def test_an_unusable_cache_names_the_variable_to_set(cache):
    cache.touch()
    with pytest.raises(SandboxError, match="XDG_CACHE_HOME"):
        kubernetes_binaries()


def test_a_platform_with_no_packages_is_told_the_way_out(cache, monkeypatch):
    import rattler

    async def solve(*args, **kwargs):
        raise rattler.exceptions.SolverError("no candidates were found for etcd")

    monkeypatch.setattr(rattler, "solve", solve)
    with pytest.raises(SandboxError, match=r"(?s)name a directory that holds etcd.*no candidates"):
        kubernetes_binaries()


def test_a_failed_download_is_explained_and_leaves_nothing(cache):
    program = "from reslice.sandbox.binaries import *; kubernetes_binaries()"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        result = subprocess.run(
            [sys.executable, "-c", program],
            env=env | {"HTTPS_PROXY": proxy},
            capture_output=True,
            text=True,
        )
    assert result.returncode == 1
    assert "SandboxError: Cannot download Kubernetes" in result.stderr
    assert [path.suffix for path in cache.iterdir()] == [".lock"]


def test_an_install_that_was_killed_starts_afresh(tmp_path):
    program = """
import os, pathlib, sys
from reslice.sandbox.binaries import building
with building(pathlib.Path(sys.argv[1])) as draft:
    (draft / "half").touch()
    os._exit(9)
"""
    target = tmp_path / "target"
    assert subprocess.run([sys.executable, "-c", program, target]).returncode == 9
    assert not target.exists()
    with building(target) as draft:
        (draft / "whole").touch()
    assert [path.name for path in target.iterdir()] == ["whole"]


def test_of_two_installs_at_once_the_second_waits_and_then_has_nothing_to_do(tmp_path, monkeypatch):
    target = tmp_path / "target"

    def second():
        with building(target) as draft:
            return draft, (target / "first").exists()

    def announce_and_lock(*args, lock=fcntl.flock):
        waiting.set()
        lock(*args)

    waiting = threading.Event()
    with ThreadPoolExecutor() as pool, building(target) as draft:
        monkeypatch.setattr(fcntl, "flock", announce_and_lock)
        result = pool.submit(second)
        assert waiting.wait(60)
        (draft / "first").touch()
    assert result.result() == (None, True)
