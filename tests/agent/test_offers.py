"""What the kubelet is told, and which devices it is steered to."""

from dataclasses import replace

from reslice.agent.offers import OfferState, next_offers, preferred, ranking, with_state
from reslice.model.annotations import Reservation, Spec, decode_layout
from tests.agent.test_usage import LARGE, SMALL, A, B, device

OFFERED, DRAINING, WITHDRAWN = OfferState
C = device("1g.10gb@2", "MIG-c")


def states(offers):
    return {uuid: offer.state for (_, uuid), offer in offers.items()}


def available(*states):
    offers = next_offers({}, [A, B, C], ()).values()
    return [replace(offer, state=state) for offer, state in zip(offers, states, strict=True)]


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


def test_reserved_slices_rank_first_and_doomed_or_busy_ones_last():
    busy = device("1g.10gb@3", "MIG-d", processes=1)
    spec = Spec(
        layouts={0: decode_layout("1g.10gb@0,1g.10gb@1,1g.10gb@3")},
        reservations=(Reservation(pod="ns/a", uid="a", slices=(A.place, busy.place), until=0),),
    )
    assert ranking(spec, [busy, C, B, A], ()) == [A.place, B.place, C.place, busy.place]


def test_the_busier_gpu_is_filled_first():
    idle, used = device("1g.10gb@0", "MIG-x", gpu=1), device("1g.10gb@1", "MIG-y", gpu=1)
    assert ranking(Spec(), [A, idle], {used.place}) == [idle.place, A.place]


def test_a_request_of_the_placeholders_size_gets_the_draining_devices():
    assert preferred(available(DRAINING, OFFERED, DRAINING), [], 2, []) == ["MIG-a", "MIG-c"]


def test_other_requests_get_draining_devices_last():
    offers, order = available(DRAINING, OFFERED, DRAINING), [C.place, A.place, B.place]
    assert preferred(offers, [], 1, order) == ["MIG-b"]
    assert preferred(offers, [], 3, order) == ["MIG-b", "MIG-c", "MIG-a"]


def test_a_device_that_allocate_would_refuse_comes_after_a_draining_one():
    assert preferred(available(WITHDRAWN, DRAINING, DRAINING), [], 1, [A.place]) == ["MIG-b"]


def test_required_devices_are_included_once():
    assert preferred(available(DRAINING, OFFERED, DRAINING), ["MIG-b"], 2, []) == ["MIG-b", "MIG-a"]


def test_what_a_pod_may_still_hold_comes_last_and_the_latest_of_it_very_last():
    offers, order = available(OFFERED, OFFERED, DRAINING), [A.place, B.place, C.place]
    assert preferred(offers, [], 2, order, given=["MIG-b", "MIG-a"]) == ["MIG-c", "MIG-b"]


def test_a_draining_device_goes_to_only_one_of_a_pod_and_the_placeholder():
    assert preferred(available(DRAINING, OFFERED, OFFERED), [], 1, [], ["MIG-a"]) == ["MIG-b"]
