"""Which pod gets which slice, on a cluster where everyone cooperates."""

import pytest

from reslice.model.layouts import Grid
from reslice.model.profiles import Profile
from tests.support.builders import (
    A30,
    A100,
    H100,
    RTX,
    World,
    changes,
    node,
    placed,
    pod,
    reasons,
    running,
    table,
)

SEVEN_IDLE = ",".join(f"1g.10gb@{start}" for start in range(7))


def test_six_small_pods_fill_a_gpu_around_its_busy_instance():
    gpu = "2g.10gb@0,1g.5gb@2=team/busy,1g.5gb@3,3g.20gb@4"
    world = World(node("n1", gpu, model=A100), *(pod(f"p{i}", "1g.5gb") for i in range(6)))
    assert changes(world.plan()) == [
        "n1 GPU 0: remove 2g.10gb@0, 3g.20gb@4; "
        "create 1g.5gb@0, 1g.5gb@1, 1g.5gb@4, 1g.5gb@5, 1g.5gb@6"
    ]
    world.settle()
    assert world.note("n1", "status-gpu-0") == ",".join(f"1g.5gb@{i}=used" for i in range(7))


def test_three_small_pods_replace_the_idle_instance_beside_a_busy_one():
    gpu = "4g.20gb@0=team/busy,2g.10gb@4"
    world = World(node("n1", gpu, model=A100), *(pod(f"p{i}", "1g.5gb") for i in range(3)))
    assert changes(world.plan()) == [
        "n1 GPU 0: remove 2g.10gb@4; create 1g.5gb@4, 1g.5gb@5, 1g.5gb@6"
    ]


def test_a_large_slice_replaces_idle_ones_and_spares_the_notebook():
    gpu = SEVEN_IDLE.replace("10gb", "5gb") + "=team/notebook"
    world = World(node("n1", gpu, model=A100), pod("train", "3g.20gb"))
    world.write()
    assert world.note("n1", "spec-gpu-0") == "3g.20gb@0,1g.5gb@4,1g.5gb@5,1g.5gb@6"


def test_an_unseen_model_is_carved_by_the_profiles_that_it_reports():
    grid = Grid((Profile("1g.33gb", 2, (0, 2, 4), 3), Profile("3g.99gb", 6, (0,), 1)))
    world = World(node("n1", "", model="NVIDIA Z900", grid=grid), pod("p", "1g.33gb"))
    assert changes(world.plan()) == ["n1 GPU 0: create 1g.33gb@0"]


def test_a_fragmented_gpu_serves_what_fits_and_names_the_smallest_blocker_without_churn():
    gpu = "1g.10gb@0=team/a,1g.10gb@1=team/b,1g.10gb@5=team/c"
    world = World(node("n1", gpu), pod("big", "3g.40gb"), pod("small", "2g.20gb"))
    first = world.plan()
    assert (placed(first), reasons(first)) == ({"small": "n1 0:2g.20gb@2"}, {"big": "Fragmented"})
    world.settle()
    writes = world.writes
    (waiting,) = world.run(86400).waiting
    assert waiting.message.endswith("In the way: 1g.10gb@5 on GPU 0 (pod c).")
    assert (world.writes, world.created) == (writes, ["2g.20gb@2"])


def test_a_free_slice_on_any_node_is_preferred_to_carving():
    decided = World(node("n1", ""), node("n2", "", "2g.20gb@2"), pod("p", "2g.20gb")).plan()
    assert (placed(decided), changes(decided)) == ({"p": "n2 1:2g.20gb@2"}, [])
    assert not decided.placements[0].carving


def test_empty_space_is_preferred_to_destroying():
    decided = World(node("n1", SEVEN_IDLE), node("n2", ""), pod("p", "7g.80gb")).plan()
    assert changes(decided) == ["n2 GPU 0: create 7g.80gb@0"]


def test_a_small_slice_leaves_an_empty_gpu_whole():
    world = World(node("n1", "", "3g.40gb@4=team/a"), pod("p", "1g.10gb"), pod("q", "7g.80gb"))
    assert placed(world.plan()) == {"p": "n1 1:1g.10gb@0", "q": "n1 0:7g.80gb@0"}


def test_a_3g_takes_the_placement_that_strands_no_compute():
    assert placed(World(node("n1", ""), pod("p", "3g.40gb")).plan()) == {"p": "n1 0:3g.40gb@4"}


def test_idle_slices_stay_until_their_space_is_needed():
    world = World(node("n1", ""), pod("p", "2g.20gb"))
    world.settle()
    world.delete("p")
    world.run(86400)
    assert (len(world.created), world.destroyed) == (1, [])


