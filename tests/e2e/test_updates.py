"""An agent hands its node to the next one, and takes over what it has no record of."""

import pytest

from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.assigning import SHARED
from tests.support.tinyplugin import TinyPlugin

pytestmark = pytest.mark.cluster

ONE_IDLE = SimulatedGpu("H100-80GB-SXM", instances=["1g.10gb@0"])
WHOLE_GPU = {"limits": {"nvidia.com/gpu": 1}}


def test_rolling_agent_and_planner_twice_disturbs_no_pod_and_no_gpu(stage, planner):
    carved = SimulatedGpu("A100-80GB", instances=["1g.10gb@0", "2g.20gb@2", "3g.40gb@4"])
    plain = SimulatedGpu("A100-80GB", mig=False)
    node = stage.add_node(carved, plain, plain, real=True)
    stage.share("memory", devices={"gpus": [2]}, shareMiB=20000)
    stage.policy()
    node.await_annotation("status-shares-2", f"whole={SHARED}:0/4")
    stage.submit("small", "1g.10gb")
    stage.submit("large", "3g.40gb")
    stage.submit("whole", containers=[stage.container("main", resources=WHOLE_GPU)])
    stage.ask("sharer", SHARED, 3)
    names = "small", "large", "whole", "sharer"
    stage.await_running(*names)
    instances, offered = node.machine.instances(0), node.allocatable()

    for count in (1, 2):
        new = node.start_second_agent("--standby")
        wait_until(
            lambda n=count, log=new.log: log.read_text().count("Standing by") == n, "standby"
        )
        assert planner.stop(grace=30) == 0
        planner.start()
        assert node.agent.stop(grace=30) == 0
        node.agent = new
        node.await_allocatable(offered)

    stage.run("late", "2g.20gb")
    stage.ask("late-sharer", SHARED)
    stage.await_running("late-sharer")
    node.await_annotation("status-shares-2", f"whole={SHARED}:4/4")
    assert (node.machine.instances(0), node.machine.changes()) == (instances, [])
    for name in names:
        (status,) = stage.pod(name)["status"]["containerStatuses"]
        assert (status["ready"], status["restartCount"]) == (True, 0)


def test_a_slice_that_another_plugin_gave_to_an_init_container_is_adopted(stage):
    """No list shows it, and under that plugin's resource name no placeholder would guard it."""
    node = stage.add_node(ONE_IDLE, real=True, start=False, status_seconds=0.5)
    past = TinyPlugin(node.kubelet.kubelet_dir / "device-plugins", "nvidia.com/gpu")
    stage.stack.callback(past.stop)
    past.register()
    past.send(list(node.machine.instances(0).values()))
    init = stage.container("init", resources=WHOLE_GPU, args=["sleep", "0"])
    stage.run("old", initContainers=[init])
    past.stop()
    node.await_allocatable({})  # The kubelet keeps the old plugin's count until its next report.
    node.start_agent()
    stage.policy()

    stage.submit("large", "7g.80gb")

    stage.await_event("large", "Fragmented")
    assert (node.machine.changes(), node.allocatable()) == ([], {})
    stage.delete("old")
    stage.await_running("large")
