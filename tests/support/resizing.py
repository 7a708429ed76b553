"""Pods in each state of an in-place resize, with the millicores that the scheduler counts."""

DEFERRED = {"type": "PodResizePending", "status": "True", "reason": "Deferred"}
INFEASIBLE = {"type": "PodResizePending", "status": "True", "reason": "Infeasible"}
IN_PROGRESS = {"type": "PodResizeInProgress", "status": "True"}


def cpu(cores):
    return {"cpu": str(cores)}


def granted(allocated, applied):
    """Part of the status of a container or a pod."""
    return ({"allocatedResources": cpu(allocated)} if allocated else {}) | (
        {"resources": {"requests": cpu(applied)}} if applied else {}
    )


def resizing(asked, allocated, applied, *conditions, role="main", **status):
    """A spec and a status. Beside a sidecar or an init container, the main one has 1 core."""
    container = {"name": role, "image": "none", "resources": {"requests": cpu(asked)}}
    reports = [{"name": role, **granted(allocated, applied)}]
    status |= {"phase": "Running", "conditions": list(conditions)}
    if role == "main":
        return {"containers": [container]}, status | {"containerStatuses": reports}
    main = {"name": "main", "image": "none", "resources": {"requests": cpu(1)}}
    container |= {"restartPolicy": "Always"} if role == "sidecar" else {}
    spec = {"containers": [main], "initContainers": [container]}
    return spec, status | {"initContainerStatuses": reports}


def with_pod_level(cores, spec, status):
    return spec | {"resources": {"requests": cpu(cores)}}, status


RESIZES = {
    "settled": (resizing(2, 2, 2), 2000),
    "growth proposed": (resizing(4, 2, 2), 4000),
    "shrinking proposed": (resizing(1, 2, 2), 2000),
    "growth in progress": (resizing(4, 4, 2, IN_PROGRESS), 4000),
    "shrinking in progress": (resizing(1, 1, 3, IN_PROGRESS), 3000),
    "taken back while in progress": (resizing(2, 5, 2, IN_PROGRESS), 5000),
    "deferred": (resizing(6, 2, 2, DEFERRED), 6000),
    "infeasible": (resizing(99, 2, 2, INFEASIBLE), 2000),
    "infeasible behind one in progress": (resizing(99, 3, 2, IN_PROGRESS, INFEASIBLE), 3000),
    "no allocation reported": (resizing(1, None, 3), 3000),
    "not started": (resizing(1, 3, None), 1000),
    "sidecar shrinking": (resizing(1, 1, 3, IN_PROGRESS, role="sidecar"), 4000),
    "sidecar infeasible": (resizing(99, 2, 2, INFEASIBLE, role="sidecar"), 3000),
    "init container": (resizing(2, 5, 5, role="init"), 2000),
    "within pod-level requests": (with_pod_level(4, *resizing(1, 1, 3, IN_PROGRESS)), 4000),
}
