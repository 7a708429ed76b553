"""Which resource a request by memory becomes."""

import copy

import pytest

from reslice.model.layouts import Grid
from reslice.model.pods import parse_pod
from reslice.planning.sizing import ASSUMED, TAINTED, UNAVAILABLE, ImpossibleError
from reslice.webhook.translation import admit
from tests.support.admitting import (
    A100_80,
    CORES,
    COUNT,
    MEMORY,
    V_CORES,
    V_COUNT,
    V_MEMORY,
    V_PERCENT,
    admitted,
    catalogue,
    new_pod,
    sized,
)
from tests.support.builders import A30, A100, H100, node, policy, sharing, table
from tests.support.gating import GatedWorld

T4 = "Tesla T4"
PRODUCT = "nvidia.com/gpu.product"
CARVED = catalogue(policy(), node("a", "", "", model=A100_80))


def whole(name, gpus=1, model=A100, memory=40536, **options):
    traits = {index: {"memory_mib": memory} for index in range(gpus)}
    return node(name, *["whole"] * gpus, model=model, traits=traits, **options)


def refusal(cluster, *limits, **options):
    with pytest.raises(ImpossibleError) as caught:
        admitted(cluster, *limits, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("limits", "becomes"),
    [
        ({MEMORY: "8Gi"}, "1 mig-1g.10gb"),
        ({MEMORY: "9728Mi"}, "1 mig-1g.10gb"),
        ({MEMORY: 9728 * 2**20 + 1}, "1 mig-1g.20gb"),
        ({MEMORY: "10G"}, "1 mig-1g.10gb"),
        ({MEMORY: "10Gi"}, "1 mig-1g.20gb"),
        ({MEMORY: "10Gi", CORES: 15}, "1 mig-2g.20gb"),
        ({CORES: 14}, "1 mig-1g.10gb"),
        ({CORES: 50}, "1 mig-4g.40gb"),
        ({MEMORY: "8Gi", COUNT: 14}, "14 mig-1g.10gb"),
        ({COUNT: 2}, "2 mig-7g.80gb"),
        ({V_COUNT: 1, V_PERCENT: 50}, "1 mig-3g.40gb"),
    ],
    ids=str,
)
def test_a_request_becomes_the_smallest_slice_that_truly_holds_it(limits, becomes):
    assert sized(CARVED, limits) == becomes


def test_an_impossible_request_is_told_the_most_on_offer():
    assert refusal(CARVED, {MEMORY: "100Gi"}) == (
        "container c0 asks for 102400 MiB of GPU memory, but the largest on offer to this pod "
        "is 80640 MiB (a 7g.80gb of NVIDIA A100-SXM4-80GB)"
    )
    assert refusal(CARVED, {MEMORY: "30Gi", COUNT: 5}).endswith("more than 4 such devices")
    assert "no one node holds all containers" in refusal(CARVED, *[{MEMORY: "50Gi"}] * 3)


def test_a_share_goes_before_a_slice_and_a_slice_before_a_whole_gpu():
    shared = sharing(replicas=4, devices={"models": [T4]})
    nodes = (
        whole("t4", model=T4, memory=15360),
        node("a", "", model=A100),
        whole("h", 1, H100, 81559),
    )
    cluster = catalogue(policy(), shared, *nodes)

    found = [sized(cluster, {MEMORY: size}) for size in ("1Gi", "16Gi", "40Gi")]

    assert found == ["1 gpu.shared", "1 mig-3g.20gb", "1 gpu"]


def test_several_whole_gpus_are_not_turned_into_slices_that_cannot_talk():
    cluster = catalogue(policy(migMode="Auto"), node("a", "", "", model=A100_80))
    assert sized(cluster, {COUNT: 2}) == "2 gpu"


