"""The agent's NVML code, through the real pynvml, on the simulated driver."""

import asyncio
import re
import threading

import pynvml
import pytest

from reslice.agent.hardware.devices import Job
from reslice.agent.hardware.driver_root import load_library
from reslice.agent.hardware.nvml import card, worker
from reslice.agent.hardware.nvml.driver import Driver, DriverError
from reslice.agent.state.node import NodeState
from reslice.agent.state.usage import Usage
from reslice.model.annotations import decode_layout, encode_labelled
from reslice.model.families import family_of
from reslice.model.hardware import decode_hardware, encode_hardware
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.driver.library import Library
from tests.sandbox.test_driver import A100, H100, SIMULATED

HALVES = SimulatedGpu(H100, instances=["3g.40gb@0", "3g.40gb@4"])
UNKNOWN, UNSUPPORTED = pynvml.NVML_ERROR_UNKNOWN, pynvml.NVML_ERROR_NOT_SUPPORTED


async def until_idle(driver):
    while driver.busy:  # noqa: ASYNC110
        await asyncio.sleep(0.001)


def read(driver):
    return asyncio.run(driver.read())


def states(driver, gpu=0):
    return encode_labelled(NodeState(read(driver), Usage((), {})).states[gpu])


def perform(driver, destroy="", create="", cancels=False):
    """Like the agent, read before changing anything. Returns the complaint, if any."""
    read(driver)
    target = decode_layout(destroy if cancels else create)
    job = Job(0, target, decode_layout(destroy), decode_layout(create), cancels)

    async def work():
        driver.start(job)
        await until_idle(driver)

    asyncio.run(work())
    return driver.failures.pop().message if driver.failures else None


def remove_symbols(pattern):
    for symbol in list(filter(re.compile(pattern).fullmatch, vars(pynvml.nvmlLib))):
        delattr(pynvml.nvmlLib, symbol)


def shapes(grid):
    return {(p.name, p.size, p.starts, p.limit) for p in grid.profiles}


@pytest.mark.parametrize("family", SIMULATED, ids=lambda family: family.family)
def test_the_inventory_of_each_family_equals_its_geometry_file(boot, driver, family):
    # Under another name, so that the file cannot stand in for NVML's answers.
    boot(SimulatedGpu(family.family, name="NVIDIA Z900"))
    gpu = read(driver)[0].gpu
    assert gpu.model == "NVIDIA Z900"
    assert shapes(gpu.grid) == shapes(family.grid)
    assert decode_hardware(encode_hardware((gpu,))) == (gpu,)


@pytest.mark.parametrize("model", ["A30", A100, H100, "RTX-PRO-6000-Blackwell"])
def test_each_profile_can_be_created_and_destroyed_on_an_unseen_product(boot, driver, model):
    machine = boot(SimulatedGpu(model, name="NVIDIA Z900"))
    for profile in family_of(model).profiles:
        instance = f"{profile.name}@{profile.starts[-1]}"
        assert perform(driver, create=instance) is None
        assert states(driver) == f"{instance}=free"
        assert perform(driver, destroy=instance) is None
        assert machine.instances(0) == {}


def test_reading_finds_each_slices_uuid_and_changes_nothing(boot, driver):
    machine = boot(HALVES, SimulatedGpu(H100, instances=["1g.10gb@6", "2g.20gb@0", "1g.20gb@4"]))
    for index, reading in read(driver).items():
        found = {str(device.place.instance): device.address.uuid for device in reading.devices}
        assert found == machine.instances(index)
        assert {d.address.minor for d in reading.devices} == {machine.minor_number(index)}
    assert machine.changes() == []


def test_an_old_driver_with_mig_off_borrows_the_geometry_file_until_the_switch(boot, driver):
    boot(SimulatedGpu(A100, mig=False), old_driver=True)
    assert read(driver)[0].gpu.grid == family_of(A100).grid
    assert perform(driver, destroy="whole") is None
    assert perform(driver, create="3g.40gb@4") is None
    assert states(driver) == "3g.40gb@4=free"


def test_an_unseen_product_on_an_old_driver_shows_its_profiles_after_the_switch(boot, driver):
    boot(SimulatedGpu(A100, mig=False, name="NVIDIA Z900"), old_driver=True)
    assert read(driver)[0].gpu.grid.profiles == ()
    assert perform(driver, destroy="whole") is None
    assert shapes(read(driver)[0].gpu.grid) == shapes(family_of(A100).grid)


