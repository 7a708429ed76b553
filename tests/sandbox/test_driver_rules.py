"""What the simulated hardware accepts and refuses, and with which status."""

from ctypes import byref, c_uint, pointer

import pynvml as nvml
import pytest

from reslice.model.layouts import Instance
from reslice.sandbox.driver import Refusal, SimulatedGpu
from reslice.sandbox.driver.boards import board_of
from reslice.sandbox.driver.gpus import Gpu
from tests.sandbox.test_driver import (
    A100,
    H100,
    RTX,
    SIMULATED,
    booting,
    compute_instances,
    compute_profiles,
    create,
    fill,
    gpu,
    gpu_instances,
    inventory,
    mig_devices,
    place,
    placements,
    refused,
    remove,
)

PROCESS_QUERIES = {
    "compute": nvml.nvmlDeviceGetComputeRunningProcesses,
    "graphics": nvml.nvmlDeviceGetGraphicsRunningProcesses,
    "mps": nvml.nvmlDeviceGetMPSComputeRunningProcesses,
}


@pytest.fixture
def boot(tmp_path):
    yield from booting(tmp_path)


def test_an_enum_is_no_id_and_an_id_is_no_enum(boot):
    boot(A100, "A30")
    assert nvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu(), 0).sliceCount == 1
    assert placements(0) == [(0, 8)]
    assert (placements(14)[0], placements(14, index=1)[0]) == ((0, 2), (0, 1))
    with refused("INVALID_ARGUMENT"):
        nvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu(), 19)
    with refused("INVALID_ARGUMENT"):
        place(nvml.NVML_GPU_INSTANCE_PROFILE_3_SLICE, 0, 4)


@pytest.mark.parametrize(("start", "size"), [(2, 4), (8, 4), (0, 3), (4, 0)])
def test_only_listed_placements_are_valid(boot, start, size):
    boot(A100)
    with refused("INVALID_ARGUMENT"):
        place(9, start, size)


def test_arguments_that_would_crash_the_real_library_are_refused(boot):
    boot(SimulatedGpu(A100, instances=["1g.10gb@0", "1g.10gb@1"]))
    placement = nvml.c_nvmlGpuInstancePlacement_t(4, 4)
    with refused("INVALID_ARGUMENT"):
        nvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu(), 9, placement)
    nvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu(), 9, pointer(placement))
    with refused("INSUFFICIENT_SIZE"):
        nvml.nvmlDeviceGetGpuInstances(gpu(), 19, (nvml.c_nvmlGpuInstance_t * 1)(), byref(c_uint()))
    for wrong in (None, nvml.c_nvmlDevice_t(), gpu(), mig_devices()[0]):
        with refused("INVALID_ARGUMENT"):
            nvml.nvmlComputeInstanceDestroy(wrong)


@pytest.mark.parametrize(
    ("model", "first", "second", "fit"),
    [
        (A100, "4g.40gb@0", "3g.40gb@4", True),
        (A100, "3g.40gb@4", "3g.40gb@4", False),
        (A100, "3g.40gb@0", "1g.10gb@3", False),
        (A100, "1g.10gb+me@0", "1g.10gb@1", True),
        (A100, "1g.10gb+me@0", "1g.10gb+me@1", False),
        ("A30", "1g.6gb+me@0", "2g.12gb+me@2", False),
        (RTX, "1g.24gb+me.all@0", "2g.48gb-me@6", True),
        (RTX, "1g.24gb+me.all@0", "1g.24gb@3", False),
        (RTX, "1g.24gb+me.all@0", "1g.24gb+gfx@3", False),
        (RTX, "1g.24gb+me.all@0", "1g.24gb+me@3", False),
        (RTX, "1g.24gb+me.all@0", "2g.48gb+me.all@6", False),
    ],
)
def test_two_instances_fit_or_clash_in_either_order(boot, model, first, second, fit):
    machine = boot(SimulatedGpu(model, instances=[first]), SimulatedGpu(model, instances=[second]))
    for index, (old, new) in enumerate([(first, second), (second, first)]):
        if fit:
            create(new, index)
        else:
            with refused("INSUFFICIENT_RESOURCES"):
                create(new, index)
        assert machine.instances(index).keys() == ({old, new} if fit else {old})


def test_a_limit_binds_even_where_there_is_room():
    board = board_of(SimulatedGpu(A100))
    hardware = Gpu(0, 0, "GPU-0", board, mig=True, pending_mig=True)
    scarce = board.profiles[0]._replace(limit=1)
    hardware.create_instance(scarce, 0, 1)
    with pytest.raises(Refusal, match="no further") as caught:
        hardware.create_instance(scarce, 1, 1)
    assert caught.value.status == nvml.NVML_ERROR_INSUFFICIENT_RESOURCES


