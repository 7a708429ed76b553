"""The simulated driver against what real GPUs printed. Each capture credits its `source`."""

import json
from pathlib import Path

import pynvml as nvml
import pytest

from reslice.sandbox.driver import SimulatedGpu
from tests.sandbox.test_driver import (
    booting,
    compute_profiles,
    create,
    fill,
    gpu,
    gpu_instances,
    inventory,
    mig_devices,
    place,
    placements,
    profiles,
    refused,
    remove,
)

CAPTURES = {
    path.stem: json.loads(path.read_text())
    for path in sorted(Path(__file__).with_name("captures").glob("*.json"))
}
FAMILIES = {
    "a100-40gb-4g-with-3g": "A100-40GB",
    "a100-40gb-user-guide": "A100-40GB",
    "a30": "A30",
    "gh200-96gb": "GH200-96GB",
    "h100-nvl": "H100-NVL-94GB",
    "h100-pcie": "H100-80GB-PCIe",
    "h200": "H200-141GB",
    "labels-mixed-a100": "A100-40GB",
    "labels-single-a100": "A100-40GB",
    "rtx-pro-6000": "RTX-PRO-6000-Blackwell",
}
# Where geometries/ departs from a capture on purpose; the families' notes say so too.
NOT_CAPTURED = {"a30": {"2g.12gb+me"}, "h200": {"7g.141gb"}}
GIB_UNDER_A_NEWER_DRIVER = {("a30", "4g.24gb"): 23.44}


def having(key):
    return [name for name, capture in CAPTURES.items() if key in capture]


@pytest.fixture
def boot(tmp_path):
    yield from booting(tmp_path)


def build(rows, index=0):
    return [place(row["profile_id"], row["start"], row["size"], index) for row in rows]


def test_every_capture_is_known_and_credits_its_source():
    assert CAPTURES.keys() == FAMILIES.keys()
    assert all(capture["source"].startswith("https://") for capture in CAPTURES.values())


@pytest.mark.parametrize("capture", having("lgip"))
def test_profiles_are_as_captured(boot, capture):
    boot(FAMILIES[capture])
    reported = {
        name: (info.id, info.instanceCount, info.multiprocessorCount, info.memorySizeMB / 1024)
        for name, info in profiles().items()
    }
    for row in CAPTURES[capture]["lgip"]:
        gib = GIB_UNDER_A_NEWER_DRIVER.get((capture, row["name"]), row["memory_gib"])
        printed = (row["profile_id"], row["total"], row["sm"], pytest.approx(gib, abs=0.006))
        assert reported.pop(row["name"]) == printed
    assert reported.keys() == NOT_CAPTURED.get(capture, set())


@pytest.mark.parametrize("capture", having("lgipp"))
def test_placements_are_as_captured_also_when_occupied(boot, capture):
    boot(FAMILIES[capture])
    place(0, *placements(0)[0])
    for row in CAPTURES[capture]["lgipp"]:
        assert placements(row["profile_id"]) == [(start, row["size"]) for start in row["starts"]]


@pytest.mark.parametrize("capture", having("total_memory_mib"))
def test_name_and_memory_are_as_captured(boot, capture):
    boot(FAMILIES[capture])
    assert nvml.nvmlDeviceGetName(gpu()) == CAPTURES[capture]["gpu"]
    assert nvml.nvmlDeviceGetMemoryInfo(gpu()).total >> 20 == CAPTURES[capture]["total_memory_mib"]


@pytest.mark.parametrize(
    ("capture", "number"),
    [(name, n) for name in having("lgi") for n in range(len(CAPTURES[name]["lgi"]))],
)
def test_captured_layouts_can_be_built_and_get_the_captured_ids(boot, capture, number):
    boot(FAMILIES[capture], FAMILIES[capture])
    rows = CAPTURES[capture]["lgi"][number]
    # This one board numbers its right half first, as every second simulated GPU does.
    index = 1 if (capture, number) == ("a100-40gb-user-guide", 0) else 0
    build(rows, index)
    infos = {text: nvml.nvmlGpuInstanceGetInfo(gi) for text, gi in gpu_instances(index).items()}
    assert {text: (i.profileId, i.id, i.placement.size) for text, i in infos.items()} == {
        f"{row['name']}@{row['start']}": (row["profile_id"], row["gi_id"], row["size"])
        for row in rows
    }


@pytest.mark.parametrize("run", CAPTURES["a100-40gb-user-guide"]["creation_without_placement"])
def test_the_places_that_a_real_driver_chose_fit_or_fail_as_they_did_there(boot, run):
    boot("A100-40GB")

    def place_with_id(profile_id, gi_id):
        errors = set()
        for placement in placements(profile_id):
            try:
                gi = place(profile_id, *placement)
            except nvml.NVMLError as error:
                errors.add(str(error))
                continue
            if gi_id in (None, nvml.nvmlGpuInstanceGetInfo(gi).id):
                return None
            remove(gi)
        return errors

    outcomes = list(map(place_with_id, run["profile_ids"], run["gi_ids"]))
    assert outcomes == [None if gi_id else {run["error"]} for gi_id in run["gi_ids"]]


