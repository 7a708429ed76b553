"""What the agent may rely on, and must fear. Every test runs on both kubelets."""

import threading

import grpc
import pytest

from reslice.agent.deviceplugin.kubelet import Kubelet
from reslice.kube.protos import podresources_pb2
from reslice.sandbox.processes import wait_until
from tests.support.tinyplugin import bench_on, lister_of

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def node(kubelet):
    with kubelet("contract", status_seconds=0.2) as node:
        yield node


@pytest.fixture
def bench(plane, node):
    with bench_on(plane, node) as bench:
        yield bench


def refuse():
    raise RuntimeError("the plugin refuses")


def assert_rejected(bench, name, cause, reason="UnexpectedAdmissionError"):
    status = bench.await_phase(name, "Failed")
    assert status["reason"] == reason
    assert cause in status["message"]
    assert name not in bench.listed()


class TestAdvertising:
    def test_the_node_is_ready_untainted_and_labelled(self, plane, node):
        found = plane.client.get(f"/api/v1/nodes/{node.name}")
        assert "taints" not in found["spec"]
        assert {"kubernetes.io/os", "kubernetes.io/arch"} <= found["metadata"]["labels"].keys()
        assert {"cpu", "memory", "pods"} <= found["status"]["allocatable"].keys()
        assert ("Ready", "True") in [
            (c["type"], c["status"]) for c in found["status"]["conditions"]
        ]

    def test_unhealthy_devices_count_in_capacity_only(self, bench):
        bench.plugin("ab", unhealthy="c")
        bench.await_counts(3, 2)

    def test_an_empty_list_keeps_the_resource_at_zero(self, bench):
        plugin = bench.plugin("a")
        bench.await_counts(1, 1)
        bench.offer(plugin, "")
        bench.await_counts(0, 0)

    def test_a_false_count_is_reverted(self, bench):
        bench.plugin("a")
        bench.await_counts(1, 1)
        bench.patch_counts(5)
        bench.await_counts(1, 1)

    def test_a_patched_resource_with_no_plugin_stays_and_its_pod_runs_without_a_device(self, bench):
        bench.patch_counts(1)
        bench.submit("pod")
        bench.await_ready("pod")
        assert "DEVICES" not in bench.node.environment(bench.namespace, "pod", "main")
        with bench_on(bench.plane, bench.node) as other:
            other.plugin("a")
            other.await_counts(1, 1)  # So a tick has passed.
        assert bench.counts() == ("1", "1")

    @pytest.mark.parametrize(
        ("field", "value"),
        [
            ("version", "v1alpha1"),
            ("resource_name", "no-domain"),
            ("resource_name", "kubernetes.io/gpu"),
            ("resource_name", "nvidia.com/mig-1g.10gb+me"),
        ],
    )
    def test_a_bad_registration_is_refused(self, bench, field, value):
        with pytest.raises(grpc.RpcError) as refusal:
            bench.unregistered_plugin().register(**{field: value})
        assert value in refusal.value.details()

    def test_a_list_over_four_mebibytes_ends_the_connection(self, bench):
        plugin = bench.plugin("a")
        plugin.send([f"{number:01024}" for number in range(4096)])
        bench.await_counts(1, 0)


