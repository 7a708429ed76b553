"""GPUs and placements on which NVML keeps failing."""

import random
from dataclasses import replace

import pytest

from reslice.planning.nodes.failures import (
    CREATE_SECONDS,
    DESTROY_SECONDS,
    REMEMBERED_SECONDS,
    UNEXPLAINED_SECONDS,
)
from reslice.planning.plan import PlanCache, plan
from reslice.planning.retries import NO_RETRIES
from tests.support.builders import World, changes, node, placed, pod, policy

pytestmark = pytest.mark.usefixtures("released_agent")

HOUR = 3600


def test_a_pod_moves_once_a_failure_has_lasted_and_no_sooner():
    world = World(node("n1", "", ""), pod("p", "3g.40gb"))
    world.failing["n1", 0] = "Unknown Error"
    assert placed(world.run(CREATE_SECONDS - 1)) == {"p": "n1 0:3g.40gb@4"}
    world.run(1)
    assert (world.where("p"), world.note("n1", "spec-gpu-0")) == ("n1", "")


def test_a_failure_counts_from_its_report_and_not_from_the_plan():
    world = World(node("n1", "", ""), pod("p", "3g.40gb"))
    world.write()
    world.now += 8
    world.failing["n1", 0] = "Unknown Error"
    world.run(1)
    world.failing.clear()
    decided = world.run(60)
    assert world.note("n1", "status-gpu-0") == "3g.40gb@4=used"
    assert (len(world.created), decided.retries) == (1, NO_RETRIES)


def test_another_placement_of_the_only_gpu_is_tried():
    world = World(node("n1", ""), pod("p", "3g.40gb"))
    world.jammed.add(("n1", 0, "3g.40gb@4"))
    world.run(CREATE_SECONDS)
    assert world.note("n1", "status-gpu-0") == "3g.40gb@0=used"


def test_an_instance_that_cannot_be_destroyed_is_built_around_and_still_used():
    world = World(node("n1", "1g.10gb@0,1g.10gb@1,1g.10gb@4"), pod("p", "3g.40gb"))
    world.jammed.add(("n1", 0, "1g.10gb@4"))
    assert placed(world.run(DESTROY_SECONDS - 1)) == {"p": "n1 0:3g.40gb@4"}
    world.run(1)
    world.add(node("n2", ""), pod("small", "1g.10gb"))
    world.settle()
    assert world.note("n1", "status-gpu-0") == "3g.40gb@0=used,1g.10gb@4=used"


def test_a_half_made_instance_that_cannot_be_completed_is_not_chosen_again():
    world = World(node("n1", "3g.40gb@4=incomplete"), pod("p", "3g.40gb"))
    world.jammed.add(("n1", 0, "3g.40gb@4"))
    world.run(CREATE_SECONDS)
    assert world.where("p") == "n1"


def test_a_gpu_on_which_everything_fails_is_not_searched_through_while_another_is_better():
    world = World(node("n1", "", ""), pod("p", "1g.10gb"))
    world.failing["n1", 0] = "Unknown Error"
    world.jammed.add(("n1", 1, str(world.plan().placements[0].slices[0].instance)))
    world.run(3 * CREATE_SECONDS)
    assert world.where("p") == "n1"


def test_later_pods_keep_off_a_bad_gpu_until_nothing_else_is_left_or_it_is_forgotten():
    world = World(node("n1", "", "", ""), pod("first", "7g.80gb"))
    world.failing["n1", 0] = "Unknown Error"
    world.run(60)
    world.add(pod("second", "7g.80gb"), pod("third", "7g.80gb", age=5))
    assert placed(world.plan()) == {"second": "n1 2:7g.80gb@0", "third": "n1 0:7g.80gb@0"}
    world.delete("third")
    world.now += REMEMBERED_SECONDS
    assert placed(world.plan()) == {"second": "n1 0:7g.80gb@0"}


def test_a_placement_that_works_again_is_forgiven():
    world = World(node("n1", ""), pod("p", "7g.80gb"))
    world.jammed.add(("n1", 0, "7g.80gb@0"))
    assert placed(world.run(10)) == {"p": "n1 0:7g.80gb@0"}
    world.jammed.clear()
    assert (world.settle().retries, world.where("p")) == (NO_RETRIES, "n1")


def test_whichever_of_two_bad_placements_is_mended_the_pod_gets_it():
    for mended in "3g.40gb@0", "3g.40gb@4":
        world = World(node("n1", ""), pod("p", "3g.40gb"))
        world.jammed.update({("n1", 0, "3g.40gb@0"), ("n1", 0, "3g.40gb@4")})
        world.run(HOUR)
        assert world.writes < 120
        world.jammed.remove(("n1", 0, mended))
        world.run(2 * REMEMBERED_SECONDS)
        assert world.note("n1", "status-gpu-0") == f"{mended}=used"


def test_a_pod_moves_when_the_spare_that_it_needs_cannot_be_made():
    world = World(node("n1", "2g.20gb@0=team/a", ""), pod("p", "2g.20gb"))
    world.fault("n1", 0)
    world.jammed.add(("n1", 1, "2g.20gb@4"))
    assert "2g.20gb@4" in changes(world.plan())[0]
    world.run(CREATE_SECONDS)
    assert (world.where("p"), len(world.created)) == ("n1", 2)


def test_ready_slices_move_to_a_gpu_that_works():
    world = World(node("n1", "", ""), policy(keepReady={"3g.40gb": 1}))
    world.failing["n1", 0] = "Unknown Error"
    world.run(CREATE_SECONDS)
    assert world.note("n1", "status-gpu-1") == "3g.40gb@4=free"


