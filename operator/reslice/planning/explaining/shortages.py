"""Why one node has no whole GPU or share for a request, or why a GPU's mode is in the way."""

from collections.abc import Collection
from functools import partial

from reslice.model.layouts import WHOLE, Slice, in_order
from reslice.model.pods import Pod
from reslice.model.policies import MigMode
from reslice.model.profiles import is_slice, resource_of
from reslice.model.reasons import Reason
from reslice.model.text import counted, listed, time_of_day
from reslice.planning.explaining.findings import (
    Finding,
    Room,
    Wanted,
    Words,
    held_for_another,
    lack_of_profile,
    lack_of_room,
    out_of_use,
    plain_finding,
)
from reslice.planning.gpus.spaces import NO_JAMS, GpuInfo, Gpus, Lock, space
from reslice.planning.nodes.ownership import UNMANAGED
from reslice.planning.nodes.sites import Site
from reslice.planning.placing.board import Request
from reslice.planning.placing.choices import Choice, choice_on
from reslice.planning.sharing.grants import SharedDevice, suitable_gpus

_PASSING = (Lock.SETTLING, Lock.FAILED)
_ALL_LOCKS = (*_PASSING, Lock.POLICY, Lock.REBOOT)


def lack_of_kind(site: Site, wanted: Wanted) -> Finding | None:
    """What rules a node out whatever the pod's constraints are."""
    survey, unshared = site.survey, [kind for kind in wanted if kind not in site.pool.kinds]
    for kind in unshared if survey.node.status.gpus else ():
        if kind != WHOLE.profile and not is_slice(kind):
            refusals = sorted(survey.allotment.refusals.items())
            why = "".join(f"; SharingPolicy {name} is refused: {r.message}" for name, r in refusals)
            remedy = "select its GPUs in the SharingPolicy, whose status tells what it covers"
            return plain_finding(Reason.NOT_SHARED, f"shares no device as {kind}{why}", remedy)
    slices = {kind: wanted[kind] for kind in unshared if is_slice(kind)}
    if slices and survey.policy is UNMANAGED:
        text = "is selected by no PartitionPolicy"
        return plain_finding(Reason.NO_MANAGED_NODE, text, "select it in one")
    return lack_of_profile(site, slices) if slices else None


def shortage(room: Room, request: Request) -> Finding:
    site, wanted = room.site, dict(request)
    if site.survey.outage:
        return lack_of_room(room, request)
    if site.pool.when_idle and (found := _only_in_shares(site, wanted)):
        return found
    if all(is_slice(kind) and kind not in site.pool.kinds for kind in wanted):
        passing = _mode_in_the_way(site, wanted, site.spaces, _PASSING)
        return passing or lack_of_room(room, request)
    if room.holds and (choice := choice_on(site, wanted, room.open)):
        return held_for_another(site, choice.fit.slices)
    if found := _mode_in_the_way(site, wanted, site.spaces, _ALL_LOCKS):
        return found
    emptied = _unlocked(site, {i: _emptied(gpu) for i, gpu in site.spaces.items()}, _PASSING)
    if not _fits_if(site, wanted, emptied):
        return _never(site, wanted, emptied)
    kind = next((k for k in wanted if not choice_on(site, {k: wanted[k]}, site.spaces)), None)
    if kind in site.pool.kinds:
        return _no_shares(site, kind, wanted[kind])
    if kind is not None and is_slice(kind):
        return lack_of_room(room, ((kind, wanted[kind]),))
    return _no_gpus(site, wanted)


def _only_in_shares(site: Site, wanted: Wanted) -> Finding | None:
    """The pod asks for devices under their own name, which a SharingPolicy has replaced."""
    for kind in wanted:
        renamed = {
            index: fresh[kind].kind
            for index, fresh in site.pool.when_idle.items()
            if kind in fresh and fresh[kind].kind != kind
        }
        if not renamed:
            continue
        rest = site.spaces.keys() - renamed.keys()
        is_all = kind not in site.pool.kinds and not rest
        unshared = {index: gpu.unshared for index, gpu in site.spaces.items()}
        if is_all or choice_on(site, wanted, unshared):
            names = listed(sorted(set(map(resource_of, renamed.values()))))
            what = "the whole of" if kind == WHOLE.profile else f"each {kind} on"
            gpus = counted(len(site.survey.node.status.gpus), "GPU")
            text = f"offers {what} {len(renamed)} of {gpus} only as {names}"
            remedy = f"ask for {names}, or narrow the SharingPolicy"
            return plain_finding(Reason.SHARED, text, remedy)
    return None


