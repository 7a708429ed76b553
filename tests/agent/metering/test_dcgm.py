"""Reloads of dcgm-exporter, in virtual time. Its stand-ins are children of the test."""

import asyncio
import contextlib
import shutil
import signal
import time

import pytest

from reslice.agent.hardware.devices import Device, DeviceAddress, Reading
from reslice.agent.metering import dcgm, processes
from reslice.agent.metering.meter import Meter
from reslice.model.layouts import Instance, Slice
from tests.agent.metering.host import cgroup_of, raw_pod
from tests.kube.virtual import in_virtual_time

CONTAINER = "nvidia-dcgm-exporter"
IMAGE = "nvcr.io/nvidia/k8s/dcgm-exporter:4.5.3-4.8.2-distroless"
SOCKETS = {"name": "sockets", "hostPath": {"path": "/var/lib/kubelet/pod-resources"}}
PRIVILEGED = {"securityContext": {"privileged": True}}
MOUNTING = {"volumeMounts": [{"name": "sockets", "mountPath": "/var/lib/kubelet/pod-resources"}]}


def pod(name, container=CONTAINER, image=IMAGE, owner="DaemonSet", rights=PRIVILEGED):
    raw = raw_pod(name, container, "sidecar")
    raw["metadata"]["ownerReferences"] = [{"kind": owner, "name": name, "controller": True}]
    containers = [{"name": container, "image": image, **rights}, {"name": "sidecar", "image": "x"}]
    return raw | {"spec": {"containers": containers, "volumes": [SOCKETS]}}


class CallFacts:
    def __init__(self, host, folder, monkeypatch):
        self.pods, self.sent = [], []
        self._host, self._program = host, folder / "dcgm-exporter"
        self._program.symlink_to(shutil.which("cat"))
        self._slices, self._started = 0, {}
        sight = processes._sight

        async def inline(function):
            return function()

        def on_the_virtual_clock(pid):
            return (found := sight(pid)) and found._replace(started_by=self._started[pid])

        def send(pidfd, number):
            self.sent.append(round(time.monotonic() - self._began))
            processes.send(pidfd, self.signal or number)

        self.signal = None
        monkeypatch.setattr(dcgm, "in_thread", inline)
        monkeypatch.setattr(dcgm, "send", send)
        monkeypatch.setattr(processes, "_sight", on_the_virtual_clock)
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "unused.invalid")
        monkeypatch.delenv("KUBECONFIG")

    def start(self, raw, container=None, *, age=3600, program=None):
        """SIGHUP ends the process, which shows that it was sent."""
        self.pods.append(raw)
        path = cgroup_of(raw["metadata"]["name"], container or raw["spec"]["containers"][0]["name"])
        return self.start_in(path, age=age, program=program)

    def start_in(self, cgroup, *, age=3600, program=None):
        child = self._host.start(cgroup, program=program or self._program)
        self._started[child.pid] = time.monotonic() - age
        return child

    def start_survivor(self, **options):
        self.signal = signal.SIGCONT
        return self.start(pod("exporter"), **options)

    @contextlib.asynccontextmanager
    async def metered(self, **options):
        self._meter, self._began = Meter(None, "node-a", **options), time.monotonic()
        task = asyncio.create_task(self._meter.run())
        yield
        await asyncio.sleep(600)
        assert not task.done()
        task.cancel()

    def carve(self, count=1):
        self._slices += count
        self.look()

    def look(self, error=None):
        devices = tuple(
            Device(Slice(0, Instance("1g.10gb", n)), (), DeviceAddress(f"MIG-{n}", 0, n, 0), 0)
            for n in range(0 if error else self._slices)
        )
        self._meter.note({0: Reading(None, devices, error)}, self.pods, list)


@pytest.fixture
def facts(host, tmp_path, monkeypatch):
    return CallFacts(host, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "exporter",
    [
        pod("of the operator"),
        pod("of its own chart", container="exporter", rights=MOUNTING),
        pod("by digest", container="main", image="mirror:5000/dcgm-exporter@sha256:00"),
        pod("from a renamed image", image="mirror/gpu-metrics:1"),
    ],
    ids=lambda raw: raw["metadata"]["name"],
)
@in_virtual_time
async def test_the_exporter_gets_sighup_after_a_carve(facts, exporter):
    process = facts.start(exporter)
    async with facts.metered():
        facts.carve()
    assert (process.fate(), facts.sent) == (signal.SIGHUP, [10])


@in_virtual_time
async def test_nothing_else_is_signalled_whatever_its_name(facts):
    exporter = facts.start(pod("exporter"))
    others = {
        "a user's copy": facts.start(pod("copy", rights={})),
        "no daemon": facts.start(pod("job", owner="Job")),
        "another daemon": facts.start(pod("other", container="main", image="dcgm-exporter/x:1")),
        "its sidecar": facts.start_in(cgroup_of("exporter", "sidecar")),
        "its shell": facts.start_in(cgroup_of("exporter", CONTAINER), program="cat"),
        "an unknown pod": facts.start_in(cgroup_of("unknown", CONTAINER)),
        "on the host": facts.start_in("/system.slice/dcgm-exporter.service"),
    }
    async with facts.metered():
        facts.carve()
    assert exporter.fate() == signal.SIGHUP
    assert [name for name, process in others.items() if process.fate()] == []


@pytest.mark.parametrize("case", ["outside a pod", "with a kubeconfig", "turned off"])
@in_virtual_time
async def test_a_bare_agent_signals_nothing_and_nor_does_one_told_not_to(facts, monkeypatch, case):
    if case == "outside a pod":
        monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    if case == "with a kubeconfig":
        monkeypatch.setenv("KUBECONFIG", "/dev/null")
    exporter = facts.start(pod("exporter"))
    async with facts.metered(reloads_dcgm=case != "turned off"):
        facts.carve()
    assert exporter.fate() is None


@pytest.mark.parametrize(
    ("carves", "reloads"),
    [(3, [18]), (40, [60, 120, 166])],
    ids=["a burst", "steady carving"],
)
@in_virtual_time
async def test_carves_share_a_reload_but_none_waits_over_a_minute(facts, carves, reloads):
    facts.start_survivor()
    async with facts.metered():
        for _ in range(carves):
            facts.carve()
            await asyncio.sleep(4)
    assert facts.sent == reloads


@in_virtual_time
async def test_a_destroy_is_a_change_and_a_failed_reading_is_none(facts):
    facts.start_survivor()
    async with facts.metered():
        facts.look()
        await asyncio.sleep(100)
        facts.carve()
        for error in ("NVML cannot read it", None, None):
            await asyncio.sleep(100)
            facts.look(error)
        facts.carve(-1)
    assert facts.sent == [110, 410]


@pytest.mark.parametrize(("age", "reloads"), [(2, [28]), (-5, [])], ids=["before", "after"])
@in_virtual_time
async def test_an_exporter_that_started_around_the_carve_is_not_hit_while_it_starts(
    facts, age, reloads
):
    facts.start_survivor(age=age)
    async with facts.metered():
        facts.carve()
    assert facts.sent == reloads


@in_virtual_time
async def test_a_process_that_leaves_the_container_meanwhile_is_spared(facts, host):
    process = facts.start(pod("exporter"), age=0)
    async with facts.metered():
        facts.carve()
        await asyncio.sleep(20)
        host.move(process, cgroup_of("another"))
    assert process.fate() is None
