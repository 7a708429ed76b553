"""Left to itself, a cluster stops evicting, even if replacements do not do as was foreseen."""

from collections import Counter
from random import Random

import pytest

from reslice.model.pods import parse_pod
from reslice.planning.preemption.limits import SETS_PER_POD, SETS_PER_WINDOW, WINDOW_SECONDS
from tests.support.builders import A30, node, pod, policy
from tests.support.evicting import EvictingWorld, movable, owned

SMALL, HALF, FULL = "1g.6gb", "2g.12gb", "4g.24gb"


class Stubborn(EvictingWorld):
    """Some pods have a constraint that the planner does not know, as do their replacements."""

    def __init__(self, *objects, barred):
        super().__init__(*objects, grace=5)
        self._barred = barred

    def _admit(self, subject, name):
        return (subject.name.rstrip("+"), name) not in self._barred and super()._admit(
            subject, name
        )


def test_two_pods_that_each_fit_only_in_one_place_do_not_take_turns():
    nodes = (
        node("n1", f"{FULL}@0=team/a", model=A30, labels={"pool": "one"}),
        node("n2", "", model=A30),
    )
    only_n1 = pod("b", FULL, metadata=owned(), nodeSelector={"pool": "one"})
    objects = policy(eviction="Defragment"), *nodes, movable("team/a", "n1", FULL)

    equal = EvictingWorld(*objects, only_n1)
    equal.run(300)
    assert equal.gone == []

    settled = EvictingWorld(*objects, pod("b", FULL, nodeSelector={"pool": "one"}))
    settled.run(300)
    assert (settled.gone, settled.where("a+"), settled.where("b")) == (["a"], "n2", "n1")


def random_pod(random, name):
    options = (
        {"nodeSelector": {"name": random.choice(["n0", "n1"])}} if random.random() < 0.3 else {}
    )
    return pod(
        name,
        random.choice([SMALL, SMALL, SMALL, HALF, HALF, FULL]),
        priority=random.choice([0, 0, 0, 1]),
        metadata=owned(movable=random.random() < 0.85),
        **options,
    )


@pytest.mark.parametrize("seed", [0, 2, 3])
def test_evictions_come_to_an_end_and_no_pod_suffers_from_one_that_it_displaced(seed):
    random, names = Random(seed), ["n0", "n1", "n2"]
    nodes = [node(name, "", model=A30, labels={"name": name}) for name in names]
    barred = {(f"p{n}", name) for n in range(40) for name in names if random.random() < 0.1}
    world = Stubborn(policy(eviction="Defragment"), *nodes, barred=barred)
    for number in range(30):
        world.add(random_pod(random, f"p{number}"))
        live = [name for name, raw in world.pods.items() if not parse_pod(raw).terminating]
        for name in random.sample(live, max(len(live) - 6, 0)):
            world.delete(name)
        if random.random() < 0.2:
            world.fields.clear()  # A new planner.
        world.run(40)
    for _ in range(SETS_PER_POD + 1):
        world.fields.clear()
        world.run(300)
    evictions = len(world.evicted)
    world.fields.clear()
    world.run(900)

    assert 0 < evictions == len(world.evicted)
    displaced = {(by.rstrip("+"), victim.rstrip("+")) for _, victim, by in world.evicted}
    while displaced:
        victims = {victim for _, victim in displaced}
        first = {edge for edge in displaced if edge[0] not in victims}
        assert first, f"a cycle among {displaced}"
        displaced -= first
    sets = {(at, by) for at, _, by in world.evicted}
    assert max(Counter(by for _, by in sets).values()) <= SETS_PER_POD
    for began, _ in sets:
        assert sum(began <= at < began + WINDOW_SECONDS for at, _ in sets) <= SETS_PER_WINDOW
