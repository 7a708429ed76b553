"""The agent's share of the API: its Node, the pods on it, and its placeholders."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from reslice.agent.deviceplugin.placeholder import (
    NO_DEVICE,
    pinned_to,
    placeholder_pod,
    placeholder_selector,
)
from reslice.kube.api import NODES, PODS, UNFINISHED, Api, ApiError, namespaced
from reslice.model.annotations import Status, status_patch
from reslice.model.names import NAMESPACE
from reslice.model.nodes import Node, parse_node
from reslice.model.pods import Pod, parse_pod
from reslice.model.records import Json

ARRIVAL_SECONDS = 0.5
"""For listing the pods during an allocation. Every new pod on the node waits meanwhile."""

_OUR_PODS = namespaced(NAMESPACE, "pods")
_AGENTS = "app.kubernetes.io/name=reslice,app.kubernetes.io/component=agent"
_log = logging.getLogger(__name__)


def pods_selector(node: str) -> str:
    return f"spec.nodeName={node},{UNFINISHED}"


def boot_of(node: Json) -> str:
    return str(node.get("status", {}).get("nodeInfo", {}).get("bootID", ""))


def parsed_pods(raw_pods: Iterable[Json]) -> tuple[Pod, ...]:
    pods = []
    for raw in raw_pods:
        with contextlib.suppress(ValueError):  # A quantity beyond any node's means.
            pods.append(parse_pod(raw))
    return tuple(pods)


@dataclass(frozen=True, slots=True)
class View:
    node: Node
    pods: tuple[Pod, ...]
    raw_pods: tuple[Json, ...]
    placeholders: tuple[Pod, ...]
    boot: str = ""
    probes: tuple[Pod, ...] = ()
    read_at: float = field(default_factory=lambda: time.monotonic())

    def awaits_admission(self, resources: Collection[str]) -> bool:
        """Whether a pod is bound that the kubelet may have yet to give one of these."""
        new = (pod for pod in self.pods if not (pod.admitted or pod.terminating))
        return any(resource in pod.requests for pod in new for resource in resources)

    def is_calm_at(self, lowered: Mapping[str, int]) -> bool:
        """The kubelet's status tick has not undone these counts, and no pod is arriving."""
        stand = all(self.node.allocatable.get(r, 0) <= count for r, count in lowered.items())
        return stand and not self.awaits_admission(lowered)


class Cluster:
    def __init__(self, api: Api, node: str, placeholder_image: str) -> None:
        self._api = api
        self._node = node
        self._node_uid = ""
        self._path = f"{NODES}/{node}"
        self._image = placeholder_image

    async def view(self) -> View:
        node, raw_pods, placeholders = await asyncio.gather(
            self._api.get(self._path),
            self._api.list(PODS, fieldSelector=pods_selector(self._node)),
            self.placeholders(),
        )
        self._node_uid = node["metadata"]["uid"]
        ours = list(map(parse_pod, placeholders))
        guards = tuple(pod for pod in ours if NO_DEVICE not in pod.requests)
        probes = tuple(pod for pod in ours if NO_DEVICE in pod.requests)
        return View(
            parse_node(node),
            parsed_pods(raw_pods),
            tuple(raw_pods),
            guards,
            boot_of(node),
            probes,
        )

    async def pods(self) -> list[Json]:
        return await self._api.list(PODS, fieldSelector=pods_selector(self._node))

    async def has_older_agent(self) -> bool | None:
        """Whether an update keeps an earlier agent's pod on this node. None if unknown."""
        try:
            found = await self._api.list(
                _OUR_PODS, fieldSelector=pods_selector(self._node), labelSelector=_AGENTS
            )
        except ApiError:
            return None
        staying = (p["metadata"] for p in found if "deletionTimestamp" not in p["metadata"])
        born = {pod["name"]: pod["creationTimestamp"] for pod in staying}
        ours = born.get(socket.gethostname())  # A pod's host name is its own name.
        return None if ours is None else any(stamp < ours for stamp in born.values())

    async def arriving(self, resource: str) -> list[int] | None:
        """How many each pod that awaits admission asks for, placeholders aside. None if unknown."""
        try:
            async with asyncio.timeout(ARRIVAL_SECONDS):
                pods = parsed_pods(await self.pods())
        except (ApiError, TimeoutError):
            return None
        new = (pod for pod in pods if not (pod.admitted or pod.placeholder))
        return [pod.requests[resource] for pod in new if resource in pod.requests]

    async def report(self, node: Node, status: Status) -> bool:
        """Returns whether anything had to be written."""
        if patch := status_patch(node.annotations, status):
            await self._api.patch(self._path, {"metadata": {"annotations": patch}})
            for key, value in patch.items():
                if value and ("error" in key or "other-plugin" in key):
                    _log.warning("%s: %s", key, value)
        return bool(patch)

    async def set_counts(self, capacity: Mapping[str, int], allocatable: Mapping[str, int]) -> None:
        status = {
            "capacity": {resource: str(count) for resource, count in capacity.items()},
            "allocatable": {resource: str(count) for resource, count in allocatable.items()},
        }
        await self._api.patch(f"{self._path}/status", {"status": status})

    async def placeholders(self) -> list[Json]:
        """Another node's agent could copy our label, but may not pin a pod to this node."""
        found = await self._api.list(_OUR_PODS, labelSelector=placeholder_selector(self._node))
        return [pod for pod in found if pod["spec"].get("affinity") == pinned_to(self._node)]

    async def create_placeholder(self, counts: Mapping[str, int]) -> str:
        body = placeholder_pod(self._node, self._node_uid, counts, self._image)
        pod = await self._api.create(_OUR_PODS, body)
        return str(pod["metadata"]["name"])

    async def delete_placeholder(self, name: str) -> None:
        await self._api.delete(f"{_OUR_PODS}/{name}")
