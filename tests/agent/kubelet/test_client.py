"""What the kubelet's checkpoint adds to the record of allocations."""

import json

import pytest

from reslice.agent.kubelet.client import Kubelet
from reslice.agent.state.usage import Allocation, recovered
from tests.agent.state.test_usage import GPU, A, B, pod


def checkpoint(folder, text):
    (folder / "device-plugins").mkdir()
    (folder / "device-plugins/kubelet_internal_checkpoint").write_text(text)
    return Kubelet(folder).checkpoint()


def test_only_the_devices_of_pods_that_still_live_are_recovered(tmp_path):
    entries = [
        {"PodUID": uid, "ResourceName": GPU, "DeviceIDs": {"-1": [device_id]}, "AllocResp": ""}
        for uid, device_id in [("job", "MIG-a::3"), ("gone", "MIG-b"), ("job", "a-network-card")]
    ]
    grants = checkpoint(tmp_path, json.dumps({"Data": {"PodDeviceEntries": entries}}))
    assert recovered(grants, [pod("ns/job", GPU, main=0, init=1)], [A, B]) == {
        "MIG-a::3": Allocation(resource=GPU, pod="ns/job")
    }


@pytest.mark.parametrize(
    "text",
    ["", "{}", '{"Data": {"PodDeviceEntries": null}}', '{"Data": {"PodDeviceEntries": [1]}}'],
)
def test_a_checkpoint_in_another_format_adds_nothing(tmp_path, text):
    assert checkpoint(tmp_path, text) == ()
