"""Which plain pods the webhook gates as a safeguard."""

import pytest

from reslice.model.pods import parse_pod
from reslice.webhook.gates import waits_its_turn
from reslice.webhook.translation import admit
from tests.support.admitting import MEMORY, V_COUNT, admitted, catalogue, container, new_pod
from tests.support.builders import node, policy, sharing

SLICE, WHOLE, SHARE = "nvidia.com/mig-1g.10gb", "nvidia.com/gpu", "example.com/any-name"
CARVED = catalogue(policy(), node("a", "", "whole", labels={"pool": "a"}))
AUTO = catalogue(policy(migMode="Auto"), node("a", "", "whole"))


def shared(*gpus, offered=None, **terms):
    """`offered` is the tally of its first GPU."""
    notes = {"status-shares-0": f"whole={offered}"} if offered else {}
    rule = sharing(**{"resourceName": SHARE} | terms)
    return catalogue(rule, node("a", *gpus or ("whole", "whole"), notes=notes))


GIB, TURNS = shared(shareMiB=1024), shared(replicas=4)
SHARED_SLICES = catalogue(
    policy(),
    sharing(resourceName=SHARE, replicas=2, devices={"profiles": ["1g.10gb"]}),
    node("a", ""),
)


def is_gated(cluster, *limits, lowest=0, **spec):
    pod = admit(new_pod(*limits, **spec), cluster, True, lowest_priority=lowest).pod
    return parse_pod(pod).has_our_gate


def sizes(cluster, *limits, **spec):
    request = parse_pod(admitted(cluster, *limits, **spec).pod).memory_request
    return request and [(c.count, c.shares, c.memory_mib, c.plain) for c in request.containers]


@pytest.mark.parametrize(
    ("spec", "lowest", "expected"),
    [
        ({"priority": 1000}, 0, True),
        ({"schedulerName": "kai-scheduler"}, 0, True),
        ({"priority": 0}, -10, True),
        ({"priority": 0}, 0, False),
        ({"priority": -10}, -10, False),
        ({"priority": 1000, "preemptionPolicy": "Never"}, 0, False),
        ({"priority": 1000, "nodeSelector": {"pool": "static"}}, 0, False),
        ({"priority": 1000, "nodeName": "a"}, 0, False),
        ({"priority": 1000}, None, False),
    ],
    ids=str,
)
def test_a_slice_pod_is_gated_if_it_could_preempt_or_has_another_scheduler(spec, lowest, expected):
    assert is_gated(CARVED, {SLICE: 1}, lowest=lowest, **spec) == expected


@pytest.mark.parametrize(
    ("cluster", "resource", "expected"),
    [
        (AUTO, WHOLE, True),
        (CARVED, WHOLE, False),
        (SHARED_SLICES, SHARE, True),
        (TURNS, SHARE, False),
        (CARVED, "example.com/nic", False),
    ],
    ids=["Auto", "Keep", "shared slices", "shared GPUs", "another device"],
)
def test_only_where_its_device_could_be_made_for_it(cluster, resource, expected):
    assert is_gated(cluster, {resource: 1}, priority=1000) == expected


@pytest.mark.parametrize(
    ("cluster", "count", "expected"),
    [
        (GIB, 1, False),
        (GIB, 2, True),
        (GIB, 160, True),
        (shared("whole", shareMiB=1024), 40, False),
        (shared(shareMiB=1024, allowSplitting=True), 40, False),
        (TURNS, 1, False),
        (shared("whole", replicas=4), 2, True),
        (shared(replicas=1), 2, False),
    ],
)
def test_a_share_pod_is_gated_if_a_total_could_mislead(cluster, count, expected):
    assert is_gated(cluster, {SHARE: count}) == expected


def test_shares_become_a_request_that_devices_can_be_assigned_to():
    assert sizes(GIB, {SHARE: 48}, {SHARE: 48}) == [(1, 48, 48 * 1024, True)] * 2
    assert sizes(TURNS, {SHARE: 2}) == [(2, 1, 0, True)]
    assert sizes(GIB, {SHARE: 5}, initContainers=[container("i", {SHARE: 2})]) == [
        (1, 5, 5120, True)
    ]
    once = admitted(GIB, {SHARE: 48}).pod
    assert admit(once, GIB, True).pod == once
    assert once["spec"]["containers"] == new_pod({SHARE: 48})["spec"]["containers"]


@pytest.mark.parametrize("main", [{"cpu": 1}, {SHARE: 2}])
def test_an_init_container_that_asks_for_the_most_decides_the_device(main):
    assert sizes(GIB, main, initContainers=[container("i", {SHARE: 5})]) == [(1, 5, 5120, True)]


def test_a_sidecars_shares_are_assigned_like_those_of_any_container():
    sidecar = container("i", {SHARE: 5}) | {"restartPolicy": "Always"}
    expected = [(1, 5, 5120, True), (1, 2, 2048, True)]
    assert sizes(GIB, {SHARE: 2}, initContainers=[sidecar]) == expected


def test_shares_that_need_not_lie_on_one_device_stay_as_they_are():
    assert sizes(GIB, {SHARE: 160}) is None
    assert not is_gated(GIB, {SHARE: 160}, {SHARE: 1})


@pytest.mark.parametrize(
    ("terms", "offered", "expected"),
    [
        ({"shareMiB": 2048}, f"{SHARE}:1/80", True),
        ({"shareMiB": 1024}, f"{SHARE}:1/80", False),
        ({"shareMiB": 512}, f"{SHARE}:1/80", False),
        ({"replicas": 2}, f"{SHARE}:1/4", True),
    ],
)
def test_one_share_is_gated_while_an_edit_has_left_smaller_ones_on_offer(terms, offered, expected):
    assert is_gated(shared(offered=offered, **terms), {SHARE: 1}) == expected


def test_so_is_a_whole_gpu_while_time_slices_still_have_its_name():
    left_over = node("a", "whole", notes={"status-shares-0": f"whole={WHOLE}:1/4"})
    assert is_gated(catalogue(policy(), left_over), {WHOLE: 1})


@pytest.mark.parametrize("policies", [[], [policy(dryRun=True, ordered=True, migMode="Auto")]])
@pytest.mark.parametrize("resource", [SLICE, WHOLE, SHARE, V_COUNT])
def test_without_a_policy_in_force_no_pod_is_changed(policies, resource):
    tolerations = [{"key": resource, "operator": "Exists", "effect": "NoSchedule"}]
    pod = new_pod({resource: 2}, priority=1000, tolerations=tolerations)
    assert admit(pod, catalogue(*policies, node("a", "", "whole")), True) == (pod, [])


def test_only_requests_by_memory_and_ordered_pods_wait_for_a_planner_that_is_away():
    def waits(cluster, limits, **spec):
        return waits_its_turn(admitted(cluster, limits, **spec).pod, cluster)

    ordered = catalogue(
        policy(ordered=True, nodeSelector={"matchLabels": {"pool": "a"}}),
        policy("others", age=0),
        *(node(pool, "", labels={"pool": pool}) for pool in "ab"),
    )
    assert waits(GIB, {MEMORY: "8Gi"})
    assert waits(ordered, {SLICE: 1}, priority=1000)
    assert not waits(ordered, {SLICE: 1}, priority=1000, nodeSelector={"pool": "b"})
    assert not waits(GIB, {SHARE: 8})
