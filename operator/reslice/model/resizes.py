"""What the scheduler counts for a pod that is being resized in place.

The kubelet first allocates a new request, and then applies it. Until both are done, the largest of
the three amounts counts. A request that the kubelet has found infeasible does not count at all.
"""

from collections.abc import Mapping

from reslice.model.quantities import amounts
from reslice.model.records import Json

_UNITS = {"cpu": "m", "memory": ""}
"""The resources that can be resized, each with the suffix of its amounts."""
_STATUSES = (("containers", "containerStatuses"), ("initContainers", "initContainerStatuses"))


def as_counted(spec: Json, status: Json) -> Json:
    """The pod's spec, with each request for CPU and memory as the scheduler counts it."""
    for kind, key in _STATUSES:
        if reports := status.get(key):
            by_name = {report.get("name"): report for report in reports if "resources" in report}
            counted = [_container(c, kind, by_name, status) for c in spec.get(kind) or ()]
            spec = spec | {kind: counted}
    if "resources" in status and (asked := (spec.get("resources") or {}).get("requests")):
        # The pod's own status includes the overhead, which is added again later.
        larger = _requests(asked, status, status, amounts(spec.get("overhead")))
        spec = spec | {"resources": {"requests": {name: larger[name] for name in asked}}}
    return spec


def _container(container: Json, kind: str, reports: Mapping[str, Json], status: Json) -> Json:
    report = reports.get(str(container.get("name")))
    if not report or (kind == "initContainers" and container.get("restartPolicy") != "Always"):
        return container
    resources = container.get("resources") or {}
    asked = resources.get("requests")
    if asked == report["resources"].get("requests") == report.get("allocatedResources", asked):
        return container
    asked = (resources.get("limits") or {}) | (asked or {})
    return container | {"resources": {"requests": _requests(asked, report, status, {})}}


def _requests(asked: Json, report: Json, status: Json, overhead: Mapping[str, int]) -> Json:
    """`report` is the status of the container, or of the pod, whose requests are `asked`."""
    granted = [
        amounts(report["resources"].get("requests")),
        amounts(report.get("allocatedResources")),
    ]
    wanted, counted = {} if _is_infeasible(status) else amounts(asked), dict(asked)
    for name, unit in _UNITS.items():
        held = max(each.get(name, 0) for each in granted) - overhead.get(name, 0)
        counted[name] = f"{max(held, wanted.get(name, 0))}{unit}"
    return counted


def _is_infeasible(status: Json) -> bool:
    for condition in status.get("conditions") or ():
        if condition["type"] == "PodResizePending":
            return bool(condition.get("reason") == "Infeasible")
    return status.get("resize") == "Infeasible"  # Before Kubernetes 1.33.