@pytest.mark.parametrize(("name", "limit"), [("NVIDIA A30", 4), ("NVIDIA Z900", 1)])
def test_only_an_a30s_limits_are_not_taken_from_nvml(boot, driver, monkeypatch, name, limit):
    def miscount(*arguments, query=pynvml.nvmlDeviceGetGpuInstanceProfileInfo):
        info = query(*arguments)
        info.instanceCount = 1
        return info

    boot(SimulatedGpu("A30", name=name))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetGpuInstanceProfileInfo", miscount)
    assert read(driver)[0].gpu.grid.by_name["1g.6gb"].limit == limit


def test_a_dgx_stations_display_adapter_is_left_out_and_no_index_shifts(boot, driver):
    machine = boot(A100, SimulatedGpu.without_mig("NVIDIA DGX Display"), A100)
    found = {index: reading.gpu.uuid for index, reading in read(driver).items()}
    assert found == {0: machine.gpu_uuid(0), 2: machine.gpu_uuid(2)}


def test_a_gpu_without_mig_is_one_whole_device(boot, driver):
    machine = boot(SimulatedGpu.without_mig())
    reading = read(driver)[0]
    assert reading.gpu.grid is None
    assert [(d.resource, d.uuids) for d in reading.devices] == [
        ("nvidia.com/gpu", (machine.gpu_uuid(0),))
    ]


def test_a_gpu_without_mig_need_not_report_its_memory(boot, driver):
    boot(SimulatedGpu.without_mig()).trouble.fail("nvmlDeviceGetMemoryInfo", UNSUPPORTED, None)
    assert read(driver)[0].error is None
    assert states(driver) == "whole=free"


def test_a_gpu_with_mig_must_report_the_memory_that_names_its_profiles(boot, driver):
    boot(HALVES).trouble.fail("nvmlDeviceGetMemoryInfo", UNSUPPORTED, None)
    assert read(driver)[0].error == "NVML cannot read it: Not Supported"


def test_a_failed_mode_query_does_not_pass_a_partitioned_gpu_off_as_whole(boot, driver):
    boot(HALVES).trouble.fail("nvmlDeviceGetMigMode", pynvml.NVML_ERROR_INVALID_ARGUMENT)
    reading = read(driver)[0]
    assert (reading.devices, reading.error) == ((), "NVML cannot read it: Invalid Argument")


def test_a_missing_driver_is_reported_and_used_once_it_appears(boot, driver):
    machine = boot(HALVES, driver_loaded=False)
    with pytest.raises(DriverError, match="cannot use the NVIDIA driver: Driver Not Loaded"):
        read(driver)
    machine.load_driver()
    assert states(driver) == "3g.40gb@0=free,3g.40gb@4=free"


def test_a_driver_root_without_the_library_is_reported(tmp_path):
    with pytest.raises(DriverError, match="--driver-root"):
        read(Driver(lambda: load_library(tmp_path), lambda: None))


def test_each_device_has_its_gpus_pci_bus_id_if_nvml_tells(boot, driver):
    machine = boot(HALVES, SimulatedGpu(H100, mig=False), HALVES)
    machine.trouble.fail("nvmlDeviceGetPciInfo", UNSUPPORTED, None, gpu=2)
    found = [{d.address.pci_bus_id for d in r.devices} for r in read(driver).values()]
    assert found == [{"00000000:07:00.0"}, {"00000000:09:00.0"}, {None}]


def test_a_closed_driver_holds_no_gpu_until_the_next_reading(boot, driver):
    machine = boot(HALVES)
    asyncio.run(driver.close())
    read(driver)
    asyncio.run(driver.close())
    assert not machine.is_watched(0)
    with pytest.raises(pynvml.NVMLError_Uninitialized):
        pynvml.nvmlDeviceGetCount()
    assert (read(driver)[0].error, machine.is_watched(0)) == (None, True)


def test_a_switch_that_is_refused_as_in_use_names_the_monitoring_clients(boot, driver):
    machine = boot(SimulatedGpu(A100, mig=False))
    machine.trouble.fail("nvmlDeviceSetMigMode", pynvml.NVML_ERROR_IN_USE)
    assert perform(driver, "whole").endswith("client such as DCGM may hold the GPU")


def test_a_driver_without_gpus_is_reported(boot, driver):
    boot()
    with pytest.raises(DriverError, match="finds no GPU"):
        read(driver)


