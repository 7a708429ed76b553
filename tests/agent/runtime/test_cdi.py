import asyncio
import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pynvml
import pytest

from reslice.agent.runtime import cdi
from reslice.agent.runtime.delivery import Strategy
from tests.support.fake_ctk import CONTROL_NODES, LIBCUDA, nodes_of
from tests.support.staged_driver import StagedDriver, prepare


@pytest.fixture
def driver(tmp_path, monkeypatch):
    return StagedDriver(tmp_path, monkeypatch)


@pytest.fixture
def delivery(driver):
    return driver.delivery(Strategy.CDI_CRI)


@pytest.fixture
def file(delivery):
    return delivery.cdi_dir / "k8s.device-plugin.nvidia.com-gpu.json"


@pytest.fixture
def running(tmp_path, delivery):
    """The same delivery, with a shell script in the place of nvidia-ctk."""

    def with_script(script):
        program = tmp_path / "script"
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        return replace(delivery, nvidia_ctk=program)

    return with_script


def listed(file):
    return {
        device["name"]: [node["path"] for node in device["containerEdits"]["deviceNodes"]]
        for device in json.loads(file.read_text())["devices"]
    }


def entries(devices):
    return {device.uuid: nodes_of(device) for device in devices}


@pytest.mark.parametrize("strategy", [Strategy.CDI_CRI, Strategy.CDI_ANNOTATIONS])
def test_every_device_resolves_with_its_capability_nodes(driver, file, strategy):
    devices = driver.devices()
    assert prepare(driver.delivery(strategy), devices) == {}
    assert listed(file) == entries(devices)
    assert json.loads(file.read_text())["kind"] == "k8s.device-plugin.nvidia.com/gpu"
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("host_root", ["/", "/run/nvidia/driver"])
def test_the_spec_has_host_paths(driver, delivery, file, host_root):
    hook = Path("/usr/local/nvidia/toolkit/nvidia-cdi-hook")
    prepare(replace(delivery, host_driver_root=Path(host_root), cdi_hook=hook), driver.devices())

    edits, prefix = json.loads(file.read_text())["containerEdits"], host_root.rstrip("/")
    assert [node["hostPath"] for node in edits["deviceNodes"]] == [
        prefix + node for node in CONTROL_NODES
    ]
    assert [(m["hostPath"], m["containerPath"]) for m in edits["mounts"]] == [
        (prefix + LIBCUDA, LIBCUDA)
    ]
    assert edits["hooks"][0]["path"] == str(hook)
    assert str(driver.root) not in file.read_text()


def test_with_no_mount_named_the_driver_is_where_the_host_has_it(driver, delivery, file):
    delivery = replace(delivery, driver_root=None, host_driver_root=driver.root)
    assert prepare(delivery, driver.devices()) == {}
    (mount,) = json.loads(file.read_text())["containerEdits"]["mounts"]
    assert mount["hostPath"] == f"{driver.root}{LIBCUDA}"


def test_a_new_slice_replaces_a_destroyed_one(driver, delivery, file):
    prepare(delivery, driver.devices())
    destroyed = driver.machine.instances(0)["1g.10gb@0"]
    driver.machine.remove_instance(0, "1g.10gb@0")
    driver.machine.add_instance(0, "2g.20gb@0")

    assert prepare(delivery, driver.devices()) == {}
    assert listed(file) == entries(driver.devices())
    assert destroyed not in listed(file)


def test_with_no_devices_there_is_no_spec(driver, delivery, file):
    prepare(delivery, driver.devices())
    assert file.exists()
    assert prepare(delivery, []) == {}
    assert not file.exists()


def test_the_spec_is_replaced_whole_and_only_when_it_changes(driver, delivery, file):
    devices = driver.devices()
    prepare(delivery, devices)
    before = file.read_text()
    with file.open() as reader:
        prepare(delivery, devices)
        assert os.path.samestat(file.stat(), os.fstat(reader.fileno()))
        prepare(delivery, devices[1:])
        assert reader.read() == before != file.read_text()


def test_a_slice_without_its_capability_nodes_is_left_out(driver, delivery, file):
    *slices, whole = devices = driver.devices()

    causes = prepare(replace(delivery, proc=driver.proc / "absent"), devices)

    assert list(causes) == [device.uuid for device in slices]
    assert "found 0 of its 2 nodes in /dev/nvidia-caps" in causes[slices[0].uuid]
    assert "absent/devices" in causes[slices[0].uuid]
    assert listed(file) == entries([whole])


def test_proc_is_not_needed_where_the_nodes_exist(driver, delivery):
    prepare(delivery, driver.devices())
    assert prepare(replace(delivery, proc=driver.proc / "absent"), driver.devices()) == {}


