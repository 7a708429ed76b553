"""What is made of a node on which no agent has reported."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest

from reslice.model.annotations import encode_labelled
from reslice.model.buildable import buildable
from reslice.model.estimates import estimate
from reslice.model.families import family_of
from reslice.model.nodes import parse_node
from reslice.model.pods import parse_pod
from reslice.model.profiles import resource_of
from tests.cli.saved import H100, node, pod
from tests.support import builders

CAPTURES = Path(__file__).parents[1] / "sandbox/captures"
WHOLE = "nvidia.com/gpu"


def estimated(raw, *limits):
    pods = [parse_pod(pod(f"p{n}", limits=one, nodeName="n")) for n, one in enumerate(limits)]
    return estimate(parse_node(raw), pods)


def layouts(found):
    return [encode_labelled(states) for states in found.node.status.states.values()]


def tally(found):
    gpus = found.node.status.states.values()
    return [Counter(f"{i.profile} {state}" for i, state in gpu.items()) for gpu in gpus]


def captured(name):
    return json.loads((CAPTURES / f"labels-{name}-a100.json").read_text())["labels"]


def test_what_an_agent_has_reported_is_left_alone():
    reported = parse_node(builders.node("n", "1g.10gb@0"))

    assert estimate(reported, []) == (reported, False, None)


def test_annotated_layouts_are_no_estimate_and_outrank_allocatable():
    found = estimated(node("n", "3g.40gb@4=used", "", allocatable={WHOLE: 2}))

    assert not found.estimated
    assert layouts(found) == ["3g.40gb@4=used", ""]
    assert [gpu.grid for gpu in found.node.status.gpus] == [family_of(H100).grid] * 2


def test_a_node_with_nothing_but_labels_has_empty_gpus_in_mig_mode():
    found = estimated(node("n", count=2))

    assert (found.estimated, layouts(found)) == (True, ["", ""])


def test_the_mig_managers_label_tells_that_gpus_are_whole():
    raw = node("n", count=1, labels={"nvidia.com/mig.config": "all-disabled"})

    assert layouts(estimated(raw)) == ["whole=free"]


def test_under_the_mixed_strategy_the_gpus_that_are_not_whole_share_the_slices():
    offered = {WHOLE: 2, "nvidia.com/mig-3g.40gb": 2, "nvidia.com/mig-7g.80gb": 0}

    found = estimated(node("n", count=4, allocatable=offered), {WHOLE: 1})

    assert layouts(found) == ["3g.40gb@4=free", "3g.40gb@4=free", "whole=used", "whole=free"]
    assert list(found.node.status.holders[2].values()) == ["default/p0"]


def test_pods_are_taken_to_lie_spread_over_the_gpus():
    raw = node("n", count=2, allocatable={"nvidia.com/mig-1g.10gb": 14})

    found = estimated(raw, {"nvidia.com/mig-1g.10gb": 2})

    assert tally(found) == [{"1g.10gb used": 1, "1g.10gb free": 6}] * 2


def test_real_mixed_labels_stand_in_for_allocatable():
    found = estimated(node("n", count=2, labels=captured("mixed")))

    assert tally(found) == [{"1g.5gb free": 2, "2g.10gb free": 1}] * 2


def test_under_the_single_strategy_count_and_gpu_requests_mean_slices():
    product = "A100-SXM4-40GB-MIG-1g.5gb"
    raw = node("n", product=product, count=14, labels=captured("single"), allocatable={WHOLE: 14})

    found = estimated(raw, {WHOLE: 1})

    assert tally(found) == [{"1g.5gb used": 1, "1g.5gb free": 6}, {"1g.5gb free": 7}]
    assert found.node.status.gpus[0].model == "A100-SXM4-40GB"


@pytest.mark.parametrize(("suffix", "resource"), [("-SHARED", WHOLE), ("", f"{WHOLE}.shared")])
def test_time_slices_are_not_taken_for_gpus(suffix, resource):
    labels = {"nvidia.com/gpu.replicas": "4"}
    raw = node("n", product=H100 + suffix, count=2, labels=labels, allocatable={resource: 8})

    assert layouts(estimated(raw, {resource: 1})) == ["whole=used", "whole=free"]


def test_a_bound_pod_holds_a_slice_that_allocatable_has_lost():
    found = estimated(node("n", count=1), {"nvidia.com/mig-3g.40gb": 1})

    assert layouts(found) == ["3g.40gb@4=used"]


@pytest.mark.parametrize("model", [builders.H100, builders.A30, builders.RTX])
def test_the_counts_of_any_real_node_are_laid_out_again(model):
    grid, chance = family_of(model).grid, random.Random(1)
    for _ in range(100):
        gpus = chance.choices(list(buildable(grid)), k=chance.randint(1, 8))
        counts = Counter(resource_of(profile) for gpu in gpus for profile in gpu)

        status = estimated(
            node("n", product=model, count=len(gpus), allocatable=counts)
        ).node.status

        assert len(status.states) == len(gpus), (counts, status.error)
        assert not any(map(grid.flaw, status.states.values()))
        assert Counter(i.resource for gpu in status.states.values() for i in gpu) == counts


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (node("n", "", product="H100-80GB-HBM"), "the nearest known model is NVIDIA H100 80GB"),
        (node("n", product=f"{H100}-MIG-INVALID"), "names no profile: 'INVALID'"),
        (node("n", count="many"), "is 'many', not a count"),
        (node("n", count=100_000), "a node has at most 64"),
        (node("n"), "no label nvidia.com/gpu.count"),
        (node("n", count=1, allocatable={"nvidia.com/mig-7g.80gb": 2}), "do not fit on 1"),
        (node("n", count=1, allocatable={"nvidia.com/mig-1g.10gb": "1E"}), "do not fit on 1"),
    ],
)
def test_a_node_that_makes_no_sense_is_not_planned_on_and_says_why(raw, cause):
    status = estimated(raw).node.status

    assert not status.gpus
    assert cause in status.error


def test_a_model_without_mig_is_doubted_only_if_no_label_says_so():
    labelled = node("n", product="Tesla-T4", count=1, labels={"nvidia.com/mig.capable": "false"})

    assert estimated(labelled).warning is None
    assert estimated(labelled).node.status.gpus[0].grid is None
    assert "'Tesla-T4'" in estimated(node("n", product="Tesla-T4", count=1)).warning
