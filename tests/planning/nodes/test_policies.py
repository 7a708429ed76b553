"""What each field of a policy does, and what bad input on one node must not do."""

import pytest

from reslice.model.layouts import Grid
from tests.support.builders import (
    H100,
    World,
    changes,
    node,
    placed,
    pod,
    policy,
    reasons,
    table,
    told,
)


def spec_keys(world, name):
    keys = (key.removeprefix("reslice.dev/") for key in world.node(name).annotations)
    return sorted(key for key in keys if key.startswith("spec-"))


def test_installing_changes_no_gpu():
    gpus = "whole", "whole=team/a", "1g.10gb@0,3g.40gb@4=team/b", "2g.20gb@0=incomplete", ""
    world = World(node("n1", *gpus), table=table(H100, "{7g.80gb: 1}"))
    world.run(3600)
    assert (world.created, world.destroyed) == ([], [])
    assert world.note("n1", "spec-policy") == '{"name":"default","migMode":"Keep"}'


def test_a_node_that_no_policy_selects_is_not_written():
    selective = policy(nodeSelector={"matchLabels": {"pool": "a"}})
    nodes = node("n1", ""), node("n2", "", labels={"pool": "a"})
    assert list(World(*nodes, selective, pod("p", "1g.10gb")).plan().specs) == ["n2"]


@pytest.mark.parametrize("demand", [pod("p", "2g.20gb"), policy(keepReady={"2g.20gb": 1})])
def test_a_half_made_instance_is_completed_when_it_is_asked_for(demand):
    world = World(node("n1", "2g.20gb@0=incomplete"), demand)
    world.settle()
    assert (world.created, world.destroyed) == (["2g.20gb@0"], [])


@pytest.mark.parametrize("state", ["used", "split", "a-later-state"])
def test_only_a_free_instance_is_offered_or_destroyed(state):
    pods = pod("same", "4g.40gb"), pod("larger", "7g.80gb")
    decided = World(node("n1", f"4g.40gb@0={state}"), *pods).plan()
    assert (decided.placements, decided.changes) == ((), ())


def test_keep_ready_tops_up_as_pods_take_slices_and_then_rests():
    world = World(node("n1", ""), policy(keepReady={"1g.10gb": 2}))
    world.settle()
    assert len(world.created) == 2
    world.add(pod("p", "1g.10gb", age=0, status={}))
    world.settle()
    world.delete("p")
    world.run(3600)
    assert (len(world.created), world.destroyed) == (3, [])


def test_demand_outranks_keep_ready_which_returns_afterwards():
    world = World(node("n1", ""), policy(keepReady={"1g.10gb": 2}))
    world.settle()
    world.add(pod("p", "7g.80gb", priority=-100))
    world.settle()
    assert world.note("n1", "status-gpu-0") == "7g.80gb@0=used"
    world.delete("p")
    world.settle()
    assert world.note("n1", "status-gpu-0").count("1g.10gb") == 2


@pytest.mark.parametrize("gpu", ["", "1g.10gb@3", "7g.80gb@0"])
def test_keep_ready_that_cannot_be_met_does_not_flap(gpu):
    world = World(node("n1", gpu), policy(keepReady={"1g.10gb": 3, "7g.80gb": 1}))
    world.run(3600)
    assert world.destroyed == []


def test_keep_ready_spares_the_idle_slice_that_leaves_room_for_the_rest():
    gpu = ",".join(f"1g.10gb@{start}" for start in range(7))
    world = World(node("n1", gpu), policy(keepReady={"1g.10gb": 1, "4g.40gb": 1}))
    world.settle()
    assert world.note("n1", "spec-gpu-0") == "4g.40gb@0,1g.10gb@4,1g.10gb@5,1g.10gb@6"


def test_keep_ready_on_a_failing_gpu_does_not_keep_writing():
    world = World(node("n1", "7g.80gb@0", "7g.80gb@0"), policy(keepReady={"1g.10gb": 1}))
    world.failing = {("n1", 0): "in use", ("n1", 1): "in use"}
    world.run(3600)
    assert world.writes == 3  # Each GPU in turn, and back to the first.


def test_keep_turns_mig_on_nowhere():
    world = World(node("n1", "whole"), pod("p", "1g.10gb"))
    assert reasons(world.settle()) == {"p": "MigOff"}
    assert world.note("n1", "spec-gpu-0") is None


