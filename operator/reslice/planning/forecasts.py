"""When the pods on a GPU will have ended, as far as they say or their age suggests."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from reslice.model.layouts import Instance
from reslice.model.pods import Pod
from reslice.planning.draft import Draft
from reslice.planning.sites import Site

TYPICAL_SECONDS = 1800
"""What a pod that states no duration is taken to need."""
AGEING = 0.3
"""Run times have a long tail: the longer a pod has run, the longer it is likely to go on."""
OVERRUN_SECONDS = 300


class Tenure(NamedTuple):
    since: float | None = None
    duration: float | None = None


class Stay(NamedTuple):
    """For how much longer an instance will be taken."""

    seconds: float
    is_stated: bool


def stay(tenure: Tenure, now: float) -> Stay:
    since, duration = tenure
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


_Tenures = dict[Instance, Tenure]
_NEW = Tenure()
NAMELESS = Stay(86400, False)
"""Of a foreign process, say. Nothing tells that it will ever end."""


class Forecast:
    """Covers the running pods, and those that the draft has placed so far."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._seen = 0
        self._planned: defaultdict[tuple[str, int], _Tenures] = defaultdict(dict)
        self._stays: dict[tuple[int, int], tuple[object, Mapping[Instance, Stay]]] = {}

    def stays(self, site: Site, gpu: int) -> Mapping[Instance, Stay]:
        taken = site.spaces[gpu].taken
        known = self._stays.get((site.position, gpu))
        if known is None or known[0] != taken:
            tenures, now = self._tenures(site, gpu), self._draft.now
            stays = {
                instance: stay(tenure, now) if (tenure := tenures.get(instance)) else NAMELESS
                for instance in taken
            }
            known = self._stays[site.position, gpu] = taken, stays
        return known[1]

    def _tenures(self, site: Site, gpu: int) -> _Tenures:
        placements, memo = self._draft.placements, site.survey.memo
        while self._seen < len(placements):
            placement = placements[self._seen]
            for index, instance in placement.slices:
                self._planned[placement.node, index][instance] = Tenure(
                    None, placement.pod.duration
                )
            self._seen += 1
        if "tenures" not in memo:
            memo["tenures"] = _running(site)
        running: _Tenures = memo["tenures"][gpu]
        planned = self._planned.get((site.name, gpu))
        return running | planned if planned else running


def _running(site: Site) -> Mapping[int, _Tenures]:
    survey, tenures = site.survey, defaultdict[int, _Tenures](dict)
    pods = {pod.key: pod for pod in survey.bound}
    for gpu, instance in survey.set_aside:
        tenures[gpu][instance] = _NEW
    for gpu, holders in survey.node.status.holders.items():
        shared = survey.node.status.shares.get(gpu, ())
        for instance, key in holders.items():
            pod = pods.get(key)
            tenure = Tenure(pod.started, pod.duration) if pod else _NEW
            # Of the pods that share a device, only one is named.
            tenures[gpu][instance] = Tenure(tenure.since) if instance in shared else tenure
    return tenures
