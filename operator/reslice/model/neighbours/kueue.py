"""Kueue's Workloads, with their queues and flavors.

With topology-aware scheduling, Kueue admits a Workload only once nodes' allocatable has room for
its pods, so the slices have to come first. One that waits for quota needs none.
"""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime

from msgspec import field

from reslice.model.durations import seconds_of
from reslice.model.memberships import System
from reslice.model.neighbours.kueue_topology import TopologyAssignment, TopologyRequest
from reslice.model.neighbours.objects import (
    Count,
    Fields,
    Lookup,
    Neighbour,
    PodGroup,
    PodSet,
    Template,
    Together,
    check_templates,
)
from reslice.model.pod_object import Labels, Toleration
from reslice.model.selectors import selector_from

PODS_WITHIN_SECONDS = 120
"""After admission. From then on, a pod that is missing has finished."""

# The condition's reason is the same for both causes, unless a feature gate is on.
_NO_TOPOLOGY = re.compile(r'topology "[^"]*" (?:doesn\'t allow to fit|allows to fit only)')
_NO_QUOTA = re.compile(
    r"insufficient (?:unused )?quota(?: for \S+ in flavor ([a-z0-9.-]*[a-z0-9]))?"
)


class _FlavorSpec(Fields, frozen=True):
    node_labels: Labels = field(default_factory=dict)
    tolerations: tuple[Toleration, ...] = ()
    topology_name: str | None = None


class ResourceFlavor(Neighbour, frozen=True):
    spec: _FlavorSpec = _FlavorSpec()


class _Named(Fields, frozen=True):
    name: str


class _ResourceGroup(Fields, frozen=True):
    flavors: tuple[_Named, ...] = ()


class _QueueSpec(Fields, frozen=True):
    cluster_queue: str = ""
    resource_groups: tuple[_ResourceGroup, ...] = ()
    stop_policy: str = "None"


class LocalQueue(Neighbour, frozen=True):
    spec: _QueueSpec = _QueueSpec()


class ClusterQueue(Neighbour, frozen=True):
    spec: _QueueSpec = _QueueSpec()


class _PodSet(Fields, frozen=True):
    template: Template
    name: str = "main"
    count: Count = 1
    min_count: Count | None = None
    topology_request: TopologyRequest = TopologyRequest()

    def on(self, flavors: Sequence[ResourceFlavor], count: int) -> PodSet:
        """Returns so many of its pods, which are to have one of these flavors."""
        request = self.topology_request
        name = request.pod_set_group_name or self.name
        selectors = tuple(selector_from(flavor.spec.node_labels) for flavor in flavors)
        together = [Together(name, selectors=selectors)] if flavors else []
        together += [Together(name, request.required)] if request.required else []
        tolerations = tuple(each for flavor in flavors for each in flavor.spec.tolerations)
        return PodSet(
            self.name, self.template, count, {}, tolerations, tuple(together), request.part
        )


class _Spec(Fields, frozen=True):
    pod_sets: tuple[_PodSet, ...] = ()
    queue_name: str = ""
    active: bool = True


class _Assignment(Fields, frozen=True):
    name: str = "main"
    count: Count | None = None
    flavors: dict[str, str] = field(default_factory=dict)
    topology_assignment: TopologyAssignment | None = None
    delayed_topology_request: str = ""


class _Admission(Fields, frozen=True):
    pod_set_assignments: tuple[_Assignment, ...] = ()


class _Condition(Fields, frozen=True):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class _Check(Fields, frozen=True):
    state: str = ""


class _Reclaimable(Fields, frozen=True):
    count: Count = 0


class _Status(Fields, frozen=True):
    conditions: tuple[_Condition, ...] = ()
    admission: _Admission | None = None
    admission_checks: tuple[_Check, ...] = ()
    reclaimable_pods: tuple[_Reclaimable, ...] = ()


