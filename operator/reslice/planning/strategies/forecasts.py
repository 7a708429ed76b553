"""When the pods on a GPU will have ended, as far as they say or their age suggests."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from reslice.model.layouts import Instance
from reslice.model.pods import Pod
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import Observed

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


def overrun_at(pod: Pod) -> float:
    """Returns when the pod will have run for well over twice as long as it said."""
    if pod.duration is None or pod.started is None:
        return math.inf
    return pod.started + 2 * pod.duration + OVERRUN_SECONDS


def first_overrun(observed: Observed) -> float:
    return min(map(overrun_at, observed.bound), default=math.inf)


_Runs = dict[Instance, Run]
_NEW = Run()
NAMELESS = Stay(86400, False)
"""Of an instance with no known pod, such as a foreign process's. It may never end."""


class Forecast:
    """Covers the running pods, and those that the plan has placed so far."""

    def __init__(self, now: float) -> None:
        self._now = now
        self._stays: dict[tuple[int, int], tuple[object, Mapping[Instance, Stay]]] = {}

    def stays(self, node: NodeInfo, gpu: int) -> Mapping[Instance, Stay]:
        taken = node.gpus[gpu].taken
        known = self._stays.get((node.position, gpu))
        if known is None or known[0] is not taken:
            runs = node.observed.recall(_running).get(gpu, {})
            for placement in node.placements:
                planned = Run(None, placement.pod.duration)
                runs = runs | {i: planned for index, i in placement.slices if index == gpu}
            stays = {i: stay(run, self._now) if (run := runs.get(i)) else NAMELESS for i in taken}
            known = self._stays[node.position, gpu] = taken, stays
        return known[1]


def _running(observed: Observed) -> Mapping[int, _Runs]:
    status, runs = observed.node.status, defaultdict[int, _Runs](dict)
    pods = {pod.key: pod for pod in observed.bound}
    for gpu, instance in observed.set_aside:
        runs[gpu][instance] = _NEW
    for gpu, holders in status.holders.items():
        shared = status.shares.get(gpu, ())
        for instance, key in holders.items():
            pod = pods.get(key)
            run = Run(pod.started, pod.duration) if pod else _NEW
            # Of the pods that share a device, only one is named.
            runs[gpu][instance] = Run(run.since) if instance in shared else run
    return runs
