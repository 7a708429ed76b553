"""Tells the pods that a kubelet rejected, as after a reboot, if no controller replaces them."""

import asyncio
import time
from collections.abc import Iterable, Set
from typing import NamedTuple

from reslice.kube.api import PODS, Api, last_write
from reslice.kube.events import EventRecorder, Notice
from reslice.kube.informer import Informer
from reslice.model.nodes import Node
from reslice.model.pods import parse_pod
from reslice.model.records import Json
from reslice.model.text import printable
from reslice.planner.notices import subject_of

RECENT_SECONDS = 50 * 60
"""Less than an Event lives, so that a restart finds the Event still there, or says nothing."""


class _Rejected(NamedTuple):
    notice: Notice
    resources: frozenset[str]


class RejectedPods:
    """Has a watch of its own, so that no plan waits for a long list of failed pods."""

    def __init__(self, reading: Api, writing: Api) -> None:
        self._recorder = EventRecorder(writing)
        self._shared: Set[str] = frozenset()
        self._failed: Informer[_Rejected] = Informer(
            reading,
            PODS,
            lambda raw: _rejected(raw, time.time()),
            self._record,
            fieldSelector="status.phase=Failed",
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._recorder.run())
            await self._failed.run()

    def note_nodes(self, nodes: Iterable[Node]) -> None:
        """Shares go by any name, so only the specs tell them from another plugin's devices."""
        resources = {name for node in nodes for name in node.spec.shared_resources}
        if resources != self._shared:
            self._shared = resources
            self._record()

    def _record(self) -> None:
        self._recorder.record(
            notice
            for notice, resources in self._failed.values()
            if any(name.startswith("nvidia.com/") or name in self._shared for name in resources)
        )


def _rejected(raw: Json, now: float) -> _Rejected | None:
    reason, owners = raw["status"].get("reason", ""), raw["metadata"].get("ownerReferences", ())
    is_refused = reason.startswith(("UnexpectedAdmissionError", "OutOf"))
    if not is_refused or any(owner.get("controller") for owner in owners):
        return None
    pod = parse_pod(raw)
    # Its status does not say when it was refused.
    is_recent = (last_write(raw) or pod.created) >= now - RECENT_SECONDS
    if not is_recent or pod.placeholder or pod.terminating:
        return None
    message = (
        f"Node {pod.node} refused this pod ({printable(reason)}), and it will never start."
        " It has no controller, so nothing will replace it: delete it and create it again."
    )
    notice = Notice(subject_of(pod), "NotReplaced", message, once=True)
    return _Rejected(notice, frozenset(pod.requests))
