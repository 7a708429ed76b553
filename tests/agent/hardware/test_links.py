"""Topology, NUMA nodes and virtual machines in readings, through the real pynvml."""

import asyncio
import json
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pynvml
import pytest

from reslice.agent.hardware.nvml import links
from reslice.agent.hardware.nvml.calls import nvml
from reslice.agent.hardware.nvml.driver import Driver
from reslice.model.annotations import Status, decode_status, encode_status
from reslice.model.backoff import Backoff
from reslice.model.families import family_of
from reslice.model.hardware import MAX_GPUS, Gpu
from reslice.model.limits import STATUS_BYTES, stored_bytes
from reslice.sandbox.driver import SimulatedGpu, wired
from reslice.sandbox.driver.library import Library
from tests.agent.hardware.test_nvml import UNKNOWN, UNSUPPORTED, perform, read, until_idle
from tests.sandbox.test_driver import A100, H100

RECORDED = json.loads((Path(__file__).parents[2] / "planning/gpus/topology-cases.json").read_text())
WHOLE = SimulatedGpu("A30", mig=False)
PATH = "nvmlDeviceGetTopologyCommonAncestor"
QUERIES = [
    PATH,
    "nvmlDeviceGetPciInfo_v3",
    "nvmlDeviceGetMemoryAffinity",
    "nvmlDeviceGetArchitecture",
    "nvmlDeviceGetVirtualizationMode",
    "nvmlDeviceGetNvLinkState",
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
]
BRIDGED = [(0, 1250, 10, 10), (1250, 0, 10, 10), (10, 10, 0, 1250), (10, 10, 1250, 0)]


def gpus(driver):
    return [reading.gpu for reading in read(driver).values()]


def rows(driver):
    return [gpu.links for gpu in gpus(driver)]


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(links, "ASKING_AGAIN", Backoff(0, 0))


