"""Space is held for a large pod that small ones keep overtaking."""

import json

import pytest

from tests.support.builders import (
    H100,
    START,
    World,
    node,
    placed,
    pod,
    policy,
    reasons,
    running,
    table,
)

MINUTE = 60


def overtaken(*more, waited=10 * MINUTE, gpu="1g.10gb@0=team/small,1g.10gb@3", **large):
    """A pod has waited for a whole GPU, on which a younger one has since started."""
    small = running("small", "n1", "1g.10gb", age=5)
    return World(node("n1", gpu), small, pod("large", "7g.80gb", age=waited, **large), *more)


def held(decided):
    return {hold.pod.name: [str(piece) for piece in hold.slices] for hold in decided.holds}


def test_a_hold_drains_what_is_used_and_removes_what_is_idle():
    world = overtaken()
    decided = world.settle()

    assert held(decided) == {"large": ["7g.80gb@0 on GPU 0"]}
    assert (world.note("n1", "spec-drain-0"), world.destroyed) == ("1g.10gb@0", ["1g.10gb@3"])
    assert decided.waiting[0].message == (
        "Other pods have overtaken it, so node n1 holds 7g.80gb@0 on GPU 0 for it until "
        "08:30 UTC. Still in the way: 1g.10gb@0 on GPU 0 (pod small)."
    )


def test_others_wait_and_the_large_pod_runs_when_the_last_blocker_ends():
    world = overtaken()
    world.settle()
    world.add(pod("other/next", "2g.20gb", age=0))

    decided = world.settle()
    assert reasons(decided) == {"large": "SpaceHeld", "next": "HeldForAnotherPod"}
    assert "large" not in next(w.message for w in decided.waiting if w.pod.name == "next")

    world.delete("small")
    world.settle()
    assert (world.where("large"), world.where("next")) == ("n1", None)
    assert world.note("n1", "spec-drain-0") is None


def test_a_hold_keeps_no_higher_priority_waiting():
    world = overtaken()
    world.settle()
    world.add(pod("urgent", "2g.20gb", age=0, priority=1))

    assert "urgent" in placed(world.plan())


def test_a_hold_begins_only_after_minutes():
    world = overtaken(waited=2 * MINUTE)

    assert not world.run(2 * MINUTE).holds
    assert world.run(1 * MINUTE).holds


@pytest.mark.parametrize(
    "world",
    [
        World(node("n1", "1g.10gb@0=team/old"), running("old", "n1", "1g.10gb", age=9000),
              pod("large", "7g.80gb", age=3600)),
        World(node("n1", "7g.80gb@0=team/peer"), running("peer", "n1", "7g.80gb", age=5),
              pod("large", "7g.80gb", age=3600)),
        overtaken(gpu="1g.10gb@0=team/small,1g.10gb@3=used"),
        overtaken(nodeSelector={"pool": "none"}),
        overtaken(priority=-1),
    ],
    ids=["never overtaken", "by no smaller pod", "a process that is no pod", "filtered", "by rank"],
)  # fmt: skip
def test_nothing_is_held_where_it_is_not_due_or_cannot_help(world):
    assert not world.run(3600).holds
    assert world.note("n1", "spec-drain-0") is None


def test_a_hold_expires_and_its_pod_rests_before_the_next():
    world = overtaken()
    (hold,) = world.settle().holds
    assert hold.until == START + 30 * MINUTE
    world.add(pod("next", "2g.20gb", age=-MINUTE))

    assert not world.run(31 * MINUTE).holds
    assert (world.where("next"), world.note("n1", "spec-drain-0")) == ("n1", None)
    world.add(pod("latest", "1g.10gb", age=-31 * MINUTE))
    assert not world.run(8 * MINUTE).holds
    assert world.run(2 * MINUTE).holds


def test_a_pod_that_was_overtaken_once_causes_no_writes_for_ever():
    world = overtaken()
    world.run(6 * 3600)
    writes = world.writes

    assert not world.run(48 * 3600).holds
    assert world.writes == writes


def test_a_hold_ends_with_its_pod():
    world = overtaken()
    world.settle()

    world.delete("large")

    world.settle()
    assert (world.note("n1", "spec-drain-0"), world.note("n1", "spec-reservations")) == (None, None)


def test_the_drain_pauses_while_a_pod_of_its_profile_is_served_on_the_node():
    """The scheduler would subtract the draining slice's pod from the new slice."""
    world = World(
        node("n1", "1g.10gb@0=team/small", "4g.40gb@0=used"),
        running("small", "n1", "1g.10gb", age=5),
        pod("large", "7g.80gb", age=600),
    )
    world.settle()
    world.add(pod("next", "1g.10gb", age=0))

    assert placed(world.write())["next"].startswith("n1 1:")
    assert world.note("n1", "spec-drain-0") is None
    world.settle()
    assert (world.where("next"), world.note("n1", "spec-drain-0")) == ("n1", "1g.10gb@0")


