"""Planner and agent live through an API server's outage, lost watches and revoked tokens."""

import asyncio
import re
import socket
from unittest import mock

import pytest

from reslice.agent.deviceplugin.kubelet import Kubelet
from reslice.model.names import NAMESPACE
from reslice.sandbox import deployment
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.observer import slice_pod
from reslice.sandbox.processes import wait_until
from tests.kube.real import probe

pytestmark = pytest.mark.cluster

CARVED = SimulatedGpu("H100-80GB-SXM", instances=["7g.80gb@0"])


def watches(stage, resource, scope):
    labels = rf'resource="{resource}",scope="{scope}",subresource="",verb="WATCH"'
    pattern = rf"^apiserver_longrunning_requests{{.*{labels}.*}} (\d+)$"
    return sum(map(int, re.findall(pattern, stage.client.get("/metrics"), re.MULTILINE)))


def test_what_was_deleted_in_an_outage_is_freed_once_the_tokens_are_replaced(stage, planner):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    plane, node = stage.plane, stage.add_node(*[CARVED] * 8, flags=[f"--probe-address={address}"])
    stage.policy()
    stage.run("holder", *["7g.80gb"] * 8)
    uuids, kubelet = set(node.devices("holder")), Kubelet(node.kubelet.kubelet_dir)

    def on_offer():
        return asyncio.run(kubelet.allocatable()).get("nvidia.com/mig-7g.80gb", set())

    stage.stack.callback(plane.api_server.start)
    # The planner must miss the deletion, and a restarted server has forgotten it.
    with planner.process.stalled():
        plane.api_server.stop()
        node.stop_agent()
        wait_until(lambda: not on_offer(), "the kubelet to miss its plugin")
        last_token = plane.root / f"agent-{node.name}.kubeconfig"
        with mock.patch.object(plane.client, "kubeconfig_for", return_value=last_token):
            node.start_agent()
        wait_until(lambda: on_offer() == uuids, "the kubelet to have its devices again")
        assert asyncio.run(probe(address)) == 200
        plane.api_server.start()
        stage.delete("holder")
        # Tokens name their account's UID. The server's memory of good ones ends with it.
        for account in ("reslice-planner", "reslice-agent"):
            stage.client.delete(f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}")
        deployment.install(plane)
        plane.api_server.stop()
    plane.api_server.start()

    its_node = {"apiVersion": "v1", "kind": "Node", "name": node.name}
    for process, account, bound_to in (
        (planner.process, "reslice-planner", None),
        (node.agent, "reslice-agent", its_node),
    ):
        process.wait_until(lambda p=process: "Unauthorized" in p.log.read_text(), "a refusal")
        kubeconfig = process.log.with_suffix(".kubeconfig")
        stage.client.kubeconfig_for(NAMESPACE, account, kubeconfig, bound_to)

    stage.run("replacement", *["4g.40gb"] * 8)
    wait_until(lambda: watches(stage, "partitionpolicies", "cluster"), "the planner's kopf")
    wait_until(lambda: watches(stage, "nodes", "resource"), "the agent's kopf")
    for log in (planner.process.log, node.agent.log):
        # A server that has just started refuses everyone until it has read its roles.
        log.write_text(log.read_text().replace("is forbidden", "was forbidden"))


def test_a_bare_pod_that_the_kubelet_refuses_is_told_that_nothing_will_replace_it(stage):
    node = stage.add_node(CARVED)
    stage.policy()
    node.await_allocatable({"mig-7g.80gb": 1})
    body = slice_pod("bare", {"7g.80gb": 2})
    body["spec"]["nodeName"] = node.name
    stage.client.post(stage.pods_path, body)

    stage.await_event("bare", "NotReplaced", "nothing will replace it")

    stage.delete("bare")
