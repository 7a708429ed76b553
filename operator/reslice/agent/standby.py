"""How an agent waits beside another one, so that it can take over at once."""

import asyncio
import logging
import time

from reslice.agent.driver import Driver, DriverError
from reslice.agent.ledger import Ledger, StateLock
from reslice.kube.waking import Pulse

ROUND_SECONDS = 5
"""By then, the other agent has recorded the XIDs of the round before."""

_log = logging.getLogger(__name__)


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
