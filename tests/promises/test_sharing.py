"""The agent's side of sharing. The world fails a test at any refused pod or double assignment."""

import pynvml
import pytest

from tests.promises.hardware import READ, WHOLE, resource
from tests.promises.world import MEDIUM, SMALL, World, installed

SHARED = "nvidia.com/gpu.shared"
ONE = f"{SMALL}@0"
BOTH = {"gpus": [0, 1]}


def shared(world, count, *rules, name=SHARED):
    world.node.share(*rules)
    world.until(lambda: world.node.allocatable(name) == count and not world.placeholders(), 15)


def environment(world, pod):
    return world.node.kubelet.pods[pod].environment


def refusal(world, *request):
    world.submit(*request)
    with pytest.raises(AssertionError, match="failed admission"):
        world.run(1)
    return world.node.kubelet.refusals.pop().cause


def test_each_gpu_is_offered_under_its_own_name_only():
    with installed(["whole", ONE, "whole", "whole"]) as world:
        node, eighths = world.node, "example.com/eighth"
        rules = {"gpus": [2], "replicas": 2}, {"gpus": [3], "replicas": 8, "resourceName": eighths}
        shared(world, 2, *rules)

        uuids = [gpu.uuid for gpu in node.hardware.gpus]
        assert node.offered("whole") == {uuids[0]}
        assert node.offered(SHARED) == {f"{uuids[2]}::0", f"{uuids[2]}::1"}
        assert [node.allocatable(name) for name in (SMALL, eighths, "whole")] == [1, 8, 1]
        pod = world.running(eighths)
        assert environment(world, pod)["NVIDIA_VISIBLE_DEVICES"] == uuids[3]
        assert node.annotation("status-shares-3") == f"whole={eighths}:1/8"
        assert node.annotation("status-gpu-3") == "whole=used"


def test_an_edit_reshapes_idle_devices_at_once_and_others_when_they_empty():
    with installed(["whole", "whole"]) as world:
        shared(world, 4, BOTH | {"replicas": 2})
        pod = world.running(SHARED, cuda=True)

        shared(world, 2 + 5, BOTH | {"replicas": 5})
        assert world.places_of(world.running(SHARED)) != world.places_of(pod)
        world.finish(pod)

        world.until(lambda: world.node.allocatable(SHARED) == 10)
        assert not world.node.hardware.attempts


@pytest.mark.parametrize(
    ("before", "after", "asked"),
    [
        ([], [{"replicas": 2}], WHOLE),
        ([{"replicas": 2}], [], SHARED),
        ([{"replicas": 3}], [{"replicas": 1}], SHARED),
    ],
    ids=["shared", "no-longer-shared", "fewer"],
)
def test_a_pod_that_arrives_at_any_moment_of_a_reshape_wins_or_waits(before, after, asked):
    outcomes = set()
    for delay in (0, 0.016, 0.032, 0.06, 0.2):
        with installed(["whole"], tick_seconds=0.05) as world:
            if before:
                shared(world, before[0]["replicas"], *before)
            world.node.share(*after)
            world.run(delay)
            pods = [world.submit(asked, cuda=True) for _ in range(2)]
            world.run(1)
            outcomes.add(any(map(world.runs, pods)))
    assert outcomes == {True, False}


def test_a_pod_that_is_bound_only_later_keeps_its_share():
    with installed(["whole"]) as world:
        shared(world, 2, {"replicas": 2})
        world.scheduler.hold_binds()
        pod = world.submit(SHARED)
        world.until(lambda: pod in world.scheduler.in_flight)
        world.node.share()
        world.until(lambda: "no room" in (world.node.annotation("status-error-0") or ""))

        world.scheduler.release_binds()

        world.until(lambda: world.runs(pod))
        world.until(lambda: not world.node.annotation("status-error-0"))


def test_a_pod_that_asks_for_as_many_as_the_placeholder_gets_different_gpus():
    with installed(["whole", "whole", "whole"]) as world:
        others = {"gpus": [1, 2], "replicas": 2}
        shared(world, 6, {"replicas": 2}, others)
        world.api.lag["kubelet"] = 0.2
        pod = world.submit(SHARED, 2)
        world.run(0.05)
        world.node.share(others)

        world.until(lambda: world.runs(pod))

        assert world.places_of(pod) == ["n1 GPU 1 whole", "n1 GPU 2 whole"]
        world.until(lambda: world.node.allocatable("whole") == 1, within=20)


