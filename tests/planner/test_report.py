"""Whose reason is worded, and who is told first, in virtual time."""

import asyncio

import pytest

from reslice.kube.api import NODES, PODS, POLICIES
from reslice.planner.notices import PodNotices
from reslice.planner.report import BATCH
from tests.kube.virtual import in_virtual_time
from tests.planner.cluster import LARGE, Cluster
from tests.support.builders import node, pod

HOPELESS = "9g.99gb"


@pytest.fixture
def worded(monkeypatch):
    names, real = [], PodNotices.of
    monkeypatch.setattr(PodNotices, "of", lambda self, p: names.append(p.name) or real(self, p))
    return names


def posted(cluster):
    events = (change.new for change in cluster.history if change.kind == "events")
    return [(event["involvedObject"]["name"], event["reason"]) for event in events]


@in_virtual_time
async def test_a_new_pod_is_told_ahead_of_a_backlog_which_is_worded_only_as_it_is_told(worded):
    cluster = Cluster("n1")
    cluster.meddle = lambda request: 0.1 if request.kind == "events" else None
    for number in range(300):
        cluster.put(PODS, pod(f"p{number}", HOPELESS))
    await cluster.start()
    before = len(posted(cluster))
    assert len(worded) <= before + BATCH
    cluster.put(PODS, pod("new", HOPELESS))
    await asyncio.sleep(60)
    names = [name for name, _ in posted(cluster)]
    assert names.index("new") <= before + BATCH
    assert len(set(names)) == len(names) == 301


@in_virtual_time
async def test_changing_numbers_are_worded_only_when_they_can_be_told_and_the_last_is(worded):
    cluster = Cluster("n1")
    cluster.put(PODS, pod("a", HOPELESS))
    await cluster.start()
    for number in range(2, 52):
        cluster.put(NODES, node(f"n{number}", ""))
        await asyncio.sleep(1)
    await asyncio.sleep(60)
    messages = cluster.events("UnknownProfile")
    assert "51 managed nodes" in messages[-1]
    assert len(messages) == 4
    assert len(worded) <= 2 * len(messages)


@in_virtual_time
async def test_a_pod_is_told_at_once_when_a_change_elsewhere_changes_its_reason():
    cluster = Cluster("n1")
    cluster.put(PODS, pod("a", LARGE, nodeSelector={"name": "other"}))
    replica = await cluster.start()
    cluster.delete("partitionpolicies", *cluster.objects["partitionpolicies"])
    replica.planner.settings_changed()
    await asyncio.sleep(0.1)
    assert posted(cluster) == [("a", "NodeFiltered"), ("a", "NoManagedNode")]


@in_virtual_time
async def test_a_deleted_pods_event_is_not_refreshed():
    cluster = Cluster("n1")
    for name in "gone", "stays":
        cluster.put(PODS, pod(name, HOPELESS))
    await cluster.start()
    cluster.delete("pods", "gone")
    await asyncio.sleep(2000)
    assert [name for name, _ in posted(cluster)] == ["gone", "stays", "stays"]


@pytest.mark.parametrize("status", [409, 500])
@in_virtual_time
async def test_a_status_that_cannot_be_written_is_tried_ever_later_until_it_is(status):
    cluster = Cluster("n1")
    cluster.meddle = lambda r: status if r.method == "PATCH" and POLICIES in r.path else None
    await cluster.start()
    await asyncio.sleep(300)
    assert 5 < sum(POLICIES in write.path for write in cluster.writes()) < 20
    cluster.meddle = lambda _: None
    await asyncio.sleep(31)
    (stored,) = cluster.objects["partitionpolicies"].values()
    assert stored["status"]["nodes"] == 1
