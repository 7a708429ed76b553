"""Why a pod waits, in words and numbers."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reslice.model.layouts import Slice, in_order
from reslice.model.names import GEOMETRY_CONFIGMAP
from reslice.model.pods import Pod
from reslice.model.policies import MigMode
from reslice.model.profiles import resource_of
from reslice.model.text import counted, listed
from reslice.planning.filters import objection
from reslice.planning.fitting import Spaces, fit, has_capacity, needed, unclaimed
from reslice.planning.rules import rules_for
from reslice.planning.sites import Site
from reslice.planning.snapshot import Reason, Waiting

_NO_GEOMETRY = f"no geometry in ConfigMap {GEOMETRY_CONFIGMAP}"
_NEAREST_FIRST = {
    Reason.FRAGMENTED: "fragmented",
    Reason.FULL: "full",
    Reason.GEOMETRY_FORBIDS: "forbidden by the table",
    Reason.GEOMETRY_INVALID: "without a valid table",
    Reason.MIG_OFF: "with MIG off",
    Reason.NODE_UNAVAILABLE: "unavailable",
    Reason.NODE_FILTERED: "ruled out by the pod's constraints",
    Reason.TOO_LARGE: "too small",
    Reason.UNKNOWN_PROFILE: "without the profile",
}


class _Verdict(NamedTuple):
    reason: Reason
    text: str
    """A sentence that follows the node's name."""
    blockers: int = 0


def request_text(pod: Pod) -> str:
    return listed(p if n == 1 else f"{n} x {p}" for p, n in sorted(pod.slices.items()))


def explain(pod: Pod, sites: Sequence[Site], policies: int) -> Waiting:
    """Tell of the node that comes nearest to serving the pod, and count the others."""
    if not sites:
        cause = "no PartitionPolicy selects a GPU node" if policies else "no PartitionPolicy exists"
        message = f"Nothing carves {request_text(pod)}: {cause}."
        return Waiting(pod, Reason.NO_MANAGED_NODE, message)
    order = list(_NEAREST_FIRST)
    verdicts = [(_verdict(pod, site), site) for site in sites]
    nearest, site = min(verdicts, key=lambda v: (order.index(v[0].reason), v[0].blockers))
    offered = {profile for site in sites for profile in site.profiles}
    unknown = sorted(set(pod.slices) - offered)
    if unknown and offered:
        return Waiting(pod, Reason.UNKNOWN_PROFILE, _unknown_profile(unknown[0], offered, sites))
    message = f"No place for {request_text(pod)}. Node {site.node.name} {nearest.text}."
    if len(sites) > 1:
        tally = Counter(verdict.reason for verdict, _ in verdicts)
        parts = (f"{tally[r]} {words}" for r, words in _NEAREST_FIRST.items() if tally[r])
        message += f" Of {len(sites)} managed nodes: {', '.join(parts)}."
    return Waiting(pod, nearest.reason, message)


def _unknown_profile(profile: str, offered: set[str], sites: Sequence[Site]) -> str:
    message = f"No GPU on {counted(len(sites), 'managed node')} has the profile {profile}."
    for nearest in difflib.get_close_matches(profile, sorted(offered), n=1, cutoff=0.5):
        message += f" Did you mean {resource_of(nearest)}?"
    message += f" On offer: {listed(sorted(offered), 24)}."
    if unavailable := [site for site in sites if site.outage]:
        first = unavailable[0]
        count = counted(len(unavailable), "node")
        message += f" {count} unavailable, such as {first.node.name}: {first.outage}."
    return message


def _verdict(pod: Pod, site: Site) -> _Verdict:
    gpus = site.node.status.gpus
    if gpus and not site.profiles:
        models = listed(sorted({gpu.model for gpu in gpus}))
        if any(gpu.grid for gpu in gpus):
            return _Verdict(Reason.MIG_OFF, f"has MIG off, so {models} lists no profiles")
        return _Verdict(Reason.UNKNOWN_PROFILE, f"has {len(gpus)} x {models}, without MIG support")
    if gpus and (missing := sorted(set(pod.slices) - site.profiles)):
        return _Verdict(Reason.UNKNOWN_PROFILE, f"has no GPU with the profile {missing[0]}")
    if text := objection(pod, site.node, site.spare):
        return _Verdict(Reason.NODE_FILTERED, text)
    if site.outage:
        return _Verdict(Reason.NODE_UNAVAILABLE, f"is unavailable: {site.outage}")
    return _room_verdict(pod, site)


