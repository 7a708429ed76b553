"""The planner under the real kopf, against a small server on loopback."""

import asyncio

from reslice.kube import api
from reslice.model.names import GEOMETRY_CONFIGMAP, NAMESPACE
from reslice.planner import settings
from reslice.planner.handlers import run_planner
from tests.kube.loopback import Cluster, free_address
from tests.kube.real import probe, running
from tests.support.builders import policy, sharing


def test_a_planner_is_healthy_while_it_waits_for_each_crd(tmp_path, monkeypatch):
    cluster, address = Cluster(tmp_path, monkeypatch), free_address()
    cluster.missing = {"partitionpolicies", "sharingpolicies"}

    async def main():
        async with (
            cluster.serving(),
            running(
                lambda: run_planner(identity="a", nominate=True, probe_address=address)
            ) as until,
        ):
            for path in api.POLICIES, api.SHARING_POLICIES:
                await until(lambda path=path: cluster.seen.count((path, "old")) >= 2)
                assert await probe(address) == 200
                assert (api.NODES, "old") not in cluster.seen
                cluster.missing.remove(path.rpartition("/")[2])
            await until(lambda: (api.NODES, "old") in cluster.seen)
            assert await probe(address) == 200

    asyncio.run(main())


def test_kopf_brings_each_change_of_the_settings_and_writes_nothing(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path, monkeypatch)
    server, stored = cluster.server, cluster.server.objects
    table = {"metadata": {"name": GEOMETRY_CONFIGMAP, "namespace": NAMESPACE}}
    monkeypatch.setattr(settings, "RELIST_SECONDS", 3600)

    def is_watched(kind):
        return any(r.kind == kind and "watch" in r.query for r in server.requests)

    async def main():
        async with (
            cluster.serving(),
            running(lambda: run_planner(identity="a", nominate=True, probe_address=None)) as until,
        ):
            for path, raw, is_answered in (
                (api.POLICIES, policy("p"), lambda: "status" in stored["partitionpolicies"]["p"]),
                (
                    api.SHARING_POLICIES,
                    sharing("s", replicas=2),
                    lambda: "status" in stored["sharingpolicies"]["s"],
                ),
                (api.OUR_CONFIGMAPS, table, lambda: stored["events"]),
            ):
                await until(lambda path=path: is_watched(path.rpartition("/")[2]))
                server.put(path, raw)
                await until(is_answered)

    asyncio.run(main())
    others = [write for write in server.writes() if write.kind not in ("leases", "events")]
    assert [sorted(write.body["metadata"]) for write in others] == [["resourceVersion"]] * len(
        others
    )
    assert all(write.path.endswith("/status") for write in others)