def test_ready_slices_that_fail_everywhere_come_to_rest():
    world = World(node("n1", "", ""), policy(keepReady={"2g.20gb": 1}))
    world.failing.update({("n1", 0): "Unknown Error", ("n1", 1): "Unknown Error"})
    world.run(60)
    writes = world.writes
    for _ in range(4):
        world.run(REMEMBERED_SECONDS)
    assert world.writes == writes


@pytest.mark.parametrize("gpu", ["", "7g.80gb@0"])
def test_a_pod_leaves_a_gpu_whose_plan_is_answered_but_not_carried_out_and_none_follows(gpu):
    world = World(node("n1", gpu, gpu), pod("p", "3g.40gb"))
    world.deaf.add(("n1", 0))
    assert placed(world.run(UNEXPLAINED_SECONDS - 1)) == {"p": "n1 0:3g.40gb@4"}
    world.run(1)
    world.add(pod("q", "3g.40gb"))
    world.settle()
    assert world.note("n1", "status-gpu-1") == "3g.40gb@0=used,3g.40gb@4=used"


@pytest.mark.parametrize("gpu", ["", "1g.10gb@0"])
def test_the_only_gpu_is_asked_ever_less_often_but_never_given_up_if_it_ignores_its_plans(gpu):
    world = World(node("n1", gpu), pod("p", "7g.80gb"))
    world.deaf.add(("n1", 0))
    assert world.run(UNEXPLAINED_SECONDS).problems["n1"] == (
        "GPU 0: its agent has answered the plan without carrying it out",
    )
    world.run(HOUR)
    assert world.writes < 60
    world.deaf.clear()
    world.run(330)
    assert world.where("p") == "n1"


def test_a_slow_rebuild_after_a_reboot_is_no_failure():
    world = World(node("n1", "3g.40gb@4"))
    world.settle()
    world.reboot("n1", keeps_mode=True)
    world.deaf.add(("n1", 0))
    assert (world.run(HOUR).retries, world.note("n1", "spec-gpu-0")) == (NO_RETRIES, "3g.40gb@4")


def test_another_error_of_the_gpu_passes_for_a_failure_only_unreported(released_agent):
    world = World(node("n1", "3g.40gb@4"))
    world.settle()
    world.reboot("n1", keeps_mode=True)
    world.report("n1", gpu_errors={0: "1g.10gb@0 is not offered: the fabric is not ready"})
    assert bool(world.plan().retries.gpus) == released_agent


def test_a_hung_gpu_holds_up_no_pod_of_the_others_before_or_after_the_agent_notices():
    world = World(node("n1", "", "", ""), pod("p", "7g.80gb"))
    world.deaf.add(("n1", 0))
    world.write()
    world.add(pod("q", "7g.80gb"))
    world.write()
    world.comply()
    world.report("n1", plan=None)  # A job that still runs keeps the plan unanswered.
    world.now += 10
    assert placed(world.write()) == {"p": "n1 0:7g.80gb@0", "q": "n1 1:7g.80gb@0"}
    world.lose("n1", 0, "cannot create 7g.80gb@0: NVML has not answered in 10 s")
    world.settle()
    writes = world.writes
    world.run(HOUR)
    assert (world.where("p"), world.where("q"), world.writes) == ("n1", "n1", writes)


def test_a_memory_of_unchanged_nodes_neither_hides_a_failure_nor_recalls_one():
    world, memory = World(node("n1", "", ""), pod("p", "3g.40gb")), PlanCache()
    world.failing["n1", 0] = "Unknown Error"
    world.write()
    world.comply()
    first = world.snapshot()
    decided = plan(first, memory)
    later = replace(first, now=decided.review_at, retries=decided.retries)
    assert placed(plan(later, memory)) == {"p": "n1 1:3g.40gb@4"}
    assert placed(plan(replace(later, retries=NO_RETRIES), memory)) == {"p": "n1 0:3g.40gb@4"}


@pytest.mark.parametrize("seed", range(15))
def test_whatever_fails_pods_find_the_sound_gpus_and_the_cluster_then_rests(seed):
    chance = random.Random(seed)
    layouts = ["", "7g.80gb@0", "1g.10gb@0,3g.40gb@4", "2g.20gb@0=team/a,1g.10gb@6"]
    profiles = chance.choices(["1g.10gb", "2g.20gb", "3g.40gb", "7g.80gb"], k=2)
    world = World(
        node("n1", *chance.sample(layouts, 2)),
        node("n2", *chance.choices(layouts[:3], k=3)),
        policy(keepReady=chance.choice([{}, {"2g.20gb": 1}])),
        *(pod(f"p{n}", profile) for n, profile in enumerate(profiles)),
    )
    for place in ("n1", 0), ("n1", 1), ("n2", chance.randrange(3)):
        match chance.randrange(3):
            case 0:
                world.failing[place] = "Unknown Error"
            case 1:
                world.deaf.add(place)
            case 2:
                world.jammed |= {(*place, i) for i in ("1g.10gb@6", "3g.40gb@4", "7g.80gb@0")}
    world.silent.update(chance.choice([[], ["n1"]]))
    world.run(90)
    assert world.where("p0")
    assert world.where("p1")
    world.run(2 * REMEMBERED_SECONDS)
    writes = world.writes
    world.run(2 * REMEMBERED_SECONDS)
    world.run(2 * REMEMBERED_SECONDS)
    assert world.writes == writes
