"""`plan(snapshot)`: which pod gets which devices, and what must be carved for that.

Each waiting pod, or gang, is an `Entry`. They go by priority, and within one by age and size. One
takes its cheapest place among the nodes that the scheduler would allow, and gets a `Reservation`
for it. The node's spec then lists the slice, its agent carves it, and the scheduler binds the pod.
An entry without a place may have space held for it, or pods evicted.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import repeat
from operator import attrgetter

from reslice.model.annotations import Spec
from reslice.model.names import EXPECTED
from reslice.planning.bitsets import NodeMask, union
from reslice.planning.cache import PlanCache
from reslice.planning.decisions import (
    Change,
    Eviction,
    GangOutcome,
    Hold,
    Outcome,
    Placement,
    Release,
    Unplaced,
    Waiting,
)
from reslice.planning.demand import Entry, Gang
from reslice.planning.demand.pods import covered, unplannable
from reslice.planning.demand.warm import launch_problems
from reslice.planning.discovery import discover_profiles
from reslice.planning.explain import Explanation
from reslice.planning.gangs.placing import GangPlacer
from reslice.planning.gangs.waiting import GangWaits
from reslice.planning.gates import open_gates
from reslice.planning.gc_pause import gc_paused
from reslice.planning.holds import open_hold, open_holds, resume_holds, store_cooldowns
from reslice.planning.nodes.failures import Failures
from reslice.planning.placement import (
    dry_run,
    place,
    place_fallbacks,
    place_for_preemption,
    take_over_carves,
)
from reslice.planning.preemption import Preemptor
from reslice.planning.promises import keep_promises
from reslice.planning.retries import RetryState
from reslice.planning.snapshot import Snapshot
from reslice.planning.specs import is_settled, spec_of, with_sharing
from reslice.planning.state import CycleState
from reslice.planning.strategies import Strategy
from reslice.planning.strategies.best_fit import BestFit
from reslice.planning.strategies.ordered import Ordered
from reslice.planning.strategies.overtaken import Overtaken

__all__ = ["Plan", "PlanCache", "plan"]


@dataclass(frozen=True)
class Plan:
    outcomes: Mapping[str, Outcome]
    """By UID, one for each pod that waits for devices. `explanation` puts them into words."""
    placements: tuple[Placement, ...]
    holds: tuple[Hold, ...]
    gangs: tuple[GangOutcome, ...]
    """Only these have the places and holds of pods that have yet to be made."""
    evictions: tuple[Eviction, ...]
    """Each has a hold."""
    releases: tuple[Release, ...]
    changes: tuple[Change, ...]
    """How the wanted layouts differ from what exists."""
    dry_run_changes: tuple[Change, ...]
    """The same for nodes under `dryRun`, where nothing is written."""
    specs: Mapping[str, Spec]
    """What each node's spec annotations should say, where they should change."""
    problems: Mapping[str, tuple[str, ...]]
    """What is wrong on each managed node."""
    retries: RetryState
    """For the next snapshot."""
    review_at: float | None
    """The next deadline. Forecasts under `ordered` also drift with time, which this leaves out."""
    _explain: Callable[[], Explanation] = field(compare=False, repr=False)

    @cached_property
    def explanation(self) -> Explanation:
        return self._explain()

    @cached_property
    def waiting(self) -> tuple[Waiting, ...]:
        """Every pod without a place, with its reason in words. For a backlog that takes long."""
        with gc_paused():
            return tuple(filter(None, map(self.explanation.waiting, self.outcomes)))


@gc_paused()
def plan(snapshot: Snapshot, cache: PlanCache | None = None) -> Plan:
    """The same snapshot always gives the same plan. The `cache` of the last one only saves time."""
    cache = cache or PlanCache()
    state = CycleState(snapshot, cache)
    gangs = GangPlacer(state)
    keep_promises(state, gangs)
    best_fit, ordered = BestFit(state), Ordered(state)
    preemptor, overtaken = Preemptor(state), Overtaken(state)
    gang_waits = GangWaits(state, gangs, preemptor)

    unplaced: list[Entry] = []
    for tier in state.entries.tiers(state.gang_of):
        resume_holds(state, tier[0].priority, preemptor, gang_waits)
        queued = [e for e in tier if e.key not in state.outcomes and e.key not in state.holds]
        for strategy, entries in _by_strategy(state, queued, best_fit, ordered):
            _serve(state, entries, strategy, gangs)
        place_fallbacks(state, tier)
        take_over_carves(state, tier)
        place_for_preemption(state, tier, gangs)
        dry_run(state, queued, gangs)
        open_holds(state, gang_waits.holds(state.unplaced(tier) if state.gang_of else ()))
        unplaced += (left_over := state.unplaced(tier))
        open_holds(state, preemptor.preempt(left_over))
        open_holds(state, overtaken.holds(state.unplaced(queued)))

    # Moves come last, because replacements may count only on what every waiting pod has left.
    ordered.skip_needless_drains(unplaced)
    open_holds(state, preemptor.defragment(unplaced))
    unplaced += gang_waits.unplaced
    discover_profiles(state, unplaced)
    return _conclude(state, unplaced, preemptor, cache)


