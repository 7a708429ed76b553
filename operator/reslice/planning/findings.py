"""Why one node has no place for a request. Cheap to judge; put into words only on demand."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

from reslice.model.layouts import Slice, in_order
from reslice.model.names import GEOMETRY_CONFIGMAP
from reslice.model.policies import MigMode
from reslice.model.text import counted, listed
from reslice.planning.fitting import fit, has_capacity, needed, taking, unclaimed
from reslice.planning.rules import Rules
from reslice.planning.sites import Site
from reslice.planning.snapshot import Reason
from reslice.planning.spaces import Space, Spaces, empty_space

_NO_GEOMETRY = f"no geometry in ConfigMap {GEOMETRY_CONFIGMAP}"
_ALLOW_IT = f"allow such a geometry in ConfigMap {GEOMETRY_CONFIGMAP}"

Wanted = Mapping[str, int]


class Words(NamedTuple):
    text: str
    """Follows the node's name."""
    remedy: str
    afterword: str = ""
    """Follows the list of blockers."""


class Finding(NamedTuple):
    reason: Reason
    words: Callable[[], Words]
    blockers: tuple[Slice, ...] = ()


def lack_of_profile(site: Site, wanted: Wanted) -> Finding | None:
    """What rules a node out whatever the pod's constraints are."""
    gpus, profiles = site.survey.node.status.gpus, site.survey.profiles
    if not gpus or profiles.issuperset(wanted):
        return None
    unlisted = not profiles and any(gpu.grid for gpu in gpus)

    def words() -> Words:
        models = listed(sorted({gpu.model for gpu in gpus}))
        if unlisted:
            return Words(f"has MIG off, so {models} lists no profiles", _turn_mig_on(site))
        if not profiles:
            return Words(f"has {len(gpus)} x {models}, without MIG support", "use another node")
        text = f"has no GPU with the profile {min(set(wanted) - profiles)}"
        return Words(text, f"ask for one of {listed(sorted(profiles), 24)}")

    return Finding(Reason.MIG_OFF if unlisted else Reason.UNKNOWN_PROFILE, words)


def lack_of_room(site: Site, wanted: Wanted) -> Finding:
    """Lift one obstacle at a time, and blame the first without which the pod fits."""
    survey, name = site.survey, site.survey.policy.name
    if survey.outage:
        return _plain(Reason.NODE_UNAVAILABLE, f"is unavailable: {survey.outage}", "mend the node")
    if not survey.has_table:
        text = f"is left as it is until ConfigMap {GEOMETRY_CONFIGMAP} is valid; see policy {name}"
        return _plain(Reason.GEOMETRY_INVALID, text, f"correct ConfigMap {GEOMETRY_CONFIGMAP}")
    covered = {gpu: space for gpu, space in site.spaces.items() if space.carvable}
    kinds, request = tuple([space.rules for space in covered.values()]), tuple(wanted.items())
    if not _fits_if_empty(kinds, request, under_table=False):
        return _too_small(site, kinds, request)
    if not _fits_if_empty(kinds, request, under_table=True):
        text = f"could hold that, but {_NO_GEOMETRY} allows it"
        return _plain(Reason.GEOMETRY_FORBIDS, text, _ALLOW_IT)
    spaces = site.spaces
    if site.reservations:
        spaces = {gpu: space.but(closed=0) for gpu, space in spaces.items()}
        if spaces != site.spaces and (found := fit(spaces, wanted)):
            return _held(site, found.slices)
    if any(rules is not rules.without_table for rules in kinds):
        unrestricted = {gpu: s.but(rules=s.rules.without_table) for gpu, s in spaces.items()}
        if found := fit(unrestricted, wanted):
            return _forbidden_beside(spaces, taking(unrestricted, found.slices))
        covered = {gpu: unrestricted[gpu] for gpu in covered}
    return _no_room(site, covered, wanted)


def _plain(reason: Reason, text: str, remedy: str) -> Finding:
    return Finding(reason, lambda: Words(text, remedy))


@lru_cache(maxsize=1 << 12)
def _fits_if_empty(
    kinds: tuple[Rules, ...], request: tuple[tuple[str, int], ...], under_table: bool
) -> bool:
    spaces = (empty_space(rules if under_table else rules.without_table) for rules in kinds)
    return fit(dict(enumerate(spaces)), dict(request)) is not None


