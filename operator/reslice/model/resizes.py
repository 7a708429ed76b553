"""What the scheduler counts for a pod that is being resized in place.

The kubelet first allocates a new request, and then applies it. Until both are done, the largest of
the three amounts counts. A request that the kubelet has found infeasible does not count at all.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from reslice.model.pod_object import (
    Container,
    ContainerStatus,
    PodSpec,
    PodStatus,
    Quantities,
    Resources,
)
from reslice.model.quantities import amounts

_UNITS = {"cpu": "m", "memory": ""}
"""The resources that can be resized, each with the suffix of its amounts."""


def as_counted(spec: PodSpec, status: PodStatus) -> PodSpec:
    """The pod's spec, with each request for CPU and memory as the scheduler counts it."""
    if reports := status.container_statuses:
        by_name = {report.name: report for report in reports}
        counted = [_container(c, by_name, status) for c in spec.containers or ()]
        spec = replace(spec, containers=counted)
    if reports := status.init_container_statuses:
        by_name = {report.name: report for report in reports}
        counted = [
            _container(c, by_name, status) if c.restart_policy == "Always" else c
            for c in spec.init_containers or ()
        ]
        spec = replace(spec, init_containers=counted)
    if status.resources and spec.resources and (asked := spec.resources.requests):
        # The pod's own status includes the overhead, which is added again later.
        larger = _requests(asked, status, status, amounts(spec.overhead))
        spec = replace(spec, resources=Resources(requests={name: larger[name] for name in asked}))
    return spec


def _container(
    container: Container, reports: Mapping[str | None, ContainerStatus], status: PodStatus
) -> Container:
    report = reports.get(container.name)
    if not (report and report.resources):
        return container
    resources = container.resources or Resources()
    asked = resources.requests
    if asked == report.resources.requests and report.allocated_resources in (None, asked):
        return container
    asked = (resources.limits or {}) | (asked or {})
    return replace(container, resources=Resources(requests=_requests(asked, report, status, {})))


def _requests(
    asked: Quantities,
    report: ContainerStatus | PodStatus,
    status: PodStatus,
    overhead: Mapping[str, int],
) -> Quantities:
    """`report` is the status of the container, or of the pod, whose requests are `asked`."""
    applied = report.resources.requests if report.resources else None
    granted = [amounts(applied), amounts(report.allocated_resources)]
    wanted, counted = {} if _is_infeasible(status) else amounts(asked), dict(asked)
    for name, unit in _UNITS.items():
        held = max(each.get(name, 0) for each in granted) - overhead.get(name, 0)
        counted[name] = f"{max(held, wanted.get(name, 0))}{unit}"
    return counted


def _is_infeasible(status: PodStatus) -> bool:
    for condition in status.conditions or ():
        if condition.type == "PodResizePending":
            return condition.reason == "Infeasible"
    return status.resize == "Infeasible"  # Before Kubernetes 1.33.
