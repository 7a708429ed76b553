"""The planner's loop with its Lease, in virtual time. No agent or scheduler runs."""

import asyncio

import pytest

from reslice.kube.api import BUDGETS, CLAIMS, NODES, PODS, POLICIES, STORAGE_CLASSES
from reslice.kube.lease import LEASES, is_marked_behind
from reslice.kube.timing import RECONNECTING_SECONDS, STALL_SECONDS
from reslice.model.faults import FAULTS, Fault
from reslice.planner import reconcile
from reslice.planner.writer import AT_ONCE, SLOW_SECONDS
from reslice.planning.plan import plan
from tests.kube.virtual import in_virtual_time
from tests.planner.cluster import LARGE, Cluster, Replica
from tests.support.builders import node, pod, policy, running
from tests.support.gating import gated
from tests.support.storage import claim, mounting, storage_class


@in_virtual_time
async def test_at_rest_only_the_lease_is_written_and_a_standby_writes_nothing():
    cluster = Cluster("n1")
    replicas = await cluster.start("a"), await cluster.start("b")
    before = len(cluster.writes())
    await asyncio.sleep(3600)
    assert {write.path for write in cluster.writes()[before:]} == {f"{LEASES}/lease"}
    cluster.put(PODS, pod("train", LARGE))
    await asyncio.sleep(1)
    assert (cluster.reserved("train"), cluster.writes("b")) == (["n1"], [])
    assert not any(replica.liveness.stalled for replica in replicas)


@pytest.mark.parametrize(
    ("mode", "reserved"), [("Immediate", []), ("WaitForFirstConsumer", ["n1"])]
)
@in_virtual_time
async def test_an_unbound_claims_class_decides(mode, reserved):
    cluster = Cluster("n1")
    cluster.put(STORAGE_CLASSES, storage_class("fast", mode))
    await cluster.start()
    cluster.put(CLAIMS, claim("data", None, of_class="fast"))
    await asyncio.sleep(1)
    cluster.put(PODS, pod("train", LARGE, **mounting("data")))
    await asyncio.sleep(1)
    assert cluster.reserved("train") == reserved


@pytest.mark.parametrize(("trouble", "reserved"), [(403, ["n1"]), (503, [])])
@in_virtual_time
async def test_a_plan_waits_for_the_storage_classes_unless_they_are_forbidden(trouble, reserved):
    cluster = Cluster("n1")
    cluster.meddle = lambda request: trouble if request.path == STORAGE_CLASSES else None
    cluster.put(STORAGE_CLASSES, storage_class("fast", "Immediate"))
    cluster.put(CLAIMS, claim("data", None, of_class="fast"))
    cluster.put(PODS, pod("train", LARGE, **mounting("data")))
    await cluster.start()
    assert cluster.reserved("train") == reserved

    cluster.meddle = lambda _: None
    await asyncio.sleep(60)
    assert any("claim data" in event["message"] for event in cluster.objects["events"].values())


@in_virtual_time
async def test_in_an_outage_the_planner_is_healthy_and_afterwards_it_plans_again():
    cluster = Cluster("n1")
    replica = await cluster.start()
    for trouble in (503, 3600.0):
        cluster.meddle = lambda _, trouble=trouble: trouble
        for _ in range(3 * STALL_SECONDS):
            await asyncio.sleep(1)
            assert not replica.liveness.stalled
    cluster.meddle = lambda _: None
    await asyncio.sleep(20)
    cluster.put(PODS, pod("train", LARGE))
    await asyncio.sleep(1)
    assert cluster.reserved("train") == ["n1"]


