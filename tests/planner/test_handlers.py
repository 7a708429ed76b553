"""The planner under the real kopf, against a small server on loopback."""

import asyncio

from reslice.kube import api
from reslice.planner.handlers import run_planner
from tests.kube.loopback import Cluster, free_address
from tests.kube.real import probe, running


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
