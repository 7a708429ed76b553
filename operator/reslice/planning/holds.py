"""Opens, renews and ends holds. Strategies and preemption only say which holds they want.

A hold closes slots to all entries after its own. An eviction is a hold with victims. Stored holds
come into force only with their own priority, so that they keep no higher one waiting.
"""

from collections.abc import Iterable
from dataclasses import replace

from reslice.model.reservations import Phase
from reslice.planning.decisions import Hold, Placement
from reslice.planning.demand import Entry
from reslice.planning.gangs.waiting import GangWaits
from reslice.planning.nodes.choices import choice_on
from reslice.planning.nodes.regions import can_hold
from reslice.planning.preemption import Preemptor
from reslice.planning.preemption.search import outranked_holds
from reslice.planning.state import CycleState
from reslice.planning.strategies import expiry, hold_on
from reslice.planning.strategies.ordered import is_chosen_anew


def open_hold(state: CycleState, hold: Hold) -> None:
    """An eviction takes the place of its pod's own hold, and of those behind it on its GPUs."""
    if hold.victims:
        entry = state.entries[hold.pod.uid]
        state.hold_cooldowns.pop(entry.key, None)
        if entry.key in state.holds:
            state.end_hold(entry.key)
        for other in outranked_holds(state, entry, state.nodes[hold.node]):
            if not other.slots.keys().isdisjoint(hold.slots):
                for each in state.holds_with(other.pod.uid):
                    state.end_hold(each.pod.uid)
    node = state.nodes[hold.node]
    # Its end must not open the slots that another hold has too.
    own = {index: slots & ~node.gpus[index].held for index, slots in hold.slots.items()}
    hold = state.holds[hold.pod.uid] = hold if own == hold.slots else replace(hold, slots=own)
    state.nodes.put(node.with_hold(hold))
    state.filters.assume_claims(hold.pod)


def open_holds(state: CycleState, holds: Iterable[Hold]) -> None:
    """Each is open before the next is asked for."""
    for hold in holds:
        open_hold(state, hold)


def resume_holds(state: CycleState, priority: int, preemptor: Preemptor, gangs: GangWaits) -> None:
    """Renews the stored holds of one priority, and places their entries if they fit by now."""
    if not (entries := state.unplaced(state.stored_holds.get(priority, ()))):
        return
    with_gang, entries = [e.gang for e in entries if e.gang], [e for e in entries if not e.gang]
    for phase in Phase.EVICTING, Phase.HELD:
        for entry in (e for e in entries if state.stored[e.key].reservation.phase is phase):
            hold = preemptor.renew(entry) if phase is Phase.EVICTING else _renew(state, entry)
            if hold:
                open_hold(state, hold)
    for gang in with_gang:
        open_holds(state, gangs.resume(gang))
    for entry in entries:
        if hold := state.holds.get(entry.key):
            is_placed = _place_holder(state, entry, hold)
            if hold.victims:
                (preemptor.end if is_placed else preemptor.keep)(entry)


def store_cooldowns(state: CycleState) -> None:
    """Keeps the cooldown after an expired hold on record, until its entry is served."""
    for key, (name, cooldown) in state.hold_cooldowns.items():
        if not isinstance(state.outcomes.get(key), Placement):
            state.store(name, cooldown)


def _renew(state: CycleState, entry: Entry) -> Hold | None:
    name, stored = state.stored[entry.key]
    node = state.nodes[name]
    if stored.until <= state.now or is_chosen_anew(state, entry):
        return None
    if state.may_run_on(entry, node) and can_hold(node, stored.slices, entry.pod.slices):
        until = min(stored.until, expiry(entry, node, state.now))
        return hold_on(node, entry, stored.slices, until)
    return None


def _place_holder(state: CycleState, entry: Entry, hold: Hold) -> bool:
    """Places it in its held space if that has cleared, or else wherever it fits."""
    pod, node = entry.pod, state.nodes[hold.node]
    choice = choice_on(node.without_hold(hold), pod.slices, pod.restriction)
    if not (choice and state.may_run_on(entry, node)) and not (choice := state.best(entry)):
        return False
    state.end_hold(entry.key)
    state.reserve(entry, choice, cleared=bool(hold.victims))
    return True
