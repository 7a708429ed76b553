"""Events: when they are due, and what a real API server makes of them."""

import asyncio
import contextlib
import subprocess
import uuid
from types import SimpleNamespace

import pytest

from reslice.kube import events
from reslice.kube.api import NODES, ApiError, namespaced
from reslice.kube.events import EventRecorder, Notice, Subject
from tests.kube.real import connected, running

HOUR = 3600
POD = Subject("Pod", "default", "a", "uid-a")
FULL = Notice(POD, "Full", "7 of 7 slices are in use.")
CARVING = Notice(POD, "Carving", "Carving 3g.40gb@4.", warning=False)
OTHER = Notice(Subject("Pod", "default", "b", "uid-b"), "Full", "No room.")


class Timeline:
    """An EventRecorder on virtual time, and the API that it posts to."""

    def __init__(self, monkeypatch):
        self.now, self.posts, self.refusals = 1.0, [], {}
        self.recorder = EventRecorder(self)
        monkeypatch.setattr(events, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(events, "sleep_until_set", self._rest)

    async def create(self, _, event):
        assert len(self.posts) < 1000, "it spins"
        name = event["involvedObject"]["name"]
        self.posts.append((self.now - 1, name, event["message"]))
        if name in self.refusals:
            raise ApiError(self.refusals[name], "no")

    async def _rest(self, _, seconds):
        if self.now + seconds > self._end:
            self.now = self._end
            raise EOFError
        self.now += max(seconds, 0)

    def run(self, seconds, *notices):
        self._end = self.now + seconds
        self.recorder.record(notices)
        with contextlib.suppress(EOFError):
            asyncio.run(asyncio.wait_for(self.recorder.run(), 5))

    def times(self, name="a"):
        return [at for at, subject, _ in self.posts if subject == name]


@pytest.fixture
def timeline(monkeypatch):
    return Timeline(monkeypatch)


def test_a_waiting_pod_is_told_once_and_again_before_the_event_expires(timeline):
    for _ in range(70):
        timeline.run(60, FULL)
    assert timeline.times() == [0, HOUR / 2, HOUR]


@pytest.mark.parametrize(
    "notice",
    [
        Notice(Subject("ConfigMap", "reslice-system", "a", "u"), "GeometryLoaded", "Fine.", False),
        Notice(Subject("Node", None, "a", "u"), "NodeProblem", "No driver."),
    ],
    ids=["ConfigMap", "Node"],
)
def test_no_other_event_is_refreshed(timeline, notice):
    timeline.run(24 * HOUR, notice)
    assert timeline.times() == [0]


def test_a_pods_event_can_do_without_the_refresh_and_still_be_updated(timeline):
    timeline.run(2 * HOUR, FULL._replace(refreshed=False))
    timeline.run(2 * HOUR, FULL._replace(refreshed=False, message="Other numbers."))
    assert timeline.times() == [0, 2 * HOUR]


def test_a_new_cause_is_told_at_once(timeline):
    timeline.run(0, FULL)
    timeline.run(0, FULL._replace(reason="Fragmented"))
    assert timeline.times() == [0, 0]


def test_changing_numbers_are_told_ever_less_often_and_the_last_is_not_lost(timeline):
    for number in range(20):
        timeline.run(1, FULL._replace(message=str(number)))
    timeline.run(80, FULL._replace(message="last"))
    assert timeline.times() == [0, 1, 9, 73]
    assert timeline.posts[-1][2] == "last"


def test_news_is_posted_first_and_even_if_it_is_over_but_a_past_warning_is_not(timeline):
    timeline.recorder.record([FULL])
    timeline.recorder.record([CARVING])
    timeline.run(HOUR / 4, OTHER)
    assert [message for _, _, message in timeline.posts] == [CARVING.message, OTHER.message]


@pytest.mark.parametrize("notice", [FULL, CARVING], ids=["warning", "news"])
@pytest.mark.parametrize("status", [0, 403, 429, 500])
def test_a_failing_event_neither_spins_nor_holds_up_another(timeline, notice, status):
    timeline.refusals["a"] = status
    timeline.run(HOUR / 4, notice, OTHER)
    assert timeline.times("b") == [0]
    assert timeline.times() == [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 811]


def test_an_event_that_met_an_expired_token_is_posted_soon_after(timeline):
    timeline.refusals["a"] = 401
    timeline.run(0, FULL)
    timeline.refusals.clear()
    timeline.run(60, FULL)
    assert timeline.times() == [0, 1]


def test_a_message_is_posted_as_short_plain_text(timeline):
    timeline.run(0, FULL._replace(message="\x1b[2J" + "x" * 5000))
    ((_, _, message),) = timeline.posts
    assert message.isprintable()
    assert len(message) < 1024


def stored(plane, subject):
    path = namespaced(subject.namespace or "default", "events")
    return plane.client.get(path, fieldSelector=f"involvedObject.uid={subject.uid}")["items"]


def record(plane, notice):
    """Start afresh, as after a restart, and wait until the notice is stored."""

    async def main():
        async with connected(plane.kubeconfig) as api:
            recorder = EventRecorder(api)
            async with running(recorder.run) as until:
                recorder.record([notice])
                await until(
                    lambda: notice.message in [e["message"] for e in stored(plane, notice.subject)]
                )

    asyncio.run(main())


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["a", "x" * 199 + "." + "y" * 53], ids=["short", "longest"])
def test_there_is_one_event_for_each_cause_also_across_restarts(plane, name):
    pod = POD._replace(name=name, uid=str(uuid.uuid4()))
    record(plane, Notice(pod, "Full", "before"))
    record(plane, Notice(pod, "Full", "after"))
    record(plane, Notice(pod, "Carving", "at last", warning=False))
    assert sorted(
        (e["type"], e["reason"], e["message"], e["count"]) for e in stored(plane, pod)
    ) == [
        ("Normal", "Carving", "at last", 1),
        ("Warning", "Full", "after", 2),
    ]


@pytest.mark.cluster
def test_kubectl_describe_shows_a_nodes_event(plane, binaries):
    name = f"described-{uuid.uuid4().hex[:8]}"
    node = plane.client.post(NODES, {"metadata": {"name": name}})
    try:
        subject = Subject("Node", None, name, node["metadata"]["uid"])
        record(plane, Notice(subject, "NodeProblem", "It has no driver."))
        command = [binaries / "kubectl", f"--kubeconfig={plane.kubeconfig}"]
        command += [f"--cache-dir={plane.root}/kubectl-cache", "describe", "node", name]
        described = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    finally:
        plane.remove_node(name)
    assert described.partition("Events:")[2].count("It has no driver.") == 1
