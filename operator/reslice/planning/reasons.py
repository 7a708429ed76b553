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
        cause = f"{policies} exist, but none selects a GPU node" if policies else "0 exist"
        message = f"Nothing carves {request_text(pod)} without a PartitionPolicy: {cause}."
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
        gpus = counted(len(covered), "GPU")
        text = f"could not hold that even if empty: policy {site.policy.name} covers {gpus} there"
        return _Verdict(Reason.TOO_LARGE, text)
    if not fit(_emptied(covered), wanted):
        return _Verdict(Reason.GEOMETRY_FORBIDS, f"could hold that, but {_NO_GEOMETRY} allows it")
    if found := fit(_without_table(site.spaces), wanted):
        gpu = found.slices[0].gpu
        beside = next(in_order(space.taken) for space in site.spaces if space.gpu == gpu)
        text = f"has room on GPU {gpu}, but {_NO_GEOMETRY} allows it beside {listed(beside)}"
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
    text = (
        f"has {counted(have.slots, 'slot')} with {counted(have.compute, 'compute slice')} free, "
        f"and {need.slots} with {need.compute} are needed"
    )
    if scattered:
        text += ", but no placement is clear"
    blockers = _fewest_blockers(spaces, pod.slices)
    if blockers:
        text += f". In the way: {listed(_with_holder(piece, site, pod) for piece in blockers)}"
    if site.switched_off:
        text += f". It also {_mig_off(site).text}"
    return _Verdict(Reason.FRAGMENTED if scattered else Reason.FULL, text, len(blockers))


def _fewest_blockers(spaces: Spaces, wanted: Mapping[str, int]) -> list[Slice]:
    """The fewest instances that keep out the slice which is hardest to place."""

    def in_the_way(profile: str) -> list[Slice]:
        choices = (
            [Slice(space.gpu, i) for i in in_order(space.rules.grid.in_way(place, space.taken))]
            for space in spaces
            for place in space.rules.grid.placements(profile)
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
