"""The placeholder that the agent creates with dryRun=All, in virtual time."""

import asyncio
import itertools

import pytest

from reslice.agent.deviceplugin.dry_run import ADMITTED_SECONDS, RETRY, DryRun
from reslice.model.nodes import parse_node
from tests.kube.virtual import in_virtual_time
from tests.support.apiserver import ApiServer, Response
from tests.support.builders import node

SLICE = "nvidia.com/mig-1g.10gb"
LABEL = "a placeholder may not have label team"
WEBHOOK_DOWN = 'Internal error occurred: failed calling webhook "injector.example.com"'


class Bench:
    def __init__(self, reported=None):
        self.server, self.wakes = ApiServer(), []
        self.node = parse_node(node("n", "", notes=reported and {"status-placeholder": reported}))
        self.answer(201)
        self._check = DryRun(self.server.api("agent"), "image", lambda: self.wakes.append(None))
        self._task = asyncio.create_task(self._check.run())

    def answer(self, status, message=""):
        self.server.meddle = lambda _: Response(status, {"message": message})

    def refusal(self, serving=True):
        return self._check.refusal(self.node, [SLICE], serving=serving)

    async def after(self, seconds, serving=True):
        self.refusal(serving)
        await asyncio.sleep(seconds)
        assert not self._task.done()
        return self.refusal(serving)


@in_virtual_time
async def test_an_agent_tries_once_it_serves_and_then_twice_an_hour():
    bench = Bench()
    await bench.after(3600, serving=False)
    assert bench.server.requests == []

    assert await bench.after(3500) is None

    assert [request.query for request in bench.server.requests] == [{"dryRun": "All"}] * 2
    assert bench.server.requests[0].body["spec"]["containers"][0]["resources"] == {
        "limits": {SLICE: 1}
    }
    assert bench.wakes == []


@pytest.mark.parametrize(("status", "message"), [(403, LABEL), (400, LABEL), (500, WEBHOOK_DOWN)])
@in_virtual_time
async def test_a_refusal_that_begins_later_is_reported_until_it_ends(status, message):
    bench = Bench()
    await bench.after(1)

    bench.answer(status, message)
    assert await bench.after(ADMITTED_SECONDS) == message
    assert await bench.after(3600) == message
    assert bench.refusal(serving=False) is None
    bench.answer(201)
    assert await bench.after(RETRY.cap) is None
    assert len(bench.wakes) == 2


@pytest.mark.parametrize("reported", [None, LABEL])
@pytest.mark.parametrize("status", [401, 429, 500, 503])
@in_virtual_time
async def test_a_server_in_trouble_changes_no_report_and_is_asked_ever_less_often(status, reported):
    bench = Bench(reported)
    bench.answer(status, "try again later")

    assert await bench.after(3600) == reported
    assert bench.wakes == []
    assert 10 < len(bench.server.requests) < 20


@in_virtual_time
async def test_a_refusal_is_news_only_when_more_than_its_numbers_change():
    bench, serials = Bench(), itertools.count()
    bench.server.meddle = lambda _: Response(403, {"message": f"denied, id a{next(serials)}f"})

    assert await bench.after(3600) == "denied, id a0f"
    bench.answer(403, LABEL)
    assert await bench.after(3600) == LABEL
    assert len(bench.wakes) == 2
