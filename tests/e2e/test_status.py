"""Imported policies in force, and `reslice status` on what planner and agent have written."""

import socket
import urllib.request

import pytest

from reslice.cli.status.usage import parse_metrics
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.cli.importing.test_import import MIG, PARTED, PLUGIN, SHARED, SINGLE
from tests.cli.saved import as_json

pytestmark = pytest.mark.cluster


def test_a_node_that_moved_from_single_with_time_slices_serves_pods_and_shows_them(stage, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    node = stage.add_node(SimulatedGpu("A100-80GB"), flags=[f"--metrics-address={address}"])
    node.patch({"metadata": {"labels": {MIG: "halves", **SINGLE}}})
    (tmp_path / "mig.yaml").write_text(PARTED)
    (tmp_path / "plugin.yaml").write_text(PLUGIN)
    stage.client.apply(as_json("import", tmp_path, "--any-layout")["items"])

    stage.ask("notebook", SHARED)
    stage.await_running("notebook")

    def status():
        flag = f"--kubeconfig={stage.plane.kubeconfig}"
        (found,) = as_json("status", node.name, flag)["nodes"]
        return found if found["usage"] else None

    def metered():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{address}/metrics", timeout=10) as response:
            return parse_metrics(response.read().decode())

    wait_until(status, "the agent to count the share")
    found = status()
    (device,) = found["gpus"][0]["devices"]
    assert (found["policy"], found["problems"], found["changes"]) == ("imported-mig", [], [])
    assert (device["profile"], device["holder"]) == ("3g.40gb", f"{stage.namespace}/notebook")
    assert device["shares"] == {"resource": SHARED, "used": 1, "total": 4}
    (claimed,) = found["usage"]["containers"]
    wait_until(metered, "the agent's metrics")
    assert [(use.pod, use.allowance_mib) for use in metered()] == [
        (claimed["pod"], claimed["allowanceMiB"])
    ]