@pytest.mark.parametrize(
    ("first", "second"),
    [({"priority": 5, "age": 10}, {"age": 900}), ({"age": 11}, {"age": 10})],
    ids=["priority", "then age"],
)
def test_the_last_place_goes_by(first, second):
    pods = pod("a", "7g.80gb", **second), pod("z", "7g.80gb", **first)
    decided = World(node("n1", ""), *pods).plan()
    assert (list(placed(decided)), reasons(decided)) == (["z"], {"a": "Full"})


def test_a_pod_gets_all_its_slices_on_one_node_or_none():
    nodes = node("n1", ""), node("n2", "")
    decided = World(*nodes, pod("p", "7g.80gb", "1g.10gb")).plan()
    assert (reasons(decided), changes(decided)) == ({"p": "TooLarge"}, [])
    decided = World(*nodes, node("n3", "", ""), pod("p", "7g.80gb", "1g.10gb")).plan()
    assert decided.placements[0].node == "n3"


@pytest.mark.parametrize(
    ("model", "profiles", "gpus"),
    [
        (H100, ["1g.10gb"] * 56, 8),
        (H100, ["3g.40gb", "4g.40gb"] * 8, 8),
        (H100, ["3g.40gb", "2g.20gb", "2g.20gb"] * 8, 8),
        (H100, ["1g.10gb+me", "2g.20gb", "2g.20gb", "2g.20gb"] * 8, 8),
        (H100, ["1g.10gb+me", "3g.40gb"] * 8, 8),
        (A30, ["2g.12gb", "1g.6gb", "1g.6gb+me"] * 4, 4),
        (RTX, ["1g.24gb+me.all", "1g.24gb-me", "2g.48gb-me"] * 2, 2),
    ],
)
def test_one_pod_can_fill_a_node(model, profiles, gpus):
    decided = World(node("n1", *[""] * gpus, model=model), pod("p", *profiles)).plan()
    assert len(decided.placements[0].slices) == len(profiles)


def test_an_idle_instance_with_the_media_engines_makes_way_for_another():
    world = World(node("n1", "1g.6gb+me@0,1g.6gb@1", model=A30), pod("p", "2g.12gb+me"))
    assert changes(world.plan()) == ["n1 GPU 0: remove 1g.6gb+me@0; create 2g.12gb+me@2"]


def test_the_table_removes_an_idle_instance_that_is_not_in_the_way():
    rules = table(H100, "{3g.40gb: 2}", "{1g.10gb: 7}")
    world = World(node("n1", "1g.10gb@0"), pod("p", "3g.40gb"), table=rules)
    assert changes(world.plan()) == ["n1 GPU 0: remove 1g.10gb@0; create 3g.40gb@4"]


def test_a_used_instance_that_breaks_the_table_stays_and_freezes_its_gpu_until_it_is_freed():
    rules = table(H100, "{1g.10gb: 7}")
    world = World(node("n1", "3g.40gb@4=team/old"), pod("p", "1g.10gb"), table=rules)
    assert reasons(world.settle()) == {"p": "GeometryForbids"}
    world.delete("old")
    world.settle()
    assert (world.where("p"), world.destroyed) == ("n1", ["3g.40gb@4"])


def test_a_table_restricts_only_its_models_and_an_edit_counts_at_once():
    world = World(node("n1", ""), pod("p", "7g.80gb"), table=table(H100, "{1g.10gb: 7}"))
    assert reasons(world.settle()) == {"p": "GeometryForbids"}
    world.fields["table"] = table(A30, "{1g.6gb: 4}")
    assert placed(world.plan()) == {"p": "n1 0:7g.80gb@0"}


def affinity(**term):
    required = {"nodeSelectorTerms": [term]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}


TAINT = {"key": "reserved", "effect": "NoSchedule"}
NOT_N1 = {"key": "metadata.name", "operator": "NotIn", "values": ["n1"]}
ZONED = {"key": "zone", "operator": "Exists"}
FILTERS = {
    "does not match the pod's node selector": ({}, {"nodeSelector": {"zone": "b"}}),
    "does not match the pod's node affinity": ({}, {"affinity": affinity(matchFields=[NOT_N1])}),
    "does not match the pod's node aff": ({}, {"affinity": affinity(matchExpressions=[ZONED])}),
    "is cordoned": ({"unschedulable": True}, {}),
    "is not ready": ({"ready": False}, {}),
    "has the taint reserved, which the pod does not tolerate": ({"taints": [TAINT]}, {}),
    "has too little cpu: 2000m left, 2500m needed": ({"cpu": 3}, {"requests": {"cpu": "2.5"}}),
    "has too little memory: 57344Mi left, 65536Mi needed": ({}, {"requests": {"memory": "64Gi"}}),
}


