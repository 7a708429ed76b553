"""What earlier plans and the scheduler have promised. It is kept before any pod has its turn."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from reslice.model.layouts import Slice
from reslice.model.pods import Pod
from reslice.model.reasons import Reason
from reslice.model.reservations import Reservation
from reslice.model.text import counted
from reslice.planning.bitsets import NodeMask
from reslice.planning.decisions import Unplaced, devices_text
from reslice.planning.default_preemption import awaited_victims
from reslice.planning.demand import Entry, Gang
from reslice.planning.demand.expected import uid_prefix
from reslice.planning.gangs.placing import GangPlacer
from reslice.planning.gpus.gpuinfo import CREATED, TROUBLED
from reslice.planning.nodes.choices import Choice, idle_choice
from reslice.planning.nodes.debts import unclaimed_shares
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.observed import Observed
from reslice.planning.nodes.progress import in_flight, is_switching
from reslice.planning.outdated import mark_outdated
from reslice.planning.preemption.sets import OVERDUE_SECONDS
from reslice.planning.preemption.stranded import mark_if_stranded
from reslice.planning.retries import LONGEST_PAUSE_OF_GANG, Attempts
from reslice.planning.sharing.grants import assigned_devices, assigned_grants
from reslice.planning.sharing.requests import request_text
from reslice.planning.state import RESERVATION_SECONDS, CycleState, Stored

RENEW_BELOW_SECONDS = 12
"""While a carve lasts, its pod keeps more time than the scheduler's longest back-off of 10 s."""
VERDICT_SECONDS = 3
"""How long the scheduler gets to find a new pod a slice that exists, on any node."""

_UNSERVED = "its kubelet offers 0 slices, as when the agent is not running"

_Uncounted = dict[str, list[Pod]]
"""By node, the pods that seem to wait although they have their shares."""


def keep_promises(state: CycleState, gangs: GangPlacer) -> None:
    """Gives an outcome to each entry that is on its way somewhere. The firmest promise is first."""
    for uid in state.already_holding.keys() & state.stored.keys():
        _keep_until_bound(state, *state.stored[uid])
    mark_outdated(state)
    queue = state.entries
    carves = (key for key, stored in state.stored.items() if not stored.reservation.is_hold)
    entries = sorted({**queue.in_motion, **{k: queue[k] for k in carves if k in queue}}.values())
    singles = [entry for entry in entries if entry.key not in state.gang_of]
    uncounted: _Uncounted = defaultdict(list)

    def keep_for(entries: list[Entry], keep: Callable[[CycleState, Entry], None]) -> None:
        for entry in entries:
            if entry.key not in state.outcomes:
                keep(state, entry)

    keep_for(entries, _keep_assignment)
    keep_for(entries, _keep_nomination)
    keep_for(singles, partial(_resume_or_retry, uncounted=uncounted))
    keep_for(entries, mark_if_stranded)
    _resume_gangs(state, gangs, uncounted)
    keep_for(singles, _leave_to_scheduler)


def _keep_until_bound(state: CycleState, name: str, reservation: Reservation) -> None:
    """Without its reservation, the next plan would carve again for a pod that has its slices."""
    node, until = state.nodes[name], min(reservation.until, int(state.now) + RESERVATION_SECONDS)
    kept = reservation._replace(until=until)
    state.nodes.put(node._replace(reservations=(*node.reservations, kept)))


def _reservation_on(state: CycleState, entry: Entry, node: NodeInfo) -> Reservation | None:
    name, reservation = state.stored.get(entry.key) or (None, None)
    return reservation if name == node.name and reservation and not reservation.is_hold else None


