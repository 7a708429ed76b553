"""The agent itself, with a real kubelet's records and container IDs. Cgroups are staged."""

import contextlib
import socket
import urllib.request
from signal import SIGTERM

import pytest

from reslice.sandbox import deployment
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.agent.metering.host import Host, cgroup
from tests.agent.metering.node import SHARED, series

pytestmark = pytest.mark.cluster


@pytest.fixture
def host(tmp_path):
    with contextlib.closing(Host(tmp_path / "proc")) as host:
        yield host


@pytest.fixture
def address(host, monkeypatch):
    """Where an agent with the staged /proc may serve its metrics."""
    launch = deployment.Process

    def staged(command, *rest):
        if "agent" in command:
            command = [*command[:2], "tests.agent.metering.staged", str(host.proc), *command[2:]]
        return launch(command, *rest)

    monkeypatch.setattr(deployment, "Process", staged)
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def metric(address, name, label):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics", timeout=10) as response:
        return {s.labels[label]: s.value for s in series(response.read().decode(), name)}


def test_an_excess_is_metered_reported_and_once_the_policy_says_so_ended(stage, host, address):
    whole = SimulatedGpu("A100-80GB", mig=False)
    node = stage.add_node(whole, whole, real=True, flags=[f"--metrics-address={address}"])
    terms = {"devices": {"gpus": [1]}, "shareMiB": 10240}
    stage.share("notebooks", **terms)
    node.await_allocatable({"gpu": 1, "gpu.shared": 8})
    children = {}
    for name in "greedy", "modest":
        stage.ask(name, SHARED, 2)
    for name, mib in ("greedy", 30720), ("modest", 20480):
        stage.await_running(name)
        pod = stage.client.get(f"{stage.pods_path}/{name}")
        container_id = pod["status"]["containerStatuses"][0]["containerID"].split("/")[-1]
        children[name] = host.start(cgroup(pod["metadata"]["uid"], container_id))
        node.machine.start_process(node.machine.gpu_uuid(1), pid=children[name].pid, memory_mib=mib)
    node.wake_agent()

    figures = "used up to 30720 MiB of GPU 1, where its allowance is 20480 MiB."
    stage.await_event("greedy", "GpuMemoryExceeded", f"{figures} SharingPolicy notebooks reports")
    used = {"greedy": 30 << 30, "modest": 20 << 30}
    wait_until(lambda: metric(address, "container_gpu_memory_bytes", "pod") == used, "the metrics")
    assert children["greedy"].fate() is None

    stage.share("notebooks", **terms, enforcement="Kill", gracePeriodSeconds=0)
    stage.await_event("greedy", "GpuProcessKilled", figures)
    stage.await_event("greedy", "GpuMemoryExceeded", "ends processes after 0 s")
    assert [child.fate() for child in children.values()] == [SIGTERM, None]
    assert metric(address, "gpu_process_kills_total", "signal") == {"SIGTERM": 1, "SIGKILL": 0}
    assert "GpuMemoryExceeded" not in stage.events("modest")