def test_enable_turns_mig_on_for_each_gpu_once_it_is_idle():
    world = World(node("n1", "whole", "whole=team/a"), policy(migMode="Enable"))
    assert changes(world.plan()) == ["n1 GPU 0: turn MIG on"]
    world.settle()
    world.delete("a")
    world.add(pod("p", "7g.80gb", "7g.80gb"))
    assert changes(world.plan()) == [
        "n1 GPU 0: create 7g.80gb@0",
        "n1 GPU 1: turn MIG on; create 7g.80gb@0",
    ]


@pytest.mark.parametrize(("gpus", "switched"), [([0, 1], [1]), ([0], [0])])
def test_enable_leaves_a_whole_gpu_for_a_bound_pod_that_is_not_yet_admitted(gpus, switched):
    bound = pod("a", nodeName="n1", requests={"nvidia.com/gpu": "1"})
    world = World(node("n1", "whole", "whole"), bound, policy(migMode="Enable", gpus=gpus))
    assert [change.gpu for change in world.write().changes] == switched
    assert world.write().specs == {}


def test_a_switch_that_failed_is_reported_and_is_called_off_by_keep():
    world = World(node("n1", "whole"), policy(migMode="Enable"), pod("p", "1g.10gb"))
    world.failing["n1", 0] = "turning MIG on needs a reboot"
    assert told(world.run(3600)).endswith("MIG off on 1 of 1 GPU; turning MIG on needs a reboot.")
    assert world.writes <= 4
    world.add(policy(migMode="Keep"))
    world.write()
    assert world.note("n1", "spec-gpu-0") is None


@pytest.mark.parametrize("keeps_mode", [True, False])
@pytest.mark.parametrize("fields", [{}, {"table": None}])
def test_the_spec_survives_a_reboot(keeps_mode, fields):
    world = World(node("n1", "2g.20gb@0=team/a,3g.40gb@4"), **fields)
    world.settle()
    before = world.node("n1").status
    world.report("n1", gpus=(), states={}, holders={}, error="the driver is not loaded")
    assert world.run(600).specs == {}
    world.report("n1", gpus=before.gpus, states=before.states, error=None)
    world.reboot("n1", keeps_mode)
    world.settle()
    assert world.note("n1", "status-gpu-0") == "2g.20gb@0=free,3g.40gb@4=free"


def test_a_whole_gpu_pod_that_gets_in_after_a_reboot_is_left_alone_and_mig_returns_later():
    world = World(node("n1", "3g.40gb@4"))
    world.settle()
    world.reboot("n1", keeps_mode=False)
    world.hold("n1", 0, "whole", "team/a")
    assert changes(world.settle()) == []
    world.hold("n1", 0, "whole", None)
    world.settle()
    assert world.note("n1", "status-gpu-0") == "3g.40gb@4=free"


def test_mig_mode_is_restored_on_a_gpu_that_lists_no_profiles_while_it_is_off():
    recorded = {"spec-gpu-0": "1g.33gb@0", "spec-plan": "1-1", "status-plan": "1-1"}
    world = World(node("n1", "whole", model="NVIDIA Z900", grid=Grid(), notes=recorded))
    assert changes(world.plan()) == ["n1 GPU 0: turn MIG on"]


def test_deleting_the_policy_freezes_the_layouts_and_calls_off_what_is_in_flight():
    world = World(node("n1", "1g.10gb@0"), pod("p", "7g.80gb"))
    world.write()
    world.policies.clear()
    assert reasons(world.run(3600)) == {"p": "NoManagedNode"}
    assert (spec_keys(world, "n1"), world.created, world.destroyed) == (["spec-plan"], [], [])
    assert world.pods["p"]["status"]["nominatedNodeName"] is None


def test_a_dry_run_writes_nothing_and_says_what_it_would_do():
    rehearsal = policy(dryRun=True, migMode="Enable")
    world = World(node("n1", "1g.10gb@0", "whole=team/a"), rehearsal, pod("p", "7g.80gb"))
    decided = world.run(3600)
    assert (world.writes, decided.changes, decided.placements) == (0, (), ())
    assert list(map(str, decided.dry_run_changes)) == [
        "n1 GPU 0: remove 1g.10gb@0; create 7g.80gb@0"
    ]
    assert told(decided) == (
        "DryRun: Policy default is a dry run. Otherwise the pod would get 7g.80gb@0 on GPU 0 of "
        "node n1, at the cost of 1 idle slice."
    )