def _keep_assignment(state: CycleState, entry: Entry) -> None:
    """A pod past its gate can be bound at any moment, so its devices are its own while it waits."""
    pod = entry.pod
    node = state.nodes.get(pod.assignment.node) if pod.assignment else None
    if node is None or pod.has_our_gate or node.observed.outage:
        return
    if node.pool.kinds.isdisjoint(pod.slices) and not node.restricts(pod.memory_request):
        return
    places = dict.fromkeys(assigned_devices(pod, node.observed.node), True)
    reservation = _reservation_on(state, entry, node)
    until = min(reservation.until, state.expiry(pod)) if reservation else 0
    choice, is_complete = idle_choice(node, pod, places, must_exist=True)
    # The agent's count can outrun the pod's own update, and its shares then seem taken.
    is_on_its_way = until > state.now or not pod.unschedulable
    if not is_complete or (is_on_its_way and set(choice.slices) != set(places)):
        if not places or not all(_is_there(node, pod, place) for place in places):
            return
        grants = assigned_grants(pod, node.observed.node, node.pool)
        choice = Choice(node, 0, tuple(places), tuple(grants))
    if until > state.now:
        state.reserve(entry, choice, until)
    elif is_on_its_way or set(choice.slices) != set(places):
        state.place_unreserved(entry, choice)
    else:
        state.assume(entry, choice)
        message = (
            f"Node {node.name} keeps {devices_text(places, choice.grants)} for it, but the "
            "scheduler has not placed the pod there; its FailedScheduling Event says why."
        )
        state.mark_waiting(entry, Reason.SLICE_NOT_TAKEN, message)
        mark_if_stranded(state, entry)


def _is_there(node: NodeInfo, pod: Pod, place: Slice) -> bool:
    gpu = node.gpus.get(place.gpu)
    is_usable = gpu is not None and (place in node.pool.in_use or place.instance in gpu.idle)
    return is_usable and node.pool.device(place).kind in pod.slices


def _keep_nomination(state: CycleState, entry: Entry) -> None:
    """Keeps the slices that a pod awaits on the node where the scheduler makes room for it."""
    pod, node = entry.pod, state.nodes.get(entry.pod.nominated_node)
    if not node or node.observed.outage or pod.nominated_by_us:
        return
    if _reservation_on(state, entry, node):
        return
    # A slice that is still being carved is another pod's, whose reservation keeps it in the spec.
    choice, is_complete = idle_choice(node, pod, {}, must_exist=True)
    if leaving := len(awaited_victims(pod, node)):
        state.assume(entry, choice)
        message = (
            f"The scheduler is making room for {request_text(pod)} on node {node.name}, "
            f"where {counted(leaving, 'pod')} must first end."
        )
        state.mark_waiting(entry, Reason.PREEMPTING, message)
    elif is_complete:
        state.place_unreserved(entry, choice)


def _resume_or_retry(state: CycleState, entry: Entry, uncounted: _Uncounted) -> None:
    if (stored := state.stored.get(entry.key)) and not stored.reservation.is_hold:
        if _has_lapsed(state, entry.pod, stored):
            before, observed = state.attempts.get(entry.key), state.nodes[stored.node].observed
            state.attempts[entry.key] = _after_expiry(before, stored.reservation, observed)
        _resume(state, entry, stored, uncounted)


def _has_lapsed(state: CycleState, pod: Pod, stored: Stored) -> bool:
    """Behind our gate, a pod has had no chance to take what was there."""
    exists, reservation = state.nodes[stored.node].observed.exists, stored.reservation
    is_excused = pod.has_our_gate and all(map(exists, reservation.slices))
    return reservation.until <= state.now and not is_excused


def _resume_gangs(state: CycleState, gangs: GangPlacer, uncounted: _Uncounted) -> None:
    """A gang keeps all of its places or none. It may take new ones for those that it has lost."""
    reserved = [key for key, stored in state.stored.items() if not stored.reservation.is_hold]
    underway = (key for key in state.outcomes if key in state.gang_of)
    entries = state.entries_of([*filter(state.gang_of.__contains__, reserved), *underway])
    broken = [
        entry
        for entry in entries
        if entry.gang and not _resume_gang(state, entry.gang, gangs, uncounted, repairs=False)
    ]
    for entry in state.entries_of([*(entry.key for entry in broken), *_heirs(state)]):
        if entry.gang:
            _resume_gang(state, entry.gang, gangs, uncounted, repairs=True)
        elif entry.key not in state.outcomes:
            gangs.reserve(entry, -1)


