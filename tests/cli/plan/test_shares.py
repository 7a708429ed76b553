"""`reslice plan` for SharingPolicies, on nodes without the agent's `hardware` annotation."""

import pytest

from tests.cli.saved import H100, as_json, node, pod, policy, save, sharing

GPU = "nvidia.com/gpu"
SHARED = "nvidia.com/gpu.shared"
MEMORY = "nvidia.com/gpu.memory"


@pytest.fixture
def planned(tmp_path):
    return lambda *objects: as_json("plan", "-f", save(tmp_path, policy(), *objects))


def asking(name, count=1, resource=SHARED, **spec):
    return pod(name, limits={resource: count}, **spec)


def gpus(plan):
    return [piece["gpu"] for placed in plan["placements"] for piece in placed["slices"]]


@pytest.mark.parametrize(
    ("product", "label", "most"),
    [(H100, None, 79), (H100, "lots", 79), (H100, "40536", 39), ("NVIDIA-L4", "23034", 22)],
)
def test_memory_comes_from_the_label_or_else_from_the_model(planned, product, label, most):
    gpu = node("n1", "whole=free", product=product, labels=label and {MEMORY: label})

    plan = planned(gpu, sharing(shareMiB=1024), asking("a", most), asking("b", most + 1))

    assert gpus(plan) == [0]
    assert f"at most {most} shares" in plan["waiting"][0]["message"]


def test_unknown_memory_is_not_called_none(planned):
    plan = planned(node("n1", "whole=free", product="NVIDIA-L4"), sharing(shareMiB=1024))

    assert plan["warnings"] == [
        "SharingPolicy shared: Refused on n1: the memory of GPU 0 is unknown."
    ]


@pytest.mark.parametrize(
    "gpu",
    [
        node("n1", "whole=used"),
        node("n1", "whole=used", notes={"status-holders-0": "whole=default/r0"}),
        node("n1", count=1, allocatable={SHARED: "4"}, labels={f"{GPU}.replicas": "4"}),
    ],
)
def test_a_gpu_with_sharing_pods_has_the_rest_of_its_shares_free(planned, gpu):
    bound = [asking(f"r{number}", nodeName="n1") for number in range(2)]

    plan = planned(gpu, sharing(replicas=4), *bound, *map(asking, "abc"))

    assert gpus(plan) == [0, 0]
    assert "0 of 4 shares free" in plan["waiting"][0]["message"]
    assert plan["estimated"] == ["n1"]


def test_shares_of_memory_are_counted_on_the_gpu_that_names_their_pod(planned):
    holders = {"status-holders-0": "whole=default/large", "status-holders-1": "whole=default/small"}
    bound = asking("large", 70, nodeName="n1"), asking("small", 5, nodeName="n1")
    gpu = node("n1", "whole=used", "whole=used", notes=holders)

    assert gpus(planned(gpu, sharing(shareMiB=1024), *bound, asking("a", 74))) == [1]


def test_a_gpu_that_a_pod_holds_whole_has_no_shares(planned):
    gpu = node("n1", "whole=used", notes={"status-holders-0": "whole=default/r"})

    plan = planned(gpu, sharing(replicas=4), asking("r", 1, GPU, nodeName="n1"), asking("a"))

    assert plan["placements"] == plan["estimated"] == []


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"shareMiB": 1}, "fits"),
        ({"replicas": 2, "devices": {"profiles": ["1g.5gb"]}}, "names 1g.5gb"),
        ({"replicas": 2, "devices": {"gpus": [5]}}, "No GPU matches"),
    ],
)
def test_a_policy_that_cannot_work_gets_a_warning_although_no_pod_waits(planned, spec, words):
    (warning,) = planned(node("n1", "whole=free"), sharing(**spec))["warnings"]

    assert warning.startswith("SharingPolicy shared: ")
    assert words in warning


def test_a_node_under_the_single_strategy_is_told_how_to_keep_it(planned):
    gpu = node("n1", count=7, product=f"{H100}-MIG-1g.10gb", allocatable={GPU: "7"})
    single = sharing(replicas=1, resourceName=GPU, devices={"profiles": ["1g.10gb"]})
    pods = asking("r", 1, GPU, nodeName="n1"), asking("a", 6, GPU)

    assert "single-strategy.yaml" in planned(gpu, *pods)["warnings"][0]
    kept = planned(gpu, single, *pods)
    assert (gpus(kept), kept["changes"], kept["warnings"]) == ([0] * 6, [], [])
