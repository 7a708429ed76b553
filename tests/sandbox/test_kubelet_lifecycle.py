"""The part of the contract that needs a node of its own. Every test runs on both kubelets."""

import grpc
import pytest

from reslice.sandbox.binaries import SandboxError
from reslice.sandbox.processes import wait_until
from tests.support.realnode import IMAGE
from tests.support.tinyplugin import bench_on

pytestmark = pytest.mark.cluster


def test_counts_wait_for_the_tick_but_a_patch_with_the_true_count_serves_at_once(plane, kubelet):
    with kubelet("slow", status_seconds=3600) as node, bench_on(plane, node) as bench:
        bench.plugin("ab")
        bench.bind("bound")
        bench.await_ready("bound")
        assert bench.counts() == (None, None)
        bench.patch_counts(2)
        bench.submit("scheduled")
        assert bench.devices("scheduled") == {"a", "b"} - bench.devices("bound")


def test_a_restart_deletes_sockets_spares_running_pods_and_fails_the_rest(plane, kubelet):
    with kubelet("restarted", status_seconds=0.2) as node, bench_on(plane, node) as bench:
        plugin = bench.plugin("abcde")
        plain_file = plugin.socket.with_name("plain")
        plain_file.touch()
        bench.bind("running")
        bench.bind("initialized", initContainers=[bench.container("init", args=["true"])])
        bench.bind(
            "initializing",
            initContainers=[bench.container("init", devices=0, args=["sleep", "1000"])],
        )
        bench.bind(
            "unmounted",
            bench.container(volumeMounts=[{"name": "gate", "mountPath": "/gate"}]),
            volumes=[{"name": "gate", "configMap": {"name": "missing"}}],
        )
        bench.await_ready("running")
        bench.await_ready("initialized")
        bench.await_admitted("initializing")
        bench.await_admitted("unmounted")
        held = bench.devices("running")

        node.restart_kubelet()

        assert (plugin.socket.exists(), plain_file.exists()) == (False, True)
        bench.await_counts(0, 0)
        # A finished init container is not running either, so its device is checked again.
        for name in ("initializing", "unmounted", "initialized"):
            assert bench.await_phase(name, "Failed")["reason"] == "UnexpectedAdmissionError"
        plugin = bench.plugin("abcde")
        bench.await_counts(5, 5)
        bench.bind("new", bench.container(devices=4))
        assert bench.devices("new") == set("abcde") - held
        assert len(plugin.allocations) == 1
        assert bench.listed()["running"] == {"main": held}
        assert bench.status("running")["containerStatuses"][0]["restartCount"] == 0


def test_a_reboot_changes_the_boot_id_and_only_restartable_pods_without_devices_return(
    plane, kubelet
):
    def boot_id():
        return plane.client.get("/api/v1/nodes/rebooted")["status"]["nodeInfo"]["bootID"]

    with kubelet("rebooted", status_seconds=0.2) as node, bench_on(plane, node) as bench:
        bench.plugin("a")
        bench.bind("holder", restartPolicy="Always")
        bench.bind("once", bench.container(devices=0))
        bench.bind("service", bench.container(devices=0), restartPolicy="Always")
        for name in ("holder", "once", "service"):
            bench.await_ready(name)
        before = boot_id()

        node.reboot()

        assert before
        wait_until(lambda: boot_id() not in ("", before), "a new boot ID")
        assert "no healthy devices present" in bench.await_phase("holder", "Failed")["message"]
        bench.await_phase("once", "Failed")
        bench.await_counts(0, 0)
        bench.plugin("a")
        bench.bind("next")
        assert bench.devices("next") == {"a"}
        bench.await_ready("service")


@pytest.mark.parametrize("call", ["on_preference", "on_allocate"])
def test_unlisting_a_device_during_an_admission_that_succeeds_is_a_crash(plane, kubelet, call):
    def provoke(bench):
        plugin = bench.plugin("a")
        setattr(plugin, call, lambda: bench.offer(plugin, ""))
        bench.bind("pod")
        wait_until(plugin.disconnected.is_set, "the kubelet to die")
        with pytest.raises(grpc.RpcError):
            bench.listed()

    with (
        pytest.raises(SandboxError, match="kubelet of doomed crashed"),
        kubelet("doomed") as node,
        bench_on(plane, node) as bench,
    ):
        provoke(bench)


def test_a_node_takes_its_pods_and_files_with_it(plane, kubelet):
    with kubelet("passing") as node:
        spec = {"nodeName": "passing", "containers": [{"name": "main", "image": IMAGE}]}
        plane.client.post(
            "/api/v1/namespaces/default/pods", {"metadata": {"name": "passing"}, "spec": spec}
        )
        node.environment("default", "passing", "main")
    for kind in ("nodes", "pods"):
        assert not plane.client.get(f"/api/v1/{kind}", fieldSelector="metadata.name=passing")[
            "items"
        ]
    assert not node.kubelet_dir.exists()
