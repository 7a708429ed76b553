"""A machine shared between threads and processes, the trouble that tests arrange, and the log."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pynvml as nvml
import pytest

from reslice.sandbox.driver import Machine, SimulatedGpu, library, store
from tests.sandbox.test_driver import (
    A100,
    booting,
    create,
    fill,
    gpu,
    gpu_instances,
    inventory,
    refused,
    remove,
)

CREATE_GI = "nvmlDeviceCreateGpuInstanceWithPlacement"
CREATE_CI = "nvmlGpuInstanceCreateComputeInstance"
LOST = nvml.NVML_ERROR_GPU_IS_LOST

CARVE_FOR_EVER = """
import ctypes, pathlib, sys, pynvml as nvml
from reslice.sandbox.driver import Machine
Machine(pathlib.Path(sys.argv[1])).install()
nvml.nvmlInit()
gpu = nvml.nvmlDeviceGetHandleByIndex(int(sys.argv[2]))
place = ctypes.byref(nvml.c_nvmlGpuInstancePlacement_t(4, 4))
while True:
    gi = nvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, 9, place)
    nvml.nvmlComputeInstanceDestroy(nvml.nvmlGpuInstanceCreateComputeInstance(gi, 2))
    nvml.nvmlGpuInstanceDestroy(gi)
