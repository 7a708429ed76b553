"""Which devices count as in use, and when the record of an allocation may go."""

from dataclasses import replace

import pytest

from reslice.agent.hardware.devices import Device, DeviceAddress, Reading
from reslice.agent.state.node import NodeState
from reslice.agent.state.usage import Allocation, Holding, Usage, settle
from reslice.model.layouts import Instance, Slice
from reslice.model.pods import parse_pod

SMALL, LARGE, GPU = "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb", "nvidia.com/gpu"
PLACEHOLDER = "reslice-system/reslice-placeholder-x"


def device(instance, uuid, processes=0, gpu=0):
    place = Slice(gpu, Instance.parse(instance))
    return Device(place, (uuid,), DeviceAddress(uuid, 0), processes)


def pod(key, resource, main=1, init=0, phase="Running", labels=None):
    namespace, name = key.split("/")
    metadata = {"namespace": namespace, "name": name, "uid": name, "labels": labels}
    spec = {
        kind: [{"resources": {"limits": {resource: str(count)}}}]
        for kind, count in (("containers", main), ("initContainers", init))
    }
    metadata["creationTimestamp"] = "2025-01-01T00:00:00Z"
    return parse_pod({"metadata": metadata, "spec": spec, "status": {"phase": phase}})


A, B, WHOLE = device("1g.10gb@0", "MIG-a"), device("1g.10gb@1", "MIG-b"), device("whole", "GPU-w")


class Record:
    """The agent's record as it goes from pass to pass."""

    def __init__(self, *allocated):
        self.allocations = {d.address.uuid: Allocation(resource=d.resource) for d in allocated}

    def look(self, pods=(), holdings=(), devices=(A, B)):
        holdings = tuple(Holding(*holding) for holding in holdings)
        self.allocations = settle(self.allocations, holdings, pods, devices)
        return NodeState({0: Reading(None, tuple(devices))}, Usage(holdings, self.allocations))


def test_a_notebook_with_no_process_holds_its_slice_until_it_ends():
    record = Record()
    state = record.look([pod("ns/notebook", SMALL)], [("ns/notebook", SMALL, "MIG-a")])
    assert state.states == {0: {A.place.instance: "used", B.place.instance: "free"}}
    assert state.holders == {0: {A.place.instance: "ns/notebook"}}
    assert not state.taken_unbeknown
    assert not state.unsettled
    assert not record.look([pod("ns/notebook", SMALL, phase="Succeeded")]).used


def test_an_init_containers_slice_is_held_for_as_long_as_its_pod_lives():
    record, job = Record(A), pod("ns/job", SMALL, main=0, init=1)
    assert record.look([job]).used == {A.place}
    assert record.look([job]).used == {A.place}
    assert not record.look([]).used


def test_an_init_container_may_hold_more_than_the_list_shows():
    state = Record(A, B).look([pod("ns/job", SMALL, init=2)], [("ns/job", SMALL, "MIG-a")])
    assert state.used == {A.place, B.place}


def test_an_allocation_goes_once_the_list_accounts_for_every_request_of_its_resource():
    pods = [pod("ns/a", SMALL), pod("ns/other", LARGE)]
    assert Record(A, B).look(pods, [("ns/a", SMALL, "MIG-a")]).used == {A.place}


def test_a_force_deleted_pod_holds_its_slice_until_its_process_ends():
    record, busy = Record(), replace(A, processes=1)
    record.look([pod("ns/a", SMALL)], [("ns/a", SMALL, "MIG-a")], [busy])
    lingering = record.look(devices=[busy])
    assert lingering.used == {A.place}
    assert lingering.unsettled
    assert not record.look(devices=[A]).used


def test_a_restarting_kubelets_empty_list_frees_nothing():
    record, pods = Record(), [pod("ns/a", SMALL)]
    record.look(pods, [("ns/a", SMALL, "MIG-a")])
    assert record.look(pods, []).used == {A.place}


def test_a_newcomer_does_not_prolong_the_hold_of_a_pod_that_has_gone():
    record = Record()
    record.look([pod("ns/a", SMALL)], [("ns/a", SMALL, "MIG-a")])
    assert not record.look([pod("ns/unadmitted", SMALL)]).used


