"""What the agent's flags say about giving devices to containers. None means: find out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from reslice.agent.runtime.extras import Feature
from reslice.agent.runtime.mounts import HostMount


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
