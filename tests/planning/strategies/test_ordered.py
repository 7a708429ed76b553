"""Under `ordered: true`: who goes next, where, and which space is held."""

import pytest

from reslice.model.names import DURATION_ANNOTATION
from reslice.planning.strategies.ordered import FIRM_SECONDS
from tests.support.builders import START, node, placed, pod, policy, reasons, running
from tests.support.gating import GatedWorld, gated

HOUR = 3600


def hint(duration):
    return {"annotations": {DURATION_ANNOTATION: duration}} if duration else {}


def waits(key, *profiles, lasts=None, age=0, **options):
    return gated(key, *profiles, age=age, metadata=hint(lasts), **options)


def runs(key, profile, lasts, on="n1", **options):
    return running(key, on, profile, metadata=hint(lasts), **options)


def ordered(*objects, **spec):
    return GatedWorld(policy(ordered=True, **spec), *objects)


def holds(decided):
    return {h.pod.name: " ".join(f"{gpu}:{i}" for gpu, i in h.slices) for h in decided.holds}


def two_gpus(first, second, *others):
    gpus = node("n1", "3g.40gb@4=team/x", "3g.40gb@4=team/y")
    return ordered(gpus, runs("x", "3g.40gb", first), runs("y", "3g.40gb", second), *others)


def one_gpu(lasts, *others, age=10):
    blocker = runs("x", "3g.40gb", lasts)
    large = waits("large", "7g.80gb", age=age)
    return ordered(node("n1", "3g.40gb@4=team/x"), blocker, large, *others)


@pytest.mark.parametrize(("lasts", "gpu"), [("10m", 0), ("5h", 1)])
def test_a_pod_joins_those_that_end_when_it_does(lasts, gpu):
    world = two_gpus("15m", "6h", waits("a", "4g.40gb", lasts=lasts))
    assert placed(world.plan()) == {"a": f"n1 {gpu}:4g.40gb@0"}


def test_a_pod_joins_one_that_runs_for_days_rather_than_open_a_gpu():
    gpus = node("n1", "", "3g.40gb@4=team/x")
    world = ordered(gpus, runs("x", "3g.40gb", "30d"), waits("a", "2g.20gb", lasts="1h"))
    assert placed(world.plan())["a"].startswith("n1 1:")


def test_a_deadline_serves_as_a_duration():
    world = two_gpus("15m", "6h", waits("a", "4g.40gb", activeDeadlineSeconds=5 * HOUR))
    assert placed(world.plan()) == {"a": "n1 1:4g.40gb@0"}


def test_the_pods_of_one_burst_are_grouped_too():
    pods = [waits("a", "4g.40gb", lasts="10m"), waits("b", "4g.40gb", lasts="5h")]
    pods += [waits("c", "3g.40gb", lasts="5h"), waits("d", "3g.40gb", lasts="10m")]
    gpus = {name: at[3] for name, at in placed(ordered(node("n1", "", ""), *pods).plan()).items()}
    assert gpus["a"] == gpus["d"] != gpus["b"] == gpus["c"]


def test_without_the_option_durations_change_nothing():
    world = two_gpus("15m", "6h", pod("a", "4g.40gb", metadata=hint("5h")), policy())
    assert placed(world.plan()) == {"a": "n1 0:4g.40gb@0"}


def test_a_slice_that_is_kept_ready_is_used():
    gpus = node("n1", "3g.40gb@4=team/x", "1g.10gb@0")
    world = ordered(gpus, waits("a", "1g.10gb"), keepReady={"1g.10gb": 1})
    assert placed(world.plan()) == {"a": "n1 1:1g.10gb@0"}


def test_a_short_duration_buys_no_place_in_the_line():
    pods = waits("old", "7g.80gb", age=2, lasts="9h"), waits("young", "7g.80gb", lasts="1s")
    assert list(placed(ordered(node("n1", ""), *pods).plan())) == ["old"]


