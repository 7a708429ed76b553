"""What the metrics say."""

import asyncio
import logging
import socket
from dataclasses import replace

import aiohttp
import pytest

from reslice.agent.metering.exporter import Exporter
from reslice.kube import serving
from tests.agent.metering.host import cgroup, id_of, raw_pod, uid_of
from tests.agent.metering.node import REPORT, SHARED, series
from tests.kube.real import running

ALLOWANCE = "container_gpu_memory_allowance_bytes"
UNATTRIBUTED = "gpu_unattributed_memory_bytes"


def test_processes_are_summed_for_each_container_and_device(node):
    node.pods["a"] = raw_pod("a", "main", "helper")
    node.allow("a", "main", 20)
    node.pod("idle", 5)
    node.pod("whole")
    node.pod("slice")
    for pod, gib, gpu in ("a", 3, 0), ("a", 4, 0), ("a", 1, 1), ("whole", 60, 1), ("slice", 9, 2):
        node.process(pod, gib, gpu)
    node.process("a", 2, container="helper")
    node.process(None, 6, path="/system.slice/display.service")
    node.process("not in the API", 1)
    node.look()

    assert node.gib_used() == {
        "a main 0": 7,
        "a main 1": 1,
        "a helper 0": 2,
        "idle main 0": 0,
        "whole main 1": 60,
        "slice main 2": 9,
    }
    assert node.metric(ALLOWANCE, "namespace", "pod", "resource", "uuid") == {
        f"team a {SHARED} {node.uuids[0]}": 20 << 30,
        f"team idle {SHARED} {node.uuids[0]}": 5 << 30,
    }
    resources = node.metric("container_gpu_memory_bytes", "pod", "resource")
    assert {"whole nvidia.com/gpu", "slice nvidia.com/mig-3g.40gb"} <= set(resources)
    assert node.metric(UNATTRIBUTED, "gpu") == {"0": 7 << 30, "1": 0, "2": 0}
    assert node.events == []


@pytest.mark.parametrize("kind", ["initContainerStatuses", "ephemeralContainerStatuses"])
def test_init_sidecar_and_ephemeral_containers_count(node, kind):
    node.pod("a", kind=kind)
    node.process("a", 3)
    node.look()
    assert node.gib_used() == {"a main 0": 3}


def test_a_static_pod_is_known_by_the_uid_that_the_kubelet_gave_it(node):
    node.pod("static", 2, REPORT, annotations={"kubernetes.io/config.mirror": "3f" * 16})
    node.allowances = [node.allowances[0]._replace(pod_uid="3f" * 16)]
    node.process("static", 3, path=cgroup("3f" * 16, id_of("static")))
    node.look()
    assert node.gib_used() == {"static main 0": 3}
    assert [event["involvedObject"]["uid"] for event in node.events] == [uid_of("static")]


def test_a_containers_id_under_another_pod_is_not_that_container(node):
    node.pod("a")
    node.pod("b")
    node.process("a", 3, path=cgroup(uid_of("b"), id_of("a")))
    node.look()
    assert (node.gib_used(), node.metric(UNATTRIBUTED, "gpu")["0"]) == ({}, 3 << 30)


def test_a_process_with_a_name_like_a_stat_line_is_read_right(node, tmp_path):
    (tmp_path / "x) R 1 (\xe9").symlink_to("/bin/cat")
    node.pod("a")
    node.process("a", 3, program=tmp_path / "x) R 1 (\xe9")
    node.look()
    assert node.gib_used() == {"a main 0": 3}


def test_utilisation_is_there_where_nvml_has_it(node):
    node.pod("a")
    for gpu, percent in (0, 20), (0, 30), (2, 40):
        node.machine.set_process_utilisation(node.process("a", 1, gpu).pid, percent)
    node.machine.set_utilisation(0, 55)
    node.look()
    assert node.metric("container_gpu_utilization_ratio", "pod", "gpu") == {"a 0": 0.5}
    assert node.metric("gpu_utilization_ratio", "gpu") == {"0": 0.55, "1": 0}


def test_series_end_with_their_container(node):
    node.pod("deleted", 4)
    node.pod("done", 4)
    node.process("deleted", 3)
    node.look()
    assert len(node.gib_used()) == len(node.metric(ALLOWANCE, "pod")) == 2
    del node.pods["deleted"]
    node.pods["done"]["status"]["containerStatuses"][0]["state"] = {"terminated": {}}
    node.look()
    assert node.gib_used() == node.metric(ALLOWANCE, "pod") == {}


def test_an_unknown_figure_is_absent_and_not_zero(node):
    node.pod("a", 4)
    node.pod("no figure", 4, gpu=1)
    node.process("a", 3)
    node.process("no figure", None, 1)
    node.look()
    assert node.gib_used() == {"a main 0": 3}

    readings = node.read()
    node.look(readings | {0: replace(readings[0], error="NVML cannot read it")})
    assert (node.gib_used(), list(node.metric(UNATTRIBUTED, "gpu"))) == ({}, ["1", "2"])

    node.look()
    node.skip(16)
    assert node.gib_used() == node.metric(UNATTRIBUTED, "gpu") == {}
    assert len(node.metric(ALLOWANCE, "pod")) == 2


def test_a_failure_in_metering_is_logged_once_and_ends_nothing(node, caplog):
    node.pod("a")
    node.process("a", 3)
    node.meter.note(node.read(), [], lambda: 1 / 0)
    node.pods["garbled"] = {}
    node.live(20)
    assert [record.message.partition(":")[0] for record in caplog.records] == [
        "Cannot determine the allowances",
        "Cannot meter the GPUs",
    ]
    del node.pods["garbled"]
    node.look()
    assert node.gib_used() == {"a main 0": 3}


def test_the_endpoint_opens_once_the_last_agent_has_left_its_port(monkeypatch, caplog):
    monkeypatch.setattr(serving, "RETRY_SECONDS", 0.01)

    async def scrape():
        with socket.create_server(("127.0.0.1", 0)) as predecessor:
            address = f"127.0.0.1:{predecessor.getsockname()[1]}"
            async with running(lambda: Exporter().serve(address)) as until:
                await until(lambda: "Cannot serve metrics" in caplog.text)
                predecessor.close()
                await until(lambda: "Serving metrics" in caplog.text)
                async with aiohttp.request("GET", f"http://{address}/metrics") as response:
                    return response.content_type, await response.text()

    with caplog.at_level(logging.INFO, "reslice"):
        kind, text = asyncio.run(scrape())
    kills = {s.labels["signal"]: s.value for s in series(text, "gpu_process_kills_total")}
    assert (kind, kills) == ("text/plain", {"SIGTERM": 0, "SIGKILL": 0})
