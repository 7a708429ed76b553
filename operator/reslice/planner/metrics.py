"""The planner's metrics. The loop only hands values over; the counting is done for a scrape."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reslice.kube.serving import labelled, zeros
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.reasons import Reason
from reslice.model.sharing import Sharing
from reslice.planner.census import census
from reslice.planner.waits import Waits
from reslice.planning.decisions import Plan, Victim, Waiting
from reslice.planning.snapshot import Snapshot

_WAIT_BUCKETS = (0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 300, 900, 3600, 4 * 3600, 24 * 3600)
_PLAN_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class _Scene(NamedTuple):
    nodes: Sequence[Node]
    waiting: Sequence[Waiting]
    problems: Mapping[str, Sequence[str]]


@dataclass(slots=True)
class _Term:
    """The gauges of one stretch of leadership. A scrape after its end must not show them."""

    is_current: Callable[[], bool]
    planned_at: float
    scene: _Scene | None = None


class PlannerMetrics(Collector):
    def __init__(self) -> None:
        self.waits = Waits()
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

    def note_plan(self, snapshot: Snapshot, plan: Plan) -> None:
        """Only for a plan whose Events are made: the first look at its reasons is costly."""
        self._term.scene = _Scene(snapshot.nodes, plan.waiting, plan.problems)

    def note_pod(self, pod: Pod, sharing: Iterable[Sharing], *, is_live: bool) -> None:
        waited = self.waits.note(pod, is_live=is_live)
        if waited is None or not self._term.is_current():
            return
        if pod.slices or any(policy.spec.resource_name in pod.requests for policy in sharing):
            self._waited.observe(waited)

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
            if term.scene:
                yield from _of_scene(term.scene)


def _of_scene(scene: _Scene) -> Iterator[Metric]:
    counts = census(scene.nodes)
    text = "Instances that the agents report. A GPU with MIG off has the profile `whole`."
    slices = GaugeMetricFamily("reslice_slices", text, labels=["profile", "state"])
    for labels, count in counts.slices.items():
        slices.add_metric(labels, count)
    yield slices

    text = "Compute slices of the GPUs with MIG on: held, available, or lost to fragmentation."
    capacity = counts.capacity._asdict()
    yield labelled(GaugeMetricFamily, "reslice_mig_compute_slices", text, "state", capacity)

    text = "Pods that the plan has no place for, by the reason of their Event."
    reasons = zeros(Reason) | Counter[str](w.reason for w in scene.waiting if w.is_ours)
    yield labelled(GaugeMetricFamily, "reslice_waiting_pods", text, "reason", reasons)

    text = "Nodes that a policy selects. A troubled one has a NodeProblem Event."
    troubled = sum(map(bool, scene.problems.values()))
    nodes = {"healthy": len(scene.problems) - troubled, "troubled": troubled}
    yield labelled(GaugeMetricFamily, "reslice_managed_nodes", text, "state", nodes)
