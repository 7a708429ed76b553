"""What the planner carves for ResourceClaims."""

import pytest

from reslice.planning.plan import PlanCache, plan
from tests.support.builders import changes, node, placed, pod, policy, reasons, running, told
from tests.support.claims import (
    OWN,
    SAME_GPU,
    claim,
    devices,
    of_profile,
    sharing_config,
    template,
    whole_gpus,
    with_claims,
)
from tests.support.dra_worlds import DraWorld, allocated, dra_node

SMALL, HALF, ALL = "1g.10gb", "3g.40gb", "7g.80gb"
MEMORY = "device.capacity['gpu.nvidia.com'].memory"


def asking(name, *requests, **fields):
    """A pod, and the template of its one claim."""
    source = template(name, *requests, namespace="team", **fields)
    return with_claims(pod(name), source), source


def profiles(decided):
    return {
        it.pod.name: sorted(piece.instance.profile for piece in it.slices)
        for it in decided.placements
    }


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (of_profile(HALF), [HALF]),
        (of_profile(SMALL, count=3), [SMALL] * 3),
        (devices(), [SMALL]),
        (devices(f"{MEMORY}.compareTo(quantity('30Gi')) >= 0"), [HALF]),
        (devices(capacity={"requests": {"memory": "30Gi"}}), [HALF]),
        (devices(f"{OWN}.driverVersion.isGreaterThan(semver('570.0.0'))"), [SMALL]),
        ([of_profile("1g.5gb"), of_profile(HALF), of_profile(SMALL)], [HALF]),
    ],
    ids=["profile", "count", "any", "selector", "capacity", "version", "firstAvailable"],
)
def test_a_claim_gets_the_least_that_it_selects(request_, expected):
    world = DraWorld(dra_node("n1", ""), *asking("a", request_))
    assert profiles(world.plan()) == {"a": expected}


@pytest.mark.parametrize("holds_for_the_first", [False, True])
def test_a_later_alternative_serves_when_the_first_has_no_room(holds_for_the_first):
    wanted = asking("a", [of_profile(ALL), of_profile(SMALL)])
    rule = policy(ordered=holds_for_the_first)
    world = DraWorld(rule, dra_node("n1", f"{HALF}@0=team/other"), *wanted)
    assert profiles(world.plan()) == {"a": [SMALL]}


def test_a_claim_for_a_whole_gpu_turns_mig_off():
    world = DraWorld(policy(migMode="Auto"), dra_node("n1", ""), *asking("a", whole_gpus()))
    assert changes(world.plan()) == ["n1 GPU 0: turn MIG off"]


def test_a_selector_can_name_one_gpu():
    wanted = asking("a", devices(f"{OWN}.parentUUID == 'GPU-n1-1'"))
    (placement,) = DraWorld(dra_node("n1", f"{SMALL}@0", ""), *wanted).plan().placements
    assert [piece.gpu for piece in placement.slices] == [1]


@pytest.mark.parametrize(("constraints", "is_placed"), [([], True), ([SAME_GPU], False)])
def test_devices_that_must_match_are_not_spread_over_gpus(constraints, is_placed):
    halves = dra_node("n1", f"{HALF}@0=team/x", f"{HALF}@0=team/y")
    wanted = asking("a", of_profile(HALF), of_profile(HALF), constraints=constraints)
    decided = DraWorld(halves, *wanted).plan()
    assert bool(decided.placements) == is_placed
    assert is_placed or "parentUUID" in told(decided)


def test_a_claim_goes_only_to_a_dra_node_and_a_plain_pod_to_either():
    nodes = node("n1", f"{ALL}@0"), dra_node("n2", "")
    decided = DraWorld(*nodes, pod("plain", ALL), *asking("a", of_profile(ALL))).plan()
    assert placed(decided) == {"plain": f"n1 0:{ALL}@0", "a": f"n2 0:{ALL}@0"}


def test_a_claim_that_pods_share_is_carved_once():
    shared = claim("shared", of_profile(HALF), namespace="team")
    pods = (with_claims(pod(name), shared) for name in "ab")
    assert changes(DraWorld(dra_node("n1", "", ""), shared, *pods).plan()) == changes(
        DraWorld(dra_node("n1", "", ""), pod("a", HALF)).plan()
    )