"""


@pytest.fixture
def boot(tmp_path):
    yield from booting(tmp_path)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@contextmanager
def carver(machine, index):
    """Another process that carves one GPU over and over, and is killed at the end."""
    command = [sys.executable, "-c", CARVE_FOR_EVER, machine.directory, str(index)]
    with subprocess.Popen(command) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def threads(machine):
    with ThreadPoolExecutor(8) as pool:
        try:
            yield pool
        finally:
            machine.trouble.heal()  # Or a failed test would wait for its held threads.


def test_an_edit_from_outside_shows_in_the_very_next_call(boot):
    outside = Machine(boot(A100).directory)
    for _ in range(20):
        outside.add_instance(0, "2g.20gb@2")
        assert inventory().keys() == {"2g.20gb@2"}
        outside.remove_instance(0, "2g.20gb@2")
        assert inventory() == {}
    assert outside.changes() == []


def test_reads_of_an_unchanged_machine_open_no_file(boot, monkeypatch):
    expected = boot(SimulatedGpu(A100, instances=["3g.40gb@4"])).instances(0)
    with monkeypatch.context() as patch:
        patch.delattr(Path, "open")
        found = inventory()
    assert found == expected


def test_a_process_killed_between_two_calls_leaves_half_an_instance(boot):
    machine = boot(A100)
    machine.trouble.hold(CREATE_CI)
    assert not machine.trouble.is_held(CREATE_CI)
    with carver(machine, 0):
        until(lambda: machine.trouble.is_held(CREATE_CI))
    assert not machine.trouble.is_held(CREATE_CI)
    machine.trouble.release(CREATE_CI)
    assert inventory() == {"3g.40gb@4": None}
    assert [change.call for change in machine.changes()] == [CREATE_GI]


def test_processes_killed_at_any_point_leave_a_log_that_matches_the_hardware(boot):
    machine = boot(*[A100] * 3)
    with carver(machine, 0), carver(machine, 1), carver(machine, 2):
        until(lambda: {change.gpu for change in machine.changes()[-200:]} == {0, 1, 2})
    for index in range(3):
        changes = [change for change in machine.changes() if change.gpu == index]
        bare, filled = {"3g.40gb@4": None}, {"3g.40gb@4": changes[-1].uuid}
        assert inventory(index) == [{}, bare, filled, bare][len(changes) % 4]
        assert {change.status for change in changes} == {0}


def test_a_writer_that_dies_before_saving_leaves_neither_change_nor_log_entry(boot, monkeypatch):
    machine = boot(A100)
    with monkeypatch.context() as patch:
        patch.setattr(store, "_save", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            create("1g.10gb+me@0")
    assert (inventory(), machine.changes()) == ({}, [])
    create("1g.10gb@0")
    assert [change.instance for change in machine.changes()] == ["1g.10gb@0"]


def test_threads_that_carve_at_once_lose_no_change(boot):
    machine = boot(*[A100] * 8)
    wanted = [f"1g.10gb@{start}" for start in range(7)]
    with threads(machine) as pool:
        list(pool.map(lambda index: [fill(create(text, index)) for text in wanted], range(8)))
    assert [list(machine.instances(index)) for index in range(8)] == [wanted] * 8
    uuids = {uuid for index in range(8) for uuid in inventory(index).values()}
    assert len(uuids) == len(machine.changes()) / 2 == 56


def test_a_held_call_blocks_no_other_and_takes_effect_on_release(boot):
    machine = boot(A100, A100)
    machine.trouble.hold(CREATE_GI, gpu=0)
    with threads(machine) as pool:
        held = pool.submit(create, "3g.40gb@4")
        until(lambda: machine.trouble.is_held(CREATE_GI))
        create("3g.40gb@4", index=1)
        assert inventory() == {}
        machine.trouble.release(CREATE_GI)
        assert not machine.trouble.is_held(CREATE_GI)
        machine.trouble.hold(
            CREATE_GI, gpu=0
        )  # For the next call: it must not catch the released one.
        held.result(timeout=60)
    assert inventory() == {"3g.40gb@4": None}


def test_a_failure_arranged_during_a_hold_strikes_the_held_call(boot):
    machine = boot(A100)
    machine.trouble.hold("nvmlDeviceGetName")
    with threads(machine) as pool:
        held = pool.submit(nvml.nvmlDeviceGetName, gpu())
        until(lambda: machine.trouble.is_held("nvmlDeviceGetName"))
        machine.trouble.fail("nvmlDeviceGetName", LOST)
        machine.trouble.release("nvmlDeviceGetName")
        with refused("GPU_IS_LOST"):
            held.result(timeout=60)


def test_a_slow_call_sleeps_first_and_blocks_no_other(boot, monkeypatch):
    machine = boot(A100, A100)
    naps, awake = [], threading.Event()

    def sleep(seconds):
        naps.append(seconds)
        awake.wait(60)

    monkeypatch.setattr(library, "time", SimpleNamespace(sleep=sleep, time=time.time))
    machine.trouble.slow(CREATE_CI, 9)
    machine.trouble.slow(CREATE_CI, 0.2)
    with threads(machine) as pool:
        slowed = pool.submit(fill, create("3g.40gb@4"))
        until(lambda: naps)
        create("1g.10gb@0", index=1)
        meanwhile = inventory()
        awake.set()
        slowed.result()
    assert meanwhile == {"3g.40gb@4": None}
    fill(create("1g.10gb@0"))
    assert naps == [0.2]


def test_a_failure_strikes_as_often_as_arranged_and_only_its_gpu(boot):
    machine = boot(A100, A100)
    machine.trouble.fail(CREATE_GI, nvml.NVML_ERROR_NO_PERMISSION, times=2, gpu=1)
    create("1g.10gb@0", index=0)
    for _ in range(2):
        with refused("NO_PERMISSION"):
            create("1g.10gb@0", index=1)
        assert inventory(1) == {}
    create("1g.10gb@0", index=1)


@pytest.mark.parametrize(
    "call",
    [
        "nvmlInit",
        "nvmlDeviceGetHandleByIndex",
        "nvmlDeviceGetGpuInstanceProfileInfo",
        "nvmlGpuInstanceGetInfo",
        "nvmlDeviceGetComputeRunningProcesses",
    ],
)
def test_a_lasting_failure_ends_with_healing(boot, call):
    machine = boot(SimulatedGpu(A100, instances=["3g.40gb@4"]))

    def look():
        nvml.nvmlInit()
        return inventory(), nvml.nvmlDeviceGetComputeRunningProcesses(gpu())

    machine.trouble.fail(call, LOST, times=None)
    for _ in range(3):
        with refused("GPU_IS_LOST"):
            look()
    machine.trouble.heal()
    assert look() == (machine.instances(0), [])


def test_the_log_has_every_attempt_and_nothing_else(boot):
    machine = boot(A100, SimulatedGpu(A100, mig=False))
    start = time.time()
    machine.attach_client(1)
    nvml.nvmlDeviceSetMigMode(gpu(1), 1)
    fill(create("3g.40gb@4"))
    uuid, gi = inventory()["3g.40gb@4"], gpu_instances()["3g.40gb@4"]
    with refused("INSUFFICIENT_RESOURCES"):
        create("2g.20gb@4")
    machine.trouble.fail("nvmlGpuInstanceDestroy", LOST)
    with refused("GPU_IS_LOST"):
        remove(gi)
    machine.remove_instance(0, "3g.40gb@4")
    with refused("INVALID_ARGUMENT"):
        nvml.nvmlGpuInstanceDestroy(gi)

    changes = machine.changes()
    assert [(c.call, c.gpu, c.instance, c.uuid, c.status) for c in changes] == [
        ("nvmlDeviceSetMigMode", 1, None, machine.gpu_uuid(1), nvml.NVML_ERROR_IN_USE),
        (CREATE_GI, 0, "3g.40gb@4", None, 0),
        (CREATE_CI, 0, "3g.40gb@4", uuid, 0),
        (CREATE_GI, 0, "2g.20gb@4", None, nvml.NVML_ERROR_INSUFFICIENT_RESOURCES),
        ("nvmlComputeInstanceDestroy", 0, "3g.40gb@4", uuid, 0),
        ("nvmlGpuInstanceDestroy", 0, "3g.40gb@4", None, LOST),
        ("nvmlGpuInstanceDestroy", 0, None, None, nvml.NVML_ERROR_INVALID_ARGUMENT),
    ]
    assert start <= changes[0].time <= changes[-1].time


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: m.trouble.fail("nvmlDeviceGetCount_v2", LOST), "not a call"),
        (lambda m: m.trouble.is_held("nvmlCreate"), "not a call"),
        (lambda m: m.trouble.fail(CREATE_GI, 0), "needs an error code"),
        (lambda m: m.trouble.fail(CREATE_GI, LOST, times=0), "at least once"),
        (lambda m: m.trouble.fail("nvmlInit", LOST, gpu=0), "no single GPU"),
        (lambda m: m.trouble.hold(CREATE_GI, gpu=1), "no GPU 1 among 1 GPU"),
        (lambda m: m.trouble.slow(CREATE_GI, -1), "cannot take -1 s"),
        (lambda m: m.instances(-1), "no GPU -1"),
        (lambda m: m.remove_instance(0, "1g.10gb@0"), "has no instance"),
        (lambda m: m.add_instance(0, "1g.10gb@0", compute="partial"), "no 'partial' compute"),
        (lambda m: m.start_process("MIG-gone"), "neither a MIG device"),
        (lambda m: m.start_process(m.gpu_uuid(0)), "nor a GPU with MIG off"),
    ],
)
def test_a_mistake_from_outside_is_named_and_changes_nothing(boot, mistake, message):
    machine = boot(A100)
    before = (machine.directory / "state.json").read_bytes()
    with pytest.raises(ValueError, match=message):
        mistake(machine)
    assert (machine.directory / "state.json").read_bytes() == before
