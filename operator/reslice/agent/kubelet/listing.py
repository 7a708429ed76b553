"""Asks the kubelet who holds what, but never in the middle of an allocation.

Such a call can make the kubelet forget that allocation. If it is the placeholder's, the kubelet
then finds no room for a pod that is on its way to another slice.
"""

import asyncio
import time

from reslice.agent.kubelet.client import POLL_SECONDS, Kubelet
from reslice.agent.state.usage import Holding
from reslice.kube.waking import sleep_until_set

ALLOCATING_SECONDS = 1
"""An allocation that takes longer is not waited for: its `Allocate` may never come."""
RECORDING_SECONDS = 0.1
"""For the kubelet to take in the answer to `Allocate`."""
ANSWER_SECONDS = 0.25
"""For a list that is already asked for. Every new pod on the node waits meanwhile."""


class Listing:
    def __init__(self, kubelet: Kubelet) -> None:
        self._kubelet = kubelet
        self._quiet_until = 0.0
        self._answered = asyncio.Event()
        self._answered.set()

    async def holdings(self) -> tuple[Holding, ...]:
        while time.monotonic() < self._quiet_until:  # noqa: ASYNC110 (the end moves both ways)
            await asyncio.sleep(POLL_SECONDS)
        self._answered.clear()
        try:
            return await self._kubelet.holdings()
        finally:
            self._answered.set()

    async def begin_allocation(self) -> None:
        self._quiet_until = time.monotonic() + ALLOCATING_SECONDS
        await sleep_until_set(self._answered, ANSWER_SECONDS)

    def end_allocation(self) -> None:
        self._quiet_until = time.monotonic() + RECORDING_SECONDS
