"""Has dcgm-exporter list the slices again. By itself it does so only at its start.

Every release of it reloads on SIGHUP, and then serves no metrics for a few seconds.
"""

import asyncio
import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from signal import SIGHUP

from reslice.agent.background import in_thread
from reslice.agent.hardware.devices import DeviceAddress, Reading
from reslice.agent.metering.accounts import running_in
from reslice.agent.metering.processes import Origin, Process, named, pin, send
from reslice.kube.timing import sleep_until_set
from reslice.model.records import Json

NAME = "dcgm-exporter"
QUIET_SECONDS = 10
"""A reload waits for this long without a change, ..."""
LONGEST_WAIT_SECONDS = 60
"""... but no longer than this after the first change that it covers."""
STARTING_SECONDS = 30
"""Before 4.5.1, SIGHUP ends an exporter that has not finished starting."""

_log = logging.getLogger(__name__)


def exporter_containers(pods: Iterable[Json]) -> Iterator[Origin]:
    """Any user can give a pod, an image or a process that name. So the container must also reach
    into the host as the exporter does, which Pod Security's baseline level forbids."""
    for pod in pods:
        owners = pod["metadata"].get("ownerReferences") or ()
        if any(owner["kind"] == "DaemonSet" and owner.get("controller") for owner in owners):
            names = {c["name"] for c in pod["spec"]["containers"] if _is_exporter(c, pod["spec"])}
            yield from (c.origin for c in running_in(pod) if c.name in names)


def _is_exporter(container: Json, pod_spec: Json) -> bool:
    repository = container.get("image", "").rpartition("/")[2].partition(":")[0]
    mounted = {mount["name"] for mount in container.get("volumeMounts") or ()}
    volumes = (volume for volume in pod_spec.get("volumes") or () if volume["name"] in mounted)
    return (NAME in repository or NAME in container["name"]) and (
        bool((container.get("securityContext") or {}).get("privileged"))
        or any("pod-resources" in (v.get("hostPath") or {}).get("path", "") for v in volumes)
    )


class Reloader:
    def __init__(self) -> None:
        self._pods: Sequence[Json] = ()
        # Empty, so the first slices are news: the last agent may have ended before their reload.
        self._slices: dict[int, frozenset[DeviceAddress]] = {}
        self._changed = asyncio.Event()
        self._last_change = -math.inf

    def note(self, readings: Mapping[int, Reading], pods: Sequence[Json]) -> None:
        self._pods = pods
        for gpu, reading in readings.items():
            now = frozenset(d.address for d in reading.devices if d.address and d.address.is_slice)
            if not reading.error and now != self._slices.get(gpu, frozenset()):
                self._slices[gpu], self._last_change = now, time.monotonic()
                self._changed.set()

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            await self._wait_for_quiet()
            try:
                await self._reload()
            except OSError as error:
                _log.warning("Cannot have %s list the slices again: %s", NAME, error)

    async def _wait_for_quiet(self) -> None:
        latest = self._last_change + LONGEST_WAIT_SECONDS
        while self._changed.is_set() and time.monotonic() < latest:
            self._changed.clear()
            due = min(self._last_change + QUIET_SECONDS, latest)
            await sleep_until_set(self._changed, due - time.monotonic())

    async def _reload(self) -> None:
        if not (origins := set(exporter_containers(self._pods))):
            return
        changed_at = self._last_change
        sightings = await in_thread(partial(named, NAME, origins))
        for sighting in sorted(sightings, key=lambda sighting: sighting.started_by):
            # One that started later has seen the change. Start times are rounded up.
            if sighting.started_by < changed_at + 1:
                await asyncio.sleep(sighting.started_by + STARTING_SECONDS - time.monotonic())
                await _hang_up(sighting.process)


async def _hang_up(process: Process) -> None:
    try:
        with await in_thread(partial(pin, process)) as pidfd:
            send(pidfd, SIGHUP)
    except ProcessLookupError:
        return  # Its successor lists the slices as it starts.
    what = "Had %s, process %d, list the slices again"
    _log.info(what, NAME, process.pid, extra={"reason": "ExporterReloaded"})
