"""What the same pods would get without reslice."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from reslice.model.layouts import WHOLE, Layout
from reslice.model.profiles import compute_slices, variant
from reslice.model.traces import Job, complete
from reslice.planning.replay.cluster import Start
from reslice.planning.replay.fleet import Fleet
from reslice.planning.replay.timeline import replay_fixed

StandIns = Mapping[tuple[str, int], str]
"""For a request (profile and count), the profile that serves it. Absent if none can."""


def replay_whole(jobs: Collection[Job], fleet: Fleet) -> Iterator[Start]:
    """One whole GPU for each slice that a pod asks for."""
    wholes = {(job.profile, job.slices): WHOLE.profile for job in jobs}
    return _replay_as(jobs, wholes, fleet, [frozenset({WHOLE})] * fleet.gpus_per_node)


def replay_static(
    jobs: Collection[Job], fleet: Fleet, layouts: Sequence[Layout]
) -> Iterator[Start]:
    return _replay_as(jobs, stand_ins(jobs, fleet, layouts), fleet, layouts)


def stand_ins(jobs: Collection[Job], fleet: Fleet, layouts: Sequence[Layout]) -> StandIns:
    """Where a node lacks a pod's slices, its owner would ask for the next larger ones."""
    stock = Counter(instance.profile for layout in layouts for instance in layout)
    size = {name: profile.size for name, profile in fleet.grid.by_name.items()}
    chosen = {}
    for wanted, count in {(job.profile, job.slices) for job in jobs}:
        enough = [
            profile
            for profile in stock
            if stock[profile] >= count
            and compute_slices(profile) >= compute_slices(wanted)
            and size[profile] >= size[wanted]
            and variant(profile) == variant(wanted)
        ]
        if enough:
            chosen[wanted, count] = min(enough, key=lambda p: (compute_slices(p), size[p]))
    return chosen


def _replay_as(
    jobs: Collection[Job], served_by: StandIns, fleet: Fleet, layouts: Sequence[Layout]
) -> Iterator[Start]:
    """Each start names the pod as it was asked for, so that only that much counts as used."""
    asked = {job.name: job for job in jobs}
    served = complete(jobs, lambda job: (job.profile, job.slices) in served_by)
    rewritten = [job._replace(profile=served_by[job.profile, job.slices]) for job in served]
    for start in replay_fixed(rewritten, fleet.nodes, layouts):
        yield start._replace(job=asked[start.job.name])