def test_an_allocated_device_counts_as_used_before_the_agent_says_so():
    taken = allocated(claim("c", of_profile(SMALL), namespace="team"), "n1", f"0:{SMALL}@0")
    world = DraWorld(dra_node("n1", f"{SMALL}@0"), pod("large", ALL))
    assert placed(world.plan())
    world.add(taken)
    assert not placed(world.plan())


@pytest.mark.parametrize(
    ("request_", "fields", "words"),
    [
        (of_profile("1g.5gb"), {}, "no GPU has or could have a device with"),
        (devices(f"{OWN}.colour == 'red'"), {}, "fails"),
        (devices(allocationMode="All"), {}, "allocationMode All"),
        (devices(), {"config": sharing_config(strategy="MPS")}, "default time slicing"),
        (devices(), {"constraints": [{"distinctAttribute": "a/b"}]}, "but matchAttribute"),
    ],
)
def test_a_claim_that_is_not_served_says_why_and_stops_no_other(request_, fields, words):
    bad, good = asking("bad", request_, **fields), asking("good", of_profile(SMALL))
    decided = DraWorld(dra_node("n1", ""), *bad, *good).plan()
    assert list(placed(decided)) == ["good"]
    assert reasons(decided) == {"bad": "ClaimNotServed"}
    assert words in told(decided)


def test_another_drivers_claim_is_none_of_ours():
    decided = DraWorld(dra_node("n1", ""), *asking("a", devices(cls="nic.example.com"))).plan()
    assert (decided.outcomes, decided.changes) == ({}, ())


@pytest.mark.parametrize(("reuses", "count"), [(False, 2), (True, 1)])
def test_an_init_container_needs_a_device_of_its_own_before_1_35(reuses, count):
    plain = pod("a", HALF)
    plain["spec"]["initContainers"] = plain["spec"]["containers"]
    world = DraWorld(dra_node("n1", "", status={"reuses_init_devices": reuses}), plain)
    assert profiles(world.plan()) == {"a": [HALF] * count}


@pytest.mark.parametrize(("make", "victims"), [(dra_node, 1), (node, 0)])
def test_the_planner_preempts_where_the_scheduler_cannot_whatever_the_policy(make, victims):
    full = make("n1", f"{ALL}@0=team/low")
    world = DraWorld(policy(eviction="Never"), full, pod("high", ALL, priority=1000))
    world.settle()
    assert sum(len(hold.victims) for hold in world.plan().holds) == victims


def test_but_not_for_another_profile():
    full = dra_node("n1", f"{ALL}@0=team/low")
    world = DraWorld(policy(eviction="Never"), full, pod("high", SMALL, priority=1000))
    world.settle()
    assert not any(hold.victims for hold in world.plan().holds)


def test_a_bound_pod_whose_device_cannot_be_made_is_evicted_after_two_minutes():
    stuck = running("team/stuck", "n1", SMALL)
    status = {"unprepared": {stuck["metadata"]["uid"]: "the driver refuses"}}
    world = DraWorld(dra_node("n1", "", status=status), stuck)
    assert not world.settle().releases
    world.now += 119
    assert not world.write().releases
    world.now += 1
    (release,) = world.plan().releases
    assert release.evicts
    assert "the driver refuses" in release.cause


def test_a_kept_cache_follows_claims_classes_and_gpus():
    first, source = asking("a", of_profile(HALF))
    own = claim("c", of_profile(ALL), namespace="team")
    steps = [
        [first],
        [source],
        [with_claims(pod("b"), own), own],
        [dra_node("n2", "")],
        [allocated(own, "n1", f"0:{ALL}@0", pods=[pod("b")["metadata"]["uid"]])],
        [template("a", of_profile(SMALL), namespace="team")],
        [own],
        [node("n2", "")],
    ]
    world, cache, seen = DraWorld(dra_node("n1", f"{ALL}@0")), PlanCache(), []
    for objects in steps:
        world.add(*objects)
        fresh = world.plan()
        assert plan(world.snapshot(), cache) == fresh
        seen.append(placed(fresh))
    assert len({str(it) for it in seen}) > 3


