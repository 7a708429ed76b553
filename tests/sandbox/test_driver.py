"""The simulated driver as the real pynvml sees it. The other driver tests share these helpers."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_uint

import pynvml as nvml
import pytest

from reslice.model.families import families
from reslice.model.profiles import profile_name, variant
from reslice.sandbox.driver import Machine, SimulatedGpu

A100, H100, RTX = "A100-80GB", "H100-80GB-SXM", "RTX-PRO-6000-Blackwell"
SIMULATED = [family for family in families() if family.profiles]


def booting(directory):
    """The body of a `boot` fixture: build a machine, install it and call nvmlInit."""
    with ExitStack() as stack:

        def boot(*gpus, init=True, **options):
            gpus = [SimulatedGpu(gpu) if isinstance(gpu, str) else gpu for gpu in gpus]
            machine = Machine.create(directory / "machine", gpus, **options)
            machine.install()
            stack.callback(machine.uninstall)
            if init:
                nvml.nvmlInit()
            return machine

        yield boot


@contextmanager
def refused(status):
    with pytest.raises(nvml.NVMLError) as caught:
        yield
    assert caught.value.value == getattr(nvml, f"NVML_ERROR_{status}")


def answers(query, count, *skipped):
    found = {}
    for key in range(count):
        try:
            found[key] = query(key)
        except nvml.NVMLError as error:
            if error.value not in (skipped or [nvml.NVML_ERROR_NOT_SUPPORTED]):
                raise
    return found


def gpu(index=0):
    return nvml.nvmlDeviceGetHandleByIndex(index)


def profiles(index=0):
    handle = gpu(index)
    found = answers(
        lambda enum: nvml.nvmlDeviceGetGpuInstanceProfileInfo(handle, enum),
        nvml.NVML_GPU_INSTANCE_PROFILE_COUNT,
    )
    return {info.name.removeprefix("MIG "): info for info in found.values()}


def placements(profile_id, index=0):
    count = c_uint()
    nvml.nvmlDeviceGetGpuInstancePossiblePlacements(gpu(index), profile_id, None, byref(count))
    array = (nvml.c_nvmlGpuInstancePlacement_t * count.value)()
    nvml.nvmlDeviceGetGpuInstancePossiblePlacements(gpu(index), profile_id, array, byref(count))
    return [(place.start, place.size) for place in array]


def listing(query, handle_type, parent, profile_id):
    array, count = (handle_type * 8)(), c_uint()
    query(parent, profile_id, array, byref(count))
    return [array[i] for i in range(count.value)]


def gpu_instances(index=0):
    found = {}
    for name, info in profiles(index).items():
        query = nvml.nvmlDeviceGetGpuInstances
        for gi in listing(query, nvml.c_nvmlGpuInstance_t, gpu(index), info.id):
            found[f"{name}@{nvml.nvmlGpuInstanceGetInfo(gi).placement.start}"] = gi
    return found


def compute_profiles(gi):
    return answers(
        lambda enum: nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(gi, enum, 0),
        nvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT,
    )


def compute_instances(gi):
    query = nvml.nvmlGpuInstanceGetComputeInstances
    return [
        ci
        for info in compute_profiles(gi).values()
        for ci in listing(query, nvml.c_nvmlComputeInstance_t, gi, info.id)
    ]


def mig_devices(index=0):
    handle = gpu(index)
    return answers(
        lambda i: nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, i),
        nvml.nvmlDeviceGetMaxMigDeviceCount(handle),
        nvml.NVML_ERROR_NOT_FOUND,
    )


def inventory(index=0):
    """What `Machine.instances` shows, but read through NVML."""
    devices = reversed(mig_devices(index).values())
    uuids = {nvml.nvmlDeviceGetGpuInstanceId(d): nvml.nvmlDeviceGetUUID(d) for d in devices}
    return {
        text: uuids.get(nvml.nvmlGpuInstanceGetInfo(gi).id)
        for text, gi in gpu_instances(index).items()
    }


def place(profile_id, start, size, index=0):
    placement = nvml.c_nvmlGpuInstancePlacement_t(start, size)
    return nvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu(index), profile_id, byref(placement))


def create(text, index=0):
    name, _, start = text.partition("@")
    profile_id = profiles(index)[name].id
    return place(profile_id, int(start), placements(profile_id, index)[0][1], index)


def fill(gi):
    best = max(compute_profiles(gi).values(), key=lambda info: info.multiprocessorCount)
    return nvml.nvmlGpuInstanceCreateComputeInstance(gi, best.id)


def remove(gi):
    for ci in compute_instances(gi):
        nvml.nvmlComputeInstanceDestroy(ci)
    nvml.nvmlGpuInstanceDestroy(gi)


@pytest.fixture
def boot(tmp_path):
    yield from booting(tmp_path)


def test_every_call_needs_an_init_and_inits_are_counted(boot):
    boot(A100, init=False)
    with refused("UNINITIALIZED"):
        nvml.nvmlDeviceGetCount()
    nvml.nvmlInit()
    handle = gpu()
    nvml.nvmlInit()
    nvml.nvmlShutdown()
    assert nvml.nvmlDeviceGetMigMode(handle) == [1, 1]
    nvml.nvmlShutdown()
    with refused("UNINITIALIZED"):
        nvml.nvmlDeviceSetMigMode(handle, 0)
    with refused("UNINITIALIZED"):
        nvml.nvmlShutdown()


def test_handles_do_not_outlive_the_last_shutdown(boot):
    boot(A100)
    handle = gpu()
    nvml.nvmlShutdown()
    nvml.nvmlInit()
    with refused("INVALID_ARGUMENT"):
        nvml.nvmlDeviceGetName(handle)


def test_init_fails_until_the_driver_is_loaded(boot):
    machine = boot(A100, driver_loaded=False, init=False)
    with refused("DRIVER_NOT_LOADED"):
        nvml.nvmlInit()
    with refused("UNINITIALIZED"):
        nvml.nvmlDeviceGetCount()
    machine.load_driver()
    nvml.nvmlInit()
    assert nvml.nvmlDeviceGetCount() == 1


def test_a_symbol_that_is_not_simulated_is_not_found(boot):
    boot(A100)
    with refused("FUNCTION_NOT_FOUND"):
        nvml.nvmlDeviceGetPowerUsage(gpu())


def test_uninstalling_brings_back_what_was_there(boot, tmp_path):
    boot(A100)
    other = Machine.create(tmp_path / "other", [SimulatedGpu(H100)] * 2)
    assert nvml.nvmlDeviceGetCount() == 1
    other.install()
    nvml.nvmlInit()
    assert nvml.nvmlDeviceGetCount() == 2
    other.uninstall()
    assert nvml.nvmlDeviceGetCount() == 1


def test_gpus_report_their_names(boot):
    unseen = SimulatedGpu(H100, name="NVIDIA Z900")
    boot(H100, "NVIDIA-A100-80GB-PCIe", "A100-SXM4-40GB", unseen, SimulatedGpu.without_mig())
    assert [nvml.nvmlDeviceGetName(gpu(i)) for i in range(5)] == [
        "NVIDIA H100 80GB HBM3",
        "NVIDIA A100 80GB PCIe",
        "A100-SXM4-40GB",
        "NVIDIA Z900",
        "NVIDIA L4",
    ]
    assert profiles(3).keys() == profiles(0).keys()
    with refused("INVALID_ARGUMENT"):
        gpu(5)


def test_gpus_differ_in_uuid_and_minor_numbers_are_not_indices(boot, tmp_path):
    machine = boot(A100, A100)
    other = Machine.create(tmp_path / "other", [SimulatedGpu(A100)])
    uuids = [nvml.nvmlDeviceGetUUID(gpu(i)) for i in range(machine.gpu_count())]
    assert uuids == [machine.gpu_uuid(0), machine.gpu_uuid(1)]
    assert len({*uuids, other.gpu_uuid(0)}) == 3
    minors = [nvml.nvmlDeviceGetMinorNumber(gpu(i)) for i in range(2)]
    assert minors == [machine.minor_number(0), machine.minor_number(1)] == [1, 0]


@pytest.mark.parametrize("family", SIMULATED, ids=lambda family: family.family)
def test_every_profile_earns_its_name_and_can_be_built_with_all_its_sms(boot, family):
    machine = boot(family.family)
    total_mib = nvml.nvmlDeviceGetMemoryInfo(gpu()).total >> 20
    assert profiles().keys() == {profile.name for profile in family.profiles}
    for name, info in profiles().items():
        assert profile_name(info.sliceCount, info.memorySizeMB, total_mib, variant(name)) == name
        text = f"{name}@{placements(info.id)[-1][0]}"
        gi = create(text)
        built = compute_profiles(gi)[nvml.nvmlComputeInstanceGetInfo(fill(gi)).profileId]
        assert built.sliceCount == info.sliceCount
        assert built.multiprocessorCount == info.multiprocessorCount
        assert inventory() == machine.instances(0)
        assert inventory()[text].startswith("MIG-")
        remove(gi)


def test_a_gpu_without_mig_supports_no_mig_call(boot):
    boot(SimulatedGpu.without_mig())
    assert nvml.nvmlDeviceGetMemoryInfo(gpu()).total > 0
    assert profiles() == mig_devices() == {}
    with refused("NOT_SUPPORTED"):
        nvml.nvmlDeviceGetMigMode(gpu())
    with refused("NOT_SUPPORTED"):
        nvml.nvmlDeviceSetMigMode(gpu(), 1)
    with refused("NOT_SUPPORTED"):
        place(19, 0, 1)


def test_with_mig_off_profiles_are_listed_but_instances_are_not_supported(boot):
    boot(SimulatedGpu(H100, mig=False))
    assert placements(profiles()["3g.40gb"].id) == [(0, 4), (4, 4)]
    with refused("NOT_SUPPORTED"):
        gpu_instances()
    with refused("NOT_SUPPORTED"):
        create("3g.40gb@4")


def test_an_old_driver_has_only_version_1_and_answers_only_in_mig_mode(boot):
    boot(SimulatedGpu(H100, mig=False), old_driver=True)
    assert nvml.nvmlSystemGetDriverVersion().startswith("535.")
    with refused("FUNCTION_NOT_FOUND"):
        nvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu(), 0)
    with refused("NOT_SUPPORTED"):
        nvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu(), 0, version=1)
    with refused("NOT_SUPPORTED"):
        placements(19)

    nvml.nvmlDeviceSetMigMode(gpu(), 1)
    info = nvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu(), 0, version=1)
    assert (info.id, info.memorySizeMB, hasattr(info, "name")) == (19, 9984, False)
    with refused("INVALID_ARGUMENT"):
        nvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu(), 10, version=1)
    gi = place(19, 0, 1)
    with refused("FUNCTION_NOT_FOUND"):
        nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(gi, 0, 0)
    assert nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(gi, 0, 0, version=1).sliceCount == 1


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        (SimulatedGpu("Voodoo 2"), "'Voodoo 2' is no GPU family"),
        (SimulatedGpu("RTX-PRO-5000-Blackwell"), "its MIG profiles are unknown"),
        (SimulatedGpu("", name="NVIDIA L4"), "NVIDIA L4 has no MIG"),
        (SimulatedGpu(A100, mig=False, instances=["1g.10gb@0"]), "MIG is off"),
        (SimulatedGpu(A100, instances=["1g.10gb"]), "not an instance"),
        (SimulatedGpu(A100, instances=["1g.6gb@0"]), "has no profile 1g.6gb"),
        (SimulatedGpu(A100, instances=["3g.40gb@2"]), "2:4 is no placement"),
        (SimulatedGpu(A100, instances=["3g.40gb@0", "1g.10gb@3"]), "does not fit beside 3g"),
    ],
)
def test_an_impossible_machine_is_refused_and_leaves_no_files(tmp_path, wanted, message):
    with pytest.raises(ValueError, match=message):
        Machine.create(tmp_path, [wanted])
    assert not list(tmp_path.iterdir())


def test_an_existing_machine_is_never_overwritten(boot):
    machine = boot(A100)
    with pytest.raises(FileExistsError):
        Machine.create(machine.directory, [])
    assert Machine(machine.directory).gpu_count() == 1


def test_using_a_machine_loads_no_heavy_library(boot):
    script = (
        "import pathlib, sys, pynvml; from reslice.sandbox.driver import Machine;"
        "Machine(pathlib.Path(sys.argv[1])).install(); pynvml.nvmlInit(); print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, boot(A100).directory]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert "reslice.sandbox.driver" in loaded
    assert not loaded & {"pydantic", "yaml", "grpc", "kubernetes"}