@in_virtual_time
async def test_after_an_outage_a_pod_that_could_preempt_waits_longer_for_its_scheduler_to_count():
    def is_gated(name):
        return bool(cluster.get("pods", name)["spec"].get("schedulingGates"))

    cluster = Cluster()
    raw = node("n1", "1g.10gb@4,1g.10gb@5,1g.10gb@6=team/low")
    raw["status"]["allocatable"]["nvidia.com/mig-1g.10gb"] = "3"
    cluster.put(NODES, raw)
    cluster.put(PODS, running("low", "n1", "1g.10gb"))
    await cluster.start()
    cluster.put(PODS, gated("before", "1g.10gb", priority=1000))
    await asyncio.sleep(31)
    assert not is_gated("before")

    cluster.put(PODS, gated("after", "1g.10gb", priority=1000))
    await asyncio.sleep(20)
    cluster.set_down(True)
    await asyncio.sleep(2)
    cluster.set_down(False)
    await asyncio.sleep(RECONNECTING_SECONDS - 2)
    assert is_gated("after")
    await asyncio.sleep(10)
    assert not is_gated("after")


@pytest.mark.parametrize("lagging", [NODES, PODS])
@in_virtual_time
async def test_a_new_leader_writes_nothing_until_it_has_seen_what_the_last_one_did(lagging):
    cluster = Cluster("n1", "n2")
    first, _ = await cluster.start("a"), await cluster.start("b")
    cluster.lag["b", lagging.rpartition("/")[2]] = 5
    cluster.put(PODS, pod("train", LARGE))
    await asyncio.sleep(0.5)
    first.kill()
    await first.lease.release()
    cluster.put(PODS, pod("next", LARGE, age=0))
    await asyncio.sleep(4)
    assert {write.path for write in cluster.writes("b")} == {f"{LEASES}/lease"}
    await asyncio.sleep(2)
    assert (cluster.reserved("train"), cluster.reserved("next")) == (["n1"], ["n2"])


@in_virtual_time
async def test_a_leader_that_thaws_in_mid_pass_writes_to_no_node(monkeypatch):
    cluster = Cluster("n1")
    await cluster.start("a")
    await cluster.start("b")
    to_thread = asyncio.to_thread

    async def frozen(*call):
        monkeypatch.undo()
        decided = await to_thread(*call)
        cluster.meddle = lambda request: 3600.0 if request.who == "a" else None
        cluster.edit(f"{PODS}/train", {"spec": {"nodeName": "elsewhere"}})
        await asyncio.sleep(25)
        cluster.meddle = lambda _: None
        return decided

    monkeypatch.setattr(asyncio, "to_thread", frozen)
    cluster.put(PODS, pod("train", LARGE))
    await asyncio.sleep(40)
    assert cluster.read(f"{LEASES}/lease")["spec"]["holderIdentity"] == "b"
    assert (cluster.reserved("train"), cluster.events("Carving")) == ([], [])


@in_virtual_time
async def test_a_planner_killed_before_its_nomination_is_followed_by_one_that_nominates():
    cluster = Cluster("n1", "n2")
    first = await cluster.start()
    cluster.meddle = lambda r: first.kill() or 1.0 if r.path.endswith("train/status") else None
    cluster.put(PODS, pod("train", LARGE))
    await asyncio.sleep(2)
    assert "nominatedNodeName" not in cluster.read(f"{PODS}/train")["status"]
    cluster.meddle = lambda _: None
    Replica(cluster, "a")
    await asyncio.sleep(1)
    nominated = cluster.read(f"{PODS}/train")["status"]["nominatedNodeName"]
    assert cluster.reserved("train") == [nominated]


@pytest.mark.parametrize("trouble", [3600.0, 403], ids=["slow", "refused"])
@in_virtual_time
async def test_a_node_that_cannot_be_written_holds_up_no_other_and_its_pod_goes_elsewhere(trouble):
    cluster = Cluster("n1", "n2", "n3")
    await cluster.start()
    cluster.meddle = lambda request: trouble if request.path == f"{NODES}/n1" else None
    cluster.put(PODS, pod("unlucky", LARGE))
    await asyncio.sleep(0.1)
    cluster.put(PODS, pod("other", LARGE, nodeSelector={"name": "n3"}, age=0))
    await asyncio.sleep(0.6)
    assert cluster.reserved("other") == ["n3"]
    await asyncio.sleep(SLOW_SECONDS)
    assert cluster.reserved("unlucky") == ["n2"]
    assert "the planner cannot write to it" in cluster.events("NodeProblem")[0]

    cluster.meddle = lambda _: None
    await asyncio.sleep(20)
    cluster.put(PODS, pod("later", LARGE, nodeSelector={"name": "n1"}, age=0))
    await asyncio.sleep(1)
    assert cluster.reserved("later") == ["n1"]


