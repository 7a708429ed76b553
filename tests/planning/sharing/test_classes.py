"""What lets the planner judge like requests, and like nodes, only once."""

from dataclasses import replace
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reslice.model.layouts import WHOLE, Slice
from reslice.model.nodes import parse_node
from reslice.model.placer import ShareGrant
from reslice.model.pods import parse_pod
from reslice.model.requests import MemoryRequest
from reslice.model.shares import Rule
from reslice.planning.cache import PlanCache
from reslice.planning.demand import Entry
from reslice.planning.explain.tally import Tally
from reslice.planning.nodes.choices import choice_on
from reslice.planning.sharing.grants import gpu_models, request_class, suits
from reslice.planning.sharing.pools import NO_SHARES, pool_of
from reslice.planning.sharing.requests import wanted_by
from reslice.planning.state import CycleState
from tests.support.builders import A100, H100, World, asking, node, policy, sharing
from tests.support.gating import SHARED, ask, asking_memory

SMALL = "nvidia.com/mig-1g.10gb"
NODES = [
    parse_node(node(f"n{number}", "", model=model))
    for number, model in enumerate([H100, A100, "NVIDIA A100-SXM4-80GB"])
]
MODELS = gpu_models(NODES)


def request(resource=SMALL, **fields):
    return MemoryRequest(containers=(ask(resource, **fields),))


def test_a_request_that_its_profile_holds_on_every_model_counts_as_a_plain_one():
    assert request_class(request(memory_mib=8001), MODELS, set()) is None
    assert request_class(request(memory_mib=8001), MODELS, {"1g.10gb"}) is not None


def test_sizes_that_the_same_models_hold_have_one_class():
    one, other = (request(container=f"c{mib}", memory_mib=mib) for mib in (9800, 9801))
    assert request_class(one, MODELS, set()) == request_class(other, MODELS, set()) is not None


@pytest.mark.parametrize(
    ("units", "is_one_class"), [([1024], True), ([1024, 1000], False), ([1024, 0], False)]
)
def test_sizes_with_as_many_shares_have_one_class_unless_some_node_tells_them_apart(
    units, is_one_class
):
    requests = (request(SHARED, memory_mib=mib, shares=8) for mib in (8000, 8001))
    kinds = {(SHARED, unit) for unit in units}
    classes = {request_class(each, MODELS, {SHARED}, kinds) for each in requests}
    assert (len(classes) == 1) == is_one_class


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(9700, 10000), st.sampled_from([0, 14, 15]))
def test_a_class_suits_the_gpus_that_its_requests_suit(mib, cores):
    asked = request(memory_mib=mib, cores=cores)
    its_class = request_class(asked, MODELS, set())
    for gpu in (each.status.gpus[0] for each in NODES):
        assert suits(asked, gpu, NO_SHARES) == (not its_class or suits(its_class, gpu, NO_SHARES))


def test_nodes_in_one_state_have_equal_pools_whichever_policies_and_steps_led_there():
    one, other = (
        pool_of(parse_node(node(name, "whole", "whole")), (rule,), [0, 1])
        for name in "ab"
        for rule in [Rule(policy=name, gpus=(0, 1), replicas=4)]
    )
    grants = [ShareGrant(Slice(gpu, WHOLE), SHARED, 1) for gpu in (0, 1)]

    assert len({one.with_grants(grants), other.with_grants(reversed(grants))}) == 1
    assert len({one, one.with_grants(grants[:1]), one.with_grants(grants[1:])}) == 3


class RandomCluster:
    """Nodes of several models and MIG modes, which are filled with pods at random."""

    def __init__(self, seed):
        self._random = random = Random(seed)
        self._is_by_memory = seed % 2
        unit = {"shareMiB": 4096} if self._is_by_memory else {"replicas": 3}
        shared = sharing(
            **unit,
            placement=random.choice(["Spread", "Pack"]),
            allowSplitting=random.random() < 0.3,
            devices=random.choice([{}, {"gpus": [0, 1]}, {"profiles": ["1g.10gb"]}]),
        )
        nodes = (
            node(f"n{n:02}", *random.choices(["whole", ""], (4, 1), k=3), model=model)
            for n, model in enumerate(random.choices([H100, A100], (4, 1), k=14))
        )
        world = World(policy(migMode=random.choice(["Keep", "Auto"])), shared, *nodes)
        world.write()
        self.nodes = CycleState(world.planned, PlanCache()).nodes

    def entry(self):
        random = self._random
        mib = random.randint(1, random.choice([9000, 50000]))
        shares = -(-mib // 4096) if self._is_by_memory else 1
        by_memory = ask(memory_mib=mib, shares=shares, count=random.choice([1, 1, 1, 2]))
        raw = random.choice(
            [
                *[asking("p", SHARED, random.randint(1, 24 if self._is_by_memory else 3))] * 3,
                *[asking_memory("p", by_memory)] * 3,
                asking("p", "nvidia.com/gpu", random.randint(1, 3)),
                asking_memory("p", ask(SMALL, memory_mib=random.randint(9700, 10000))),
            ]
        )
        pod = replace(parse_pod(raw), slices=wanted_by(parse_pod(raw), {SHARED}))
        return Entry((0, 0, ""), "p", pod, self.nodes.demand_of(pod), False)

    def choices(self, entry):
        """By node, as if there were no index."""
        return [choice_on(info, entry.pod.slices, entry.pod.memory_request) for info in self.nodes]

    def place_anywhere(self, entry):
        if choices := [choice for choice in self.choices(entry) if choice]:
            info, _, slices, grants = self._random.choice(choices)
            self.nodes.put(info.assume(slices, grants))


@pytest.mark.parametrize("seed", range(4))
def test_the_index_finds_the_node_that_a_scan_would(seed):
    cluster = RandomCluster(seed)
    for _ in range(80):
        entry = cluster.entry()
        if SHARED in entry.pod.slices:
            scanned = min(filter(None, cluster.choices(entry)), key=lambda c: c.cost, default=None)
            assert cluster.nodes.best(entry, cluster.nodes.live) == scanned
        cluster.place_anywhere(entry)


@pytest.mark.parametrize("seed", range(4))
def test_a_node_is_counted_under_the_reason_that_it_would_be_given_alone(seed):
    cluster, compared = RandomCluster(seed), 0
    for _ in range(100):
        entry, tally = cluster.entry(), Tally(cluster.nodes)
        causes = tally.nodes_by_cause[entry.demand]
        for info, choice in zip(cluster.nodes, cluster.choices(entry), strict=True):
            (cause,) = (cause for cause, nodes in causes.items() if info.is_in(nodes))
            if not choice:
                alone = tally.finding(info.position, entry.demand, entry.pod.memory_request)
                assert (cause.reason, cause.blockers) == (alone.reason, alone.blockers)
                compared += 1
        cluster.place_anywhere(entry)
    assert compared > 100
