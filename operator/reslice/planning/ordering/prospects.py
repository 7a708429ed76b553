"""Which taken space a pod in line should wait for: what clears soon, with little left idle."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from reslice.model.layouts import WHOLE, Instance, Slice
from reslice.model.pods import Pod
from reslice.model.profiles import compute_slices
from reslice.planning.gpus.fitting import largest_first, largest_profile
from reslice.planning.gpus.spaces import GpuInfo
from reslice.planning.memo import Memo
from reslice.planning.nodes.sites import Site
from reslice.planning.ordering.forecasts import NAMELESS, Forecast
from reslice.planning.placing.draft import Draft
from reslice.planning.placing.holds import nearest_first
from reslice.planning.placing.regions import is_holdable, slots_of
from reslice.planning.sharing.grants import suitable_gpus

NODES_COMPARED = 24
IDLE_WEIGHT = 0.1
"""Seconds of waiting that one slot is worth for each second that it stands idle."""
FURTHER_GUESS = 0.2
"""The last of several pods that state no end takes longer than any one is expected to."""
STRANDING_SECONDS = 1800
LOYALTY = 0.95
"""A hold moves only for a real gain, since each move is a write."""


class Prospect(NamedTuple):
    score: float
    slices: tuple[Slice, ...]
    seconds: float
    """Until it is expected to be clear."""
    idle: float
    """The slot-seconds that would go unused until then."""
    window: float
    """For how long a pod in the way has said that it will stay."""
    opens_at_once: bool
    """One pod has all of it, so there is nothing to keep others out of."""


class _Shape(NamedTuple):
    place: Instance
    size: int
    blockers: tuple[tuple[Instance, int], ...]
    """Each with the number of its slots that lie within."""
    penalty: float
    opens_at_once: bool


class Prospector:
    def __init__(self, draft: Draft, forecast: Forecast) -> None:
        self._forecast = forecast
        self._nearest = Memo[str, list[Site]](lambda p: nearest_first(draft.board.sites, p))
        self._nearby = Memo(self._nearest_among)
        self._known: dict[tuple[int, str], tuple[object, list[Prospect]]] = {}
        self._awaited: dict[tuple[int, int], int] = {}
        """By node and GPU, the slots that pods further up the line wait for."""

    def best(
        self, pod: Pod, nodes: int, most_idle: float, earlier: tuple[Site, Sequence[Slice]] | None
    ) -> tuple[Site, Prospect] | None:
        """`earlier` is what is held for the pod so far."""
        profile = largest_profile(pod.slices)
        sites, best = self._nearby[profile, nodes], None
        if earlier and earlier[0].is_in(nodes):
            site, slices = earlier
            sites = sites if site in sites else [*sites, site]
            if kept := self._on(site, pod, most_idle, slices):
                best = site, kept._replace(score=kept.score * LOYALTY)
        for site in sites:
            least = self._prospects(site, profile)
            if not least or (best and sum(pod.slices.values()) == 1 and least[0] >= best[1]):
                continue
            found = self._on(site, pod, most_idle, None)
            if found and (best is None or found.score < best[1].score):
                best = site, found
        return best

    def mark_awaited(self, site: Site, slices: Sequence[Slice]) -> None:
        for gpu, instance in slices:
            slots = slots_of(site.spaces[gpu], instance)
            self._awaited[site.position, gpu] = self._awaited.get((site.position, gpu), 0) | slots

    def _nearest_among(self, demand: tuple[str, int]) -> list[Site]:
        profile, nodes = demand
        sites = (site for site in self._nearest[profile] if site.is_in(nodes))
        return list(islice(sites, NODES_COMPARED))

    def _on(
        self, site: Site, pod: Pod, most_idle: float, among: Sequence[Slice] | None
    ) -> Prospect | None:
        spaces, wanted = (
            suitable_gpus(pod.memory_request, site.survey.node, site.pool, site.spaces),
            pod.slices,
        )
        is_single = sum(wanted.values()) == 1
        parts: list[Prospect] = []
        chosen: list[Slice] = []
        for profile in wanted if is_single else largest_first(spaces.values(), wanted):
            for part in self._prospects(site, profile):
                gpu, instance = piece = part.slices[0]
                if part.idle > most_idle or gpu not in spaces or (among and piece not in among):
                    continue
                if self._awaited.get((site.position, gpu), 0) & slots_of(spaces[gpu], instance):
                    continue
                is_whole_already = instance == WHOLE and WHOLE in spaces[gpu].layout
                if (is_single and is_whole_already) or is_holdable(site, piece, chosen):
                    parts.append(part)
                    chosen.append(piece)
                    break
            else:
                return None
        # Free space is not worth waiting for: something else keeps the pod out of it.
        if not any(part.seconds for part in parts):
            return None
        if is_single:
            return parts[0]
        found = _together(site, parts)
        return found if found.idle <= most_idle else None

    def _prospects(self, site: Site, profile: str) -> list[Prospect]:
        known = self._known.get((site.position, profile))
        if known is None or known[0] is not site.spaces:
            known = site.spaces, sorted(self._rated(site, profile))
            self._known[site.position, profile] = known
        return known[1]

    def _rated(self, site: Site, profile: str) -> Iterator[Prospect]:
        for gpu, space in site.spaces.items():
            if not (shapes := _shapes(space, profile)):
                continue
            stays = self._forecast.stays(site, gpu)
            for place, size, blockers, penalty, opens_at_once in shapes:
                window = guess = guesses = busy = 0.0
                for blocker, slots in blockers:
                    if (stay := stays[blocker]) is NAMELESS:
                        break
                    seconds, is_stated = stay
                    busy += seconds * slots
                    if not is_stated:
                        guess, guesses = seconds if seconds > guess else guess, guesses + seconds
                    elif seconds > window:
                        window = seconds
                else:
                    seconds = max(window, guess + FURTHER_GUESS * (guesses - guess))
                    idle = seconds * size - busy
                    score = seconds + IDLE_WEIGHT * idle + penalty
                    slices = (Slice(gpu, place),)
                    yield Prospect(score, slices, seconds, idle, window, opens_at_once)


def _together(site: Site, parts: Sequence[Prospect]) -> Prospect:
    """The slices that clear first stand idle until the last does."""
    seconds = max(part.seconds for part in parts)
    slices = tuple(part.slices[0] for part in parts)
    sizes = (site.spaces[gpu].rules.masks[instance].bit_count() for gpu, instance in slices)
    idle = sum(p.idle + size * (seconds - p.seconds) for p, size in zip(parts, sizes, strict=True))
    window = max(part.window for part in parts)
    return Prospect(seconds + IDLE_WEIGHT * idle, slices, seconds, idle, window, False)


@lru_cache(maxsize=1 << 14)
def _shapes(space: GpuInfo, profile: str) -> list[_Shape]:
    if space.troubled or profile in space.traits.shared:
        return []
    rules, shapes = space.rules, []
    for blockers, place in space.clearings[profile]:
        slots = slots_of(space, place)
        within = tuple((b, (rules.masks[b] & slots).bit_count()) for b in sorted(blockers))
        if slots & space.closed or place in space.jams.unmade or not all(n for _, n in within):
            continue
        lost = rules.compute_left(0) - rules.compute_left(rules.masks[place])
        penalty = STRANDING_SECONDS * max(lost - compute_slices(profile), 0)
        size = slots.bit_count()
        shapes.append(_Shape(place, size, within, penalty, [n for _, n in within] == [size]))
    return shapes