def test_nothing_resolves_until_the_driver_has_made_its_control_nodes(driver, delivery):
    devices, uvm = driver.devices(), driver.root / "dev/nvidia-uvm"
    uvm.unlink()
    cause = "nvidia-ctk did not find /dev/nvidia-uvm in the driver's root"
    assert prepare(delivery, devices) == {device.uuid: cause for device in devices}
    uvm.touch()
    assert prepare(delivery, devices) == {}


def test_a_device_that_nvidia_ctk_does_not_see_is_unresolved(driver, delivery):
    devices, gone = driver.devices(), driver.machine.instances(0)["1g.10gb@0"]
    driver.machine.remove_instance(0, "1g.10gb@0")
    assert prepare(delivery, devices) == {gone: "nvidia-ctk does not list it"}


def test_after_a_failure_only_new_devices_are_unresolved(driver, delivery, file):
    prepare(delivery, driver.devices())
    before = file.read_text()
    driver.machine.add_instance(0, "1g.10gb@1")
    devices, new = driver.devices(), driver.machine.instances(0)["1g.10gb@1"]
    driver.machine.trouble.fail("nvmlDeviceGetHandleByIndex", pynvml.NVML_ERROR_GPU_IS_LOST)

    assert prepare(delivery, devices) == {
        new: f"{delivery.nvidia_ctk} exited with status 1: failed to generate CDI spec: GPU is lost"
    }
    assert file.read_text() == before
    assert prepare(delivery, devices) == {}


def test_a_destroyed_device_goes_even_if_nvidia_ctk_fails(driver, delivery, running, file):
    _, *kept = devices = driver.devices()
    prepare(delivery, devices)
    assert prepare(running("exit 1"), kept) == {}
    assert listed(file) == entries(kept)


def test_an_old_entry_does_not_serve_a_uuid_that_came_back_elsewhere(driver, delivery, running):
    first, second, _ = devices = driver.devices()
    prepare(delivery, devices)
    assert list(prepare(running("exit 1"), [replace(second, uuid=first.uuid)])) == [first.uuid]


@pytest.mark.parametrize(
    "output", ["", "{", "[]", '{"devices": [1]}', '{"kind": "other/gpu", "devices": []}']
)
def test_garbled_output_is_a_failure(driver, running, file, output):
    broken = running(f"""for last; do :; done; echo '{output}' > "${{last#--output=}}" """)
    causes = prepare(broken, driver.devices())
    assert set(causes.values()) == {f"{broken.nvidia_ctk} wrote no valid CDI spec"}
    assert not file.exists()


def test_a_garbled_leftover_is_replaced(driver, delivery, file):
    file.parent.mkdir()
    file.write_bytes(b"\xff")
    assert prepare(delivery, driver.devices()) == {}
    assert listed(file) == entries(driver.devices())


def test_a_missing_program_is_named(driver, delivery, tmp_path):
    causes = prepare(replace(delivery, nvidia_ctk=tmp_path / "absent"), driver.devices())
    assert set(causes.values()) == {f"cannot run {tmp_path}/absent: No such file or directory"}


def test_a_spec_that_cannot_be_written_resolves_nothing(driver, delivery, file):
    file.parent.touch()
    causes = prepare(delivery, driver.devices())
    assert list(causes.values()) == [f"cannot write {file}: File exists"] * 3


def test_a_hanging_program_is_given_up_on(driver, running, monkeypatch):
    monkeypatch.setattr(cdi, "TIMEOUT_SECONDS", 0.1)
    hanging = running("exec sleep 600")
    causes = prepare(hanging, driver.devices())
    assert set(causes.values()) == {f"{hanging.nvidia_ctk} did not finish within 0.1 s"}


def test_cancelling_leaves_no_process(driver, running, tmp_path):
    pipe = tmp_path / "pid"
    os.mkfifo(pipe)
    hanging = running(f"echo $$ > {pipe}; exec sleep 600")

    async def cancel_once_running():
        task = asyncio.create_task(hanging.prepare(driver.devices()))
        pid = int(await asyncio.to_thread(pipe.read_text))
        task.cancel()
        await asyncio.wait([task])
        return pid

    pid = asyncio.run(cancel_once_running())
    assert not Path(f"/proc/{pid}").exists()


@pytest.mark.parametrize("flag", ["--hook=x", "--driver=/", "--format=toml", "--vendor=a/b"])
def test_the_stand_in_refuses_flags_that_the_real_one_would(delivery, flag):
    result = subprocess.run([delivery.nvidia_ctk, "cdi", "generate", flag], capture_output=True)
    assert (result.returncode, result.stdout) == (2, b"")
