"""Gives one entry its place: by its strategy, after failed attempts, where the scheduler will
preempt for it, from a lower pod, or only in a dry run."""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial

from reslice.model.pods import Pod
from reslice.model.profiles import WHOLE_PROFILE, is_slice
from reslice.model.reasons import Reason
from reslice.model.text import counted
from reslice.planning.attempts import NextAttempt
from reslice.planning.bitsets import NodeMask
from reslice.planning.decisions import Placement, devices_text
from reslice.planning.demand import Entry
from reslice.planning.gangs.placing import GangPlacer
from reslice.planning.gpus.gpuinfo import (
    modes_switched,
    needs_carving,
    slices_destroyed,
)
from reslice.planning.nodes.choices import choice_on
from reslice.planning.preemption.clearing import vacating
from reslice.planning.state import CycleState
from reslice.planning.strategies import Strategy


def place(state: CycleState, entry: Entry, strategy: Strategy, gangs: GangPlacer) -> bool:
    """Reserves a place for the entry if it has one. Returns whether it now has an outcome."""
    if entry.gang:
        return gangs.place(entry.gang) or entry.key in state.outcomes
    if attempts := state.attempts.get(entry.key):
        return _retry(state, entry, NextAttempt(state, entry, attempts))
    if choice := strategy.choose(entry):
        state.reserve(entry, choice)
    return choice is not None


def place_fallbacks(state: CycleState, entries: Iterable[Entry]) -> None:
    """Gives each entry without a place the next best devices that its claims allow."""
    for entry in state.unplaced([it for it in entries if it.pod.fallbacks and not it.gang]):
        if (hold := state.holds.get(entry.key)) and hold.victims:
            continue
        for other in state.fallbacks_of(entry):
            if attempts := state.attempts.get(entry.key):
                choice = NextAttempt(state, other, attempts).choose(state.live_nodes_for(other))
            elif not (choice := state.best(other)) and hold:
                node = state.nodes[hold.node].without_hold(hold)
                if node.is_in(state.live_nodes_for(other)):
                    choice = choice_on(node, other.pod.slices, other.pod.restriction)
            if choice:
                if hold:
                    state.end_hold(entry.key)
                state.reserve(other, choice)
                break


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
        if attempts := state.attempts.get(entry.key):
            choice = NextAttempt(state, entry, attempts).choose(among)
        else:
            choice = nodes.best(entry, among)
        if choice:
            if hold:
                state.end_hold(entry.key)
            state.reserve(entry, choice)


def take_over_carves(state: CycleState, entries: Sequence[Entry]) -> None:
    """For one priority, gives gated pods the space that is being carved for lower ones.

    Without a place they would go to the scheduler, which sees no room there yet, and preempts.
    """
    if not (entries and state.stored and state.default_preemption.below(entries[0].pod.priority)):
        return
    stored = (state.outcomes.get(key) for key in state.stored)
    lower = [
        it
        for it in stored
        if isinstance(it, Placement) and it.pod.priority < entries[0].pod.priority
        if it.carving and not it.cleared and _is_lone(state, it.pod)
    ]
    hopeless: set[Hashable] = set()
    for entry in state.unplaced(entries) if lower else ():
        pod = entry.pod
        if not (pod.has_our_gate and pod.may_preempt and _is_lone(state, pod)):
            continue
        if entry.key in state.holds or (kind := state.kind(entry)) in hopeless:
            continue
        if taken := next((it for it in lower if _take_over(state, entry, it)), None):
            lower.remove(taken)
        else:
            hopeless.add(kind)


def _is_lone(state: CycleState, pod: Pod) -> bool:
    """Whether it wants only unshared devices, and no other pod's place depends on its own."""
    entry = state.entries[pod.uid]
    is_plain = state.nodes.is_only_slices(entry.demand) or pod.slices.keys() == {WHOLE_PROFILE}
    return is_plain and not (pod.uid in state.gang_of or pod.assignment or pod.selection)


def _take_over(state: CycleState, entry: Entry, lower: Placement) -> bool:
    node, pod = state.nodes[lower.node], entry.pod
    gpus = vacating(node.gpus, lower.slices)
    choice = choice_on(node._replace(gpus=gpus), pod.slices, pod.restriction)
    if not choice or lower.shares or not node.is_in(state.live_nodes_for(entry)):
        return False
    state.take_back([state.entries[lower.pod.uid]], {node.position: gpus})
    state.reserve(entry, choice)
    return True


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


def _retry(state: CycleState, entry: Entry, attempt: NextAttempt) -> bool:
    if choice := attempt.choose(state.live_nodes_for(entry)):
        state.reserve(entry, choice)
        return True
    if state.now < attempt.attempts.retry_at:
        state.reviews.append(attempt.attempts.retry_at)
    elif _dry_run(state, entry):
        return True
    elif not attempt.waits():
        return False
    attempt.tell()
    return True
