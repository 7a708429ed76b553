"""The Node object, and what a status tick changes in it."""

import time
from collections.abc import Mapping

from reslice.model.quantities import amounts
from reslice.model.records import Json
from reslice.sandbox.binaries import VERSION
from reslice.sandbox.kubelet.plugins import Count
from reslice.sandbox.kubelet.workloads import timestamp

CAPACITY = {"cpu": "128", "memory": "1Ti", "ephemeral-storage": "1Ti", "pods": "110"}


def new_node(name: str, boot_id: str) -> Json:
    labels = {"hostname": name, "os": "linux", "arch": "amd64"}
    now = timestamp(time.time())
    ready = {
        "type": "Ready",
        "status": "True",
        "reason": "KubeletReady",
        "message": "This stand-in kubelet admits pods but runs no containers.",
        "lastHeartbeatTime": now,
        "lastTransitionTime": now,
    }
    return {
        "metadata": {
            "name": name,
            "labels": {f"kubernetes.io/{key}": value for key, value in labels.items()},
        },
        "status": {
            "capacity": CAPACITY,
            "allocatable": CAPACITY,
            "conditions": [ready],
            "addresses": [{"type": "Hostname", "address": name}],
            "nodeInfo": {
                "bootID": boot_id,
                "kubeletVersion": f"v{VERSION}.0-stand-in",
                "operatingSystem": labels["os"],
                "architecture": labels["arch"],
            },
        },
    }


def status_patch(status: Json, counts: Mapping[str, Count], boot_id: str) -> Json:
    """What to merge into a Node's status so that it shows these. Empty if it does already.

    A resource that no plugin has registered keeps the capacity that somebody gave it.
    """
    capacity = status["capacity"] | {name: str(n.capacity) for name, n in counts.items()}
    allocatable = capacity | {name: str(n.allocatable) for name, n in counts.items()}
    patch = {
        "capacity": _changes(status["capacity"], capacity),
        "allocatable": _changes(status["allocatable"], allocatable),
        "nodeInfo": {} if status["nodeInfo"]["bootID"] == boot_id else {"bootID": boot_id},
    }
    return {field: changes for field, changes in patch.items() if changes}


def _changes(old: Json, new: Json) -> Json:
    before, after = amounts(old), amounts(new)  # The server rewrites 2000 as 2k.
    return {name: new.get(name) for name in old | new if before.get(name) != after.get(name)}
