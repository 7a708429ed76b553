"""When the pods on a GPU will have ended, as far as they say or their age suggests."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from reslice.model.layouts import Instance, Slice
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
    if duration is None:
        return Stay(TYPICAL_SECONDS + AGEING * age, False)
    if age < duration:
        return Stay(duration - age, True)
    return Stay(max(OVERRUN_SECONDS, AGEING * age), False)


def has_misled(pod: Pod, now: float) -> bool:
    """It has run for well over twice as long as it said."""
    if pod.duration is None or pod.started is None:
        return False
    return now > pod.started + 2 * pod.duration + OVERRUN_SECONDS


_UNKNOWN = Tenure()


class Forecast:
    """Covers the running pods, and those that the draft has placed so far."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._seen = 0
        self._planned: defaultdict[str, dict[Slice, Tenure]] = defaultdict(dict)
        self._stays: dict[tuple[int, int], tuple[object, Mapping[Instance, Stay]]] = {}

    def stays(self, site: Site, gpu: int) -> Mapping[Instance, Stay]:
        taken = site.spaces[gpu].taken
        known = self._stays.get((site.position, gpu))
        if known is None or known[0] != taken:
            tenures, now = self._tenures(site), self._draft.now
            stays = {i: stay(tenures.get(Slice(gpu, i), _UNKNOWN), now) for i in taken}
            known = self._stays[site.position, gpu] = taken, stays
        return known[1]

    def _tenures(self, site: Site) -> Mapping[Slice, Tenure]:
        placements, survey = self._draft.placements, site.survey
        if self._seen < len(placements):
            for placement in placements[self._seen :]:
                tenure = Tenure(None, placement.pod.duration)
                self._planned[placement.node].update(dict.fromkeys(placement.slices, tenure))
            self._seen = len(placements)
        running: dict[Slice, Tenure] | None = survey.memo.get("tenures")
        if running is None:
            pods = {pod.key: Tenure(pod.started, pod.duration) for pod in survey.bound}
            # Only one of the pods that share a device is named as its holder.
            running = survey.memo["tenures"] = {
                place: pods[key]
                for place, key in survey.holders.items()
                if key in pods and not (site.shelf.kinds and site.shelf.is_shared(place))
            }
        return running | self._planned[site.name] if site.name in self._planned else running
