"""Checks for others who know a GPU pod only by the name of its resource."""

from collections.abc import Iterator

from reslice.cli.doctor.facts import Facts
from reslice.cli.doctor.findings import Finding, Severity, kubectl
from reslice.model.profiles import MIG_PREFIX, WHOLE_GPU
from reslice.model.requests import OWN_PREFIX, VOLCANO_PREFIX
from reslice.model.selectors import selects
from reslice.model.text import counted, listed


def driver_upgrades(facts: Facts) -> Iterator[Finding]:
    """Only a driver in the GPU Operator's own pod is upgraded by it."""
    drivers = facts.daemons("driver")
    nodes = [
        node
        for node in facts.gpu_nodes
        if node.name in drivers
        or (facts.workloads is None and node.labels.get("nvidia.com/gpu.deploy.driver") == "true")
    ]
    for policy in facts.sharing or ():
        resource, selector = policy.spec.resource_name, policy.spec.node_selector.requirements
        names = tuple(node.name for node in nodes if selects(selector, node.labels))
        if names and not resource.startswith((WHOLE_GPU, MIG_PREFIX)):
            better = f"{WHOLE_GPU}-{resource.partition('/')[2].removeprefix('gpu-')}"
            message = (
                f"For a driver upgrade, the GPU Operator evicts only pods whose resources start "
                f"with {WHOLE_GPU} or {MIG_PREFIX}. Those with {resource} would stall it. "
                f"Give SharingPolicy {policy.name} and its pods a name such as {better}, or turn "
                "on the Operator's driver.upgradePolicy.drain."
            )
            look = (kubectl("describe", "sharingpolicy", policy.name),)
            yield Finding(Severity.WARNING, "UpgradeMissesPods", message, names, look=look)


def gpu_taint(facts: Facts) -> Iterator[Finding]:
    """The API server's ExtendedResourceToleration adds one only under the resource's own name."""
    taints = {
        node.name: found
        for node, _ in facts.concerned
        if (found := [taint for taint in node.taints if taint.key == WHOLE_GPU])
    }
    shared = {policy.spec.resource_name for policy in facts.sharing or ()} - {WHOLE_GPU}
    kinds = {taint for found in taints.values() for taint in found}
    kept_off = [
        pod
        for pod in (facts.workloads.unplaced if facts.workloads and kinds else ())
        if any(
            r in shared or r.startswith((MIG_PREFIX, OWN_PREFIX, VOLCANO_PREFIX))
            for r in pod.resources
        )
        and not any(it.tolerates(taint) for it in pod.tolerations for taint in kinds)
    ]
    if kept_off:
        message = (
            f"The taint {WHOLE_GPU} keeps {counted(len(kept_off), 'waiting pod')} off these nodes: "
            f"{listed((pod.key for pod in kept_off), 3)}. Add {{key: {WHOLE_GPU}, operator: "
            "Exists} to the tolerations of pods that ask for slices or shares."
        )
        # The webhook follows the API server, whose own toleration shows on the pod.
        is_automatic = any(it.key in pod.resources for pod in kept_off for it in pod.tolerations)
        if is_automatic and facts.is_absent("mutatingwebhookconfigurations"):
            message += " On this cluster, reslice's webhook would do that for new pods."
        namespace, _, name = kept_off[0].key.partition("/")
        look = (kubectl("-n", namespace, "describe", "pod", name),)
        yield Finding(Severity.WARNING, "TaintNotTolerated", message, tuple(taints), look=look)
