"""Only one agent serves a node. Another may wait beside it, to take over at once."""

import asyncio
import fcntl
import logging
import os
import time
from functools import partial
from pathlib import Path

from reslice.agent.cluster import Cluster
from reslice.agent.errands import in_thread
from reslice.agent.gpus.driver import Driver, DriverError
from reslice.agent.runtime.delivery import Delivery
from reslice.agent.state.ledger import Ledger
from reslice.agent.state.signs import Sign, is_shown, showing
from reslice.kube.waking import Pulse

ROUND_SECONDS = 5
"""By then, the other agent has recorded the XIDs of the round before."""
RETRY_SECONDS = 1

_log = logging.getLogger(__name__)


class StateLock:
    """Keeps a second agent off the node. It ends with the process at the latest."""

    def __init__(self, directory: Path, *others: Path) -> None:
        """`others` keep the lock if someone deletes `directory`. Older agents lock only that."""
        directory.mkdir(parents=True, exist_ok=True)
        folders = dict.fromkeys(path.resolve() for path in (directory, *others) if path.is_dir())
        self._descriptors = {path: os.open(path, os.O_RDONLY) for path in folders}

    def take(self) -> None:
        for path, descriptor in self._descriptors.items():
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OSError(f"another agent is using {path}") from None

    @property
    def is_taken(self) -> bool:
        """Whether another agent has it."""
        try:
            self.take()
        except OSError:
            return True
        finally:
            self.release()
        return False

    async def wait(self) -> None:
        try:
            self.take()
        except OSError as error:
            _log.info("Standing by: %s", error)
            for descriptor in self._descriptors.values():
                await in_thread(partial(fcntl.flock, descriptor, fcntl.LOCK_EX))

    def release(self) -> None:
        for descriptor in self._descriptors.values():
            fcntl.flock(descriptor, fcntl.LOCK_UN)


class Standby:
    """Opens NVML while it waits, which takes seconds, and misses no XID between two agents."""

    def __init__(
        self, driver: Driver, delivery: Delivery, cluster: Cluster, pulse: Pulse, state_dir: Path
    ) -> None:
        self._state_dir = state_dir
        self._driver = driver
        self._delivery = delivery
        self._cluster = cluster
        self._pulse = pulse

    async def await_turn(self, lock: StateLock, ledger: Ledger) -> None:
        """Return with the lock.

        A ready pod ends the old one, which may be serving where this one cannot. So a successor
        asks for the lock only once it is fit, even if the old agent is down for a moment. An
        agent that is alone takes it in any case, to report what it lacks.
        """
        with showing(self._state_dir, Sign.STANDING_BY):
            await self._become_fit(lock, has_served=bool(ledger.offered))
            await self._queue_for(lock)
        ledger.reload()

    async def _queue_for(self, lock: StateLock) -> None:
        async def take() -> float:
            await lock.wait()
            return time.monotonic()

        turn = asyncio.create_task(take())
        try:
            while True:
                handled = len(self._driver.xids)
                await asyncio.wait([turn], timeout=ROUND_SECONDS)
                if turn.done():
                    break
                del self._driver.xids[:handled]
                await self._look()
            self._driver.forget(before=turn.result())
        finally:
            turn.cancel()

    async def _become_fit(self, lock: StateLock, *, has_served: bool) -> None:
        self._pulse.obstacle = "NVML is not open yet" if has_served else None
        is_successor = lock.is_taken
        while (obstacle := await self._look()) and has_served:
            if not (is_successor := is_successor or await self._cluster.has_older_agent()):
                break
            if obstacle != self._pulse.obstacle:
                _log.warning("Not ready to take over: %s", obstacle)
            self._pulse.obstacle = obstacle
            await asyncio.sleep(RETRY_SECONDS)
            self._driver.xids.clear()
        self._pulse.obstacle = None

    async def _look(self) -> str | None:
        """Why this agent could not serve."""
        self._pulse.beat()
        if is_shown(self._state_dir, Sign.PAUSING):
            await self._driver.close()  # Our handles would block the other agent's GPU reset.
            return self._pulse.obstacle
        try:
            await self._driver.read()
        except DriverError as error:
            return str(error)
        return await self._delivery.check()
