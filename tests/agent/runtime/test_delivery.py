"""What `Allocate` answers, and which devices are refused."""

import errno
import os
import re
from pathlib import Path

import pytest

from reslice.agent.deviceplugin.response import response_for
from reslice.agent.runtime.delivery import Delivery, Obstacles
from reslice.agent.runtime.extras import Feature
from reslice.agent.runtime.settings import Strategy
from reslice.kube.protos.deviceplugin_pb2 import ContainerAllocateResponse, Mount
from tests.support.fake_ctk import CONTROL_NODES
from tests.support.staged_driver import OPERATOR_DRIVER, nodes_of, slice_of, whole

DEVICES = [slice_of(0, 7), whole(1)]
UUIDS = ["MIG-0-7", "GPU-1"]
VENDOR = "k8s.device-plugin.nvidia.com"
CDI_NAMES = [f"{VENDOR}/gpu={uuid}" for uuid in UUIDS]
FOLDER = "/var/run/nvidia-container-devices"


@pytest.fixture
def host(host):
    return host.install_driver(OPERATOR_DRIVER).install_operators_toolkit()


@pytest.fixture
def respond(host, run):
    def respond(*strategies, devices=DEVICES, pass_device_specs=False, **changes):
        chosen = map(Strategy, strategies)
        delivery = host.delivery(*chosen, pass_device_specs=pass_device_specs, **changes)
        assert run(delivery.prepare(devices)) == Obstacles()
        return response_for(delivery.prepared([device.address.uuid for device in devices]))

    return respond


def test_a_bare_agent_gives_a_container_one_variable_and_needs_no_node(run):
    delivery = Delivery()
    assert run(delivery.prepare([slice_of(0, 7, minor=None), whole(1)])) == Obstacles()
    expected = ContainerAllocateResponse(envs={"NVIDIA_VISIBLE_DEVICES": "MIG-0-7,GPU-1"})
    assert response_for(delivery.prepared(UUIDS)) == expected


def test_envvar_alone_prepares_nothing(host, respond):
    respond("envvar")
    assert not list(host.cdi_dir.glob("*.json"))
    assert not host.path(OPERATOR_DRIVER, "dev/nvidia-caps").exists()


@pytest.mark.parametrize("strategies", [["volume-mounts"], ["envvar", "volume-mounts"]])
def test_volume_mounts_name_the_devices_and_the_variable_names_their_folder(respond, strategies):
    assert respond(*strategies) == ContainerAllocateResponse(
        envs={"NVIDIA_VISIBLE_DEVICES": FOLDER},
        mounts=[Mount(container_path=f"{FOLDER}/{it}", host_path="/dev/null") for it in UUIDS],
    )


def test_cdi_cri_uses_only_the_cdi_field(respond):
    expected = ContainerAllocateResponse(cdi_devices=[{"name": name} for name in CDI_NAMES])
    assert respond("cdi-cri") == expected


def test_each_cdi_annotation_has_a_valid_key_of_its_own(respond):
    ((key, value),) = respond("cdi-annotations").annotations.items()
    assert value == ",".join(CDI_NAMES)
    assert re.fullmatch(r"cdi\.k8s\.io/[a-z][\w.-]{0,61}[a-z0-9]", key)
    assert key not in respond("cdi-annotations").annotations


def test_strategies_combine(respond):
    fields = [field.name for field, _ in respond(*Strategy).ListFields()]
    assert fields == ["envs", "mounts", "annotations", "cdi_devices"]


def test_device_specs_list_each_existing_node_once_by_its_host_path(host, respond):
    first, second = devices = [slice_of(0, 1), slice_of(0, 2)]

    specs = respond("envvar", devices=devices, pass_device_specs=True).devices

    nodes = [*CONTROL_NODES, *nodes_of(first), *nodes_of(second)[1:]]
    assert [(spec.container_path, spec.host_path, spec.permissions) for spec in specs] == [
        (node, f"{OPERATOR_DRIVER}{node}", "rw") for node in nodes
    ]
    assert all(host.path(spec.host_path).exists() for spec in specs)


def test_a_whole_gpu_needs_no_capability_nodes(host, respond):
    host.remove("/proc/driver")
    specs = respond("envvar", devices=[whole(1)], pass_device_specs=True).devices
    assert [spec.container_path for spec in specs] == [*CONTROL_NODES, "/dev/nvidia1"]