@pytest.mark.parametrize("missing", [False, True], ids=["unsupported", "missing"])
@pytest.mark.parametrize(
    "symbol",
    [
        "nvmlDeviceGetMinorNumber",
        "nvmlDeviceGetGraphicsRunningProcesses",
        "nvmlDeviceGetMPSComputeRunningProcesses",
    ],
)
def test_work_goes_on_without_a_query_that_is_not_essential(boot, driver, symbol, missing):
    machine = boot(HALVES)
    if missing:
        remove_symbols(f"{symbol}.*")
    else:
        machine.trouble.fail(symbol, UNSUPPORTED, None)
    assert perform(driver, "3g.40gb@0", "4g.40gb@0") is None
    assert states(driver) == "4g.40gb@0=free,3g.40gb@4=free"


def test_existing_slices_are_served_although_their_placements_cannot_be_listed(boot, driver):
    boot(HALVES).trouble.fail("nvmlDeviceGetGpuInstancePossiblePlacements", UNSUPPORTED, None)
    assert "nvidia.com/mig-3g.40gb" in NodeState(read(driver), Usage((), {})).resources


def test_only_an_instance_that_one_compute_instance_fills_has_an_address(boot, driver):
    machine = boot(H100)
    machine.add_instance(0, "2g.20gb@0", "none")
    machine.add_instance(0, "2g.20gb@2", "full")
    machine.add_instance(0, "3g.40gb@4", "partial")
    assert states(driver) == "2g.20gb@0=incomplete,2g.20gb@2=free,3g.40gb@4=split"
    assert [d.place.instance.start for d in read(driver)[0].devices if d.address] == [2]


def test_hoppers_1g_20gb_gets_the_compute_profile_with_all_its_multiprocessors(boot, driver):
    machine = boot(H100)
    assert perform(driver, create="1g.20gb@2") is None
    (device,) = machine.gpu(0).devices
    assert device.profile.multiprocessors == 26


def test_an_instance_whose_compute_instance_fails_is_rolled_back(boot, driver):
    machine = boot(H100)
    machine.trouble.fail("nvmlGpuInstanceCreateComputeInstance", UNKNOWN)
    assert perform(driver, create="2g.20gb@0") == "cannot create 2g.20gb@0: Unknown Error"
    assert machine.instances(0) == {}


def test_a_half_made_instance_is_completed_in_place(boot, driver):
    machine = boot(H100)
    machine.trouble.fail("nvmlGpuInstanceCreateComputeInstance", UNKNOWN)
    machine.trouble.fail("nvmlGpuInstanceDestroy", pynvml.NVML_ERROR_IN_USE)
    assert perform(driver, create="2g.20gb@0") == "cannot create 2g.20gb@0: Unknown Error"
    assert states(driver) == "2g.20gb@0=incomplete"
    before = len(machine.changes())
    assert perform(driver, create="2g.20gb@0") is None
    assert [c.call for c in machine.changes()[before:]] == ["nvmlGpuInstanceCreateComputeInstance"]
    assert states(driver) == "2g.20gb@0=free"


def test_a_half_destroyed_instance_is_finished_off(boot, driver):
    boot(HALVES).trouble.fail("nvmlGpuInstanceDestroy", pynvml.NVML_ERROR_IN_USE)
    assert perform(driver, "3g.40gb@0") == "cannot destroy 3g.40gb@0: In use by another client"
    assert states(driver) == "3g.40gb@0=incomplete,3g.40gb@4=free"
    assert perform(driver, "3g.40gb@0") is None
    assert states(driver) == "3g.40gb@4=free"


@pytest.mark.parametrize("kind", ["compute", "graphics", "mps"])
def test_a_process_protects_its_own_instance_only(boot, driver, kind):
    machine = boot(HALVES)
    machine.start_process(machine.instances(0)["3g.40gb@0"], kind)
    assert perform(driver, "3g.40gb@0") == "cannot destroy 3g.40gb@0: a process uses it"
    assert machine.changes() == []
    assert perform(driver, "3g.40gb@4") is None
    assert states(driver) == "3g.40gb@0=used"


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("nvmlDeviceGetComputeRunningProcesses", UNSUPPORTED),
        ("nvmlDeviceGetComputeRunningProcesses", pynvml.NVML_ERROR_NO_PERMISSION),
        ("nvmlDeviceGetGraphicsRunningProcesses", UNKNOWN),
    ],
)
def test_nothing_is_destroyed_while_processes_cannot_be_listed(boot, driver, call, code):
    machine = boot(HALVES)
    machine.trouble.fail(call, code, None)
    assert perform(driver, "3g.40gb@0").endswith("NVML cannot list its processes")
    assert machine.changes() == []