@pytest.mark.parametrize("cause", FILTERS)
def test_nothing_is_carved_on_a_node_that(cause):
    of_node, of_pod = FILTERS[cause]
    neighbour = running("web", "n1", requests={"cpu": "1", "memory": "200Gi"})
    world = World(node("n1", "", **of_node), neighbour, pod("p", "1g.10gb", **of_pod))
    decided = world.plan()
    assert (reasons(decided), changes(decided)) == ({"p": "NodeFiltered"}, [])
    assert f"Node n1 {cause}" in decided.waiting[0].message
    world.add(node("n2", "", labels={"zone": "b"}))
    assert world.plan().placements[0].node == "n2"


@pytest.mark.parametrize(
    ("of_node", "tolerations"),
    [
        ({"taints": [TAINT]}, [{"key": "reserved", "operator": "Exists"}]),
        ({"taints": [TAINT | {"effect": "PreferNoSchedule"}]}, []),
        ({"unschedulable": True}, [{"operator": "Exists"}]),
    ],
)
def test_a_tolerated_or_soft_taint_is_no_obstacle(of_node, tolerations):
    world = World(node("n1", "", **of_node), pod("p", "1g.10gb", tolerations=tolerations))
    assert list(placed(world.plan())) == ["p"]


def test_pods_that_are_being_carved_for_use_up_cpu_and_finished_pods_do_not():
    done = pod("done", nodeName="n1", requests={"cpu": "4"}, status={"phase": "Succeeded"})
    pods = (pod(name, "1g.10gb", requests={"cpu": "2"}) for name in "abc")
    world = World(node("n1", "", cpu=4), done, *pods)
    assert reasons(world.write()) == reasons(world.write()) == {"c": "NodeFiltered"}


PLACEHOLDER = {"namespace": "reslice-system", "labels": {"reslice.dev/placeholder": "x"}}


@pytest.mark.parametrize(
    "options",
    [
        {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]},
        {"metadata": {"deletionTimestamp": "2027-01-15T08:00:00Z"}},
        {"status": {"phase": "Failed"}},
        {"status": {"phase": "Succeeded"}},
        {"metadata": PLACEHOLDER},
    ],
    ids=["gated", "terminating", "failed", "succeeded", "a placeholder"],
)
def test_a_pod_is_no_demand_if_it_is(options):
    decided = World(node("n1", ""), pod("p", "1g.10gb", **options)).plan()
    assert (decided.placements, decided.waiting, decided.changes) == ((), (), ())


def test_a_bound_placeholder_holds_nothing():
    placeholder = pod("placeholder", "7g.80gb", nodeName="n1", metadata=PLACEHOLDER)
    world = World(node("n1", "7g.80gb@0"), placeholder, pod("p", "3g.40gb"))
    assert changes(world.plan()) == ["n1 GPU 0: remove 7g.80gb@0; create 3g.40gb@4"]


def test_a_new_pod_is_carved_for_once_the_scheduler_refuses_it_or_stays_silent():
    world = World(node("n1", ""), pod("p", "1g.10gb", age=0, status={}))
    decided = world.plan()
    assert (decided.changes, decided.review_at) == ((), world.now + 3)
    assert World(node("n1", ""), pod("p", "1g.10gb", age=0)).plan().changes
    world.now = decided.review_at
    assert world.plan().changes


def test_a_free_slice_that_a_new_pod_may_be_heading_for_is_not_destroyed():
    pods = pod("new", "1g.10gb", age=0, status={}), pod("old", "7g.80gb")
    decided = World(node("n1", "1g.10gb@0"), *pods).plan()
    assert (placed(decided), changes(decided)) == ({"new": "n1 0:1g.10gb@0"}, [])


def test_impossible_pods_cause_no_write_and_hold_up_no_other():
    world = World(node("n1", "1g.10gb@0"))
    world.settle()
    writes = world.writes
    billion = pod("billion", requests={"nvidia.com/mig-1g.10gb": "1e9"})
    world.add(pod("typo", "1g.11gb"), pod("word", "large"), billion)
    decided = world.run(86400)
    assert reasons(decided) == {
        "typo": "UnknownProfile",
        "word": "UnknownProfile",
        "billion": "TooLarge",
    }
    assert (world.writes, decided.review_at) == (writes, None)
    world.add(pod("fine", "2g.20gb", priority=-1))
    assert list(placed(world.plan())) == ["fine"]


def test_a_new_pod_on_its_way_to_a_free_slice_does_not_stop_carving_on_that_node():
    pods = pod("new", "1g.10gb", age=0, status={}), pod("old", "3g.40gb")
    decided = World(node("n1", "1g.10gb@0"), *pods).plan()
    assert placed(decided) == {"new": "n1 0:1g.10gb@0", "old": "n1 0:3g.40gb@4"}
