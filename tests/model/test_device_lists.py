"""The planner's bound on a device list, against the bytes that the kubelet would get."""

import uuid
from bisect import bisect_left

import pytest

from reslice.kube.protos import deviceplugin_pb2 as messages
from reslice.model.device_lists import LIST_BYTES, overlong_list
from reslice.model.families import family_of
from reslice.model.hardware import Gpu
from reslice.model.shares import Rule, Shape

SHARED = "nvidia.com/gpu.shared"
GRID = family_of("NVIDIA H100 80GB HBM3").grid
GPUS = [Gpu(index, f"GPU-{uuid.UUID(int=index)}", "H100", 81920, GRID) for index in range(8)]
HIGHEST_NUMA_NODE = 2**14 - 1


def rule(gpus, **terms):
    return Rule(policy="p", gpus=tuple(gpus), **terms)


def longest_message(devices, shares):
    response = messages.ListAndWatchResponse()
    for device_id in Shape(SHARED, shares).ids(f"MIG-{uuid.UUID(int=0)}"):
        response.devices.add(ID=device_id, health="Unhealthy").topology.nodes.add(
            ID=HIGHEST_NUMA_NODE
        )
    return devices * response.ByteSize()  # A list is its entries, one after another.


@pytest.mark.parametrize(
    ("gpus", "profiles", "devices"), [(1, (), 1), (8, (), 8), (8, ("1g.10gb", "3g.40gb"), 56)]
)
def test_the_most_shares_that_are_accepted_fit_and_nearly_fill_the_list(gpus, profiles, devices):
    def is_refused(replicas):
        rules = [rule(range(gpus), replicas=replicas, profiles=profiles)]
        return overlong_list(rules, GPUS) is not None

    most = bisect_left(range(1, 1 << 20), True, key=is_refused)

    assert 0.85 * LIST_BYTES < longest_message(devices, most) <= LIST_BYTES


@pytest.mark.parametrize(("second", "refused"), [(SHARED, True), ("a.b/other", False)])
def test_the_limit_is_for_each_resource_name(second, refused):
    rules = [rule([0], replicas=40_000), rule([1], replicas=40_000, resource_name=second)]
    assert (overlong_list(rules, GPUS) is not None) == refused


def test_a_gpu_counts_whole_or_carved_but_not_both():
    rules = [rule([0], replicas=40_000), rule([0], replicas=40_000, profiles=("7g.80gb",))]
    assert overlong_list(rules, GPUS) is None
