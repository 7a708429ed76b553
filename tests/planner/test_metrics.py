"""The planner's metrics, with its loop and its Lease in virtual time."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from reslice.kube.api import NODES, PODS
from reslice.kube.lease import Lease
from reslice.kube.timing import Liveness
from reslice.model.reasons import Reason
from reslice.planner.metrics import PlannerMetrics
from reslice.planner.reconcile import Planner
from tests.kube.virtual import in_virtual_time
from tests.planner.cluster import LARGE, Cluster
from tests.support.builders import asking, pod

OF_A_LEADER = {"plan_age_seconds", "slices", "mig_compute_slices", "waiting_pods", "managed_nodes"}


class Scraped:
    def __init__(self, cluster, name="a"):
        api, liveness, self._metrics = cluster.api(name), Liveness(), PlannerMetrics()
        lease = Lease(api, "lease", name, liveness)
        planner = Planner(api, liveness, True, lease.term, self._metrics)
        self._tasks = [asyncio.create_task(c) for c in (lease.run(planner.wake), planner.run())]

    async def after(self, seconds):
        """By name, and then by the values of the labels."""
        await asyncio.sleep(seconds)
        found = {}
        for family in text_string_to_metric_families((await self._metrics.render()).decode()):
            for name, labels, value, *_ in family.samples:
                series = found.setdefault(name.removeprefix("reslice_"), {})
                series[" ".join(labels.values())] = value
        return found


def bind(cluster, name):
    cluster.edit(f"{PODS}/{name}", {"spec": {"nodeName": "n1"}})


@in_virtual_time
async def test_only_the_leader_reports_the_cluster_and_only_while_it_leads():
    cluster = Cluster("n1")
    cluster.report("n1", gpu_0="1g.10gb@0=used", error_0="it is on fire")
    first = Scraped(cluster)
    leading = await first.after(5)
    second = Scraped(cluster, "b")
    standing_by = await second.after(5)
    assert (leading["leader"], standing_by["leader"]) == ({"": 1}, {"": 0})
    assert leading.keys() - standing_by.keys() == OF_A_LEADER
    assert leading["managed_nodes"] == {"healthy": 0, "troubled": 1}
    assert leading["mig_compute_slices"] == {"held": 1, "available": 5, "fragmented": 1}

    cluster.meddle = lambda request: 503 if request.who == "a" else None
    deposed, leading = await first.after(60), await second.after(0)

    assert (deposed["leader"], leading["leader"]) == ({"": 0}, {"": 1})
    assert leading.keys() - deposed.keys() == OF_A_LEADER


@pytest.mark.parametrize(("status", "is_stalled"), [(None, False), (403, True)])
@in_virtual_time
async def test_the_age_of_the_plan_shows_a_leader_that_cannot_plan(status, is_stalled):
    cluster = Cluster("n1")
    cluster.meddle = lambda request: status if request.path == NODES else None
    seen = await Scraped(cluster).after(200)
    assert (seen["plan_age_seconds"][""] > 120) == is_stalled
    assert (seen["plan_duration_seconds_count"][""] == 0) == is_stalled


@in_virtual_time
async def test_pods_that_ask_for_made_up_profiles_add_no_series():
    cluster = Cluster("n1")
    planner = Scraped(cluster)
    before = await planner.after(2)
    for number in range(20):
        cluster.put(PODS, pod(f"p{number}", f"9g.{number + 1}gb" if number % 2 else f"x{number}"))
    after = await planner.after(2)
    assert after["waiting_pods"] == dict.fromkeys(Reason, 0) | {Reason.UNKNOWN_PROFILE: 20}
    assert {name: set(s) for name, s in after.items()} == {n: set(s) for n, s in before.items()}


@in_virtual_time
async def test_a_wait_runs_from_creation_or_the_last_foreign_gate_to_the_binding():
    cluster = Cluster("n1")
    cluster.put(PODS, pod("listed", LARGE, age=1000))
    leader = Scraped(cluster)
    await asyncio.sleep(2)
    standby = Scraped(cluster, "b")
    cluster.put(PODS, pod("gated", LARGE, schedulingGates=[{"name": "example.com/quota"}]))
    cluster.put(PODS, asking("foreign", "example.com/fpga"))
    cluster.put(PODS, pod("never-waited", LARGE, nodeName="n1"))
    await asyncio.sleep(95)
    cluster.edit(f"{PODS}/gated", {"spec": {"schedulingGates": []}})
    await asyncio.sleep(3)
    for name in "listed", "gated", "foreign", "gated":
        bind(cluster, name)

    seen = await leader.after(1)
    assert seen["pod_wait_seconds_count"] == {"": 2}
    assert seen["pod_wait_seconds_sum"][""] == pytest.approx(1100 + 3, abs=1.5)
    assert (await standby.after(0))["pod_wait_seconds_count"] == {"": 0}


@in_virtual_time
async def test_a_pod_that_was_deleted_or_bound_unseen_has_no_wait():
    cluster = Cluster("n1")
    leader = Scraped(cluster)
    for name in "deleted", "unseen":
        cluster.put(PODS, pod(name, LARGE))
    await asyncio.sleep(2)
    cluster.delete("pods", "deleted")
    await asyncio.sleep(1)
    cluster.expire_watches()
    await asyncio.sleep(0.1)
    bind(cluster, "unseen")
    assert (await leader.after(5))["pod_wait_seconds_count"] == {"": 0}
