"""A placeholder that would be refused is reported before a withdrawal needs one."""

import pytest

from reslice.model.names import PLACEHOLDER_PRIORITY_CLASS
from reslice.sandbox import deployment
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until

pytestmark = pytest.mark.cluster

CAUSE = f"no PriorityClass with name {PLACEHOLDER_PRIORITY_CLASS}"


def test_a_refusal_reaches_node_and_policy_and_stops_no_first_carve(stage):
    stage.client.delete(f"/apis/scheduling.k8s.io/v1/priorityclasses/{PLACEHOLDER_PRIORITY_CLASS}")
    stage.stack.callback(deployment.install, stage.plane)
    node = stage.add_node(SimulatedGpu("H100-80GB-SXM"))

    stage.policy()

    node.await_complaint("status-placeholder", CAUSE)
    wait_until(lambda: CAUSE in stage.await_condition("Ready", "NodeProblem")["message"], CAUSE)
    stage.await_event(node.name, "NodeProblem", CAUSE)
    stage.run("first", "3g.40gb")

    deployment.install(stage.plane)
    node.await_annotation("status-placeholder", None)
    stage.await_condition("Ready", "Managing")
    assert stage.placeholders() == []


def test_a_sound_cluster_admits_the_dry_run_and_stores_nothing(stage):
    def admitted():
        lines = stage.client.get("/metrics").splitlines()
        marks = "apiserver_request_total{", 'code="201"', 'dry_run="All"', 'resource="pods"'
        return sum(int(line.split()[-1]) for line in lines if all(m in line for m in marks))

    before, node = admitted(), stage.add_node(SimulatedGpu("H100-80GB-SXM"))

    stage.policy()

    wait_until(lambda: admitted() > before, "the dry run")
    node.await_passes(2)
    assert (node.annotation("status-placeholder"), stage.placeholders()) == (None, [])