class Workload(Neighbour, frozen=True):
    spec: _Spec = _Spec()
    status: _Status = _Status()

    def __post_init__(self) -> None:
        check_templates((each.template, each.count) for each in self.spec.pod_sets)

    def groups(self, others: Lookup, now: float) -> Iterator[PodGroup]:
        if self._condition("Finished", "True"):
            return
        if self.status.admission:
            yield self._admitted(self.status.admission, others, now)
            return
        counts = [each.min_count or each.count for each in self.spec.pod_sets]
        group = self.group(System.KUEUE, sum(counts))._replace(is_admitted=False)
        flavors, refusal = self._flavors(others)
        if refusal:
            yield group._replace(refusal=refusal)
        else:
            pod_sets = zip(self.spec.pod_sets, counts, strict=True)
            yield group._replace(pod_sets=tuple(it.on(flavors, count) for it, count in pod_sets))

    @property
    def _is_active(self) -> bool:
        return self.spec.active and not self.metadata.deletion_timestamp

    def _condition(self, kind: str, status: str) -> _Condition | None:
        matching = (it for it in self.status.conditions if (it.type, it.status) == (kind, status))
        return next(matching, None)

    def _flavors(self, others: Lookup) -> tuple[list[ResourceFlavor], str]:
        """Returns the flavors in which only topology is lacking, or else why there is none."""
        if not self._is_active:
            return [], "it is not active"
        waiting = self._condition("QuotaReserved", "False") or _Condition("")
        without_quota = set(_NO_QUOTA.findall(waiting.message))
        no_quota = "it waits for quota" if without_quota else ""
        if not (
            _NO_TOPOLOGY.search(waiting.message) or waiting.reason == "TopologyPlacementFailed"
        ):
            return [], no_quota or "Kueue does not say that it waits for room on the nodes"
        local = others.get(LocalQueue, self.spec.queue_name, self.metadata.namespace)
        queue = local and others.get(ClusterQueue, local.spec.cluster_queue)
        if not (local and queue):
            return [], no_quota  # Saved files may lack the queues. Any node is then taken to do.
        if {local.spec.stop_policy, queue.spec.stop_policy} != {"None"}:
            return [], "its queue is stopped"
        names = (flavor.name for group in queue.spec.resource_groups for flavor in group.flavors)
        known = filter(None, (others.get(ResourceFlavor, name) for name in names))
        flavors = [
            flavor
            for flavor in known
            if flavor.spec.topology_name and without_quota.isdisjoint(["", flavor.metadata.name])
        ]
        return flavors, "" if flavors else no_quota

    def _admitted(self, admission: _Admission, others: Lookup, now: float) -> PodGroup:
        status, assigned = self.status, {it.name: it for it in admission.pod_set_assignments}
        pairs = [(each, assigned.get(each.name, _Assignment())) for each in self.spec.pod_sets]
        size = sum(_count(each, given) for each, given in pairs)
        done = sum(each.count for each in status.reclaimable_pods)
        group = self.group(System.KUEUE, size - done)
        # After its admission checks, as for a node that is being added, Kueue tries the topology.
        is_delayed = any(given.delayed_topology_request == "Pending" for _, given in pairs)
        if is_delayed and all(check.state == "Ready" for check in status.admission_checks):
            group = group._replace(is_admitted=False)
        elif not any(given.topology_assignment for _, given in pairs):
            return group._replace(size=0)  # Its pods run as far as they fit, as without Kueue.
        elif (admitted := self._condition("Admitted", "True")) and admitted.last_transition_time:
            until = seconds_of(admitted.last_transition_time) + PODS_WITHIN_SECONDS
            group = group._replace(expects_until=until)
        is_over = done or not self._is_active or self._condition("Evicted", "True")
        if is_over or now >= group.expects_until:
            return group
        return group._replace(pod_sets=tuple(it for p in pairs for it in _assigned(*p, others)))


def _count(pod_set: _PodSet, given: _Assignment) -> int:
    return pod_set.count if given.count is None else min(given.count, pod_set.count)


def _assigned(pod_set: _PodSet, given: _Assignment, others: Lookup) -> Iterator[PodSet]:
    known = (others.get(ResourceFlavor, name) for name in dict.fromkeys(given.flavors.values()))
    flavors, left = list(filter(None, known)), _count(pod_set, given)
    labels = {key: value for it in flavors for key, value in it.spec.node_labels.items()}
    tolerations = tuple(each for flavor in flavors for each in flavor.spec.tolerations)
    if not given.topology_assignment:
        yield pod_set.on((), left)._replace(node_selector=labels, tolerations=tolerations)
        return
    for domain, count in given.topology_assignment.counts():
        yield PodSet(pod_set.name, pod_set.template, min(count, left), labels | domain, tolerations)
        left -= min(count, left)