def test_only_a_share_of_the_gpus_is_held_at_once():
    gpus = [f"1g.10gb@0=team/small-{number}" for number in range(8)]
    smalls = (running(f"small-{number}", "n1", "1g.10gb", age=5) for number in range(8))
    larges = (pod(f"large-{number}", "7g.80gb", age=900 - number) for number in range(8))

    assert held(World(node("n1", *gpus), *smalls, *larges).settle()).keys() == {
        "large-0",
        "large-1",
    }


def test_space_is_held_for_all_the_slices_of_a_pod():
    world = World(
        node("n1", "1g.10gb@0=team/small", ""),
        running("small", "n1", "1g.10gb", age=5),
        pod("large", "7g.80gb", "7g.80gb", age=600),
    )

    assert sorted(held(world.settle())["large"]) == ["7g.80gb@0 on GPU 0", "7g.80gb@0 on GPU 1"]


def minutes_to_start(wanted, stream, at_once, options=None, **fields):
    """On one GPU that a stream of pods keeps full. The scheduler acts before the planner."""
    world = World(node("n1", ""), *(pod(f"s{n}", stream) for n in range(at_once)), **fields)
    world.settle()
    world.add(pod("patient", wanted, age=0, **(options or {})))
    for minute in range(1, 120):
        world.add(pod(f"s{at_once + minute}", stream, age=START - world.now - 1))
        world.run(MINUTE)
        if world.where("patient"):
            return minute
        world.delete(next(name for name in world.pods if world.where(name)))
        world.schedule()
    return None


@pytest.mark.parametrize(
    ("wanted", "stream", "at_once", "options", "fields", "earliest", "latest"),
    [
        ("7g.80gb", "1g.10gb", 7, {}, {}, 5, 15),
        (
            "3g.40gb",
            "1g.10gb",
            7,
            {},
            {"table": table(H100, "{1g.10gb: 7}", "{3g.40gb: 2}")},
            5,
            15,
        ),
        ("2g.20gb", "1g.10gb", 7, {"priority": 1}, {}, 5, 15),
        ("2g.20gb", "1g.10gb", 7, {}, {}, 60, 70),
        ("1g.10gb", "7g.80gb", 1, {}, {}, 60, 70),
    ],
    ids=["large", "under a table", "of higher priority", "small", "behind large ones"],
)
def test_no_pod_starves_behind_a_stream(wanted, stream, at_once, options, fields, earliest, latest):
    assert earliest <= minutes_to_start(wanted, stream, at_once, options, **fields) <= latest
    assert minutes_to_start(wanted, stream, at_once, options, may_hold=False, **fields) is None


def test_a_billion_slices_of_no_profile_are_not_counted_out():
    greedy = overtaken(requests={"nvidia.com/mig-foo": "1000000000"})
    assert reasons(greedy.plan()) == {"large": "UnknownProfile"}


@pytest.mark.parametrize(
    ("slices", "until"), [('"0:7g.80gb@0"', START + 30 * MINUTE), ('"0:3g.40gb@4"', None)]
)
def test_a_stored_hold_is_cut_to_its_term_and_must_match_its_pod(slices, until):
    stored = f'[{{"pod":"team/p","uid":"uid-p","slices":[{slices}],"until":{2**39},"held":true}}]'
    busy = node("n1", "1g.10gb@0=team/a", notes={"spec-reservations": stored})

    decided = World(busy, pod("p", "7g.80gb")).plan()

    assert [hold.until for hold in decided.holds] == ([until] if until else [])
    assert len(decided.waiting) == 1


@pytest.mark.parametrize("ordered", [False, True])
def test_a_pod_whose_carve_once_failed_still_gets_a_hold(ordered):
    expired = {"pod": "team/large", "uid": "uid-large", "slices": ["0:7g.80gb@0"]}
    stored = json.dumps([expired | {"until": START - 10 * MINUTE}])
    world = World(
        node("n1", "1g.10gb@0=team/small", notes={"spec-reservations": stored}),
        running("small", "n1", "1g.10gb", age=MINUTE),
        pod("large", "7g.80gb", age=120 * MINUTE),
        policy(ordered=ordered),
    )

    assert held(world.settle()) == {"large": ["7g.80gb@0 on GPU 0"]}
    assert world.fields["retries"].entries["uid-large"].count == 1

    world.delete("small")
    world.settle()
    assert world.where("large") == "n1"
