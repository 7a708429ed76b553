"""Virtual time: who acts when."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from reslice.model.annotations import Spec
from reslice.model.layouts import Layout
from reslice.model.traces import Job, complete
from reslice.planning.plan import Plan, PlanCache, plan
from reslice.planning.replay.cluster import Cluster, Start
from reslice.planning.replay.fleet import Fleet
from reslice.planning.replay.machines import ReplayError
from reslice.planning.replay.objects import UNORDERED, Mode, Objects
from reslice.planning.retries import NO_RETRIES, RetryState
from reslice.planning.snapshot import Snapshot

MAX_FRUITLESS_PLANS = 100
"""In a row, at one instant or on a cluster where nothing runs and nothing more will arrive."""

Decide = Callable[[Snapshot], Plan]


def replay(
    jobs: Iterable[Job], fleet: Fleet, decide: Decide | None = None, mode: Mode = UNORDERED
) -> Iterator[Start]:
    """Yield each pod as it starts. The GPUs begin empty, with MIG on, under one policy.

    `decide` stands in for `plan`, and is also asked for the plans that would only open gates.
    """
    cluster = Cluster(fleet.nodes, [frozenset()] * fleet.gpus_per_node, mode.ordered, mode.dra)
    planner = _Planner(cluster, fleet, decide, mode)
    return _run(cluster, complete(list(jobs), partial(fits_a_node, fleet=fleet)), planner)


def replay_fixed(jobs: Iterable[Job], nodes: int, layouts: Sequence[Layout]) -> Iterator[Start]:
    """The same scheduler and kubelet, on layouts that nobody changes."""
    return _run(Cluster(nodes, layouts), jobs, None)


def fits_a_node(job: Job, fleet: Fleet) -> bool:
    return job.slices <= fleet.grid.by_name[job.profile].limit * fleet.gpus_per_node


class _Planner:
    def __init__(self, cluster: Cluster, fleet: Fleet, decide: Decide | None, mode: Mode) -> None:
        self._cluster, self._grid = cluster, fleet.grid
        self._decide, self._skips_plans = decide or partial(plan, cache=PlanCache()), decide is None
        self._objects = Objects(cluster, fleet, mode)
        self._retries: RetryState = NO_RETRIES
        self.review_at: float | None = None

    def settle(self, now: float) -> Iterator[Start]:
        """Planner, agents and scheduler take turns until none has anything to do."""
        fruitless = 0
        while self._write(now):
            started = self._cluster.schedule(now)
            yield from started
            fruitless = 0 if started else fruitless + 1
            if fruitless == MAX_FRUITLESS_PLANS:
                raise ReplayError(f"the plans do not come to rest at {now} s")

    def _write(self, now: float) -> bool:
        if not self._cluster.waiting:
            self._end_promises()
            return False
        decided = self._decide(self._objects.snapshot(now, self._retries))
        self._retries, self.review_at = decided.retries, decided.review_at
        if self.review_at is not None and self.review_at <= now:
            raise ReplayError(f"the plan at {now} s asks for a review at {self.review_at} s")
        for release in decided.releases:
            self._cluster.ungate(release.pod.name)
        changed = bool(decided.releases)
        for name, spec in decided.specs.items():
            machine = self._objects.machines[name]
            if spec != machine.spec:
                changed |= _is_news(spec, machine.spec)
                machine.comply(spec, self._grid)
        if self._skips_plans:
            self._open_gates(decided)
        return changed

    def _open_gates(self, decided: Plan) -> None:
        """If each waiting pod has a place, the next plan would only find them carved."""
        cluster = self._cluster
        if len(decided.placements) == len(cluster.waiting):
            for name in sorted(cluster.gated):
                cluster.ungate(name)

    def _end_promises(self) -> None:
        """With no keepReady and no waiting pod, that is all that a plan would do."""
        self._retries, self.review_at = NO_RETRIES, None
        for machine in self._cluster.promising:
            bare = replace(machine.spec, reservations=(), drains={}, cooldowns=())
            machine.comply(bare, self._grid)


def _is_news(spec: Spec, before: Spec) -> bool:
    """A hold, or the end of a reservation, gives neither scheduler nor planner anything to do."""
    promised = {reservation for reservation in spec.reservations if not reservation.is_hold}
    is_same = (spec.plan, spec.layouts, spec.drains) == (before.plan, before.layouts, before.drains)
    return not (is_same and promised.issubset(before.reservations))


def _run(cluster: Cluster, jobs: Iterable[Job], planner: _Planner | None) -> Iterator[Start]:
    arrivals = deque(sorted(jobs, key=lambda job: (job.arrival_s, job.name)))
    cluster.gang_sizes.update(job.gang for job in arrivals if job.gang)
    fruitless = 0
    while fruitless < MAX_FRUITLESS_PLANS:
        times = (
            arrivals[0].arrival_s if arrivals else None,
            cluster.next_ending,
            planner.review_at if planner else None,
        )
        if (now := min((at for at in times if at is not None), default=None)) is None:
            return
        cluster.end_pods(now)
        while arrivals and arrivals[0].arrival_s <= now:
            cluster.submit(arrivals.popleft())
        # A device plugin offers a freed slice at once, before the planner hears of it.
        yield from cluster.schedule(now)
        if planner:
            yield from planner.settle(now)
            if cluster.open_freed() and (started := cluster.schedule(now)):
                yield from started
                yield from planner.settle(now)
        fruitless = 0 if arrivals or cluster.running else fruitless + 1
