"""The agent says that a scheduler counts a gated pod's devices only once that is so."""

import json

from tests.promises.hardware import resource
from tests.promises.scheduler import DEFAULT
from tests.promises.world import SMALL, installed
from tests.support.apiserver import EPOCH, is_placeholder

FIRST, SECOND = f"{SMALL}@0", f"{SMALL}@1"


def reserve(world, **pods):
    """Each pod is given by its slice, and the scheduler to ask."""
    until = int(EPOCH + world.loop.now) + 20
    rows = [
        {"pod": f"team/{uid}", "uid": uid, "slices": [f"0:{place}"], "until": until}
        | ({"scheduler": scheduler} if scheduler else {})
        for uid, (place, scheduler) in pods.items()
    ]
    world.node.annotate("spec-reservations", json.dumps(rows) if rows else None)


def counted(world):
    """By scheduler, how many of the slices it has seen."""
    seen = json.loads(world.node.annotation("status-counted") or "{}")
    return {scheduler: counts[resource(SMALL)] for scheduler, counts in seen.items()}


def probes(world):
    return list(filter(is_placeholder, world.api.objects["pods"].values()))


def test_a_new_slice_is_counted_at_once_and_the_answer_stands_until_the_count_falls():
    with installed([""]) as world:
        world.node.order(FIRST)
        reserve(world, a=(FIRST, DEFAULT))
        world.until(lambda: world.node.annotation("status-gpu-0") == f"{FIRST}=free")
        assert counted(world) == {DEFAULT: 1}

        reserve(world)
        world.run(60)
        assert (counted(world), probes(world)) == ({DEFAULT: 1}, [])

        world.node.order("")
        world.until(lambda: not counted(world), within=2)


def test_a_higher_count_is_not_reported_while_the_schedulers_watch_on_nodes_lags():
    with installed([FIRST]) as world:
        world.node.order(FIRST)
        reserve(world, a=(FIRST, DEFAULT))
        world.until(lambda: counted(world))
        world.api.lag["scheduler's nodes", "nodes"] = 8
        world.node.order(f"{FIRST} {SECOND}")
        world.run(7)
        assert counted(world) == {DEFAULT: 1}
        assert sum(change.old is None for change in world.api.history if change.kind == "pods") < 12

        world.until(lambda: counted(world) == {DEFAULT: 2}, within=4)


def test_a_scheduler_that_never_answers_holds_up_no_other_and_leaves_no_probe():
    with installed([f"{FIRST} {SECOND}"]) as world:
        world.node.order(f"{FIRST} {SECOND}")
        reserve(world, a=(FIRST, "nobody"), b=(SECOND, DEFAULT))
        world.run(10)
        assert (counted(world), len(probes(world))) == ({DEFAULT: 2}, 1)

        world.until(lambda: not probes(world), within=12)


def test_a_quota_that_refuses_probes_keeps_no_gate_shut():
    with installed([FIRST]) as world:
        world.api.refuses_placeholders = True
        world.node.order(FIRST)
        reserve(world, a=(FIRST, DEFAULT))

        world.until(lambda: counted(world) == {DEFAULT: 1}, within=1)


def test_a_failing_webhook_for_pods_keeps_no_new_slice_from_the_report():
    with installed([""]) as world:
        world.api.meddle = lambda it: 500 if (it.method, it.kind) == ("POST", "pods") else None
        world.node.order(FIRST)
        reserve(world, a=(FIRST, DEFAULT))

        world.until(lambda: world.node.annotation("status-gpu-0") == f"{FIRST}=free", within=1)
        assert not counted(world)
