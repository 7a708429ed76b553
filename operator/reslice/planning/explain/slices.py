"""Why one node has no place for a request. Cheap to judge; put into words only on demand."""

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from typing import NamedTuple

from reslice.model.layouts import WHOLE, Slice, in_order
from reslice.model.names import GEOMETRY_CONFIGMAP
from reslice.model.policies import MigMode
from reslice.model.reasons import Reason
from reslice.model.text import counted, listed
from reslice.planning.demand import Demand
from reslice.planning.gpus.fitting import Amount, fit, needed, taking, unclaimed
from reslice.planning.gpus.gpuinfo import GpuInfo, Gpus, empty_gpu, obstruction
from reslice.planning.gpus.rules import Rules
from reslice.planning.memo import Memo
from reslice.planning.nodes.nodeinfo import NodeInfo

_NO_GEOMETRY = f"no geometry in ConfigMap {GEOMETRY_CONFIGMAP}"
_ALLOW_IT = f"allow such a geometry in ConfigMap {GEOMETRY_CONFIGMAP}"

Wanted = Mapping[str, int]


class Words(NamedTuple):
    text: str
    """Follows the node's name."""
    remedy: str
    afterword: str = ""
    """Follows the list of blockers."""
    blockers: tuple[Slice, ...] = ()


class Finding(NamedTuple):
    reason: Reason
    words: Callable[[], Words]
    blockers: int = 0
    """The fewest instances that keep out the slice which is hardest to place."""


def lack_of_profile(node: NodeInfo, wanted: Wanted) -> Finding | None:
    """What rules a node out whatever the pod's constraints are."""
    gpus, profiles = node.observed.node.status.gpus, node.observed.profiles
    if not gpus or profiles.issuperset(wanted):
        return None
    unlisted = not profiles and any(gpu.grid for gpu in gpus)

    def words() -> Words:
        models = listed(sorted({gpu.model for gpu in gpus}))
        if unlisted:
            return Words(f"has MIG off, so {models} lists no profiles", _turn_mig_on(node))
        if not profiles:
            return Words(f"has {len(gpus)} x {models}, without MIG support", "use another node")
        text = f"has no GPU with the profile {min(set(wanted) - profiles)}"
        return Words(text, f"ask for one of {listed(sorted(profiles), 24)}")

    return Finding(Reason.MIG_OFF if unlisted else Reason.UNKNOWN_PROFILE, words)


class Room:
    """What the findings of one node have in common."""

    def __init__(self, node: NodeInfo) -> None:
        self.node = node
        covered = {gpu: info for gpu, info in node.gpus.items() if info.carvable}
        self.kinds = tuple([info.rules for info in covered.values()])
        self.holds = any(info.held for info in covered.values())
        self.open = (
            {gpu: s.but(held=0) for gpu, s in node.gpus.items()} if self.holds else node.gpus
        )
        self.unrestricted = self.open
        if any(rules is not rules.without_table for rules in set(self.kinds)):
            self.unrestricted = {
                g: s.but(rules=s.rules.without_table) for g, s in self.open.items()
            }
        self.covered = {gpu: self.open[gpu] for gpu in covered}
        self.free = unclaimed(covered.values())

    @property
    def without_holds(self) -> NodeInfo:
        return self.node._replace(gpus=self.open)


def lack_of_room(room: Room, demand: Demand) -> Finding:
    """Lift one obstacle at a time, and blame the first without which the pod fits."""
    node, observed, wanted = room.node, room.node.observed, demand.wanted
    if observed.outage:
        return plain_finding(
            Reason.NODE_UNAVAILABLE, f"is unavailable: {observed.outage}", "mend the node"
        )
    if not observed.has_table:
        text = f"is left as it is until ConfigMap {GEOMETRY_CONFIGMAP} is valid"
        remedy = f"correct ConfigMap {GEOMETRY_CONFIGMAP}"
        return plain_finding(
            Reason.GEOMETRY_INVALID, f"{text}; see policy {observed.policy.name}", remedy
        )
    if not _fits_if_empty(room.kinds, demand, True):
        if not _fits_if_empty(room.kinds, demand, False):
            return _too_small(node, room.kinds, demand)
        text = f"could hold that, but {_NO_GEOMETRY} allows it"
        return plain_finding(Reason.GEOMETRY_FORBIDS, text, _ALLOW_IT)
    if room.holds and (found := fit(room.open, node.with_spares(wanted))):
        return held_for_another(node, found.slices)
    if not node.debt.keys().isdisjoint(wanted) and fit(room.open, wanted):
        return _no_room_for_spares(node, wanted)
    if room.unrestricted is not room.open and (found := fit(room.unrestricted, wanted)):
        return _forbidden_beside(room.open, taking(room.unrestricted, found.slices))
    return _no_room(room, demand)


