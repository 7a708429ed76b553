"""The node's processes and their containers, through /proc. A read may block: use a thread."""

import io
import os
import re
import signal
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from reslice.agent.hardware.devices import HOST_PID_NAMESPACE, MPS_NAME

_ID = "[0-9a-f]{64}"
# A static pod's UID is a hash without hyphens. systemd's names have underscores instead.
_POD = re.compile(r"(?:.*kubepods.*-)?pod([0-9a-f][0-9a-f_-]{31,35})(?:\.slice)?")
# Not crio-conmon-ID, which is the container's monitor.
_CONTAINER = re.compile(rf"(?:(?:cri-containerd|crio|docker)[-:])?({_ID})(?:\.scope)?")
_DELEGATED = re.compile(rf"user\.slice|.*\.scope|.*{_ID}")
"""A login session, or a container that is no pod's. Its owner names the cgroups below it."""
PROC = Path("/proc")
_START_TIME = 19
"""Among the fields of /proc/PID/stat that follow the name."""


class Origin(NamedTuple):
    pod_uid: str
    """As the kubelet knows it. A static pod has another one in the API."""
    container_id: str


def origin_of(text: str) -> Origin | None:
    """None unless the hierarchies that name a container all name the same."""
    # Not splitlines(): a cgroup's name may hold every other line break.
    paths = (line.split(":", 2)[-1] for line in text.split("\n"))
    origins = {origin for path in paths if (origin := _outermost(path))}
    return origins.pop() if len(origins) == 1 else None


def _outermost(path: str) -> Origin | None:
    """Only the first pod counts: a container may name its own cgroups after anyone.

    Nothing is expected before it, because from our cgroup namespace that may read `/../..`.
    """
    # Without its systemd driver, containerd makes one name of `POD.slice:cri-containerd:ID`.
    names = path.replace(".slice:", ".slice/").split("/")
    for name, below in zip(names, [*names[1:], ""], strict=True):
        if pod := _POD.fullmatch(name):
            container = _CONTAINER.fullmatch(below)
            return Origin(pod[1].replace("_", "-"), container[1]) if container else None
        if _DELEGATED.fullmatch(name):
            return None
    return None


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