def with_victim(*objects):
    return DraWorld(dra_node("n1", f"{ALL}@0=team/low"), *objects)


def victims(world):
    world.settle()
    return sum(len(hold.victims) for hold in world.plan().holds)


@pytest.mark.parametrize("request_", [devices(), [of_profile(HALF), of_profile(ALL)]])
def test_the_planner_preempts_for_any_device_that_a_claim_would_take(request_):
    source = template("t", request_, namespace="team")
    assert victims(with_victim(with_claims(pod("high", priority=1000), source), source)) == 1


@pytest.mark.parametrize("cause", ["no claim", "no class", "allocated elsewhere"])
def test_nobody_is_evicted_for_a_pod_that_another_of_its_claims_keeps_away(cause):
    other = claim("other", devices(cls="nic.example.com"), namespace="team")
    world = with_victim(with_claims(pod("high", ALL, priority=1000), other))
    if cause == "no class":
        world.add(other)
    elif cause == "allocated elsewhere":
        world.add(dra_node("n2", f"{SMALL}@0"), allocated(other, "n2", f"0:{SMALL}@0"))
    assert victims(world) == 0
    assert cause == "allocated elsewhere" or "does not exist" in told(world.plan())


@pytest.mark.parametrize("cause", ["selector", "missing claim"])
def test_a_pod_that_can_run_nowhere_does_not_keep_a_shared_claim_from_the_others(cause):
    shared = claim("shared", of_profile(HALF), namespace="team")
    first = with_claims(pod("a", age=99, nodeSelector={"pool": "none"}), shared)
    if cause == "missing claim":
        first = with_claims(pod("a", age=99), shared, claim("missing"))
    world = DraWorld(dra_node("n1", ""), shared, first, with_claims(pod("b"), shared))
    assert list(placed(world.plan())) == ["b"]


def test_a_later_alternative_is_tried_however_many_profiles_suit_the_other_requests():
    loose = devices(), devices(f"{OWN}.type == 'mig'")
    world = DraWorld(dra_node("n1", ""), *asking("a", [of_profile(ALL), of_profile(SMALL)], *loose))
    assert profiles(world.plan()) == {"a": [SMALL] * 3}


def test_a_later_alternative_is_still_tried_after_a_reservation_has_lapsed():
    wanted = asking("a", [of_profile(ALL), of_profile(SMALL)])
    world = DraWorld(dra_node("n1", f"{HALF}@0=team/other"), *wanted)
    world.run(25)
    world.add(pod("between", HALF))
    world.settle()
    assert world.where("between")
    world.hold("n1", 0, f"{HALF}@4", None)
    del world.pods["between"]
    world.run(600)
    assert world.created.count(world.created[0]) == 2


@pytest.mark.parametrize(
    ("test", "is_placed"), [(f"profile == '{SMALL}'", True), ("colour", False)]
)
def test_a_users_class_is_served_or_told_why_not(test, is_placed):
    selectors = [{"cel": {"expression": f"device.driver == 'gpu.nvidia.com' && {OWN}.{test}"}}]
    own = {"kind": "DeviceClass", "metadata": {"name": "own"}, "spec": {"selectors": selectors}}
    decided = DraWorld(dra_node("n1", ""), own, *asking("a", devices(cls="own"))).plan()
    assert profiles(decided) == ({"a": [SMALL]} if is_placed else {})
    assert is_placed or reasons(decided) == {"a": "ClaimNotServed"}


def test_an_eviction_that_is_under_way_stands_when_another_alternative_gets_room():
    source = template("t", [of_profile(ALL), of_profile(SMALL)], namespace="team")
    world = with_victim(with_claims(pod("high", priority=1000), source), source)
    assert victims(world) == 1
    world.add(dra_node("n2", f"{HALF}@0=used"))
    decided = world.plan()
    assert len(decided.evictions) == len(decided.holds)
