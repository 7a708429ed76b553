"""What the kubelet is told."""

from dataclasses import replace

from reslice.agent.state.offers import OfferState, next_offers, with_state
from tests.agent.state.test_usage import LARGE, SMALL, A, B, device

OFFERED, DRAINING, WITHDRAWN = OfferState
C = device("1g.10gb@2", "MIG-c")


def states(offers):
    return {uuid: offer.state for (_, uuid), offer in offers.items()}


def test_a_device_without_an_address_is_not_listed():
    assert states(next_offers({}, [A, replace(B, address=None)], ())) == {"MIG-a": OFFERED}


def test_an_unfit_device_is_held_back_until_it_is_fit():
    offers = next_offers({}, [A], {A.place})
    assert states(offers) == states(next_offers(offers, [A], {A.place})) == {"MIG-a": WITHDRAWN}
    assert states(next_offers(offers, [A], ())) == {"MIG-a": OFFERED}


def test_an_offer_is_not_taken_back_without_a_placeholder():
    assert states(next_offers(next_offers({}, [A], ()), [A], {A.place})) == {"MIG-a": OFFERED}


def test_a_vanished_device_is_unhealthy_for_one_pass_before_it_is_unlisted():
    offers = next_offers(next_offers({}, [A], ()), [], ())
    assert states(offers) == {"MIG-a": WITHDRAWN}
    assert next_offers(offers, [], ()) == {}


def test_a_uuid_that_returns_under_another_profile_is_healthy_under_that_name_only():
    offers = next_offers(next_offers({}, [A], ()), [device("3g.40gb@0", "MIG-a")], ())
    assert {name: offer.healthy for (name, _), offer in offers.items()} == {
        SMALL: False,
        LARGE: True,
    }


def test_giving_up_a_drain_does_not_offer_what_was_held_back():
    places = {A.place, B.place}
    offers = with_state(next_offers({}, [A, B, C], {A.place}), places, DRAINING)
    assert list(states(offers).values()) == [WITHDRAWN, DRAINING, OFFERED]
    assert list(states(with_state(offers, places, OFFERED)).values()) == [
        WITHDRAWN,
        OFFERED,
        OFFERED,
    ]
