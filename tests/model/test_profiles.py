import pytest

from reslice.model.families import families, family_of
from reslice.model.layouts import WHOLE, Instance
from reslice.model.profiles import checked_profile, profile_name, profile_of, resource_of, variant
from tests.planning import oracle
from tests.support.builders import A30, H100, RTX

CARVABLE = [family for family in families() if family.profiles]


@pytest.mark.parametrize(
    ("profile", "resource"),
    [
        ("7g.80gb", "nvidia.com/mig-7g.80gb"),
        ("1g.10gb+me", "nvidia.com/mig-1g.10gb.me"),
        ("1g.24gb+me.all", "nvidia.com/mig-1g.24gb.me.all"),
        ("1g.24gb-me", "nvidia.com/mig-1g.24gb-me"),
        ("1g.24gb+gfx", "nvidia.com/mig-1g.24gb.gfx"),
    ],
)
def test_resources_are_named_as_by_nvidias_plugin(profile, resource):
    assert (resource_of(profile), profile_of(resource)) == (resource, profile)


def test_a_whole_gpu_is_no_profile():
    assert (WHOLE.resource, profile_of("nvidia.com/gpu")) == ("nvidia.com/gpu", None)


@pytest.mark.parametrize("name", ["", "1g", "0g.5gb", "1c.3g.20gb", "1g.5gb+", "1g.5gb\n", "whole"])
def test_what_is_no_profile_name_is_refused(name):
    with pytest.raises(ValueError, match="is not a profile name"):
        checked_profile(name)


@pytest.mark.parametrize(
    ("slices", "memory", "board", "name"),
    [
        (7, 80640, 81920, "7g.80gb"),
        (1, 4864, 40536, "1g.5gb"),
        (1, 11008, 95830, "1g.12gb"),
        (3, 71168, 143771, "3g.71gb"),
        (1, 20992, 183359, "1g.23gb"),
    ],
)
def test_a_name_is_a_share_of_the_board_with_halves_rounded_up(slices, memory, board, name):
    assert profile_name(slices, memory, board) == name


@pytest.mark.parametrize("family", CARVABLE, ids=lambda family: family.family)
def test_a_familys_profiles_are_named_by_the_formula_and_survive_as_resources(family):
    for profile in family.profiles:
        name = checked_profile(profile.name)
        assert profile_of(resource_of(name)) == name
        if profile.memory_mib:
            sizes = profile.memory_mib, family.memory_mib
            assert profile_name(int(name[0]), *sizes, variant(name)) == name


def test_each_model_belongs_to_one_family_however_it_is_spelt():
    for family in families():
        for model in family.models:
            for spelling in (model, model.replace(" ", "-"), model.lower().removeprefix("nvidia")):
                assert family_of(spelling) is family
    assert family_of("NVIDIA L4") is None


@pytest.mark.parametrize(("model", "width"), [(A30, 4), (H100, 8), (RTX, 12)])
def test_a_grid_builds_exactly_what_brute_force_does(model, width):
    grid = family_of(model).grid
    assert grid.width == width
    for layout in oracle.every_layout(model):
        instances = {Instance(*instance) for instance in layout}
        for extra in grid.masks.keys() - instances:
            builds = oracle.buildable(model, layout | {extra})
            assert (grid.flaw(instances | {extra}) is None) == builds


@pytest.mark.parametrize(
    ("model", "layout", "flaw"),
    [
        (H100, "4g.40gb@0 3g.40gb@4", None),
        (H100, "2g.20gb@0 2g.20gb@2 2g.20gb@4 1g.20gb@6", None),
        (H100, "1g.5gb@0", "this GPU has no profile 1g.5gb"),
        (H100, "2g.20gb@6", "2g.20gb@6 is no placement: 2g.20gb starts at 0, 2, 4"),
        (H100, "3g.40gb@0 1g.10gb@3", "1g.10gb@3 overlaps another instance"),
        (H100, "1g.10gb+me@0 1g.10gb+me@1", "a GPU holds at most 1 of 1g.10gb+me"),
        (A30, "1g.6gb+me@0 2g.12gb+me@2", "only one instance per GPU can have the media engines"),
        (RTX, "1g.24gb+me.all@0 2g.48gb-me@6", None),
        (
            RTX,
            "1g.24gb+me.all@0 1g.24gb@3",
            "a +me.all instance shares its GPU only with -me instances",
        ),
    ],
)
def test_a_layout_that_cannot_be_built_is_told_why(model, layout, flaw):
    assert family_of(model).grid.flaw(set(map(Instance.parse, layout.split()))) == flaw