def test_turning_dry_run_on_takes_the_spec_back_and_tells_a_pod_with_a_setback_so():
    world = World(node("n1", ""), pod("p", "7g.80gb"))
    world.failing["n1", 0] = "in use"
    world.run(20)
    world.add(policy(dryRun=True))
    assert reasons(world.run(60)) == {"p": "DryRun"}
    assert spec_keys(world, "n1") == ["spec-plan"]


def test_a_live_node_is_preferred_to_one_under_a_dry_run():
    rehearsal = policy("trial", age=9000, dryRun=True, nodeSelector={"matchLabels": {"a": "b"}})
    nodes = node("n1", "", labels={"a": "b"}), node("n2", "1g.10gb@0")
    decided = World(*nodes, rehearsal, policy(), pod("p", "7g.80gb")).plan()
    assert (placed(decided), list(decided.specs)) == ({"p": "n2 0:7g.80gb@0"}, ["n2"])


def test_gpus_outside_the_policy_get_no_spec_but_their_free_slices_serve():
    pods = pod("a", "1g.10gb"), pod("b", "7g.80gb"), pod("c", "2g.20gb", age=10)
    world = World(node("n1", "1g.10gb@0", "", "whole"), policy(gpus=[1], migMode="Enable"), *pods)
    assert placed(world.write()) == {"a": "n1 0:1g.10gb@0", "b": "n1 1:7g.80gb@0"}
    assert list(world.node("n1").spec.layouts) == [1]


@pytest.mark.parametrize(("age", "winner"), [(3601, "other"), (3599, "default"), (3600, "default")])
def test_of_overlapping_policies_the_oldest_applies_and_then_the_first_by_name(age, winner):
    world = World(node("n1", ""), policy("other", age=age), policy())
    assert world.plan().specs["n1"].management.name == winner


def test_with_no_good_table_layouts_stay_and_free_slices_still_serve():
    eager = policy(migMode="Enable", keepReady={"2g.20gb": 1})
    pods = pod("a", "1g.10gb"), pod("b", "1g.10gb")
    world = World(node("n1", "1g.10gb@0", "whole"), eager, *pods, table=None)
    assert reasons(world.run(3600)) == {"b": "GeometryInvalid"}
    assert (world.where("a"), world.created, world.destroyed) == ("n1", [], [])


TWICE = node("n1", "", "")["metadata"]["annotations"]["reslice.dev/hardware"].replace(
    '"index":1', '"index":0'
)
GARBLED_STATUS = [
    ("hardware", "{", "annotation reslice.dev/hardware is garbled"),
    ("hardware", '{"version":2}', "annotation reslice.dev/hardware is garbled: version"),
    ("hardware", TWICE, "a GPU is listed twice"),
    ("status-gpu-0", "1g.10gb@0", "GPU 0: annotation reslice.dev/status-gpu-0 is garbled"),
    ("status-gpu-0", "1g.10gb@7=free", "1g.10gb@7 is no placement"),
    ("status-gpu-0", "9g.1gb@0=free", "this GPU has no profile 9g.1gb"),
    ("status-gpu-0", "7g.80gb@0=free,1g.10gb@1=used", "1g.10gb@1 overlaps another instance"),
]


@pytest.mark.parametrize(("key", "text", "cause"), GARBLED_STATUS, ids=range(len(GARBLED_STATUS)))
def test_a_garbled_status_is_reported_changes_no_gpu_and_holds_up_no_other_node(key, text, cause):
    world = World(node("n1", "", notes={key: text}), node("n2", ""), pod("p", "1g.10gb"))
    decided = world.write()
    assert cause in decided.problems["n1"][0]
    assert (decided.placements[0].node, world.node("n1").spec.layouts) == ("n2", {})
    assert world.write().specs == {}


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("spec-gpu-0", "nonsense"),
        ("spec-gpu-0", "7g.80gb@3"),
        ("spec-gpu-5", "7g.80gb@0"),
        ("spec-gpu-x", ""),
        ("spec-policy", "[]"),
        ("spec-reservations", "[{}]"),
        ("spec-reservations", '[{"pod":"a/b","uid":"u","slices":["9:whole"],"until":99999999999}]'),
    ],
)
def test_a_garbled_spec_is_written_anew_from_what_exists(key, text):
    world = World(node("n1", "1g.10gb@0", notes={key: text}))
    world.settle()
    assert spec_keys(world, "n1") == ["spec-gpu-0", "spec-plan", "spec-policy"]
    assert (world.note("n1", "spec-gpu-0"), world.created, world.destroyed) == ("1g.10gb@0", [], [])