def plain_finding(reason: Reason, text: str, remedy: str) -> Finding:
    return Finding(reason, lambda: Words(text, remedy))


@lru_cache(maxsize=1 << 12)
def _fits_if_empty(kinds: tuple[Rules, ...], demand: Demand, under_table: bool) -> bool:
    gpus = (empty_gpu(rules if under_table else rules.without_table) for rules in kinds)
    return fit(dict(enumerate(gpus)), demand.wanted) is not None


def _too_small(node: NodeInfo, kinds: tuple[Rules, ...], demand: Demand) -> Finding:
    observed = node.observed
    kinds += tuple(info.rules for info in observed.switched_off.values())
    if _fits_if_empty(kinds, demand, under_table=False):
        is_stuck = observed.needing_reboot.issuperset(observed.switched_off)
        reason = Reason.NEEDS_REBOOT if is_stuck else Reason.MIG_OFF
        return plain_finding(reason, _mig_off(node), _turn_mig_on(node))
    if observed.gpu_problems:
        return plain_finding(Reason.NODE_UNAVAILABLE, out_of_use(node), "mend that GPU")
    covers = f"policy {observed.policy.name} covers {counted(len(kinds), 'GPU')} there"
    text = f"could not hold that even if empty: {covers}"
    return plain_finding(Reason.TOO_LARGE, text, "ask for fewer slices, or cover more GPUs")


def out_of_use(node: NodeInfo) -> str:
    """Names one GPU, a lost or broken one if there is any, and counts those."""
    observed = node.observed
    causes = {**observed.faults, **observed.gpu_problems}
    lost = sorted(causes.keys() - observed.reports.keys())
    gpu = min(lost or observed.faults or causes)
    text = f"cannot use GPU {gpu}: {causes[gpu]}"
    if not lost:
        return f"has a fault on GPU {gpu}: {observed.faults[gpu]}" if observed.faults else text
    gpus = len(causes.keys() | {gpu.index for gpu in observed.node.status.gpus})
    return f"{text}. That leaves {gpus - len(lost)} of {counted(gpus, 'GPU')}"


def _no_room_for_spares(node: NodeInfo, wanted: Wanted) -> Finding:
    spares = listed(f"{count} x {p}" for p, count in sorted(node.debt.items()) if p in wanted)
    text = (
        f"has room for that, but not for {spares} more, which the scheduler counts against "
        "pods there whose slices are faulty or gone"
    )
    return plain_finding(Reason.FULL, text, "end those pods")


def _mig_off(node: NodeInfo) -> str:
    off, gpus = len(node.observed.switched_off), len(node.observed.node.status.gpus)
    return f"has MIG off on {off} of {counted(gpus, 'GPU')}; {_turn_mig_on(node)}"


def _turn_mig_on(node: NodeInfo) -> str:
    observed = node.observed
    for gpu in observed.switched_off:
        if gpu in observed.gpu_problems:
            return observed.gpu_problems[gpu]
    if observed.switched_off and observed.needing_reboot.issuperset(observed.switched_off):
        return "turning it on would need a reboot"
    if observed.policy.spec.mig_mode == MigMode.KEEP:
        return f"set migMode: Enable in policy {observed.policy.name}"
    if all(WHOLE.profile in node.pool.when_idle.get(gpu, ()) for gpu in observed.switched_off):
        return "a SharingPolicy shares them whole, so only migMode: Auto turns it on"
    return "it is turned on once a GPU is idle"


def held_for_another(node: NodeInfo, slices: tuple[Slice, ...]) -> Finding:
    gpu = max(slices, key=lambda piece: bool(node.gpus[piece.gpu].held)).gpu
    slots = counted(node.gpus[gpu].held.bit_count(), "slot")
    is_evicting = any(s.gpu == gpu for r in node.reservations if r.victims for s in r.slices)
    which = (
        "that is ahead in line" if node.observed.policy.spec.ordered else "that has been overtaken"
    )
    which = "for which others are evicted" if is_evicting else which
    text = f"has room on GPU {gpu}, but {slots} there are held for a pod {which}"
    remedy = "wait until that pod has its slices or the hold expires, or raise the priority"
    return plain_finding(Reason.HELD_FOR_ANOTHER_POD, text, remedy)


