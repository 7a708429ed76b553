"""Which container a process runs in, by the text of /proc/PID/cgroup."""

import re
from typing import NamedTuple

_ID = "[0-9a-f]{64}"
# A static pod's UID is a hash without hyphens. systemd's names have underscores instead.
_POD = re.compile(r"(?:.*kubepods.*-)?pod([0-9a-f][0-9a-f_-]{31,35})(?:\.slice)?")
# Not crio-conmon-ID, which is the container's monitor.
_CONTAINER = re.compile(rf"(?:(?:cri-containerd|crio|docker)[-:])?({_ID})(?:\.scope)?")
_DELEGATED = re.compile(rf"user\.slice|.*\.scope|.*{_ID}")
"""A login session, or a container that is no pod's. Its owner names the cgroups below it."""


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
