"""The agent says that a scheduler counts a gated pod's devices only once that is so."""

import json

import pytest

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
    return world.node.annotation("status-counted")


def probes(world):
    return list(filter(is_placeholder, world.api.objects["pods"].values()))


def test_a_new_slice_is_counted_at_once_and_nothing_stays_behind():
    with installed([""]) as world:
        world.node.order(FIRST)
        reserve(world, a=(FIRST, DEFAULT))
        world.until(lambda: world.node.annotation("status-gpu-0") == f"{FIRST}=free")
        assert counted(world) == "a"

        reserve(world)

        world.until(lambda: not (counted(world) or probes(world)), within=1)


@pytest.mark.parametrize("others", [{}, {"low": (FIRST, None)}], ids=["alone", "behind another"])
def test_not_while_the_schedulers_watch_on_nodes_lags(others):
    with installed([FIRST if others else ""]) as world:
        world.api.lag["scheduler's nodes", "nodes"] = 8
        world.node.order(f"{FIRST} {SECOND}" if others else SECOND)
        reserve(world, a=(SECOND, DEFAULT), **others)
        world.run(7)
        assert not counted(world)

        world.until(lambda: counted(world) == "a", within=4)


def test_a_scheduler_that_never_answers_holds_up_no_other_and_leaves_no_probe():
    with installed([f"{FIRST} {SECOND}"]) as world:
        world.node.order(f"{FIRST} {SECOND}")
        reserve(world, a=(FIRST, "nobody"), b=(SECOND, DEFAULT))
        world.run(10)
        assert (counted(world), len(probes(world))) == ("b", 1)

        world.until(lambda: not probes(world), within=12)


def test_a_quota_that_refuses_probes_keeps_no_gate_shut():
    with installed([FIRST]) as world:
        world.api.refuses_placeholders = True
        world.node.order(FIRST)
        reserve(world, a=(FIRST, DEFAULT))

        world.until(lambda: counted(world) == "a", within=1)