@in_virtual_time
async def test_a_burst_of_writes_leaves_connections_for_the_lease():
    cluster = Cluster(*(f"n{number}" for number in range(150)))
    cluster.meddle = lambda request: 3.0 if request.path.startswith(f"{NODES}/") else None
    Replica(cluster, "a")
    await asyncio.sleep(2)
    assert sum(write.path.startswith(NODES) for write in cluster.writes()) == AT_ONCE < 90


FAULT = FAULTS.dump_json((Fault(gpu=0, uuid="GPU-n1-0", xid=79),)).decode()


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("error_0", "lost", "GPU 0: lost"),
        ("error", "no driver", "no driver"),
        ("faults", FAULT, "XID 79"),
    ],
    ids=["GPU error", "node error", "fault"],
)
@pytest.mark.parametrize("brief", [False, True], ids=["lasting", "brief"])
@in_virtual_time
async def test_what_an_agent_reports_becomes_an_event_at_once(key, value, text, brief):
    cluster = Cluster("n1")
    await cluster.start()
    cluster.report("n1", **{key: value})
    if brief:
        cluster.report("n1", **{key: None})
    await asyncio.sleep(0.1)
    (message,) = cluster.events("NodeProblem")
    assert (text in message, "now over" in message) == (True, brief)
    await asyncio.sleep(600)
    assert cluster.events("NodeProblem") == [message]


@in_virtual_time
async def test_each_new_error_of_a_troubled_node_is_told_without_a_pause():
    cluster = Cluster("n1")
    await cluster.start()
    for number in range(8):
        cluster.report("n1", error_0=f"error {number}")
        await asyncio.sleep(0.1)
    assert cluster.events("NodeProblem") == [f"GPU 0: error {number}" for number in range(8)]


@in_virtual_time
async def test_the_planner_knows_every_waiting_pod_that_a_policy_could_come_to_serve(monkeypatch):
    cluster, snapshots = Cluster("n1"), []
    monkeypatch.setattr(reconcile, "plan", lambda s, memory: snapshots.append(s) or plan(s, memory))
    for raw in (
        pod("whole", requests={"nvidia.com/gpu": 1}),
        pod("any", requests={"example.com/gpu": 1}),
        pod("gated", requests={"example.com/gpu": 1}, schedulingGates=[{"name": "a"}]),
        pod("plain", requests={"cpu": 1}),
    ):
        cluster.put(PODS, raw)
    await cluster.start()
    assert [seen.name for seen in snapshots[-1].pods] == ["whole", "any"]


@in_virtual_time
async def test_a_plan_that_raises_whatever_it_is_given_is_logged_and_tried_again(
    monkeypatch, caplog
):
    cluster, counted = Cluster("n1"), []
    replica = await cluster.start()
    monkeypatch.setattr(reconcile.PlannerMetrics, "note_failure", lambda _: counted.append(1))
    monkeypatch.setattr(reconcile, "plan", lambda *_: 1 / 0)
    cluster.put(PODS, pod("train", LARGE))
    for number in range(100):
        await asyncio.sleep(1)
        cluster.edit(f"{PODS}/train", {"metadata": {"labels": {"churn": str(number)}}})
    assert len(counted) == caplog.text.count("ZeroDivisionError") == 8
    assert not replica.liveness.stalled
    assert is_marked_behind(cluster.objects["leases"]["lease"])

    monkeypatch.setattr(reconcile, "plan", plan)
    await asyncio.sleep(30)
    assert cluster.reserved("train") == ["n1"]
    await asyncio.sleep(100)
    renewals = [change.new for change in cluster.history if change.kind == "leases"]
    assert not any(map(is_marked_behind, renewals[-45:]))


