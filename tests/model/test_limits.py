import json

import pytest

from reslice.model.annotations import (
    decode_spec,
    decode_status,
    encode_spec,
    encode_status,
    is_tampered,
    spec_patch,
)
from reslice.model.families import families
from reslice.model.hardware import MAX_GPUS, Gpu, decode_hardware, encode_hardware
from reslice.model.names import NOMINATION_ANNOTATION
from reslice.model.pods import Nomination, parse_pod
from tests.support.fullest import fullest_spec, fullest_status

NODE_LIMIT = 256 << 10
FIRE = "\N{FIRE}"


def size(annotations):
    return sum(len(key.encode()) + len(value.encode()) for key, value in annotations.items())


def test_sixteen_full_gpus_with_the_longest_names_fit_with_nothing_left_out():
    status, spec = fullest_status(16), fullest_spec(16)
    stored = encode_status(status) | encode_spec(spec)

    assert size(stored) < NODE_LIMIT - (96 << 10)
    assert (decode_status(stored), decode_spec(stored)) == (status, spec)
    assert len(spec.reservations) == 16 * 7


@pytest.mark.parametrize(
    ("gpus", "error_length", "holders", "faults_per_gpu"),
    [(16, 400, True, 8), (20, 83, True, 8), (32, 83, False, 8), (MAX_GPUS, 83, False, 1)],
)
def test_a_status_that_is_too_large_sheds_long_errors_then_holders_then_faults_of_slices(
    gpus, error_length, holders, faults_per_gpu
):
    status = fullest_status(gpus, letter=FIRE)

    stored = encode_status(status)

    read = decode_status(stored)
    assert size(stored) <= 112 << 10
    assert (read.plan, read.gpus, read.states) == (status.plan, status.gpus, status.states)
    assert not is_tampered(stored)
    assert [len(error) for error in read.gpu_errors.values()] == [error_length] * gpus
    assert (bool(read.holders), len(read.faults)) == (holders, faults_per_gpu * gpus)
    assert {fault.gpu for fault in read.faults if fault.instance is None} == set(range(gpus))


def test_cooldowns_go_first_and_what_stays_is_not_written_again():
    spec = fullest_spec(16, resting=1000)

    stored = encode_spec(spec)

    assert 56 << 10 < len(stored["reslice.dev/spec-reservations"]) <= 64 << 10
    assert fullest_spec(16).reservations == spec.reservations
    assert 0 < len(spec.cooldowns) < 1000
    assert decode_spec(stored) == spec


def test_the_largest_node_stays_under_the_limit():
    status, spec = fullest_status(MAX_GPUS, FIRE), fullest_spec(MAX_GPUS, resting=1000)

    assert size(encode_status(status) | encode_spec(spec)) < NODE_LIMIT - (56 << 10)


def complaints(key, text):
    stored = {f"reslice.dev/{key}": text}
    status, spec = decode_status(stored), decode_spec(stored)
    return [*spec.garbled.values(), *status.gpu_errors.values(), *filter(None, [status.error])]


@pytest.mark.parametrize(
    ("key", "text", "limit"),
    [
        ("spec-gpu-0", "3g.40gb@4", 2048),
        ("status-gpu-0", "3g.40gb@4=free", 2048),
        ("hardware", '{"version":1,"gpus":[],"grids":[]}', 114688),
    ],
)
def test_an_oversized_annotation_is_refused_unread(key, text, limit):
    assert complaints(key, text.ljust(limit)) == []
    assert complaints(key, text.ljust(limit + 1)) == [
        f"annotation reslice.dev/{key} is garbled: it has over {limit} characters"
    ]


def test_a_huge_plan_id_is_cut_so_that_the_agent_can_echo_it_and_the_planner_tidies_it():
    stored = {"reslice.dev/spec-plan": "\x1b" + "9" * 200_000}

    spec = decode_spec(stored)

    assert spec.plan == " " + "9" * 63 + "..."
    assert decode_status({"reslice.dev/status-plan": spec.plan}).plan == spec.plan
    assert spec.untidy
    assert not decode_spec(spec_patch(stored, spec)).untidy


def hardware(gpu=(), grids=1, **profile):
    profile = {"name": "1g.10gb", "size": 1, "starts": [0], "limit": 1} | profile
    gpu = {"index": 0, "uuid": "u", "model": "m", "memoryMib": 1, "grid": 0} | dict(gpu)
    return json.dumps({"version": 1, "gpus": [gpu], "grids": [[profile]] * grids})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (hardware(starts=list(range(11))), "a GPU can be divided in over 2000 ways"),
        (hardware(starts=list(range(32)), size=3), "a GPU can be divided in over 2000 ways"),
        (hardware(limit=10**400), "grids.0.0.limit"),
        (hardware({"memoryMib": 10**400}), "gpus.0.memoryMib"),
        (hardware(grids=65), "at most 64 items"),
        ('{"later":' + "[" * 50_000, "recursion limit"),
    ],
    ids=["many instances", "many placements", "limit", "memory", "grids", "nesting"],
)
def test_hardware_that_no_gpu_has_is_refused(text, cause):
    (complaint,) = complaints("hardware", text)
    assert cause in complaint


def test_the_hardware_of_every_known_family_is_accepted():
    gpus = tuple(Gpu(i, "u", "m", 1, family.grid) for i, family in enumerate(families()))
    assert decode_hardware(encode_hardware(gpus)) == gpus


@pytest.mark.parametrize(
    ("note", "expected"),
    [
        ({"node": "n" * 253, "times": 3}, Nomination(node="n" * 253, times=3)),
        ({"node": "n" * 100_000}, Nomination()),
        ({"times": 10**1000}, Nomination()),
        ({"times": -(10**9)}, Nomination()),
    ],
)
def test_a_pods_nomination_note_counts_only_if_the_planner_could_have_written_it(note, expected):
    metadata = {"name": "p", "annotations": {NOMINATION_ANNOTATION: json.dumps(note)}}
    assert parse_pod({"metadata": metadata, "spec": {}}).nomination == expected
