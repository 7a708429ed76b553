"""The simulated cluster as the planner sees it.

An object is rebuilt only when it has changed, because `plan()` skips those that it has seen.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from reslice.model.annotations import Status
from reslice.model.annotations.devices import DeviceReport, DeviceStatus
from reslice.model.dra.descriptions import Description, DraStatus
from reslice.model.hardware import Gpu
from reslice.model.layouts import Instance, Layout, Slice
from reslice.model.memberships import GroupId, Membership, System
from reslice.model.nodes import Node, parse_node
from reslice.model.pods import Pod, parse_pod
from reslice.model.policies import Policy, PolicySpec
from reslice.model.profiles import resource_of
from reslice.model.traces import Job
from reslice.planning.replay.cluster import Cluster, Start
from reslice.planning.replay.fleet import Fleet
from reslice.planning.replay.machines import NAMESPACE, Machine
from reslice.planning.retries import RetryState
from reslice.planning.snapshot import Pods, Snapshot

_ROOM_FOR_PODS = {"pods": 10_000}


class Mode(NamedTuple):
    ordered: bool = False
    """The policy has `ordered: true`, and every pod arrives with our gate."""
    stated: Callable[[Job], float | None] = lambda _: None
    """The duration that a pod gives in its annotation."""
    released_agent: bool = False
    """The agents are of the release that has no `status-devices`."""
    hides_gangs: bool = False
    """The scheduler knows the gangs and the planner does not, so that it plans pod by pod."""
    dra: bool = False
    """The nodes are served through DRA. The pods still make plain requests."""


UNORDERED, ORDERED = Mode(), Mode(True)
KNOWN_DURATIONS = Mode(True, lambda job: job.duration_s)


class Objects:
    def __init__(self, cluster: Cluster, fleet: Fleet, mode: Mode) -> None:
        self._cluster, self._stated = cluster, mode.stated
        self._released_agent, self._hides_gangs = mode.released_agent, mode.hides_gangs
        self._policies = (Policy("default", 0, PolicySpec(ordered=mode.ordered)),)
        self._nodes = [_blank_node(machine.index, fleet, mode) for machine in cluster.machines]
        self._waiting: dict[str, Pod] = {}
        self._bound: dict[str, tuple[Pod, ...]] = {}
        self.machines = {n.name: m for n, m in zip(self._nodes, cluster.machines, strict=True)}

    def snapshot(self, now: float, retries: RetryState) -> Snapshot:
        changed = self._cluster.tracker.changed
        while changed:
            machine = self._cluster.machines[at := changed.pop()]
            self._nodes[at] = _reported(self._nodes[at], machine, self._released_agent)
            self._note_pods(self._nodes[at].name, machine)
        gated = self._cluster.gated
        self._waiting = {
            name: known
            if (known := self._waiting.get(name)) and known.has_our_gate == (name in gated)
            else self._waiting_pod(job)
            for name, job in self._cluster.waiting.items()
        }
        pods = Pods(dict(self._bound), tuple(self._waiting.values()))
        return Snapshot(now, tuple(self._nodes), pods, self._policies, retries=retries)

    def _note_pods(self, node: str, machine: Machine) -> None:
        known = {pod.name: pod for pod in self._bound.get(node, ())}
        if list(known) != machine.pods:
            running = self._cluster.running
            self._bound[node] = tuple(
                known.get(name) or self._running_pod(running[name]) for name in machine.pods
            )

    def _pod(self, job: Job, **changes: Any) -> Pod:
        template, duration = _template(job.profile, job.slices), self._stated(job)
        name, created = job.name, job.arrival_s
        own: dict[str, Any] = {"name": name, "uid": name, "created": created, "duration": duration}
        if job.gang and not self._hides_gangs:
            group = GroupId(System.COSCHEDULING, NAMESPACE, job.gang)
            own["groups"] = (Membership(group, size=self._cluster.gang_sizes[job.gang]),)
        return Pod(**template | own | changes)

    def _waiting_pod(self, job: Job) -> Pod:
        """The scheduler acts before the planner, so it has passed over every pod that it sees."""
        is_gated = job.name in self._cluster.gated
        return self._pod(job, has_our_gate=is_gated, unschedulable=not is_gated)

    def _running_pod(self, start: Start) -> Pod:
        return self._pod(
            start.job, node=self._nodes[start.node].name, admitted=True, started=start.start_s
        )


def _blank_node(index: int, fleet: Fleet, mode: Mode) -> Node:
    name = f"node-{index:04}"
    gpus = tuple(
        Gpu(gpu, f"GPU-{index}-{gpu}", fleet.model, 0, fleet.grid)
        for gpu in range(fleet.gpus_per_node)
    )
    dra = DraStatus({gpu.index: Description() for gpu in gpus}) if mode.dra else None
    node = parse_node({"metadata": {"name": name, "uid": name}})
    return replace(node, status=Status(gpus=gpus, dra=dra))


@dataclass(frozen=True)
class _Report(DeviceReport):
    """Answers as `status-devices` would. A replay has no time to write and parse its text."""

    holders: Mapping[int, Mapping[Instance, str]]
    drains: Mapping[int, Layout]

    @property
    def is_readable(self) -> bool:
        return True

    def device(self, place: Slice, state: str | None) -> DeviceStatus:
        gpu, instance = place
        key = self.holders.get(gpu, {}).get(instance)
        is_offered = state is not None and instance not in self.drains.get(gpu, ())
        return DeviceStatus(state, {_uid(key): 1} if key else {}, is_offered)

    @cached_property
    def pods(self) -> frozenset[str]:
        return frozenset(_uid(key) for keys in self.holders.values() for key in keys.values())


def _uid(key: str) -> str:
    return key.removeprefix(f"{NAMESPACE}/")


def _reported(node: Node, machine: Machine, released_agent: bool) -> Node:
    states, holders = dict(machine.states), dict(machine.holders)
    devices = None if released_agent else _Report("", holders, machine.spec.drains)
    gpus, dra = node.status.gpus, node.status.dra
    status = Status(machine.spec.plan, gpus, states, holders, devices=devices, dra=dra)
    existing, drained = ({}, {}) if dra else (machine.existing, machine.drained)
    capacity = {resource_of(p): count for p, count in existing.items()} | _ROOM_FOR_PODS
    offered = {resource_of(p): existing[p] - count for p, count in drained.items()}
    return replace(
        node, spec=machine.spec, status=status, capacity=capacity, allocatable=capacity | offered
    )


@cache
def _template(profile: str, count: int) -> dict[str, Any]:
    """Returns the arguments of such a pod. `replace` would take three times as long."""
    created = "1970-01-01T00:00:00Z"
    metadata = {"namespace": NAMESPACE, "name": "", "uid": "", "creationTimestamp": created}
    container = {"resources": {"limits": {resource_of(profile): str(count)}}}
    pod = parse_pod({"metadata": metadata, "spec": {"containers": [container]}})
    return {it.name: getattr(pod, it.name) for it in fields(pod) if it.init}
