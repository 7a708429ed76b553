"""The agent's share of the API: its Node, and the pods on it.

A pass reads both from watches, which can lag. Before anything that a stale answer would make
unsafe, such as freeing a record or withdrawing a device, call `pods` or `read`. These ask for a
consistent answer, which may come from etcd, so an idle agent calls neither.
"""

import asyncio
import logging
import math
import socket
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reslice.kube.api import NODES, PODS, UNFINISHED, Api, ApiError, namespaced
from reslice.kube.informer import Informer
from reslice.kube.timing import SchedulerLag
from reslice.model.annotations import Spec, Status, status_patch
from reslice.model.names import DEFAULT_SCHEDULER, NAMESPACE
from reslice.model.nodes import Node, parse_node
from reslice.model.pods import Pod, parse_pod
from reslice.model.records import Json

RELIST_SECONDS = 30
"""Only while the watches cannot be trusted."""

OUR_PODS = namespaced(NAMESPACE, "pods")
_AGENTS = "app.kubernetes.io/name=reslice,app.kubernetes.io/component=agent"

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class View:
    """The Node and its unfinished pods, at one time."""

    node: Node
    boot: str
    """The Node's boot ID."""
    pods: tuple[Pod, ...]
    raw_pods: tuple[Json, ...]
    runtime: str = ""
    """The container runtime's name and version."""

    def awaits_admission(self, resources: Collection[str]) -> bool:
        """Whether a pod is bound that the kubelet may have yet to give one of these."""
        new = (pod for pod in self.pods if not (pod.admitted or pod.terminating))
        return any(resource in pod.requests for pod in new for resource in resources)

    def is_calm_at(self, lowered: Mapping[str, int]) -> bool:
        """The kubelet's status tick has not undone these counts, and no pod is arriving."""
        stand = all(self.node.allocatable.get(r, 0) <= count for r, count in lowered.items())
        return stand and not self.awaits_admission(lowered)


class UnboundPod(NamedTuple):
    pod: Pod
    scheduler: str
    verdict: str
    """The messages of its conditions."""


class _StoredNode(NamedTuple):
    node: Node
    boot: str
    runtime: str
    version: str
    """So that every write wakes the loop, also one that changes nothing that `Node` keeps."""


class _StoredPod(NamedTuple):
    raw: Json
    pod: Pod | None


_Versions = frozenset[tuple[str, str]]
"""The UID and resource version of each pod that has a part in devices."""


