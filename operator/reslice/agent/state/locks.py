"""The locks by which the agents of one node take turns and signal. Each ends with its process."""

import contextlib
import fcntl
import logging
import os
import struct
from collections.abc import Iterator
from enum import IntEnum
from functools import partial
from pathlib import Path

from reslice.agent.background import in_thread

_FLOCK = struct.Struct("hhqqi4x")

_log = logging.getLogger(__name__)


class Flag(IntEnum):
    """The byte of the state folder that is locked. flock(2) on the folder is independent of it."""

    STANDING_BY = 0
    """An agent waits for its turn, with NVML open."""
    PAUSING = 1
    """The serving agent needs every other client of the GPUs gone."""


@contextlib.contextmanager
def raising(directory: Path, flag: Flag) -> Iterator[None]:
    """Shows nothing where the folder cannot be locked."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            descriptor = stack.enter_context(_opened(directory))
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _lock(fcntl.F_RDLCK, flag))
        yield


def is_raised(directory: Path, flag: Flag) -> bool:
    try:
        with _opened(directory) as descriptor:
            obstacle = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _lock(fcntl.F_WRLCK, flag))
    except OSError:
        return False
    return bool(_FLOCK.unpack(obstacle)[0] != fcntl.F_UNLCK)


def _lock(kind: int, flag: Flag) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, flag, 1, 0)


@contextlib.contextmanager
def _opened(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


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