class TestAllocation:
    def test_a_scheduled_pod_runs_with_the_preferred_device(self, bench):
        plugin = bench.plugin("abcdefgh", unhealthy="x")
        plugin.on_preference = lambda: ["f"]
        bench.await_counts(9, 8)
        bench.submit("pod")
        status = bench.await_ready("pod")
        assert (status["phase"], "startTime" in status) == ("Running", True)
        assert "startedAt" in status["containerStatuses"][0]["state"]["running"]
        assert "PodScheduled" in [condition["type"] for condition in status["conditions"]]
        assert plugin.preferences == [(set("abcdefgh"), set(), 1)]
        assert (plugin.allocations, plugin.pre_starts) == ([{"f"}], [])
        assert bench.devices("pod") == {"f"}
        assert bench.listed() == {"pod": {"main": {"f"}}}
        assert bench.allocatable() == set("abcdefgh")

    def test_each_container_gets_its_own_devices_and_list_has_an_entry_for_each(self, bench):
        plugin = bench.plugin("abc")
        bench.bind("pod", bench.container("one"), bench.container("two", devices=2))
        assert bench.devices("pod", "two") == set("abc") - bench.devices("pod", "one")
        # The plugin is asked even when there is no choice.
        assert plugin.preferences[1] == (bench.devices("pod", "two"), set(), 2)
        (pod,) = bench.pod_resources()
        assert [len(entry.device_ids) for entry in pod.containers[1].devices] == [1, 1]

    def test_a_pods_own_variable_overrides_the_plugins(self, bench):
        bench.plugin("a")
        bench.bind("pod", bench.container(env=[{"name": "DEVICES", "value": "all"}]))
        assert bench.devices("pod") == {"all"}

    def test_a_device_added_during_the_preference_call_cannot_be_chosen(self, bench):
        plugin = bench.plugin("a")
        plugin.on_preference = lambda: bench.offer(plugin, "ab") or ["b"]
        bench.bind("pod")
        assert bench.devices("pod") == {"a"}

    @pytest.mark.parametrize("call", ["on_preference", "on_allocate"])
    def test_marking_a_device_unhealthy_does_not_stop_an_admission_under_way(self, bench, call):
        plugin = bench.plugin("a")
        setattr(plugin, call, lambda: bench.offer(plugin, "", unhealthy="a"))
        bench.bind("pod")
        assert bench.devices("pod") == {"a"}

    def test_a_blocked_allocate_holds_up_every_new_pod_but_not_list(self, bench):
        plugin, release = bench.plugin("a"), threading.Event()
        plugin.on_allocate = lambda: release.wait(60)
        bench.bind("first")
        wait_until(lambda: plugin.allocations, "Allocate")
        bench.bind("plain", bench.container(devices=0))
        bench.offer(plugin, "ab")
        bench.await_counts(2, 2)  # Gives "plain" time to overtake, if it could.
        assert bench.listed() == {"first": {"main": set()}}
        release.set()
        bench.await_ready("plain")
        assert bench.listed() == {"first": {"main": {"a"}}, "plain": {"main": set()}}

    def test_unlisting_a_device_in_use_leaves_its_pod_running(self, bench):
        plugin = bench.plugin("a")
        bench.bind("pod")
        bench.await_ready("pod")
        bench.offer(plugin, "")
        bench.await_counts(0, 0)
        assert bench.status("pod")["phase"] == "Running"
        assert bench.listed() == {"pod": {"main": {"a"}}}

    def test_a_pod_bound_with_an_unknown_resource_runs_without_it(self, bench):
        bench.bind("pod")
        bench.await_ready("pod")
        assert bench.listed() == {"pod": {"main": set()}}


class TestWhoIsBeingAdmitted:
    def test_each_call_is_for_the_next_container_of_the_one_listed_pod_that_lacks_devices(
        self, bench
    ):
        plugin, seen = bench.plugin("abcdefgh"), []

        def look():
            grants = Kubelet(bench.node.kubelet_dir).checkpoint()
            served = {g.container for g in grants if g.resource == bench.resource}
            lacking = {pod for pod, ids in bench.listed().items() if not all(ids.values())}
            seen.append((lacking, served))

        release = threading.Event()
        plugin.on_allocate = lambda: release.wait(60) and look()
        bench.bind(
            "first",
            bench.container("z", devices=2),
            bench.container("a", devices=3),
            initContainers=[bench.container("init", args=["true"])],
        )
        wait_until(lambda: plugin.allocations, "Allocate")
        bench.bind("second")
        release.set()
        bench.await_admitted("second")

        assert [len(ids) for ids in plugin.allocations] == [1, 2, 3, 1]
        assert seen == [
            ({"first"}, set()),
            ({"first"}, {"init"}),
            ({"first"}, {"init", "z"}),
            ({"second"}, {"init", "z", "a"}),
        ]

    def test_a_pod_that_was_turned_away_is_not_listed_when_the_next_is_admitted(self, bench):
        plugin, release, seen = bench.plugin("ab"), threading.Event(), []

        def refuse_the_first():
            seen.append(set(bench.listed()))
            return len(seen) > 1 or (release.wait(60) and refuse())

        plugin.on_allocate = refuse_the_first
        bench.bind("first")
        wait_until(lambda: seen, "Allocate")
        bench.bind("second")
        release.set()
        bench.await_admitted("second")
        assert seen == [{"first"}, {"second"}]


