"""The planner and the agent choose the same devices."""

from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reslice.agent.deviceplugin.choosing.by_memory import Inventory, commitments
from reslice.agent.deviceplugin.choosing.calls import calls_of
from reslice.agent.deviceplugin.choosing.devices import flaw
from reslice.agent.deviceplugin.choosing.steering import Guide, Request, preferred, ranking
from reslice.agent.state.offers import next_offers
from reslice.agent.state.usage import Grant
from reslice.model.annotations import Spec
from reslice.model.layouts import WHOLE, Slice
from reslice.model.pods import parse_pod
from reslice.model.shares import Tally, shape_of
from tests.agent.deviceplugin.choosing.test_steering import GPUS
from tests.support.builders import asking, node, running, sharing
from tests.support.gating import SHARED, GatedWorld, ask, asking_memory

UNITS = {
    "time slices": {"replicas": 3},
    "memory": {"shareMiB": 1024},
    "split memory": {"shareMiB": 1024, "allowSplitting": True},
}
PLACEMENTS = ["Spread", "Pack"]


class SharedNode:
    """Whole GPUs of so many GiB each, under one SharingPolicy."""

    def __init__(self, gibibytes, terms):
        traits = {gpu: {"memory_mib": size << 10} for gpu, size in enumerate(gibibytes)}
        raw = node("n1", *["whole"] * len(gibibytes), model="NVIDIA L4", traits=traits)
        self.world = GatedWorld(raw, sharing(**terms))
        self.world.settle()
        seen = self.world.node("n1")
        rules, gpus = seen.spec.sharing, {gpu.index: gpu for gpu in seen.status.gpus}
        shapes = {Slice(index, WHOLE): shape_of(rules, gpus[index], WHOLE) for index in gpus}
        self.guide = Guide(rules=rules, gpus=gpus)
        self.offers = list(next_offers({}, GPUS[: len(gibibytes)], (), (), shapes).values())
        self.totals = [offer.shape.size for offer in self.offers]

    def planned(self, used, size):
        """By GPU, the shares that the planner counts on for a plain request."""
        self.world.report(
            "n1",
            states={gpu: {WHOLE: "used" if n else "free"} for gpu, n in enumerate(used)},
            shares={gpu: {WHOLE: Tally(SHARED, n, self.totals[gpu])} for gpu, n in enumerate(used)},
        )
        holder = running("holder", "n1", requests={SHARED: sum(used)})
        self.world.add(holder, asking("new", SHARED, size))
        grants = (grant for placement in self.world.plan().placements for grant in placement.shares)
        return {grant.place.gpu: grant.shares for grant in grants if not grant.spare}

    def given(self, used, size):
        """The same, as the agent hands them out."""
        free = {i: o.place.gpu for o in self.offers for i in o.ids[used[o.place.gpu] :]}
        order = ranking(Spec(), GPUS, [Slice(gpu, WHOLE) for gpu, n in enumerate(used) if n])
        ids = preferred(self.offers, Request(free, (), size), replace(self.guide, order=order))
        by_uuid = {offer.address.uuid: offer for offer in self.offers}
        return {} if flaw(ids, by_uuid, self.guide.rules) else Counter(free[id_] for id_ in ids)


@pytest.mark.parametrize(("placement", "gpu"), [("Spread", 1), ("Pack", 0)])
def test_placement_goes_by_the_part_of_a_device_that_is_in_use(placement, gpu):
    """GPU 0 has more shares free, but is fuller."""
    shared = SharedNode((80, 40), {"shareMiB": 10240, "placement": placement})
    assert shared.totals == [8, 4]
    assert shared.planned((3, 1), 1) == shared.given((3, 1), 1) == {gpu: 1}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("unit", UNITS)
def test_they_agree_in_every_state_of_a_small_node(unit, placement):
    shared = SharedNode((2, 2, 3), UNITS[unit] | {"placement": placement})
    for used in product(*(range(total + 1) for total in shared.totals)):
        for size in range(1, sum(shared.totals) - sum(used) + 1):
            assert shared.planned(used, size) == shared.given(used, size), (used, size)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    gibibytes=st.lists(st.integers(1, 12), min_size=1, max_size=4),
    unit=st.sampled_from(list(UNITS.values())),
    placement=st.sampled_from(PLACEMENTS),
    data=st.data(),
)
def test_they_agree_on_a_plain_request(gibibytes, unit, placement, data):
    shared = SharedNode(gibibytes, unit | {"placement": placement})
    used = [data.draw(st.just(0) | st.integers(0, total - 1)) for total in shared.totals]
    size = data.draw(st.integers(1, sum(shared.totals) - sum(used)))
    assert shared.planned(used, size) == shared.given(used, size)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    gibibytes=st.lists(st.integers(4, 12), min_size=2, max_size=4),
    unit=st.sampled_from([{"replicas": 3}, {"shareMiB": 1024}]),
    placement=st.sampled_from(PLACEMENTS),
    pods=st.lists(
        st.tuples(st.integers(1, 4096), st.sampled_from([0, 0, 40, 100]), st.integers(1, 2)),
        min_size=3,
        max_size=7,
    ),
)
def test_they_agree_on_requests_by_memory_although_the_agent_sees_no_assignment(
    gibibytes, unit, placement, pods
):
    shared = SharedNode(gibibytes, unit | {"placement": placement})
    world, calls, grants = shared.world, [], []
    free = {id_: offer.place.gpu for offer in shared.offers for id_ in offer.ids}
    for number, (mib, cores, count) in enumerate(pods):
        shares = -(-mib // 1024) if "shareMiB" in unit else 1
        raw = asking_memory(
            f"p{number}", ask(memory_mib=mib, cores=cores, count=count, shares=shares)
        )
        (call,) = calls_of(parse_pod(raw), raw["spec"], SHARED, "n1")
        world.add(raw)
        world.settle()
        if not (assignment := parse_pod(world.pods[call.pod.name]).assignment):
            assert number > 0
            continue
        due = commitments(calls, grants, shared.offers, shared.guide.sizes)
        ids = Inventory(shared.offers, shared.guide, due).choose(call, Request(free, (), call.size))

        assert {free.pop(id_) for id_ in ids} == {device.gpu for device in assignment.devices}
        calls.append(call)
        grants += [Grant(call.pod.uid, SHARED, id_, call.container) for id_ in ids]
