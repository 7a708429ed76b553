"""How a request by memory is read, and which ones are refused."""

import pytest

from reslice.model.pods import parse_pod
from reslice.planning.sizing import ImpossibleError
from reslice.webhook.translation import admit
from tests.support.admitting import (
    CORES,
    COUNT,
    MEMORY,
    V_CORES,
    V_COUNT,
    V_MEMORY,
    V_PERCENT,
    admitted,
    catalogue,
    container,
    new_pod,
)
from tests.support.builders import node, policy, sharing

SLICE = "nvidia.com/mig-1g.10gb"
CARVED = catalogue(policy(), node("a", "", ""))
SHARED = catalogue(sharing(replicas=10), node("a", "whole", "whole"))


@pytest.mark.parametrize(
    ("limits", "count", "mib", "percent", "cores"),
    [
        ({MEMORY: "12Gi"}, 1, 12288, 0, 0),
        ({MEMORY: "12G"}, 1, 11445, 0, 0),
        ({MEMORY: "12e9"}, 1, 11445, 0, 0),
        ({MEMORY: "1181116006400m"}, 1, 1127, 0, 0),  # The API server's spelling of 1.1Gi.
        ({CORES: 30}, 1, 0, 30, 30),
        ({COUNT: 2}, 2, 0, 100, 0),
        ({COUNT: 1, MEMORY: 0, CORES: 0}, 1, 0, 100, 0),
        ({V_MEMORY: "3k"}, 1, 3000, 0, 0),
        ({V_MEMORY: "3Ki"}, 1, 3072, 0, 0),
        ({V_COUNT: 2}, 2, 0, 100, 0),
        ({V_COUNT: 1, V_CORES: 30}, 1, 0, 100, 30),
        ({V_MEMORY: 3000, V_PERCENT: 50}, 1, 0, 50, 0),
        ({V_MEMORY: 3000, "nvidia.com/gpu": 0}, 1, 3000, 0, 0),
    ],
    ids=str,
)
def test_quantities_mean_what_they_do_in_kubernetes_and_volcano(limits, count, mib, percent, cores):
    (ask,) = parse_pod(admitted(SHARED, limits).pod).memory_request.containers
    assert (ask.count, ask.memory_mib, ask.memory_percent, ask.cores) == (
        count,
        mib,
        percent,
        cores,
    )


def test_volcanos_memory_factor_scales_only_its_own_unit():
    for limits in ({V_MEMORY: 12}, {MEMORY: "12Gi"}):
        (ask,) = parse_pod(admit(new_pod(limits), SHARED, True, 1024).pod).memory_request.containers
        assert ask.memory_mib == 12288


@pytest.mark.parametrize(
    ("pod", "complaint"),
    [
        (new_pod({MEMORY: 12}), "gpu-memory is 12, but must be a number of bytes with a unit"),
        (new_pod({MEMORY: 81920}), "with a unit, such as 12Gi"),
        (new_pod({MEMORY: "12m"}), "with a unit"),
        (new_pod({MEMORY: "-1Gi"}), "with a unit"),
        (new_pod({MEMORY: "1e999"}), "with a unit"),
        (new_pod({V_MEMORY: "12Gi"}), "MiB without a unit"),
        (new_pod({CORES: 101}), "a whole percentage up to 100"),
        (new_pod({CORES: "300m"}), "a whole percentage"),
        (new_pod({V_COUNT: 1, V_PERCENT: 150}), "a whole percentage"),
        (new_pod({COUNT: "500m"}), "a whole number of devices"),
        (new_pod({"reslice.dev/gpu-mem": "1Gi"}), f"did you mean {MEMORY}"),
        (new_pod({MEMORY: "1Gi"}, {"nvidia.com/gpu": 1}), "and for nvidia.com/gpu;"),
        (new_pod({MEMORY: "1Gi", "nvidia.com/gpu.shared": 1}), "and for nvidia.com/gpu.shared"),
        (new_pod({MEMORY: "1Gi", V_CORES: 30}), "use either"),
        (new_pod({V_CORES: 30, COUNT: 0}, {V_MEMORY: 1}), "use either"),
        (new_pod(*[{V_MEMORY: 1}] * 17), "at most 16"),
        (new_pod({}, initContainers=[container("i", {MEMORY: "1Gi"})]), "init container i"),
        (new_pod({V_MEMORY: 1}, notes={"volcano.sh/vgpu-mode": "mgi"}), "one of mig, hami-core"),
        (new_pod({V_MEMORY: 1}, notes={"nvidia.com/use-gputype": "A," * 129}), "up to 128 items"),
        (
            new_pod({V_MEMORY: 1}, notes={"nvidia.com/nouse-gputype": f"{'x' * 128}," * 128}),
            "exceed 16 KiB",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_with_its_cause(pod, complaint):
    with pytest.raises(ImpossibleError, match=complaint):
        admit(pod, SHARED, True)


def test_a_request_without_a_limit_counts_and_one_that_differs_is_refused():
    pod = new_pod({MEMORY: "8Gi"})
    resources = pod["spec"]["containers"][0]["resources"]
    resources["limits"][MEMORY] = "9Gi"
    with pytest.raises(ImpossibleError, match="the request and the limit"):
        admit(pod, CARVED, True)

    del resources["limits"]
    assert admit(pod, CARVED, True).pod["spec"]["containers"] == [container("c0", {SLICE: 1})]


@pytest.mark.parametrize(
    ("key", "text", "is_odd"),
    [
        ("nvidia.com/nouse-gputype", "Tesla T4, A100-SXM4-40GB,\r\n", False),
        ("nvidia.com/nouse-gputype", "T4;V100", True),
        ("nvidia.com/nouse-gputype", '["T4"]', True),
        ("nvidia.com/nouse-gputype", "Tesla\u00a0T4", True),
        ("volcano.sh/vgpu-nouse-gpuuuid", "GPU-03f69c50-207a, GPU-1a2b", False),
        ("volcano.sh/vgpu-nouse-gpuuuid", "GPU-03f69c50 GPU-1a2b", True),
        ("volcano.sh/vgpu-nouse-gpuuuid", "GPU-03F69C50", True),
        ("volcano.sh/vgpu-nouse-gpuuuid", "03f69c50", True),
    ],
)
def test_an_exclusion_that_can_match_nothing_gets_a_warning(key, text, is_odd):
    warnings = admitted(SHARED, {V_MEMORY: 1}, notes={key: text}).warnings
    assert ["is no GPU's type or UUID" in each for each in warnings] == [True] * is_odd
