"""Telling another GPU device plugin from a dead or unrelated one."""

import socket
from contextlib import ExitStack, chdir

import pytest

from reslice.agent.deviceplugin.other_plugins import live_sockets, other_plugin, strange_holding
from reslice.agent.state.usage import Holding

UUIDS = {"GPU-w", "MIG-a"}


@pytest.fixture
def folder(tmp_path_factory):
    """Shorter than `tmp_path`: a socket's path must fit in 107 bytes."""
    return tmp_path_factory.mktemp("p")


@pytest.fixture
def listen(folder):
    with ExitStack() as stack:

        def listen(name):
            server = stack.enter_context(socket.socket(socket.AF_UNIX))
            with chdir(folder):
                server.bind(name)
            server.listen(0)
            return server

        yield listen


def plugin_pod(key, image, path="/var/lib/kubelet/device-plugins"):
    namespace, name = key.split("/")
    volumes = [{"emptyDir": {}}, {"hostPath": {"path": path}}]
    return {
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"volumes": volumes, "containers": [{"image": image}]},
    }


def test_only_other_plugins_sockets_that_answer_are_live(folder, listen):
    for name in ("kubelet.sock", "reslice-gpu.sock", "nvidia-gpu.sock"):
        listen(name)
    listen("nvidia-mig-1g.10gb.sock").close()
    (folder / "kubelet_internal_checkpoint").touch()
    assert (folder / "nvidia-mig-1g.10gb.sock").is_socket()
    assert live_sockets(folder) == ["nvidia-gpu.sock"]


def test_a_plugin_that_is_too_busy_to_accept_is_still_live(folder, listen):
    listen("nvidia-gpu.sock")
    assert [live_sockets(folder) for _ in range(3)] == [["nvidia-gpu.sock"]] * 3


def test_a_socket_whose_path_is_too_long_to_dial_is_passed_over(folder, listen):
    listen("x" * 100)
    assert live_sockets(folder) == []


def test_a_missing_folder_has_no_sockets(folder):
    assert live_sockets(folder / "absent") == []


@pytest.mark.parametrize(
    "name",
    ["nvidia-gpu.sock", "nvidia-mig-1g.10gb.sock", "nvidia.sock", "nvidiaGPU-1.sock", "vgpu.sock"],
)
def test_a_known_socket_is_a_rival_before_it_offers_anything(name):
    assert other_plugin([name, "rdma.sock"], {}, UUIDS, []) == f"socket {name}"


@pytest.mark.parametrize(
    ("resource", "device_id"),
    [
        ("nvidia.com/gpu", "nvidia0"),
        ("nvidia.com/gpu.shared", "0::1"),
        ("nvidia.com/mig-1g.10gb", "MIG-gone"),
        ("example.com/memory", "GPU-w-_-17"),
    ],
)
def test_an_unknown_socket_is_a_rival_by_what_is_offered(resource, device_id):
    found = other_plugin(["other.sock"], {resource: {device_id}}, UUIDS, [])
    assert found == f"socket other.sock; offering {resource}"


@pytest.mark.parametrize(
    ("name", "resource"),
    [
        ("rdma_shared_device_a.sock", "rdma/rdma_shared_device_a"),
        ("nvidia.com_hostdev.sock", "nvidia.com/hostdev"),
        ("nvidia.com_gpudirect_rdma.sock", "nvidia.com/gpudirect_rdma"),
        ("gpu.intel.com-i915.sock", "gpu.intel.com/i915"),
        ("amd.com_gpu", "amd.com/gpu"),
    ],
)
def test_a_plugin_for_other_hardware_is_no_rival(name, resource):
    assert other_plugin([name], {resource: {"0000:3b:00.0"}}, UUIDS, []) is None


def test_devices_that_no_live_plugin_stands_behind_are_no_rivals():
    assert other_plugin([], {"nvidia.com/gpu": {"GPU-w"}}, UUIDS, []) is None


def test_the_rivals_pod_is_named_and_no_bystander():
    pods = [
        plugin_pod("gpu-operator/plugin", "nvidia/k8s-device-plugin:v0.20.0"),
        plugin_pod("gpu-operator/dcgm", "nvidia/dcgm-exporter", "/var/lib/kubelet/pod-resources"),
        plugin_pod("network/rdma", "nvidia/mellanox/k8s-rdma-shared-dev-plugin"),
        plugin_pod("intel/plugin", "intel/intel-gpu-plugin"),
        plugin_pod("reslice-system/agent", "gpu-team/reslice"),
    ]
    assert other_plugin(["nvidia-gpu.sock"], {"nvidia.com/gpu": {"GPU-w"}}, UUIDS, pods) == (
        "pod gpu-operator/plugin; socket nvidia-gpu.sock; offering nvidia.com/gpu"
    )


@pytest.mark.parametrize(
    ("resource", "is_a_gpu"),
    [("gpu", True), ("gpu.shared", True), ("mig-1g.10gb", True), ("gpudirect_rdma", False)],
)
def test_only_a_gpu_that_is_held_under_an_index_stops_the_agent(resource, is_a_gpu):
    assert bool(strange_holding([Holding("team/a", f"nvidia.com/{resource}", "0")])) == is_a_gpu