def _heirs(state: CycleState) -> Iterator[str]:
    """Yields the pods that have taken the place of expected ones, whose slices are theirs."""
    orphans = {
        key.partition("#")[0]
        for key, (_, it) in state.stored.items()
        if it.is_expected and not it.is_hold and it.until > state.now and key not in state.entries
    }
    for gang in state.gangs.all if orphans else ():
        yield from [gang.key] if uid_prefix(gang.group.id) in orphans else ()
    for (group, _), pods in state.gangs.pending.items() if orphans else ():
        yield from (pod.uid for pod in pods if uid_prefix(group) in orphans)


def _resume_gang(
    state: CycleState, gang: Gang, gangs: GangPlacer, uncounted: _Uncounted, repairs: bool
) -> bool:
    """Returns whether it has an outcome now. Its reservations last as long as the latest."""
    found = ((pod.uid, state.stored.get(pod.uid)) for pod in (*gang.pods, *gang.extras))
    stored = {key: it for key, it in found if it and not it.reservation.is_hold}
    until = max(
        (it.reservation.until for key, it in stored.items() if key in gang.together), default=0
    )
    stored = {k: Stored(node, it._replace(until=until)) for k, (node, it) in stored.items()}
    lapsed = [
        stored[it.key]
        for it in state.unplaced(state.members(gang))
        if it.key in stored and _has_lapsed(state, it.pod, stored[it.key])
    ]
    if lapsed:
        state.attempts[gang.key] = _after_lapse(state, state.attempts.get(gang.key), lapsed)

    def step(member: Entry, among: NodeMask) -> bool:
        if (own := stored.get(member.key)) and state.nodes[own.node].is_in(among):
            _resume(state, member, own, uncounted)
        if member.key in state.outcomes or (not own and gangs.leave_to_other_plugin(member)):
            return True
        return repairs and gangs.reserve(member, among)

    if gangs.tell_if_kept_waiting(gang) or (not lapsed and gangs.place_by(gang, step, repairs)):
        return True
    if repairs and gang.key in state.outcomes:  # No later step would look at its other pods.
        left = state.unplaced_of(gang)
        state.outcomes.update({member.key: Unplaced.NO_ROOM for member in left})
    return False


def _after_lapse(state: CycleState, before: Attempts | None, lapsed: list[Stored]) -> Attempts:
    """Counts one attempt for all pods of a gang. A carve that has failed is the likelier cause."""
    if before and before.last_expiry >= lapsed[0].reservation.until:
        return before
    each = [_after_expiry(before, it, state.nodes[name].observed) for name, it in lapsed]
    failed = frozenset[tuple[str, int]]().union(*(it.failed_gpus for it in each))
    chosen = max(each, key=lambda attempts: attempts.reason == Reason.CARVE_FAILED)
    declined = chosen.declined_nodes
    if chosen.reason != Reason.CARVE_FAILED:
        declined = declined.union(name for name, _ in lapsed)
    return replace(
        chosen, declined_nodes=declined, failed_gpus=failed, longest_pause=LONGEST_PAUSE_OF_GANG
    )


def _resume(state: CycleState, entry: Entry, stored: Stored, uncounted: _Uncounted) -> None:
    name, reservation = stored
    pod, node, now, until = entry.pod, state.nodes[name], state.now, reservation.until
    observed = node.observed
    if until <= now or observed.outage:
        return
    if any(observed.is_given_up(s.gpu) and not observed.exists(s) for s in reservation.slices):
        return
    if observed.is_unserved and pod.has_our_gate and not entry.gang:
        other = state.best(entry)
        if other and other.cost < TROUBLED:
            return
    # The scheduler may have given the very slices to another pod. Any like them will do.
    meant = {piece: False for r in observed.node.spec.reservations for piece in r.slices}
    choice, is_complete = idle_choice(node, pod, meant | dict.fromkeys(reservation.slices, True))
    if is_complete:
        if node.is_in(state.filters.allowed(pod)):
            _renew(state, entry, choice, reservation, awaits_victims=False)
        else:
            _renew_for_preemption(state, entry, choice, reservation)
    elif _has_its_shares(pod, node, uncounted[name]):
        uncounted[name].append(pod)
        state.reserve(entry, Choice(node, 0, ()), min(until, state.expiry(pod)), reservation.slices)
    elif any(gpu in node.gpus and i in node.gpus[gpu].taken for gpu, i in reservation.slices):
        state.lost_slices[entry.key] = pod.nomination.times