@pytest.mark.parametrize("name", [A100, "A30", RTX])
def test_the_driver_and_the_planners_model_agree_on_every_layout(name):
    grid = next(family.grid for family in SIMULATED if family.family == name)
    hardware = Gpu(1, 0, "GPU-1", board_of(SimulatedGpu(name)), mig=True, pending_mig=True)
    seen = set()

    def extend(layout):
        seen.add(frozenset(layout))
        assert len({instance.id for instance in hardware.instances}) == len(layout)
        for profile in hardware.board.profiles:
            for start in profile.starts:
                larger = [*layout, Instance(profile.name, start)]
                try:
                    built = hardware.create_instance(profile, start, profile.size)
                except Refusal:
                    assert grid.flaw(larger)
                    continue
                assert not grid.flaw(larger)
                if frozenset(larger) not in seen:
                    extend(larger)
                hardware.destroy_instance(built)

    extend([])
    assert len(seen) > len(grid.masks)


def test_an_instance_without_a_compute_instance_takes_room_but_is_no_device(boot):
    boot(A100).add_instance(0, "3g.40gb@4", compute="none")
    assert (inventory(), mig_devices()) == ({"3g.40gb@4": None}, {})
    with refused("INSUFFICIENT_RESOURCES"):
        create("1g.10gb@4")


def test_partial_compute_instances_share_an_instance_until_it_is_full(boot):
    boot(A100).add_instance(0, "3g.40gb@0", compute="partial")
    gi = gpu_instances()["3g.40gb@0"]
    assert nvml.nvmlDeviceGetName(mig_devices()[0]).endswith("MIG 1c.3g.40gb")
    with refused("INSUFFICIENT_RESOURCES"):
        fill(gi)
    nvml.nvmlGpuInstanceCreateComputeInstance(gi, 0)
    nvml.nvmlGpuInstanceCreateComputeInstance(gi, 0)
    with refused("INSUFFICIENT_RESOURCES"):
        nvml.nvmlGpuInstanceCreateComputeInstance(gi, 0)
    devices = mig_devices().values()
    assert [nvml.nvmlDeviceGetComputeInstanceId(device) for device in devices] == [0, 1, 2]
    assert len({nvml.nvmlDeviceGetUUID(device) for device in devices}) == 3


@pytest.mark.parametrize(
    ("model", "instance", "slices_and_sms"),
    [
        (H100, "1g.20gb@0", {0: (1, 16), 7: (1, 26)}),
        (H100, "1g.10gb@0", {0: (1, 16)}),
        ("H100-80GB-PCIe", "1g.20gb@0", {0: (1, 14)}),
        (A100, "3g.40gb@0", {0: (1, 14), 1: (2, 28), 2: (3, 42)}),
        (A100, "7g.80gb@0", {0: (1, 14), 1: (2, 28), 2: (3, 42), 3: (4, 56), 4: (7, 98)}),
    ],
)
def test_an_instance_offers_these_compute_profiles_only(boot, model, instance, slices_and_sms):
    boot(model)
    gi = create(instance)
    offered = {i.id: (i.sliceCount, i.multiprocessorCount) for i in compute_profiles(gi).values()}
    assert offered == slices_and_sms
    with refused("INVALID_ARGUMENT"):
        nvml.nvmlGpuInstanceCreateComputeInstance(gi, 8)
    with refused("INVALID_ARGUMENT"):
        nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(gi, 9, 0)
    with refused("INVALID_ARGUMENT"):
        nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(gi, 0, 1)


def test_a_compute_instance_names_the_parent_gpu_as_its_device(boot):
    machine = boot(A100, A100)
    info = nvml.nvmlComputeInstanceGetInfo(fill(create("2g.20gb@2", index=1)))
    assert nvml.nvmlDeviceGetUUID(info.device) == machine.gpu_uuid(1)
    with refused("NOT_SUPPORTED"):
        nvml.nvmlDeviceGetGpuInstanceId(info.device)


@pytest.mark.parametrize("kind", PROCESS_QUERIES)
def test_a_process_is_listed_and_keeps_its_own_slice_only(boot, kind):
    machine = boot(SimulatedGpu(A100, instances=["3g.40gb@0", "3g.40gb@4"]))
    pid = machine.start_process(machine.instances(0)["3g.40gb@4"], kind)
    idle, busy = mig_devices().values()
    for asked, query in PROCESS_QUERIES.items():
        listed = [[(p.pid, p.gpuInstanceId) for p in query(h)] for h in (gpu(), busy, idle)]
        assert listed == ([[(pid, 2)], [(pid, 2)], []] if asked == kind else [[], [], []])

    remove(gpu_instances()["3g.40gb@0"])
    with refused("IN_USE"):
        remove(gpu_instances()["3g.40gb@4"])
    with pytest.raises(ValueError, match="a process runs on 3g"):
        machine.remove_instance(0, "3g.40gb@4")
    machine.end_process(pid)
    remove(gpu_instances()["3g.40gb@4"])
    assert machine.instances(0) == {}


