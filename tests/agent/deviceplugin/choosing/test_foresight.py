"""The planner foresees which shares the agent gives, although each has a search of its own."""

from collections import Counter
from itertools import product

import pytest

from reslice.agent.deviceplugin.choosing.packing import flaw
from reslice.agent.deviceplugin.choosing.steering import Guide, Request, preferred
from reslice.agent.state.offers import next_offers
from reslice.model.layouts import WHOLE, Slice
from reslice.model.shares import Tally, shape_of
from tests.agent.deviceplugin.choosing.test_steering import GPUS
from tests.support.builders import World, asking, node, running, sharing

SHARED = "nvidia.com/gpu.shared"
UNITS = {
    "time slices": {"replicas": 3},
    "memory": {"shareMiB": 1024},
    "split memory": {"shareMiB": 1024, "allowSplitting": True},
}


class SharedNode:
    """Whole GPUs of so many GiB each, under one SharingPolicy."""

    def __init__(self, gibibytes, terms):
        traits = {gpu: {"memory_mib": size << 10} for gpu, size in enumerate(gibibytes)}
        raw = node("n1", *["whole"] * len(gibibytes), model="NVIDIA L4", traits=traits)
        self.world = World(raw, sharing(**terms))
        self.world.settle()
        seen = self.world.node("n1")
        self.rules = seen.spec.sharing
        shapes = {Slice(g.index, WHOLE): shape_of(self.rules, g, WHOLE) for g in seen.status.gpus}
        self.offers = list(next_offers({}, GPUS[: len(gibibytes)], (), (), shapes).values())
        self.totals = [offer.shape.size for offer in self.offers]

    def cases(self):
        """Each way to be in use, and each size of request that the scheduler would bind then."""
        for used in product(*(range(total + 1) for total in self.totals)):
            for size in range(1, sum(self.totals) - sum(used) + 1):
                yield used, size

    def planned(self, used, size):
        self.world.report(
            "n1",
            states={gpu: {WHOLE: "used" if n else "free"} for gpu, n in enumerate(used)},
            shares={gpu: {WHOLE: Tally(SHARED, n, self.totals[gpu])} for gpu, n in enumerate(used)},
        )
        holder = running("holder", "n1", requests={SHARED: sum(used)})
        self.world.add(holder, asking("new", SHARED, size))
        parts = (part for placement in self.world.plan().placements for part in placement.shares)
        return self._picture(used, {p.place.gpu: p.shares for p in parts if not p.spare})

    def given(self, used, size):
        free = {i: o.place.gpu for o in self.offers for i in o.ids[used[o.place.gpu] :]}
        ids = preferred(self.offers, Request(free, (), size), Guide(rules=self.rules))
        is_refused = flaw(ids, {offer.address.uuid: offer for offer in self.offers}, self.rules)
        return [] if is_refused else self._picture(used, Counter(free[id_] for id_ in ids))

    def _picture(self, used, shares):
        """GPUs of one size and load are interchangeable."""
        return sorted((self.totals[gpu], used[gpu], count) for gpu, count in shares.items())


@pytest.mark.parametrize("placement", ["Spread", "Pack"])
@pytest.mark.parametrize("unit", UNITS)
def test_on_like_gpus_the_planner_places_just_the_pods_that_the_agent_admits(unit, placement):
    shared = SharedNode((2, 2, 2), UNITS[unit] | {"placement": placement})
    for case in shared.cases():
        assert bool(shared.planned(*case)) == bool(shared.given(*case)), case


@pytest.mark.parametrize("placement", ["Spread", "Pack"])
@pytest.mark.parametrize("unit", UNITS)
def test_on_unlike_gpus_the_planner_places_no_pod_that_the_agent_refuses(unit, placement):
    shared = SharedNode((3, 6), UNITS[unit] | {"placement": placement})
    placed = [case for case in shared.cases() if shared.planned(*case)]
    assert placed
    assert [case for case in placed if not shared.given(*case)] == []
