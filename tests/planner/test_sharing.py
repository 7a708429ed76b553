"""The planner's loop with SharingPolicies, in virtual time."""

import asyncio

from reslice.kube.api import NODES, PODS, SHARING_POLICIES
from reslice.kube.lease import LEASES
from reslice.model.nodes import parse_node
from reslice.planner import loop
from reslice.planner.settings import LOOK_FOR_CRD_SECONDS
from reslice.planning.plan import plan
from tests.kube.virtual import in_virtual_time
from tests.planner.test_loop import LARGE, Cluster
from tests.support.builders import pod, sharing


def replicas(cluster):
    return [rule.replicas for rule in parse_node(cluster.objects[f"{NODES}/n1"]).spec.sharing]


def answering(status):
    return lambda request: status if request.path == SHARING_POLICIES else None


@in_virtual_time
async def test_a_policy_and_its_edit_reach_the_node_at_once_and_then_nothing_is_written():
    cluster = Cluster("n1")
    await cluster.start()
    for count in (2, 4):
        cluster.put(SHARING_POLICIES, sharing(replicas=count))
        await asyncio.sleep(0.1)
        assert replicas(cluster) == [count]
        assert cluster.objects[f"{SHARING_POLICIES}/shared"]["status"]["nodes"] == 1
    before = len(cluster.writes())
    await asyncio.sleep(600)
    assert {write.path for write in cluster.writes()[before:]} == {f"{LEASES}/lease"}


@in_virtual_time
async def test_without_the_crd_the_planner_carves_says_so_once_and_finds_it_later(caplog):
    cluster = Cluster("n1")
    cluster.meddle = answering(404)
    await cluster.start()
    await asyncio.sleep(300)
    cluster.put(PODS, pod("train", LARGE))
    await asyncio.sleep(1)
    assert cluster.reserved("train") == ["n1"]
    assert [r.message for r in caplog.records if r.levelname == "WARNING"] == [
        "The SharingPolicy CRD is missing, so nothing is shared; apply crds/"
    ]

    cluster.meddle = lambda _: None
    cluster.put(SHARING_POLICIES, sharing(replicas=2))
    await asyncio.sleep(LOOK_FOR_CRD_SECONDS + 0.1)
    assert replicas(cluster) == [2]


@in_virtual_time
async def test_policies_that_cannot_be_listed_are_not_taken_for_deleted():
    cluster = Cluster("n1")
    cluster.put(SHARING_POLICIES, sharing(replicas=2))
    await cluster.start()
    cluster.meddle = answering(403)
    await asyncio.sleep(100)
    assert replicas(cluster) == [2]


@in_virtual_time
async def test_a_policy_of_another_release_is_told_that_it_is_ignored():
    cluster = Cluster("n1")
    cluster.put(SHARING_POLICIES, sharing(replicas=2, placement="Anyhow"))
    await cluster.start()
    (ready,) = cluster.objects[f"{SHARING_POLICIES}/shared"]["status"]["conditions"]
    assert (ready["reason"], replicas(cluster)) == ("InvalidSpec", [])
    assert "placement" in ready["message"]


@in_virtual_time
async def test_the_planner_knows_every_waiting_pod_that_a_policy_could_come_to_serve(monkeypatch):
    cluster, snapshots = Cluster("n1"), []
    monkeypatch.setattr(loop, "plan", lambda s, memory: snapshots.append(s) or plan(s, memory))
    for raw in (
        pod("whole", requests={"nvidia.com/gpu": 1}),
        pod("any", requests={"example.com/gpu": 1}),
        pod("gated", requests={"example.com/gpu": 1}, schedulingGates=[{"name": "a"}]),
        pod("plain", requests={"cpu": 1}),
    ):
        cluster.put(PODS, raw)
    await cluster.start()
    assert [seen.name for seen in snapshots[-1].pods] == ["whole", "any"]
