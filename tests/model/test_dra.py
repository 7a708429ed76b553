"""A GPU as ResourceSlices, and the selectors that choose among its devices."""

import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reslice.model.dra.classes import nvidia_classes, profile_class
from reslice.model.dra.descriptions import Description, DraStatus, decode_dra, encode_dra
from reslice.model.dra.devices import device_name, device_of, locate, pool_name
from reslice.model.dra.selectors import SelectorError, selects
from reslice.model.dra.slices import counters_of, slice_specs
from reslice.model.families import families, family_of
from reslice.model.hardware import Gpu
from reslice.model.layouts import WHOLE, Instance, Slice, in_order
from tests.support.builders import H100
from tests.support.claims import OWN
from tests.support.dra_worlds import HOPPER

GRIDS = list(dict.fromkeys(family.grid for family in families()))
GPU = Gpu(3, "GPU-3", H100, 81920, family_of(H100).grid)
DESCRIPTION = Description(HOPPER, "0000:3b:00.0", "pci0000:3a")
MEMORY = "device.capacity['gpu.nvidia.com'].memory"
DNS_LABEL = re.compile("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


def counters_admit(grid, instances):
    totals, consumed = counters_of(grid)
    used = sum((Counter(consumed[instance]) for instance in instances), Counter())
    return all(amount <= totals[name] for name, amount in used.items())


@given(st.data())
def test_the_counters_admit_just_the_layouts_that_the_hardware_can_build(data):
    grid = data.draw(st.sampled_from(GRIDS))
    layout = set()
    # A layout is grown, since few random sets of placements are anywhere near buildable.
    for instance in data.draw(st.permutations(in_order(grid.masks))):
        is_buildable = grid.flaw(layout | {instance}) is None
        assert counters_admit(grid, layout | {instance}) == is_buildable
        layout |= {instance} if is_buildable else set()


@pytest.mark.parametrize("grid", GRIDS)
def test_a_whole_gpu_excludes_every_slice(grid):
    assert counters_admit(grid, [WHOLE])
    assert not any(counters_admit(grid, [WHOLE, instance]) for instance in grid.masks)


@pytest.mark.parametrize("grid", GRIDS)
def test_a_devices_name_says_where_it_is(grid):
    for place in (Slice(12, instance) for instance in (WHOLE, *grid.masks)):
        assert DNS_LABEL.fullmatch(device_name(place))
        assert locate(pool_name("a.b", 12), device_name(place)) == ("a.b", place)
        assert locate("a.b", device_name(place)) is None


@pytest.mark.parametrize("grid", [*GRIDS, None])
@pytest.mark.parametrize("is_split", [False, True], ids=["1.34", "1.35"])
def test_the_slices_keep_to_the_api_servers_rules(grid, is_split):
    """The rules and limits are those of resource/v1/types.go in kubernetes/api."""
    gpu = Gpu(3, "GPU-3", H100, 81920, grid)
    everything = {WHOLE, *(grid.masks if grid else ())}
    specs = slice_specs("n1", gpu, DESCRIPTION, everything, is_split=is_split)

    assert {spec["pool"]["resourceSliceCount"] for spec in specs} == {len(specs)}
    names = [device["name"] for spec in specs for device in spec.get("devices", ())]
    assert len(set(names)) == len(names) == len(everything)
    for spec in specs:
        devices, own = spec.get("devices", ()), spec.get("sharedCounters", ())
        assert not (is_split and devices and own)
        assert len(devices) <= (64 if is_split else 128)
        assert sum(len(it["counters"]) for it in own) <= 32
        sets = [it for each in specs for it in each.get("sharedCounters", ())] if is_split else own
        known = {(it["name"], name) for it in sets for name in it["counters"]}
        used = [
            (it["counterSet"], name)
            for device in devices
            for it in device.get("consumesCounters", ())
            for name in it["counters"]
        ]
        assert known.issuperset(used)
        assert all(DNS_LABEL.fullmatch(name) for pair in known for name in pair)
        assert len(used) <= 1024
        assert all(len(it["attributes"]) + len(it.get("capacity", ())) <= 32 for it in devices)


def test_only_an_open_device_is_of_a_type_that_a_class_selects():
    (spec,) = slice_specs("n1", GPU, DESCRIPTION, {Instance("3g.40gb", 4)}, is_split=False)
    types = {it["name"]: it["attributes"]["type"]["string"] for it in spec["devices"]}
    assert types.pop("gpu-3-mig-3g40gb-4") == "mig"
    assert set(types.values()) == {"closed"}


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ("whole", [True, False, False]),
        ("1g.10gb", [False, True, True]),
        ("2g.20gb", [False, True, False]),
    ],
)
def test_each_class_selects_its_own_devices(profile, expected):
    classes = [*nvidia_classes(), profile_class("1g.10gb")]
    expressions = [it["spec"]["selectors"][0]["cel"]["expression"] for it in classes]
    device = device_of(GPU, DESCRIPTION, profile)
    assert [selects([it], device) for it in expressions] == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (f"{OWN}.productName.lowerAscii().matches('^.*h100.*$')", True),
        (f"{OWN}.profile in ['1g.10gb', '2g.20gb']", False),
        (f"{MEMORY}.isGreaterThan(quantity('32Gi'))", True),
        (f"{MEMORY}.compareTo(quantity('50G')) >= 0", False),
        (f"{OWN}.cudaComputeCapability.major() == 9", True),
        (f"{OWN}.driverVersion.isLessThan(semver('580.100.0'))", True),
        (f"cel.bind(g, {OWN}, g.architecture == 'Hopper')", True),
        ("device.attributes['resource.kubernetes.io'].pcieRoot == 'pci0000:3a'", True),
        ("has(device.attributes['other.example.com'].colour)", False),
        (f"{OWN}.?colour.orValue('') == 'red'", False),
    ],
)
def test_selectors_use_what_kubernetes_gives_them(expression, expected):
    assert selects([expression], device_of(GPU, DESCRIPTION, "3g.40gb")) is expected


@pytest.mark.parametrize("expression", [f"{OWN}.colour == 'red'", "1 +", "7", "true || " * 2000])
def test_a_selector_that_cannot_be_evaluated_is_an_error_unless_an_earlier_one_is_false(expression):
    device = device_of(GPU, DESCRIPTION, "3g.40gb")
    assert not selects(["false", expression], device)
    with pytest.raises(SelectorError):
        selects(["true", expression], device)


def test_the_agents_report_is_read_as_it_was_written():
    status = DraStatus({0: DESCRIPTION, 1: Description(), 2: DESCRIPTION}, True, True, {"u": "why"})
    assert decode_dra(encode_dra(status)) == status


@pytest.mark.parametrize("text", ["", "[]", '{"gpus":{"0":{"board":1}}}', '{"gpus":{"x":{}}}'])
def test_a_garbled_report_is_refused(text):
    with pytest.raises(ValueError, match=r"\w"):
        decode_dra(text)
