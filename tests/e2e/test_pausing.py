"""The pause of the GPU Operator's clients, under the shipped admission policy."""

import pytest

from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.promises.gpu_operator import EXPORTER, LABELS

pytestmark = pytest.mark.cluster


def test_dcgm_is_paused_for_a_switch_and_restored_at_a_stop_and_after_it(stage):
    node = stage.add_node(SimulatedGpu("A100-40GB", mig=False))
    node.machine.attach_client(0)
    node.patch({"metadata": {"labels": LABELS}})

    def labels():
        return {key: stage.node(node.name).labels[key] for key in LABELS}

    def await_pause():
        wait_until(lambda: labels()[EXPORTER] == "paused-by-reslice", "the pause")

    stage.policy(migMode="Enable")
    await_pause()
    node.agent.stop(30)
    assert labels() == LABELS

    node.start_agent()
    await_pause()
    node.machine.detach_client(0)

    stage.run("slice", "1g.5gb")
    assert labels() == LABELS
