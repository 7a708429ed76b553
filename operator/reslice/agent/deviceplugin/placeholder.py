"""The placeholder: a pod that takes idle devices out of the scheduler's hands, and never starts.

A bind in flight is invisible in the API, and a pod bound to a vanished slice fails for good.
Only the scheduler knows what it has promised, so it is made to promise the devices to us.
"""

import hashlib
from collections.abc import Mapping

from reslice.agent.state.usage import PLACEHOLDER_PREFIX
from reslice.model.names import NAMESPACE, PLACEHOLDER_LABEL, PLACEHOLDER_PRIORITY_CLASS
from reslice.model.profiles import MIG_PREFIX
from reslice.model.records import Json

NO_DEVICE = f"{MIG_PREFIX}none"
"""What a scheduler probe asks for, and no node has."""


def _node_tag(node: str) -> str:
    """A node's name can be too long for a label."""
    return hashlib.sha256(node.encode()).hexdigest()[:16]


def placeholder_selector(node: str) -> str:
    return f"{PLACEHOLDER_LABEL}={_node_tag(node)}"


def pinned_to(node: str) -> Json:
    only_here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    required = {"nodeSelectorTerms": [only_here]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}


def placeholder_pod(node: str, node_uid: str, counts: Mapping[str, int], image: str) -> Json:
    return {
        "metadata": {
            "generateName": PLACEHOLDER_PREFIX,
            "namespace": NAMESPACE,
            "labels": {PLACEHOLDER_LABEL: _node_tag(node)},
            # With the deadline below, this ends a placeholder whose agent never comes back.
            "ownerReferences": [
                {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid}
            ],
        },
        "spec": {
            # Never nodeName: that would bypass the scheduler, which is the one to be asked.
            "affinity": pinned_to(node),
            "tolerations": [{"operator": "Exists"}],
            "priorityClassName": PLACEHOLDER_PRIORITY_CLASS,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": 120,
            # Not 0: the scheduler would forget the pod before the kubelet does.
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            # Or admission would copy the account's. No Secret can have this name.
            "imagePullSecrets": [{"name": "reslice_cannot_exist"}],
            "volumes": [{"name": "absent", "configMap": {"name": "reslice-never-create-this"}}],
            "containers": [
                {
                    "name": "placeholder",
                    "image": image,
                    "imagePullPolicy": "Never",
                    "resources": {"limits": dict(counts)},
                    "volumeMounts": [{"name": "absent", "mountPath": "/absent"}],
                    "securityContext": {
                        "allowPrivilegeEscalation": False,
                        "capabilities": {"drop": ["ALL"]},
                        "readOnlyRootFilesystem": True,
                        "runAsNonRoot": True,
                        "seccompProfile": {"type": "RuntimeDefault"},
                    },
                }
            ],
        },
    }


def holdup(placeholder: Json) -> str:
    """Why a placeholder has no devices, in the words of the scheduler or the kubelet."""
    status = placeholder.get("status", {})
    refusals = (
        condition.get("message")
        for condition in status.get("conditions", ())
        if condition["type"] == "PodScheduled" and condition["status"] == "False"
    )
    waiting_for = "the kubelet" if placeholder["spec"].get("nodeName") else "the scheduler"
    return status.get("message") or next(refusals, None) or f"{waiting_for} has not answered"
