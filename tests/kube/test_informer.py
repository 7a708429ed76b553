"""The list-and-watch cache: on a real API server, and on a troubled one in virtual time."""

import asyncio
import contextlib
import itertools
import json
import uuid

import aiohttp
import pytest

from reslice.kube.api import NODES, ApiError, namespaced
from reslice.kube.informer import Informer
from tests.kube.real import connected, running
from tests.kube.virtual import in_virtual_time
from tests.support.apiserver import ApiServer, Response


class Line:
    """The real Api, with a watch that can be cut, and whose events are let through one by one."""

    def __init__(self, api):
        self.pages = api.pages
        self._api = api
        self.passes = None
        self.seen = 0
        self.cut = False

    async def watch(self, *arguments, **query):
        async with contextlib.aclosing(self._api.watch(*arguments, **query)) as events:
            async for event in events:
                if self.passes and event["type"] != "BOOKMARK":
                    await self.passes.get()
                if self.cut:
                    self.cut = False
                    raise ApiError(0, "cut")
                yield event
                self.seen += event["type"] != "BOOKMARK"

    async def let_through(self, until):
        seen = self.seen
        self.passes.put_nowait(None)
        await until(lambda: self.seen > seen)


def parse(raw):
    value = raw["data"]["value"]
    if value == "bad":
        raise ValueError("unreadable")
    return None if value == "irrelevant" else value


class Scene:
    def __init__(self, api, path):
        self.api, self.path, self.line, self.changes = api, path, Line(api), []
        self.informer = Informer(self.line, path, parse, self._note, labelSelector="out!=yes")

    def _note(self):
        self.changes.append(self.values)

    @property
    def values(self):
        return sorted(self.informer.values())

    def add(self, name, **data):
        body = {"metadata": {"name": name}, "data": {"value": name, **data}}
        return self.api.create(self.path, body)

    def edit(self, name, **data):
        return self.api.patch(f"{self.path}/{name}", {"data": data})

    def leave_selector(self, name):
        return self.api.patch(f"{self.path}/{name}", {"metadata": {"labels": {"out": "yes"}}})


@pytest.fixture
def play(plane):
    """Run a scenario on a synced informer of ConfigMaps with these names."""
    namespace = f"informer-{uuid.uuid4().hex[:8]}"
    plane.create_namespace(namespace)

    async def main(scenario, names):
        async with connected(plane.kubeconfig) as api:
            scene = Scene(api, namespaced(namespace, "configmaps"))
            await asyncio.gather(*map(scene.add, names))
            assert not scene.informer.synced
            async with running(scene.informer.run) as until:
                await until(lambda: scene.informer.synced)
                await scenario(scene, until)

    yield lambda scenario, *names: asyncio.run(main(scenario, names))
    plane.client.delete(namespaced(namespace, "configmaps"))


@pytest.mark.cluster
def test_a_list_of_several_pages_appears_whole(play):
    names = sorted(f"n{number}" for number in range(520))

    async def scenario(scene, until):
        assert [len(page["items"]) async for page in scene.api.pages(scene.path)] == [500, 20]
        assert scene.changes == [names]

    play(scenario, *names)


@pytest.mark.cluster
def test_only_changes_to_what_is_kept_wake_the_owner(play):
    async def scenario(scene, until):
        await scene.edit("a", unparsed="noise")
        await scene.add("c")
        await scene.edit("a", value="a2")
        await scene.edit("b", value="irrelevant")
        await scene.leave_selector("c")
        await scene.api.delete(f"{scene.path}/a")
        await until(lambda: scene.line.seen == 6)
        assert scene.changes == [
            ["a", "b"],
            ["a", "b", "c"],
            ["a2", "b", "c"],
            ["a2", "c"],
            ["a2"],
            [],
        ]

    play(scenario, "a", "b", "irrelevant")


@pytest.mark.cluster
def test_an_unreadable_object_hides_no_other(play, caplog):
    async def scenario(scene, until):
        assert scene.values == ["a"]
        assert "Ignoring bad" in caplog.text

    play(scenario, "a", "bad")


@pytest.mark.cluster
def test_an_object_that_is_far_larger_as_json_than_in_storage_is_watched(play):
    async def scenario(scene, until):
        await scene.add("large", page="<" * 1_000_000)  # The server escapes each in six bytes.
        await scene.add("next")
        await until(lambda: scene.values == ["large", "next"])

    play(scenario)


@pytest.mark.cluster
def test_a_broken_watch_leaves_no_ghosts(play):
    async def scenario(scene, until):
        scene.line.passes = asyncio.Queue()
        await scene.api.delete(f"{scene.path}/deleted")
        await scene.leave_selector("unselected")
        scene.line.cut = True
        scene.line.passes.put_nowait(None)
        await until(lambda: not scene.informer.synced)
        scene.line.passes = None
        await until(lambda: scene.informer.synced)
        assert scene.values == scene.changes[-1] == ["kept"]

    play(scenario, "deleted", "unselected", "kept")