def _emptied(gpu: GpuInfo) -> GpuInfo:
    idle = gpu.layout if WHOLE in gpu.layout or not gpu.carvable else frozenset()
    return space(gpu.rules, frozenset(), idle, gpu.carvable, False, 0, NO_JAMS, gpu.traits)


def could_ever_hold(site: Site, pod: Pod) -> bool:
    """If all other pods ended."""
    node, devices = site.survey.node, set(map(resource_of, pod.slices))
    others = {name: amount for name, amount in pod.requests.items() if name not in devices}
    if any(node.allocatable.get(name, 0) < amount for name, amount in others.items()):
        return False
    emptied = _unlocked(site, {i: _emptied(gpu) for i, gpu in site.spaces.items()}, _PASSING)
    return (
        _fits_if(site, pod.slices, suitable_gpus(pod.memory_request, node, site.pool, emptied))
        is not None
    )


def _fits_if(site: Site, wanted: Wanted, emptied: Gpus) -> Choice | None:
    vacant = Site(site.position, site.survey)
    vacant.debt, vacant.pool = {}, site.pool.emptied()
    return choice_on(vacant, wanted, emptied)


def _unlocked(site: Site, spaces: Gpus, locks: Collection[Lock]) -> Gpus:
    has_mig = {gpu.index for gpu in site.survey.node.status.gpus if gpu.grid is not None}
    return {
        index: gpu.unlocked if index in has_mig and gpu.traits.lock in locks else gpu
        for index, gpu in spaces.items()
    }


def _mode_in_the_way(
    site: Site, wanted: Wanted, spaces: Gpus, locks: tuple[Lock, ...], if_empty: bool = False
) -> Finding | None:
    """Lifts one more lock at a time, the soonest to pass first."""
    present = {gpu.traits.lock for gpu in spaces.values()}
    for at, lock in enumerate(locks):
        if lock not in present:
            continue
        lifted = _unlocked(site, spaces, locks[: at + 1])
        choice = _fits_if(site, wanted, lifted) if if_empty else choice_on(site, wanted, lifted)
        for index, instance in choice.fit.slices if choice else ():
            gpu = spaces[index]
            if gpu.traits.lock == lock and (instance == WHOLE) != (WHOLE in gpu.layout):
                return _locked(site, index, lock)
    return None


def _locked(site: Site, index: int, lock: Lock) -> Finding:
    survey = site.survey
    is_off = WHOLE in site.spaces[index].layout
    mode, other = ("off", "on") if is_off else ("on", "off")
    alike = sum((WHOLE in gpu.layout) == is_off for gpu in site.spaces.values())
    text = f"has MIG {mode} on {alike} of {counted(len(survey.node.status.gpus), 'GPU')}"
    if lock == Lock.SETTLING:
        rest = survey.rests.get(index)
        until = time_of_day(rest.until) if rest else "that is done"
        text += f". GPU {index} has just been switched, and keeps its mode until {until}"
        return plain_finding(Reason.MODE_SETTLING, text, "wait")
    if lock == Lock.FAILED:
        cause = survey.failed_switches.get(index) or survey.gpu_problems[index]
        text += f", and cannot switch GPU {index}: {cause}"
        return plain_finding(Reason.SWITCH_FAILED, text, "stop what is attached to it, or reset it")
    if index in survey.needing_reboot:
        remedy = f"turn MIG {other} by hand, and reboot the node"
        text += f", and turning it {other} on GPU {index} would need a reboot"
        return plain_finding(Reason.NEEDS_REBOOT, text, remedy)
    policy = survey.policy
    if policy is UNMANAGED:
        remedy = "select the node in a PartitionPolicy with migMode: Auto"
    elif not policy.spec.covers(index):
        remedy = f"cover GPU {index} in policy {policy.name}, with migMode: Auto"
    elif policy.spec.mig_mode == MigMode.AUTO:
        remedy = f"correct the geometry table; see policy {policy.name}"
    else:
        remedy = f"set migMode: Auto in policy {policy.name}, which has {policy.spec.mig_mode}"
    return plain_finding(Reason.MIG_OFF if is_off else Reason.MIG_ON, f"{text}; {remedy}", remedy)


