import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reslice.model.annotations import (
    Management,
    Spec,
    Status,
    decode_spec,
    decode_status,
    encode_spec,
    encode_status,
    is_tampered,
    spec_patch,
    status_patch,
)
from reslice.model.families import families
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Grid, Instance, Slice
from reslice.model.profiles import Profile
from reslice.model.reservations import (
    Cooldown,
    EvictionFor,
    HoldFor,
    ModeSwitch,
    Phase,
    Reservation,
)

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
SMALL, LARGE = Instance("1g.10gb+me", 0), Instance("3g.40gb", 4)
GRID = Grid((Profile("3g.40gb", 4, (0, 4), 2, 40192),))


def prefixed(annotations):
    return {f"reslice.dev/{key}": value for key, value in annotations.items()}


# Running clusters hold these texts, and two releases read them during an upgrade.
SPEC = Spec(
    plan="1800000000-7",
    layouts={0: frozenset({LARGE, SMALL}), 1: frozenset(), 10: frozenset({WHOLE})},
    management=Management(name="default", mig_mode="Keep"),
    reservations=(
        Reservation("ns/p", "u1", (Slice(0, LARGE),), 1800000020),
        Reservation("ns/q", "u2", (Slice(1, LARGE),), 1800001800, Phase.HELD),
    ),
    drains={0: frozenset({SMALL})},
)
STORED_SPEC = prefixed(
    {
        "spec-plan": "1800000000-7",
        "spec-gpu-0": "1g.10gb+me@0,3g.40gb@4",
        "spec-gpu-1": "",
        "spec-gpu-10": "whole",
        "spec-policy": '{"name":"default","migMode":"Keep"}',
        "spec-reservations": '[{"pod":"ns/p","uid":"u1","slices":["0:3g.40gb@4"],'
        '"until":1800000020},{"pod":"ns/q","uid":"u2","slices":["1:3g.40gb@4"],'
        '"until":1800001800,"held":true}]',
        "spec-drain-0": "1g.10gb+me@0",
    }
)
STATUS = Status(
    plan="1800000000-6",
    gpus=(Gpu(0, "GPU-a", "H", 81559, GRID), Gpu(1, "GPU-b", "L4", 23034, None)),
    states={0: {LARGE: "free", SMALL: "used"}, 1: {WHOLE: "free"}, 2: {}},
    holders={0: {SMALL: "ns/name"}},
    gpu_errors={2: "in use"},
    error="no kubelet",
    other_plugin="socket nvidia-gpu.sock",
    placeholder_refusal="exceeded quota",
)
STORED_STATUS = prefixed(
    {
        "status-plan": "1800000000-6",
        "status-gpu-0": "1g.10gb+me@0=used,3g.40gb@4=free",
        "status-gpu-1": "whole=free",
        "status-gpu-2": "",
        "status-holders-0": "1g.10gb+me@0=ns/name",
        "status-seal": "0d72e656",
        "status-error-2": "in use",
        "status-error": "no kubelet",
        "status-other-plugin": "socket nvidia-gpu.sock",
        "status-placeholder": "exceeded quota",
        "hardware": '{"version":1,"gpus":['
        '{"index":0,"uuid":"GPU-a","model":"H","memoryMib":81559,"grid":0},'
        '{"index":1,"uuid":"GPU-b","model":"L4","memoryMib":23034,"grid":null}],'
        '"grids":[[{"name":"3g.40gb","size":4,"starts":[0,4],"limit":2,"memoryMib":40192}]]}',
    }
)
STORED = STORED_SPEC | STORED_STATUS


def test_a_spec_keeps_its_stored_form():
    assert (encode_spec(SPEC), decode_spec(STORED)) == (STORED_SPEC, SPEC)


def test_a_status_keeps_its_stored_form():
    assert (encode_status(STATUS), decode_status(STORED)) == (STORED_STATUS, STATUS)


def test_an_edit_of_what_the_agent_says_of_the_gpus_breaks_the_seal():
    assert not is_tampered(STORED)
    assert is_tampered(STORED | prefixed({"status-gpu-2": "3g.40gb@0=free"}))
    assert not is_tampered(prefixed({"status-gpu-0": "3g.40gb@0=free"}))


def test_fields_that_a_later_release_adds_are_ignored():
    later = {key: value.replace('{"', '{"later":1,"') for key, value in STORED.items()}
    assert (decode_spec(later), decode_status(later)) == (SPEC, STATUS)


def test_spaces_order_and_a_trailing_comma_do_not_matter():
    typed = decode_spec(prefixed({"spec-gpu-0": " 3g.40gb@4 , 1g.10gb+me@0,\n"}))
    assert typed.layouts == {0: {SMALL, LARGE}}


def test_each_writer_patches_only_its_own_keys_and_only_what_differs():
    current = STORED | prefixed({"spec-later": "x", "status-later": "x"})
    assert spec_patch(current, SPEC) == status_patch(current, STATUS) == {}
    assert spec_patch(current, Spec()) == dict.fromkeys(STORED_SPEC)
    assert status_patch(current, Status()) == dict.fromkeys(STORED_STATUS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("3g.40gb", "'3g.40gb' is not an instance such as 3g.40gb@4"),
        ("3g.40gb@-1", "'3g.40gb@-1' is not an instance"),
        ("3g@4", "'3g' is not a profile name"),
        ("3g.40gb@4,3g.40gb@4", "an instance is listed twice"),
        ("whole,3g.40gb@4", "a whole GPU has no other instances"),
        (",", "',' is not a list"),
    ],
)
def test_a_garbled_layout_is_reported_and_never_taken_for_an_empty_one(text, cause):
    spec = decode_spec(prefixed({"spec-gpu-0": text, "spec-gpu-1": ""}))
    assert spec.layouts == {1: frozenset()}
    assert spec.garbled[0].startswith(f"annotation reslice.dev/spec-gpu-0 is garbled: {cause}")