@pytest.mark.cluster
def test_an_older_event_does_not_undo_our_own_write(play):
    async def scenario(scene, until):
        scene.line.passes = asyncio.Queue()
        await scene.edit("a", value="theirs")
        scene.informer.update(await scene.edit("a", value="ours"))
        await scene.line.let_through(until)
        assert scene.changes == [["a"], ["ours"]]

    play(scenario, "a")


@pytest.mark.cluster
def test_the_late_answer_to_our_write_does_not_revive_a_deleted_object(play):
    async def scenario(scene, until):
        answer = await scene.edit("a", value="ours")
        await scene.api.delete(f"{scene.path}/a")
        await until(lambda: not scene.values)
        scene.informer.update(answer)
        assert scene.values == []

    play(scenario, "a")


@pytest.mark.cluster
def test_writing_to_an_object_that_has_left_the_selector_makes_no_ghost(play):
    async def scenario(scene, until):
        scene.line.passes = asyncio.Queue()
        await scene.leave_selector("a")
        scene.informer.update(await scene.edit("a", value="ours"))
        await scene.line.let_through(until)
        assert scene.values == []

    play(scenario, "a")


class Troubled:
    """An informer of Nodes whose watches get `answer()` for as long as that is set."""

    def __init__(self, answer):
        self.answer, self.server, self.changes = answer, ApiServer(), []
        self.server.meddle = self._meddle
        self.informer = Informer(self.server.api("a"), NODES, name_of, self._note)
        self._task = asyncio.create_task(self.informer.run())

    def _note(self):
        self.changes.append((self.informer.synced, self.informer.values()))

    def _meddle(self, request):
        assert len(self.server.requests) < 1000, "it spins"
        return self.answer() if self.answer and "watch" in request.query else None

    async def run(self, seconds):
        await asyncio.sleep(seconds)
        assert not self._task.done(), self._task.result()

    @property
    def lists(self):
        return sum("limit" in request.query for request in self.server.requests)

    @property
    def pauses(self):
        times = [request.at for request in self.server.requests if "watch" in request.query]
        return [b - a for a, b in itertools.pairwise(times)]


def name_of(raw):
    return raw["metadata"]["name"]


def stream(*statuses, lasting=0):
    async def chunks():
        await asyncio.sleep(lasting)
        for status in statuses:
            yield json.dumps({"type": "ERROR", "object": {"message": "no"} | status}).encode()

    return Response(200, chunks=chunks())


def refuse_connection():
    raise aiohttp.ClientConnectionError("connection refused")


PASSING = {
    "429": lambda: 429,
    "503": lambda: 503,
    "refused": refuse_connection,
    "closed at once": stream,
    "500 in the stream": lambda: stream({"code": 500}),
}


@pytest.mark.parametrize("trouble", PASSING)
@in_virtual_time
async def test_a_watch_is_resumed_ever_later_and_with_no_further_list(trouble):
    scene = Troubled(PASSING[trouble])
    await scene.run(5)
    scene.server.put(NODES, {"metadata": {"name": "missed"}})
    await scene.run(200)
    assert scene.changes == [(True, ())]
    assert not scene.informer.synced
    for pause, least in zip(scene.pauses, [1, 2, 4, 8, 16, 16, 16, 16], strict=False):
        assert least <= pause <= 1.5 * least + 0.01
    assert len({round(pause, 3) for pause in scene.pauses[4:]}) > 2

    scene.answer = None
    await scene.run(26)

    # What was missed comes before the informer is believed again.
    assert scene.changes[1:] == [(False, ("missed",)), (True, ("missed",))]
    assert scene.lists == 1


@pytest.mark.parametrize(
    "answer",
    [
        lambda: Response(429, "busy", retry_after=10),
        lambda: stream({"code": 429, "details": {"retryAfterSeconds": 10}}),
    ],
    ids=["header", "in the stream"],
)
@in_virtual_time
async def test_a_busy_server_gets_the_pause_that_it_asks_for(answer):
    scene = Troubled(answer)
    await scene.run(60)
    assert (min(scene.pauses) >= 10, scene.lists) == (True, 1)


@pytest.mark.parametrize(
    "status",
    [{"code": 410}, {"code": 504, "message": "Timeout: Too large resource version: 9, current: 1"}],
    ids=["expired", "restored"],
)
@in_virtual_time
async def test_a_version_that_the_server_lacks_needs_a_list_but_causes_no_flood(status):
    scene = Troubled(lambda: stream(status))
    await scene.run(30)
    assert 4 <= scene.lists <= 5


@in_virtual_time
async def test_a_version_that_has_expired_in_a_long_outage_is_replaced_at_once():
    scene = Troubled(refuse_connection)
    await scene.run(400)
    answers = iter([stream({"code": 410})])
    scene.answer = lambda: next(answers, None)
    await scene.run(30)
    assert (scene.informer.synced, scene.lists, scene.pauses[-1] < 2) == (True, 2, True)


@in_virtual_time
async def test_the_pauses_start_small_again_after_a_watch_that_has_lasted():
    scene = Troubled(refuse_connection)
    await scene.run(100)
    scene.answer = lambda: stream({"code": 500}, lasting=16)
    await scene.run(100)
    assert 17 <= scene.pauses[-1] < 18
