"""APIs that are absent, come later, go again, or fail."""

import asyncio
import contextlib
import logging

import pytest

from reslice.kube.neighbours import DISCOVERY_SECONDS, NeighbourInformers
from tests.kube.virtual import in_virtual_time
from tests.support.apiserver import ApiServer
from tests.support.gangs import KUEUE, workload


@contextlib.asynccontextmanager
async def following(server):
    informers = NeighbourInformers(server.api("planner"), lambda: None)
    task = asyncio.create_task(informers.run())
    await asyncio.sleep(5)
    yield informers
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


def names(informers):
    return [each.name for each in informers.values()]


@in_virtual_time
async def test_without_any_of_them_only_the_list_of_apis_is_read(caplog):
    server = ApiServer()
    server.served = ["scheduling.k8s.io/v1", "apps/v1"]
    async with following(server) as informers:
        await asyncio.sleep(10 * DISCOVERY_SECONDS)

        assert (informers.has_started, informers.values()) == (True, ())
        assert [request.path for request in server.requests] == ["/apis"] * 11
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@in_virtual_time
async def test_an_api_is_followed_from_its_installation_to_its_removal():
    server = ApiServer()
    async with following(server) as informers:
        server.served = ["kueue.x-k8s.io/v1beta1", KUEUE]
        server.create("workloads", workload("good", 2, "3g.40gb"), "team")
        server.create("workloads", workload("bad", -1, "3g.40gb"), "team")
        await asyncio.sleep(DISCOVERY_SECONDS)

        assert names(informers) == ["team/good"]
        assert [it.name for _, it in informers.unreadable()] == ["bad"]
        assert not [request for request in server.requests if "v1beta1" in request.path]

        server.served = []
        await asyncio.sleep(DISCOVERY_SECONDS)
        assert informers.values() == ()


@pytest.mark.parametrize("status", [403, 404, 500])
@in_virtual_time
async def test_one_that_fails_stops_no_plan_and_is_followed_once_it_answers(status):
    server = ApiServer()
    server.served = [KUEUE]
    server.create("workloads", workload("good", 2, "3g.40gb"), "team")
    server.meddle = lambda request: status if request.kind == "workloads" else None
    async with following(server) as informers:
        assert (informers.has_started, names(informers)) == (True, [])

        server.meddle = lambda request: None
        await asyncio.sleep(2 * DISCOVERY_SECONDS)
        assert (names(informers), informers.forbidden) == (["team/good"], set())
