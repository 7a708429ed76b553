"""The snapshot that the commands plan on, with what had to be assumed for it."""

import gc
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from msgspec import structs

from reslice.cli.inputs.admission import admission
from reslice.cli.inputs.estimated_shares import with_tallies
from reslice.cli.inputs.files import files_in, name_of, objects_in, opened
from reslice.cli.inputs.inventory import Inventory
from reslice.model.budgets import BUDGET_KIND
from reslice.model.estimates import estimate
from reslice.model.names import POLICY_KIND, SHARING_KIND
from reslice.model.neighbours.dra import DraObject
from reslice.model.neighbours.objects import Metadata, Neighbour, PriorityClass
from reslice.model.nodes import Node
from reslice.model.pods import Pod
from reslice.model.policies import MigMode, Policy, PolicySpec
from reslice.model.records import Json
from reslice.model.sharing import Sharing, may_wait_for_devices
from reslice.model.tables import Table
from reslice.model.text import counted, listed
from reslice.planning.gc_pause import gc_paused
from reslice.planning.sharing.policies import SharingIndex
from reslice.planning.snapshot import Snapshot

ASSUMED_POLICY = "(assumed)"

_UNLIMITED = dict.fromkeys(("cpu", "memory", "ephemeral-storage", "pods"), 2**62)
_BUILT_IN_PRIORITIES = {
    "system-cluster-critical": 2_000_000_000,
    "system-node-critical": 2_000_001_000,
}


@dataclass(frozen=True, slots=True)
class Cluster:
    snapshot: Snapshot
    estimated: tuple[str, ...]
    """The nodes whose layouts are a guess."""
    warnings: tuple[str, ...]
    knows_budgets: bool
    """Otherwise there may be PodDisruptionBudgets that were not read."""
    refusals: Mapping[str, str]
    """By key, why the webhook would refuse a typed pod."""
    statuses: Mapping[str, Json]
    """By key, the whole status of the pods that were asked for by name."""


def load(
    files: Sequence[Path] | None,
    kubeconfig: Path | None,
    context: str | None,
    mig_mode: str,
    pod_name: str | None = None,
) -> Cluster:
    """Read saved files, or else the live cluster.

    `mig_mode` is that of the policy to assume. Pods named `pod_name` are read even if finished.
    """
    with gc_paused():
        inventory = _saved(files, pod_name) if files else _live(kubeconfig, context, pod_name)
        cluster = cluster_of(inventory, MigMode(mig_mode), None if files else time.time())
        gc.freeze()  # Or the next collection would walk all that was read.
    return cluster


def _saved(files: Sequence[Path], pod_name: str | None) -> Inventory:
    inventory = Inventory(pod_name)
    for path in files_in(files):
        with opened(path) as text:
            source = name_of(path)
            for raw in objects_in(text, partial(inventory.add_stored_pod, source=source)):
                inventory.add(raw, source)
    return inventory


def _live(kubeconfig: Path | None, context: str | None, pod_name: str | None) -> Inventory:
    # Not at the top: the client is slow to import, and files do without it.
    import asyncio

    from reslice.cli.inputs.connection import connected
    from reslice.cli.inputs.live import WITHOUT_CLUSTER, read_cluster

    async def read() -> Inventory:
        async with connected(kubeconfig, context, WITHOUT_CLUSTER) as connection:
            return await read_cluster(connection, pod_name)

    return asyncio.run(read())


def cluster_of(inventory: Inventory, mig_mode: MigMode, now: float | None = None) -> Cluster:
    """`mig_mode` is that of the policy to assume. `now` defaults to the newest timestamp."""
    now = inventory.newest_time() if now is None else now
    warnings = list(inventory.warnings)
    policies, sharing = (
        tuple(replace(policy, created=policy.created or now) for policy in inventory.all(kind))
        for kind in (POLICY_KIND, SHARING_KIND)
    )
    nodes, estimated = _nodes(inventory, sharing, warnings)
    if not nodes:
        warnings.append("No Node was found, so nothing can be placed.")
    if workloads := +inventory.workloads:
        kinds = listed(counted(count, kind) for kind, count in sorted(workloads.items()))
        warnings.append(f"Skipped {kinds}: only objects of kind Pod are planned for.")
    neighbours = list(_neighbours(inventory, now))
    snapshot = Snapshot(
        now=now,
        nodes=nodes,
        pods=(),
        policies=policies or (Policy(ASSUMED_POLICY, 0, PolicySpec(mig_mode=mig_mode)),),
        table=next(iter(inventory.all("ConfigMap")), Table()),
        namespaces=inventory.all("Namespace"),
        claims=inventory.all_if_read("PersistentVolumeClaim"),
        volumes=inventory.all_if_read("PersistentVolume"),
        storage_classes=inventory.all_if_read("StorageClass"),
        sharing=sharing,
        budgets=inventory.all(BUDGET_KIND),
        neighbours=tuple(it for it in neighbours if not isinstance(it, DraObject)),
        dra=tuple(it for it in neighbours if isinstance(it, DraObject)),
    )
    admitted = admission(inventory.unadmitted, snapshot)
    warnings += admitted.warnings
    pods = _pods(inventory, inventory.values["Pod"] | admitted.pods, now, warnings)
    knows_budgets = inventory.has_all_budgets or bool(snapshot.budgets)
    return Cluster(
        replace(snapshot, pods=pods),
        estimated,
        tuple(warnings),
        knows_budgets,
        admitted.refusals,
        inventory.statuses,
    )


