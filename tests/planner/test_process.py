"""The planner under the real kopf, against a small server on loopback."""

import asyncio

from reslice.kube import api
from reslice.planner.process import run_planner
from tests.kube.loopback import ANSWERS, Cluster, free_address
from tests.kube.real import probe, running


def test_a_planner_without_its_crd_is_healthy_and_goes_on_once_it_has_it(tmp_path, monkeypatch):
    cluster, address = Cluster(tmp_path, monkeypatch), free_address()

    async def main():
        async with (
            cluster.serving(),
            running(
                lambda: run_planner(identity="a", nominate=True, probe_address=address)
            ) as until,
        ):
            assert await probe(address) == 200
            monkeypatch.setitem(ANSWERS, api.POLICIES, ANSWERS["/api/v1/things"])
            await until(lambda: (api.NODES, "old") in cluster.seen)
            assert await probe(address) == 200

    asyncio.run(main())
