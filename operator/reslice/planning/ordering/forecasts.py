"""When the pods on a GPU will have ended, as far as they say or their age suggests."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from reslice.model.layouts import Instance
from reslice.model.pods import Pod
from reslice.planning.nodes.sites import Site
from reslice.planning.placing.draft import Draft

TYPICAL_SECONDS = 1800
"""What a pod that states no duration is taken to need."""
AGEING = 0.3
"""Run times have a long tail: the longer a pod has run, the longer it is likely to go on."""
OVERRUN_SECONDS = 300


class Run(NamedTuple):
    """When a pod started, and for how long it says that it runs."""

    since: float | None = None
    duration: float | None = None


class Stay(NamedTuple):
    """For how much longer an instance will be taken."""

    seconds: float
    is_stated: bool


def stay(run: Run, now: float) -> Stay:
    since, duration = run
    age = now - since if since is not None and since < now else 0
    guess = TYPICAL_SECONDS + AGEING * age
    if duration is None:
        return Stay(guess, False)
    if age < duration:
        return Stay(duration - age, True)
    # No leap at the stated end, or a hold would move just as its last pod is shutting down.
    return Stay(min(age - duration + 1, guess), False)


def has_misled(pod: Pod, now: float) -> bool:
    """It has run for well over twice as long as it said."""
    if pod.duration is None or pod.started is None:
        return False
    return now > pod.started + 2 * pod.duration + OVERRUN_SECONDS


_Runs = dict[Instance, Run]
_NEW = Run()
NAMELESS = Stay(86400, False)
"""Of an instance with no known pod, such as a foreign process's. It may never end."""


class Forecast:
    """Covers the running pods, and those that the draft has placed so far."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._seen = 0
        self._planned: defaultdict[tuple[str, int], _Runs] = defaultdict(dict)
        self._stays: dict[tuple[int, int], tuple[object, Mapping[Instance, Stay]]] = {}

    def stays(self, site: Site, gpu: int) -> Mapping[Instance, Stay]:
        taken = site.spaces[gpu].taken
        known = self._stays.get((site.position, gpu))
        if known is None or known[0] != taken:
            runs, now = self._runs(site, gpu), self._draft.now
            stays = {
                instance: stay(run, now) if (run := runs.get(instance)) else NAMELESS
                for instance in taken
            }
            known = self._stays[site.position, gpu] = taken, stays
        return known[1]

    def _runs(self, site: Site, gpu: int) -> _Runs:
        placements = self._draft.placements
        while self._seen < len(placements):
            placement = placements[self._seen]
            for index, instance in placement.slices:
                self._planned[placement.node, index][instance] = Run(None, placement.pod.duration)
            self._seen += 1
        running = site.survey.recall("runs", _running, site)[gpu]
        planned = self._planned.get((site.name, gpu))
        return running | planned if planned else running


def _running(site: Site) -> Mapping[int, _Runs]:
    survey, runs = site.survey, defaultdict[int, _Runs](dict)
    pods = {pod.key: pod for pod in survey.bound}
    for gpu, instance in survey.set_aside:
        runs[gpu][instance] = _NEW
    for gpu, holders in survey.node.status.holders.items():
        shared = survey.node.status.shares.get(gpu, ())
        for instance, key in holders.items():
            pod = pods.get(key)
            run = Run(pod.started, pod.duration) if pod else _NEW
            # Of the pods that share a device, only one is named.
            runs[gpu][instance] = Run(run.since) if instance in shared else run
    return runs