def _by_strategy(
    state: CycleState, entries: list[Entry], best_fit: BestFit, ordered: Ordered
) -> Iterator[tuple[Strategy, list[Entry]]]:
    if not state.nodes.ordered:
        yield best_fit, entries
        return
    yield best_fit, [entry for entry in entries if not entry.is_ordered]
    yield ordered, [entry for entry in entries if entry.is_ordered]


def _serve(state: CycleState, entries: list[Entry], strategy: Strategy, gangs: GangPlacer) -> None:
    if not entries:
        return
    for entry in strategy.turns(entries):
        if not place(state, entry, strategy, gangs) and (hold := strategy.no_fit(entry)):
            open_hold(state, hold)
    for entry in strategy.improve(entries):
        place(state, entry, strategy, gangs)


def _conclude(
    state: CycleState, unplaced: Sequence[Entry], preemptor: Preemptor, cache: PlanCache
) -> Plan:
    """Opens gates, and turns each node that the plan has touched into its spec."""
    snapshot, nodes, now = state.snapshot, state.nodes, state.now
    preemptor.conclude()
    store_cooldowns(state)
    releases, autoscaling = open_gates(state)

    changes: dict[bool, list[Change]] = {False: [], True: []}
    specs: dict[str, Spec] = {}
    failures: dict[str, Failures] = {}
    problems: dict[str, tuple[str, ...]] = dict.fromkeys(nodes.names, ())
    wanted_whole = _wanted_whole(state, unplaced)
    for node in nodes.among(nodes.by(is_settled).get(False, 0)):
        observed = node.observed
        its_changes, spec = spec_of(node, now, may_switch=not node.is_in(wanted_whole))
        changes[observed.policy.spec.dry_run] += its_changes
        specs |= {node.name: spec} if spec else {}
        failures |= {node.name: observed.failures} if observed.failures else {}
        problems[node.name] = (*observed.problems, *launch_problems(observed))
        state.reviews += observed.reviews
        state.reviews += [it.until for it in node.reservations] + [
            it.until for it in node.cooldowns
        ]
    others = snapshot.nodes if len(nodes) < len(snapshot.nodes) else ()
    for unmanaged in (node for node in others if node.name not in problems):
        spec = with_sharing(Spec(unmanaged.spec.plan), cache.sharing_index.of(unmanaged))
        specs |= {} if spec == unmanaged.spec else {unmanaged.name: spec}

    told = *unplannable(state.others.values(), snapshot), *state.not_served
    outcomes = state.outcomes | {it.pod.uid: it for it in told}
    outcomes.update(zip(map(attrgetter("key"), unplaced), repeat(Unplaced.NO_ROOM)))
    outcomes.update(state.holds)
    outcomes.update({it.pod.uid: it for it in covered(state.gangs.covered)})
    gangs, of_pods = tuple([_outcome_of(gang, outcomes) for gang in state.gangs.all]), outcomes
    if any(gang.expected for gang in gangs):
        of_pods = {key: it for key, it in outcomes.items() if not key.startswith(EXPECTED)}
    placed = [it for it in state.outcomes.values() if isinstance(it, Placement)]
    return Plan(
        outcomes=of_pods,
        placements=tuple([it for it in placed if not it.pod.is_expected]),
        holds=tuple([it for it in state.holds.values() if not it.pod.is_expected]),
        gangs=gangs,
        evictions=tuple(preemptor.evictions.values()),
        releases=releases,
        changes=tuple(changes[False]),
        dry_run_changes=tuple(changes[True]),
        specs=specs,
        problems=problems,
        retries=RetryState(
            state.attempts,
            failures,
            state.lost_slices,
            preemptor.drained,
            autoscaling,
            state.since,
        ),
        review_at=min([at for at in state.reviews if at > now], default=None),
        _explain=partial(Explanation, state, outcomes, preemptor, cache.for_reasons),
    )


def _outcome_of(gang: Gang, outcomes: Mapping[str, Outcome]) -> GangOutcome:
    own = [outcomes[pod.uid] for pod in gang.pods]
    placements = tuple([it for it in own if isinstance(it, Placement)])
    holds = tuple([it for it in own if isinstance(it, Hold)])
    return GangOutcome(gang.key, gang.group, gang.pods, placements, holds)


def _wanted_whole(state: CycleState, unplaced: Sequence[Entry]) -> NodeMask:
    """Returns the nodes where keepReady must not turn MIG on, since a pod may wait for the GPU."""
    nodes = state.nodes
    if not (nodes.auto and any(policy.spec.keep_ready for policy in state.snapshot.policies)):
        return 0
    others = (entry for entry in unplaced if not nodes.is_only_slices(entry.demand))
    return union(state.filters.allowed(entry.pod) for entry in others)
