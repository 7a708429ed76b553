"""Whole GPUs as demand, and `migMode: Auto`."""

import pytest

from reslice.model.layouts import Grid
from reslice.planner.notices import PodNotices
from reslice.planning.nodes.modes import AFTER_FAILURE, SETTLING_SECONDS, TRYING_SECONDS
from tests.support.builders import (
    A100,
    World,
    asking,
    changes,
    node,
    placed,
    pod,
    policy,
    reasons,
    told,
)

GPU = "nvidia.com/gpu"
AUTO = policy(migMode="Auto")
IN_USE = "cannot turn MIG on: In use by another client"
IN_A_VM = {0: {"switch_needs_reboot": True}}
# GPUs 0 and 1, and 2 and 3, are pairs.
PAIRS = {
    gpu: {
        "links": tuple(0 if other == gpu else 100 if other == gpu ^ 1 else 10 for other in range(4))
    }
    for gpu in range(4)
}


def whole(name, count=1, **options):
    return asking(name, GPU, count, **options)


def modes(world, name="n1"):
    states = world.node(name).status.states
    return ["whole" if "whole" in map(str, states[gpu]) else "MIG" for gpu in sorted(states)]


def switches(world):
    return (world.created + world.destroyed).count("whole")


def events(world):
    snapshot, decided = world.snapshot(), world.plan()
    notices = filter(None, map(PodNotices(snapshot, decided, ()).of, snapshot.pods))
    return {notice.subject.name: notice.message for notice in notices}


def test_whole_gpus_go_by_priority_also_where_they_have_no_mig():
    gpus = node("n1", "whole", "whole=team/a", "whole", model="NVIDIA L4")
    decided = World(gpus, whole("low"), whole("high", 2, priority=5)).plan()
    assert placed(decided) == {"high": "n1 0:whole 2:whole"}
    assert told(decided) == (
        "Full: No place for 1 x nvidia.com/gpu. Node n1 has 0 of 3 GPUs free, and the pod needs 1. "
        "In the way: GPU 0 (pod high), GPU 1 (pod a), GPU 2 (pod high)."
    )


WAITS = {
    "MigOn: has MIG on on 1 of 2 GPUs; set migMode: Auto in policy default, which has Keep.": [
        node("n1", "whole=team/a", "")
    ],
    "MigOn: has MIG on on 1 of 1 GPU; set migMode: Auto in policy default, which has Enable.": [
        node("n1", "1g.10gb@0=team/a"),
        policy(migMode="Enable"),
    ],
    "MigOn: has MIG on on 2 of 2 GPUs; cover GPU 1 in policy default, with migMode: Auto.": [
        node("n1", "1g.10gb@0=team/a", ""),
        policy(migMode="Auto", gpus=[0]),
    ],
    "Full: has 0 of 2 GPUs free, and the pod needs 1. In the way: 1g.10gb@2 on GPU 1 (pod c).": [
        node("n1", "1g.10gb@0=team/a,1g.10gb@1=team/b", "1g.10gb@2=team/c"),
        AUTO,
    ],
    "NodeFiltered: is cordoned.": [node("n1", "whole", unschedulable=True)],
}


@pytest.mark.parametrize("expected", WAITS)
def test_a_pod_that_waits_for_a_whole_gpu_is_told_why(expected):
    message = told(World(*WAITS[expected], whole("p")).plan())
    assert message.replace("No place for 1 x nvidia.com/gpu. Node n1 ", "") == expected


def test_more_gpus_than_a_node_has_are_too_large():
    message = told(World(node("n1", "whole", ""), AUTO, whole("p", 3)).plan())
    assert message.startswith("TooLarge")
    assert message.endswith("it has 2 GPUs.")


def test_a_pod_that_is_meant_for_another_plugin_gets_no_event():
    foreign = node("t4", labels={"pool": "t4"})
    foreign["status"]["allocatable"][GPU] = "4"
    ours = node("n1", "whole=team/a", labels={"pool": "ours"})
    pods = whole("theirs", nodeSelector={"pool": "t4"}), whole("any"), asking("fpga", "a.io/fpga")
    world = World(foreign, ours, policy(nodeSelector={"matchLabels": {"pool": "ours"}}), *pods)
    assert events(world).keys() == {"any"}
    assert events(world)["any"].endswith(f"leaves out 1 node where another plugin offers {GPU}.")
    world.add(policy(dryRun=True))
    assert events(world).keys() <= {"t4"}
    world.policies.clear()
    assert events(world) == {}


def test_installing_auto_changes_no_gpu_and_names_no_mode_for_a_whole_one():
    world = World(node("n1", "whole", "", "1g.10gb@0", "whole=team/a"), AUTO)
    world.run(3600)
    assert (world.created, world.destroyed, world.writes) == ([], [], 1)
    assert list(world.node("n1").spec.layouts) == [1, 2]