@pytest.mark.parametrize("strategy", [Strategy.ENVVAR, Strategy.CDI_CRI])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"minor": None}, "no minor number"),
        ({"minor": 5}, "/dev/nvidia5 is missing below"),
        ({"compute_instance_id": None}, "no compute instance"),
        ({"gpu_instance_id": 99}, "gi99/access"),
    ],
)
def test_a_device_with_unknown_nodes_is_refused_alone(host, run, strategy, change, cause):
    obstacles = run(host.delivery(strategy).prepare([slice_of(0, 1, **change), *DEVICES]))
    assert cause in obstacles.of(["MIG-0-1"])
    assert obstacles.of(UUIDS) is None


def test_a_capability_node_that_cannot_be_created_is_named(host, run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "mknod", refuse)
    node = host.path(OPERATOR_DRIVER, nodes_of(DEVICES[0])[1])
    cause = run(host.delivery().prepare(DEVICES)).of(UUIDS)
    assert f"cannot create {node}: Read-only file system" in cause


@pytest.mark.parametrize("gone", [OPERATOR_DRIVER, f"{OPERATOR_DRIVER}/dev/nvidia0"])
def test_what_goes_away_is_noticed_and_a_pod_on_its_way_is_still_admitted(host, run, gone):
    delivery = host.delivery(Strategy.CDI_CRI)
    run(delivery.prepare(DEVICES))
    before = response_for(delivery.prepared(UUIDS))
    host.remove(gone)

    assert run(delivery.prepare(DEVICES, UUIDS)).of(["MIG-0-7"])
    assert response_for(delivery.prepared(UUIDS)) == before

    host.install_driver(OPERATOR_DRIVER)
    assert run(delivery.prepare(DEVICES, UUIDS)) == Obstacles()


@pytest.mark.parametrize(
    ("modules", "chosen", "enabled"),
    [
        ("nvidia", {}, []),
        ("nvidia_fs", {}, ["GDS", "MOFED"]),
        ("gdrdrv", {}, ["GDRCOPY"]),
        ("nvidia_fs gdrdrv", {Feature.MOFED: False}, ["GDRCOPY", "GDS"]),
        ("nvidia", {Feature.GDS: True}, ["GDS"]),
    ],
)
def test_features_follow_the_loaded_modules_unless_chosen(host, respond, modules, chosen, enabled):
    host.write("/proc/modules", "".join(f"{it} 16384 0 gdrdrv, Live\n" for it in modules.split()))
    envs = dict(respond("envvar", features=chosen).envs)
    del envs["NVIDIA_VISIBLE_DEVICES"]
    assert envs == {f"NVIDIA_{name}": "enabled" for name in enabled}


def test_under_cdi_each_feature_and_channel_that_has_nodes_is_a_device(host, respond):
    host.write("/proc/modules", "nvidia_fs 1\ngdrdrv 1\n")
    for path in ("dev/nvidia-fs0", "dev/gdrdrv", "etc/cufile.json"):
        host.write(f"{OPERATOR_DRIVER}/{path}")
    host.write(f"{OPERATOR_DRIVER}/dev/nvidia-caps-imex-channels/channel0")

    names = [device.name for device in respond("cdi-cri", imex_channels=(0, 1)).cdi_devices]

    assert names[2:] == [f"{VENDOR}/{it}" for it in ("gds=all", "gdrcopy=all", "imex-channel=0")]
    assert host.listed(f"{VENDOR}-gds.json") == {"all": ["/dev/nvidia-fs0"]}
    assert host.listed(f"{VENDOR}-gdrcopy.json") == {"all": ["/dev/gdrdrv"]}
    assert list(host.listed(f"{VENDOR}-imex-channel.json")) == ["0"]
    (mount,) = host.spec(f"{VENDOR}-gds.json")["devices"][0]["containerEdits"]["mounts"]
    assert mount["hostPath"] == f"{OPERATOR_DRIVER}/etc/cufile.json"


def test_imex_channels_reach_nvidias_runtime_in_the_strategys_own_way(host, respond):
    host.write(f"{OPERATOR_DRIVER}{(node := '/dev/nvidia-caps-imex-channels/channel0')}")
    by_variable = respond("envvar", imex_channels=(0,), pass_device_specs=True)
    assert by_variable.envs["NVIDIA_IMEX_CHANNELS"] == "0"
    assert by_variable.devices[-1].container_path == node
    by_mount = respond("volume-mounts", imex_channels=(0,))
    assert Path(by_mount.mounts[-1].container_path) == Path(FOLDER, "imex/0")