@pytest.mark.parametrize(
    ("topology", "recorded"), [("pcie", "pcie-8-two-socket"), ("cube-mesh", "dgx1-v100")]
)
def test_links_equal_go_gpuallocators_scores(boot, driver, topology, recorded):
    boot(*wired(topology, [SimulatedGpu.without_mig()] * 8))
    assert rows(driver) == [tuple(row) for row in RECORDED["topologies"][recorded]]
    assert [gpu.numa_node for gpu in gpus(driver)] == [0, 0, 0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize("hidden", [False, True], ids=["seen", "hidden from a guest"])
def test_links_to_an_nvswitch_connect_every_pair(boot, driver, hidden):
    machine = boot(*wired("nvswitch", [replace(WHOLE, vm="passthrough" if hidden else None)] * 4))
    if hidden:
        machine.trouble.fail("nvmlDeviceGetNvLinkRemoteDeviceType", UNSUPPORTED, None)
    assert rows(driver)[0] == (0, 1250, 1210, 1210)


def test_a_driver_that_tells_nothing_leaves_it_unknown(boot, driver):
    boot(WHOLE, WHOLE)
    assert [(gpu.links, gpu.numa_node) for gpu in gpus(driver)] == [((), None)] * 2


@pytest.mark.parametrize("symbol", QUERIES)
def test_readings_do_without_each_query(boot, driver, symbol):
    boot(*wired("bridges", [WHOLE] * 4))
    delattr(pynvml.nvmlLib, symbol)
    assert [(r.error, len(r.devices)) for r in read(driver).values()] == [(None, 1)] * 4


@pytest.mark.parametrize("call", [symbol.partition("_")[0] for symbol in QUERIES])
def test_errors_take_nothing_away_and_what_they_hid_is_asked_again(boot, driver, eager, call):
    machine = boot(*wired("bridges", [replace(WHOLE, vm="passthrough", name="Z900")] * 4))
    machine.trouble.fail(call, UNKNOWN)
    right = gpus(driver)
    assert [gpu.links for gpu in right] == BRIDGED
    machine.trouble.fail(call, UNKNOWN, None)
    assert gpus(driver) == right
    successor = Driver(lambda: None, lambda: None)
    assert gpus(successor) != right
    machine.trouble.heal()
    assert gpus(successor) == right


def test_later_passes_do_not_ask_again(boot, driver, monkeypatch):
    calls, call = Counter(), Library.call
    monkeypatch.setattr(links, "ASKING_AGAIN", Backoff(600, 600))
    monkeypatch.setattr(Library, "call", lambda *a: calls.update([a[1]]) or call(*a))
    boot(*wired("bridges", [WHOLE] * 4))
    read(driver)
    assert calls[PATH] == 6
    calls.clear()
    assert rows(driver) == BRIDGED
    assert calls.keys().isdisjoint(symbol.partition("_")[0] for symbol in QUERIES)


def test_nvlinks_count_while_mig_is_off_at_both_ends(boot, driver):
    boot(*wired("bridges", [SimulatedGpu("A30"), WHOLE, WHOLE, WHOLE]))
    for _ in range(2):
        assert rows(driver)[:2] == [(0, 50, 10, 10), (50, 0, 10, 10)]
        assert perform(driver, create="whole") is None
        assert rows(driver) == BRIDGED
        assert perform(driver, destroy="whole") is None


def test_a_lost_gpu_keeps_its_links_and_hides_nobody_elses(boot, driver, eager):
    machine = boot(*wired("bridges", [WHOLE] * 4))
    read(driver)
    machine.lose_gpu(0)
    assert rows(driver) == BRIDGED
    _, *others = gpus(Driver(lambda: None, lambda: None))
    assert [gpu.links[1:] for gpu in others] == [row[1:] for row in BRIDGED[1:]]


def test_a_path_query_that_hangs_holds_up_no_reading_and_nvml_stays_open(boot, monkeypatch):
    machine = boot(*wired("bridges", [WHOLE] * 4))
    machine.trouble.hold(PATH)
    shutdowns, shut_down = [], pynvml.nvmlShutdown
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: shutdowns.append(shut_down()))
    monkeypatch.setattr("reslice.agent.hardware.nvml.driver.PATIENCE_SECONDS", 0.05)

    async def until(driver, condition):
        deadline = time.monotonic() + 30
        while not condition(await driver.read()):
            assert time.monotonic() < deadline

    async def scenario(driver):
        await until(driver, lambda _: machine.trouble.is_held(PATH))
        errors = nvml.errors["query"]
        machine.trouble.fail("nvmlDeviceGetName", UNKNOWN, gpu=3)  # A reason to reopen NVML.
        # No reading need show it: a late failure is replaced by the next answer.
        await until(driver, lambda _: nvml.errors["query"] > errors)
        machine.start_process(machine.gpu_uuid(3))
        await until(driver, lambda r: not r[3].error and r[3].devices[0].processes)
        await until_idle(driver)
        await driver.read()
        assert not shutdowns
        machine.trouble.release(PATH)
        await until(driver, lambda r: shutdowns and [r[i].gpu.links for i in r] == BRIDGED)

    try:
        asyncio.run(scenario(Driver(lambda: None, lambda: None)))
    finally:
        machine.trouble.heal()


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        (SimulatedGpu(A100, vm="passthrough", name="NVIDIA Z900"), True),
        (SimulatedGpu(A100, vm="vgpu", mig=False), True),
        (SimulatedGpu(A100), False),
        (SimulatedGpu(H100, vm="passthrough"), False),
    ],
)
def test_a_switch_needs_a_reboot_on_an_ampere_in_a_virtual_machine(boot, driver, gpu, expected):
    boot(gpu)
    assert gpus(driver)[0].switch_needs_reboot is expected


def test_without_the_architecture_a_known_model_stands_in(boot, driver):
    machine = boot(SimulatedGpu(A100, vm="passthrough"), SimulatedGpu(H100, vm="passthrough"))
    machine.trouble.fail("nvmlDeviceGetArchitecture", UNSUPPORTED, None)
    assert [gpu.switch_needs_reboot for gpu in gpus(driver)] == [True, False]


@pytest.mark.parametrize("count", [16, MAX_GPUS])
def test_the_links_of_a_large_node_leave_most_of_the_annotations_room(count):
    nvlinks = dict.fromkeys(range(pynvml.NVML_NVLINK_MAX_LINKS), links._SWITCH)
    wirings = [links.Wiring(f"GPU-{gpu:036}", True, nvlinks=nvlinks) for gpu in range(count)]
    grid = family_of(H100).grid
    node = tuple(
        Gpu(index, wirings[index].uuid, "NVIDIA H100 80GB HBM3", 81559, grid, row, 1023, True)
        for index, row in enumerate(links.link_scores(wirings, {}))
    )
    annotations = encode_status(Status(gpus=node))
    assert decode_status(annotations).gpus == node
    assert stored_bytes(annotations) < STATUS_BYTES / 3