def _too_small(
    site: Site, kinds: tuple[Rules, ...], request: tuple[tuple[str, int], ...]
) -> Finding:
    survey = site.survey
    kinds += tuple(space.rules for space in survey.switched_off.values())
    if _fits_if_empty(kinds, request, under_table=False):
        return _plain(Reason.MIG_OFF, _mig_off(site), _turn_mig_on(site))
    if survey.problems:
        return _plain(Reason.NODE_UNAVAILABLE, f"cannot use {survey.problems[0]}", "mend that GPU")
    covers = f"policy {survey.policy.name} covers {counted(len(kinds), 'GPU')} there"
    text = f"could not hold that even if empty: {covers}"
    return _plain(Reason.TOO_LARGE, text, "ask for fewer slices, or cover more GPUs")


def _mig_off(site: Site) -> str:
    off, gpus = len(site.survey.switched_off), len(site.survey.node.status.gpus)
    return f"has MIG off on {off} of {counted(gpus, 'GPU')}; {_turn_mig_on(site)}"


def _turn_mig_on(site: Site) -> str:
    survey = site.survey
    for gpu in survey.switched_off:
        if gpu in survey.gpu_problems:
            return survey.gpu_problems[gpu]
    if survey.policy.spec.mig_mode == MigMode.KEEP:
        return f"set migMode: Enable in policy {survey.policy.name}"
    return "it is turned on once a GPU is idle"


def _held(site: Site, slices: tuple[Slice, ...]) -> Finding:
    gpu = max(slices, key=lambda piece: bool(site.spaces[piece.gpu].closed)).gpu
    slots = counted(site.spaces[gpu].closed.bit_count(), "slot")
    text = f"has room on GPU {gpu}, but {slots} there are held for a pod that has been overtaken"
    remedy = "wait until that pod has its slices or the hold expires, or raise the priority"
    return _plain(Reason.HELD_FOR_ANOTHER_POD, text, remedy)


def _forbidden_beside(before: Spaces, after: Spaces) -> Finding:
    def is_innocent(gpu: int) -> bool:
        return before[gpu].taken == after[gpu].taken or before[gpu].rules.allows(after[gpu].taken)

    gpu = min(before, key=is_innocent)
    beside = listed(in_order(before[gpu].taken))
    text = f"has room on GPU {gpu}, but {_NO_GEOMETRY} allows it beside {beside}"
    return _plain(Reason.GEOMETRY_FORBIDS, text.removesuffix(" beside "), _ALLOW_IT)


def _no_room(site: Site, covered: Spaces, wanted: Wanted) -> Finding:
    """Fragmented if enough is free in all, or if most of some placement is. Otherwise full."""
    useful = [s for s in covered.values() if not s.rules.placements.keys().isdisjoint(wanted)]
    scattered = has_capacity(useful, wanted)
    limit = _limit_reached(useful, wanted) if scattered else None
    blockers, mostly_free = _fewest_blockers(covered, wanted)

    def words() -> Words:
        need, have = needed(useful, wanted), unclaimed(useful)
        text = (
            f"has {counted(have.slots, 'slot')} and {counted(have.compute, 'compute slice')} free, "
            f"and the pod needs {need.slots} and {need.compute}"
        )
        if scattered:
            text += f", but {limit}" if limit else ", but not in that shape"
        remedy = f"end or move what uses {listed(blockers)}" if blockers else "end other pods there"
        return Words(text, remedy, f"It also {_mig_off(site)}" if site.survey.switched_off else "")

    fragmented = (scattered or mostly_free) and not limit
    return Finding(Reason.FRAGMENTED if fragmented else Reason.FULL, words, blockers)


def _limit_reached(spaces: list[Space], wanted: Wanted) -> str | None:
    """The hardware's rule that keeps a profile out of placements which are clear."""
    for profile, count in sorted(wanted.items()):
        room, flaws = 0, []
        for space in spaces:
            grid, layout = space.rules.grid, space.taken
            for place in space.rules.placements.get(profile, ()):
                if grid.masks[place] & space.occupied:
                    continue
                if flaw := grid.flaw(layout | {place}):
                    flaws.append(flaw)
                else:
                    room, layout = room + 1, layout | {place}
        if room < count <= room + len(flaws):
            return flaws[0]
    return None


def _fewest_blockers(spaces: Spaces, wanted: Wanted) -> tuple[tuple[Slice, ...], bool]:
    """The fewest instances that keep out the slice which is hardest to place.

    Also whether they fill less than half of its placement.
    """
    hardest: tuple[int, int, int, str] = 0, 0, 0, ""
    for profile in wanted:
        choices = [(*space.obstruction[profile], gpu, profile) for gpu, space in spaces.items()]
        hardest = max(hardest, min(choices))
    count, slots, gpu, profile = hardest
    if not count:
        return (), False
    blockers = in_order(spaces[gpu].clearings[profile][0].blockers)
    mostly_free = 2 * slots < spaces[gpu].rules.grid.by_name[profile].size
    return tuple(Slice(gpu, instance) for instance in blockers), mostly_free
