"""What the agent's flags say about giving devices to containers. None means: find out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from reslice.agent.hardware.driver_root import Root
from reslice.agent.runtime.extras import Feature
from reslice.model.text import quoted

DEVICES_FOLDER = "/var/run/nvidia-container-devices"
"""NVIDIA's runtime takes each mount in it for the name of a device."""


class HostMount(NamedTuple):
    """A path of the host that every container with a device is given."""

    host_path: str
    container_path: str
    read_only: bool = True


def parse_mounts(texts: Iterable[str]) -> tuple[HostMount, ...]:
    mounts: dict[str, HostMount] = {}
    for text in texts:
        try:
            mount = _parse(text)
            if mounts.setdefault(mount.container_path, mount) != mount:
                raise ValueError("another mount has the same path in the container")
        except ValueError as error:
            raise ValueError(f"{quoted(text)}: {error}") from None
    return tuple(mounts.values())


def _parse(text: str) -> HostMount:
    parts = text.split(":")
    if len(parts) not in (2, 3):
        raise ValueError("expected HOST:CONTAINER or HOST:CONTAINER:rw")
    if parts[2:] not in ([], ["ro"], ["rw"]):
        raise ValueError("the mode must be ro or rw")
    host, container = map(_path, parts[:2])
    if container == PurePosixPath("/"):
        raise ValueError("it would hide the container's own files")
    if container.is_relative_to(DEVICES_FOLDER):
        raise ValueError(f"{DEVICES_FOLDER} is where containers are granted devices")
    return HostMount(str(host), str(container), parts[2:] != ["rw"])


def _path(text: str) -> PurePosixPath:
    if not text.isprintable():
        raise ValueError("a path must be printable text")
    if not text.startswith("/") or ".." in text.split("/"):
        raise ValueError("both paths must be absolute, and without ..")
    return PurePosixPath("/", text.lstrip("/"))


class Strategy(StrEnum):
    """How a container is told of its devices. The choices are those of NVIDIA's device plugin."""

    ENVVAR = "envvar"
    VOLUME_MOUNTS = "volume-mounts"
    CDI_ANNOTATIONS = "cdi-annotations"
    CDI_CRI = "cdi-cri"


CDI = frozenset({Strategy.CDI_ANNOTATIONS, Strategy.CDI_CRI})


@dataclass(frozen=True)
class Settings:
    strategies: frozenset[Strategy] | None = None
    pass_device_specs: bool = False
    host_root: Path | None = None
    """Where the agent sees the host's /. Without it, nothing is found out."""
    driver_root: Path | None = None
    """Where the agent sees the driver's root."""
    host_driver_root: Path | None = None
    host_dev_root: Path | None = None
    cdi_dir: Path = Path("/var/run/cdi")
    nvidia_ctk: str | Path = "nvidia-ctk"
    cdi_hook: Path | None = None
    """The container runtime runs this program, so it is a path on the host."""
    mounts: tuple[HostMount, ...] = ()
    features: Mapping[Feature, bool] = field(default_factory=dict)
    imex_channels: tuple[int, ...] = ()
    kernel_root: Path = Path("/")
    """Holds proc/ and sys/."""

    @property
    def host(self) -> Root | None:
        return Root(self.host_root) if self.host_root else None