@pytest.mark.parametrize(("age", "served"), [(0, {"b", "c"}), (900, {"a"})])
def test_a_pod_that_would_strand_compute_lets_others_choose_first_for_a_while(age, served):
    pods = waits("a", "3g.40gb", age=age), waits("b", "2g.20gb"), waits("c", "2g.20gb")
    assert placed(ordered(node("n1", "3g.40gb@4=team/x"), *pods).plan()).keys() == served


def test_it_does_not_wait_where_nobody_else_wants_the_space():
    world = ordered(node("n1", "3g.40gb@4=team/x"), waits("a", "3g.40gb"))
    assert placed(world.plan()) == {"a": "n1 0:3g.40gb@0"}


def test_the_gpu_that_empties_first_is_held_and_others_go_elsewhere():
    decided = two_gpus("2h", "20m", waits("large", "7g.80gb"), waits("small", "1g.10gb")).plan()
    assert holds(decided) == {"large": "1:7g.80gb@0"}
    assert placed(decided)["small"].startswith("n1 0:")


def test_a_hold_is_written_once_and_moves_when_its_pod_overruns():
    world = two_gpus("50m", "10m", waits("large", "7g.80gb"))
    world.run(60)
    writes = world.writes
    assert holds(world.run(1500)) == {"large": "1:7g.80gb@0"}
    assert world.writes == writes
    world.now = START + 2700
    assert holds(world.plan()) == {"large": "0:7g.80gb@0"}


def test_a_hold_stays_while_its_last_pod_takes_a_little_longer():
    world = two_gpus("65m", "1h", waits("large", "7g.80gb"))
    world.settle()
    world.now = START + HOUR + 30
    assert holds(world.plan()) == {"large": "1:7g.80gb@0"}


def test_nothing_is_held_for_a_pod_that_will_get_a_gpu_in_one_piece_sooner():
    gpus = node("n1", "3g.40gb@4=team/x", "7g.80gb@0=team/y")
    pods = runs("x", "3g.40gb", "30m"), runs("y", "7g.80gb", "10m"), waits("large", "7g.80gb")
    assert holds(ordered(gpus, *pods).plan()) == {}


def test_a_slice_that_no_pod_holds_is_not_waited_for():
    gpus = node("n1", "3g.40gb@4=team/x", "7g.80gb@0=used")
    assert holds(ordered(gpus, waits("large", "7g.80gb")).plan()) == {"large": "0:7g.80gb@0"}
    alone = node("n1", "3g.40gb@4=used")
    assert holds(ordered(alone, waits("large", "7g.80gb", age=HOUR)).plan()) == {}


def test_a_costly_hold_waits_until_the_pod_has_waited_an_hour():
    world = one_gpu("20h", age=0)
    assert holds(world.run(HOUR - 1)) == {}
    assert holds(world.run(1)) == {"large": "0:7g.80gb@0"}


def test_a_hold_behind_a_pod_that_never_ends_is_given_up_for_a_while():
    world = one_gpu(None, waits("small", "1g.10gb"))
    assert reasons(world.settle()) == {"large": "SpaceHeld", "small": "HeldForAnotherPod"}
    world.run(HOUR + 60)
    assert world.where("small") == "n1"


def test_a_pod_with_several_slices_has_all_of_them_held():
    world = two_gpus("10m", "20m", waits("pair", "7g.80gb", "7g.80gb"))
    assert holds(world.plan()) == {"pair": "0:7g.80gb@0 1:7g.80gb@0"}


def test_under_auto_a_carved_gpu_is_held_for_a_pod_that_wants_it_whole():
    pods = waits("a", "whole", age=5), waits("small", "1g.10gb")
    world = ordered(node("n1", "3g.40gb@4=team/x"), *pods, migMode="Auto")
    assert holds(world.settle()) == {"a": "0:whole"}
    world.delete("x")
    world.settle()
    assert (world.where("a"), world.where("small")) == ("n1", None)


