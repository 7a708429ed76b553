"""The planner takes pods away from what fails or hangs, on a real agent's word."""

import pynvml
import pytest

from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.stage import CREATE

pytestmark = pytest.mark.cluster


def test_pods_get_round_a_hung_gpu_and_a_placement_that_keeps_failing(stage):
    node = stage.add_node(*[SimulatedGpu("H100-80GB-SXM")] * 3)
    stage.policy()
    node.machine.trouble.hold(CREATE, gpu=0)
    node.machine.trouble.fail(
        CREATE, pynvml.NVML_ERROR_UNKNOWN, times=None, gpu=2, instance="3g.40gb@4"
    )
    stage.submit("unlucky", "3g.40gb")
    wait_until(lambda: node.machine.trouble.is_held(CREATE), "the create to hang")

    stage.run("bystander", "7g.80gb")

    node.await_annotation("status-holders-2", f"3g.40gb@0={stage.namespace}/unlucky")
    assert node.machine.trouble.is_held(CREATE)
    node.machine.trouble.heal()
