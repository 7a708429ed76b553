"""Volcano's PodGroups, with their Queues and Jobs.

Volcano admits a group only once the cluster's allocatable covers its `minResources`, and makes a
Job's pods only then. So the slices have to come first.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec import field

from reslice.model.limits import MAX_EXPECTED_PODS
from reslice.model.memberships import System
from reslice.model.names import GPU_TAINT
from reslice.model.neighbours.objects import (
    Count,
    Fields,
    Lookup,
    Neighbour,
    PodGroup,
    PodSet,
    Template,
    check_templates,
    devices_in,
)
from reslice.model.pod_object import Quantities, Toleration
from reslice.model.quantities import amounts

_ADDED_TOLERATIONS = (Toleration(GPU_TAINT, "Exists", effect="NoSchedule"),)
"""Admission may add it to the pods, and it is in no template."""


class _QueueSpec(Fields, frozen=True):
    capability: Quantities = field(default_factory=dict)


class _QueueStatus(Fields, frozen=True):
    state: str = ""
    allocated: Quantities = field(default_factory=dict)


class VolcanoQueue(Neighbour, frozen=True):
    spec: _QueueSpec = _QueueSpec()
    status: _QueueStatus = _QueueStatus()

    def __post_init__(self) -> None:
        amounts(self.spec.capability), amounts(self.status.allocated)

    def refusal(self, wanted: Mapping[str, int], minimums: Mapping[str, Counter[str]]) -> str:
        """`minimums` has, by phase, the sum of its groups' `minResources`."""
        name, admitted = self.metadata.name, minimums.get("Inqueue", Counter())
        allocated = Counter(amounts(self.status.allocated))
        if "Running" in minimums:  # What a job holds beyond its minimum can be taken back.
            allocated &= minimums["Running"]
        if self.status.state not in ("", "Open"):
            return f"its Queue {name} is not open"
        for resource, most in amounts(self.spec.capability).items():
            left = max(most - allocated[resource] - admitted[resource], 0)
            if wanted.get(resource, 0) > left:
                unit = "m" * (resource == "cpu")
                return (
                    f"the capability of its Queue {name} leaves {left}{unit} {resource}, and it "
                    f"needs {wanted[resource]}{unit}"
                )
        return ""


class _Task(Fields, frozen=True):
    name: str = ""
    replicas: Count = 0
    min_available: Count | None = None
    template: Template = Template()


class _JobSpec(Fields, frozen=True):
    tasks: tuple[_Task, ...] = ()


class VolcanoJob(Neighbour, frozen=True):
    spec: _JobSpec = _JobSpec()

    def __post_init__(self) -> None:
        check_templates((task.template, task.replicas) for task in self.spec.tasks)

    def pod_sets(self, size: int) -> tuple[PodSet, ...]:
        """Returns so many pods: first the minimum of each task, and then its other replicas."""
        tasks = self.spec.tasks
        least = [it.replicas if it.min_available is None else it.min_available for it in tasks]
        counts = [0] * len(tasks)
        for goals in least, [task.replicas for task in tasks]:
            for at, goal in enumerate(goals):
                counts[at] += max(min(goal, tasks[at].replicas) - counts[at], 0)
                counts[at] -= max(sum(counts) - size, 0)
        return tuple(
            PodSet(task.name, task.template, count, tolerations=_ADDED_TOLERATIONS)
            for task, count in zip(tasks, counts, strict=True)
        )


class _GroupSpec(Fields, frozen=True):
    min_member: Count = 0
    min_task_member: dict[str, Count] = field(default_factory=dict)
    min_resources: Quantities = field(default_factory=dict)
    queue: str = ""
    priority_class_name: str = ""


class _GroupStatus(Fields, frozen=True):
    phase: str = ""
    succeeded: Count = 0
    failed: Count = 0


class VolcanoGroup(Neighbour, frozen=True):
    spec: _GroupSpec = _GroupSpec()
    status: _GroupStatus = _GroupStatus()

    def __post_init__(self) -> None:
        if devices_in(self.total) and self.spec.min_member > MAX_EXPECTED_PODS:
            raise ValueError(f"reslice plans for a minMember of at most {MAX_EXPECTED_PODS:,}")

    @property
    def queue(self) -> str:
        return self.spec.queue or "default"

    @property
    def total(self) -> dict[str, int]:
        """`minResources` names each resource as a ResourceQuota would, so most of them twice."""
        stated = amounts(self.spec.min_resources)
        names = (name for name in stated if name != "pods" and stated[name] > 0)
        return {n: stated[n] for n in names if not n.startswith(("requests.", "limits.", "count/"))}

    def groups(self, others: Lookup, now: float) -> Iterator[PodGroup]:
        spec, status = self.spec, self.status
        group = self.group(System.VOLCANO, spec.min_member - status.succeeded)
        if not status.succeeded:
            group = group._replace(roles=spec.min_task_member)
        is_pending = status.phase in ("", "Pending")
        is_new = not (status.succeeded or status.failed or self.metadata.deletion_timestamp)
        if is_pending and (refusal := self._refusal(others)):
            group = group._replace(refusal=refusal)
        if is_new and (is_pending or status.phase == "Inqueue"):
            job = others.get(VolcanoJob, self.metadata.controller.name, self.metadata.namespace)
            pod_sets, total = job.pod_sets(spec.min_member) if job else (), devices_in(self.total)
            # Volcano may choose other pods for the minimum, as by their tasks' priorities.
            if total and total != _devices_of(pod_sets):
                pod_sets = ()
            group = group._replace(
                pod_sets=pod_sets,
                total={} if pod_sets else total,
                is_admitted=not is_pending,
                priority_class=spec.priority_class_name,
            )
        yield group

    def _refusal(self, others: Lookup) -> str:
        if queue := others.get(VolcanoQueue, self.queue):
            return queue.refusal(self.total, others.recall(_minimums)[self.queue])
        # Saved files may have no Queue at all.
        return f"its Queue {self.queue} does not exist" if others.all(VolcanoQueue) else ""


def _devices_of(pod_sets: Iterable[PodSet]) -> Counter[str]:
    total = Counter[str]()
    for each in pod_sets:
        total += Counter({name: n * each.size for name, n in each.template.devices().items()})
    return total


def _minimums(others: Lookup) -> Mapping[str, Mapping[str, Counter[str]]]:
    by_queue = defaultdict[str, dict[str, Counter[str]]](dict)
    for group in others.all(VolcanoGroup):
        by_queue[group.queue].setdefault(group.status.phase, Counter()).update(group.total)
    return by_queue
