"""Pauses the GPUs' other clients while they block a switch of the MIG mode.

On Ampere the switch resets the GPU, which no process may have open. The GPU Operator's DaemonSets
leave a node whose label is not "true", and a standby agent closes NVML when it sees the flag.

The labels are the only record. The agent restores each one that it finds paused while no switch
needs that, so neither a crash nor the Operator's driver manager leaves one paused for good. That
manager turns our value into `paused-by-reslice_paused-for-driver-upgrade`, which must stay as it
is, and gives our value back when the driver has been upgraded.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path

from reslice.agent.changing.jobs import Failure, JobQueue
from reslice.agent.hardware.devices import Reading
from reslice.agent.state.locks import Flag, is_raised, raising
from reslice.kube.api import NODES, Api, ApiError
from reslice.kube.timing import Retry
from reslice.model.backoff import Backoff
from reslice.model.layouts import WHOLE
from reslice.model.nodes import Node
from reslice.model.policies import MigMode
from reslice.model.text import listed

CLIENTS = ("dcgm-exporter", "dcgm", "nvsm")
"""Not GPU Feature Discovery. It opens NVML only for a moment each minute, and as it stops it
deletes the labels by which policies and pods select the node."""
LABELS = tuple(f"nvidia.com/gpu.deploy.{client}" for client in CLIENTS)
DEPLOYED, PAUSED = "true", "paused-by-reslice"

PAUSE_SECONDS = 60
"""A pod that ignores SIGTERM takes 30 s to go."""
REST = Backoff(first=5 * 60, factor=4, cap=6 * 3600)
"""After a pause in vain. Each costs a minute of metrics, and a client on the host never leaves."""
RELABELLING = Backoff(first=1, cap=60)
STOPPING_SECONDS = 5
_CONFLICTS = 3

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Pauses:
    """The pause under way, and the earlier ones that did not help."""

    ends_at: float | None = None
    """None between pauses."""
    unswitched: Mapping[int, bool] = field(default_factory=dict)
    """By GPU: the mode that the clients were paused for, and that it does not have yet."""
    in_vain: int = 0
    ended_at: float = -math.inf

    def after(
        self, blocked: Mapping[int, Failure], modes: Mapping[int, bool], now: float
    ) -> "Pauses":
        """`blocked` has the switches that a pause may help, and `modes` whether MIG is on."""
        unswitched = {gpu: on for gpu, on in self.unswitched.items() if modes.get(gpu) != on}
        state = replace(self, unswitched=unswitched, in_vain=self.in_vain if unswitched else 0)
        if state.ends_at is None:
            # Only a failure after the rest counts: the client of an older one may have gone.
            if not any(failure.at >= state._rests_until(gpu) for gpu, failure in blocked.items()):
                return state
            state = replace(state, ends_at=now + PAUSE_SECONDS)
        elif not blocked or now >= state.ends_at:
            return state.ended(now)
        wanted = {gpu: bool(failure.switch) for gpu, failure in blocked.items()}
        return replace(state, unswitched=unswitched | wanted)

    def ended(self, now: float) -> "Pauses":
        in_vain = self.in_vain + 1 if self.unswitched else 0
        return replace(self, ends_at=None, in_vain=in_vain, ended_at=now)

    def _rests_until(self, gpu: int) -> float:
        """One GPU that can never be reset does not keep the others waiting for hours."""
        if not self.in_vain:
            return -math.inf
        return self.ended_at + REST.delay(self.in_vain if gpu in self.unswitched else 1)


class Pausing:
    def __init__(self, api: Api, node: str, state_dir: Path, *, enabled: bool = True) -> None:
        """If not `enabled`, it pauses none of the Operator's clients, but still restores them."""
        self._api = api
        self._path = f"{NODES}/{node}"
        self._state_dir = state_dir
        self._enabled = enabled
        self._pauses = Pauses()
        self._flag = contextlib.ExitStack()
        self._may_be_paused = False
        self._restoring = Retry(RELABELLING)

    async def restore_if_due(self, node: Node) -> None:
        """Call in every pass, also in one that can read neither the GPUs nor the kubelet."""
        ends_at, now = self._pauses.ends_at, time.monotonic()
        if ends_at is not None and now >= ends_at:
            self._become(self._pauses.ended(now))
        self._may_be_paused |= bool(_having(node.labels, PAUSED))
        if (
            self._pauses.ends_at is not None
            or not self._may_be_paused
            or self._restoring.seconds_left
        ):
            return
        try:
            await self._restore()
        except ApiError as error:
            _log.warning("Cannot restore the GPU Operator's clients yet: %s", error)
            self._restoring.fail()

    async def follow(
        self, node: Node, readings: Mapping[int, Reading], queue: JobQueue
    ) -> set[int]:
        """Begins or ends a pause. Returns the GPUs that wait for the clients to go.

        Those have no error yet. The planner would give up on a switch 5 s after it has seen one.
        """
        blocked = queue.blocked if self._can_help(node) else {}
        modes = {gpu: WHOLE not in r.layout for gpu, r in readings.items() if not r.error}
        self._become(self._pauses.after(blocked, modes, time.monotonic()))
        if self._pauses.ends_at is not None and self._enabled and _having(node.labels, DEPLOYED):
            await self._pause()
        if self._pauses.ends_at is None:
            await self.restore_if_due(node)
            return set()
        queue.retry_soon(blocked, time.monotonic())
        return set(blocked)

    async def stop(self) -> None:
        """A standby, which has made no pass, leaves the serving agent's pause alone."""
        self._flag.close()
        if self._may_be_paused:
            try:
                async with asyncio.timeout(STOPPING_SECONDS):
                    await self._restore()
            except (ApiError, TimeoutError) as error:
                _log.warning("The next agent must restore the GPU Operator's clients: %r", error)

    def _can_help(self, node: Node) -> bool:
        management = node.spec.management
        if not management or management.mig_mode not in (MigMode.ENABLE, MigMode.AUTO):
            return False
        return (
            self._pauses.ends_at is not None
            or (self._enabled and bool(_having(node.labels, DEPLOYED)))
            or is_raised(self._state_dir, Flag.STANDING_BY)
        )

    def _become(self, pauses: Pauses) -> None:
        if pauses.ends_at is None:
            self._flag.close()
        elif self._pauses.ends_at is None:
            self._flag.enter_context(raising(self._state_dir, Flag.PAUSING))
        self._pauses = pauses

    async def _pause(self) -> None:
        self._may_be_paused = True  # A write can land without an answer.
        try:
            if clients := await self._relabel(DEPLOYED, PAUSED):
                what = "Paused the GPU Operator's %s, to switch the MIG mode"
                _log.info(what, clients, extra={"reason": "ClientsPaused"})
        except ApiError as error:
            _log.warning("Cannot pause the GPU Operator's clients: %s", error)
            if error.status in (HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY):
                self._become(self._pauses.ended(time.monotonic()))

    async def _restore(self) -> None:
        if clients := await self._relabel(PAUSED, DEPLOYED):
            what = "Restored the GPU Operator's %s"
            _log.info(what, clients, extra={"reason": "ClientsRestored"})
        self._may_be_paused = False
        self._restoring.reset()

    async def _relabel(self, old: str, new: str, conflicts: int = _CONFLICTS) -> str:
        """Returns the clients' names. The precondition keeps another's pause from being undone."""
        metadata = (await self._api.get(self._path))["metadata"]
        if not (labels := _having(metadata.get("labels") or {}, old)):
            return ""
        unchanged = {"resourceVersion": metadata["resourceVersion"]}
        try:
            patch = {"metadata": unchanged | {"labels": dict.fromkeys(labels, new)}}
            await self._api.patch(self._path, patch)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT or not conflicts:
                raise
            return await self._relabel(old, new, conflicts - 1)
        return listed([label.rpartition(".")[2] for label in labels], len(LABELS))


def _having(labels: Mapping[str, str], value: str) -> list[str]:
    return [label for label in LABELS if labels.get(label) == value]