@in_virtual_time
async def test_a_plan_stands_until_something_changes_or_it_is_old(monkeypatch):
    cluster, planned = Cluster("n1"), []
    await cluster.start()
    monkeypatch.setattr(reconcile, "plan", lambda *call: planned.append(1) or plan(*call))
    await asyncio.sleep(reconcile.PLAN_LIFETIME_SECONDS - 30)
    assert not planned
    await asyncio.sleep(60)
    assert len(planned) == 1
    cluster.edit(f"{NODES}/n1", {"metadata": {"labels": {"pool": "b"}}})
    await asyncio.sleep(0.1)
    assert len(planned) == 2


@in_virtual_time
async def test_while_a_pod_waits_a_plan_is_made_every_half_minute(monkeypatch):
    cluster, times = Cluster("n1"), []
    await cluster.start()
    await asyncio.sleep(10)
    monkeypatch.setattr(reconcile, "plan", lambda s, cache: times.append(s.now) or plan(s, cache))
    cluster.put(PODS, pod("waiting", "9g.99gb"))
    await asyncio.sleep(100)
    assert [round(at - times[0]) for at in times] == [0, 30, 60, 90]


@in_virtual_time
async def test_a_new_term_gets_neither_the_last_plan_nor_its_cache(monkeypatch):
    cluster, caches = Cluster("n1"), []
    monkeypatch.setattr(reconcile, "plan", lambda s, cache: caches.append(cache) or plan(s, cache))
    await cluster.start()
    cluster.meddle = lambda request: 503 if request.path.startswith(LEASES) else None
    await asyncio.sleep(20)
    (first,) = set(caches)
    caches.clear()
    cluster.meddle = lambda _: None
    await asyncio.sleep(5)
    assert caches
    assert first not in caches


@in_virtual_time
async def test_a_snapshot_follows_each_pod_and_keeps_what_is_untouched(monkeypatch):
    cluster, seen = Cluster("n1", "n2"), []
    monkeypatch.setattr(reconcile, "plan", lambda s, cache: seen.append(s.pods) or plan(s, cache))

    async def names():
        await asyncio.sleep(3)
        groups = {**seen[-1].bound, None: seen[-1].unbound}
        return {node: "".join(each.name for each in pods) for node, pods in groups.items()}

    for raw in pod("a", nodeName="n1"), pod("b", nodeName="n2"), pod("c", "9g.99gb"):
        cluster.put(PODS, raw)
    await cluster.start()
    assert await names() == {"n1": "a", "n2": "b", None: "c"}
    before = seen[-1]
    cluster.edit(f"{PODS}/c", {"spec": {"nodeName": "n2"}})
    assert await names() == {"n1": "a", "n2": "bc", None: ""}
    assert seen[-1].bound["n1"] is before.bound["n1"]
    assert [each.name for each in before.bound["n2"]] == ["b"]

    cluster.expire_watches()
    await asyncio.sleep(0.1)
    cluster.delete("pods", "a", force=True)
    cluster.put(PODS, pod("d", nodeName="n2"))
    assert await names() == {"n2": "bcd", None: ""}


@pytest.mark.parametrize("eviction", ["Never", "Preempt"])
@in_virtual_time
async def test_budgets_are_read_only_for_evictions_and_no_carve_needs_them(eviction):
    cluster = Cluster("n1")
    cluster.put(POLICIES, policy(eviction=eviction))
    cluster.meddle = lambda request: 403 if request.path == BUDGETS else None
    cluster.put(PODS, pod("train", LARGE))
    await cluster.start()
    assert cluster.reserved("train") == ["n1"]
    assert any(request.path == BUDGETS for request in cluster.requests) == (eviction != "Never")
