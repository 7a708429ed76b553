"""Why one node has no whole GPU or share for a request, or why a GPU's mode is in the way."""

from collections.abc import Collection
from functools import partial

from reslice.model.layouts import WHOLE, Slice, in_order
from reslice.model.placer import SharedDevice
from reslice.model.policies import MigMode
from reslice.model.profiles import is_slice, resource_of
from reslice.model.reasons import Reason
from reslice.model.text import counted, listed, time_of_day
from reslice.planning.demand import Demand, demand_for
from reslice.planning.explain.slices import (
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
from reslice.planning.gpus.gpuinfo import Lock
from reslice.planning.nodes.choices import PASSING_LOCKS, choice_on, emptied, emptied_gpu, unlocked
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.ownership import UNMANAGED
from reslice.planning.sharing.grants import devices_on_offer

_ALL_LOCKS = (*PASSING_LOCKS, Lock.POLICY, Lock.REBOOT)


def lack_of_kind(node: NodeInfo, wanted: Wanted) -> Finding | None:
    """What rules a node out whatever the pod's constraints are."""
    observed, unshared = node.observed, [kind for kind in wanted if kind not in node.pool.kinds]
    for kind in unshared if observed.node.status.gpus else ():
        if kind != WHOLE.profile and not is_slice(kind):
            refusals = sorted(observed.sharing.refusals.items())
            why = "".join(f"; SharingPolicy {name} is refused: {r.message}" for name, r in refusals)
            remedy = "select its GPUs in the SharingPolicy, whose status tells what it covers"
            return plain_finding(Reason.NOT_SHARED, f"shares no device as {kind}{why}", remedy)
    slices = {kind: wanted[kind] for kind in unshared if is_slice(kind)}
    if slices and observed.policy is UNMANAGED:
        text = "is selected by no PartitionPolicy"
        return plain_finding(Reason.NO_MANAGED_NODE, text, "select it in one")
    return lack_of_profile(node, slices) if slices else None


def shortage(room: Room, demand: Demand) -> Finding:
    node, wanted = room.node, demand.wanted
    if node.observed.outage:
        return lack_of_room(room, demand)
    if node.pool.when_idle and (found := _only_in_shares(node, wanted)):
        return found
    if all(is_slice(kind) and kind not in node.pool.kinds for kind in wanted):
        return _mode_in_the_way(node, wanted, PASSING_LOCKS) or lack_of_room(room, demand)
    if room.holds and (choice := choice_on(room.without_holds, wanted)):
        return held_for_another(node, choice.slices)
    if found := _mode_in_the_way(node, wanted, _ALL_LOCKS):
        return found
    if not choice_on(empty := emptied(node), wanted):
        return _never(node, empty, wanted)
    kind = next((k for k in wanted if not choice_on(node, {k: wanted[k]})), None)
    if kind in node.pool.kinds:
        return _no_shares(node, kind, wanted[kind])
    if kind is not None and is_slice(kind):
        return lack_of_room(room, demand_for({kind: wanted[kind]}))
    return _no_gpus(node, wanted)


def _only_in_shares(node: NodeInfo, wanted: Wanted) -> Finding | None:
    """The pod asks for devices under their own name, which a SharingPolicy has replaced."""
    for kind in wanted:
        renamed = {
            index: devices[kind].kind
            for index, devices in node.pool.when_idle.items()
            if kind in devices and devices[kind].kind != kind
        }
        if not renamed:
            continue
        rest = node.gpus.keys() - renamed.keys()
        is_all = kind not in node.pool.kinds and not rest
        unshared = {index: gpu.unshared for index, gpu in node.gpus.items()}
        if is_all or choice_on(node._replace(gpus=unshared), wanted):
            names = listed(sorted(set(map(resource_of, renamed.values()))))
            what = "the whole of" if kind == WHOLE.profile else f"each {kind} on"
            gpus = counted(len(node.observed.node.status.gpus), "GPU")
            text = f"offers {what} {len(renamed)} of {gpus} only as {names}"
            remedy = f"ask for {names}, or narrow the SharingPolicy"
            return plain_finding(Reason.SHARED, text, remedy)
    return None


def _mode_in_the_way(
    node: NodeInfo, wanted: Wanted, locks: tuple[Lock, ...], empty: NodeInfo | None = None
) -> Finding | None:
    """Lifts one more lock at a time, the soonest to pass first. `empty` is the node if emptied."""
    tried = empty or node
    present = {gpu.traits.lock for gpu in tried.gpus.values()}
    for at, lock in enumerate(locks):
        if lock not in present:
            continue
        choice = choice_on(unlocked(tried, locks[: at + 1]), wanted)
        for index, instance in choice.slices if choice else ():
            gpu = tried.gpus[index]
            if gpu.traits.lock == lock and (instance == WHOLE) != (WHOLE in gpu.layout):
                return _locked(node, index, lock)
    return None


def _locked(node: NodeInfo, index: int, lock: Lock) -> Finding:
    observed = node.observed
    is_off = WHOLE in node.gpus[index].layout
    mode, other = ("off", "on") if is_off else ("on", "off")
    alike = sum((WHOLE in gpu.layout) == is_off for gpu in node.gpus.values())
    text = f"has MIG {mode} on {alike} of {counted(len(observed.node.status.gpus), 'GPU')}"
    if lock == Lock.SETTLING:
        cooldown = observed.cooldowns.get(index)
        until = time_of_day(cooldown.until) if cooldown else "that is done"
        text += f". GPU {index} has just been switched, and keeps its mode until {until}"
        return plain_finding(Reason.MODE_SETTLING, text, "wait")
    if lock == Lock.FAILED:
        cause = observed.failed_switches.get(index) or observed.gpu_problems[index]
        text += f", and cannot switch GPU {index}: {cause}"
        return plain_finding(Reason.SWITCH_FAILED, text, "stop what is attached to it, or reset it")
    if index in observed.needing_reboot:
        remedy = f"turn MIG {other} by hand, and reboot the node"
        text += f", and turning it {other} on GPU {index} would need a reboot"
        return plain_finding(Reason.NEEDS_REBOOT, text, remedy)
    policy = observed.policy
    if policy is UNMANAGED:
        remedy = "select the node in a PartitionPolicy with migMode: Auto"
    elif not policy.spec.covers(index):
        remedy = f"cover GPU {index} in policy {policy.name}, with migMode: Auto"
    elif policy.spec.mig_mode == MigMode.AUTO:
        remedy = f"correct the geometry table; see policy {policy.name}"
    else:
        remedy = f"set migMode: Auto in policy {policy.name}, which has {policy.spec.mig_mode}"
    return plain_finding(Reason.MIG_OFF if is_off else Reason.MIG_ON, f"{text}; {remedy}", remedy)


def _never(node: NodeInfo, empty: NodeInfo, wanted: Wanted) -> Finding:
    """The end of other pods would not help."""
    if found := _mode_in_the_way(node, wanted, _ALL_LOCKS, empty):
        return found
    observed = node.observed
    if observed.lost_gpus:
        return plain_finding(Reason.NODE_UNAVAILABLE, out_of_use(node), "mend that GPU")
    if observed.policy is UNMANAGED and any(WHOLE not in gpu.layout for gpu in empty.gpus.values()):
        text = "has no such slices, and no PartitionPolicy selects it to carve them"
        return plain_finding(Reason.NO_MANAGED_NODE, text, "select it in one")
    empty = unlocked(empty, _ALL_LOCKS)
    kind = next((k for k in wanted if not choice_on(empty, {k: wanted[k]})), "")
    limit = f"it has {counted(len(observed.node.status.gpus), 'GPU')}"
    if devices := node.pool.devices_of(kind):
        if any(device.by_memory for device in devices):
            limit = f"a device has at most {counted(max(s.total for s in devices), 'share')}"
            if not any(device.may_split for device in devices):
                limit += ", and more must be a whole multiple of that, on as many devices"
        else:
            most = 0
            while choice_on(empty, {kind: most + 1}):
                most += 1
            limit = f"each replica needs a device of its own, and it has at most {most}"
    text = f"could not hold that even if empty: {limit}"
    return plain_finding(Reason.TOO_LARGE, text, "ask for less")


def _no_gpus(node: NodeInfo, wanted: Wanted) -> Finding:
    whole = WHOLE.profile
    suited = {
        index: gpu
        for index, gpu in unlocked(node, PASSING_LOCKS).gpus.items()
        if emptied_gpu(gpu).options[whole]
    }
    busy = sorted(len(gpu.taken) for gpu in suited.values() if gpu.taken)
    free, needed = len(suited) - len(busy), node.with_spares(wanted).get(whole, 0)
    most = max(busy[: max(needed - free, 1)], default=0)
    blockers = tuple(
        Slice(index, instance)
        for index, gpu in suited.items()
        if len(gpu.taken) <= most
        for instance in in_order(gpu.taken)
    )
    text = f"has {free} of {counted(len(suited), 'GPU')} free, and the pod needs "
    text += f"{wanted.get(whole, 0)}{' beside the rest' * (len(wanted) > 1)}{_debt(node, whole)}"
    words = Words(text, "end or move what uses one", _aside(node), blockers)
    return Finding(Reason.FULL, lambda: words, max(needed - free, 1))


def _no_shares(node: NodeInfo, kind: str, count: int) -> Finding:
    devices = {p: node.pool.device(p) for p in devices_on_offer(node.gpus, node.pool, kind)}
    for index, gpu in node.gpus.items():
        unshared = (i for i in in_order(gpu.taken) if i.profile == kind not in gpu.traits.shared)
        devices |= {Slice(index, instance): SharedDevice(kind, 0, 1) for instance in unshared}
    others = _in_other_use(node, kind, devices)
    free = [device.free for device in devices.values() if device.free]
    total = counted(sum(device.total for device in devices.values()), "share")
    has = "no such share yet" if others and not devices else f"{sum(free)} of {total} free"
    text = f"has {has}, and the pod needs {count}{_debt(node, kind)}"
    reason, missing = lack_of_shares(count, sum(free), node.debt.get(kind, 0))
    is_scattered = reason is Reason.FRAGMENTED
    if is_scattered and any(device.by_memory for device in devices.values()):
        text += f", but no one device has more than {max(free)}"
    elif is_scattered:
        text += f", each on a device of its own, but they are on {counted(len(free), 'device')}"
    sources = [(gpu, p) for i, gpu in node.gpus.items() for p in node.pool.profiles_for(i, kind)]
    if any(gpu.carvable and p in gpu.rules.placements for gpu, p in sources):
        text += ". It has no room to carve more"
    if others:
        busy = counted(len({place.gpu for place in others}), "GPU")
        text += f". Pods that asked for something else use {busy} that could offer them"
    blockers = (
        *(place for place, device in devices.items() if device.free < device.total),
        *others,
    )
    remedy = "end the pods in the way" if others else "end pods that hold shares"
    words = Words(text, f"{remedy}, or share more", _aside(node), blockers)
    return Finding(reason, lambda: words, missing)


def lack_of_shares(count: int, free: int, debt: int = 0) -> tuple[Reason, int]:
    """Returns why a node with so many free shares has no place, and how many it is short of."""
    return Reason.FRAGMENTED if free >= count + debt else Reason.FULL, max(count - free, 0)


def _in_other_use(node: NodeInfo, kind: str, devices: Collection[Slice]) -> tuple[Slice, ...]:
    """What keeps GPUs that a policy shares whole from offering their shares."""
    return tuple(
        place
        for index, gpu in node.gpus.items()
        if WHOLE.profile in node.pool.profiles_for(index, kind)
        for place in map(partial(Slice, index), in_order(gpu.taken))
        if place not in devices
    )


def _debt(node: NodeInfo, kind: str) -> str:
    debt = node.debt.get(kind)
    return f", after {debt} that the scheduler counts against bound pods" if debt else ""


def _aside(node: NodeInfo) -> str:
    observed = node.observed
    is_short = observed.faults or observed.lost_gpus
    return f"It also {out_of_use(node)}" if is_short else ""
