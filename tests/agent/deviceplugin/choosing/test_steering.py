"""Which devices the kubelet is steered to."""

from dataclasses import replace

from reslice.agent.deviceplugin.choosing import steering
from reslice.agent.deviceplugin.choosing.steering import Guide, Request, for_placeholder, ranking
from reslice.agent.state.offers import next_offers
from reslice.model.annotations import Spec, decode_layout
from reslice.model.reservations import Reservation
from tests.agent.state.test_offers import DRAINING, OFFERED, WITHDRAWN, C
from tests.agent.state.test_usage import A, B, device

GPUS = [device("whole", f"GPU-{index}", gpu=index) for index in range(4)]
BRIDGED = {0: (0, 10, 410, 10), 1: (10, 0, 10, 410), 2: (410, 10, 0, 10), 3: (10, 410, 10, 0)}


def preferred(offers, required, size, order, given=(), **guide):
    request = Request({id_ for offer in offers for id_ in offer.ids}, required, size)
    ids = for_placeholder(offers, request, given)
    return ids or steering.preferred(offers, request, Guide(order, **guide), given)


def available(*states):
    offers = next_offers({}, [A, B, C], ()).values()
    return [replace(offer, state=state) for offer, state in zip(offers, states, strict=True)]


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


def test_whole_gpus_are_chosen_by_their_links():
    offers = list(next_offers({}, GPUS, ()).values())
    assert preferred(offers[1:], [], 2, [], links=BRIDGED) == ["GPU-1", "GPU-3"]
    assert preferred(offers[1:], [], 1, [], links=BRIDGED) == ["GPU-2"]
    assert preferred(offers, ["GPU-2"], 2, [], links=BRIDGED) == ["GPU-0", "GPU-2"]


def test_a_gpu_that_is_about_to_change_is_left_out_while_others_will_do():
    offers = list(next_offers({}, GPUS, ()).values())
    guide = {"links": BRIDGED, "shunned": {GPUS[0].place}}
    assert preferred(offers, [], 2, [], **guide) == ["GPU-1", "GPU-3"]
    assert len(preferred(offers, [], 4, [], **guide)) == 4


def test_links_count_also_where_a_display_server_runs_on_every_gpu():
    offers = list(next_offers({}, GPUS[1:], ()).values())
    guide = {"links": BRIDGED, "shunned": {gpu.place for gpu in GPUS}}
    assert preferred(offers, [], 2, [], **guide) == ["GPU-1", "GPU-3"]
