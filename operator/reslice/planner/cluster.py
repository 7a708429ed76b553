"""The planner's view of the cluster: informers that keep a snapshot ready."""

import asyncio
import time
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from dataclasses import replace

from reslice.kube.api import (
    BUDGETS,
    CLAIMS,
    NAMESPACES,
    NODES,
    PODS,
    STORAGE_CLASSES,
    UNFINISHED,
    VOLUMES,
    Api,
)
from reslice.kube.events import Subject
from reslice.kube.informer import Informer
from reslice.kube.neighbours import NeighbourInformers
from reslice.kube.timing import SchedulerLag
from reslice.model.annotations import is_tampered
from reslice.model.budgets import parse_budget
from reslice.model.nodes import Node, parse_node
from reslice.model.pods import Pod, parse_pod
from reslice.model.policies import EvictionMode
from reslice.model.records import Json
from reslice.model.sharing import may_wait_for_devices
from reslice.model.storage import parse_claim, parse_namespace, parse_storage_class, parse_volume
from reslice.planner.notices import agent_errors
from reslice.planner.settings import Settings
from reslice.planning.snapshot import Pods, Snapshot


class Cluster:
    def __init__(
        self,
        api: Api,
        scheduler_names: Container[str],
        on_change: Callable[[], None],
        on_pod: Callable[[Pod | None, Pod | None], None],
    ) -> None:
        """`on_pod` gets the old and the new value of each pod that is bound or may wait for us."""
        self._scheduler_names = scheduler_names
        self._on_pod = on_pod
        self.nodes = Informer(api, NODES, _checked_node, on_change, self._note_node)
        self.pods = Informer(
            api, PODS, self._relevant_pod, on_change, self._note_pod, fieldSelector=UNFINISHED
        )
        self._namespaces = Informer(api, NAMESPACES, parse_namespace, on_change)
        self._claims = Informer(api, CLAIMS, parse_claim, on_change)
        self._volumes = Informer(api, VOLUMES, parse_volume, on_change)
        self._classes = Informer(api, STORAGE_CLASSES, parse_storage_class, on_change)
        """Plans go on without the right to list them, as after an upgrade of the image alone."""
        self._needed = self.nodes, self.pods, self._namespaces, self._claims, self._volumes
        self._budgets = Informer(api, BUDGETS, parse_budget, on_change)
        """No plan waits for them: a cluster that evicts nothing may withhold the right to list."""
        self._neighbours = NeighbourInformers(api, on_change)
        self.scheduler_lag = SchedulerLag()
        self._may_evict = asyncio.Event()
        self._pod_index = PodIndex()
        self._new_errors: dict[str, dict[str, None]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for informer in self.nodes, self.pods:
                tasks.create_task(informer.run(self.scheduler_lag.note_outage))
            for other in self._namespaces, self._claims, self._volumes, self._classes:
                tasks.create_task(other.run())
            tasks.create_task(self._neighbours.run())
            await self._may_evict.wait()
            await self._budgets.run()

    @property
    def synced(self) -> bool:
        knows_classes = self._classes.synced or self._classes.is_forbidden
        knows_rest = knows_classes and self._neighbours.has_started
        return knows_rest and all(informer.synced for informer in self._needed)

    async def catch_up(self) -> None:
        """Be unsynced until the watches have brought all that the last leader wrote."""
        await self.nodes.catch_up()
        await self.pods.catch_up(fieldSelector=f"spec.nodeName=,{UNFINISHED}")

    def snapshot(self, settings: Settings, unwritable: Mapping[str, str]) -> Snapshot:
        """`unwritable` gives the cause for each node that the planner cannot write to."""
        nodes, policies = self.nodes.values(), settings.partitioning.values
        if unwritable:
            nodes = tuple(
                _unusable(node, f"the planner cannot write to it: {unwritable[node.name]}")
                if node.name in unwritable
                else node
                for node in nodes
            )
        if any(policy.spec.eviction != EvictionMode.NEVER for policy in policies):
            self._may_evict.set()
        return Snapshot(
            now=time.time(),
            nodes=nodes,
            pods=self._pod_index.pods(),
            policies=policies,
            table=settings.geometries.table,
            namespaces=self._namespaces.values(),
            claims=self._claims.values(),
            volumes=self._volumes.values(),
            storage_classes=self._classes.values() if self._classes.synced else None,
            sharing=settings.sharing.values,
            budgets=self._budgets.values() if self._budgets.synced else None,
            neighbours=self._neighbours.values(),
            dra=self._neighbours.values(of_dra=True),
            scheduler_may_lag=bool(self.scheduler_lag.seconds_left),
        )

    def unreadable(self) -> Iterator[tuple[Subject, str]]:
        """The pods and nodes that no snapshot has, each with the cause."""
        for kind, found in ("Node", self.nodes.unreadable), ("Pod", self.pods.unreadable):
            for uid, (namespace, name, cause) in found.items():
                yield Subject(kind, namespace, name, uid), cause

    def take_new_errors(self) -> Mapping[str, Collection[str]]:
        """What each agent has begun to report since the last call. It may be over already."""
        new, self._new_errors = self._new_errors, {}
        return new

    def _relevant_pod(self, raw: Json) -> Pod | None:
        pod = parse_pod(raw, self._scheduler_names)
        return pod if pod.node or may_wait_for_devices(pod) else None

    def _note_pod(self, old: Pod | None, new: Pod | None) -> None:
        self._pod_index.update(old, new)
        self._on_pod(old, new)

    def _note_node(self, old: Node | None, new: Node | None) -> None:
        if new and new.status.dra:
            self._may_evict.set()
        if new:
            known = agent_errors(old) if old else ()
            if errors := [error for error in agent_errors(new) if error not in known]:
                self._new_errors.setdefault(new.name, {}).update(dict.fromkeys(errors))


class PodIndex:
    """Keeps `Pods` up to date. A change costs only as much as the pods of its own node."""

    def __init__(self) -> None:
        self._by_node: dict[str | None, dict[str, Pod]] = {}
        self._changed: set[str | None] = set()
        self._pods = Pods({}, ())

    def update(self, old: Pod | None, new: Pod | None) -> None:
        if old and not (new and new.node == old.node):
            del self._by_node[old.node][old.uid]
            self._changed.add(old.node)
        if new:
            self._by_node.setdefault(new.node, {})[new.uid] = new
            self._changed.add(new.node)

    def pods(self) -> Pods:
        bound, unbound = self._pods.bound, self._pods.unbound
        if None in self._changed:
            unbound = tuple(self._by_node[None].values())
        if nodes := sorted(filter(None, self._changed)):
            bound = dict(bound)
            for node in nodes:
                bound[node] = tuple(self._by_node[node].values())
                if not bound[node]:
                    del bound[node], self._by_node[node]
        self._changed.clear()
        self._pods = Pods(bound, unbound)
        return self._pods


def _checked_node(raw: Json) -> Node:
    node = parse_node(raw)
    if is_tampered(node.annotations):
        cause = "its status annotations were edited, and its agent has not yet put them right"
        return _unusable(node, cause)
    return node


def _unusable(node: Node, cause: str) -> Node:
    return replace(node, status=replace(node.status, error=node.status.error or cause))
