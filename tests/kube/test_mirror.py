"""The list-and-watch cache: on a real API server, and on a troubled one in virtual time."""

import asyncio
import contextlib
import uuid

import pytest

from reslice.kube.api import NODES, ApiError, namespaced
from reslice.kube.mirror import Mirror
from tests.kube.real import connected, running
from tests.kube.virtual import Response, Server, in_virtual_time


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
        self.mirror = Mirror(self.line, path, parse, self._note, labelSelector="out!=yes")

    def _note(self):
        self.changes.append(self.values)

    @property
    def values(self):
        return sorted(self.mirror.values())

    def add(self, name, **data):
        body = {"metadata": {"name": name}, "data": {"value": name, **data}}
        return self.api.create(self.path, body)

    def edit(self, name, **data):
        return self.api.patch(f"{self.path}/{name}", {"data": data})

    def leave_selector(self, name):
        return self.api.patch(f"{self.path}/{name}", {"metadata": {"labels": {"out": "yes"}}})


@pytest.fixture
def play(plane):
    """Run a scenario on a synced mirror of ConfigMaps with these names."""
    namespace = f"mirror-{uuid.uuid4().hex[:8]}"
    plane.create_namespace(namespace)

    async def main(scenario, names):
        async with connected(plane.kubeconfig) as api:
            scene = Scene(api, namespaced(namespace, "configmaps"))
            await asyncio.gather(*map(scene.add, names))
            assert not scene.mirror.synced
            async with running(scene.mirror.run) as until:
                await until(lambda: scene.mirror.synced)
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
        await until(lambda: not scene.mirror.synced)
        await until(lambda: scene.mirror.synced)
        assert scene.changes[1:] == [["kept"]]

    play(scenario, "deleted", "unselected", "kept")


@pytest.mark.cluster
def test_an_older_event_does_not_undo_our_own_write(play):
    async def scenario(scene, until):
        scene.line.passes = asyncio.Queue()
        await scene.edit("a", value="theirs")
        scene.mirror.update(await scene.edit("a", value="ours"))
        await scene.line.let_through(until)
        assert scene.changes == [["a"], ["ours"]]

    play(scenario, "a")


@pytest.mark.cluster
def test_the_late_answer_to_our_write_does_not_revive_a_deleted_object(play):
    async def scenario(scene, until):
        answer = await scene.edit("a", value="ours")
        await scene.api.delete(f"{scene.path}/a")
        await until(lambda: not scene.values)
        scene.mirror.update(answer)
        assert scene.values == []

    play(scenario, "a")


@pytest.mark.cluster
def test_writing_to_an_object_that_has_left_the_selector_makes_no_ghost(play):
    async def scenario(scene, until):
        scene.line.passes = asyncio.Queue()
        await scene.leave_selector("a")
        scene.mirror.update(await scene.edit("a", value="ours"))
        await scene.line.let_through(until)
        assert scene.values == []

    play(scenario, "a")


async def watched_for(seconds, answer):
    """Returns a mirror whose every watch gets `answer()`, and how often it has listed."""
    server = Server()

    def meddle(request):
        assert len(server.requests) < 1000, "it spins"
        return answer() if "watch" in request.query else None

    server.meddle = meddle
    mirror = Mirror(server.api("a"), NODES, str, lambda: None)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(mirror.run(), seconds)
    return mirror, sum("limit" in request.query for request in server.requests)


@in_virtual_time
async def test_a_server_that_closes_every_watch_at_once_is_neither_flooded_nor_believed():
    async def nothing():
        for chunk in ():
            yield chunk

    mirror, lists = await watched_for(9.5, lambda: Response(200, chunks=nothing()))
    assert (mirror.synced, lists) == (False, 10)


@in_virtual_time
async def test_a_busy_server_gets_the_pause_that_it_asks_for_before_the_next_list():
    _, lists = await watched_for(25, lambda: Response(429, "busy", retry_after=10))
    assert lists == 3