def _forbidden_beside(before: Gpus, after: Gpus) -> Finding:
    def is_innocent(gpu: int) -> bool:
        return before[gpu].taken == after[gpu].taken or before[gpu].rules.allows(after[gpu].taken)

    gpu = min(before, key=is_innocent)
    beside = listed(in_order(before[gpu].taken))
    text = f"has room on GPU {gpu}, but {_NO_GEOMETRY} allows it beside {beside}"
    return plain_finding(Reason.GEOMETRY_FORBIDS, text.removesuffix(" beside "), _ALLOW_IT)


def _no_room(room: Room, demand: Demand) -> Finding:
    """Fragmented if enough is free in all, or if most of some placement is. Otherwise full."""
    gpus, wanted = room.covered.values(), demand.wanted
    hardest, count, slots = "", -1, 0
    for profile in wanted:
        if (least := min(map(obstruction(profile), gpus))) > (count, slots):
            hardest, (count, slots) = profile, least
    need, size, suits_all = _needs(room.kinds, demand, hardest)
    have = room.free if suits_all else unclaimed(_useful(room, wanted))
    scattered = need.compute <= have.compute and need.slots <= have.slots
    limit = _limit_reached(gpus, wanted) if scattered else None
    fragmented = not limit and (scattered or 0 < 2 * slots < size)
    but = limit or ("not in that shape" if scattered else None)
    words = partial(_no_room_in_words, room, wanted, hardest, but)
    return Finding(Reason.FRAGMENTED if fragmented else Reason.FULL, words, count)


def _useful(room: Room, wanted: Wanted) -> list[GpuInfo]:
    return [s for s in room.covered.values() if not s.rules.placements.keys().isdisjoint(wanted)]


def _no_room_in_words(room: Room, wanted: Wanted, hardest: str, but: str | None) -> Words:
    node, gpus, useful = room.node, room.covered, _useful(room, wanted)
    need, have = needed(useful, wanted), unclaimed(useful)
    text = (
        f"has {counted(have.slots, 'slot')} and {counted(have.compute, 'compute slice')} free, "
        f"and the pod needs {need.slots} and {need.compute}"
    )
    gpu = min(gpus, key=lambda gpu: obstruction(hardest)(gpus[gpu]))
    blockers = [Slice(gpu, i) for i in in_order(gpus[gpu].clearings[hardest][0].blockers)]
    observed = node.observed
    asides = [_mig_off(node)] if observed.switched_off else []
    if observed.faults or observed.lost_gpus:
        asides.append(out_of_use(node))
    remedy = f"end or move what uses {listed(blockers)}" if blockers else "end other pods there"
    return Words(
        f"{text}, but {but}" if but else text,
        f"clear the fault of GPU {gpu}" if any(map(observed.is_faulty, blockers)) else remedy,
        ". ".join(f"It also {aside}" for aside in asides),
        tuple(blockers),
    )


@lru_cache(maxsize=1 << 12)
def _needs(kinds: tuple[Rules, ...], demand: Demand, hardest: str) -> tuple[Amount, int, bool]:
    """What a request takes, the slots of its hardest slice, and whether every GPU could help."""
    gpus, wanted = [empty_gpu(rules) for rules in kinds], demand.wanted
    suits_all = all(not rules.placements.keys().isdisjoint(wanted) for rules in kinds)
    return needed(gpus, wanted), needed(gpus, {hardest: 1}).slots, suits_all


def _limit_reached(gpus: Collection[GpuInfo], wanted: Wanted) -> str | None:
    """The hardware's rule that keeps a profile out of placements which are clear."""
    for profile, count in wanted.items():
        tallies = list(map(clear_placements(profile), gpus))
        if flaws := [flaw for _, flaws in tallies for flaw in flaws]:
            usable = sum(usable for usable, _ in tallies)
            if usable < count <= usable + len(flaws):
                return flaws[0]
    return None


@lru_cache(maxsize=64)
def clear_placements(profile: str) -> Callable[[GpuInfo], tuple[int, list[str]]]:
    return Memo(partial(_tally_clear, profile)).__getitem__


def _tally_clear(profile: str, info: GpuInfo) -> tuple[int, list[str]]:
    """How many clear placements can be used together, and why each of the others cannot."""
    grid, layout, flaws = info.rules.grid, info.taken, []
    for place in info.rules.placements.get(profile, ()):
        if not grid.masks[place] & info.occupied:
            if flaw := grid.flaw(layout | {place}):
                flaws.append(flaw)
            else:
                layout |= {place}
    return len(layout - info.taken), flaws
