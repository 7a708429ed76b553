"""Gives one entry its place: by its strategy, after failed attempts, where the scheduler will
preempt for it, or only in a dry run."""

from collections.abc import Hashable, Iterable, Sequence, Set
from functools import partial

from reslice.model.profiles import is_slice
from reslice.model.reasons import Reason
from reslice.model.text import counted
from reslice.planning.bitsets import NodeMask
from reslice.planning.decisions import devices_text
from reslice.planning.demand import Entry
from reslice.planning.gangs.placing import GangPlacer
from reslice.planning.gpus.gpuinfo import (
    TROUBLED,
    modes_switched,
    needs_carving,
    slices_destroyed,
)
from reslice.planning.index import mask_of
from reslice.planning.nodes.choices import Choice, choice_on, idle_choice
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.retries import RETRY, Attempts
from reslice.planning.scoring import cheapest
from reslice.planning.state import CycleState
from reslice.planning.strategies import Strategy

GIVES_WAY_SECONDS = 2 * RETRY[Reason.SLICE_NOT_TAKEN].cap
"""Every pod that is ahead has had another attempt by then, so its scheduler may never want it."""


def place(state: CycleState, entry: Entry, strategy: Strategy, gangs: GangPlacer) -> bool:
    """Reserves a place for the entry if it has one. Returns whether it now has an outcome."""
    if entry.gang:
        return gangs.place(entry.gang) or entry.key in state.outcomes
    attempts = state.attempts.get(entry.key)
    if attempts:
        choice = _retry(state, entry, attempts, state.live_nodes_for(entry))
        if choice and not (choice := _giving_way(state, entry, attempts, choice)):
            state.reviews.append(attempts.retry_at + GIVES_WAY_SECONDS)
            _tell_of_attempts(state, entry, attempts)
            return True
    else:
        choice = strategy.choose(entry)
    if choice:
        state.reserve(entry, choice)
        return True
    return attempts is not None and _waits_for_retry(state, entry, attempts)


def place_for_preemption(state: CycleState, entries: Sequence[Entry], gangs: GangPlacer) -> None:
    """For one priority, reserves places where the scheduler will preempt once slices exist."""
    nodes, preemption = state.nodes, state.default_preemption
    if not (entries and (outranked := preemption.outranked_by(entries[0].pod) & nodes.live)):
        return
    hopeless: set[Hashable] = set()
    for entry in state.unplaced(state.hopeful(entries)):
        with_room, hold = nodes.with_room(entry.demand) & outranked, state.holds.get(entry.key)
        if not (with_room and entry.pod.may_preempt) or (hold and hold.victims):
            continue
        if (kind := state.kind(entry)) in hopeless:
            continue
        if entry.gang:
            gangs.place_by(entry.gang, partial(_reserve_for_preemption, state, gangs))
            continue
        if not (among := preemption.nodes_for(entry.pod, with_room)):
            hopeless.add(kind)
            continue
        attempts = state.attempts.get(entry.key)
        choice = _retry(state, entry, attempts, among) if attempts else nodes.best(entry, among)
        if choice:
            if hold:
                state.end_hold(entry.key)
            state.reserve(entry, choice)


def _reserve_for_preemption(
    state: CycleState, gangs: GangPlacer, member: Entry, among: NodeMask
) -> bool:
    if gangs.reserve(member, among):
        return True
    nodes, preemption = state.nodes, state.default_preemption
    among &= nodes.with_room(member.demand) & nodes.live & preemption.outranked_by(member.pod)
    if choice := nodes.best(member, preemption.nodes_for(member.pod, among)):
        state.reserve(member, choice)
    return choice is not None


def dry_run(state: CycleState, entries: Iterable[Entry], gangs: GangPlacer) -> None:
    """Tells entries without a place what they would get on nodes whose policy is a dry run."""
    for entry in state.unplaced(entries) if state.nodes.dry_run else ():
        if not entry.gang:
            if entry.key not in state.holds:
                _dry_run(state, entry)
        elif not gangs.tell_if_kept_waiting(entry.gang):
            gangs.place_by(entry.gang, partial(_dry_run, state))


def _dry_run(state: CycleState, entry: Entry, among: NodeMask = -1) -> bool:
    nodes = state.nodes
    if not nodes.with_room(entry.demand) & nodes.dry_run:
        return False
    if not (choice := nodes.best(entry, state.filters.allowed(entry.pod, among & nodes.dry_run))):
        return False
    node, cost, slices, grants = choice
    is_offered = node.observed.is_served or not any(map(is_slice, entry.demand.wanted))
    if is_offered and not needs_carving(cost) and all(map(node.observed.exists, slices)):
        if entry.pod.memory_request and node.observed.sharing.rules:
            state.reserve(entry, choice)  # The agent then steers other pods to other devices.
        else:
            state.place_unreserved(entry, choice)
        return True
    state.assume(entry, choice)
    price = counted(slices_destroyed(cost), "idle slice")
    if switches := modes_switched(cost):
        price += f" and the MIG mode of {counted(switches, 'GPU')}"
    message = (
        f"Policy {node.observed.policy.name} is a dry run. Otherwise the pod would get "
        f"{devices_text(slices, grants)} of node {node.name}, at the cost of {price}."
    )
    state.mark_waiting(entry, Reason.DRY_RUN, message)
    return True