def _renew_for_preemption(
    state: CycleState, entry: Entry, choice: Choice, reservation: Reservation
) -> None:
    """Until the scheduler has begun to preempt there, any place that needs no victim is better."""
    if state.default_preemption.helps_on(entry.pod, choice.node):
        victims = awaited_victims(entry.pod, choice.node)
        is_under_way = any(state.now < victim.leaves_at + OVERDUE_SECONDS for victim in victims)
        if is_under_way or not state.best(entry):
            _renew(state, entry, choice, reservation, awaits_victims=is_under_way)


def _renew(
    state: CycleState, entry: Entry, choice: Choice, reservation: Reservation, awaits_victims: bool
) -> None:
    node, observed, until = choice.node, choice.node.observed, reservation.until
    spares = []
    if len(reservation.slices) > len(choice.slices):
        others = (spare for spare in observed.set_aside if spare not in choice.slices)
        spares = [spare for spare in others if node.pool.device(spare).kind in entry.pod.slices]
    slices = (*choice.slices, *spares)
    switching = (is_switching(observed.node, piece.gpu, state.now) for piece in slices)
    is_working = in_flight(observed.node) or any(switching)
    if awaits_victims or (is_working and not all(map(observed.exists, slices))):
        if until - state.now <= RENEW_BELOW_SECONDS:
            until = state.expiry(entry.pod)
        state.reviews.append(until - RENEW_BELOW_SECONDS)
    state.reserve(entry, choice, min(until, state.expiry(entry.pod)), spares)


def _has_its_shares(pod: Pod, node: NodeInfo, uncounted: list[Pod]) -> bool:
    """The agent's count can outrun the pod's own update. Carving for it again would be waste."""
    if pod.has_our_gate or not node.pool.kinds.issuperset(pod.slices):
        return False
    known = [*node.observed.bound, *uncounted]
    return all(unclaimed_shares(node.observed.node, known, k) >= n for k, n in pod.slices.items())


def _after_expiry(before: Attempts | None, expired: Reservation, observed: Observed) -> Attempts:
    if before and before.last_expiry == expired.until:
        return before  # The write that removes the reservation has not landed yet.
    name, problems, devices = (
        observed.node.name,
        observed.gpu_problems,
        devices_text(expired.slices),
    )
    declined = before.declined_nodes if before else frozenset()
    failed = before.failed_gpus if before else frozenset()
    missing = [s for s in expired.slices if not observed.exists(s) or s.gpu in problems]
    if missing or observed.outage or observed.is_unserved:
        gpus = {piece.gpu for piece in missing or expired.slices}
        causes = "; ".join(problems[gpu] for gpu in sorted(gpus) if gpu in problems)
        otherwise = _UNSERVED if observed.is_unserved else "its agent did not make it"
        reason = Reason.CARVE_FAILED
        cause = f"Node {name} did not provide {devices}: {observed.outage or causes or otherwise}."
        failed |= {(name, gpu) for gpu in gpus}
    else:
        reason = Reason.SLICE_NOT_TAKEN
        cause = (
            f"Node {name} offered {devices}, but the scheduler did not place the pod there; "
            "its FailedScheduling Event says why."
        )
        declined |= {name}
    count = before.count + 1 if before else 1
    return Attempts(count, expired.until, reason, cause, declined, failed)


def _leave_to_scheduler(state: CycleState, entry: Entry) -> None:
    """A new pod that the scheduler has not refused may be on its way to a free slice."""
    pod = entry.pod
    if pod.unschedulable or pod.has_our_gate or state.now >= pod.created + VERDICT_SECONDS:
        return
    state.reviews.append(int(pod.created) + VERDICT_SECONDS)
    choice = state.best(entry)
    if choice and choice.cost < CREATED and all(map(choice.node.observed.exists, choice.slices)):
        state.place_unreserved(entry, choice)
    else:
        state.outcomes[entry.key] = Unplaced.UNTRIED
