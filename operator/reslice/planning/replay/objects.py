"""The simulated cluster as the planner sees it.

An object is rebuilt only when it has changed, because `plan()` skips those that it has seen.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from reslice.model.annotations import Status
from reslice.model.hardware import Gpu
from reslice.model.nodes import Node, parse_node
from reslice.model.pods import Pod, parse_pod
from reslice.model.policies import Policy, PolicySpec
from reslice.model.profiles import resource_of
from reslice.model.traces import Job
from reslice.planning.replay.cluster import NAMESPACE, Cluster, Start
from reslice.planning.replay.fleet import Fleet
from reslice.planning.replay.machines import Machine
from reslice.planning.snapshot import Setback, Snapshot

_POLICIES = (Policy("default", 0, PolicySpec()),)
_ROOM_FOR_PODS = {"pods": 10_000}


class Objects:
    def __init__(self, cluster: Cluster, fleet: Fleet) -> None:
        self._cluster = cluster
        self._nodes = [_blank_node(machine.index, fleet) for machine in cluster.machines]
        self._revisions = [-1] * fleet.nodes
        self._waiting: dict[str, Pod] = {}
        self._running: dict[str, Pod] = {}
        self.machines = {n.name: m for n, m in zip(self._nodes, cluster.machines, strict=True)}

    def snapshot(self, now: float, setbacks: Mapping[str, Setback]) -> Snapshot:
        for at, machine in enumerate(self._cluster.machines):
            if self._revisions[at] != machine.revision:
                self._revisions[at] = machine.revision
                self._nodes[at] = _reported(self._nodes[at], machine)
        self._waiting = {
            name: self._waiting.get(name) or _refused_pod(job)
            for name, job in self._cluster.waiting.items()
        }
        self._running = {
            name: self._running.get(name) or _running_pod(start, self._nodes[start.node].name)
            for name, start in self._cluster.running.items()
        }
        pods = (*self._running.values(), *self._waiting.values())
        return Snapshot(now, tuple(self._nodes), pods, _POLICIES, setbacks=setbacks)


def _blank_node(index: int, fleet: Fleet) -> Node:
    name = f"node-{index:04}"
    gpus = tuple(
        Gpu(gpu, f"GPU-{index}-{gpu}", fleet.model, 0, fleet.grid)
        for gpu in range(fleet.gpus_per_node)
    )
    return replace(parse_node({"metadata": {"name": name, "uid": name}}), status=Status(gpus=gpus))


def _reported(node: Node, machine: Machine) -> Node:
    status = Status(
        machine.spec.plan, node.status.gpus, dict(machine.states), dict(machine.holders)
    )
    capacity = {resource_of(p): count for p, count in machine.existing.items()} | _ROOM_FOR_PODS
    offered = {resource_of(p): machine.existing[p] - count for p, count in machine.drained.items()}
    return replace(
        node, spec=machine.spec, status=status, capacity=capacity, allocatable=capacity | offered
    )


@cache
def _template(profile: str, count: int) -> Pod:
    created = "1970-01-01T00:00:00Z"
    metadata = {"namespace": NAMESPACE, "name": "", "uid": "", "creationTimestamp": created}
    container = {"resources": {"limits": {resource_of(profile): str(count)}}}
    return parse_pod({"metadata": metadata, "spec": {"containers": [container]}})


def _refused_pod(job: Job) -> Pod:
    """The scheduler always acts before the planner, so it has passed over every pod that waits."""
    template = _template(job.profile, job.slices)
    return replace(template, name=job.name, uid=job.name, created=job.arrival_s, refused=True)


def _running_pod(start: Start, node: str) -> Pod:
    job = start.job
    template = _template(job.profile, job.slices)
    return replace(
        template, name=job.name, uid=job.name, created=job.arrival_s, node=node, admitted=True
    )
