"""The node's processes, through /proc. The kernel may block a read, so do it in a thread."""

import io
import os
import signal
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from reslice.agent.gpus.compute_modes import HOST_PID_NAMESPACE, MPS_NAME
from reslice.agent.metering.cgroups import Origin, origin_of

PROC = Path("/proc")
_START_TIME = 19
"""Among the fields of /proc/PID/stat that follow the name."""


class Process(NamedTuple):
    """A PID is reused, but not with the same start time."""

    pid: int
    start_ticks: int
    origin: Origin


class Sighting(NamedTuple):
    process: Process
    started_by: float
    """On the monotonic clock, and rounded up."""
    name: bytes = b""

    @property
    def is_mps_server(self) -> bool:
        return self.name == MPS_NAME


class ForeignNamespaceError(Exception):
    pass


def sight(pids: Iterable[int]) -> dict[int, Sighting]:
    """Those that run in a pod's container."""
    try:
        namespace = str((PROC / "self/ns/pid").readlink())
    except OSError:
        namespace = None
    # Depending on the driver, NVML's numbers would be the host's, and name others here.
    if namespace != HOST_PID_NAMESPACE:
        raise ForeignNamespaceError("the agent is not in the host's PID namespace")
    return {pid: sighting for pid in pids if (sighting := _sight(pid))}


def named(name: str, origins: Collection[Origin]) -> list[Sighting]:
    """The processes of that name in these containers, as far as our PID namespace shows them."""
    pids = (int(entry.name) for entry in PROC.iterdir() if entry.name.isdigit())
    sightings = filter(None, map(_sight, pids))
    return [s for s in sightings if s.name == name.encode() and s.process.origin in origins]


def pin(process: Process) -> io.FileIO:
    """A pidfd, which never comes to mean another process. Raises ProcessLookupError if it is gone.

    It is checked after it is opened: before, the PID could still change hands.
    """
    pidfd = io.FileIO(os.pidfd_open(process.pid))
    sighting = _sight(process.pid)
    if sighting is None or sighting.process != process:
        pidfd.close()
        raise ProcessLookupError(process.pid)
    return pidfd


def send(pidfd: io.FileIO, number: signal.Signals) -> None:
    signal.pidfd_send_signal(pidfd.fileno(), number)


def _sight(pid: int) -> Sighting | None:
    try:
        # The start time last: if the PID changes hands in between, it is too young to be blamed.
        origin = origin_of((PROC / f"{pid}/cgroup").read_bytes().decode(errors="replace"))
        # A process picks its own name, brackets and all.
        head, _, fields = (PROC / f"{pid}/stat").read_bytes().rpartition(b")")
        ticks = int(fields.split()[_START_TIME])
    except (OSError, IndexError, ValueError):
        return None
    if origin is None:
        return None
    # The monotonic clock last, so that a delay between the two makes the process seem younger.
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 1) / os.sysconf("SC_CLK_TCK")
    name = head.partition(b"(")[2]
    return Sighting(Process(pid, ticks, origin), time.monotonic() - age, name)