@pytest.mark.parametrize(
    ("spec", "state", "traits", "becomes"),
    [
        ({}, "whole", {}, "1 gpu"),
        ({"migMode": "Enable"}, "whole", {}, "1 mig-1g.10gb"),
        ({"migMode": "Enable"}, "whole", {"grid": Grid()}, "1 mig-1g.10gb"),
        ({"migMode": "Auto"}, "whole", {}, "1 mig-1g.10gb"),
        ({"migMode": "Auto"}, "whole", {"switch_needs_reboot": True}, "1 gpu"),
        ({"migMode": "Enable", "gpus": [1]}, "whole", {}, "1 gpu"),
        ({"gpus": [1]}, "1g.10gb+me@0,3g.40gb@4=team/busy", {}, "1 mig-3g.40gb"),
    ],
    ids=str,
)
def test_only_what_the_policy_lets_a_gpu_become_counts(spec, state, traits, becomes):
    cluster = catalogue(policy(**spec), node("a", state, traits={0: traits}))
    assert sized(cluster, {MEMORY: "8Gi"}) == becomes


def test_the_geometry_table_limits_profiles_and_counts():
    allowed = table(H100, "{2g.20gb: 2}", "{7g.80gb: 1}")
    cluster = catalogue(policy(), node("a", ""), table=allowed)

    assert sized(cluster, {MEMORY: "1Gi"}) == "1 mig-2g.20gb"
    assert refusal(cluster, {MEMORY: "1Gi", COUNT: 3}).endswith("more than 2 such devices")


@pytest.mark.parametrize("objects", [[], [policy(dryRun=True)]], ids=["no policy", "dry run"])
def test_a_node_that_is_only_observed_offers_nothing(objects):
    cluster = catalogue(node("a", ""), *objects)
    assert refusal(cluster, {MEMORY: "1Gi"}).startswith("reslice serves no GPU node")


