"""Whose call it is, and what follows from its request."""

import asyncio
from types import SimpleNamespace

import pytest

from reslice.agent.deviceplugin.callers import Callers
from reslice.agent.deviceplugin.choosing.by_memory import Commitments, Inventory
from reslice.agent.deviceplugin.choosing.calls import Entitlement, Listed, calls_of, suspects
from reslice.agent.deviceplugin.choosing.steering import Guide
from reslice.agent.runtime.limits import limit_variables
from reslice.agent.state.offers import next_offers
from reslice.agent.state.usage import Grant
from reslice.model.hardware import Gpu
from reslice.model.pods import parse_pod
from reslice.model.requests import Need
from tests.agent.deviceplugin.choosing.test_plain_shares import rule
from tests.agent.deviceplugin.choosing.test_steering import GPUS
from tests.support.assigning import SHARED, ask, notes, seat


def raw_pod(name, asks=(), containers=None, init=None, admitted=False, **metadata):
    def listed(counts):
        return [{"name": c, "resources": {"limits": {SHARED: n}}} for c, n in counts.items()]

    spec = {"containers": listed(containers or {"main": 1}), "initContainers": listed(init or {})}
    metadata |= {"name": name, "uid": name, "annotations": notes(asks) if asks else {}}
    return {
        "metadata": metadata,
        "spec": spec,
        "status": {"startTime": "1970-01-01T00:00:00Z"} if admitted else {},
    }


def calls(*arguments, **options):
    raw = raw_pod(*arguments, **options)
    return calls_of(parse_pod(raw), raw["spec"], SHARED, "n1")


@pytest.mark.parametrize(
    ("roster", "size", "found"),
    [
        ({"a": []}, 1, [("a", "one")]),
        ({"a": []}, 2, []),
        ({"a": ["one"]}, 2, [("a", "two")]),
        ({"a": ["one", "two"], "b": []}, 1, [("b", "main")]),
        ({"a": [], "b": []}, 1, [("a", "one"), ("b", "main")]),
        ({"b": [], "deviceless": [], "dying": []}, 1, [("b", "main")]),
        ({"deviceless": []}, 1, [("deviceless", "main")]),
        ({"static": []}, 1, []),
    ],
)
def test_the_caller_is_the_next_container_of_a_listed_pod(roster, size, found):
    pods = [
        calls("a", containers={"one": 1, "two": 2}),
        calls("b"),
        calls("deviceless", admitted=True),
        calls("dying", deletionTimestamp="2025-01-01T00:00:00Z"),
    ]
    listed = [Listed(f"default/{name}", served) for name, served in roster.items()]
    assert [call.key for call in suspects(pods, listed, size)] == found


def test_an_ask_counts_only_if_it_is_true_to_its_own_container():
    asks = [ask(2048, "one", shares=2), ask(1024, "two")]
    assert all(c.is_plain for c in calls("a", asks, {"one": 1, "two": 2}))
    assert not any(c.is_plain for c in calls("a", asks, {"one": 2, "two": 1}))


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_an_init_container_is_told_from_its_heir_although_the_list_omits_it(has_checkpoint):
    grants = []

    async def pods():
        return [raw_pod("a", [ask(1024)], init={"init": 1})]

    async def roster(_):
        return [Listed("default/a", [])]

    kubelet = SimpleNamespace(roster=roster, checkpoint=lambda: grants)
    callers = Callers(SimpleNamespace(pods=pods), kubelet, "n1")
    first = asyncio.run(callers.facts(SHARED, 1, matters=True)).caller
    if has_checkpoint:
        grants.append(Grant("a", SHARED, "GPU-0::0", "init"))
    else:
        callers.note_served(first, SHARED)
    second = asyncio.run(callers.facts(SHARED, 1, matters=True)).caller

    assert (first.container, first.entitlement, first.heirs) == (
        "init",
        None,
        (second.entitlement,),
    )
    assert (second.container, second.entitlement.request.memory_mib) == ("main", 1024)


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        (["GPU-1::0", "GPU-1::3"], None),
        (["GPU-0::0", "GPU-0::1"], "of GPU-1 (2048 MiB), but the kubelet chose 2 of GPU-0"),
        (["GPU-0::0", "GPU-1::0"], "chose 1 of GPU-0, 1 of GPU-1"),
    ],
)
def test_shares_that_the_kubelet_chose_by_itself_must_be_of_the_assigned_gpu(ids, cause):
    terms = rule(share_mib=1024)
    offers = next_offers({}, GPUS, (), (), {device.place: terms.shape(4096) for device in GPUS})
    guide = Guide(rules=[terms], gpus={n: Gpu(n, f"GPU-{n}", "T4", 4096, None) for n in range(4)})
    inventory = Inventory(list(offers.values()), guide, Commitments((), {}))

    flaw = inventory.flaw(Entitlement(ask(2048, shares=2), assigned=(seat("GPU-1"),)), ids)

    assert cause in flaw if cause else flaw is None


def test_limits_keep_their_devices_positions_and_zero_is_no_limit():
    variables = limit_variables([None, Need(512, 60), Need(512, 30)])
    assert variables["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "1=512M,2=512M"
    assert variables["CUDA_DEVICE_SM_LIMIT"] == "30"
    assert "CUDA_DEVICE_MEMORY_LIMIT_0" not in variables
    assert list(limit_variables([Need(0, 0)])) == ["CUDA_DEVICE_MEMORY_SHARED_CACHE"]
