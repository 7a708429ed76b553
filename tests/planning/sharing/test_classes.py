"""What lets the planner judge like requests, and like nodes, only once."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reslice.model.layouts import WHOLE, Slice
from reslice.model.nodes import parse_node
from reslice.model.placer import ShareGrant
from reslice.model.requests import MemoryRequest
from reslice.model.shares import Rule
from reslice.planning.sharing.grants import gpu_models, request_class, suits
from reslice.planning.sharing.pools import NO_SHARES, pool_of
from tests.support.builders import A100, H100, node
from tests.support.gating import SHARED, ask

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