def test_one_pools_backlog_does_not_use_up_the_holds_of_another():
    busy = node("n0", "7g.80gb@0=team/z", labels={"pool": "busy"})
    backlog = [waits(f"b{n}", "7g.80gb", age=20, nodeSelector={"pool": "busy"}) for n in range(3)]
    ours = node("n1", "3g.40gb@4=team/x", labels={"pool": "ours"})
    large = waits("large", "7g.80gb", nodeSelector={"pool": "ours"})
    assert holds(ordered(busy, ours, large, *backlog).plan()) == {"large": "0:7g.80gb@0"}


def test_a_higher_priority_ignores_a_hold():
    world = one_gpu("30m")
    world.settle()
    world.add(waits("urgent", "1g.10gb", priority=1))
    assert list(placed(world.plan())) == ["urgent"]


def test_held_space_drains_only_while_a_pod_without_a_gate_could_take_it():
    world = one_gpu("30m", waits("same", "3g.40gb"))
    world.settle()
    assert world.note("n1", "spec-drain-0") is None
    world.add(pod("plain", "3g.40gb", age=0))
    world.settle()
    assert world.note("n1", "spec-drain-0") == "3g.40gb@4"
    world.delete("x")
    world.schedule()
    world.settle()
    assert world.where("large") == "n1"


@pytest.mark.parametrize("profile", ["3g.40gb", "7g.80gb"])
@pytest.mark.parametrize(
    ("age", "priority"), [(3 * HOUR, 0), (10, -1)], ids=["starving", "outranks"]
)
def test_pods_without_a_gate_cannot_keep_jumping_the_line(profile, age, priority):
    plain = pod("plain", "7g.80gb", age=0, priority=priority)
    first = waits("first", profile, age=age)
    world = ordered(node("n1", "7g.80gb@0=team/x"), first, plain)
    world.settle()
    world.delete("x")
    world.schedule()
    world.settle()
    assert (world.where("first"), world.where("plain")) == ("n1", None)


def test_only_a_pod_that_ends_in_time_is_let_into_held_space():
    guests = {"a-silent": None, "b-long": "31m", "c-short": "29m"}
    world = one_gpu("30m", *(waits(name, "1g.10gb", lasts=d) for name, d in guests.items()))
    assert holds(world.settle()) == {"large": "0:7g.80gb@0"}
    assert [name for name in guests if world.where(name)] == ["c-short"]
    world.delete("c-short")
    world.delete("x")
    world.settle()
    assert world.where("large") == "n1"


@pytest.mark.parametrize(
    ("lasts", "age", "priority", "later"),
    [(None, 10, 0, 0), ("30m", 10, -1, 0), ("30m", FIRM_SECONDS, 0, 0), ("1m", 10, 0, 61)],
    ids=["no stated end", "lower priority", "long wait", "overrun"],
)
def test_when_nobody_is_let_in(lasts, age, priority, later):
    world = one_gpu(lasts, waits("guest", "1g.10gb", lasts="1s", priority=priority), age=age)
    world.now += later
    decided = world.plan()
    assert (list(holds(decided)), placed(decided)) == (["large"], {})


def test_a_namespace_with_a_pod_far_past_its_word_is_not_let_in():
    other = node("n2", "7g.80gb@0=cheats/z", labels={"pool": "other"}, unschedulable=True)
    guests = [waits(f"{team}/{team}", "1g.10gb", lasts="1m") for team in ("cheats", "honest")]
    world = one_gpu("40m", other, runs("cheats/z", "7g.80gb", "1m", on="n2"), *guests)
    assert placed(world.plan()).keys() == {"cheats", "honest"}
    world.now += 600
    assert placed(world.plan()).keys() == {"honest"}


def test_a_hold_by_eviction_drains_and_is_not_entered():
    blocker, large = runs("x", "3g.40gb", "30m"), waits("large", "7g.80gb", priority=1)
    world = ordered(node("n1", "3g.40gb@4=team/x"), blocker, large, eviction="Preempt")
    assert [eviction.pod.name for eviction in world.write().evictions] == ["large"]
    assert world.note("n1", "spec-drain-0") == "3g.40gb@4"
    world.add(waits("guest", "1g.10gb", lasts="1s", priority=1))
    decided = world.plan()
    assert (list(holds(decided)), placed(decided)) == (["large"], {})
