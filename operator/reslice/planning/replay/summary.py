"""The figures of one replay, and its log."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from reslice.model.profiles import compute_slices
from reslice.model.traces import Job
from reslice.planning.replay.cluster import Start
from reslice.planning.replay.fleet import Fleet


@dataclass(frozen=True, slots=True)
class Summary:
    """Waits are those of the pods that ran, and None where none did."""

    pods: int
    unstarted: int
    wait_mean_s: float | None
    wait_p95_s: float | None
    wait_max_s: float | None
    wait_slice_weighted_s: float | None
    wait_work_weighted_s: float | None
    wait_by_profile_s: Mapping[str, float | None]
    wait_worst_profile_s: float | None
    makespan_s: float | None
    utilisation: float
    """The compute that running pods asked for, as a share of all, until the last pod ends."""
    utilisation_until_last_arrival: float


def compute_of(job: Job) -> int:
    return compute_slices(job.profile) * job.slices


def total_compute(fleet: Fleet) -> int:
    return fleet.nodes * fleet.gpus_per_node * max(map(compute_slices, fleet.grid.by_name))


def summarise(jobs: Collection[Job], starts: Collection[Start], fleet: Fleet) -> Summary:
    waits = {start.job: start.start_s - start.job.arrival_s for start in starts}
    ordered = sorted(waits.values())
    first, last = min(job.arrival_s for job in jobs), max(job.arrival_s for job in jobs)
    end = max([last, *(start.end_s for start in starts)])

    def mean_wait(weight: Callable[[Job], float], profile: str | None = None) -> float | None:
        weights = {job: weight(job) for job in waits if profile in (None, job.profile)}
        total = sum(share * waits[job] for job, share in weights.items())
        return round(total / sum(weights.values()), 1) if weights else None

    def percentile(percent: int) -> float | None:
        return round(ordered[math.ceil(percent * len(ordered) / 100) - 1], 1) if ordered else None

    def utilisation(until: float) -> float:
        used = sum(compute_of(s.job) * max(min(s.end_s, until) - s.start_s, 0) for s in starts)
        return round(used / (total_compute(fleet) * (until - first)), 4) if until > first else 0.0

    present = {job.profile for job in jobs}
    by_profile = {p: mean_wait(lambda _: 1, p) for p in fleet.grid.by_name if p in present}
    return Summary(
        pods=len(jobs),
        unstarted=len(jobs) - len(starts),
        wait_mean_s=mean_wait(lambda _: 1),
        wait_p95_s=percentile(95),
        wait_max_s=percentile(100),
        wait_slice_weighted_s=mean_wait(compute_of),
        wait_work_weighted_s=mean_wait(lambda job: compute_of(job) * job.duration_s),
        wait_by_profile_s=by_profile,
        wait_worst_profile_s=max((w for w in by_profile.values() if w is not None), default=None),
        makespan_s=round(end - first, 1) if starts else None,
        utilisation=utilisation(end),
        utilisation_until_last_arrival=utilisation(last),
    )


def format_log(starts: Iterable[Start]) -> str:
    records = (
        {
            "pod": start.job.name,
            "start_s": start.start_s,
            "node": start.node,
            "slices": [{"gpu": gpu, "start": instance.start} for gpu, instance in start.slices],
        }
        for start in starts
    )
    return "".join(json.dumps(record) + "\n" for record in records)