def _neighbours(inventory: Inventory, now: float) -> Iterator[Neighbour]:
    """One with no date is created now."""
    for each in inventory.neighbours.values():
        if not each.metadata.creation_timestamp:
            dated = structs.replace(
                each.metadata, creation_timestamp=datetime.fromtimestamp(now, UTC)
            )
            each = structs.replace(each, metadata=dated)
        yield each
    for name, raw in inventory.values["PriorityClass"].items() if inventory.neighbours else ():
        yield PriorityClass(Metadata(name), raw["value"], bool(raw.get("globalDefault")))


def _pods(
    inventory: Inventory, pods: dict[str, Pod], now: float, warnings: list[str]
) -> tuple[Pod, ...]:
    """Waiting pods count as refused by the scheduler, and one with no date is created now."""
    classes: dict[str, Json] = {
        name: {"value": value} for name, value in _BUILT_IN_PRIORITIES.items()
    }
    classes |= inventory.values["PriorityClass"]
    defaults = (raw for raw in classes.values() if raw.get("globalDefault"))
    classes[""] = min(defaults, key=lambda raw: raw["value"], default={"value": 0})
    missing = set()
    for key, pod in pods.items():
        if pod.ephemeral_claims and pod.uid == key:
            # A typed pod gets these claims once it is created.
            named = tuple(name for name in pod.claims if name not in pod.ephemeral_claims)
            pod = pods[key] = replace(pod, claims=named, ephemeral_claims=())
        if may_wait_for_devices(pod):
            if not (pod.unschedulable and pod.created):
                pod = pods[key] = replace(pod, unschedulable=True, created=pod.created or now)
        elif not (pod.slices or pod.resource_claims):
            continue
        if (name := inventory.class_names.get(key)) is None:
            continue
        if name not in classes:
            missing.add(name)
        elif classes[name] != {"value": 0}:
            may_preempt = pod.may_preempt and classes[name].get("preemptionPolicy") != "Never"
            pods[key] = replace(pod, priority=classes[name]["value"], may_preempt=may_preempt)
    if missing:
        names = listed(sorted(missing))
        warnings.append(f"PriorityClass {names} was not found, and counts as priority 0.")
    return tuple(pods.values())


def _nodes(
    inventory: Inventory, sharing: tuple[Sharing, ...], warnings: list[str]
) -> tuple[tuple[Node, ...], tuple[str, ...]]:
    """With the names of those whose layouts are a guess."""
    bound = bound_pods(inventory.all("Pod"))
    shared = {policy.spec.resource_name for policy in sharing}
    sharing_index = SharingIndex(sharing)
    nodes, estimated, doubts = [], [], {}
    for name, saved in sorted(inventory.values["Node"].items()):
        pods = bound.get(name, ())
        node, is_guess, doubt = estimate(_with_room(saved), pods)
        if shared and node.status.gpus and not saved.status.gpus:
            sharers = [pod for pod in pods if not shared.isdisjoint(pod.requests)]
            tallied = with_tallies(node, sharers, sharing_index)
            node, is_guess = tallied, is_guess or tallied is not node
        nodes.append(node)
        if is_guess:
            estimated.append(name)
        if doubt:
            doubts[name] = [doubt]
    warnings += node_warnings(doubts)
    return tuple(nodes), tuple(estimated)


def bound_pods(pods: Iterable[Pod]) -> dict[str, list[Pod]]:
    """By node, those that may hold a device."""
    bound: dict[str, list[Pod]] = {}
    for pod in pods:
        if pod.node and not pod.finished and not pod.placeholder:
            bound.setdefault(pod.node, []).append(pod)
    return bound


def node_warnings(causes: Mapping[str, Iterable[str]]) -> list[str]:
    """One line for each cause, however many nodes share it."""
    nodes: dict[str, list[str]] = {}
    for name, texts in causes.items():
        for text in texts:
            nodes.setdefault(text, []).append(name)
    return [
        f"{'Nodes' if len(names) > 1 else 'Node'} {listed(names, 3)}: {text.rstrip('.')}."
        for text, names in nodes.items()
    ]


def _with_room(node: Node) -> Node:
    """Whoever types a node and leaves out its CPU does not mean that it has none."""
    stated = node.allocatable or node.capacity
    if stated is node.allocatable and all(name in stated for name in _UNLIMITED):
        return node
    return replace(node, allocatable={**_UNLIMITED, **stated})
