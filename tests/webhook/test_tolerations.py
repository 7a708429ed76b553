"""The toleration of the taint nvidia.com/gpu, and what a pod without it is told."""

import pytest

from reslice.webhook.translation import admit, readmit
from tests.support.admitting import MEMORY, V_COUNT, catalogue, new_pod
from tests.support.builders import World, node, pod, policy, sharing, told

GPU, SLICE, SHARE = "nvidia.com/gpu", "nvidia.com/mig-1g.10gb", "example.com/share"
TAINTS = [{"key": GPU, "value": "present", "effect": "NoSchedule"}]
POOL = catalogue(
    policy(), sharing(resourceName=SHARE, replicas=2), node("a", "", "whole", taints=TAINTS)
)


def tolerating(*keys):
    return [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in keys]


@pytest.mark.parametrize(
    ("resource", "amount", "scheduler"),
    [
        (SLICE, 1, "default-scheduler"),
        (SHARE, 1, "default-scheduler"),
        (MEMORY, "8Gi", "default-scheduler"),
        (V_COUNT, 1, "default-scheduler"),
        (SLICE, 1, "yunikorn"),
        (SHARE, 1, "volcano"),
    ],
)
def test_it_is_added_once_where_the_plugin_has_added_its_own(resource, amount, scheduler):
    new = new_pod({resource: amount}, tolerations=tolerating(resource), schedulerName=scheduler)

    first, warnings = admit(new, POOL, True)

    assert (first["spec"]["tolerations"], warnings) == (tolerating(resource, GPU), [])
    assert admit(first, POOL, True).pod == first


@pytest.mark.parametrize(
    ("resource", "keys", "scheduler"),
    [
        (SLICE, [], "default-scheduler"),
        (SLICE, [SHARE], "default-scheduler"),
        ("example.com/nic", ["example.com/nic"], "default-scheduler"),
        (V_COUNT, [V_COUNT], "other"),
    ],
    ids=["no plugin", "not asked for", "another device", "not translated"],
)
def test_it_is_not_added_otherwise(resource, keys, scheduler):
    new = new_pod({resource: 1}, tolerations=tolerating(*keys), schedulerName=scheduler)
    assert admit(new, POOL, True).pod == new


def test_an_update_that_drops_it_gets_it_back_and_no_other_gets_it():
    written = new_pod({SLICE: 1}, tolerations=tolerating("mine", SLICE))
    stored = admit(written, POOL, True).pod

    assert readmit(written, stored).pod["spec"]["tolerations"] == tolerating("mine", SLICE, GPU)
    assert readmit(written, written).pod == written


@pytest.mark.parametrize(("key", "has_remedy"), [(GPU, True), ("team", False)])
def test_a_pod_that_the_taint_keeps_out_is_told_the_remedy(key, has_remedy):
    tainted = node("a", "", taints=[{"key": key, "effect": "NoSchedule"}])

    message = told(World(tainted, pod("p", "1g.10gb")).plan())

    assert f"has the taint {key}, which the pod does not tolerate." in message
    assert (
        "Give it the toleration {key: nvidia.com/gpu, operator: Exists}" in message
    ) == has_remedy
