"""The cheapest set in the cluster: the lowest priority, and then the fewest pods."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from reslice.model.layouts import WHOLE, Slice
from reslice.model.pods import Pod, Tenure
from reslice.model.policies import EvictionMode, MigMode
from reslice.model.selectors import selects
from reslice.planning.decisions import Eviction, Hold, Victim
from reslice.planning.eviction.clearing import Clearance, Clearer, Steps
from reslice.planning.eviction.limits import Allowance
from reslice.planning.eviction.moves import Mover
from reslice.planning.eviction.tenants import (
    HOPELESS,
    Candidates,
    Tenants,
    cost_of,
    highest_level_below,
    tenants_of,
)
from reslice.planning.gpus.fitting import compute_of, largest_profile
from reslice.planning.gpus.spaces import GpuInfo, Gpus
from reslice.planning.memo import Memo
from reslice.planning.nodes.sites import Site
from reslice.planning.placing.draft import Draft
from reslice.planning.placing.regions import closing
from reslice.planning.sharing.grants import suitable_gpus
from reslice.planning.snapshot import Snapshot

STEPS = 30_000
"""For a whole plan. Each pod may use half of what is left."""
STEPS_TO_IMPROVE = 3000
"""Once a pod has a set."""
LEAVING_SECONDS = 120
"""A terminating pod is waited for if its grace period ends this soon."""
OVERDUE_SECONDS = 60

_NODES_PER_STEP = 8


class Found(NamedTuple):
    site: Site
    slices: tuple[Slice, ...]
    victims: tuple[Pod, ...]


def is_preempted(victim: Pod, pod: Pod) -> bool:
    return pod.may_preempt and victim.priority < pod.priority


def may_evict(victim: Pod, pod: Pod, moves: bool) -> bool:
    if victim.tenure is Tenure.FIXED:
        return False
    if any(selects(term.peers.selector, victim.labels) for term in pod.constraints.affinity):
        return False
    is_moved = moves and victim.tenure is Tenure.MOVABLE and _standing(victim) < _standing(pod)
    return is_moved or is_preempted(victim, pod)


def may_clear(pod: Pod, site: Site, slices: Iterable[Slice]) -> bool:
    """Whether it has the right to evict every pod in those slots, budgets and rate aside."""
    if (mode := site.survey.policy.spec.eviction) == EvictionMode.NEVER:
        return False
    tenants, moves = tenants_of(site.survey), mode == EvictionMode.DEFRAGMENT
    blockers = (
        tenants.get(gpu, {}).get(other)
        for gpu, place in slices
        for space in [site.spaces[gpu]]
        for other in space.taken
        if space.rules.masks[other] & space.rules.masks[place]
    )
    return all(b and (b.terminating or may_evict(b, pod, moves)) for b in blockers)


def _standing(pod: Pod) -> tuple[int, bool, int]:
    """It falls along every chain of victims and their replacements, so none is a cycle."""
    return pod.priority, pod.tenure is not Tenure.MOVABLE, compute_of(pod.slices)


def moved_among(victims: Iterable[Pod], pod: Pod) -> list[Pod]:
    return [v for v in victims if not v.terminating and not is_preempted(v, pod)]


def slices_of(site: Site, victims: Collection[str]) -> Iterator[tuple[Slice, Pod]]:
    for gpu, known in tenants_of(site.survey).items():
        yield from ((Slice(gpu, i), pod) for i, pod in known.items() if pod.uid in victims)


def closed_for(
    site: Site, slices: Collection[Slice], victims: Collection[str]
) -> dict[int, GpuInfo]:
    """More than their slots: a limit, as on the media engines, reaches across the GPU."""
    after = dict(closing(site.spaces, slices, True))
    gpus = {piece.gpu for piece in slices}
    theirs = [piece for piece, _ in slices_of(site, victims)]
    is_limited = any("+me" in piece.instance.profile for piece in slices)
    if is_limited or any("+me.all" in piece.instance.profile for piece in theirs):
        theirs = [Slice(gpu, WHOLE) for gpu in gpus]
    for gpu, instance in (piece for piece in theirs if piece.gpu in gpus):
        after[gpu] = after[gpu].but(closed=after[gpu].closed | after[gpu].rules.masks[instance])
    return after


def described(pod: Pod, found: Found) -> Eviction:
    site, slices, victims = found
    moved = {victim.uid for victim in moved_among(victims, pod)}
    entries = (
        Victim(v, tuple(sorted(piece for piece, _ in slices_of(site, {v.uid}))), v.uid in moved)
        for v in sorted(victims, key=lambda victim: victim.key)
    )
    return Eviction(pod, site.name, slices, tuple(entries))


class Finder:
    def __init__(self, draft: Draft, snapshot: Snapshot, allowance: Allowance, nodes: int) -> None:
        """Replacements may go to `nodes`."""
        self.draft, self._board, self.allowance = draft, draft.board, allowance
        self.mover = Mover(draft, snapshot, nodes)
        self.steps = Steps(STEPS)
        self.spared = set(snapshot.refusals)
        """The UIDs of pods that no set may include."""
        self.spoken_for: set[tuple[str, int]] = set()
        """The GPUs that are being cleared."""
        self._rankings = Memo(self._cheapest_first)

    def find(self, pod: Pod, nodes: int, moves: bool) -> Found | None:
        # The scheduler will preempt a pod that has its claim anyway, so that one's place is best.
        holders = {other.uid for other in self._board.filters.claim_holders(pod) if other.slices}
        found = self._find(pod, nodes, moves, holders) if holders else None
        return found or self._find(pod, nodes, moves, set())

    def _find(self, pod: Pod, nodes: int, moves: bool, including: Set[str]) -> Found | None:
        board = self._board
        if not (moves or pod.may_preempt) or not board.shared_kinds.isdisjoint(pod.slices):
            return None
        key = largest_profile(pod.slices), highest_level_below(pod, moves), moves, nodes
        # Resources are judged set by set, since the victims free some.
        nodes &= board.filters.allowed(replace(pod, requests={}))
        if not nodes or (self.steps.left <= 0 and key not in self._rankings):
            return None
        ranking = self._rankings[key]
        search = _Search(self, pod, moves, including, Steps(share := self.steps.left // 2))
        with self._without_hold(pod):
            for least, site in ranking:
                if least >= search.cost or search.steps.left <= search.last_step:
                    break
                if site.is_in(nodes):
                    search.try_on(site)
        self.steps.left -= share - search.steps.left
        return search.best

    @contextmanager
    def _without_hold(self, pod: Pod) -> Iterator[None]:
        """The space that it has been waiting for may be where the replacements would go."""
        board = self._board
        own = [(board.by_name[h.node], h.slices) for h in self.draft.holds if h.pod.uid == pod.uid]
        before = [(site, site.spaces) for site, _ in own]
        for site, slices in own:
            board.rearrange(site, closing(site.spaces, slices, False))
        yield
        for site, spaces in before:
            board.rearrange(site, spaces)

    def outranked_holds(self, pod: Pod, site: Site) -> list[Hold]:
        """Those of pods behind it that merely wait for others to end."""
        ordinary = {r.uid for r in site.reservations if r.held and not r.victims}
        holds = (hold for hold in self.draft.holds if hold.pod.uid in ordinary) if ordinary else ()
        turn_of = self._board.turn_of
        return [hold for hold in holds if turn_of(hold.pod) > turn_of(pod)]

    def _cheapest_first(self, key: tuple[str, int, bool, int]) -> Candidates:
        profile, ceiling, moves, nodes = key
        sites = [site for site in self._board.sites if site.is_in(nodes)]
        self.steps.left -= len(sites) // _NODES_PER_STEP
        return Candidates(sites, profile, ceiling, moves)

    def usable(self, pod: Pod, site: Site) -> Gpus:
        """The GPUs that could serve the pod once they are clear."""
        survey, spaces = site.survey, site.spaces
        for hold in self.outranked_holds(pod, site):
            spaces = closing(spaces, hold.slices, False)
        lapses = self.draft.lapses.get(pod.uid)
        failed = lapses.failed_gpus if lapses else ()
        enables = survey.policy.spec.mig_mode == MigMode.ENABLE
        return {
            gpu: space
            for gpu, space in suitable_gpus(
                pod.memory_request, survey.node, site.pool, spaces
            ).items()
            if survey.policy.spec.covers(gpu)
            and (site.name, gpu) not in self.spoken_for
            and (site.name, gpu) not in failed
            # It would have MIG turned on as soon as it is idle.
            and not (gpu in survey.recorded or (enables and gpu in survey.switched_off))
        }

    def frees_enough(self, pod: Pod, site: Site, victims: Collection[Pod]) -> bool:
        lacking = self._board.filters.lacking(pod, site.position)
        return all(sum(v.requests.get(name, 0) for v in victims) >= n for name, n in lacking)


class _Search:
    """For one pod, node after node."""

    def __init__(
        self, finder: Finder, pod: Pod, moves: bool, including: Set[str], steps: Steps
    ) -> None:
        """`including` are the UIDs of pods that a set must have among its victims."""
        self._including = including
        self._finder, self._pod, self._moves, self.steps = finder, pod, moves, steps
        self.best: Found | None = None
        self.cost = HOPELESS
        self.last_step = 0
        self._has_room: dict[object, bool] = {}

    def try_on(self, site: Site) -> None:
        finder, pod = self._finder, self._pod
        if not site.survey.has_table or not site.debt.keys().isdisjoint(pod.slices):
            return
        spaces = finder.usable(pod, site)
        clearer = Clearer(spaces, self._candidates(site), finder.allowance.covers, self.steps)
        for clearance in clearer.clearances(pod.slices, lambda: self.cost):
            if self._is_sound(site, clearance):
                victims = tuple(clearance.victims.values())
                self.best = Found(site, tuple(sorted(clearance.slices)), victims)
                self.cost = cost_of(victims)
                self.last_step = max(self.last_step, self.steps.left - STEPS_TO_IMPROVE)

    def _candidates(self, site: Site) -> Tenants:
        """A freed slice that has to stand in for a faulty one never goes."""
        survey, tenants = site.survey, tenants_of(site.survey)
        needed: Mapping[str, int] = survey.owed if survey.is_impaired else {}
        self.steps.left -= sum(map(len, tenants.values())) // 4
        return {
            gpu: {i: pod for i, pod in known.items() if i.profile not in needed and self._may(pod)}
            for gpu, known in tenants.items()
        }

    def _may(self, victim: Pod) -> bool:
        finder, pod = self._finder, self._pod
        if victim.uid in finder.spared:
            return False
        if victim.terminating:
            return -OVERDUE_SECONDS < victim.leaves_at - finder.draft.now <= LEAVING_SECONDS
        if not may_evict(victim, pod, self._moves):
            return False
        if is_preempted(victim, pod):
            return True
        if (
            kind := (id(victim.requests), victim.constraints, victim.memory_request)
        ) not in self._has_room:
            self.steps.left -= 5
            self._has_room[kind] = finder.mover.has_room(victim)
        return self._has_room[kind]

    def _is_sound(self, site: Site, clearance: Clearance) -> bool:
        finder, pod, victims = self._finder, self._pod, clearance.victims.values()
        if not self._including <= clearance.victims.keys():
            return False
        if not victims or not finder.frees_enough(pod, site, victims):
            return False
        if not (moved := moved_among(victims, pod)):
            return True
        held = closed_for(site, clearance.slices, clearance.victims)
        return self.steps.left > 0 and finder.mover.all_fit(
            pod, site, held, victims, moved, self.steps
        )