def test_two_time_slices_of_one_gpu_are_refused_with_the_cause():
    with installed(["whole", "whole"]) as world:
        shared(world, 8, BOTH | {"replicas": 4, "placement": "Pack"})
        for _ in range(4):
            world.running(SHARED)

        assert "2 x nvidia.com/gpu.shared must be as many different" in refusal(world, SHARED, 2)


def test_memory_that_no_one_gpu_has_is_refused_or_split_as_the_policy_says():
    with installed(["whole", "whole"]) as world:
        rule = BOTH | {"shareMiB": 4096, "reservedMiB": 1024}
        shared(world, 10, rule)
        for pod in [world.running(SHARED, 2) for _ in range(2)]:
            assert environment(world, pod)["RESLICE_GPU_MEMORY_MIB"] == "8192"
        assert "(16384 MiB); they would be split as 3 + 1" in refusal(world, SHARED, 4)

        world.node.share(rule | {"allowSplitting": True})
        world.run(1)

        pod = world.running(SHARED, 4)
        assert environment(world, pod)["RESLICE_GPU_MEMORY_MIB"] == "12288,4096"


@pytest.mark.parametrize("state", ["kept", "lost"])
def test_a_restart_keeps_a_device_in_use_from_its_next_shape(state):
    with installed(["whole"]) as world:
        node = world.node
        shared(world, 2, {"replicas": 2})
        pod = world.running(SHARED)
        node.share()
        world.run(1)
        node.agent.kill()
        if state == "lost":
            node.spoil_state()

        assert not world.run(5, until=lambda: node.offered("whole"))
        assert len(node.offered(SHARED)) == 2
        world.finish(pod)

        world.until(lambda: node.offered("whole"))


def test_shares_are_served_again_without_the_api_server():
    with installed(["whole"]) as world:
        shared(world, 2, {"replicas": 2})
        world.running(SHARED)
        world.node.share({"replicas": 3})
        world.run(1)
        before = world.node.offered(SHARED)
        world.api.set_down(True)
        world.node.agent.kill()

        world.until(lambda: world.node.offered(SHARED) == before)

        assert not world.node.offered("whole")


@pytest.mark.parametrize(
    "text",
    ["[{", '[{"policy": "p", "gpus": [0], "replicas": 100000}]'],
    ids=["garbled", "overlong"],
)
def test_a_bad_spec_keeps_the_last_good_shares_and_status_says_why(text):
    with installed(["whole"]) as world:
        shared(world, 2, {"replicas": 2})

        world.node.annotate("spec-sharing", text)

        world.until(lambda: "spec" in (world.node.annotation("status-error") or ""))
        assert not world.run(2, until=lambda: world.node.allocatable(SHARED) != 2)


@pytest.mark.parametrize(
    ("suffix", "replicas"), [("", 1), ("::1", 2)], ids=["single-strategy", "time-slicing"]
)
def test_pods_of_nvidias_plugin_are_adopted_and_hide_no_other_device(suffix, replicas):
    with World([f"{ONE} {SMALL}@1"]) as world:
        node, old = world.node, world.submit(WHOLE)
        uuid = node.hardware.uuid(0, ONE)
        node.kubelet.inherit(old, [uuid + suffix])
        world.planner.start()
        node.share({"profiles": [SMALL], "replicas": replicas, "resourceName": WHOLE})
        node.agent.start()
        world.until(lambda: node.allocatable(WHOLE) == 2 * replicas)

        for _ in range(2 * replicas - 1):
            world.running(WHOLE)

        assert not node.offered(SMALL)
        world.finish(old)
        world.until(lambda: f"{uuid}::0" in node.offered(WHOLE))


def test_a_shared_slice_is_destroyed_only_once_its_last_pod_has_gone():
    with installed([ONE]) as world:
        shared(world, 3, {"profiles": [SMALL], "replicas": 3})
        first, last = world.running(SHARED), world.running(SHARED, init=True)
        world.node.order(f"{MEDIUM}@0")
        world.finish(first)
        world.run(8)
        assert not world.node.hardware.attempts

        world.finish(last)

        world.until(lambda: world.node.allocatable(resource(MEDIUM)))
        assert world.node.allocatable(SHARED) == 0


def test_a_shared_slice_drains_only_while_every_share_is_held():
    with installed([ONE]) as world:
        shared(world, 2, {"profiles": [SMALL], "replicas": 2})
        world.running(SHARED)
        world.node.order(ONE, drain=ONE)
        assert not world.run(2, until=lambda: not world.node.allocatable(SHARED))

        world.running(SHARED)

        world.until(lambda: not world.node.offered(SHARED))


