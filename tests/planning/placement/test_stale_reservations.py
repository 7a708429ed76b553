"""Nodes are written one by one, so a pod can be left with a reservation on each of two."""

import json

import pytest

from tests.support.builders import START, node, placed, pod, policy
from tests.support.evicting import EvictingWorld, movable, urgent, victims


def reserved(**fields):
    row = {"pod": "team/a", "uid": "uid-a", "slices": ["0:7g.80gb@0"], "until": START + 10}
    return {"spec-reservations": json.dumps([row | fields])}


@pytest.mark.parametrize("stale", [{"held": True}, {}], ids=["a hold", "a place"])
@pytest.mark.parametrize(("ours", "other"), [("n1", "n2"), ("n2", "n1")])
def test_a_pod_that_holds_its_slices_keeps_only_the_reservation_for_those(ours, other, stale):
    world = EvictingWorld(
        policy(eviction="Preempt"),
        node(ours, "7g.80gb@0=team/a", notes=reserved()),
        node(other, "7g.80gb@0=team/x", notes=reserved(**stale)),
        pod("a", "7g.80gb"),
        movable("x", other, "7g.80gb"),
        urgent("b", "1g.10gb"),
    )
    decided = world.write()
    assert (placed(decided), victims(decided)) == ({}, {"b": ["x"]})
    kept = {name: [r.pod for r in world.node(name).spec.reservations] for name in world.nodes}
    assert kept == {ours: ["team/a"], other: ["team/b"]}
