"""Which shares a container gets."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reslice.agent.deviceplugin.choosing.devices import flaw
from reslice.agent.deviceplugin.choosing.steering import Guide, Request, preferred
from reslice.agent.state.offers import next_offers
from reslice.model.shares import Rule
from tests.agent.deviceplugin.choosing.test_steering import GPUS

MEMORY_MIB = 4096


def rule(**terms):
    return Rule(policy="p", gpus=(0, 1, 2, 3), **terms)


class SharedGpus:
    """GPUs with so many free shares each."""

    def __init__(self, free, terms, rules=None):
        devices = GPUS[: len(free)]
        shapes = {device.place: terms.shape(MEMORY_MIB) for device in devices}
        self.offers = list(next_offers({}, devices, (), (), shapes).values())
        self.free = [i for o, count in zip(self.offers, free, strict=True) for i in o.ids[:count]]
        self.rules = rules or (terms,)

    def choose(self, size, required=(), given=()):
        request = Request(set(self.free), required, size)
        return preferred(self.offers, request, Guide(rules=self.rules), given)

    def flaw(self, ids):
        return flaw(ids, {offer.address.uuid: offer for offer in self.offers}, self.rules)

    def counts(self, ids):
        return [len(set(ids) & set(offer.ids)) for offer in self.offers]


@pytest.mark.parametrize(
    ("terms", "free", "size", "counts"),
    [
        ({"replicas": 4}, [2, 3, 1], 1, [0, 1, 0]),
        ({"replicas": 4, "placement": "Pack"}, [2, 3, 1], 1, [0, 0, 1]),
        ({"replicas": 4}, [2, 4, 1], 2, [1, 1, 0]),
        ({"replicas": 4, "placement": "Pack"}, [2, 4, 1], 2, [1, 0, 1]),
        ({"share_mib": 1024}, [2, 4, 1], 2, [0, 2, 0]),
        ({"share_mib": 1024, "placement": "Pack"}, [3, 4, 1], 2, [2, 0, 0]),
        ({"share_mib": 1024}, [4, 3, 4], 8, [4, 0, 4]),
        ({"share_mib": 1024, "allow_splitting": True}, [2, 3, 2], 3, [0, 3, 0]),
        ({"share_mib": 1024, "allow_splitting": True}, [2, 3, 1], 4, [1, 3, 0]),
        (
            {"share_mib": 1024, "allow_splitting": True, "placement": "Pack"},
            [2, 3, 1],
            4,
            [0, 3, 1],
        ),
    ],
)
def test_shares_go_where_the_policy_says(terms, free, size, counts):
    gpus = SharedGpus(free, rule(**terms))
    ids = gpus.choose(size)
    assert (gpus.counts(ids), gpus.flaw(ids)) == (counts, None)


def test_the_shares_of_an_init_container_are_kept_and_decide_the_gpu():
    gpus = SharedGpus([4, 3], rule(share_mib=1024))
    assert gpus.choose(2, ["GPU-1::2"]) == ["GPU-1::2", "GPU-1::0"]


def test_a_share_that_the_kubelet_may_have_forgotten_is_given_last():
    gpus = SharedGpus([2, 1], rule(replicas=2))
    assert gpus.choose(1, given=["GPU-0::0", "GPU-0::1"]) == ["GPU-1::0"]


def test_old_shares_of_memory_do_not_pass_for_two_time_slices():
    gpus = SharedGpus([3], rule(share_mib=1024), [rule(replicas=2)])
    assert "must be as many different devices" in gpus.flaw(gpus.choose(2))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    free=st.lists(st.integers(0, 4), min_size=1, max_size=3).filter(any),
    unit=st.sampled_from([{"replicas": 4}, {"share_mib": 1024}]),
    placement=st.sampled_from(["Spread", "Pack"]),
    splitting=st.booleans(),
    data=st.data(),
)
def test_a_request_is_refused_only_if_no_choice_would_do(free, unit, placement, splitting, data):
    gpus = SharedGpus(free, rule(placement=placement, allow_splitting=splitting, **unit))
    size = data.draw(st.integers(1, sum(free)))

    def will_do(ids):
        counts = [count for count in gpus.counts(ids) if count]
        if "replicas" in unit:
            return set(counts) == {1}
        return splitting or len(counts) == 1 or set(counts) == {4}

    ids = gpus.choose(size)

    assert len(set(ids) & set(gpus.free)) == size
    assert will_do(ids) == any(map(will_do, combinations(gpus.free, size)))
    assert will_do(ids) == (gpus.flaw(ids) is None)