grids = st.sampled_from([family.grid for family in families()])
instances = st.sampled_from(sorted({i for family in families() for i in family.grid.masks}))
layouts = st.frozensets(instances, max_size=7) | st.just(frozenset({WHOLE}))
indices = st.integers(0, 63)
words = st.text("abz019-./", min_size=1, max_size=12)
labelled = layouts.flatmap(
    lambda layout: st.fixed_dictionaries(dict.fromkeys(sorted(layout), words))
)
slices = st.lists(st.builds(Slice, indices, instances), min_size=1, max_size=3).map(tuple)
times = st.integers(0, 2**33)
reservations = st.one_of(
    st.builds(Reservation, words, words, slices, times, st.just(phase), st.booleans(), victims)
    for phase, victims in [
        (Phase.PLACED, st.just(())),
        (Phase.HELD, st.just(())),
        (Phase.EVICTING, st.lists(words, min_size=1, max_size=2).map(tuple)),
    ]
)
cooldowns = st.one_of(
    st.builds(Cooldown, st.builds(ModeSwitch, indices), times, st.integers(0, 9), words),
    st.builds(Cooldown, st.builds(HoldFor, words, words), times, st.just(0), st.just("")),
    st.builds(Cooldown, st.builds(EvictionFor, words), times, st.integers(0, 1), st.just("")),
)
gpus = st.builds(Gpu, indices, words, words, st.integers(0, 2**20), st.none() | grids)


@seeded
@given(
    st.builds(
        Spec,
        plan=st.none() | words,
        layouts=st.dictionaries(indices, layouts, max_size=3),
        management=st.none() | st.builds(Management, name=words, mig_mode=words),
        reservations=st.lists(reservations, max_size=3).map(tuple),
        garbled=st.just({}),
        cooldowns=st.lists(cooldowns, max_size=3).map(tuple),
    )
)
def test_a_spec_round_trips(spec):
    assert decode_spec(encode_spec(spec)) == spec


def test_each_released_form_of_a_reservation_is_read_and_written_back_unchanged():
    stored = (
        '[{"pod":"","uid":"eviction:u3","slices":[],"until":60,"failures":1},'
        '{"pod":"","uid":"mode:2","slices":[],"until":240,"failures":3,"cause":"busy"},'
        '{"pod":"a/1","uid":"u1","slices":["0:1g.10gb@6"],"until":20,"assigned":true},'
        '{"pod":"a/2","uid":"u2","slices":["1:1g.10gb@6"],"until":1800,"held":true},'
        '{"pod":"a/3","uid":"u3","slices":["2:whole"],"until":60,"held":true,"victims":["v"]},'
        '{"pod":"a/4","uid":"u4","slices":[],"until":600,"held":true}]'
    )
    annotations = {"reslice.dev/spec-reservations": stored}

    spec = decode_spec(annotations)

    assert [(r.uid, r.phase, r.assigned, r.victims) for r in spec.reservations] == [
        ("u1", Phase.PLACED, True, ()),
        ("u2", Phase.HELD, False, ()),
        ("u3", Phase.EVICTING, False, ("v",)),
    ]
    assert spec.cooldowns == (
        Cooldown(EvictionFor("u3"), 60, 1),
        Cooldown(ModeSwitch(2), 240, 3, "busy"),
        Cooldown(HoldFor("a/4", "u4"), 600),
    )
    assert encode_spec(spec) == annotations


@seeded
@given(
    st.builds(
        Status,
        plan=st.none() | words,
        gpus=st.lists(gpus, max_size=3, unique_by=lambda gpu: gpu.index).map(tuple),
        states=st.dictionaries(indices, labelled, max_size=2),
        holders=st.dictionaries(indices, labelled.filter(bool), max_size=2),
        gpu_errors=st.dictionaries(indices, words, max_size=2),
        error=st.none() | words,
        other_plugin=st.none() | words,
    )
)
def test_a_status_round_trips(status):
    assert decode_status(encode_status(status)) == status


@settings(seeded, max_examples=300)
@given(
    st.sampled_from(sorted(STORED)),
    st.integers(0, 250),
    st.integers(0, 3) | st.just(1000),
    st.text() | st.sampled_from(["9" * 5000, "[" * 5000, "-1", "\x1b[2J", "@", "=", ",", "²"]),
)
def test_no_damage_makes_decoding_raise_or_report_unprintable_text(key, at, length, insert):
    text = STORED[key]
    at %= len(text) + 1
    damaged = STORED | {key: text[:at] + insert + text[at + length :]}
    spec, status = decode_spec(damaged), decode_status(damaged)
    for message in (*spec.garbled.values(), *status.gpu_errors.values(), status.error or ""):
        assert message.isprintable()
        assert len(message) < 1000
