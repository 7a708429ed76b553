"""Finds out whether the scheduler is awake, by a pod that it can only refuse.

One that wakes from a stall takes in Nodes and pods in any order. It could see a device become
free before it sees the lower count, and bind a pod to it.
"""

import asyncio
import math
import time
from http import HTTPStatus

from reslice.agent.cluster import Cluster, View
from reslice.agent.deviceplugin.placeholder import NO_DEVICE
from reslice.kube.api import ApiError

ANSWER_SECONDS = 2
POLL_SECONDS = 0.05


class SchedulerProbe:
    def __init__(self, cluster: Cluster) -> None:
        self.awake_since = -math.inf
        """The scheduler has run after this time."""
        self._cluster = cluster
        self._name: str | None = None
        self._asked_at = -math.inf

    @property
    def is_awaited(self) -> bool:
        return self._name is not None

    async def ask(self) -> None:
        if self._name is None:
            self._asked_at = time.monotonic()
            try:
                self._name = await self._cluster.create_placeholder({NO_DEVICE: 1})
            except ApiError as error:
                if not HTTPStatus.BAD_REQUEST <= error.status < HTTPStatus.TOO_MANY_REQUESTS:
                    raise
                # A quota with room for one pod must not keep that placeholder there for good.
                self.awake_since = self._asked_at

    async def listen(self, view: View) -> None:
        """Take note of an answer, and delete what is done with, a crash's leftovers too."""
        self._hear(view)
        for pod in view.probes:
            if pod.name != self._name:
                await self._cluster.delete_placeholder(pod.name)

    async def answer(self) -> View | None:
        """Wait a little for it. Returns the view that shows it."""
        deadline = time.monotonic() + ANSWER_SECONDS
        while True:
            self._hear(view := await self._cluster.view())
            if self._name is None or time.monotonic() > deadline:
                return view if self.awake_since >= self._asked_at else None
            await asyncio.sleep(POLL_SECONDS)

    def _hear(self, view: View) -> None:
        ours = next((pod for pod in view.probes if pod.name == self._name), None)
        if ours and ours.unschedulable:
            self.awake_since = self._asked_at
        if ours is None or ours.unschedulable:
            self._name = None
