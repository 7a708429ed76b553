"""Reading the policies, and reloading the geometry ConfigMap."""

import asyncio
import base64

from reslice.kube.api import POLICIES, SHARING_POLICIES
from reslice.model.tables import Table
from reslice.planner.settings import Geometries, Settings, read_settings, reloaded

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
