"""What the agents of one node show each other. Each flag is a lock, and ends with its process."""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")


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