def test_the_pods_node_constraints_decide_among_models():
    taint = {"key": "team", "effect": "NoSchedule"}
    cluster = catalogue(
        policy(),
        node("big", "", labels={"pool": "big"}),
        whole("small", model=T4, memory=15360, labels={"pool": "small"}),
        node("a30", "", model=A30, traits={0: {"memory_mib": 24576}}, taints=[taint]),
    )
    term = {"matchExpressions": [{"key": "pool", "operator": "NotIn", "values": ["big"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    five, small = {MEMORY: "5Gi"}, {"pool": "small"}

    assert sized(cluster, five) == "1 mig-1g.10gb"
    assert sized(cluster, five, tolerations=[{"operator": "Exists"}]) == "1 mig-1g.6gb"
    assert sized(cluster, five, nodeSelector=small) == "1 gpu"
    assert sized(cluster, five, affinity={"nodeAffinity": required}) == "1 gpu"
    assert sized(cluster, five, nodeName="a30") == "1 mig-1g.6gb"
    assert "15360 MiB (a whole Tesla T4)" in refusal(cluster, {MEMORY: "16Gi"}, nodeSelector=small)
    assert "node selector" in refusal(cluster, five, nodeSelector={"pool": "none"})


def test_one_node_must_serve_all_containers():
    shared = sharing(replicas=4, devices={"models": [T4]})
    cluster = catalogue(policy(), shared, whole("t4", model=T4, memory=15360), node("h", ""))

    assert sized(cluster, {MEMORY: "1Gi"}, {MEMORY: "1Gi"}) == "1 gpu.shared, 1 gpu.shared"
    assert sized(cluster, {MEMORY: "1Gi"}, {MEMORY: "30Gi"}) == "1 mig-1g.10gb, 1 mig-3g.40gb"
    assert sized(cluster, {MEMORY: "8Gi"}, {MEMORY: "8Gi"}) == "1 mig-1g.10gb, 1 mig-1g.10gb"


def test_containers_that_fit_only_largest_first_are_admitted():
    cluster = catalogue(sharing(replicas=4), whole("a", 2))
    limits = [{V_COUNT: 1, V_PERCENT: percent} for percent in (30, 30, 70, 70)]
    assert sized(cluster, *limits) == ", ".join(["1 gpu.shared"] * 4)


def test_more_containers_than_volcano_allows_sharers_are_refused():
    cluster = catalogue(sharing(shareMiB=1024), whole("a"))
    assert sized(cluster, *[{V_MEMORY: 1}] * 10)
    assert "no one node holds all containers" in refusal(cluster, *[{V_MEMORY: 1}] * 11)


@pytest.mark.parametrize(
    ("limits", "becomes", "mib"),
    [
        ({V_COUNT: 1, V_PERCENT: 50}, "19 gpu.shared", 19456),
        ({V_COUNT: 1}, "39 gpu.shared", 39936),
        ({V_COUNT: 1, V_PERCENT: 1}, "1 gpu.shared", 1024),
        ({V_MEMORY: 3000, V_COUNT: 2}, "6 gpu.shared", 3000),
        ({CORES: 25}, "9 gpu.shared", 9216),
    ],
    ids=str,
)
def test_shares_of_memory_are_rounded_up_and_percentages_down(limits, becomes, mib):
    cluster = catalogue(sharing(shareMiB=1024), whole("a", 2))
    (ask,) = parse_pod(admitted(cluster, limits).pod).memory_request.containers

    assert (sized(cluster, limits), ask.memory_mib, ask.memory_percent) == (becomes, mib, 0)


@pytest.mark.parametrize(
    ("terms", "most"),
    [({"shareMiB": 1024}, 39936), ({"replicas": 2, "reservedMiB": 536}, 40000)],
    ids=str,
)
def test_a_shared_gpu_offers_only_its_usable_memory(terms, most):
    cluster = catalogue(sharing(**terms), whole("a"))

    assert sized(cluster, {V_MEMORY: most}).endswith("gpu.shared")
    assert f"is {most} MiB (a shared NVIDIA A100" in refusal(cluster, {V_MEMORY: most + 1})
    assert refusal(cluster, {V_MEMORY: 1, V_COUNT: 2}).endswith("more than 1 such device")


@pytest.mark.parametrize(
    ("notes", "becomes"),
    [
        ({}, "1 mig-1g.5gb"),
        ({"nvidia.com/use-gputype": "h100,t4"}, "1 mig-1g.10gb"),
        ({"nvidia.com/nouse-gputype": "A10,H100,\n"}, "1 gpu"),
        ({"nvidia.com/use-gputype": "T4", "nvidia.com/nouse-gputype": "T4"}, "1 gpu"),
        ({"nvidia.com/use-gputype": "", "nvidia.com/nouse-gputype": " "}, "1 mig-1g.5gb"),
        ({"volcano.sh/vgpu-use-gpuuuid": "GPU-gone, GPU-h-1"}, "1 gpu"),
        ({"volcano.sh/vgpu-nouse-gpuuuid": "GPU-a-0\r\nGPU-h-0\r\n"}, "1 gpu"),
        ({"volcano.sh/vgpu-nouse-gpuuuid": "GPU-a-0"}, "1 mig-1g.10gb"),
        ({"volcano.sh/vgpu-mode": "hami-core"}, "1 gpu"),
    ],
    ids=str,
)
def test_volcanos_annotations_narrow_the_gpus(notes, becomes):
    small = node("a", "", model=A100, traits={0: {"memory_mib": 40960}})
    cluster = catalogue(policy(), small, node("h", "", "whole"), whole("t", 1, T4, 15360))
    assert sized(cluster, {V_MEMORY: 3000}, notes=notes) == becomes


def test_annotations_that_exclude_every_gpu_are_named():
    both = dict.fromkeys(
        ["volcano.sh/vgpu-use-gpuuuid", "volcano.sh/vgpu-nouse-gpuuuid"], "GPU-a-0"
    )
    assert "types and UUIDs leave no GPU" in refusal(CARVED, {V_MEMORY: 1}, notes=both)
    no_mig = {"volcano.sh/vgpu-mode": "hami-core"}
    assert "no GPU with MIG off" in refusal(CARVED, {V_MEMORY: 1}, notes=no_mig)


def test_in_volcanos_mig_mode_a_slice_is_judged_by_memory_alone():
    cluster = catalogue(policy(), sharing(replicas=4), node("a", "", "whole"))
    limits, mig = {V_MEMORY: 3000, V_CORES: 50}, {"volcano.sh/vgpu-mode": "MIG "}

    assert sized(cluster, limits) == "1 gpu.shared"
    assert sized(cluster, limits, notes=mig) == "1 mig-1g.10gb"


LABELLED = {PRODUCT: "NVIDIA-H100-80GB-HBM3", "nvidia.com/gpu.count": "1"}


@pytest.mark.parametrize(
    ("only_large_node", "warning"),
    [
        (node("h", "", unschedulable=True), UNAVAILABLE),
        (node("h", "", ready=False), UNAVAILABLE),
        (node("h", "", taints=[{"key": "karpenter.sh/a", "effect": "NoSchedule"}]), UNAVAILABLE),
        (node("h", labels=LABELLED), UNAVAILABLE),
        (node("h", "", taints=[{"key": "team", "effect": "NoSchedule"}]), TAINTED),
    ],
    ids=["cordoned", "not ready", "starting", "no agent yet", "tainted"],
)
def test_a_node_that_may_serve_later_prevents_a_refusal(only_large_node, warning):
    cluster = catalogue(policy(migMode="Enable"), whole("t4", 1, T4, 15360), only_large_node)

    assert sized(cluster, {MEMORY: "8Gi"}) == "1 gpu"
    assert sized(cluster, {MEMORY: "30Gi"}) == "1 mig-3g.40gb"
    assert admitted(cluster, {MEMORY: "30Gi"}).warnings == [warning]


def test_a_pool_with_no_node_is_sized_by_the_flag_or_the_pods_product_label():
    pool = policy(nodeSelector={"matchLabels": {"pool": "mig"}})
    told, untold, eight = catalogue(pool, models=[A100]), catalogue(pool), {MEMORY: "8Gi"}

    assert admitted(told, eight).warnings == [ASSUMED]
    assert sized(told, {MEMORY: "4Gi"}, nodeSelector={"zone": "a"}) == "1 mig-1g.5gb"
    assert sized(untold, eight, nodeSelector={PRODUCT: "NVIDIA-A30"}) == "1 mig-2g.12gb"
    assert "40192 MiB" in refusal(told, {MEMORY: "50Gi"})
    assert refusal(told, eight, nodeSelector={"pool": "other"})
    assert refusal(untold, eight)


CLUSTERS = {
    "carved": [policy(), node("a", "", "", model=A100_80)],
    "auto": [policy(migMode="Auto"), node("a", "whole", "")],
    "uncovered": [policy(gpus=[2]), node("a", "1g.10gb@0,3g.40gb@4", "whole")],
    "time slices": [policy(), sharing(replicas=2, reservedMiB=512), whole("a", 2)],
    "shares of memory": [policy(), sharing(shareMiB=1024, placement="Pack"), whole("a", 2)],
    "shared slices": [
        policy(),
        sharing(replicas=2, devices={"profiles": ["3g.40gb"]}),
        node("a", ""),
    ],
    "single strategy": [
        policy(),
        sharing(replicas=1, resourceName="nvidia.com/gpu", devices={"profiles": ["1g.10gb"]}),
        node("a", "", "whole", "whole"),
    ],
    "three models": [policy(), node("a", "", model=A100), node("h", ""), whole("t", 2, T4, 15360)],
}
REQUESTS = [
    [{MEMORY: "9800Mi"}],
    [{MEMORY: "39Gi"}],
    [{MEMORY: "70Gi"}],
    [{CORES: 40}],
    [{COUNT: 2}],
    [{V_COUNT: 2, V_PERCENT: 50}],
    [{V_MEMORY: 100, V_CORES: 100}] * 2,
    [{MEMORY: "1Gi", COUNT: 2}, {MEMORY: "20Gi"}],
]


@pytest.mark.parametrize("name", CLUSTERS)
def test_the_planner_finds_a_place_for_whatever_is_admitted(name):
    cluster, placed = catalogue(*CLUSTERS[name]), {}
    for limits in REQUESTS:
        try:
            pod = admitted(cluster, *limits).pod
        except ImpossibleError:
            continue
        world = GatedWorld(*copy.deepcopy(CLUSTERS[name]))
        world.settle()
        world.add(pod)
        world.settle()
        placed[str(limits)] = world.devices("job")

    assert len(placed) >= 4
    assert [limits for limits, devices in placed.items() if not devices] == []


def test_containers_that_share_their_resources_through_a_yaml_anchor_are_each_sized():
    pod = new_pod({MEMORY: "8Gi"}, {})
    first, second = pod["spec"]["containers"]
    second["resources"] = first["resources"]
    typed = copy.deepcopy(pod)

    assert parse_pod(admit(pod, CARVED, True).pod).slices == {"1g.10gb": 2}
    assert pod == typed
