from collections import Counter

import pytest

from reslice.planning.replay.fleet import fleet_of, static_layouts


@pytest.mark.parametrize(
    ("typed", "largest"),
    [
        ("H100-80GB", "7g.80gb"),
        ("h100 sxm", "7g.80gb"),
        ("NVIDIA-H100-80GB-HBM3", "7g.80gb"),
        ("H100_NVL", "7g.94gb"),
        ("a100-40gb", "7g.40gb"),
        ("A30", "4g.24gb"),
        ("RTX PRO 6000", "4g.96gb"),
    ],
)
def test_a_model_may_be_named_in_full_or_in_short(typed, largest):
    assert largest in fleet_of(1, 1, typed).grid.by_name


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("A100", "different profiles; choose from A100-40GB, A100-80GB"),
        ("H100", "H100-NVL-94GB"),
        ("H10-80GB", "no GPU model is called 'H10-80GB'; try .*H100-80GB"),
        ("80GB", "no GPU model"),
        ("", "no GPU model .*A30"),
        ("RTX PRO 5000", "profiles of the RTX-PRO-5000-Blackwell are not known"),
    ],
)
def test_a_doubtful_model_is_refused_with_names_to_choose_from(typed, complaint):
    with pytest.raises(ValueError, match=complaint):
        fleet_of(1, 1, typed)


def counts(*texts, gpus=1):
    layouts = static_layouts(texts, fleet_of(1, gpus, "H100-80GB"))
    return [Counter(instance.profile for instance in layout) for layout in layouts]


@pytest.mark.parametrize(
    "text",
    [
        "3g.40gb,2g.20gb,1g.10gb,1g.10gb",
        "1g.10gb:2, 2g.20gb, 3g.40gb,",
        "2x1g.10gb,2g.20gb=1,nvidia.com/mig-3G.40GB",
        "{1g.10gb: 2, 2g.20gb: 1, 3g.40gb: 1}",
    ],
)
def test_a_layout_is_a_list_of_profiles_or_of_counts(text):
    assert counts(text) == [{"3g.40gb": 1, "2g.20gb": 1, "1g.10gb": 2}]


def test_layouts_go_to_a_nodes_gpus_in_turn():
    assert counts("7g.80gb", "1g.10gb:7", gpus=3) == [
        {"7g.80gb": 1},
        {"1g.10gb": 7},
        {"7g.80gb": 1},
    ]


@pytest.mark.parametrize(
    ("texts", "complaint"),
    [
        (["4g.40gb:2"], "does not fit on one H100-80GB"),
        (["999x1g.10gb:999"], "does not fit"),
        (["3g.20gb"], "no profile '3g.20gb'; did you mean"),
        ([" , "], "names no slice"),
        (["7g.80gb", "7g.80gb"], "2 layouts are named, but a node has only 1 GPU"),
    ],
)
def test_a_layout_that_cannot_be_built_is_refused(texts, complaint):
    with pytest.raises(ValueError, match=complaint):
        counts(*texts)