def test_a_driver_that_lacks_the_process_query_is_read_but_loses_no_instance(boot, driver):
    boot(HALVES)
    remove_symbols("nvmlDeviceGetComputeRunningProcesses.*")
    assert perform(driver, "3g.40gb@0").endswith("NVML cannot list its processes")
    assert states(driver) == "3g.40gb@0=free,3g.40gb@4=free"


@pytest.mark.parametrize("kind", ["compute", "graphics", "mps"])
def test_a_driver_with_only_version_2_of_the_process_queries_is_carved(boot, driver, kind):
    machine = boot(HALVES)
    remove_symbols(".*RunningProcesses_v3")
    machine.start_process(machine.instances(0)["3g.40gb@0"], kind)
    assert perform(driver, "3g.40gb@4") is None
    assert states(driver) == "3g.40gb@0=used"


def test_an_empty_mig_index_may_be_called_an_invalid_argument(boot, driver, monkeypatch):
    boot(HALVES)
    # The simulated driver says so of the indices from 7 on.
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxMigDeviceCount", lambda _: 8)
    assert states(driver) == "3g.40gb@0=free,3g.40gb@4=free"


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT])
def test_a_compute_instance_whose_mig_device_is_hidden_is_not_taken_for_half_made(
    boot, driver, code
):
    machine = boot(HALVES)
    machine.trouble.fail("nvmlDeviceGetMigDeviceHandleByIndex", code, None)
    assert "no MIG device" in perform(driver, "3g.40gb@0")
    assert machine.changes() == []
    assert "no MIG device" in read(driver)[0].error


@pytest.mark.parametrize("model", [A100, H100])
def test_mig_is_turned_on_and_off(boot, driver, model):
    boot(SimulatedGpu(model, mig=False))
    assert perform(driver, destroy="whole") is None
    assert perform(driver, create="7g.80gb@0") is None
    assert states(driver) == "7g.80gb@0=free"
    assert perform(driver, "7g.80gb@0", "whole") is None
    assert states(driver) == "whole=free"


def test_the_mode_is_not_switched_under_a_process(boot, driver):
    machine = boot(SimulatedGpu(A100, mig=False))
    machine.start_process(machine.gpu_uuid(0))
    assert perform(driver, destroy="whole") == "cannot turn MIG on: a process uses it"
    assert machine.changes() == []


def test_no_slice_is_destroyed_for_a_switch_that_a_process_in_another_stops(boot, driver):
    machine = boot(HALVES)
    machine.start_process(machine.instances(0)["3g.40gb@4"])
    cause = perform(driver, "3g.40gb@0,3g.40gb@4", "whole")
    assert (cause, machine.changes()) == ("cannot turn MIG off: a process uses it", [])


def test_mig_stays_on_under_an_instance_that_the_job_does_not_know(boot, driver):
    machine = boot(HALVES)
    assert perform(driver, "3g.40gb@0", "whole") == "cannot turn MIG off: it still has 3g.40gb@4"
    assert "nvmlDeviceSetMigMode" not in [change.call for change in machine.changes()]


def test_mig_stays_on_under_an_instance_of_a_profile_that_pynvml_lacks(boot, driver, monkeypatch):
    machine = boot(SimulatedGpu(H100, instances=["1g.20gb@0", "3g.40gb@4"]))
    monkeypatch.delitem(card._PROFILE_ENUMS, pynvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV2)
    assert states(driver) == "3g.40gb@4=free"
    assert perform(driver, "3g.40gb@4", "whole").endswith("newer than nvidia-ml-py")
    assert machine.changes() == []


def test_a_mode_that_someone_else_has_just_set_is_not_set_again(boot, driver):
    machine = boot(HALVES)
    assert (perform(driver, destroy="whole"), machine.changes()) == (None, [])


def test_a_virtual_machine_leaves_an_amperes_switch_pending_until_it_reboots(boot, driver):
    machine = boot(SimulatedGpu(A100, mig=False, vm="passthrough"))
    assert perform(driver, destroy="whole").endswith("the GPU is reset or the node rebooted")
    assert read(driver)[0].switch_pending
    machine.reboot()
    assert (states(driver), read(driver)[0].switch_pending) == ("", False)


