"""What happens between a plan and the pod that it was made for."""

import pytest

from reslice.model.layouts import Instance
from reslice.model.pods import Nomination
from reslice.planning.nominations import nominations
from tests.support.builders import (
    REFUSED,
    World,
    changes,
    node,
    placed,
    pod,
    policy,
    reasons,
    running,
    told,
)

HOUR = 3600
LEAVING = {"deletionTimestamp": "2027-01-15T08:00:00Z"}


@pytest.mark.parametrize("admitted", [False, True])
def test_the_slice_of_a_bound_pod_is_kept_while_the_node_still_shows_it_free(admitted):
    world = World(node("n1", "3g.40gb@4"), pod("a", "3g.40gb"), pod("big", "7g.80gb", priority=9))
    world.bind("a", "n1", admitted=admitted)
    world.add(pod("twin", "3g.40gb"))
    decided = world.plan()
    assert reasons(decided) == {"big": "Full"}
    assert changes(decided) == ["n1 GPU 0: create 3g.40gb@0"]


def test_a_bound_pod_that_the_node_shows_as_a_holder_is_counted_once():
    gpu = "3g.40gb@0,3g.40gb@4=team/a"
    world = World(node("n1", gpu), pod("a", "3g.40gb", nodeName="n1"), pod("b", "3g.40gb"))
    assert placed(world.plan()) == {"b": "n1 0:3g.40gb@0"}


def test_a_pod_whose_admission_shows_on_the_node_first_is_not_carved_for_again():
    world = World(node("n1", ""), pod("p", "3g.40gb"))
    world.write()
    world.comply()
    world.hold("n1", 0, "3g.40gb@4", "team/p")
    for _ in range(3):
        decided = world.write()
        assert (decided.changes, decided.waiting, decided.specs) == ((), (), {})
    world.bind("p", "n1", admitted=True)
    world.write()
    assert world.note("n1", "spec-reservations") is None


def test_a_pod_with_the_name_of_a_lingering_holder_causes_no_storm_of_writes():
    world = World(node("n1", "3g.40gb@4=team/db-0"), pod("db-0", "2g.20gb"))
    world.write()
    assert [world.write().specs for _ in range(3)] == [{}] * 3
    world.run(60)
    assert (world.where("db-0"), len(world.created)) == ("n1", 1)


def test_a_slice_that_is_not_advertised_is_made_up_for_since_its_holder_still_counts():
    lost = node("n1", "1g.10gb@0=team/a", "", notes={"status-gpu-0": "garbage"})
    world = World(lost, pod("p", "1g.10gb"))
    world.picky.add("p")
    world.settle()
    assert len(world.created) == 2


def test_a_carve_in_flight_is_not_repeated_or_given_to_a_later_pod_of_higher_priority():
    world = World(node("n1", ""), pod("first", "3g.40gb"))
    world.write()
    world.add(pod("urgent", "7g.80gb", priority=9), pod("second", "3g.40gb"))
    decided = world.write()
    assert placed(decided) == {"first": "n1 0:3g.40gb@4", "second": "n1 0:3g.40gb@0"}
    assert reasons(decided) == {"urgent": "Full"}


def test_the_place_of_a_pod_that_is_deleted_in_flight_goes_to_the_next():
    world = World(node("n1", ""), pod("first", "3g.40gb"), pod("next", "7g.80gb"))
    world.write()
    world.delete("first")
    assert changes(world.write()) == ["n1 GPU 0: create 7g.80gb@0"]


def test_a_slow_carve_keeps_its_reservation():
    world = World(node("n1", ""), node("n2", ""), pod("p", "3g.40gb"))
    world.silent.add("n1")
    assert placed(world.run(29)) == {"p": "n1 0:3g.40gb@4"}
    world.silent.clear()
    world.settle()
    assert (world.where("p"), world.created) == ("n1", ["3g.40gb@4"])


def test_a_stolen_slice_is_replaced_at_once():
    world = World(node("n1", ""), pod("p", "3g.40gb"))
    world.write()
    world.comply()
    world.add(pod("thief", "3g.40gb", nodeName="n1"))
    assert placed(world.write()) == {"p": "n1 0:3g.40gb@0"}
    world.hold("n1", 0, "3g.40gb@4", "team/thief")
    assert world.write().specs == {}


def test_when_a_pod_takes_a_doomed_slice_the_carve_moves():
    world = World(node("n1", "1g.10gb@0,1g.10gb@1,1g.10gb@4"), pod("p", "3g.40gb"))
    assert placed(world.write()) == {"p": "n1 0:3g.40gb@4"}
    world.add(running("quick", "n1", "1g.10gb"))
    world.hold("n1", 0, "1g.10gb@4", "team/quick")
    world.comply()
    world.settle()
    assert world.note("n1", "status-gpu-0") == "3g.40gb@0=used,1g.10gb@4=used"


