"""The strategy for pods that may run under `ordered: true`: strictly in turn.

Each takes the best place that is open. The first few that find none wait for the space that will
clear soonest, which is then held against all behind them, but for pods that will be gone in time.
Those holds are chosen anew in every plan, so they follow the pods that end.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from itertools import islice

from reslice.model.layouts import WHOLE, Slice
from reslice.model.pods import Pod
from reslice.model.reservations import Phase
from reslice.planning.bitsets import NodeMask
from reslice.planning.decisions import Hold
from reslice.planning.demand import Demand, Entry, turn_of
from reslice.planning.gpus.fitting import fit
from reslice.planning.gpus.gpuinfo import CREATED, SWITCHED, Gpus
from reslice.planning.nodes.choices import Choice, choice_on
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.nodes.regions import slots_of
from reslice.planning.preemption.victims import may_clear
from reslice.planning.state import CycleState, Stored
from reslice.planning.strategies import STARVING_SECONDS, HoldLimit, expiry, hold_on, most_holds
from reslice.planning.strategies.forecasts import Forecast, first_overrun, overrun_at
from reslice.planning.strategies.grouping import Spot, best_spot
from reslice.planning.strategies.hold_candidates import Candidate, HoldCandidates

FIRM_SECONDS = 8 * 3600
"""After this wait a hold neither moves nor lets others in, so no wrong forecast starves a pod."""
YIELDING_SECONDS = 900
"""For so long, a pod that would strand compute lets those behind it choose first."""
IDLE_SECONDS = 1800
"""A hold may leave a slot idle for this and the pod's wait, for each of its compute slices."""
LONGEST_HOLD_SECONDS = 12 * 3600
NODES_COMPARED = 8
MOST_GROUPED = 500
"""Pods in one plan. The rest of a larger burst get the plain best fit."""
MOST_ATTEMPTS = 150
"""Searches for space to wait for, in one plan."""
MOST_BACKFILL_TRIES = 2000


def holds_in_turn(state: CycleState, entry: Entry) -> bool:
    """Whether this strategy holds space for it. Not if it may be bound to an unordered node."""
    nodes, pod = state.nodes, entry.pod
    if entry.gang or not entry.is_ordered or not nodes.shared_kinds.isdisjoint(pod.slices):
        return False
    return pod.has_our_gate or not state.filters.suitable(pod) & nodes.live & ~nodes.ordered


def is_chosen_anew(state: CycleState, entry: Entry) -> bool:
    """Whether its hold is chosen in each plan, rather than renewed."""
    return holds_in_turn(state, entry) and not _is_firm(entry.pod, state.now)