class TestRejection:
    def test_a_pod_whose_device_is_unhealthy_fails_for_good(self, bench):
        plugin = bench.plugin("", unhealthy="a")
        bench.await_counts(1, 0)
        bench.bind("lost")
        assert_rejected(bench, "lost", "no healthy devices present")
        bench.offer(plugin, "a")
        bench.bind("next")
        assert bench.devices("next") == {"a"}
        assert bench.status("lost")["phase"] == "Failed"

    @pytest.mark.parametrize("call", ["on_preference", "on_allocate"])
    def test_an_error_from_the_plugin_fails_the_pod(self, bench, call):
        setattr(bench.plugin("a"), call, refuse)
        bench.bind("pod")
        assert_rejected(bench, "pod", "the plugin refuses")

    def test_unlisting_during_an_allocate_that_then_fails_is_survived(self, bench):
        plugin = bench.plugin("a")
        plugin.on_allocate = lambda: bench.offer(plugin, "") or refuse()
        bench.bind("pod")
        assert_rejected(bench, "pod", "the plugin refuses")

    def test_a_pod_that_fails_halfway_frees_what_it_got(self, bench):
        bench.plugin("ab")
        bench.bind("greedy", bench.container("one"), bench.container("two", devices=2))
        assert_rejected(bench, "greedy", "Requested: 2, Available: 1")
        bench.bind("next", bench.container(devices=2))
        assert bench.devices("next") == {"a", "b"}

    def test_a_pod_that_needs_too_much_cpu_is_out_of_cpu(self, bench):
        bench.bind("pod", bench.container(resources={"requests": {"cpu": "100000"}}))
        assert_rejected(bench, "pod", "requested: 100000000", reason="OutOfcpu")

    def test_a_holder_of_an_unhealthy_device_does_not_keep_a_bound_pod_from_another(self, bench):
        plugin = bench.plugin("a")
        bench.bind("holder")
        bench.await_ready("holder")
        bench.offer(plugin, "b", unhealthy="a")
        bench.await_counts(2, 1)
        bench.bind("pod")
        assert bench.devices("pod") == {"b"}


