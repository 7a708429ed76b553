"""Only one agent serves a node. Another may wait beside it, to take over at once."""

import asyncio
import contextlib
import itertools
import logging
import socket
import time
from pathlib import Path

from reslice.agent.cluster import Cluster
from reslice.agent.hardware import DriverError, Hardware
from reslice.agent.runtime.delivery import Delivery
from reslice.agent.state.checkpoint import Checkpoint
from reslice.agent.state.locks import Flag, StateLock, is_raised, raising
from reslice.kube.timing import Liveness

ROUND_SECONDS = 5
"""By then, the other agent has recorded the XIDs of the round before."""
RETRY_SECONDS = 1

_log = logging.getLogger(__name__)


class Standby:
    """Opens NVML while it waits, which takes seconds, and misses no XID between two agents."""

    def __init__(
        self,
        hardware: Hardware,
        delivery: Delivery,
        cluster: Cluster,
        liveness: Liveness,
        state_dir: Path,
    ) -> None:
        self._state_dir = state_dir
        self._successor_file = state_dir / "successor"
        """Names a pod that came to replace another, and has never been able to serve."""
        self._hardware = hardware
        self._delivery = delivery
        self._cluster = cluster
        self._liveness = liveness

    async def await_turn(self, lock: StateLock, checkpoint: Checkpoint) -> None:
        """Return with the lock. A ready pod ends the old one, so only a fit successor is ready."""
        with raising(self._state_dir, Flag.STANDING_BY):
            if checkpoint.offered or self._halts_rollout:
                await self._prove_fit(lock)
            else:
                await self._look()
            await self._queue_for(lock)
        checkpoint.reload()

    def note_fit(self) -> None:
        """This agent can serve, so its pod may count as started."""
        if self._liveness.obstacle:
            self._liveness.obstacle = None
            with contextlib.suppress(OSError):
                self._successor_file.unlink()

    @property
    def _halts_rollout(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return self._successor_file.read_text() == socket.gethostname()
        return False

    async def _queue_for(self, lock: StateLock) -> None:
        async def take() -> float:
            await lock.wait()
            return time.monotonic()

        turn = asyncio.create_task(take())
        try:
            while True:
                handled = len(self._hardware.xids)
                await asyncio.wait([turn], timeout=ROUND_SECONDS)
                if turn.done():
                    break
                del self._hardware.xids[:handled]
                if not await self._look():
                    self.note_fit()
            self._hardware.forget(before=turn.result())
        finally:
            turn.cancel()

    async def _prove_fit(self, lock: StateLock) -> None:
        """Leave the lock to the other agent, even while that restarts, until this one can serve.

        An agent that is alone goes on in any case, to report what it lacks. That includes a
        successor whose predecessor is gone: a DaemonSet deletes an old pod as soon as it is not
        ready. Such a successor stays unready, so that the rollout reaches no other node.
        """
        self._liveness.obstacle = "NVML is not open yet"
        is_successor, older = lock.is_taken or self._halts_rollout, None
        for round_ in itertools.count():
            if not (obstacle := await self._look()):
                break
            if round_ == 0 or not lock.is_taken:
                older = await self._cluster.has_older_agent()
            if older:
                is_successor = True
                with contextlib.suppress(OSError):
                    self._successor_file.write_text(socket.gethostname())
            if not is_successor:
                break
            if obstacle != self._liveness.obstacle:
                _log.warning("Not ready to take over: %s", obstacle)
            self._liveness.obstacle = obstacle
            if older is False:
                return
            await asyncio.sleep(RETRY_SECONDS)
            self._hardware.xids.clear()
        self.note_fit()

    async def _look(self) -> str | None:
        """Why this agent could not serve."""
        self._liveness.beat()
        if is_raised(self._state_dir, Flag.PAUSING):
            await self._hardware.close()  # Our handles would block the other agent's GPU reset.
            return self._liveness.obstacle
        try:
            await self._hardware.read()
        except DriverError as error:
            return str(error)
        return await self._delivery.check()