def test_a_pending_switch_is_not_cancelled_under_a_process(boot, driver):
    machine = boot(SimulatedGpu(A100))
    machine.attach_client(0)
    perform(driver, create="whole")
    machine.add_instance(0, "7g.80gb@0")
    pid = machine.start_process(machine.instances(0)["7g.80gb@0"])
    assert perform(driver, "7g.80gb@0", cancels=True).endswith("MIG mode: a process uses it")
    assert not machine.mig_pending(0)
    machine.end_process(pid)
    assert perform(driver, "7g.80gb@0", cancels=True) is None
    assert (machine.mig_pending(0), states(driver)) == (True, "7g.80gb@0=free")


def test_a_blocked_reset_is_reported_as_a_pending_switch(boot, driver):
    machine = boot(SimulatedGpu(A100, mig=False))
    machine.attach_client(0)
    assert perform(driver, destroy="whole") == (
        "cannot turn MIG on: In use by another client; "
        "the switch is pending until the GPU is reset or the node rebooted; "
        "a monitoring client such as DCGM may hold the GPU"
    )
    assert states(driver) == "whole=free"
    machine.detach_client(0)
    assert perform(driver, destroy="whole") is None
    assert machine.mig_enabled(0)


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED])
def test_a_lost_gpu_loses_its_devices_and_its_neighbour_does_not(boot, driver, code):
    machine = boot(HALVES, HALVES)
    before = read(driver)
    machine.trouble.fail("nvmlDeviceGetHandleByIndex", code, None, gpu=0)
    after = read(driver)
    assert (after[0].gpu, after[0].devices) == (before[0].gpu, ())
    assert after[0].error == f"NVML cannot read it: {pynvml.NVMLError(code)}"
    assert after[1] == before[1]


def test_a_passing_read_error_keeps_the_devices(boot, driver):
    machine = boot(HALVES)
    before = read(driver)[0]
    machine.trouble.fail("nvmlDeviceGetGpuInstances", UNKNOWN)
    during = read(driver)[0]
    assert (during.devices, during.error) == (before.devices, "NVML cannot read it: Unknown Error")
    assert read(driver)[0] == before


def test_a_read_error_that_lasts_counts_as_a_lost_gpu(boot, driver, monkeypatch):
    machine = boot(HALVES)
    before = read(driver)[0]
    machine.trouble.fail("nvmlDeviceGetHandleByIndex", UNKNOWN, None)
    assert read(driver)[0].devices == before.devices
    monkeypatch.setattr(worker, "PASSING_SECONDS", 0)
    assert read(driver)[0].devices == ()
    machine.trouble.heal()
    assert read(driver)[0] == before


def test_a_driver_that_goes_away_takes_its_devices_with_it(boot, driver, monkeypatch):
    machine = boot(HALVES)
    before = read(driver)[0]
    machine.trouble.fail("nvmlDeviceGetCount", pynvml.NVML_ERROR_DRIVER_NOT_LOADED, None)
    during = read(driver)[0]
    assert (during.devices, "Driver Not Loaded" in during.error) == (before.devices, True)
    monkeypatch.setattr(worker, "PASSING_SECONDS", 0)
    assert read(driver)[0].devices == ()


def test_a_read_error_does_not_bring_back_what_was_just_destroyed(boot, driver):
    machine = boot(HALVES)
    assert perform(driver, "3g.40gb@0") is None
    machine.trouble.fail("nvmlDeviceGetGpuInstances", UNKNOWN)
    assert read(driver)[0].layout == decode_layout("3g.40gb@4")


def test_nvml_never_runs_on_the_event_loops_thread(boot, driver, monkeypatch):
    threads, call = {}, Library.call

    def spy(library, name, *arguments):
        threads.setdefault(name, set()).add(threading.current_thread())
        return call(library, name, *arguments)

    monkeypatch.setattr(Library, "call", spy)
    boot(HALVES)
    assert perform(driver, "3g.40gb@0,3g.40gb@4", "whole") is None
    read(driver)
    assert {"nvmlInit", "nvmlShutdown", "nvmlGpuInstanceDestroy"} <= threads.keys()
    assert threading.current_thread() not in set.union(*threads.values())
