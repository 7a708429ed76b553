"""Each container's part of a shared device."""

import pytest

from reslice.agent.deviceplugin.allowances import allowances
from reslice.agent.state.offers import next_offers
from reslice.agent.state.usage import Grant, Holding
from reslice.model.hardware import Gpu
from reslice.model.pods import parse_pod
from tests.agent.deviceplugin.choosing.test_calls import raw_pod
from tests.agent.deviceplugin.choosing.test_plain_shares import rule
from tests.agent.deviceplugin.choosing.test_steering import GPUS
from tests.agent.state.test_usage import GPU, pod
from tests.support.assigning import ask

RULE = rule(share_mib=1024)
SHARED = RULE.resource_name
OFFERS = next_offers({}, GPUS, (), (), {GPUS[0].place: RULE.shape(8192)})
PODS = [pod("ns/a", SHARED)]


def test_the_shares_of_each_container_add_up_and_init_containers_have_their_own():
    holdings = [Holding("ns/a", SHARED, f"GPU-0::{n}", "main") for n in range(3)]
    grants = [Grant("a", SHARED, "GPU-0::0", "init"), Grant("gone", SHARED, "GPU-0::7", "main")]

    found = allowances(PODS, holdings, grants, OFFERS, [RULE])

    assert [(a.container, a.uuid, a.mib, a.rule) for a in found] == [
        ("init", "GPU-0", 1024, RULE),
        ("main", "GPU-0", 3072, RULE),
    ]


def test_an_allowance_outlasts_its_policy_and_a_whole_gpu_has_none():
    holdings = [Holding("ns/a", SHARED, "GPU-0::0", "main"), Holding("ns/a", GPU, "GPU-1", "main")]
    renamed = rule(share_mib=512, resource_name="example.com/other")

    [found] = allowances(PODS, holdings, (), OFFERS, [renamed])

    assert (found.mib, found.rule) == (1024, None)


@pytest.mark.parametrize(
    ("terms", "asked", "allowed"),
    [
        (rule(replicas=4), 7000, 7000),
        (rule(replicas=4), 100, 100),
        (rule(replicas=4), 0, 2048),
        (RULE, 1000, 1000),
        (RULE, 7000, 1024),
    ],
)
def test_a_request_by_memory_is_the_allowance_but_never_beyond_its_shares_of_memory(
    terms, asked, allowed
):
    offers = next_offers({}, GPUS, (), (), {GPUS[0].place: terms.shape(8192)})
    pods, grants = [parse_pod(raw_pod("a", [ask(asked)]))], [Grant("a", SHARED, "GPU-0::0", "main")]

    [found] = allowances(pods, (), grants, offers, [terms], [Gpu(0, "GPU-0", "T4", 8192, None)])

    assert found.mib == allowed
