"""What other projects put into a cluster, under their real names."""

from datetime import UTC, datetime

from tests.support.builders import START

OPERATOR = {
    "nvidia.com/gpu.present": "true",
    "nvidia.com/gpu.deploy.device-plugin": "true",
    "nvidia.com/gpu.deploy.mig-manager": "true",
    "nvidia.com/mig.capable": "true",
    "nvidia.com/cuda.driver-version.major": "580",
    "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3",
    "nvidia.com/gpu.count": "1",
}
SINGLE = OPERATOR | {
    "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb",
    "nvidia.com/gpu.count": "7",
    "nvidia.com/mig.strategy": "single",
    "nvidia.com/mig.config": "all-1g.10gb",
}
GKE_L4 = {"cloud.google.com/gke-accelerator": "nvidia-l4"}
PLUGIN_IMAGE = "nvcr.io/nvidia/k8s-device-plugin:v0.17.0"
SOCKETS = [{"name": "sockets", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}}]


def daemon(app, node, namespace="gpu-operator", image="x", ready=True, labels=None, env=(), **spec):
    """The pod of a DaemonSet named `app`."""
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": app, "uid": app}
    container = {"name": "main", "image": image, "env": [{"name": k, "value": v} for k, v in env]}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "namespace": namespace,
            "name": f"{app}-{node}",
            "labels": labels or {"app": app},
            "ownerReferences": [owner],
        },
        "spec": {"nodeName": node, "containers": [container], **spec},
        "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": str(ready)}]},
    }


def operators_plugin(node, strategy="envvar"):
    return daemon(
        "nvidia-device-plugin-daemonset",
        node,
        image=PLUGIN_IMAGE,
        env=[("DEVICE_LIST_STRATEGY", strategy)],
        nodeSelector={"nvidia.com/gpu.deploy.device-plugin": "true"},
        volumes=SOCKETS,
    )


def mig_manager(node):
    selector = {"nvidia.com/gpu.deploy.mig-manager": "true"}
    return daemon("nvidia-mig-manager", node, nodeSelector=selector)


def gkes_plugin(node):
    image = "gcr.io/gke-release/nvidia-gpu-device-plugin:1"
    labels = {"k8s-app": "nvidia-gpu-device-plugin"}
    return daemon(labels["k8s-app"], node, "kube-system", image, labels=labels, volumes=SOCKETS)


def ago(seconds):
    return datetime.fromtimestamp(START - seconds, UTC).isoformat()


def ours(component, node, image="reslice:0.1.0", ready=True, age=5, **container):
    """`container` is the status of its container."""
    labels = {"app.kubernetes.io/name": "reslice", "app.kubernetes.io/component": component}
    pod = daemon(f"reslice-{component}", node, "reslice-system", image, ready, labels)
    pod["metadata"]["creationTimestamp"] = ago(age)
    pod["status"]["containerStatuses"] = [{"name": component, **container}]
    return pod
