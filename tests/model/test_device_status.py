import json
from dataclasses import replace

import pytest

from reslice.model.annotations import (
    DeviceReport,
    DeviceStatus,
    Status,
    Step,
    StepFailure,
    decode_status,
    encode_status,
    is_tampered,
    status_patch,
)
from reslice.model.device_status import UNNAMED_SECONDS, InferredDevices, devices_of
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Instance, Slice
from reslice.model.limits import STATUS_BYTES
from reslice.model.nodes import parse_node
from reslice.model.pods import parse_pod
from reslice.model.shares import Tally

KEY, HARDWARE = "reslice.dev/status-devices", "reslice.dev/hardware"
SLICE, SHARE = "nvidia.com/mig-1g.10gb", "nvidia.com/gpu.shared"
SHARED = Slice(0, WHOLE)
DRAINED, IDLE, UNMADE = (Slice(1, Instance("1g.10gb", start)) for start in range(3))
FAILURE = StepFailure(step=Step.CREATE, count=3, since=1_800_000_000)
DEVICES = {
    SHARED: DeviceStatus("used", {"b": 1, "a": 2}),
    DRAINED: DeviceStatus("used", {"c": 1}, offered=False),
    IDLE: DeviceStatus("free"),
    UNMADE: DeviceStatus(None, offered=False, failure=FAILURE),
}
OLD = Status(
    gpus=(Gpu(0, "GPU-a", "H", 81559, None), Gpu(1, "GPU-b", "H", 81559, None)),
    states={0: {WHOLE: "used"}, 1: {DRAINED.instance: "used", IDLE.instance: "free"}},
    holders={0: {WHOLE: "team/a"}, 1: {DRAINED.instance: "team/c"}},
    shares={0: {WHOLE: Tally(SHARE, 3, 4)}},
)
NEW = replace(OLD, devices=DeviceReport.of(DEVICES, ["d"]))


def node(annotations):
    return parse_node({"metadata": {"name": "n1", "annotations": annotations}})


def pod(name, count=1, started="1970-01-01T01:00:00Z", resource=SLICE):
    limits = {resource: str(count)}
    return parse_pod(
        {
            "metadata": {"namespace": "team", "name": name, "uid": name},
            "spec": {"nodeName": "n1", "containers": [{"resources": {"limits": limits}}]},
            "status": {"startTime": started} if started else {},
        }
    )


def test_the_report_keeps_its_stored_form():
    stored = encode_status(NEW)
    assert stored[KEY] == (
        '{"devices":{"0:whole":{"holders":{"a":2,"b":1}},'
        '"1:1g.10gb@0":{"holders":{"c":1},"offered":false},'
        '"1:1g.10gb@2":{"offered":false,"failure":{"step":"create","count":3,"since":1800000000}}},'
        '"unlocated":["d"]}'
    )
    read = decode_status(stored)
    assert {place: devices_of(node(stored), ()).device(place) for place in DEVICES} == DEVICES
    assert (read, read.devices.failures) == (NEW, {UNMADE: FAILURE})
    assert status_patch(stored, read) == {}
    assert not is_tampered(stored)


def test_a_reader_that_does_not_know_the_report_reads_all_else_as_before():
    stored, before = encode_status(NEW), encode_status(OLD)
    assert json.loads(stored[HARDWARE]) == json.loads(before[HARDWARE]) | {"hasDeviceStatus": True}
    del stored[KEY]
    assert decode_status(stored) == OLD
    assert not is_tampered(stored)


def test_the_report_that_a_rollback_leaves_behind_is_ignored():
    assert decode_status(encode_status(NEW) | encode_status(OLD)) == OLD


def test_the_report_is_left_out_where_it_does_not_fit_and_nothing_else_is():
    crowd = {f"{number:036}": 1 for number in range(STATUS_BYTES // 40)}
    crowded = replace(OLD, devices=DeviceReport.of({SHARED: DeviceStatus("used", crowd)}))
    assert encode_status(crowded) == encode_status(OLD)


@pytest.mark.parametrize(
    "text",
    [None, "", "[]", '{"devices":{"x":{"failure":null}}}', '{"devices":{"0:whole":{"holders":1}}}'],
)
def test_without_a_readable_report_the_guess_is_cautious(text):
    stored = encode_status(OLD) if text is None else encode_status(NEW) | {KEY: text}
    devices = devices_of(node(stored), ())
    assert isinstance(devices, InferredDevices)
    assert devices.shares_held(DRAINED, pod("c")) == 1
    assert devices.shares_held(DRAINED, pod("c", started=None)) == 0
    assert devices.shares_held(SHARED, pod("a")) == 0


@pytest.mark.parametrize(
    ("status", "bound", "age", "expected"),
    [
        (NEW, pod("b", started=None), 0, 0),
        (NEW, pod("d"), 0, 0),
        (NEW, pod("unseen"), 1000, 1),
        (OLD, pod("c"), 1, 0),
        (OLD, pod("c", started=None), 1000, 1),
        (OLD, pod("c", 2), 1, 2),
        (OLD, pod("unseen"), UNNAMED_SECONDS - 1, 1),
        (OLD, pod("unseen"), UNNAMED_SECONDS, 0),
        (OLD, pod("a", 3, resource=SHARE), 2, 3),
        (OLD, pod("a", 3, resource=SHARE), 3, 0),
        (OLD, pod("a", 4, resource=SHARE), UNNAMED_SECONDS - 1, 1),
        (OLD, pod("a", 4, resource=SHARE), UNNAMED_SECONDS, 0),
    ],
)
def test_how_much_is_unaccounted_for(status, bound, age, expected):
    devices = devices_of(node(encode_status(status)), [bound])
    resource = SLICE if bound.slices else SHARE
    assert devices.unaccounted(resource, [bound], 3600 + age).amount == expected