def _never(site: Site, wanted: Wanted, emptied: Gpus) -> Finding:
    """The end of other pods would not help."""
    if found := _mode_in_the_way(site, wanted, emptied, _ALL_LOCKS, if_empty=True):
        return found
    survey = site.survey
    if survey.lost_gpus:
        return plain_finding(Reason.NODE_UNAVAILABLE, out_of_use(site), "mend that GPU")
    if survey.policy is UNMANAGED and any(WHOLE not in gpu.layout for gpu in emptied.values()):
        text = "has no such slices, and no PartitionPolicy selects it to carve them"
        return plain_finding(Reason.NO_MANAGED_NODE, text, "select it in one")
    emptied = _unlocked(site, emptied, _ALL_LOCKS)
    kind = next((k for k in wanted if not _fits_if(site, {k: wanted[k]}, emptied)), "")
    limit = f"it has {counted(len(survey.node.status.gpus), 'GPU')}"
    if stocks := site.pool.devices_of(kind):
        if any(stock.by_memory for stock in stocks):
            limit = f"a device has at most {counted(max(s.total for s in stocks), 'share')}"
            if not any(stock.may_split for stock in stocks):
                limit += ", and more must be a whole multiple of that, on as many devices"
        else:
            most = 0
            while _fits_if(site, {kind: most + 1}, emptied):
                most += 1
            limit = f"each replica needs a device of its own, and it has at most {most}"
    text = f"could not hold that even if empty: {limit}"
    return plain_finding(Reason.TOO_LARGE, text, "ask for less")


def _no_gpus(site: Site, wanted: Wanted) -> Finding:
    whole = WHOLE.profile
    suited = {
        index: gpu
        for index, gpu in _unlocked(site, site.spaces, _PASSING).items()
        if _emptied(gpu).options[whole]
    }
    busy = sorted(len(gpu.taken) for gpu in suited.values() if gpu.taken)
    free, needed = len(suited) - len(busy), site.with_spares(wanted).get(whole, 0)
    most = max(busy[: max(needed - free, 1)], default=0)
    blockers = tuple(
        Slice(index, instance)
        for index, gpu in suited.items()
        if len(gpu.taken) <= most
        for instance in in_order(gpu.taken)
    )
    text = f"has {free} of {counted(len(suited), 'GPU')} free, and the pod needs "
    text += f"{wanted.get(whole, 0)}{' beside the rest' * (len(wanted) > 1)}{_debt(site, whole)}"
    words = Words(text, "end or move what uses one", _aside(site), blockers)
    return Finding(Reason.FULL, lambda: words, max(needed - free, 1))


def _no_shares(site: Site, kind: str, count: int) -> Finding:
    stocks = {
        place: stock
        for index, gpu in site.spaces.items()
        for place in map(partial(Slice, index), in_order(gpu.layout))
        if (stock := site.pool.device(place)).kind == kind
        and (place in site.pool.in_use or place.instance in gpu.idle)
    }
    for index, gpu in site.spaces.items():
        unshared = (i for i in in_order(gpu.taken) if i.profile == kind not in gpu.traits.shared)
        stocks |= {Slice(index, instance): SharedDevice(kind, 0, 1) for instance in unshared}
    others = _in_other_use(site, kind, stocks)
    free = [stock.free for stock in stocks.values() if stock.free]
    total = counted(sum(stock.total for stock in stocks.values()), "share")
    has = "no such share yet" if others and not stocks else f"{sum(free)} of {total} free"
    text = f"has {has}, and the pod needs {count}{_debt(site, kind)}"
    is_scattered = sum(free) >= count + site.debt.get(kind, 0)
    if is_scattered and any(stock.by_memory for stock in stocks.values()):
        text += f", but no one device has more than {max(free)}"
    elif is_scattered:
        text += f", each on a device of its own, but they are on {counted(len(free), 'device')}"
    sources = [(gpu, p) for i, gpu in site.spaces.items() for p in site.pool.profiles_for(i, kind)]
    if any(gpu.carvable and p in gpu.rules.placements for gpu, p in sources):
        text += ". It has no room to carve more"
    if others:
        busy = counted(len({place.gpu for place in others}), "GPU")
        text += f". Pods that asked for something else use {busy} that could offer them"
    blockers = (*(place for place, stock in stocks.items() if stock.free < stock.total), *others)
    remedy = "end the pods in the way" if others else "end pods that hold shares"
    words = Words(text, f"{remedy}, or share more", _aside(site), blockers)
    reason = Reason.FRAGMENTED if is_scattered else Reason.FULL
    return Finding(reason, lambda: words, max(count - sum(free), 0))


def _in_other_use(site: Site, kind: str, stocks: Collection[Slice]) -> tuple[Slice, ...]:
    """What keeps GPUs that a policy shares whole from offering their shares."""
    return tuple(
        place
        for index, gpu in site.spaces.items()
        if WHOLE.profile in site.pool.profiles_for(index, kind)
        for place in map(partial(Slice, index), in_order(gpu.taken))
        if place not in stocks
    )


def _debt(site: Site, kind: str) -> str:
    debt = site.debt.get(kind)
    return f", after {debt} that the scheduler counts against bound pods" if debt else ""


def _aside(site: Site) -> str:
    survey = site.survey
    is_short = survey.faults or survey.lost_gpus
    return f"It also {out_of_use(site)}" if is_short else ""