def test_an_agent_that_gave_way_to_a_pod_which_has_already_ended_is_asked_again():
    world = World(node("n1", "1g.10gb@0"), pod("p", "7g.80gb"))
    world.write()
    world.report("n1", plan=world.note("n1", "spec-plan"))
    world.settle()
    assert world.where("p") == "n1"


def test_an_instance_that_someone_else_made_is_adopted():
    world = World(node("n1", ""))
    world.settle()
    world.report("n1", states={0: {Instance("2g.20gb", 2): "free"}})
    world.settle()
    assert (world.note("n1", "spec-gpu-0"), world.destroyed) == ("2g.20gb@2", [])


def test_a_failed_carve_is_explained_and_tried_on_another_gpu_once_there_is_one():
    world = World(node("n1", "", "7g.80gb@0=team/a"), pod("p", "7g.80gb"))
    world.failing["n1", 0] = "NVML: in use"
    assert told(world.run(20)) == (
        "CarveFailed: Node n1 did not provide 7g.80gb@0 on GPU 0: NVML: in use. "
        "That makes 1 attempt; another follows after 2 s if there is a place to try."
    )
    world.delete("a")
    world.settle()
    assert (world.note("n1", "status-gpu-1"), world.note("n1", "spec-gpu-0")) == (
        "7g.80gb@0=used",
        "",
    )


def test_a_carve_that_fails_once_is_left_to_the_agents_retry():
    world = World(node("n1", "", ""), pod("p", "3g.40gb"))
    world.failing["n1", 0] = "NVML: in use"
    world.settle()
    world.failing.clear()
    world.settle()
    assert world.note("n1", "status-gpu-0") == "3g.40gb@4=used"


def test_a_new_pod_avoids_a_gpu_that_reports_an_error():
    world = World(node("n1", ""), node("n2", ""), pod("first", "1g.10gb"))
    world.failing["n1", 0] = "NVML: in use"
    world.settle()
    world.add(pod("second", "1g.10gb"))
    world.settle()
    assert world.where("second") == "n2"


def test_a_pod_runs_within_minutes_of_the_repair_of_a_gpu_that_failed_for_hours():
    world = World(node("n1", ""), pod("p", "3g.40gb"))
    world.failing["n1", 0] = "NVML: in use"
    world.run(2 * HOUR)
    assert world.writes < 100
    world.failing.clear()
    world.run(320)
    assert world.where("p") == "n1"


def test_a_silent_agent_loses_its_pod_to_another_node_and_is_used_again_once_it_answers():
    world = World(node("n1", ""), node("n2", ""), pod("p", "7g.80gb"))
    world.silent.add("n1")
    world.run(30)
    assert world.where("p") == "n2"
    world.add(pod("q", "7g.80gb"))
    writes = world.writes
    assert reasons(world.run(HOUR)) == {"q": "Full"}
    assert world.writes == writes
    world.silent.clear()
    world.settle()
    assert world.where("q") == "n1"


def test_a_stream_of_pods_does_not_restart_the_clock_of_a_silent_agent():
    world = World(node("n1", ""))
    world.silent.add("n1")
    for number in range(6):
        world.add(pod(f"p{number}", "1g.10gb"))
        decided = world.run(5)
    assert set(reasons(decided).values()) == {"NodeUnavailable"}
    assert decided.problems["n1"] == ("its agent has not finished a plan within 30 s",)


def test_a_pod_that_never_takes_its_slice_gets_one_on_each_node_and_then_peace():
    world = World(*(node(f"n{i}", "", "") for i in range(3)), pod("p", "3g.40gb"))
    world.picky.add("p")
    assert told(world.run(20)) == (
        "SliceNotTaken: Node n0 offered 3g.40gb@4 on GPU 0, but the scheduler did not place the "
        "pod there; its FailedScheduling Event says why. "
        "That makes 1 attempt; another follows after 2 s if there is a place to try."
    )
    decided = world.run(48 * HOUR)
    assert (len(world.created), decided.review_at) == (3, None)
    assert reasons(decided) == {"p": "SliceNotTaken"}
    assert world.pods["p"]["status"]["nominatedNodeName"] is None


@pytest.mark.parametrize("keep_ready", [{}, {"1g.10gb": 2}])
def test_two_such_pods_that_fight_over_one_gpu_cause_a_handful_of_carves_a_day(keep_ready):
    pods = pod("a", "7g.80gb"), pod("b", "4g.40gb")
    world = World(node("n1", ""), *pods, policy(keepReady=keep_ready))
    world.picky.update("ab")
    world.run(6 * HOUR)
    early = sum(not made.startswith("1g") for made in world.created)
    world.run(24 * HOUR)
    assert early <= 16
    assert sum(not made.startswith("1g") for made in world.created) - early <= 8


