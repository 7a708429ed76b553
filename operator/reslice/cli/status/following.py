"""The overview of the live cluster: once, or whenever it changes."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from kubernetes.aio import client

from reslice.cli.errors import warn
from reslice.cli.inputs.cluster import cluster_of
from reslice.cli.inputs.connection import connected
from reslice.cli.inputs.live import WITHOUT_CLUSTER, read_cluster
from reslice.cli.rendering.plans import time_text
from reslice.cli.rendering.screen import Screen
from reslice.cli.status.agents import read_usage
from reslice.cli.status.document import document
from reslice.cli.status.facts import Overview, Question, as_it_is, overview_of
from reslice.cli.status.informers import Informers
from reslice.cli.status.showing import draw, show
from reslice.cli.status.usage import Reading
from reslice.model.policies import MigMode
from reslice.planning.collector import collector_paused

PAUSE_SECONDS = 0.2
"""Between two frames, so that a burst of changes makes few."""
REST_FACTOR = 3
"""The pause is at least this many times what a frame took to work out."""
REFRESH_SECONDS = 5
"""As often as an agent meters. Time alone also ends holds, and makes an agent late."""

_LOST = "The connection to the cluster is lost. Trying again..."


async def look(question: Question, kubeconfig: Path | None, context: str | None) -> None:
    async with connected(kubeconfig, context, WITHOUT_CLUSTER) as connection:
        with collector_paused():
            cluster = cluster_of(await read_cluster(connection), MigMode.KEEP, time.time())
            overview = overview_of(as_it_is(cluster), question)
            overview.check_names()
            show(overview, await read_usage(connection, overview))


async def follow(question: Question, kubeconfig: Path | None, context: str | None) -> None:
    changed = asyncio.Event()
    async with connected(kubeconfig, context, WITHOUT_CLUSTER) as connection:
        informers = Informers(connection, changed.set)
        with Screen().frames(in_place=not question.as_json) as put:
            frames = _Frames(put)
            painting = _paint(connection, informers, changed, question, frames)
            await asyncio.gather(informers.run(), painting)


class _Frames:
    """Passes on only what differs from the frame before."""

    def __init__(self, put: Callable[[str], None]) -> None:
        self._put = put
        self._last: object = None

    def show(self, overview: Overview, readings: Mapping[str, Reading]) -> None:
        now = time_text(overview.cluster.snapshot.now)
        if overview.question.as_json:
            if self._is_new(state := document(overview, readings)):
                self._put(json.dumps(state | {"now": now}) + "\n")
        elif self._is_new(text := Screen.rendered(lambda s: draw(s, overview, readings))):
            self._put(f"--- {now}\n{text}")

    def lose(self) -> None:
        if self._is_new(_LOST):
            warn(_LOST)

    def _is_new(self, frame: object) -> bool:
        is_new, self._last = frame != self._last, frame
        return is_new


async def _paint(
    connection: client.ApiClient,
    informers: Informers,
    changed: asyncio.Event,
    question: Question,
    frames: _Frames,
) -> None:
    overview: Overview | None = None
    readings: Mapping[str, Reading] = {}
    read_at = 0.0
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(changed.wait(), REFRESH_SECONDS)
        changed.clear()
        if not informers.synced:
            if overview:
                frames.lose()
            continue
        start, is_first = time.process_time(), overview is None
        with collector_paused():
            overview = overview_of(as_it_is(informers.cluster()), question)
        if is_first:
            overview.check_names()
        if not readings or time.monotonic() - read_at >= REFRESH_SECONDS:
            readings, read_at = await read_usage(connection, overview), time.monotonic()
        frames.show(overview, readings)
        await asyncio.sleep(max(PAUSE_SECONDS, REST_FACTOR * (time.process_time() - start)))
