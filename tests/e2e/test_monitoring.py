"""A real Prometheus scrapes two planners and an agent. The kubelet is real; cgroups are staged."""

import json
import math

import pynvml
import pytest

from reslice.sandbox import deployment
from reslice.sandbox.controlplane import HOST, reserve_port
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.agent.metering.host import cgroup
from tests.agent.metering.node import SHARED
from tests.e2e.test_metering import address, host  # noqa: F401
from tests.support.prometheus import Prometheus, alerts, dashboard_queries, selectors_in
from tests.support.stage import CREATE, stage_on

pytestmark = pytest.mark.cluster

MEMORY = "reslice_container_gpu_memory_bytes"


class Watched:
    def __init__(self, stage, host, address, folder):  # noqa: F811
        self.stage, self._host = stage, host
        self.addresses = [f"{HOST}:{reserve_port(stage.stack)}" for _ in range(2)]
        self.leader = self._start_planner(0)
        self.leader.wait_until(lambda: "Leading" in self.leader.log.read_text(), "a leader")
        self._start_planner(1)
        self.node = stage.add_node(
            SimulatedGpu("A100-40GB", instances=["4g.20gb@0", "2g.10gb@4"]),
            SimulatedGpu("A100-40GB", mig=False),
            real=True,
            flags=[f"--metrics-address={address}", "--log-format=json"],
        )
        targets = {"reslice-planner": self.addresses, "reslice-agent": [address]}
        self.prometheus = stage.stack.enter_context(Prometheus(folder, targets, self.node.name))

    def _start_planner(self, number):
        flags = [f"--metrics-address={self.addresses[number]}", "--log-format=json"]
        planner = deployment.planner(self.stage.plane, flags, f"watched-planner-{number}")
        return self.stage.stack.enter_context(planner)

    def use_gpu(self, name):
        """Returns the UUID of the pod's device, on which it now holds 1 GiB."""
        self.stage.await_running(name)
        pod, (uuid,) = self.stage.pod(name), self.node.devices(name)
        container_id = pod["status"]["containerStatuses"][0]["containerID"].split("/")[-1]
        child = self._host.start(cgroup(pod["metadata"]["uid"], container_id))
        self.node.machine.start_process(uuid, pid=child.pid, memory_mib=1024)
        self.node.wake_agent()
        return uuid

    def has_data(self, query):
        values = self.prometheus.query(query.replace("$__rate_interval", "5m"))
        return any(math.isfinite(float(series["value"][1])) for series in values)

    def metered_slices(self):
        return set(self.prometheus.values('count by (uuid) ({gpu="0", uuid!=""})', "uuid"))

    def moments(self, selector):
        (series,) = self.prometheus.query(f"{selector}[10m]")
        return [at for at, value in series["values"] if float(value)]


@pytest.fixture
def watched(plane, planner, host, address, tmp_path):  # noqa: F811
    """`planner` installs reslice and clears the Lease. Its own process is not started."""
    with stage_on(plane) as stage:
        yield Watched(stage, host, address, tmp_path)


def test_prometheus_follows_a_repartition_and_a_change_of_leader(watched):
    stage, node, prometheus = watched.stage, watched.node, watched.prometheus
    stage.policy()
    stage.share("notebooks", devices={"gpus": [1]}, shareMiB=10240)
    stage.submit("steady", "4g.20gb")
    stage.ask("notebook", SHARED)
    stage.submit("dreamer", "9g.999gb")
    users = {f"{name} {watched.use_gpu(name)}": 1 << 30 for name in ("steady", "notebook")}
    prometheus.await_values(MEMORY, "pod uuid", users)
    first, second = watched.addresses
    prometheus.await_values("reslice_leader", "instance", {first: 1, second: 0})
    assert watched.metered_slices() == set(node.machine.instances(0).values())

    node.machine.trouble.fail(CREATE, pynvml.NVML_ERROR_UNKNOWN)
    for name in "abc":
        stage.submit(name, "1g.5gb")
    users |= {f"{name} {watched.use_gpu(name)}": 1 << 30 for name in "abc"}

    prometheus.await_values(MEMORY, "pod uuid", users)
    assert watched.metered_slices() == set(node.machine.instances(0).values())
    seen = watched.moments(f'{MEMORY}{{pod="steady"}}')
    scrapes = watched.moments('up{job="reslice-agent"}')
    assert [at for at in scrapes if seen[0] <= at <= seen[-1]] == seen
    slices = {"4g.20gb used": 1, "1g.5gb used": 3, "whole used": 1}
    prometheus.await_values("reslice_slices", "profile state", slices)
    prometheus.await_values("reslice_waiting_pods > 0", "reason", {"UnknownProfile": 1})
    prometheus.await_values("reslice_pod_wait_seconds_count", "instance", {first: 5, second: 0})
    errors = prometheus.values("reslice_nvml_errors_total > 0", "node", "call")
    assert errors == {f"{node.name} create_instance": 1}
    created = prometheus.values('reslice_nvml_calls_total{call="create_instance"}')
    assert created == {"": len(node.done(CREATE)) + 1}

    selectors = {s for alert in alerts().values() for s in selectors_in(alert["expr"])}
    for query in (*dashboard_queries(), *selectors):
        wait_until(lambda query=query: watched.has_data(query), f"data for {query}", 10)
    rules = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
    assert {rule["name"]: rule["health"] for rule in rules} == dict.fromkeys(alerts(), "ok")

    node.machine.raise_xid(1, 79)
    prometheus.await_values("reslice_gpu_healthy", "gpu", {"0": 1, "1": 0})
    watched.leader.stop(grace=10)
    prometheus.await_values("reslice_leader", "instance", {second: 1})
    prometheus.await_values("count by (instance) (reslice_managed_nodes)", "instance", {second: 2})
    lines = [json.loads(line) for line in watched.leader.log.read_text().splitlines()]
    assert (node.name, 0) in {(line.get("node"), line.get("gpu")) for line in lines}
    about_pods = {(line.get("pod"), line.get("reason")) for line in lines}
    assert (f"{stage.namespace}/dreamer", "UnknownProfile") in about_pods
    lines = [json.loads(line) for line in node.agent.log.read_text().splitlines()]
    assert {line["node"] for line in lines} == {node.name}
    assert {"Destroyed", "Created", "Xid"} <= {line.get("reason") for line in lines}