class TestHolding:
    def test_an_init_containers_devices_are_reused_and_held_but_never_listed(self, bench):
        plugin = bench.plugin("ab")
        bench.bind("pod", initContainers=[bench.container("init", devices=2, args=["true"])])
        assert bench.devices("pod", "init") == {"a", "b"}
        assert bench.listed() == {"pod": {"main": bench.devices("pod")}}
        assert (len(plugin.preferences), len(plugin.allocations)) == (1, 2)
        bench.bind("next")
        assert_rejected(bench, "next", "Requested: 1, Available: 0")

    def test_a_reused_device_must_be_included_in_the_preference(self, bench):
        plugin = bench.plugin("abc")
        init = bench.container("init", args=["true"])
        bench.bind("pod", bench.container(devices=2), initContainers=[init])
        assert bench.devices("pod") > bench.devices("pod", "init")
        assert plugin.preferences[1] == (set("abc"), bench.devices("pod", "init"), 2)

    def test_a_running_init_container_keeps_its_pod_pending_and_is_not_listed(self, bench):
        bench.plugin("a")
        init = bench.container("init", args=["sleep", "1000"])
        bench.bind("pod", bench.container(devices=0), initContainers=[init])
        assert bench.devices("pod", "init") == {"a"}
        assert bench.await_admitted("pod")["phase"] == "Pending"
        assert bench.listed() == {"pod": {"main": set()}}

    def test_a_sidecar_keeps_its_device_and_is_listed(self, bench):
        bench.plugin("ab")
        bench.bind("pod", initContainers=[bench.container("sidecar", restartPolicy="Always")])
        bench.await_ready("pod")
        main = bench.devices("pod")
        assert bench.listed() == {"pod": {"sidecar": {"a", "b"} - main, "main": main}}

    def test_a_missing_config_map_keeps_a_pod_pending_while_it_holds_its_device(self, bench):
        bench.plugin("ab")
        mounting = bench.container(volumeMounts=[{"name": "gate", "mountPath": "/gate"}])
        for name, optional in (("stuck", False), ("free", True)):
            volume = {"name": "gate", "configMap": {"name": "missing", "optional": optional}}
            bench.bind(name, mounting, volumes=[volume])
        bench.await_ready("free")
        held = {"a", "b"} - bench.devices("free")
        assert bench.await_admitted("stuck")["phase"] == "Pending"
        assert bench.listed()["stuck"] == {"main": held}
        bench.client.delete(f"{bench.pods}/stuck")
        bench.await_gone("stuck")
        bench.bind("next")
        assert bench.devices("next") == held

    def test_a_pod_that_sleeps_succeeds_and_frees_its_device_at_once(self, bench):
        bench.plugin("ab")
        bench.bind("direct", bench.container(command=["sleep", "1"]))
        bench.bind("shell", bench.container(command=["sh", "-c", "sleep 1"]))
        for name in ("direct", "shell"):
            status = bench.await_phase(name, "Succeeded")
            assert name not in bench.listed()
            assert status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 0
        bench.bind("next", bench.container(devices=2))
        assert bench.devices("next") == {"a", "b"}

    def test_a_pod_that_is_always_restarted_keeps_its_device(self, bench):
        bench.plugin("ab")
        bench.bind("looping", bench.container(args=["sleep", "0"]), restartPolicy="Always")
        bench.bind("once", bench.container(args=["sleep", "1"]))
        bench.await_phase("once", "Succeeded")
        bench.await_phase("looping", "Running")
        assert bench.listed() == {"looping": {"main": bench.devices("looping")}}

    @pytest.mark.parametrize("grace", [30, 0], ids=["gracefully", "by force"])
    def test_a_deleted_pod_goes_and_frees_its_device(self, bench, grace):
        bench.plugin("a")
        bench.bind("pod")
        bench.await_ready("pod")
        bench.client.delete(f"{bench.pods}/pod", gracePeriodSeconds=grace)
        bench.await_gone("pod")
        bench.bind("pod")
        assert bench.devices("pod") == {"a"}

    def test_pod_resources_calls_are_rate_limited(self, bench):
        with lister_of(bench.node) as lister:
            request = podresources_pb2.ListPodResourcesRequest()
            calls = [lister.List.future(request) for _ in range(300)]
            codes = {call.code() for call in calls}
        assert codes == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}


class TestPreStart:
    def test_a_blocked_call_holds_up_its_own_container_only(self, bench):
        plugin, release = bench.plugin("a", pre_start=True), threading.Event()
        plugin.on_pre_start = lambda: release.wait(60)
        bench.bind("pod")
        ((ids, seconds_left),) = wait_until(lambda: plugin.pre_starts, "PreStartContainer")
        bench.bind("plain", bench.container(devices=0))
        bench.await_ready("plain")
        assert (ids, bench.listed()["pod"]) == ({"a"}, {"main": {"a"}})
        assert seconds_left < 31
        assert bench.await_admitted("pod")["phase"] == "Pending"
        release.set()
        bench.await_ready("pod")

    def test_each_container_is_announced_and_an_error_is_retried(self, bench):
        plugin = bench.plugin("a", pre_start=True)
        plugin.on_pre_start = lambda: len(plugin.pre_starts) > 1 or refuse()
        bench.bind("pod", initContainers=[bench.container("init", args=["true"])])
        bench.await_ready("pod")
        assert [ids for ids, _ in plugin.pre_starts] == [{"a"}] * 3


class TestPluginRestart:
    def test_without_its_plugin_a_pod_runs_on_but_a_new_one_fails(self, bench):
        plugin = bench.plugin("ab")
        bench.bind("old")
        bench.await_ready("old")
        plugin.stop()
        bench.await_counts(2, 0)
        bench.bind("lost")
        assert_rejected(bench, "lost", "no healthy devices present")
        assert bench.status("old")["phase"] == "Running"
        bench.plugin("ab")
        bench.bind("new")
        assert bench.devices("new") == {"a", "b"} - bench.devices("old")

    def test_a_second_plugin_takes_over_but_is_cut_off_when_the_first_stops(self, bench):
        first = bench.plugin("a")
        second = bench.plugin("bc")
        bench.bind("pod")
        assert [bench.devices("pod")] == second.allocations
        first.stop()
        wait_until(second.disconnected.is_set, "the kubelet to hang up on the second plugin", 10)
        bench.await_counts(2, 0)