def test_compute_profiles_of_a_4g_are_as_captured(boot):
    boot("A100-40GB")
    gi = create("4g.20gb@0")
    default = nvml.nvmlComputeInstanceGetInfo(fill(gi)).profileId
    assert CAPTURES["a100-40gb-4g-with-3g"]["lcip_of_4g"] == [
        {
            "name": info.name.removeprefix("MIG "),
            "profile_id": info.id,
            "total": info.instanceCount,
            "sm": info.multiprocessorCount,
            "default": info.id == default,
        }
        for info in compute_profiles(gi).values()
    ]


def test_mig_devices_are_indexed_in_the_captured_order(boot):
    boot("H100-80GB-PCIe")
    capture = CAPTURES["h100-pcie"]
    for gi in build(capture["lgi"][0]):
        fill(gi)
    devices = mig_devices()
    assert {index: nvml.nvmlDeviceGetName(device) for index, device in devices.items()} == {
        row["index"]: f"{capture['gpu']} MIG {row['name']}" for row in capture["mig_devices"]
    }
    assert len({nvml.nvmlDeviceGetUUID(device) for device in devices.values()}) == len(devices)


def test_a_gh200_refuses_under_a_profiler_and_fills_a_1g_24gb_with_profile_7(boot):
    machine = boot("GH200-96GB")
    blocked, created = CAPTURES["gh200-96gb"]["events"]
    machine.attach_client(0, profiler=True)
    with pytest.raises(nvml.NVMLError, match=blocked["error"]):
        place(20, 0, 1)
    machine.detach_client(0)
    infos = [nvml.nvmlComputeInstanceGetInfo(fill(place(15, start, 2))) for start in (4, 0, 2)]
    assert [nvml.nvmlGpuInstanceGetInfo(i.gpuInstance).id for i in infos] == created["gi_ids"]
    assert [info.id for info in infos] == created["ci_ids"]
    assert {info.profileId for info in infos} == {created["ci_profile_id"]}


def test_an_rtx_pro_6000_keeps_an_instance_that_has_a_compute_instance(boot):
    boot("RTX-PRO-6000-Blackwell")
    gi = create("1g.24gb@0")
    fill(gi)
    with pytest.raises(nvml.NVMLError, match=CAPTURES["rtx-pro-6000"]["events"][0]["error"]):
        nvml.nvmlGpuInstanceDestroy(gi)


def test_uuids_return_after_a_teardown_as_captured(boot):
    boot("RTX-PRO-6000-Blackwell")
    capture = CAPTURES["rtx-pro-6000"]
    letters = {}

    def four_uuids():
        for gi in build(capture["lgi"][1]):
            fill(gi)
        uuids = [nvml.nvmlDeviceGetUUID(device) for device in mig_devices().values()]
        return [letters.setdefault(uuid, f"MIG-{chr(65 + len(letters))}") for uuid in uuids]

    first = four_uuids()
    for gi in gpu_instances().values():
        remove(gi)
    nvml.nvmlDeviceSetMigMode(gpu(), 0)
    with refused("NOT_SUPPORTED"):
        inventory()
    nvml.nvmlDeviceSetMigMode(gpu(), 1)
    again = {"first": first, "after_destroy_disable_enable_recreate": four_uuids()}
    assert again == capture["uuids_of_four_1g"]


def test_a_1g_5gb_has_the_figures_in_the_captured_labels(boot):
    # Not compared: engine counts, which are not simulated, and the mixed capture's gpu.memory.
    # That is 40536 there, and geometries/ has the 40960 of other captures.
    mixed, single = (CAPTURES[f"labels-{kind}-a100"]["labels"] for kind in ("mixed", "single"))
    boot(SimulatedGpu(mixed["nvidia.com/gpu.product"], instances=["1g.5gb@0"]))
    info = profiles()["1g.5gb"]
    reported = {
        "memory": nvml.nvmlDeviceGetMemoryInfo(mig_devices()[0]).total >> 20,
        "multiprocessors": info.multiprocessorCount,
        "slices.gi": info.sliceCount,
        "slices.ci": compute_profiles(gpu_instances()["1g.5gb@0"])[0].sliceCount,
    }
    assert reported == {key: int(mixed[f"nvidia.com/mig-1g.5gb.{key}"]) for key in reported}
    assert reported["memory"] == int(single["nvidia.com/gpu.memory"])
    assert nvml.nvmlDeviceGetName(gpu()) == mixed["nvidia.com/gpu.product"]