def _room_verdict(pod: Pod, site: Site) -> _Verdict:
    """Lift one obstacle at a time, and blame the first without which the pod fits."""
    wanted = pod.slices
    covered = tuple(space for space in site.spaces if site.policy.spec.covers(space.gpu))
    if site.table is None:
        text = f"is left as it is until ConfigMap {GEOMETRY_CONFIGMAP} is valid"
        return _Verdict(Reason.GEOMETRY_INVALID, f"{text}; see policy {site.policy.name}")
    if not fit(_emptied(_without_table(covered)), wanted):
        if fit(_emptied(_without_table(covered + site.switched_off)), wanted):
            return _mig_off(site)
        if problems := site.problems():
            return _Verdict(Reason.NODE_UNAVAILABLE, f"cannot use {problems[0]}")
        gpus = counted(len(covered + site.switched_off), "GPU")
        text = f"could not hold that even if empty: policy {site.policy.name} covers {gpus} there"
        return _Verdict(Reason.TOO_LARGE, text)
    if not fit(_emptied(covered), wanted):
        return _Verdict(Reason.GEOMETRY_FORBIDS, f"could hold that, but {_NO_GEOMETRY} allows it")
    if found := fit(_without_table(site.spaces), wanted):
        filled = [(a, b.taken) for a, b in zip(site.spaces, found.spaces, strict=True)]
        space, _ = min(filled, key=lambda f: f[0].taken == f[1] or f[0].rules.allows(f[1]))
        beside = listed(in_order(space.taken))
        text = f"has room on GPU {space.gpu}, but {_NO_GEOMETRY} allows it beside {beside}"
        return _Verdict(Reason.GEOMETRY_FORBIDS, text.removesuffix(" beside "))
    return _no_room(pod, site, covered)


def _mig_off(site: Site) -> _Verdict:
    indices = [space.gpu for space in site.switched_off]
    errors = [site.gpu_problems[gpu] for gpu in indices if gpu in site.gpu_problems]
    if errors:
        remedy = errors[0]
    elif site.policy.spec.mig_mode == MigMode.KEEP:
        remedy = f"set migMode: Enable in policy {site.policy.name}"
    else:
        remedy = "it is turned on once a GPU is idle"
    gpus = f"{len(indices)} of {counted(len(site.node.status.gpus), 'GPU')}"
    return _Verdict(Reason.MIG_OFF, f"has MIG off on {gpus}; {remedy}")


def _no_room(pod: Pod, site: Site, covered: Spaces) -> _Verdict:
    spaces = tuple(s for s in covered if any(p in s.rules.grid.by_name for p in pod.slices))
    need, have = needed(spaces, pod.slices), unclaimed(spaces)
    scattered = has_capacity(spaces, pod.slices)
    limit = _limit_reached(spaces, pod.slices)
    text = (
        f"has {counted(have.slots, 'slot')} and {counted(have.compute, 'compute slice')} free, "
        f"and the pod needs {need.slots} and {need.compute}"
    )
    if scattered:
        text += f", but {limit}" if limit else ", but not in that shape"
    blockers = _fewest_blockers(spaces, pod.slices)
    if blockers:
        text += f". In the way: {listed(_with_holder(piece, site, pod) for piece in blockers)}"
    if site.switched_off:
        text += f". It also {_mig_off(site).text}"
    reason = Reason.FRAGMENTED if scattered and not limit else Reason.FULL
    return _Verdict(reason, text, len(blockers))


def _limit_reached(spaces: Spaces, wanted: Mapping[str, int]) -> str | None:
    """The hardware's rule that keeps a profile out of placements which are clear."""
    for profile, count in sorted(wanted.items()):
        room, flaws = 0, []
        for space in spaces:
            grid, layout = space.rules.grid, space.taken
            for place in (p for p in grid.placements(profile) if not grid.in_way(p, space.taken)):
                if flaw := grid.flaw(layout | {place}):
                    flaws.append(flaw)
                else:
                    room, layout = room + 1, layout | {place}
        if room < count <= room + len(flaws):
            return flaws[0]
    return None


def _fewest_blockers(spaces: Spaces, wanted: Mapping[str, int]) -> list[Slice]:
    """The fewest instances that keep out the slice which is hardest to place."""

    def in_the_way(profile: str) -> list[Slice]:
        choices = (
            [Slice(space.gpu, instance) for instance in in_order(victims)]
            for space in _without_table(spaces)
            for victims in space.rules.clearings(space.taken, profile)
        )
        return min(choices, key=len, default=[])

    return max(map(in_the_way, sorted(wanted)), key=len)


def _with_holder(piece: Slice, site: Site, reader: Pod) -> str:
    """Events are read within a namespace, so they name no pod of another."""
    reserved = {s: r.pod for r in site.reservations for s in r.slices}
    holder = (reserved | dict(site.holders())).get(piece, "")
    namespace, _, name = holder.partition("/")
    if namespace == reader.namespace:
        return f"{piece} (pod {name})"
    return f"{piece} (a pod of another namespace)" if holder else str(piece)


def _without_table(spaces: Spaces) -> Spaces:
    return tuple(space._replace(rules=rules_for(space.rules.grid, None)) for space in spaces)


def _emptied(spaces: Spaces) -> Spaces:
    return tuple(space._replace(taken=frozenset(), idle=frozenset()) for space in spaces)
