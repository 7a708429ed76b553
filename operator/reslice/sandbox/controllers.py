"""The controllers that make a Deployment's pods and keep its budget, or make and free claims."""

from reslice.sandbox.controlplane import ControlPlane
from reslice.sandbox.processes import Process

PROGRAM = "kube-controller-manager"
OF_DEPLOYMENTS = "deployment,replicaset,disruption"
OF_CLAIMS = "resourceclaim-controller,garbage-collector-controller"


def controller_manager(plane: ControlPlane, controllers: str = OF_DEPLOYMENTS) -> Process:
    """Start only these: others would taint nodes, and collect other tests' objects."""
    flags = [
        f"--kubeconfig={plane.kubeconfig}",
        "--leader-elect=false",
        "--secure-port=0",
        f"--controllers={controllers}",
        f"--feature-gates={plane.feature_gates}",
    ]
    return Process([plane.binaries / PROGRAM, *flags], plane.root / f"{PROGRAM}.log")
