"""The sets of pods whose removal gives a pod all of its slices on one node, ever cheaper."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

from reslice.model.layouts import WHOLE, Instance, Slice, in_order
from reslice.model.pods import Evictability, Pod
from reslice.planning.gpus.fitting import compute_of, fit, largest_first
from reslice.planning.gpus.gpuinfo import TROUBLED, GpuInfo, Gpus
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.preemption.victims import Cost, PodsByDevice, cost_of

STEPS_PER_NODE = 4000

Victims = Mapping[str, Pod]
"""By UID."""


class Steps:
    """What is left of a search. Steps, not time, so that plans repeat."""

    def __init__(self, left: int) -> None:
        self.left = left


class Clearance(NamedTuple):
    slices: tuple[Slice, ...]
    victims: Victims


class Found(NamedTuple):
    node: NodeInfo
    clearance: Clearance


def vacated(gpu: GpuInfo, freed: Iterable[Instance]) -> GpuInfo:
    gone = gpu.taken.intersection(freed)
    return gpu.but(taken=gpu.taken - gone, idle=gpu.idle | gone)


def vacating(gpus: Gpus, freed: Iterable[Slice]) -> Gpus:
    after = dict(gpus)
    for gpu, instance in freed:
        if gpu in after:
            after[gpu] = vacated(after[gpu], [instance])
    return after


def offers(gpu: GpuInfo, places: Iterable[Instance]) -> bool:
    """Whether it could give all of these at once, with no known trouble."""
    for place in places:
        options = gpu.options[place.profile]
        if not any(instance == place and cost < TROUBLED for cost, instance in options):
            return False
        gpu = gpu.taking[place]
    return True


class Clearer:
    """Depth first, the cheapest step first, leaving out whatever costs as much as `bound`.

    `pods` has only pods that may go. If `is_affordable` refuses a set, it refuses all that
    contain it.
    """

    def __init__(
        self,
        gpus: Gpus,
        pods: PodsByDevice,
        is_affordable: Callable[[Iterable[Pod]], bool],
        steps: Steps,
    ) -> None:
        self._gpus, self._is_affordable, self._steps = gpus, is_affordable, steps
        self._pods = {gpu: pods.get(gpu, {}) for gpu in gpus}
        self._seen: set[tuple[frozenset[Slice], frozenset[str]]] = set()

    def clearances(
        self, wanted: Mapping[str, int], bound: Callable[[], Cost]
    ) -> Iterator[Clearance]:
        steps, gpus = self._steps, self._gpus
        last_step = max(steps.left - STEPS_PER_NODE, 0)
        steps.left -= len(gpus)
        if not fit({gpu: vacated(s, self._pods[gpu]) for gpu, s in gpus.items()}, wanted):
            return
        profiles = largest_first(gpus.values(), wanted)
        stack = [Clearance((), {})]
        while stack:
            partial = stack.pop()
            if cost_of(partial.victims.values()) >= bound():
                continue
            if len(partial.slices) == len(profiles):
                yield partial
            elif steps.left > last_step:
                options = self._extensions(partial, profiles[len(partial.slices)])
                stack += sorted(options, key=_preference, reverse=True)

    def _extensions(self, partial: Clearance, profile: str) -> Iterator[Clearance]:
        places = [
            Slice(gpu, place)
            for gpu, state in sorted(self._gpus.items())
            for place in (
                (WHOLE,) if profile == WHOLE.profile else state.rules.placements.get(profile, ())
            )
        ]
        for piece in places:
            if piece not in partial.slices:
                for victims in self._ways(partial, piece):
                    self._steps.left -= 1
                    slices = (*partial.slices, piece)
                    key = frozenset(slices), frozenset(victims)
                    if key not in self._seen and self._is_affordable(victims.values()):
                        self._seen.add(key)
                        yield Clearance(slices, victims)

    def _ways(self, partial: Clearance, piece: Slice) -> Iterator[Victims]:
        """Those in its slots must go. A table or a limit can demand some of the others too."""
        state, pods = self._gpus[piece.gpu], self._pods[piece.gpu]
        places = [instance for gpu, instance in (*partial.slices, piece) if gpu == piece.gpu]

        def suffices(victims: Victims) -> bool:
            self._steps.left -= 1
            return offers(
                vacated(state, [i for i, pod in pods.items() if pod.uid in victims]), places
            )

        masks, needed = state.rules.masks, dict(partial.victims)
        others: dict[str, Pod] = {}
        for instance in in_order(pods):
            pod = pods[instance]
            (needed if masks[instance] & masks[piece.instance] else others)[pod.uid] = pod
        if suffices(needed):
            yield needed
        elif others and suffices(needed | others):
            found: list[set[str]] = []
            for count in range(1, len(others) + 1):
                for extra in map(set, combinations(others, count)):
                    victims = needed | {uid: others[uid] for uid in others if uid in extra}
                    if not any(fewer <= extra for fewer in found) and suffices(victims):
                        found.append(extra)
                        yield victims


def _preference(clearance: Clearance) -> tuple[Cost, int, int, tuple[Slice, ...]]:
    """Of equal costs, pods that are meant to be moved, and then the least compute."""
    victims = [pod for pod in clearance.victims.values() if not pod.terminating]
    unwilling = sum(pod.evictability is not Evictability.MOVABLE for pod in victims)
    compute = sum(compute_of(pod.slices) for pod in victims)
    return cost_of(victims), unwilling, compute, clearance.slices
