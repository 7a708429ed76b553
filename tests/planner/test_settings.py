"""Reading the policies, and reloading the geometry ConfigMap."""

import asyncio
import base64

from reslice.kube.api import NODES, PODS, POLICIES, SHARING_POLICIES
from reslice.kube.lease import LEASES
from reslice.model.nodes import parse_node
from reslice.model.tables import Table
from reslice.planner.settings import RELIST_SECONDS, Geometries, Settings, read_settings, reloaded
from tests.kube.virtual import in_virtual_time
from tests.planner.cluster import LARGE, Cluster
from tests.support.builders import pod, sharing

GOOD = "- models: [A30]\n  allowedGeometries: [{1g.6gb: 4}]\n"
BROKEN = GOOD.replace("4", "four")


def configmap(version, text=None, **fields):
    data = {} if text is None else {"data": {"a30.yaml": text}}
    return {"metadata": {"uid": "u", "resourceVersion": str(version)}, **data, **fields}


def allowed(geometries):
    return [str(geometry) for geometry in geometries.table.for_model("NVIDIA A30")]


def test_broken_edits_keep_the_last_good_table_until_a_good_one_comes():
    geometries = reloaded(Geometries(), configmap(1, GOOD))
    for version in (2, 2, 3):
        geometries = reloaded(geometries, configmap(version, BROKEN))
        assert allowed(geometries) == ["{1g.6gb: 4}"]
        assert geometries.error.startswith("ConfigMap reslice-geometries, key a30.yaml, line 2: ")
    geometries = reloaded(geometries, configmap(4, GOOD.replace("4", "2")))
    assert (allowed(geometries), geometries.error) == (["{1g.6gb: 2}"], None)


def test_starting_on_a_broken_table_knows_no_table_rather_than_an_empty_one():
    geometries = reloaded(Geometries(), configmap(1, BROKEN))
    assert geometries.table is None
    assert "'four'" in geometries.error


def test_emptying_or_deleting_the_configmap_lifts_the_restrictions():
    before = reloaded(reloaded(Geometries(), configmap(1, GOOD)), configmap(2, BROKEN))
    for now in (configmap(3), None):
        after = reloaded(before, now)
        assert (after.table, after.error) == (Table(), None)


def test_a_file_in_utf_16_is_read():
    binary = {"a30.yaml": base64.b64encode(GOOD.encode("utf-16")).decode()}
    assert allowed(reloaded(Geometries(), configmap(1, binaryData=binary))) == ["{1g.6gb: 4}"]


class Listing:
    """In place of the API server, whose validation would keep an unreadable policy out."""

    def __init__(self, configmaps, **specs):
        created = {"creationTimestamp": "2025-01-01T00:00:00Z"}
        self._policies = [{"metadata": {"name": n, **created}, "spec": s} for n, s in specs.items()]
        self._configmaps = configmaps

    async def list(self, path, **_):
        return {POLICIES: self._policies, SHARING_POLICIES: []}.get(path, self._configmaps)


def test_an_unreadable_policy_is_explained_and_hides_no_other():
    api = Listing([], plain=None, later={"migMode": "Sometimes"})
    settings = asyncio.run(read_settings(api, Settings())).partitioning
    assert [policy.name for policy in settings.values] == ["plain"]
    assert list(settings.stored) == ["plain", "later"]
    assert settings.unreadable["later"].startswith("migMode: ")


def test_the_last_good_table_is_carried_from_one_reading_to_the_next():
    good = asyncio.run(read_settings(Listing([configmap(1, GOOD)]), Settings()))
    broken = asyncio.run(read_settings(Listing([configmap(2, BROKEN)]), good))
    assert allowed(broken.geometries) == ["{1g.6gb: 4}"]


def replicas(cluster):
    return [rule.replicas for rule in parse_node(cluster.read(f"{NODES}/n1")).spec.sharing]


def answering(status):
    return lambda request: status if request.path == SHARING_POLICIES else None


@in_virtual_time
async def test_a_policy_and_its_edit_reach_the_node_at_once_and_then_nothing_is_written():
    cluster = Cluster("n1")
    replica = await cluster.start()
    for count in (2, 4):
        cluster.put(SHARING_POLICIES, sharing(replicas=count))
        replica.planner.settings_changed()
        await asyncio.sleep(0.1)
        assert replicas(cluster) == [count]
        assert cluster.read(f"{SHARING_POLICIES}/shared")["status"]["nodes"] == 1
    before = len(cluster.writes())
    await asyncio.sleep(600)
    assert {write.path for write in cluster.writes()[before:]} == {f"{LEASES}/lease"}


@in_virtual_time
async def test_with_its_crd_removed_the_planner_carves_says_so_once_and_finds_it_later(caplog):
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
    await asyncio.sleep(RELIST_SECONDS + 0.1)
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
    (ready,) = cluster.read(f"{SHARING_POLICIES}/shared")["status"]["conditions"]
    assert (ready["reason"], replicas(cluster)) == ("InvalidSpec", [])
    assert "placement" in ready["message"]


@in_virtual_time
async def test_an_overloaded_server_is_asked_for_the_settings_ever_less_often():
    cluster = Cluster("n1")
    await cluster.start()
    before = len(cluster.requests)
    cluster.meddle = lambda request: 429 if request.path == POLICIES else None

    for second in range(330):  # Each change of a Node wakes the planner.
        cluster.edit(f"{NODES}/n1", {"metadata": {"labels": {"tick": str(second)}}})
        await asyncio.sleep(1)

    assert 10 < sum(request.path == POLICIES for request in cluster.requests[before:]) < 30
    cluster.meddle = lambda request: None
    cluster.put(PODS, pod("large", LARGE))
    await asyncio.sleep(30)
    assert cluster.reserved("large") == ["n1"]