@pytest.mark.parametrize(
    ("held", "resource", "device_id"),
    [
        pytest.param(A, GPU, "MIG-a", id="single strategy"),
        pytest.param(A, SMALL, "MIG-a::3", id="shared slice"),
        pytest.param(WHOLE, GPU, "GPU-w::0", id="shared GPU"),
        pytest.param(WHOLE, f"{GPU}.shared", "GPU-w::0", id="shared and renamed"),
    ],
)
def test_what_is_held_under_another_name_or_id_is_never_offered_again(held, resource, device_id):
    record, pods = Record(), [pod("ns/a", resource)]
    listed = record.look(pods, [("ns/a", resource, device_id)], [held, B])
    assert listed.used == listed.taken_unbeknown == {held.place}
    kubelet_restarting = record.look(pods, [], [held, B])
    assert kubelet_restarting.used == kubelet_restarting.taken_unbeknown == {held.place}
    assert not record.look([], [], [held, B]).taken_unbeknown


@pytest.mark.parametrize("survivor", ["ns/a", "ns/b"])
def test_a_shared_device_is_held_until_its_last_pod_has_gone(survivor):
    record = Record()
    holdings = [("ns/a", GPU, "GPU-w::0"), ("ns/b", GPU, "GPU-w::1")]
    record.look([pod("ns/a", GPU), pod("ns/b", GPU)], holdings, [WHOLE])
    assert record.look([pod(survivor, GPU)], [], [WHOLE]).taken_unbeknown == {WHOLE.place}


def test_a_placeholder_is_neither_holder_nor_demand():
    placeholder = pod(PLACEHOLDER, SMALL, labels={"reslice.dev/placeholder": "n"})
    with_init = pod("ns/job", SMALL, main=0, init=1)
    state = Record(A, B).look([placeholder, with_init], [(PLACEHOLDER, SMALL, "MIG-a")])
    assert state.used == {B.place}
    assert state.holders == {0: {}}
    assert not Record(A).look([placeholder]).used


def test_a_users_pod_cannot_pass_for_a_placeholder():
    key = "ns/reslice-placeholder-x"
    impostor = pod(key, SMALL, labels={"reslice.dev/placeholder": "n"})
    assert Record().look([impostor], [(key, SMALL, "MIG-a")]).used == {A.place}


def test_a_uuid_that_returns_under_another_profile_is_free_of_the_old_placeholder():
    reborn, parked = device("3g.40gb@0", "MIG-a"), [(PLACEHOLDER, SMALL, "MIG-a")]
    state = Record(A).look([], parked, [reborn])
    assert not state.used
    assert not state.taken_unbeknown
    starting = pod("ns/new", LARGE, main=0, init=1)
    assert Record(reborn).look([starting], parked, [reborn]).used == {reborn.place}


def test_a_uuid_that_returns_after_a_reboot_still_belongs_to_its_pod():
    reborn = device("3g.40gb@0", "MIG-a")
    state = Record().look([pod("ns/a", SMALL)], [("ns/a", SMALL, "MIG-a")], [reborn])
    assert state.used == state.taken_unbeknown == {reborn.place}


def test_other_plugins_devices_stay_out_of_the_record():
    record = Record()
    record.look([pod("ns/a", "rdma/hca")], [("ns/a", "rdma/hca", "17")])
    assert record.allocations == {}


def test_a_host_process_keeps_a_slice_off_offer_but_not_a_whole_gpu():
    state = Record().look(devices=[replace(A, processes=1), replace(WHOLE, processes=1)])
    assert state.used == {A.place, WHOLE.place}
    assert state.taken_unbeknown == {A.place}


def test_a_lasting_init_containers_pod_does_not_keep_the_slice_of_one_that_has_gone():
    lasting, brief = (replace(pod(f"ns/{n}", SMALL, main=0, init=1), admitted=True) for n in "ab")
    record = Record(A)
    record.look([lasting])
    record.allocations["MIG-b"] = Allocation(resource=SMALL)

    assert record.look([lasting, brief]).used == {A.place, B.place}
    assert record.look([lasting]).used == {A.place}
