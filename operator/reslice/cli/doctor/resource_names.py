"""Checks that the names under which pods ask for GPUs outlast a handover, and suit other tools."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from reslice.cli.doctor.facts import Facts
from reslice.cli.doctor.findings import (
    Command,
    Finding,
    Severity,
    applying_policy,
    kubectl,
    labelling,
)
from reslice.model.estimates import PRODUCT_LABEL, split_product
from reslice.model.names import GROUP, SHARING_KIND
from reslice.model.nodes import Node
from reslice.model.profiles import MIG_PREFIX, PROFILE_PATTERN, WHOLE_GPU, profile_of, resource_of
from reslice.model.requests import OWN_PREFIX, VOLCANO_PREFIX
from reslice.model.selectors import selects
from reslice.model.text import counted, listed

_NEW_NODES = "New nodes of the pool need the label too."


class _Offer(NamedTuple):
    """How one kind of device is offered now."""

    profile: str | None
    """None for whole GPUs."""
    resource: str
    replicas: int

    @property
    def own_name(self) -> str:
        """What the agent would call the devices without a SharingPolicy."""
        return resource_of(self.profile) if self.profile else WHOLE_GPU

    @property
    def is_single(self) -> bool:
        return bool(self.profile) and self.resource.startswith(WHOLE_GPU)


def single_strategy(facts: Facts) -> Iterator[Finding]:
    groups: dict[tuple[Severity, _Offer], list[str]] = defaultdict(list)
    for node, severity, offer in _at_risk(facts):
        if offer.is_single:
            # The labels outlast a move to the names of slices. Pods tell if the old one is in use.
            is_used = facts.workloads is None or node.name in facts.workloads.holding_whole
            groups[severity if is_used else Severity.WARNING, offer].append(node.name)
    for (severity, offer), names in groups.items():
        message = (
            f"Pods get a {offer.profile} slice by asking for {offer.resource} (the `single` "
            f"strategy), and the agent would offer it as {offer.own_name}. This SharingPolicy "
            f"keeps them schedulable. {_NEW_NODES}"
        )
        value = offer.own_name.removeprefix(MIG_PREFIX)
        value += f"-{_replicas_text(offer)}" if offer.replicas > 1 else ""
        fix = _keeping(offer, names, "single", value)
        yield Finding(severity, "SingleStrategy", message, tuple(names), fix)


def time_slices(facts: Facts) -> Iterator[Finding]:
    groups: dict[_Offer, list[str]] = defaultdict(list)
    for node, _, offer in _at_risk(facts):
        if not offer.is_single:
            groups[offer].append(node.name)
    for offer, names in groups.items():
        message = (
            f"Each {offer.profile or 'GPU'} is offered as {offer.replicas} x {offer.resource}, and "
            f"the agent would offer it as 1 x {offer.own_name}. This SharingPolicy keeps the "
            f"replicas, as time slices. {_NEW_NODES}"
        )
        key = f"time-slices-{offer.own_name.removeprefix('nvidia.com/')}"
        fix = _keeping(offer, names, key, _replicas_text(offer))
        yield Finding(Severity.WARNING, "TimeSlicing", message, tuple(names), fix)


def _replicas_text(offer: _Offer) -> str:
    return f"x{offer.replicas}" + ".shared" * offer.resource.endswith(".shared")


def _keeping(offer: _Offer, nodes: list[str], key: str, value: str) -> tuple[Command, ...]:
    """By a label of its own: NVIDIA's change as soon as a GPU has two kinds of slice."""
    spec = {
        "nodeSelector": {"matchLabels": {f"{GROUP}/{key}": value}},
        **({"devices": {"profiles": [offer.profile]}} if offer.profile else {}),
        "resourceName": offer.resource,
        "replicas": offer.replicas,
    }
    policy = applying_policy(SHARING_KIND, f"{key}-{value}", spec)
    return labelling(nodes, f"{GROUP}/{key}={value}"), policy


def _at_risk(facts: Facts) -> Iterator[tuple[Node, Severity, _Offer]]:
    for node, severity in facts.concerned if facts.sharing is not None else ():
        specs = [
            policy.spec
            for policy in facts.sharing or ()
            if selects(policy.spec.node_selector.requirements, node.labels)
        ]
        kept = {(p, spec.resource_name) for spec in specs for p in spec.devices.profiles or [None]}
        for offer in _offers(node):
            if (offer.profile, offer.resource) not in kept:
                yield node, severity, offer


def _offers(node: Node) -> Iterator[_Offer]:
    """Those that differ from the agent's own, by the labels of NVIDIA and of GKE."""
    labels = node.labels
    size = split_product(labels.get(PRODUCT_LABEL, ""))[1]
    size = size or labels.get("cloud.google.com/gke-gpu-partition-size", "")
    # The product label drops the + of 1g.10gb+me.
    single = _profile(MIG_PREFIX + re.sub("gb(?=[a-z])", "gb.", size))
    if sharers := labels.get("cloud.google.com/gke-max-shared-clients-per-gpu"):
        offer = _Offer(single, WHOLE_GPU, _count(sharers))
    else:
        offer = _labelled(node, WHOLE_GPU, single)
    if single or offer.replicas > 1:
        yield offer
    for name in sorted(
        key.removesuffix(".replicas") for key in labels if key.endswith(".replicas")
    ):
        if (profile := _profile(name)) and (offer := _labelled(node, name, profile)).replicas > 1:
            yield offer


def _labelled(node: Node, name: str, profile: str | None) -> _Offer:
    replicas = _count(node.labels.get(f"{name}.replicas", ""))
    # NVIDIA marks the product only where the shares keep the plain name.
    is_renamed = replicas > 1 and not node.labels.get(f"{name}.product", "").endswith("-SHARED")
    return _Offer(profile, name + ".shared" * is_renamed, replicas)


def _profile(resource: str) -> str | None:
    profile = profile_of(resource) or ""
    return profile if re.fullmatch(PROFILE_PATTERN, profile) else None


def _count(text: str) -> int:
    return int(text) if re.fullmatch("[1-9][0-9]{0,2}", text) else 1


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
