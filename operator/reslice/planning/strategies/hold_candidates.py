"""Which taken space an ordered pod should wait for: what clears soon, with little left idle."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from reslice.model.layouts import WHOLE, Instance, Slice
from reslice.model.pods import Pod
from reslice.model.profiles import compute_slices
from reslice.planning.bitsets import NodeMask
from reslice.planning.gpus.fitting import largest_first, largest_profile
from reslice.planning.gpus.gpuinfo import GpuInfo, Gpus
from reslice.planning.memo import Memo
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.regions import fewest_blockers, is_holdable, slots_for, slots_of
from reslice.planning.scoring import Nodes
from reslice.planning.strategies.forecasts import NAMELESS, Forecast

NODES_COMPARED = 24
IDLE_WEIGHT = 0.1
"""Seconds of waiting that one slot is worth for each second that it stands idle."""
FURTHER_GUESS = 0.2
"""The last of several pods that state no end takes longer than any one is expected to."""
STRANDING_SECONDS = 1800
LOYALTY = 0.95
"""A hold moves only for a real gain, since each move is a write."""


class Candidate(NamedTuple):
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


class HoldCandidates:
    def __init__(self, index: Nodes, forecast: Forecast) -> None:
        self._index, self._forecast = index, forecast
        self._nearby = Memo(self._nearest_among)
        self._known: dict[int, tuple[Gpus, dict[str, list[Candidate]]]] = {}
        """By node and profile, for as long as the node's GPUs are these."""
        self._awaited: dict[tuple[int, int], int] = {}
        """By node and GPU, the slots that pods further up the line wait for."""

    def best(
        self,
        pod: Pod,
        among: NodeMask,
        most_idle: float,
        earlier: tuple[NodeInfo, Sequence[Slice]] | None,
    ) -> tuple[NodeInfo, Candidate] | None:
        """`earlier` is what is held for the pod so far."""
        profile = largest_profile(pod.slices)
        positions, best = self._nearby[profile, among], None
        if earlier and earlier[0].is_in(among):
            node, slices = earlier
            positions = list(dict.fromkeys([*positions, node.position]))
            if kept := self._on(node, pod, most_idle, slices):
                best = node, kept._replace(score=kept.score * LOYALTY)
        for node in map(self._index.at, positions):
            least = self._candidates(node, profile)
            if not least or (best and sum(pod.slices.values()) == 1 and least[0] >= best[1]):
                continue
            found = self._on(node, pod, most_idle, None)
            if found and (best is None or found.score < best[1].score):
                best = node, found
        return best

    def mark_awaited(self, node: NodeInfo, slices: Sequence[Slice]) -> None:
        for gpu, slots in slots_for(node, slices).items():
            self._awaited[node.position, gpu] = self._awaited.get((node.position, gpu), 0) | slots
        _, known = self._known.get(node.position, (None, {}))
        for profile, candidates in known.items():
            known[profile] = [it for it in candidates if not self._is_awaited(node, it.slices[0])]

    def _is_awaited(self, node: NodeInfo, piece: Slice) -> bool:
        slots = self._awaited.get((node.position, piece.gpu))
        return bool(slots and slots & slots_of(node.gpus[piece.gpu], piece.instance))

    def _nearest_among(self, demand: tuple[str, int]) -> list[int]:
        profile, among = demand
        nearest = islice(self._index.ascending(among, fewest_blockers, profile), NODES_COMPARED)
        return [node.position for node in nearest]

    def _on(
        self, node: NodeInfo, pod: Pod, most_idle: float, among: Sequence[Slice] | None
    ) -> Candidate | None:
        gpus, wanted = node.gpus_for(pod.restriction), pod.slices
        is_single = sum(wanted.values()) == 1
        parts: list[Candidate] = []
        chosen: list[Slice] = []
        for profile in wanted if is_single else largest_first(gpus.values(), wanted):
            for part in self._candidates(node, profile):
                gpu, instance = piece = part.slices[0]
                if part.idle > most_idle or gpu not in gpus or (among and piece not in among):
                    continue
                is_whole_already = instance == WHOLE and WHOLE in gpus[gpu].layout
                if (is_single and is_whole_already) or is_holdable(node, piece, chosen):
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
        found = _together(node, parts)
        return found if found.idle <= most_idle else None

    def _candidates(self, node: NodeInfo, profile: str) -> list[Candidate]:
        """Returns the places that nobody waits for yet, the best first."""
        gpus, known = self._known.get(node.position) or (None, {})
        if gpus is not node.gpus:
            _, known = self._known[node.position] = node.gpus, {}
        if profile not in known:
            rated = self._rated(node, profile)
            known[profile] = sorted(it for it in rated if not self._is_awaited(node, it.slices[0]))
        return known[profile]

    def _rated(self, node: NodeInfo, profile: str) -> Iterator[Candidate]:
        for gpu, info in node.gpus.items():
            if not (shapes := _shapes(info, profile)):
                continue
            stays = self._forecast.stays(node, gpu)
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
                    yield Candidate(score, slices, seconds, idle, window, opens_at_once)


def _together(node: NodeInfo, parts: Sequence[Candidate]) -> Candidate:
    """The slices that clear first stand idle until the last does."""
    seconds = max(part.seconds for part in parts)
    slices = tuple(part.slices[0] for part in parts)
    sizes = (node.gpus[gpu].rules.masks[instance].bit_count() for gpu, instance in slices)
    idle = sum(p.idle + size * (seconds - p.seconds) for p, size in zip(parts, sizes, strict=True))
    window = max(part.window for part in parts)
    return Candidate(seconds + IDLE_WEIGHT * idle, slices, seconds, idle, window, False)


@lru_cache(maxsize=1 << 14)
def _shapes(info: GpuInfo, profile: str) -> list[_Shape]:
    if info.troubled or profile in info.traits.shared:
        return []
    rules, shapes = info.rules, []
    for blockers, place in info.clearings[profile]:
        slots = slots_of(info, place)
        within = tuple((b, (rules.masks[b] & slots).bit_count()) for b in sorted(blockers))
        if slots & info.held or place in info.failing.to_create or not all(n for _, n in within):
            continue
        lost = rules.compute_left(0) - rules.compute_left(rules.masks[place])
        penalty = STRANDING_SECONDS * max(lost - compute_slices(profile), 0)
        size = slots.bit_count()
        shapes.append(_Shape(place, size, within, penalty, [n for _, n in within] == [size]))
    return shapes
