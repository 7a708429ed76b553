"""Only one agent serves a node. Another may wait beside it, to take over at once."""

import asyncio
import fcntl
import logging
import os
import time
from functools import partial
from pathlib import Path

from reslice.agent.errands import in_thread
from reslice.agent.gpus.driver import Driver, DriverError
from reslice.agent.state.ledger import Ledger
from reslice.kube.waking import Pulse

ROUND_SECONDS = 5
"""By then, the other agent has recorded the XIDs of the round before."""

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


async def await_turn(lock: StateLock, driver: Driver, ledger: Ledger, pulse: Pulse) -> None:
    """Open NVML meanwhile, which takes seconds, and miss no XID between the two agents."""

    async def take() -> float:
        await lock.wait()
        return time.monotonic()

    turn = asyncio.create_task(take())
    # A ready pod ends the old one, which may be serving where this one cannot.
    pulse.obstacle = "NVML is not open yet" if ledger.offered else None
    try:
        while not turn.done():
            try:
                await driver.read()
                pulse.obstacle = None
            except DriverError as error:
                _log.warning("Not ready to take over: %s", error)
            handled = len(driver.xids)
            pulse.beat()
            await asyncio.wait([turn], timeout=ROUND_SECONDS)
            if not turn.done():
                del driver.xids[:handled]
        driver.forget(before=turn.result())
    finally:
        turn.cancel()
    pulse.obstacle = None
    ledger.reload()