def test_auto_switches_as_few_gpus_as_the_pods_need_in_both_directions():
    world = World(node("n1", "whole", "whole"), AUTO, pod("a", "3g.40gb"), pod("b", "3g.40gb"))
    assert changes(world.plan()) == ["n1 GPU 0: turn MIG on; create 3g.40gb@0, 3g.40gb@4"]
    world.run(3600)
    world.delete("a")
    world.delete("b")
    world.run(3600)
    assert modes(world) == ["MIG", "whole"]
    world.add(whole("c", 2))
    assert changes(world.plan()) == ["n1 GPU 0: remove 3g.40gb@0, 3g.40gb@4; turn MIG off"]
    assert events(world) == {"c": "Turning MIG off to provide GPU 0, GPU 1 of node n1."}
    world.settle()
    assert (world.where("c"), switches(world)) == ("n1", 2)


def test_a_switch_costs_more_than_any_number_of_idle_slices():
    small = ",".join(f"1g.10gb@{start}" for start in range(7))
    world = World(node("n1", "whole"), node("n2", small), AUTO, pod("p", "7g.80gb"))
    assert placed(world.plan()) == {"p": "n2 0:7g.80gb@0"}


def test_a_gpu_that_has_just_switched_keeps_its_mode_also_under_a_new_planner():
    world = World(node("n1", "whole"), AUTO, pod("a", "1g.10gb"))
    world.settle()
    world.delete("a")
    world.add(whole("b"))
    world.fields.clear()
    assert told(world.run(SETTLING_SECONDS - 1)) == (
        "ModeSettling: No place for 1 x nvidia.com/gpu. Node n1 has MIG on on 1 of 1 GPU. "
        "GPU 0 has just been switched, and keeps its mode until 08:02:00 UTC."
    )
    world.run(1)
    assert world.where("b") == "n1"
    world.run(3600)
    assert world.note("n1", "spec-reservations") is None


def test_pods_that_never_take_their_devices_cause_few_switches():
    world = World(node("n1", "whole"), AUTO, pod("a", "1g.10gb"), whole("b"))
    world.picky = {"a", "b"}
    world.run(24 * 3600)
    assert 2 <= switches(world) <= 2 * 11  # The pauses between attempts leave each pod 11 in a day.


def test_keep_ready_turns_mig_on_but_keeps_no_pod_waiting():
    world = World(node("n1", "whole", "whole"), policy(migMode="Auto", keepReady={"1g.10gb": 1}))
    world.settle()
    assert modes(world) == ["MIG", "whole"]
    world.add(whole("p", 2))
    world.settle()
    assert world.where("p") == "n1"
    world.delete("p")
    world.run(SETTLING_SECONDS + 1)
    assert sorted(modes(world)) == ["MIG", "whole"]


def test_keep_ready_leaves_a_whole_gpu_alone_while_a_pod_waits_for_more():
    ready = policy(migMode="Auto", keepReady={"1g.10gb": 1})
    assert changes(World(node("n1", "whole", "whole=team/a"), ready, whole("p", 2)).plan()) == []


@pytest.mark.parametrize(
    ("gpu", "bound", "waiting"),
    [
        ("whole", whole("a", nodeName="n1"), pod("p", "1g.10gb")),
        ("1g.10gb@0", pod("a", "1g.10gb", nodeName="n1"), whole("p")),
        ("whole=used", pod("a"), pod("p", "1g.10gb")),
        ("1g.10gb@0=used", pod("a"), whole("p")),
    ],
    ids=["awaited whole", "awaited slice", "process on the GPU", "process in a slice"],
)
def test_a_gpu_that_is_awaited_or_has_a_process_is_not_switched(gpu, bound, waiting):
    decided = World(node("n1", gpu), AUTO, bound, waiting).plan()
    assert (changes(decided), reasons(decided)) == ([], {"p": "Full"})


def test_a_pod_that_gets_there_first_calls_the_switch_off():
    world = World(node("n1", "whole"), AUTO, pod("p", "1g.10gb"))
    world.write()
    world.hold("n1", 0, "whole", "team/a")
    world.settle()
    assert (world.note("n1", "spec-gpu-0"), switches(world)) == ("whole", 0)
    world.hold("n1", 0, "whole", None)
    world.settle()
    assert world.where("p") == "n1"


@pytest.mark.parametrize("mode", ["Keep", "Auto"])
@pytest.mark.parametrize(
    ("gpu", "waiting"),
    [
        ("3g.20gb@0,3g.20gb@4", whole("p")),
        ("3g.20gb@0=team/a", whole("p")),
        ("whole", pod("p", "3g.20gb")),
    ],
)
def test_a_gpu_that_would_need_a_reboot_is_never_switched(mode, gpu, waiting):
    world = World(node("n1", gpu, model=A100, traits=IN_A_VM), policy(migMode=mode), waiting)
    message = told(world.run(3600))
    assert message.startswith("NeedsReboot")
    assert message.endswith("would need a reboot.")
    assert (world.created, world.destroyed) == ([], [])