def test_nor_does_one_carve_in_turns_with_a_keep_ready_that_only_partly_fits():
    ready = policy(keepReady={"1g.10gb": 7})
    world = World(node("n1", "1g.10gb@0=team/x"), ready, pod("a", "3g.40gb"))
    world.picky.add("a")
    world.run(6 * HOUR)
    early = len(world.created)
    world.run(24 * HOUR)
    assert sum(made.startswith("3g") for made in world.created[early:]) <= 4


def test_nor_do_two_for_which_the_scheduler_preempts_nobody():
    needs = {"priority": 10, "requests": {"cpu": "8"}}
    pods = pod("a", "7g.80gb", **needs), pod("b", "3g.40gb", **needs)
    world = World(node("n1", ""), running("hog", "n1", requests={"cpu": "60"}), *pods)
    world.picky.update("ab")
    world.run(6 * HOUR)
    early = len(world.created)
    world.run(24 * HOUR)
    assert len(world.created) - early <= 8


def test_such_a_pod_does_not_keep_others_from_the_gpu():
    world = World(node("n1", ""), pod("stuck", "7g.80gb", priority=9), pod("p", "1g.10gb"))
    world.picky.add("stuck")
    world.run(20)
    assert world.where("p") == "n1"


def nominated(name, profile, to, **options):
    return pod(name, profile, status={"conditions": [REFUSED], "nominatedNodeName": to}, **options)


def asked(world, enabled=True):
    snapshot = world.snapshot()
    return {p.name: n for p, n in nominations(snapshot.pods, world.plan(), enabled)}


def test_a_pod_is_nominated_only_for_a_carve_and_only_if_that_is_enabled():
    world = World(node("n1", "1g.10gb@0"), pod("ready", "1g.10gb"), pod("carved", "3g.40gb"))
    assert asked(world) == {"carved": Nomination(node="n1", times=1)}
    assert asked(world, enabled=False) == {}
    world.write()
    assert asked(world) == {}
    assert asked(world, enabled=False) == {"carved": Nomination(node=None, times=1)}


def test_a_nomination_that_the_scheduler_keeps_clearing_is_set_three_times():
    world = World(node("n1", ""), pod("p", "3g.40gb"))
    seen = []
    for _ in range(5):
        world.write()
        seen.append(world.pods["p"]["status"].pop("nominatedNodeName", None))
    assert seen == ["n1", "n1", "n1", None, None]


def test_our_note_of_a_cleared_nomination_goes_when_the_pod_is_meant_for_another_node():
    note = {"annotations": {"reslice.dev/nomination": '{"node":"n1","times":1}'}}
    world = World(node("n2", "3g.40gb@4"), pod("p", "3g.40gb", metadata=note))
    assert asked(world) == {"p": Nomination(node=None, times=1)}


def test_the_slice_that_the_scheduler_frees_for_a_pod_is_kept_for_it():
    victim = running("victim", "n1", "3g.40gb", metadata=LEAVING)
    urgent = nominated("urgent", "3g.40gb", "n1", priority=5)
    world = World(node("n1", "4g.40gb@0=team/a,3g.40gb@4=team/victim"), victim, urgent)
    assert told(world.write()) == (
        "Preempting: The scheduler is making room for 3g.40gb on node n1, "
        "where 1 pod must first end."
    )
    world.delete("victim")
    world.add(pod("rival", "2g.20gb", priority=9))
    decided = world.plan()
    assert (placed(decided), changes(decided)) == ({"urgent": "n1 0:3g.40gb@4"}, [])
    assert asked(world) == {}


def test_that_slice_is_kept_even_if_a_carve_for_the_pod_is_in_flight_elsewhere():
    nodes = node("n1", "7g.80gb@0=team/victim"), node("n2", "")
    world = World(*nodes, pod("urgent", "7g.80gb", priority=5))
    assert placed(world.write()) == {"urgent": "n2 0:7g.80gb@0"}
    world.pods["urgent"]["status"]["nominatedNodeName"] = "n1"
    world.delete("victim")
    world.add(pod("rival", "2g.20gb"))
    assert [change.node for change in world.plan().changes] == ["n2"]


def test_a_foreign_nomination_is_never_overwritten_and_does_not_stop_a_carve():
    unrelated = running("web", "n1", metadata=LEAVING)
    world = World(node("n1", ""), unrelated, nominated("p", "3g.40gb", "n1"))
    assert (placed(world.plan()), asked(world)) == ({"p": "n1 0:3g.40gb@4"}, {})


def test_a_foreign_nomination_on_a_failing_gpu_causes_no_storm_of_writes():
    nominee = pod("nominee", "7g.80gb", age=50)
    nominee["status"]["nominatedNodeName"] = "n1"
    world = World(node("n1", "1g.10gb@0"), pod("first", "7g.80gb"), nominee)
    world.failing["n1", 0] = "in use"
    world.settle()
    writes = world.writes

    assert placed(world.write()).keys() == {"first"}
    assert world.writes == writes