class Ordered:
    def __init__(self, state: CycleState) -> None:
        self._state, self._nodes, self._now = state, state.nodes, state.now
        self._forecast = Forecast(state.now)
        self._candidates = HoldCandidates(state.nodes, self._forecast)
        self._groupings, self._tries = MOST_GROUPED, MOST_BACKFILL_TRIES
        self._limit = HoldLimit(state, MOST_ATTEMPTS, state.nodes.live)
        self._awaited: list[NodeMask] = []
        """The nodes where at least one pod waits for space, at least two, and so on."""
        self._crowded: set[int] = set()
        """By `id`, the constraints for whose nodes as many pods wait as may."""
        self._movable_holds: list[Hold] = []
        self._has_yielded: set[str] = set()
        # These three are of the present priority.
        self._yielding: set[Hashable] = set()
        """The kinds of entry that let others choose first."""
        self._hopeless: set[Hashable] = set()
        """The kinds for which there is no space to wait for."""
        self._windows: list[tuple[float, Hold]] = []
        """Holds, each after the seconds for which its space would stand idle anyway."""

    def turns(self, entries: Sequence[Entry]) -> Iterable[Entry]:
        hopeful = {entry.key for entry in self._state.hopeful(entries)}
        firm_by, crowded = self._now - FIRM_SECONDS, self._crowded
        for at, entry in enumerate(entries):
            # That is most of a backlog, and a call for each would take too long.
            is_far_back = id(entry.pod.constraints) in crowded and entry.pod.created > firm_by
            if entry.key in hopeful or (not is_far_back and self._is_near_the_front(entry.pod)):
                yield entry
                if not self._limit.allows_more:
                    yield from (later for later in entries[at + 1 :] if later.key in hopeful)
                    return

    def choose(self, entry: Entry) -> Choice | None:
        if self._is_yielding(entry) or not (spot := self._spot(entry)):
            return None
        is_young = self._now < entry.pod.created + YIELDING_SECONDS
        if spot.strands_compute and is_young and entry.key not in self._has_yielded:
            self._yielding.add(self._state.kind(entry))
            return None
        return spot.choice

    def no_fit(self, entry: Entry) -> Hold | None:
        state = self._state
        if not self._limit.allows_more:
            return None
        if not self._is_near_the_front(entry.pod) or entry.key in state.hold_cooldowns:
            return None
        if (kind := state.kind(entry)) in self._yielding or kind in self._hopeless:
            return None
        if not holds_in_turn(state, entry):
            return None  # That may depend on its gate, so it says nothing of its kind.
        if not (found := self._space_to_wait_for(entry)):
            self._hopeless.add(kind)
            return None
        node, candidate = found
        # With age, a pod gets a hold that it did not need before, and later its hold turns firm.
        state.reviews += [
            math.ceil(entry.pod.created + wait) for wait in (STARVING_SECONDS, FIRM_SECONDS)
        ]
        self._candidates.mark_awaited(node, candidate.slices)
        self._count_waiting_on(node)
        if candidate.opens_at_once and not self._may_be_jumped(entry, node, candidate.slices[0]):
            return None
        return self._hold(entry, node, candidate)

    def improve(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """Backfills the holds of this priority, which no lower one may. Then yielders go."""
        state, yielders = self._state, []
        if self._windows:
            self._backfill(entries)
        if self._yielding:
            yielders = list(filter(self._is_yielding, state.unplaced(entries)))
            self._has_yielded.update(entry.key for entry in yielders)
        self._yielding, self._hopeless, self._windows = set(), set(), []
        return yielders

    def skip_needless_drains(self, unplaced: Sequence[Entry]) -> None:
        """Only a pod without a gate can take a freed slice before the planner hears of it."""
        if not self._movable_holds:
            return
        ungated = {p for e in unplaced if not e.pod.has_our_gate for p in e.demand.wanted}
        for hold in self._movable_holds:
            node = self._nodes[hold.node]
            if any(reservation.victims for reservation in node.reservations):
                continue  # An eviction may have taken the hold's place, and waits for the drain.
            undrained = {
                Slice(index, instance)
                for index, place in hold.slices
                for gpu in [node.gpus[index]]
                for instance in node.observed.reports[index].layout
                if instance.profile not in ungated
                and not gpu.rules.masks[instance] & gpu.held & ~slots_of(gpu, place)
            }
            self._nodes.put(node._replace(undrained=node.undrained | undrained))

    def _is_yielding(self, entry: Entry) -> bool:
        return bool(self._yielding) and self._state.kind(entry) in self._yielding

    def _spot(self, entry: Entry) -> Spot | None:
        """Beside pods that end when it does if it wants one plain slice, or else the best fit."""
        nodes = self._nodes
        if not (plain := self._state.best(entry)):
            return None
        node, cost, slices, _ = plain
        profile = slices[0].instance.profile
        is_simple = len(slices) == 1 and cost < SWITCHED and nodes.is_only_slices(entry.demand)
        is_kept_ready = cost < CREATED and profile in node.observed.policy.spec.keep_ready
        if is_simple and self._groupings and not is_kept_ready:
            among = self._state.live_nodes_for(entry) & nodes.ordered & ~nodes.best_fit_only
            if node.is_in(among):
                self._groupings -= 1
                cheapest = islice(nodes.cheapest_first(profile, among), NODES_COMPARED)
                return best_spot(entry.pod, cheapest, self._forecast) or Spot(plain, False)
        return Spot(plain, False)

    def _space_to_wait_for(self, entry: Entry) -> tuple[NodeInfo, Candidate] | None:
        pod = entry.pod
        among = self._state.filters.allowed(pod) & self._nodes.ordered
        if not among:
            return None
        self._limit.searches -= 1
        waited, most_idle = max(self._now - pod.created, 0), math.inf
        if waited < STARVING_SECONDS:
            most_idle = entry.demand.compute * (IDLE_SECONDS + waited)
        stored = self._stored_hold(entry)
        earlier = stored and (self._nodes[stored.node], stored.reservation.slices)
        if not (found := self._candidates.best(pod, among, most_idle, earlier)):
            self._state.reviews.append(math.ceil(pod.created + STARVING_SECONDS))
        return found

    def _stored_hold(self, entry: Entry) -> Stored | None:
        stored = self._state.stored.get(entry.key)
        is_hold = stored is not None and stored.reservation.phase is Phase.HELD
        return stored if stored and is_hold and stored.reservation.until > self._now else None

    def _count_waiting_on(self, node: NodeInfo) -> None:
        for level, nodes in enumerate(self._awaited):
            if not node.is_in(nodes):
                self._awaited[level] |= 1 << node.position
                return
        self._awaited.append(1 << node.position)

    def _is_near_the_front(self, pod: Pod) -> bool:
        """Counted among its own nodes, so that one pool's backlog costs another nothing."""
        if id(pod.constraints) not in self._crowded:
            among = self._state.filters.suitable(pod)
            ahead = sum([(among & nodes).bit_count() for nodes in self._awaited])
            if ahead < most_holds(self._nodes, among & self._nodes.ordered):
                return True
            self._crowded.add(id(pod.constraints))
        return _is_firm(pod, self._now)

    def _may_be_jumped(self, entry: Entry, node: NodeInfo, piece: Slice) -> bool:
        """Whether a pod without a gate would be handed the slice in the way, once that is free."""
        pod, gpu = entry.pod, node.gpus[piece.gpu]
        slots, is_starving = (
            slots_of(gpu, piece.instance),
            self._now >= pod.created + STARVING_SECONDS,
        )
        return any(
            turn_of(rival, is_ordered=True) > entry.turn
            and (is_starving or rival.priority < pod.priority)
            and (pod.has_our_gate or blocker.profile not in pod.slices)
            for blocker in gpu.taken
            if gpu.rules.masks[blocker] & slots
            and (rival := self._last_ungated.get(blocker.profile))
        )

    @cached_property
    def _last_ungated(self) -> dict[str, Pod]:
        """By profile, the waiting pod without a gate whose turn is last."""
        entries = [e for e in self._state.entries.in_turn if not e.pod.has_our_gate]
        pods = [entry.pod for entry in self._state.unplaced(entries)]
        return {profile: pod for pod in pods for profile in pod.slices}

    def _hold(self, entry: Entry, node: NodeInfo, candidate: Candidate) -> Hold:
        now, slices, until = (
            self._now,
            tuple(sorted(candidate.slices)),
            expiry(entry, node, self._now),
        )
        if _is_firm(entry.pod, now):
            return hold_on(node, entry, slices, until)
        stored = self._stored_hold(entry)
        if stored and (stored.node, stored.reservation.slices) == (node.name, slices):
            until = stored.reservation.until
        else:
            until = max(until, int(now + 2 * candidate.seconds))
        hold = hold_on(node, entry, slices, min(until, int(now) + LONGEST_HOLD_SECONDS))
        self._movable_holds.append(hold)
        # A switch of MIG mode must not wait for a backfilled pod's own to settle.
        is_open = candidate.window and WHOLE.profile not in entry.demand.wanted
        # A backfilled pod would outlast the pods that can be evicted, and so protect them.
        if is_open and not may_clear(entry.pod, node, slices):
            self._windows.append((candidate.window, hold))
        return hold

    def _backfill(self, entries: Sequence[Entry]) -> None:
        """Lets pods into held space that will have ended before the pods in the way."""
        state = self._state
        by_demand: dict[Demand, list[Entry]] = {}
        for entry in entries:
            by_demand.setdefault(entry.demand, []).append(entry)
        for seconds, hold in sorted(self._windows, key=lambda window: window[0]):
            gpus = self._nodes[hold.node].without_hold(hold).gpus
            fitting = (alike for demand, alike in by_demand.items() if self._fits(gpus, demand))
            guests = [e for alike in fitting for e in alike if self._may_backfill(e, seconds)]
            full: set[Demand] = set()
            for entry in sorted(state.unplaced(guests)):
                pod = entry.pod
                if entry.demand in full or pod.namespace in self._distrusted:
                    continue
                node = self._nodes[hold.node].without_hold(hold)
                choice = choice_on(node, pod.slices, pod.restriction)
                if not choice or choice.cost >= SWITCHED:
                    full.add(entry.demand)
                elif node.is_in(state.filters.allowed(pod)):
                    state.reserve(entry, choice)

    def _may_backfill(self, entry: Entry, seconds: float) -> bool:
        state, duration = self._state, entry.pod.duration
        if entry.gang or not duration or duration > seconds:
            return False
        return entry.key not in state.holds and entry.key not in state.attempts

    def _fits(self, gpus: Gpus, demand: Demand) -> bool:
        self._tries -= 1
        is_plain = self._tries > 0 and self._nodes.is_only_slices(demand)
        return is_plain and fit(gpus, demand.wanted) is not None

    @cached_property
    def _distrusted(self) -> set[str]:
        """The namespaces whose word on durations is worth nothing at present."""
        overdue = (node for node in self._nodes if node.observed.recall(first_overrun) < self._now)
        pods = (pod for node in overdue for pod in node.observed.bound)
        return {pod.namespace for pod in pods if overrun_at(pod) < self._now}


def _is_firm(pod: Pod, now: float) -> bool:
    return now >= pod.created + FIRM_SECONDS