class Cluster:
    def __init__(self, api: Api, node: str, wake: Callable[[], None]) -> None:
        self.api = api
        self.node = node
        self.on_spec: Callable[[Spec], None] = lambda _: None
        """Hears of a changed Node at once, even while a pass is held up."""
        self.scheduler_lag = SchedulerLag()
        self._wake = wake
        self._path = f"{NODES}/{node}"
        self._on_node = f"spec.nodeName={node},{UNFINISHED}"
        self._nodes = Informer(
            api, NODES, _stored_node, self._note_node, fieldSelector=f"metadata.name={node}"
        )
        self._pods = Informer(api, PODS, _stored_pod, self._note_pods, fieldSelector=self._on_node)
        self._node_uid = ""
        """As last read. A watch that lags may still show an earlier Node of that name."""
        self._watched_node: tuple[Node, str] | None = None
        self._watched_pods: _Versions | None = None
        self._unwatched_list: _Versions | None = None
        """The last list, until the watch shows the same. Before that, the watch may be behind."""
        self._last_read: View | None = None
        self._read_due_at = -math.inf

    async def run(self) -> None:
        await asyncio.gather(self._nodes.run(self._note_break), self._pods.run(self._note_break))

    async def view(self) -> View:
        """From the watches, or else from a consistent read, which serves until `expect_news`."""
        nodes = [stored for stored in self._nodes.values() if stored.node.uid == self._node_uid]
        if nodes and self._nodes.synced and self._pods.synced and self._unwatched_list is None:
            self.expect_news()  # The last read is older than this view.
            return _view(nodes[0], self._pods.values())
        if self._last_read and time.monotonic() < self._read_due_at:
            return self._last_read
        return await self.read()

    async def read(self) -> View:
        self._last_read, self._read_due_at = None, time.monotonic() + RELIST_SECONDS
        node, pods = await asyncio.gather(self.api.get(self._path), self._list_pods())
        self._node_uid = node["metadata"]["uid"]
        self._nodes.update(node)
        self._last_read = _view(_stored_node(node), pods)
        return self._last_read

    async def pods(self) -> list[Json]:
        self.expect_news()
        return [stored.raw for stored in await self._list_pods()]

    async def unbound_pods(self, but: Collection[str]) -> list[UnboundPod]:
        """The cluster's pending pods, but for those of these schedulers."""
        fields = ",".join(["spec.nodeName=", *(f"spec.schedulerName!={name}" for name in but)])
        return [
            UnboundPod(pod, scheduler, verdict_on(raw))
            async for page in self.api.pages(PODS, fieldSelector=fields)
            for raw, pod in map(_stored_pod, page["items"])
            if pod and pod.is_pending
            if (scheduler := raw["spec"].get("schedulerName", DEFAULT_SCHEDULER)) not in but
        ]

    @property
    def watched_node(self) -> Node | None:
        return next((stored.node for stored in self._nodes.values()), None)

    def expect_news(self) -> None:
        """Has the next view read anew, unless the watches can be trusted."""
        self._read_due_at = -math.inf

    async def has_older_agent(self) -> bool | None:
        """Whether an update keeps an earlier agent's pod on this node. None if unknown."""
        try:
            found = await self.api.list(
                OUR_PODS, fieldSelector=self._on_node, labelSelector=_AGENTS
            )
        except ApiError:
            return None
        staying = (p["metadata"] for p in found if "deletionTimestamp" not in p["metadata"])
        born = {pod["name"]: pod["creationTimestamp"] for pod in staying}
        ours = born.get(socket.gethostname())  # A pod's host name is its own name.
        return None if ours is None else any(stamp < ours for stamp in born.values())

    async def report(self, node: Node, status: Status) -> None:
        """Writes those of the status annotations that differ."""
        if patch := status_patch(node.annotations, status):
            await self._patch(self._path, {"metadata": {"annotations": patch}})
            for key, value in patch.items():
                if value and ("error" in key or "other-plugin" in key):
                    _log.warning("%s: %s", key, value)

    async def set_counts(
        self, capacity: Mapping[str, int | None], allocatable: Mapping[str, int | None]
    ) -> None:
        """None takes a resource off the Node."""
        status = {
            field: {name: None if count is None else str(count) for name, count in counts.items()}
            for field, counts in (("capacity", capacity), ("allocatable", allocatable))
        }
        await self._patch(f"{self._path}/status", {"status": status})

    async def set_metadata(self, labels: Json, annotations: Json) -> None:
        await self._patch(self._path, {"metadata": {"labels": labels, "annotations": annotations}})

    async def _patch(self, path: str, body: Json) -> None:
        self.expect_news()
        self._nodes.update(await self.api.patch(path, body))

    async def _list_pods(self) -> list[_StoredPod]:
        pods = list(map(_stored_pod, await self.api.list(PODS, fieldSelector=self._on_node)))
        listed = _versions(pods)
        self._unwatched_list = None if listed == self._watched_pods else listed
        return pods

    def _note_break(self) -> None:
        """A read during the gap may show a pod that comes and goes unseen by the watch."""
        self._watched_node = self._watched_pods = None
        self.scheduler_lag.note_outage()

    def _note_node(self) -> None:
        for node, boot, *_ in self._nodes.values():
            before, self._watched_node = self._watched_node, (node, boot)
            if self._watched_node != before:
                self.expect_news()
                self.on_spec(node.spec)
        self._wake()

    def _note_pods(self) -> None:
        before, self._watched_pods = self._watched_pods, _versions(self._pods.values())
        if self._watched_pods == self._unwatched_list:
            self._unwatched_list = None
        if self._watched_pods != before:
            self.expect_news()
            self._wake()


def parsed_pods(raw_pods: Iterable[Json]) -> tuple[Pod, ...]:
    return tuple(pod for _, pod in map(_stored_pod, raw_pods) if pod)


def verdict_on(pod: Json) -> str:
    """What its scheduler has last said of an unbound pod."""
    conditions = pod.get("status", {}).get("conditions", ())
    return " ".join(filter(None, (condition.get("message") for condition in conditions)))


def _view(stored: _StoredNode, pods: Collection[_StoredPod]) -> View:
    parsed = tuple(pod for _, pod in pods if pod)
    return View(stored.node, stored.boot, parsed, tuple(raw for raw, _ in pods), stored.runtime)


def _stored_node(raw: Json) -> _StoredNode:
    about = raw.get("status", {}).get("nodeInfo", {})
    boot, runtime = (str(about.get(key, "")) for key in ("bootID", "containerRuntimeVersion"))
    return _StoredNode(parse_node(raw), boot, runtime, raw["metadata"]["resourceVersion"])


def _stored_pod(raw: Json) -> _StoredPod:
    try:
        return _StoredPod(raw, parse_pod(raw))
    except ValueError:  # A quantity beyond any node's means.
        return _StoredPod(raw, None)


def _versions(pods: Iterable[_StoredPod]) -> _Versions:
    about = (raw["metadata"] for raw, _ in pods if _concerns_devices(raw))
    return frozenset((metadata["uid"], metadata["resourceVersion"]) for metadata in about)


def _concerns_devices(pod: Json) -> bool:
    """Whether it has a claim, asks for any extended resource, or offers one."""
    if pod["spec"].get("resourceClaims"):
        return True
    containers = (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])
    amounts = (
        c.get("resources", {}).get(f) or () for c in containers for f in ("limits", "requests")
    )
    return any("/" in name for names in amounts for name in names) or is_device_plugin(pod)


def is_device_plugin(pod: Json) -> bool:
    """Whether it is someone else's pod that mounts the kubelet's folder for device plugins."""
    volumes = pod["spec"].get("volumes", ())
    paths = (volume.get("hostPath", {}).get("path", "") for volume in volumes)
    return pod["metadata"]["namespace"] != NAMESPACE and any("device-plugins" in p for p in paths)
