"""What only the stand-in kubelet does. The contract tests cover the rest."""

import math
import threading

import pytest

from reslice.sandbox.kubelet import plugins, stand_in_node
from reslice.sandbox.kubelet.workloads import run_of
from reslice.sandbox.processes import wait_until
from tests.support.tinyplugin import bench_on


@pytest.fixture
def bench(plane):
    with (
        stand_in_node(plane, "stand-in", status_seconds=0.1) as node,
        bench_on(plane, node) as bench,
    ):
        yield bench


@pytest.mark.parametrize(
    ("container", "seconds"),
    [
        ({"command": ["/bin/sleep"], "args": ["0.5"]}, 0.5),
        ({"command": ["bash", "-c"], "args": ["sleep 2m\n"]}, 120),
        ({"args": ["sleep", "infinity"]}, math.inf),
        ({"command": ["sh", "-c", "sleep 1; exec server"]}, math.inf),
        ({}, math.inf),
    ],
)
def test_only_a_plain_sleep_ends_a_container(container, seconds):
    spec = {"restartPolicy": "OnFailure", "containers": [{"name": "main", **container}]}
    assert run_of(spec["containers"][0], spec, start=100) == (100, 100 + seconds)


@pytest.mark.cluster
def test_any_image_runs_once_its_init_containers_have_ended(bench):
    bench.plugin("a")
    fetch = {"name": "fetch", "image": "curl", "command": ["curl", "--version"]}
    pause = {"name": "pause", "image": "busybox", "command": ["sleep", "0.2"]}
    bench.bind("pod", bench.container(image="cuda:13"), initContainers=[fetch, pause])
    status = bench.await_ready("pod")
    assert [list(c["state"]) for c in status["initContainerStatuses"]] == [["terminated"]] * 2


@pytest.mark.cluster
def test_a_plugin_that_stays_away_loses_its_capacity_too(bench, monkeypatch):
    monkeypatch.setattr(plugins, "GRACE_SECONDS", 0)
    plugin = bench.plugin("a")
    bench.await_counts(1, 1)
    plugin.stop()
    bench.await_counts(0, 0)


@pytest.mark.cluster
def test_a_restart_is_not_held_up_by_a_plugin_that_blocks(bench):
    plugin, release = bench.plugin("a"), threading.Event()
    plugin.on_allocate = release.wait
    bench.bind("pod")
    try:
        wait_until(lambda: plugin.allocations, "Allocate")
        bench.node.restart_kubelet()
    finally:
        release.set()
    assert "no healthy devices present" in bench.await_phase("pod", "Failed")["message"]


@pytest.mark.cluster
def test_just_after_a_restart_list_hides_pods_that_run(bench, monkeypatch):
    monkeypatch.setattr("reslice.sandbox.kubelet.BLIND_SECONDS", 3600)
    bench.plugin("a")
    bench.bind("pod")
    bench.await_ready("pod")
    bench.node.restart_kubelet()
    bench.await_counts(0, 0)
    assert bench.listed() == {}
    assert bench.status("pod")["phase"] == "Running"