def test_a_switch_that_fails_is_taken_back_and_another_gpu_serves():
    world = World(node("n1", "whole", "whole"), AUTO, pod("p", "1g.10gb"))
    world.failing["n1", 0] = IN_USE
    assert world.settle().placements[0].trouble == IN_USE
    decided = world.run(TRYING_SECONDS)
    assert (world.where("p"), modes(world)) == ("n1", ["whole", "MIG"])
    assert world.note("n1", "spec-gpu-0") == "whole"
    assert IN_USE in decided.problems["n1"][0]


@pytest.mark.parametrize(("gpu", "waiting"), [("whole", pod("p", "1g.10gb")), ("", whole("p"))])
def test_a_switch_that_keeps_failing_is_tried_ever_less_often(gpu, waiting):
    world = World(node("n1", gpu), AUTO, waiting)
    world.failing["n1", 0] = "in use"
    world.run(TRYING_SECONDS)
    world.fields.clear()
    assert told(world.plan()).endswith(
        "cannot switch GPU 0: in use. That makes 1 attempt, and there is no other before "
        "08:01:05 UTC."
    )
    assert "That makes 6 attempts" in told(world.run(3600))
    del world.failing["n1", 0]
    world.run(32 * AFTER_FAILURE.first)
    assert world.where("p") == "n1"


def test_an_agent_that_answers_without_turning_mig_off_is_not_asked_without_end():
    world = World(node("n1", "1g.10gb@0"), AUTO, whole("p"))
    world.deaf.add(("n1", 0))
    assert "without carrying it out" in told(world.run(3600))
    assert world.writes < 40


def test_the_recorded_mode_returns_after_a_reboot():
    world = World(node("n1", "3g.40gb@4", "whole"), AUTO)
    world.settle()
    world.reboot("n1", keeps_mode=False)
    world.settle()
    assert world.note("n1", "status-gpu-0") == "3g.40gb@4=free"
    assert modes(world) == ["MIG", "whole"]


def test_slices_that_someone_made_on_a_whole_gpu_are_adopted():
    done = {"spec-gpu-0": "whole", "spec-plan": "1-1", "status-plan": "1-1"}
    world = World(node("n1", "1g.10gb@0", notes=done), AUTO)
    world.settle()
    assert (world.note("n1", "spec-gpu-0"), world.destroyed) == ("1g.10gb@0", [])


def test_the_gpu_whose_partner_is_taken_is_carved_first():
    gpus = node("n1", "whole", "whole", "whole", "whole=team/a", traits=PAIRS)
    assert placed(World(gpus, AUTO, pod("p", "1g.10gb")).plan()) == {"p": "n1 2:1g.10gb@6"}


def test_the_gpu_that_is_turned_whole_is_the_partner_of_the_one_that_is():
    gpus = node("n1", "", "", "", "whole", traits=PAIRS)
    assert placed(World(gpus, AUTO, whole("p", 2)).plan()) == {"p": "n1 2:whole 3:whole"}


@pytest.mark.parametrize(
    ("gpu", "starving", "later"),
    [
        ("1g.10gb@0=team/a", whole("p", age=4000), pod("next", "1g.10gb", age=5)),
        ("whole=team/a", pod("p", "1g.10gb", age=4000), whole("next", age=5)),
    ],
    ids=["whole behind slices", "slice behind whole GPUs"],
)
def test_a_gpu_is_held_for_a_pod_that_pods_of_the_other_mode_overtake(gpu, starving, later):
    world = World(node("n1", gpu), AUTO, starving)
    assert reasons(world.settle()) == {"p": "SpaceHeld"}
    world.add(later)
    world.delete("a")
    world.schedule()
    world.settle()
    assert (world.where("p"), world.where("next")) == ("n1", None)


def test_a_dry_run_of_auto_says_what_it_would_switch():
    world = World(node("n1", "1g.10gb@0"), policy(migMode="Auto", dryRun=True), whole("p"))
    assert told(world.run(60)).endswith("1 idle slice and the MIG mode of 1 GPU.")
    assert world.writes == 0


def test_one_gpu_that_lists_no_profiles_while_whole_is_switched_to_find_them():
    nodes = [node(n, "whole", "whole", model="NVIDIA Z900", grid=Grid()) for n in ("n1", "n2")]
    world = World(*nodes, AUTO)
    assert changes(world.settle()) == []
    world.add(pod("p", "1g.33gb"))
    assert changes(world.write()) == changes(world.write()) == ["n1 GPU 0: turn MIG on"]
    world.run(3600)
    assert switches(world) == 1
