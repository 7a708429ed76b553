"""Nodes that are dead or garbled, and planners whose clocks differ."""

import json

import pytest

from reslice.model.layouts import Instance
from reslice.planning.nodes.progress import ANSWER_SECONDS, LATE_SECONDS
from tests.support.builders import START, World, node, placed, pod, reasons, told

HOUR = 3600
SMALL = "nvidia.com/mig-1g.10gb"


def notes(world, name):
    return world.nodes[name]["metadata"]["annotations"]


def allocatable(world, name):
    return world.nodes[name]["status"]["allocatable"]


def before_the_carve(world):
    pass


def during_the_carve(world):
    world.report("n1", states={0: {Instance.parse("7g.80gb@0"): "incomplete"}})


def after_the_carve(world):
    world.report("n1", states={0: {Instance.parse("7g.80gb@0"): "free"}})
    allocatable(world, "n1")["nvidia.com/mig-7g.80gb"] = "0"


def after_its_answer(world):
    after_the_carve(world)
    world.report("n1", plan=world.note("n1", "spec-plan"))


@pytest.mark.parametrize("new_leader", [False, True])
@pytest.mark.parametrize(
    "dies", [before_the_carve, during_the_carve, after_the_carve, after_its_answer]
)
def test_whenever_an_agent_dies_its_pod_moves_and_no_other_follows_until_it_returns(
    dies, new_leader
):
    world = World(node("n1", ""), node("n2", "", ""), pod("p", "7g.80gb"))
    assert placed(world.write()) == {"p": "n1 0:7g.80gb@0"}
    world.silent.add("n1")
    dies(world)
    world.run(ANSWER_SECONDS)
    assert world.where("p") == "n2"
    if new_leader:
        del world.fields["retries"]
    world.add(pod("q", "7g.80gb"))
    world.settle()
    assert world.where("q") == "n2"
    writes = world.writes
    assert (world.run(HOUR).review_at, world.writes) == (None, writes)
    world.silent.clear()
    allocatable(world, "n1").pop("nvidia.com/mig-7g.80gb", None)
    world.add(pod("r", "7g.80gb"))
    world.settle()
    assert world.where("r") == "n1"


def test_a_node_that_is_late_with_its_answer_is_the_last_resort_for_new_pods():
    world = World(node("n1", ""), node("n2", ""), pod("p", "1g.10gb"))
    world.silent.add("n1")
    world.run(LATE_SECONDS)
    world.add(pod("q", "1g.10gb"))
    assert [placement.node for placement in world.plan().placements] == ["n1", "n2"]


def test_a_pod_is_told_when_the_only_slice_is_one_that_the_kubelet_no_longer_offers():
    world = World(node("n1", "1g.10gb@0"))
    world.settle()
    world.silent.add("n1")
    allocatable(world, "n1")[SMALL] = "0"
    world.add(pod("p", "1g.10gb"))
    assert told(world.run(20)).startswith(
        "CarveFailed: Node n1 did not provide 1g.10gb@0 on GPU 0: its kubelet offers 0 slices"
    )


def test_a_pod_leaves_a_node_that_is_not_ready_at_once():
    world = World(node("n1", ""), node("n2", ""), pod("p", "7g.80gb"))
    world.write()
    world.nodes["n1"]["status"]["conditions"][0]["status"] = "Unknown"
    assert placed(world.write()) == {"p": "n2 0:7g.80gb@0"}


@pytest.mark.parametrize("done", [None, "garbage", "1-999999999999"])
@pytest.mark.parametrize("plan_id", ["garbage", "", "0-1", f"{START + HOUR}-1", "9" * 12 + "-1"])
def test_a_plan_with_a_garbled_or_future_id_expires_like_any_other(plan_id, done):
    world = World(node("n1", ""), node("n2", ""), pod("p", "7g.80gb"))
    world.silent.add("n1")
    world.write()
    notes(world, "n1")["reslice.dev/spec-plan"] = plan_id
    world.report("n1", plan=done)
    world.run(ANSWER_SECONDS)
    assert world.where("p") == "n2"


@pytest.mark.parametrize("skew", [-HOUR, -5, 5, HOUR])
@pytest.mark.parametrize("is_dead", [False, True])
def test_a_new_leader_with_another_clock_serves_the_pod_with_at_most_one_more_carve(skew, is_dead):
    world = World(node("n1", ""), node("n2", ""), pod("p", "7g.80gb"))
    world.write()
    world.silent.update(["n1"] * is_dead)
    world.now += skew
    decided = world.run(ANSWER_SECONDS + 5)
    assert world.where("p")
    assert len(world.created) <= 2
    assert bool(decided.problems["n1"]) == is_dead


@pytest.mark.parametrize("gpu", ["", "1g.10gb@0=team/p"])
def test_a_reservation_that_ends_far_in_the_future_lapses_on_time(gpu):
    world = World(node("n1", gpu), pod("p", "3g.40gb"))
    world.picky.add("p")
    world.settle()
    stored = json.loads(world.note("n1", "spec-reservations"))
    notes(world, "n1")["reslice.dev/spec-reservations"] = json.dumps(
        [{**stored[0], "until": 2**39}]
    )
    assert reasons(world.run(20)) == {"p": "SliceNotTaken"}


def test_a_clock_that_is_set_back_does_not_lengthen_a_pause():
    world = World(node("n1", ""), node("n2", ""), pod("p", "3g.40gb"))
    world.picky.add("p")
    world.run(20)
    world.now -= HOUR
    assert placed(world.run(2)) == {"p": "n2 0:3g.40gb@4"}
