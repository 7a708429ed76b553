"""Gives a bound pod its devices, or rejects it for good, with the real kubelet's reasons."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set

import grpc

from reslice.model.pods import effective_request
from reslice.model.quantities import amounts
from reslice.model.records import Json
from reslice.sandbox.kubelet.devicemanager import (
    Allocation,
    AllocationError,
    Grant,
    write_checkpoint,
)
from reslice.sandbox.kubelet.plugins import Plugins
from reslice.sandbox.kubelet.workloads import Workload, containers, is_one_off

_UNHEALTHY = "cannot allocate unhealthy devices"


class Rejection(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(f"Pod was rejected: {message}")
        self.reason = reason


def allocate(workload: Workload, everyone: Sequence[Workload], plugins: Plugins) -> None:
    """Add to the workload's grants. After a restart, check the ones that it has."""
    # What init containers will have finished with.
    reusable: dict[str, set[str]] = defaultdict(set)
    for container in containers(workload.spec):
        name = container["name"]
        for resource, size in amounts(container["resources"].get("limits")).items():
            # A resource that no plugin has registered is silently not allocated.
            if resource not in plugins.listings() or not size or workload.running(name):
                continue
            healthy = plugins.listings()[resource].healthy
            ids = _held(g for g in workload.grants if g.container == name)[resource]
            if not healthy:
                raise _unexpected(f"no healthy devices present; {_UNHEALTHY} {resource}")
            if not ids <= healthy:
                cause = "previously allocated devices are no longer healthy"
                raise _unexpected(f"{cause}; {_UNHEALTHY} {resource}")
            if not ids:
                free = healthy - _held(g for each in everyone for g in each.grants)[resource]
                grant = _grant(name, resource, size, reusable[resource], free, plugins)
                workload.grants += (grant,)
                grants = ((w.pod["metadata"]["uid"], g) for w in everyone for g in w.grants)
                write_checkpoint(plugins.directory, grants)
                ids = set(grant.ids)
            if is_one_off(container, workload.spec):
                reusable[resource] |= ids
            else:
                reusable[resource] -= ids


def check_fit(workload: Workload, others: Sequence[Workload], node: Json) -> None:
    """Repeat the scheduler's arithmetic, on what the API says of the node."""
    allocatable = amounts(node["status"]["allocatable"])
    if workload.grants:  # Devices that were really handed out count, however the status lags.
        for resource, ids in _held(g for each in (workload, *others) for g in each.grants).items():
            allocatable[resource] = max(allocatable.get(resource, 0), len(ids))
    used = sum((Counter(_request(other)) for other in others), Counter[str]())
    for resource, size in _request(workload).items():
        if "/" in resource and resource not in allocatable:
            continue
        capacity = allocatable.get(resource, 0)
        if used[resource] + size > capacity:
            raise Rejection(
                f"OutOf{resource}",
                f"Node didn't have enough resource: {resource}, "
                f"requested: {size}, used: {used[resource]}, capacity: {capacity}",
            )


def _unexpected(cause: str) -> Rejection:
    message = f"Allocate failed due to {cause}, which is unexpected"
    return Rejection("UnexpectedAdmissionError", message)


def _request(workload: Workload) -> dict[str, int]:
    return {"pods": 1, **effective_request(workload.spec)}


def _held(grants: Iterable[Grant]) -> dict[str, set[str]]:
    held: dict[str, set[str]] = defaultdict(set)
    for grant in grants:
        held[grant.resource] |= grant.ids
    return held


def _grant(
    container: str, resource: str, size: int, reusable: Set[str], free: Set[str], plugins: Plugins
) -> Grant:
    plugin, advice = plugins.connection(resource), None
    try:
        allocation = Allocation(container, resource, size, free, reusable)
        if allocation.needed and plugin.has_preferences:
            advice = plugin.stub.GetPreferredAllocation(allocation.preference_request())
        answer = plugin.stub.Allocate(allocation.choose(advice))
        return allocation.grant(answer, plugins.listings()[resource].listed)
    except grpc.RpcError as error:
        cause = f"rpc error: code = {error.code().name} desc = {error.details()}"
        raise _unexpected(cause) from None
    except (AllocationError, ValueError) as error:  # ValueError: the plugin has disconnected.
        raise _unexpected(str(error)) from None
