"""The controllers that the sandbox lacks, for a test with a real Deployment or budget."""

from reslice.sandbox.processes import Process


def controller_manager(plane):
    """Only these: others would taint nodes, and collect other tests' objects."""
    command = [
        plane.binaries / "kube-controller-manager",
        f"--kubeconfig={plane.kubeconfig}",
        "--leader-elect=false",
        "--secure-port=0",
        "--controllers=deployment,replicaset,disruption",
    ]
    return Process(command, plane.root / "kube-controller-manager.log")
