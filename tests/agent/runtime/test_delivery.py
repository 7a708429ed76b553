import errno
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

from reslice.agent.gpus.devices import DeviceAddress
from reslice.agent.runtime.delivery import Delivery, Strategy
from reslice.kube.protos.deviceplugin_pb2 import ContainerAllocateResponse, Mount
from tests.support.fake_ctk import CONTROL_NODES, nodes_of
from tests.support.staged_driver import StagedDriver, prepare

DEVICES = [DeviceAddress("MIG-a", None, 7, 0), DeviceAddress("GPU-b", None)]
CDI_NAMES = ["k8s.device-plugin.nvidia.com/gpu=MIG-a", "k8s.device-plugin.nvidia.com/gpu=GPU-b"]


@pytest.fixture
def driver(tmp_path, monkeypatch):
    return StagedDriver(tmp_path, monkeypatch)


def respond(*strategies):
    return Delivery(frozenset(map(Strategy, strategies))).response(DEVICES)


def test_by_default_a_container_gets_one_variable():
    expected = ContainerAllocateResponse(envs={"NVIDIA_VISIBLE_DEVICES": "MIG-a,GPU-b"})
    assert Delivery().response(DEVICES) == expected


def test_by_default_nothing_is_prepared(driver):
    delivery = driver.delivery()
    assert prepare(delivery, driver.devices() + DEVICES) == {}
    assert not delivery.cdi_dir.exists()
    assert not (driver.root / "dev/nvidia-caps").exists()


@pytest.mark.parametrize("strategies", [["volume-mounts"], ["envvar", "volume-mounts"]])
def test_volume_mounts_name_the_devices_and_the_variable_names_their_folder(strategies):
    folder = "/var/run/nvidia-container-devices"
    assert respond(*strategies) == ContainerAllocateResponse(
        envs={"NVIDIA_VISIBLE_DEVICES": folder},
        mounts=[
            Mount(container_path=f"{folder}/MIG-a", host_path="/dev/null"),
            Mount(container_path=f"{folder}/GPU-b", host_path="/dev/null"),
        ],
    )


def test_cdi_cri_uses_only_the_cdi_field():
    expected = ContainerAllocateResponse(cdi_devices=[{"name": name} for name in CDI_NAMES])
    assert respond("cdi-cri") == expected


def test_each_cdi_annotation_has_a_valid_key_of_its_own():
    ((key, value),) = respond("cdi-annotations").annotations.items()
    assert value == ",".join(CDI_NAMES)
    assert re.fullmatch(r"cdi\.k8s\.io/[a-z][\w.-]{0,61}[a-z0-9]", key)
    assert key not in respond("cdi-annotations").annotations


def test_strategies_combine():
    fields = [field.name for field, _ in respond(*Strategy).ListFields()]
    assert fields == ["envs", "mounts", "annotations", "cdi_devices"]


def test_device_specs_list_each_existing_node_once_by_its_host_path(driver):
    first, second, _ = driver.devices()
    delivery = driver.delivery(pass_device_specs=True, host_driver_root=Path("/run/nvidia/driver"))

    specs = delivery.response([first, second]).devices

    nodes = [*CONTROL_NODES, *nodes_of(first), *nodes_of(second)[1:]]
    assert [(spec.container_path, spec.host_path, spec.permissions) for spec in specs] == [
        (node, f"/run/nvidia/driver{node}", "rw") for node in nodes
    ]


def test_a_whole_gpu_needs_no_capability_nodes(driver):
    *_, whole = driver.devices()
    delivery = driver.delivery(pass_device_specs=True, proc=driver.proc / "absent")
    paths = [spec.host_path for spec in delivery.response([whole]).devices]
    assert paths == [*CONTROL_NODES, f"/dev/nvidia{whole.minor}"]


def test_preparing_device_specs_creates_the_capability_nodes(driver):
    devices = driver.devices()
    assert prepare(driver.delivery(pass_device_specs=True), devices) == {}
    assert len(list((driver.root / "dev/nvidia-caps").iterdir())) == 4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"minor": None}, "no minor number"),
        ({"minor": 5}, "/dev/nvidia5 is missing below"),
        ({"compute_instance_id": None}, "no compute instance"),
        ({"gpu_instance_id": 99}, "gi99/access"),
    ],
)
def test_a_device_with_unknown_nodes_is_refused_alone(driver, change, cause):
    first, *others = driver.devices()
    broken = replace(first, **change)
    delivery = driver.delivery(pass_device_specs=True)

    causes = prepare(delivery, [broken, *others])

    assert list(causes) == [broken.uuid]
    assert cause in causes[broken.uuid]
    with pytest.raises(OSError, match=f"device nodes of {broken.uuid}: .*{cause}"):
        delivery.response([broken])


def test_a_capability_node_that_cannot_be_created_is_named(driver, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "mknod", refuse)
    device, *_ = driver.devices()
    causes = prepare(driver.delivery(pass_device_specs=True), [device])
    node = f"{driver.root}{nodes_of(device)[1]}"
    assert f"cannot create {node}: Read-only file system" in causes[device.uuid]


def test_with_cdi_and_device_specs_a_device_needs_both(driver):
    first, *others = driver.devices()
    delivery = driver.delivery(Strategy.CDI_CRI, pass_device_specs=True)
    assert prepare(delivery, [first, *others]) == {}
    assert list(prepare(delivery, [replace(first, minor=None), *others])) == [first.uuid]
