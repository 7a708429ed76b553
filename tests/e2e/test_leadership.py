"""Several planners on one cluster, and every way in which a leader goes."""

import os
import signal

import pytest

from reslice.kube.lease import LEASES
from reslice.model.data import data_folder
from reslice.model.names import NAMESPACE, PLANNER_LEASE
from reslice.sandbox import deployment
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.support.stage import CREATE, check_log, stage_on

pytestmark = pytest.mark.cluster

H100 = SimulatedGpu("H100-80GB-SXM")
PATH = f"{LEASES}/{PLANNER_LEASE}"


def await_line(process, text, times=1):
    process.wait_until(lambda: process.log.read_text().count(text) >= times, repr(text))


@pytest.mark.usefixtures("planner")
def test_planning_goes_on_after_a_kill_a_freeze_and_a_clean_stop(plane):
    with stage_on(plane) as stage:

        def start(name, *flags):
            return stage.stack.enter_context(deployment.planner(plane, flags, name))

        # Without nominations, it leaves what a kill between a spec and its nomination leaves.
        killed = start("killed", "--no-nominate")
        node = stage.add_node(H100, H100, H100)
        await_line(killed, "Leading as")
        frozen = start("frozen")
        stage.policy()
        node.machine.trouble.hold(CREATE)
        stage.submit("first", "7g.80gb")
        stage.await_event("first", "Carving")
        await_line(frozen, "Standing by")
        killed.stop()
        stage.client.patch(PATH, {"spec": {"leaseDurationSeconds": 1}})  # The freeze waits in full.
        wait_until(lambda: stage.pod("first")["status"].get("nominatedNodeName"), "a nomination")
        node.machine.trouble.heal()
        stage.await_running("first")

        os.kill(frozen.pid, signal.SIGSTOP)
        stopped = start("stopped")
        stage.run("second", "7g.80gb")
        said_before = len(frozen.log.read_text())
        os.kill(frozen.pid, signal.SIGCONT)
        await_line(frozen, "Standing by", times=2)
        assert " INFO Plan " not in frozen.log.read_text()[said_before:]

        version = stage.client.get(LEASES)["metadata"]["resourceVersion"]
        assert stopped.stop(grace=30) == 0
        stage.run("third", "7g.80gb")
        history = stage.client.watch(LEASES, resourceVersion=version, timeoutSeconds=5)
        assert any("holderIdentity" not in event["object"]["spec"] for event in history)
        assert node.done(CREATE) == ["7g.80gb@0"] * 3
        for process in (killed, frozen, stopped):
            check_log(process.log)


@pytest.mark.usefixtures("planner")
def test_the_deployment_can_replace_one_that_recreates_its_pod_and_be_rolled_back(plane):
    (ours,) = deployment.objects_in(data_folder("manifests") / "base/planner.yaml")
    released = ours | {"spec": ours["spec"] | {"replicas": 1, "strategy": {"type": "Recreate"}}}
    try:
        applied = plane.client.apply([released, ours, released])
    finally:
        plane.client.delete(f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/reslice-planner")
    assert [(body["spec"]["replicas"], body["spec"]["strategy"]["type"]) for body in applied] == [
        (1, "Recreate"),
        (2, "RollingUpdate"),
        (1, "Recreate"),
    ]
