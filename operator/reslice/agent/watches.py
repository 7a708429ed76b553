"""Watches the agent's Node and its pods, and tells which changes call for a consistent read."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from reslice.agent.cluster import View, boot_of, pods_selector
from reslice.agent.deviceplugin.other_plugins import looks_like_gpu_plugin
from reslice.kube.api import NODES, PODS, Api
from reslice.kube.informer import Informer
from reslice.model.annotations import Spec
from reslice.model.nodes import Node, parse_node
from reslice.model.records import Json


class Handlers(NamedTuple):
    on_spec: Callable[[Spec], None]
    on_news: Callable[[], None]
    """The last consistent read is out of date."""
    on_touch: Callable[[], None]
    """The Node has changed in nothing that the agent reads."""
    on_break: Callable[[], None]


class Watches:
    """A consistent list of pods may be read from etcd, so an idle agent asks for none."""

    def __init__(self, api: Api, node: str, handlers: Handlers) -> None:
        self._handlers = handlers
        ours, on_ours = f"metadata.name={node}", pods_selector(node)
        self._node = Informer(api, NODES, _node_of, self._note_node, fieldSelector=ours)
        self._pods = Informer(api, PODS, lambda raw: raw, self._note_pods, fieldSelector=on_ours)
        self._seen_node: tuple[Node, str] | None = None
        self._seen_pods: set[tuple[str, str]] | None = None

    @property
    def synced(self) -> bool:
        return self._node.synced and self._pods.synced

    def all_pods(self, view: View) -> tuple[Json, ...]:
        """The view's pods, with the watch's newer word on those that have no part in devices."""
        if not self._pods.synced:
            return view.raw_pods
        others = (pod for pod in self._pods.values() if not _concerns_devices(pod))
        return (*filter(_concerns_devices, view.raw_pods), *others)

    async def run(self) -> None:
        await asyncio.gather(self._node.run(self._note_break), self._pods.run(self._note_break))

    def _note_break(self) -> None:
        """A read during the gap may show a pod that comes and goes unseen by the watch."""
        self._seen_node = self._seen_pods = None
        self._handlers.on_break()

    def _note_node(self) -> None:
        for node, boot, _ in self._node.values():
            before, self._seen_node = self._seen_node, (node, boot)
            if self._seen_node == before:
                self._handlers.on_touch()
            else:
                self._handlers.on_spec(node.spec)
                self._handlers.on_news()

    def _note_pods(self) -> None:
        about = (pod["metadata"] for pod in self._pods.values() if _concerns_devices(pod))
        before, self._seen_pods = self._seen_pods, {(p["uid"], p["resourceVersion"]) for p in about}
        if self._seen_pods != before:
            self._handlers.on_news()


def _node_of(raw: Json) -> tuple[Node, str, str]:
    return parse_node(raw), boot_of(raw), raw["metadata"]["resourceVersion"]


def _concerns_devices(pod: Json) -> bool:
    """A SharingPolicy may name any extended resource."""
    containers = (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])
    amounts = (
        c.get("resources", {}).get(f) or () for c in containers for f in ("limits", "requests")
    )
    return any("/" in name for names in amounts for name in names) or looks_like_gpu_plugin(pod)
