"""The real planner and agent evict, among models of the API server, scheduler and kubelet."""

import pytest

from reslice.kube.api import ApiError
from tests.promises.world import LARGE, SMALL, installed

BUDGETS = "poddisruptionbudgets"


def fragmented(world, count=2):
    """Returns the victims and the pod that waits for the whole GPU."""
    victims = [world.running(SMALL) for _ in range(count)]
    world.api.patch("partitionpolicies", "default", {"spec": {"eviction": "Preempt"}})
    world.run(1)
    large = world.submit(LARGE)
    world.api.patch("pods", large, {"spec": {"priority": 10}})
    return victims, large


def evicted(world):
    return [
        w.name for w in world.writes if is_eviction(w) and "dryRun" not in w.body["deleteOptions"]
    ]


def is_eviction(write):
    return (write.body or {}).get("kind") == "Eviction"


def refuse(world, status, when):
    evict = world.api.evict

    def guarded(name, options):
        if when(name, "dryRun" in options):
            raise ApiError(status, "refused")
        return evict(name, options)

    world.api.evict = guarded


def test_the_freed_slices_go_to_no_other_pod_and_both_sides_are_told():
    with installed([""]) as world:
        victims, large = fragmented(world)
        world.until(lambda: evicted(world))
        assert not world.node.offered(SMALL)
        others = [world.submit(SMALL) for _ in victims]

        world.until(lambda: world.runs(large), within=20)

        world.run(1)
        assert (evicted(world), any(map(world.runs, others))) == (victims, False)
        assert world.events(victims[0])["Evicted"].endswith("priority 10, and this one 0.")
        assert {"Evicting", "RoomMade"} <= world.events(large).keys()


@pytest.mark.parametrize("writes", range(1, 9))
def test_a_planner_that_is_killed_after_any_write_evicts_one_set(writes):
    with installed(["", ""]) as world:
        for _ in range(6):
            world.running(SMALL)
        before = set(world.pods())
        _, large = fragmented(world, 0)
        done = len(world.writes)
        world.until(lambda: sum(w.who == "planner" for w in world.writes[done:]) >= writes)

        world.planner.kill()

        world.until(lambda: world.runs(large), within=60)
        assert len(before - world.pods().keys()) == 2


def test_nobody_is_evicted_if_a_dry_run_shows_that_one_of_the_set_is_protected():
    with installed([""]) as world:
        victims, large = fragmented(world)
        refuse(world, 403, lambda name, _: name == victims[1])

        world.run(30)

        assert (evicted(world), world.runs(large)) == ([], False)
        assert len(world.node.offered(SMALL)) == 2


def test_a_refusal_midway_is_tried_again_at_a_slow_pace():
    with installed([""]) as world:
        victims, large = fragmented(world)
        until = world.loop.now + 15
        refuse(
            world, 429, lambda name, dry: name == victims[1] and not dry and world.loop.now < until
        )

        world.until(lambda: world.runs(large), within=30)

        assert 3 <= evicted(world).count(victims[1]) <= 5


def test_a_pod_that_has_taken_the_name_of_a_victim_is_not_evicted():
    with installed([""]) as world:
        (victim,), _ = fragmented(world, 1)
        world.until(lambda: not world.node.offered(SMALL))
        world.run(1)  # The planner has seen the drain, and evicts in another second.
        world.api.lag["planner"] = 10
        world.delete(victim, force=True)
        namesake = {"metadata": {"name": victim}, "spec": {"containers": [{"name": "main"}]}}
        world.api.create("pods", namesake, "team")

        world.until(lambda: any(map(is_eviction, world.writes)))
        world.run(1)

        assert "deletionTimestamp" not in world.pods()[victim]["metadata"]


def test_a_budget_that_opens_lets_the_set_go():
    with installed([""]) as world:
        budget = {"metadata": {"name": "b"}, "spec": {"selector": {"matchLabels": {}}}}
        status = {"disruptionsAllowed": 1, "observedGeneration": 1}
        world.api.create(BUDGETS, budget | {"status": status}, "team")
        victims, large = fragmented(world)
        world.run(20)
        assert not any(map(is_eviction, world.writes))

        world.api.patch(BUDGETS, "b", {"status": {"disruptionsAllowed": 2}})

        world.until(lambda: world.runs(large), within=20)
        assert evicted(world) == victims


def test_a_planner_that_may_not_read_budgets_carves_and_evicts_nothing():
    with installed([""]) as world:
        answer = world.api.answer

        def with_old_rights(method, path, *rest):
            if BUDGETS in path:
                raise ApiError(403, "forbidden")
            return answer(method, path, *rest)

        world.api.answer = with_old_rights
        _, large = fragmented(world)

        world.run(20)

        world.running(SMALL)
        assert not any(map(is_eviction, world.writes))
        assert any("cannot read PodDisruptionBudgets" in m for m in world.events(large).values())


def test_the_slice_of_a_victim_of_the_same_profile_goes_to_the_pod():
    with installed([""]) as world:
        world.running(LARGE)
        older = world.submit(LARGE)
        _, large = fragmented(world, 0)

        world.until(lambda: world.runs(large), within=20)

        assert not world.runs(older)