def test_a_slice_with_one_replica_waits_for_a_force_deleted_pods_process():
    with installed([ONE]) as world:
        shared(world, 1, {"profiles": [SMALL], "replicas": 1})
        holder, heir = world.running(SHARED, cuda=True), world.submit(SHARED)

        world.delete(holder, force=True)

        assert world.until(lambda: world.runs(heir)) > 2


def test_a_fault_withdraws_every_share():
    with installed(["whole", "whole"]) as world:
        shared(world, 8, BOTH | {"replicas": 4})

        world.node.hardware.raise_xid(0, 79)

        world.until(lambda: world.node.allocatable(SHARED) == 4)


def test_shares_of_an_older_and_smaller_unit_go_last_and_their_pod_is_told():
    with installed(["whole", "whole"]) as world:
        shared(world, 4, BOTH | {"shareMiB": 10000, "placement": "Pack"})
        old = world.running(SHARED)
        shared(world, 2 + 1, BOTH | {"shareMiB": 20000, "placement": "Pack"})

        pods = [old, world.running(SHARED), world.running(SHARED)]

        allowances = [environment(world, pod)["RESLICE_GPU_MEMORY_MIB"] for pod in pods]
        assert allowances == ["10000", "20000", "10000"]
        world.until(lambda: "have 10000 MiB each" in str(world.events(pods[2])))
        assert [list(world.events(pod)) for pod in pods] == [[], [], ["SmallerShares"]]


@pytest.mark.parametrize(
    ("before", "after"),
    [({"replicas": 4, "resourceName": WHOLE}, []), ({"replicas": 4}, [{"replicas": 2}])],
    ids=["no-longer-shared", "fewer-replicas"],
)
def test_a_pod_is_told_of_a_time_slice_that_is_less_than_its_name_now_means(before, after):
    name = before.get("resourceName", SHARED)
    with installed(["whole"]) as world:
        shared(world, 4, before, name=name)
        world.running(name)
        world.node.share(*after)
        world.run(1)

        pod = world.running(name)

        world.until(lambda: "SmallerShares" in world.events(pod))


def test_a_larger_unit_that_gives_as_many_shares_applies_to_a_device_in_use():
    with installed(["whole"]) as world:
        shared(world, 2, {"shareMiB": 10000})
        world.running(SHARED)
        world.node.share({"shareMiB": 11000})
        world.run(1)

        assert environment(world, world.running(SHARED))["RESLICE_GPU_MEMORY_MIB"] == "11000"


def test_a_pod_that_waits_for_a_finer_unit_finds_its_gpu_empty():
    with installed(["whole", "whole"]) as world:
        shared(world, 12, BOTH | {"shareMiB": 4096})
        pod = world.submit(SHARED, 20)

        world.node.share(BOTH | {"shareMiB": 1024})

        world.until(lambda: world.runs(pod))


@pytest.mark.parametrize("mishap", ["unreadable", "state lost"])
def test_a_device_in_use_keeps_its_unit_through_a_mishap(mishap):
    with installed(["whole"]) as world:
        node = world.node
        shared(world, 6, {"shareMiB": 4096})
        world.running(SHARED, 5)
        node.share({"shareMiB": 1024})
        world.run(1)
        if mishap == "unreadable":
            node.hardware.fail(READ, 0, pynvml.NVML_ERROR_UNKNOWN, None)
            world.run(45)
            node.hardware.heal()
        else:
            node.agent.kill()
            node.spoil_state()

        world.until(lambda: node.offered(SHARED))

        assert len(node.offered(SHARED)) == 6


def test_a_display_server_keeps_no_gpu_from_being_shared():
    with installed(["whole"]) as world:
        world.node.hardware.start_process(world.node.hardware.gpus[0].uuid)
        world.run(6)
        world.finish(world.running("whole", cuda=True))

        shared(world, 2, {"replicas": 2})


def test_a_second_edit_waits_for_the_placeholder_of_the_first():
    with installed(["whole", "whole"]) as world:
        roomy = {"gpus": [1], "replicas": 8}
        shared(world, 10, {"replicas": 2}, roomy)
        world.node.share({"replicas": 4}, roomy)
        world.until(lambda: world.node.allocatable(SHARED) == 12)

        shared(world, 11, {"replicas": 3}, roomy)

        assert not world.saw("status-error")
