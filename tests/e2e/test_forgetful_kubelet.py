"""A kubelet that is asked for its list during `Allocate` can forget that allocation."""

import asyncio
import os

import pytest

from reslice.agent.deviceplugin.kubelet import Kubelet
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until

pytestmark = pytest.mark.cluster

THREE = SimulatedGpu("H100-80GB-SXM", instances=[f"1g.10gb@{start}" for start in range(3)])
STUBBORN = ["sh", "-c", "trap '' TERM; sleep 1d"]


def test_a_slice_that_the_kubelet_has_forgotten_goes_to_no_second_pod(stage):
    node = stage.add_node(THREE, real=True)
    stage.policy()
    stage.run("old", containers=[stage.container("main", "1g.10gb", command=STUBBORN)])
    wait_until(lambda: node.annotation("status-holders-0"), "the agent to note the holder")
    kubelet, draft = Kubelet(node.kubelet.kubelet_dir), node.machine.directory / "agent/state.new"

    def holders():
        return {holding.pod.partition("/")[2] for holding in asyncio.run(kubelet.holdings())}

    # `Allocate` waits for this write, and meanwhile the kubelet tidies the old pod away.
    os.mkfifo(draft)
    stage.client.delete(f"{stage.pods_path}/old", gracePeriodSeconds=2)
    stage.submit("first", "1g.10gb")
    wait_until(lambda: not holders(), "the old pod to end")
    reader = os.open(draft, os.O_RDONLY | os.O_NONBLOCK)
    stage.stack.callback(os.close, reader)
    draft.unlink()
    stage.await_running("first")

    stage.run("second", "1g.10gb", "1g.10gb")

    assert len({*node.devices("first"), *node.devices("second")}) == 3