def _retry(state: CycleState, entry: Entry, attempts: Attempts, nodes: NodeMask) -> Choice | None:
    """After a pause, tries new places first, and carves in an old one only if the slice is gone.

    A failed carve is no reason to leave a sound place unused, even during the pause.
    """
    is_pausing = state.now < attempts.retry_at
    if is_pausing and attempts.reason != Reason.CARVE_FAILED:
        return None
    pod, declined = entry.pod, attempts.declined_nodes
    failed = _named(state, {name for name, _ in attempts.failed_gpus} - declined, nodes)
    choices = [
        state.nodes.best(entry, nodes & ~mask_of([*failed, *_named(state, declined, nodes)]))
    ]
    for node in failed:
        sound = {
            i: gpu for i, gpu in node.gpus.items() if (node.name, i) not in attempts.failed_gpus
        }
        choices.append(choice_on(node._replace(gpus=sound), pod.slices, pod.memory_request))
    untried = cheapest(choices)
    if is_pausing:
        return untried if untried and untried.cost < TROUBLED else None
    if untried:
        return untried
    supplied = _declined_with_slices(state, entry, attempts, nodes)
    return state.nodes.best(entry, nodes & ~supplied) or _beside_others(state, entry, supplied)


def _giving_way(
    state: CycleState, entry: Entry, attempts: Attempts, choice: Choice
) -> Choice | None:
    """Keeps a pod that was declined twice from destroying slices that earlier such pods count on.

    Two gangs that we do not know of would take slices from each other, and neither ever have all.
    """
    is_declined = attempts.count > 1 and attempts.reason is Reason.SLICE_NOT_TAKEN
    destroys = choice.node.name in state.counting_on and slices_destroyed(choice.cost)
    if not (is_declined and destroys and state.now < attempts.retry_at + GIVES_WAY_SECONDS):
        return choice
    among = state.live_nodes_for(entry)
    claimed = _named(state, state.counting_on.keys(), among)
    choices = _unclaimed_choices(state, entry, claimed)
    return cheapest([state.nodes.best(entry, among & ~mask_of(claimed)), *choices])


def _beside_others(state: CycleState, entry: Entry, supplied: NodeMask) -> Choice | None:
    """Returns a further slice to carve, if all that are idle are counted on by other pods.

    They may be a gang that we do not know of, whose scheduler waits for a slice for each.
    """
    choices = _unclaimed_choices(state, entry, state.nodes.among(supplied))
    best = cheapest(choices)
    return best if all(needs_carving(choice.cost) for choice in choices if choice) else None


def _unclaimed_choices(
    state: CycleState, entry: Entry, nodes: Iterable[NodeInfo]
) -> list[Choice | None]:
    pod = entry.pod
    return [choice_on(_unclaimed(state, it), pod.slices, pod.memory_request) for it in nodes]


def _unclaimed(state: CycleState, node: NodeInfo) -> NodeInfo:
    for pod in state.counting_on.get(node.name, ()):
        choice, _ = idle_choice(node, pod, {})
        node = node.assume(choice.slices, choice.grants)
    return node


def _count_on_idle_devices(state: CycleState, entry: Entry, attempts: Attempts) -> None:
    for node in _named(state, attempts.declined_nodes, state.live_nodes_for(entry)):
        if idle_choice(_unclaimed(state, node), entry.pod, {})[1]:
            state.counting_on.setdefault(node.name, []).append(entry.pod)
            return


def _waits_for_retry(state: CycleState, entry: Entry, attempts: Attempts) -> bool:
    """Tells the entry, and returns True, if it waits for that and not for lack of room."""
    if state.now < attempts.retry_at:
        state.reviews.append(attempts.retry_at)
    elif _dry_run(state, entry):
        return True
    elif not _declined_with_slices(state, entry, attempts, state.live_nodes_for(entry)):
        return False
    _tell_of_attempts(state, entry, attempts)
    return True


def _tell_of_attempts(state: CycleState, entry: Entry, attempts: Attempts) -> None:
    _count_on_idle_devices(state, entry, attempts)
    state.mark_waiting(entry, attempts.reason, str(attempts))


def _declined_with_slices(
    state: CycleState, entry: Entry, attempts: Attempts, among: NodeMask
) -> NodeMask:
    """Returns the nodes that the scheduler has declined for a pod although they have its slices."""
    pod, nodes = entry.pod, _named(state, attempts.declined_nodes, among)
    choices = filter(None, (choice_on(node, pod.slices, pod.memory_request) for node in nodes))
    return mask_of(choice.node for choice in choices if not needs_carving(choice.cost))


def _named(state: CycleState, names: Set[str], among: NodeMask) -> list[NodeInfo]:
    return [node for node in map(state.nodes.get, sorted(names)) if node and node.is_in(among)]
