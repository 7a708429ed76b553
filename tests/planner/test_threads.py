"""Costly plans, reasons and lists, in real time and real threads."""

import asyncio
import contextlib
import threading
import time

import pytest

from reslice.kube import lease, timing
from reslice.kube.api import PODS
from reslice.model.pods import parse_pod
from reslice.planner import cluster as view
from reslice.planner import reconcile, threads
from reslice.planner.notices import PodNotices
from reslice.planner.policy_status import PolicyReview
from tests.planner.cluster import LARGE, Cluster, Replica
from tests.support.builders import pod

PLACES = {
    "plan": (reconcile, "plan"),
    "message": (PodNotices, "of"),
    "reason": (PodNotices, "reason_of"),
    "status": (PolicyReview, "statuses"),
}


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.02)
    monkeypatch.setattr(threads, "CHECK_SECONDS", 0.02)


def slow_down(monkeypatch, place, applies=lambda *_: True):
    """Returns two events: a call has begun to spin, and a call has ended."""
    real, begun, ended = getattr(*PLACES[place]), threading.Event(), threading.Event()

    def spinning(*call):
        if not applies(*call):
            return real(*call)
        begun.set()
        try:
            give_up = time.monotonic() + 60
            while time.monotonic() < give_up:
                sum(range(1000))
        finally:
            ended.set()

    monkeypatch.setattr(*PLACES[place], spinning)
    return begun, ended


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@contextlib.contextmanager
def planner_on(cluster):
    replica = Replica(cluster, "a")
    try:
        yield replica
    finally:
        replica.kill()


def renewals(cluster):
    return sum(write.kind == "leases" for write in cluster.writes())


@pytest.mark.parametrize("place", PLACES)
def test_the_lease_is_renewed_for_however_long_the_cpu_is_taken(monkeypatch, place):
    begun, ended = slow_down(monkeypatch, place)
    cluster = Cluster("n1")
    cluster.put(PODS, pod("hopeless", "9g.99gb"))

    async def main():
        with planner_on(cluster):
            await until(begun.is_set)
            if place == "plan":  # The loop makes no pass meanwhile, but must not count as stuck.
                monkeypatch.setattr(timing, "STALL_SECONDS", 0.5)
            before = renewals(cluster)
            await until(lambda: renewals(cluster) >= before + 40)
            assert not ended.is_set()

    asyncio.run(main())


@pytest.mark.parametrize("place", ["message", "reason", "status"])
def test_no_carve_waits_for_a_report(monkeypatch, place):
    begun, ended = slow_down(monkeypatch, place)
    cluster = Cluster("n1")
    cluster.put(PODS, pod("hopeless", "9g.99gb"))

    async def main():
        with planner_on(cluster):
            await until(begun.is_set)
            cluster.put(PODS, pod("train", LARGE))
            await until(lambda: cluster.reserved("train") and cluster.events("Carving"))
            assert not ended.is_set()

    asyncio.run(main())


def test_a_pod_with_which_a_plan_never_ends_is_left_out(monkeypatch):
    monkeypatch.setattr(threads, "MOST_CPU_SECONDS", 0.3)
    slow_down(monkeypatch, "plan", lambda s, _: any(each.name == "costly" for each in s.pods))
    cluster = Cluster("n1")
    for name in "costly", "train":
        cluster.put(PODS, pod(name, LARGE))

    async def main():
        with planner_on(cluster):
            await until(lambda: cluster.reserved("train") and cluster.events("PlanningFailed"))

    asyncio.run(main())
    (message,) = cluster.events("PlanningFailed")
    assert "TooSlowError" in message


def test_a_planner_that_stops_ends_its_plan(monkeypatch):
    begun, ended = slow_down(monkeypatch, "plan")

    async def main():
        with planner_on(Cluster("n1")):
            await until(begun.is_set)
        await until(ended.is_set)

    asyncio.run(main())


def test_the_lease_is_renewed_while_a_long_list_is_parsed(monkeypatch):
    cluster, seen = Cluster("n1"), []
    for number in range(100):
        cluster.put(PODS, pod(f"p{number}", nodeName="n1"))

    def costly(*call):
        time.sleep(0.011)
        seen.append(renewals(cluster))
        return parse_pod(*call)

    async def main():
        with planner_on(cluster):
            await until(lambda: len(seen) == 100)

    monkeypatch.setattr(view, "parse_pod", costly)
    asyncio.run(main())
    assert seen[-1] >= seen[0] + 2