def test_a_uuid_returns_under_another_profile_but_old_handles_stay_dead(boot):
    boot(SimulatedGpu(A100, instances=["3g.40gb@0"]))
    uuid, gi, device = inventory()["3g.40gb@0"], gpu_instances()["3g.40gb@0"], mig_devices()[0]
    (ci,) = compute_instances(gi)
    remove(gi)
    fill(create("4g.40gb@0"))
    assert inventory() == {"4g.40gb@0": uuid}
    for call, stale in [
        (nvml.nvmlComputeInstanceDestroy, ci),
        (nvml.nvmlGpuInstanceDestroy, gi),
        (nvml.nvmlGpuInstanceGetInfo, gi),
        (nvml.nvmlDeviceGetUUID, device),
    ]:
        with refused("INVALID_ARGUMENT"):
            call(stale)


def test_device_indices_shift_as_neighbours_come_and_go(boot):
    machine = boot(SimulatedGpu(A100, instances=["1g.10gb@0"]))
    small = machine.instances(0)["1g.10gb@0"]
    machine.add_instance(0, "3g.40gb@4")
    assert nvml.nvmlDeviceGetUUID(mig_devices()[1]) == small
    machine.remove_instance(0, "3g.40gb@4")
    assert nvml.nvmlDeviceGetUUID(mig_devices()[0]) == small
    with refused("NOT_FOUND"):
        nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu(), 6)
    with refused("INVALID_ARGUMENT"):
        nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu(), 7)


def test_a_client_leaves_an_ampere_switch_pending_and_the_reset_ends_old_handles(boot):
    machine = boot(SimulatedGpu(A100, mig=False))
    machine.attach_client(0)
    handle = gpu()
    assert nvml.nvmlDeviceGetComputeRunningProcesses(handle) == []
    assert nvml.nvmlDeviceSetMigMode(handle, 1) == nvml.NVML_ERROR_IN_USE
    assert nvml.nvmlDeviceGetMigMode(handle) == [0, 1]
    machine.detach_client(0)
    assert not machine.mig_enabled(0)
    assert nvml.nvmlDeviceSetMigMode(handle, 1) == nvml.NVML_SUCCESS
    assert nvml.nvmlDeviceGetMigMode(gpu()) == [1, 1]
    with refused("INVALID_ARGUMENT"):
        nvml.nvmlDeviceGetMigMode(handle)


def test_a_hopper_switches_beside_a_client(boot):
    boot(SimulatedGpu(H100, mig=False)).attach_client(0)
    handle = gpu()
    assert nvml.nvmlDeviceSetMigMode(handle, 1) == nvml.NVML_SUCCESS
    assert nvml.nvmlDeviceGetMigMode(handle) == [1, 1]
    with refused("INVALID_ARGUMENT"):
        nvml.nvmlDeviceSetMigMode(handle, 2)


def test_no_gpu_switches_under_a_process(boot):
    machine = boot(SimulatedGpu(A100, mig=False), SimulatedGpu(H100, mig=False))
    pids = [machine.start_process(machine.gpu_uuid(index)) for index in (0, 1)]
    assert [p.pid for p in nvml.nvmlDeviceGetComputeRunningProcesses(gpu(1))] == pids[1:]
    assert nvml.nvmlDeviceSetMigMode(gpu(0), 1) == nvml.NVML_ERROR_IN_USE
    with refused("IN_USE"):
        nvml.nvmlDeviceSetMigMode(gpu(1), 1)
    assert [nvml.nvmlDeviceGetMigMode(gpu(index)) for index in (0, 1)] == [[0, 1], [0, 0]]
    assert nvml.nvmlDeviceSetMigMode(gpu(0), 0) == nvml.NVML_SUCCESS
    assert nvml.nvmlDeviceGetMigMode(gpu(0)) == [0, 0]


@pytest.mark.parametrize("model", [A100, H100])
def test_no_gpu_switches_under_an_instance(boot, model):
    boot(model).add_instance(0, "1g.10gb@0", compute="none")
    with refused("IN_USE"):
        nvml.nvmlDeviceSetMigMode(gpu(), 0)
    assert nvml.nvmlDeviceGetMigMode(gpu()) == [1, 1]


def test_a_reboot_clears_everything_but_an_amperes_mode_pending_or_not(boot):
    carved = [SimulatedGpu(model, instances=["1g.10gb@0"]) for model in (A100, H100)]
    machine = boot(*carved, SimulatedGpu(A100, mig=False))
    machine.start_process(machine.instances(0)["1g.10gb@0"])
    machine.attach_client(2)
    nvml.nvmlDeviceSetMigMode(gpu(2), 1)
    before = gpu()
    machine.reboot()
    assert [nvml.nvmlDeviceGetMigMode(gpu(i)) for i in range(3)] == [[1, 1], [0, 0], [1, 1]]
    assert inventory() == machine.instances(1) == {}
    assert nvml.nvmlDeviceGetComputeRunningProcesses(gpu()) == []
    with refused("INVALID_ARGUMENT"):
        nvml.nvmlDeviceGetName(before)
