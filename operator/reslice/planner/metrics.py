"""The planner's metrics. The loop only hands values over; the counting is done for a scrape."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reslice.kube.serving import labelled, zeros
from reslice.model.annotations import State
from reslice.model.layouts import WHOLE, Grid, Instance, Layout
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.profiles import compute_slices
from reslice.model.reasons import Reason
from reslice.model.sharing import Sharing
from reslice.planning.decisions import Victim

MAX_PROFILES = 64
"""Labels come from annotations, in which anyone who may edit a Node can invent names."""
OTHER = "other"
_STATES = frozenset(State)
_WAIT_BUCKETS = (0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 300, 900, 3600, 4 * 3600, 24 * 3600)
_PLAN_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


@dataclass(slots=True)
class _Term:
    """The gauges of one stretch of leadership. A scrape after its end must not show them."""

    is_current: Callable[[], bool]
    planned_at: float
    nodes: tuple[Sequence[Node], Mapping[str, Sequence[str]]] | None = None
    """With the problems of those that are managed."""
    waiting: Mapping[str, int] | None = None
    """By reason."""


class PlannerMetrics(Collector):
    def __init__(self) -> None:
        self._pending_since: dict[str, float] = {}
        self._term = _Term(lambda: False, 0)
        self._evictions = zeros(["preempt", "defragment"])
        self._failures = 0
        self._waited = Histogram(
            "reslice_pod_wait_seconds",
            "Time from pending to bound, of pods that ask for a GPU or a part of one.",
            buckets=_WAIT_BUCKETS,
            registry=None,
        )
        self._durations = Histogram(
            "reslice_plan_duration_seconds",
            "Time that a plan takes, without its writes.",
            buckets=_PLAN_BUCKETS,
            registry=None,
        )
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def note_term(self, term: Callable[[], object]) -> None:
        """`term` is asked again at each scrape, since a stuck loop would not report its end."""
        if not self._term.is_current():
            begun = term()
            self._term = _Term(lambda: begun is not None and term() is begun, time.monotonic())

    @contextmanager
    def planning(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._term.planned_at = time.monotonic()
        self._durations.observe(self._term.planned_at - began)

    def note_failure(self) -> None:
        self._failures += 1

    def note_plan_stands(self) -> None:
        """Nothing has changed, so the last plan is as good as a new one."""
        self._term.planned_at = time.monotonic()

    def note_nodes(self, nodes: Sequence[Node], problems: Mapping[str, Sequence[str]]) -> None:
        self._term.nodes = nodes, problems

    def note_waiting(self, by_reason: Mapping[str, int]) -> None:
        self._term.waiting = by_reason

    def note_pod(
        self, old: Pod | None, new: Pod | None, sharing: Iterable[Sharing], *, is_live: bool
    ) -> None:
        """Times the pod's wait for a node. A change that `is_live` comes from the watch.

        A pod's own timestamps have whole seconds, and include the time behind another's gate. So
        they serve only for a pod that was already waiting when it was listed.
        """
        if new and not new.node:
            self._pending_since.setdefault(new.uid, time.time() if is_live else new.created)
            return
        since = self._pending_since.pop(old.uid, None) if old else None
        # After a gap in the watch, the moment of the binding is unknown.
        if not (new and is_live and self._term.is_current()) or since is None:
            return
        is_shared = any(policy.spec.resource_name in new.requests for policy in sharing)
        if new.slices or new.resource_claims or is_shared:
            self._waited.observe(max(time.time() - since, 0))

    def note_eviction(self, victim: Victim) -> None:
        self._evictions["defragment" if victim.moved else "preempt"] += 1

    async def render(self) -> bytes:
        return await asyncio.to_thread(generate_latest, self._registry)

    def collect(self) -> Iterator[Metric]:
        term = self._term
        leads = term.is_current()
        yield GaugeMetricFamily("reslice_leader", "1 if this planner leads.", leads)
        # A standby shows its counters too, or its first counts as leader would have no rate.
        yield from (*self._waited.collect(), *self._durations.collect())
        text = "Pods evicted for their lower priority, or moved to undo fragmentation."
        yield labelled(CounterMetricFamily, "reslice_evictions", text, "cause", self._evictions)
        text = "Plans that ended in an exception. The log has each traceback."
        yield CounterMetricFamily("reslice_plan_errors", text, self._failures)
        if leads:
            text = "Time since the last plan of this leader, or else since it began to lead."
            age = time.monotonic() - term.planned_at
            yield GaugeMetricFamily("reslice_plan_age_seconds", text, age)
            if term.nodes:
                yield from _of_nodes(*term.nodes)
            if term.waiting is not None:
                text = "Pods that the plan has no place for, by the reason of their Event."
                counts = {str(reason): term.waiting.get(reason, 0) for reason in Reason}
                yield labelled(GaugeMetricFamily, "reslice_waiting_pods", text, "reason", counts)


def _of_nodes(nodes: Sequence[Node], problems: Mapping[str, Sequence[str]]) -> Iterator[Metric]:
    counts = count_slices(nodes)
    text = "Instances that the agents report. A GPU with MIG off has the profile `whole`."
    slices = GaugeMetricFamily("reslice_slices", text, labels=["profile", "state"])
    for labels, count in counts.slices.items():
        slices.add_metric(labels, count)
    yield slices

    text = "Compute slices of the GPUs with MIG on: held, available, or lost to fragmentation."
    by_state = counts.capacity._asdict()
    yield labelled(GaugeMetricFamily, "reslice_mig_compute_slices", text, "state", by_state)

    text = "Nodes that a policy selects. A troubled one has a NodeProblem Event."
    troubled = sum(map(bool, problems.values()))
    states = {"healthy": len(problems) - troubled, "troubled": troubled}
    yield labelled(GaugeMetricFamily, "reslice_managed_nodes", text, "state", states)


class Capacity(NamedTuple):
    """In compute slices: a 3g.40gb has three."""

    held: int = 0
    available: int = 0
    fragmented: int = 0


class SliceCounts(NamedTuple):
    slices: Mapping[tuple[str, str], int]
    """By profile and state."""
    capacity: Capacity


def count_slices(nodes: Iterable[Node]) -> SliceCounts:
    slices: Counter[tuple[str, str]] = Counter()
    total = [0, 0, 0]
    for grid, states, gpus in _alike(nodes):
        for instance, state in states.items():
            slices[instance.profile, state if state in _STATES else OTHER] += gpus
        if grid and WHOLE not in states:
            held = frozenset(i for i, state in states.items() if state != State.FREE)
            total = [n + gpus * more for n, more in zip(total, capacity(grid, held), strict=True)]
    return SliceCounts(_bounded(slices), Capacity(*total))


def _alike(nodes: Iterable[Node]) -> list[tuple[Grid | None, Mapping[Instance, str], int]]:
    """Decoding gives GPUs that are alike the very same objects, so each kind is judged once."""
    counts: Counter[tuple[int, int]] = Counter()
    kinds = {}
    for node in nodes:
        for gpu in node.status.gpus:
            if (states := node.status.states.get(gpu.index)) is not None:
                key = id(gpu.grid), id(states)
                counts[key] += 1
                kinds[key] = gpu.grid, states
    return [(*kinds[key], count) for key, count in counts.items()]


def _bounded(slices: Mapping[tuple[str, str], int]) -> Mapping[tuple[str, str], int]:
    by_profile: Counter[str] = Counter()
    for (profile, _), count in slices.items():
        by_profile[profile] += count
    named = dict(by_profile.most_common(MAX_PROFILES))
    bounded: Counter[tuple[str, str]] = Counter()
    for (profile, state), count in slices.items():
        bounded[profile if profile in named else OTHER, state] += count
    return bounded


@lru_cache(maxsize=1 << 14)
def capacity(grid: Grid, held: Layout) -> Capacity:
    """Of one GPU. A layout that it cannot have counts for nothing."""
    if grid.flaw(held):
        return Capacity()
    whole = max(map(compute_slices, grid.by_name), default=0)
    used, lost = sum(compute_slices(i.profile) for i in held), lost_to_fragmentation(grid, held)
    return Capacity(used, max(whole - used - lost, 0), lost)


def lost_to_fragmentation(grid: Grid, held: Layout) -> int:
    """By how many compute slices a GPU's largest possible new instance falls short of the one
    that it could have if the held instances were in the best places."""
    if_rearranged = _largest_beside(grid, tuple(sorted(instance.profile for instance in held)))
    taken = grid.occupied(held)
    free = (i for i, mask in grid.masks.items() if not mask & taken and not grid.flaw(held | {i}))
    return if_rearranged - max((compute_slices(i.profile) for i in free), default=0)


@lru_cache(maxsize=1 << 12)
def _largest_beside(grid: Grid, profiles: tuple[str, ...]) -> int:
    def size(name: str) -> int:
        return grid.by_name[name].size

    room = grid.width - sum(map(size, profiles))
    for new in sorted(grid.by_name, key=compute_slices, reverse=True):
        # The large ones first: they have the fewest placements, so a dead end shows early.
        wanted = tuple(sorted((*profiles, new), key=lambda name: (-size(name), name)))
        if size(new) <= room and any(grid.arrangements(wanted)):
            return compute_slices(new)
    return 0
