"""A plan in the making."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from reslice.model.layouts import Slice
from reslice.model.names import DEFAULT_SCHEDULER, PLACEHOLDER_PRIORITY
from reslice.model.placer import ShareGrant
from reslice.model.pods import Pod
from reslice.model.reasons import Reason
from reslice.model.reservations import Cooldown, HoldFor, Phase, Reservation
from reslice.planning.bitsets import NodeMask
from reslice.planning.cache import PlanCache
from reslice.planning.decisions import Hold, Outcome, Placement, Waiting
from reslice.planning.default_preemption import DefaultPreemption
from reslice.planning.demand import Entry, Gang
from reslice.planning.demand.claims import with_selection
from reslice.planning.demand.pods import holding_already
from reslice.planning.gpus.gpuinfo import Gpus
from reslice.planning.nodes.choices import Choice
from reslice.planning.nodes.nodeinfo import NodeInfo
from reslice.planning.snapshot import Pods, Snapshot
from reslice.planning.trials import Trials

RESERVATION_SECONDS = 20
EXPECTED_SECONDS = 60
"""For a pod that has yet to be made: its group must be admitted, or its controller must act."""
HOLD_COOLDOWN_SECONDS = 600
"""After a hold has expired, before its pod gets another."""


class Stored(NamedTuple):
    """A reservation of an earlier plan, and the node whose spec has it."""

    node: str
    reservation: Reservation


@dataclass
class CountedOn:
    """The pods that were not bound to a node, and count some of its idle devices as theirs."""

    pods: dict[str, list[Pod]] = field(default_factory=dict)
    """By node."""
    nodes: NodeMask = 0
    full: dict[Hashable, NodeMask] = field(default_factory=dict)
    """By kind of search, the nodes that have no room beside those devices."""


class CycleState:
    """The nodes as the plan has filled them so far, and the outcome of each entry that has one."""

    def __init__(self, snapshot: Snapshot, cache: PlanCache) -> None:
        self.pods = pods = Pods.of(snapshot.pods)
        self.snapshot = snapshot = replace(snapshot, pods=pods)
        self.now = now = snapshot.now

        (waiting, self.others, *_), self.not_served = cache.pending(snapshot, pods.unbound)
        reserving = [n for n in snapshot.nodes if n.spec.reservations or n.spec.cooldowns]
        self.already_holding = holding_already(reserving, waiting, now)
        """By UID, the node of each pod that only seems to wait."""
        bound, queued = pods.bound, list(waiting.values())
        if self.already_holding:
            bound = dict(bound)
            for uid, name in self.already_holding.items():
                bound[name] = (*bound.get(name, ()), waiting[uid])
            queued = [pod for pod in queued if pod.uid not in self.already_holding]
        self.gangs = cache.gangs(snapshot, chain(queued, self.others.values()), bound)
        self.gang_of = {p.uid: gang for gang in self.gangs.all for p in (*gang.pods, *gang.extras)}
        expected = [pod for gang in self.gangs.all for pod in gang.pods if pod.is_expected]
        if covered := {pod.uid for pod in self.gangs.covered}:
            queued = [pod for pod in queued if pod.uid not in covered]
        self.waiting, queued = [*waiting.values(), *expected], queued + expected
        self.nodes = cache.nodes(snapshot, bound)
        self.filters = cache.filters(snapshot, self.waiting)
        self.entries = cache.queue(queued, self.nodes, self.filters)
        self.default_preemption = DefaultPreemption(self.nodes, self.filters)

        self.stored: dict[str, Stored] = {}
        self.stored_cooldowns: list[tuple[str, Cooldown]] = []
        for node in reserving:
            if info := self.nodes.get(node.name):
                valid = (r for r in node.spec.reservations if not self._is_left_over(info, r))
                self.stored |= {r.uid: Stored(node.name, r) for r in valid}
            if info and not info.observed.policy.spec.dry_run:
                self.stored_cooldowns += [(node.name, it) for it in node.spec.cooldowns]
        self.stored_holds: dict[int, list[Entry]] = {}
        """By priority and in turn, the entries that have one."""
        for entry in self.entries_of(k for k, it in self.stored.items() if it.reservation.is_hold):
            self.stored_holds.setdefault(entry.priority, []).append(entry)
        self.hold_cooldowns = self._hold_cooldowns()
        """By key, the node and the cooldown of each entry that gets no hold for now."""

        present, retries = self._is_present, snapshot.retries
        # The clock may have been set back since.
        self.attempts = {
            key: replace(attempts, last_expiry=min(attempts.last_expiry, int(now)))
            for key, attempts in retries.entries.items()
            if present(key)
        }
        self.lost_slices = {key: n for key, n in retries.lost_slices.items() if present(key)}

        self.outcomes: dict[str, Outcome] = {}
        """By key. A hold is not yet among them, since its entry may still get a place."""
        self.holds: dict[str, Hold] = {}
        self.outdated: dict[str, Pod] = {}
        """By key, the gated pods that were sized for shares which no longer exist."""
        self.since: dict[Hashable, float] = {}
        """For `RetryState`."""
        self.reviews: list[float] = []
        """Times at which the plan may change with nothing else happening."""
        self.trials = Trials(self.nodes, self.filters, self.outcomes)
        self.vacated: set[str] = set()
        """The UIDs of the bound pods that the present trial takes for gone."""
        self.counted_on = CountedOn()

    def entries_of(self, keys: Iterable[str]) -> list[Entry]:
        """Returns, in turn, the entries of these pods, or of the gangs whose minimum they are."""
        entries, found = self.entries, {}
        for key in filter(entries.__contains__, keys):
            if not (gang := self.gang_of.get(key)):
                found[key] = entries[key]
            elif key in gang.together and gang.key not in found:
                found[gang.key] = entries.of_gang(gang)
        return sorted(found.values())

    def members(self, gang: Gang) -> list[Entry]:
        return [self.entries[pod.uid] for pod in gang.pods]

    def unplaced_of(self, gang: Gang) -> list[Entry]:
        """Returns its pods that have no outcome yet, those beyond its minimum included."""
        return self.unplaced([*self.members(gang), *self.extras(gang)])

    def extras(self, gang: Gang) -> list[Entry]:
        return [self.entries[pod.uid] for pod in gang.extras]

    def expiry(self, pod: Pod) -> int:
        """Of a reservation made now. It also caps stored ones, in case the clock was set back."""
        return int(self.now) + (EXPECTED_SECONDS if pod.is_expected else RESERVATION_SECONDS)

    def unplaced(self, entries: Iterable[Entry]) -> list[Entry]:
        outcomes = self.outcomes
        return [e for e in entries if e.key not in outcomes] if outcomes else list(entries)

    def hopeful(self, entries: Sequence[Entry]) -> list[Entry]:
        """Leaves out the entries for which no GPU has room, which is most of a backlog."""
        with_room = set(filter(self.nodes.with_room, {entry.demand for entry in entries}))
        return [e for e in entries if e.demand in with_room or e.key in self.attempts]

    def fallbacks_of(self, entry: Entry) -> Iterator[Entry]:
        """Yields the entry as it would be with each further selection that its claims allow."""
        for pod in (with_selection(entry.pod, it) for it in entry.pod.fallbacks if not entry.gang):
            yield entry._replace(pod=pod, demand=self.nodes.demand_of(pod))

    def kind(self, entry: Entry) -> Hashable:
        """Returns a value that is equal for entries which fit in the same places."""
        is_alone = entry.gang or entry.key in self.attempts
        return entry.key if is_alone else self.filters.kind(entry.pod)

    def kind_of_gang(self, gang: Gang) -> Hashable:
        kinds = [self.filters.kind(entry.pod) for entry in self.members(gang)]
        return tuple(zip(kinds, [gang.together[pod.uid] for pod in gang.pods], strict=True))

    def alike(self, entries: Iterable[Entry]) -> list[list[Entry]]:
        """Groups the entries of one priority by their kind, and keeps their order."""
        groups: dict[Hashable, list[Entry]] = {}
        for entry in entries:
            groups.setdefault(self.kind(entry), []).append(entry)
        return list(groups.values())

    def may_run_on(self, entry: Entry, node: NodeInfo) -> bool:
        return bool(self.filters.allowed(entry.pod, self.nodes.live & 1 << node.position))

    def live_nodes_for(self, entry: Entry) -> NodeMask:
        """Returns where the scheduler's filters allow the entry, and the plan is carried out."""
        return self.filters.allowed(entry.pod, self.nodes.live)

    def best(self, entry: Entry, among: NodeMask = -1) -> Choice | None:
        # Looking for room on a GPU is far cheaper than running the filters.
        if not (with_room := self.nodes.with_room(entry.demand) & self.nodes.live & among):
            return None
        return self.nodes.best(entry, self.filters.allowed(entry.pod, with_room))

    def assume(self, entry: Entry, choice: Choice) -> None:
        """Counts the devices and the node's resources as the entry's, for the rest of this plan."""
        self._assume(entry, choice, None, None)

    def place_unreserved(self, entry: Entry, choice: Choice) -> None:
        """Notes that the entry will get devices that exist, with no help from us."""
        grants = tuple([grant for grant in choice.grants if not grant.spare])
        placement = Placement(entry.pod, choice.node.name, choice.slices, False, None, grants)
        self._assume(entry, choice, placement, None)

    def reserve(
        self,
        entry: Entry,
        choice: Choice,
        until: int | None = None,
        counted: Sequence[Slice] = (),
        cleared: bool = False,
    ) -> None:
        """Gives the entry the place, which is carved if need be.

        Spares are reserved with the entry's own devices, so that it shares their fate. `counted`
        are further devices to reserve, which the node has as taken already.
        """
        pod, node, observed = entry.pod, choice.node, choice.node.observed
        slices, until = tuple(sorted((*choice.slices, *counted))), until or self.expiry(pod)
        missing = [piece.gpu for piece in slices if not observed.exists(piece)]
        if observed.failures and any(map(observed.is_given_up, missing)):
            until = min(until, self._expiry_of_attempt(entry, node, slices))
        trouble = next(filter(None, map(observed.gpu_problems.get, missing)), None)
        grants = tuple([grant for grant in choice.grants if not grant.spare])
        own = _without_spares(pod, node, slices, grants) if observed.owed else slices
        placement = Placement(pod, node.name, own, bool(missing), trouble, grants, cleared)
        # A gated pod goes after the other scheduler's pods, so it needs no help from the agent.
        is_contested = not pod.has_our_gate and any(map(self.entries.is_contested, pod.slices))
        reservation = Reservation(
            pod.key,
            pod.uid,
            slices,
            until,
            assigned=pod.memory_request is not None,
            contested=is_contested or pod.is_expected,
            scheduler=self._scheduler_to_ask(pod) if pod.has_our_gate and pod.may_preempt else "",
        )
        self._assume(entry, choice, placement, reservation)

    def take_back(self, entries: Sequence[Entry], gpus: Mapping[int, Gpus]) -> None:
        """Undoes `reserve` for independent entries that want only slices.

        `gpus` has their nodes' GPUs without them, by position: a taken slice has destroyed the idle
        ones in its way, which the node no longer shows.
        """
        keys = {entry.key for entry in entries}
        for position, before in gpus.items():
            node = self.nodes.at(position)
            for pod in (it.pod for it in node.placements if it.pod.uid in keys):
                self.filters.forget(pod, position)
                del self.outcomes[pod.uid]
            node = node._replace(
                gpus=before,
                placements=tuple([it for it in node.placements if it.pod.uid not in keys]),
                reservations=tuple([it for it in node.reservations if it.uid not in keys]),
            )
            self.nodes.put(node, makes_room=True)

    def holds_with(self, key: str) -> list[Hold]:
        """Returns the pod's hold, and those of the rest of its gang."""
        keys = self.gang_of[key].together if key in self.gang_of else [key]
        return [self.holds[each] for each in keys if each in self.holds]

    def end_hold(self, key: str) -> None:
        hold = self.holds.pop(key)
        self.nodes.put(self.nodes[hold.node].without_hold(hold), makes_room=True)

    def mark_waiting(self, entry: Entry, reason: Reason, message: str) -> None:
        """Notes that the entry waits for a cause of its own, rather than for lack of room."""
        self.outcomes[entry.key] = Waiting(entry.pod, reason, message)

    def has_lasted(self, condition: Hashable, seconds: float) -> bool:
        """Notes that the condition holds, and tells whether it has in every plan for that long."""
        since = min(self.snapshot.retries.since.get(condition, self.now), self.now)
        self.since[condition] = since
        self.reviews.append(since + seconds)
        return self.now >= since + seconds

    def store(self, name: str, cooldown: Cooldown) -> None:
        node = self.nodes[name]
        self.nodes.put(node._replace(cooldowns=(*node.cooldowns, cooldown)))

    def _assume(
        self,
        entry: Entry,
        choice: Choice,
        placement: Placement | None,
        reservation: Reservation | None,
    ) -> None:
        # The choice may have been made on a trial's version of the node.
        node = self.nodes.at(choice.node.position).assume(choice.slices, choice.grants)
        if placement:
            self.outcomes[entry.key] = placement
            reservations = (*node.reservations, reservation) if reservation else node.reservations
            node = node._replace(
                placements=(*node.placements, placement), reservations=reservations
            )
        self.filters.assume(entry.pod, node.position)
        self.nodes.put(node)

    def _scheduler_to_ask(self, pod: Pod) -> str:
        """Only one that could find a victim. A lower pod that still waits may be bound first."""
        if pod.priority >= PLACEHOLDER_PRIORITY:
            return ""  # Its own nomination would count against the probe.
        is_lowest = pod.priority <= self.entries.in_turn[-1].pod.priority
        if is_lowest and not self.default_preemption.outranks_a_holder(pod):
            return ""
        return pod.own_scheduler or DEFAULT_SCHEDULER

    def _expiry_of_attempt(self, entry: Entry, node: NodeInfo, slices: tuple[Slice, ...]) -> int:
        """With nowhere better to go, a failing carve runs its course and is not begun anew."""
        name, old = self.stored.get(entry.key) or (None, None)
        is_same = old and not old.is_hold and (name, old.slices) == (node.name, slices)
        return old.until if old and is_same and old.until > self.now else self.expiry(entry.pod)

    def _is_left_over(self, node: NodeInfo, reservation: Reservation) -> bool:
        """Whether its pod holds other slices by now, or it is for a carve that a dry run forbids.

        A write that removes it may have failed.
        """
        observed, at = node.observed, self.already_holding.get(reservation.uid)
        if observed.policy.spec.dry_run:
            only_steers = (
                observed.sharing.rules and reservation.assigned and not reservation.is_hold
            )
            if not (only_steers and all(map(observed.exists, reservation.slices))):
                return True
        return at is not None and (at != node.name or reservation.is_hold)

    def _is_present(self, key: str) -> bool:
        return key in self.entries or key in self.already_holding

    def _hold_cooldowns(self) -> dict[str, tuple[str, Cooldown]]:
        expired = [
            (name, Cooldown(HoldFor(hold.pod, hold.uid), hold.until + HOLD_COOLDOWN_SECONDS))
            for name, hold in self.stored.values()
            if hold.phase is Phase.HELD and hold.until <= self.now
        ]
        latest = int(self.now) + HOLD_COOLDOWN_SECONDS
        return {
            subject.uid: (name, Cooldown(subject, min(until, latest)))
            for name, (subject, until, *_) in (*self.stored_cooldowns, *expired)
            if isinstance(subject, HoldFor) and until > self.now and subject.uid in self.entries
        }


def _without_spares(
    pod: Pod, node: NodeInfo, slices: tuple[Slice, ...], grants: Sequence[ShareGrant]
) -> tuple[Slice, ...]:
    own = (
        piece
        for profile, count in pod.slices.items()
        if profile not in node.pool.kinds
        for piece in [s for s in slices if node.pool.device(s).kind == profile][-count:]
    )
    return tuple(sorted([*own, *(grant.place for grant in grants)]))
