"""Users' pods, judged by what their containers see and the driver holds, not by reslice."""

from tests.shipped import driver
from tests.shipped.commands import wait_for
from tests.shipped.node import NAME

WHOLE = "nvidia.com/gpu"
SMALL = "nvidia.com/mig-1g.10gb"

_LOOK = rf"""
echo "$NVIDIA_VISIBLE_DEVICES"
echo $(ls /dev/cdi-hook-ran /{driver.LIBRARIES}/libcuda.so.* 2>/dev/null)
find /dev -type c -name 'nvidia*' -exec stat -c '%n %Hr %Lr' {{}} +
"""
_FROM_CDI = ["/dev/cdi-hook-ran", f"/{driver.LIBRARIES}/libcuda.so.{driver.VERSION}"]


def _spec(resource, amount=1):
    container = {"name": "main", "image": "ubuntu:24.04", "command": ["sleep", "infinity"]}
    container["resources"] = {"limits": {resource: amount}}
    return {"containers": [container], "terminationGracePeriodSeconds": 1}


def create(cluster, name, resource, amount=1):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}}
    cluster.apply(pod | {"spec": _spec(resource, amount)})


def deploy(cluster, name, resource, replicas):
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": _spec(resource)}
    wanted = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}}
    cluster.apply(deployment | {"spec": wanted})


def delete_all(cluster):
    cluster.kubectl("delete deployments,pods --all --grace-period=1")
    wait_for("all pods to end", lambda: not cluster.get("pods"))


def device_of(cluster, name, *, cdi):
    """Wait for the pod to run. Return the driver's device that it has all of, and no more."""

    def phase():
        status = cluster.get(f"pod {name}")["status"]
        assert status["phase"] in ("Pending", "Running"), status
        return status["phase"]

    wait_for(f"{name} to run", lambda: phase() == "Running")
    variable, files, *lines = cluster.kubectl(f"exec {name} -- sh -c", _LOOK).splitlines()
    nodes = {path: (int(major), int(minor)) for path, major, minor in map(str.split, lines)}
    devices = cluster.driver.devices()
    matching = [device for device in devices if device.nodes() == nodes]
    assert len(matching) == 1, f"{name} has {nodes}, and the driver {devices}"
    assert (variable, files.split()) == (("void", _FROM_CDI) if cdi else (matching[0].uuid, []))
    return matching[0]


def containers(cluster):
    """Return the state of each pod's container, which changes if that ends or starts again."""
    return {
        pod["metadata"]["name"]: [(it["containerID"], it["state"]) for it in statuses]
        for pod in cluster.get("pods")
        if (statuses := pod["status"].get("containerStatuses"))
    }


def on_offer(cluster):
    """Return the GPU resources that the scheduler sees on the node."""
    allocatable = cluster.get(f"node {NAME}")["status"]["allocatable"]
    return {name: int(n) for name, n in allocatable.items() if "/" in name and n != "0"}
