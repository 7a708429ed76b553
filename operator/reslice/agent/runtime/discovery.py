"""Completes the agent's settings from the host's files: the driver, its nodes and the toolkit."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from reslice.agent.hardware.driver_root import GKE_DRIVER, LIBRARY, Root, find_library
from reslice.agent.runtime import gpu_operator
from reslice.agent.runtime.device_nodes import CONTROL_NODES
from reslice.agent.runtime.extras import Extra, Feature, enabled, extras_of, loaded_modules
from reslice.agent.runtime.settings import CDI, HostMount, Settings, Strategy
from reslice.agent.runtime.toolkit import Toolkit

_SLASH = Path("/")
_DEFAULT_HOOK = Path("/usr/bin/nvidia-cdi-hook")
_GKE_MOUNTS = (
    HostMount(str(GKE_DRIVER), "/usr/local/nvidia"),
    HostMount(f"{GKE_DRIVER}/vulkan/icd.d", "/etc/vulkan/icd.d"),
)
"""GKE has no toolkit: its own plugin mounts the driver like this."""


@dataclass(frozen=True)
class Installation:
    """Where NVIDIA's driver is."""

    root: Root
    dev: Root
    """Holds the driver's dev/."""
    library: Path | None = None
    """As the agent sees it. None where the loader finds NVML."""
    stamp: tuple[int, ...] = ()
    """Changes when the library is installed or mounted anew."""


@dataclass(frozen=True)
class Platform:
    """All that decides how this node's containers get their devices."""

    driver: Installation
    host: Root | None
    strategies: frozenset[Strategy]
    pass_device_specs: bool
    cdi_hook: Path
    mounts: tuple[HostMount, ...]
    features: tuple[Feature, ...]
    extras: tuple[Extra, ...]
    required_nodes: tuple[str, ...]
    """No container could use CUDA without these, and no runtime would create them."""
    is_detected: bool
    """The agent chose the strategies."""
    cdi_is_optional: bool
    """CDI is only the agent's addition to the `envvar` of a host's own toolkit."""

    @property
    def uses_cdi(self) -> bool:
        return bool(self.strategies & CDI)

    def __str__(self) -> str:
        parts = (
            f"the driver in {self.driver.root.on_host}",
            f"its nodes in {self.driver.dev.host_path('dev')}",
            f"devices by {','.join(sorted(self.strategies))}",
            *([f"the hook {self.cdi_hook}"] if self.uses_cdi else ()),
            *self.features,
        )
        return ", ".join(parts)


def find_driver(settings: Settings) -> Installation:
    """Raises OSError if the folder that should hold the driver does not."""
    host = settings.host
    on_host, dev_on_host = settings.host_driver_root or _SLASH, settings.host_dev_root
    if settings.driver_root:
        root = Root(settings.driver_root, on_host)
        library = find_library(root.seen)
    elif host is None:
        root = Root(on_host, on_host)
        return Installation(root, Root(dev_on_host, dev_on_host) if dev_on_host else root)
    elif settings.host_driver_root:
        root = host.below(on_host)
        library = find_library(root.seen)
    else:
        root, library = _first_with_a_driver(host)
    dev = root if host is None and dev_on_host is None else _dev_root(root, host, dev_on_host)
    found = library.stat()
    return Installation(root, dev, library, (found.st_dev, found.st_ino, found.st_mtime_ns))


def _first_with_a_driver(host: Root) -> tuple[Root, Path]:
    """The host's own comes last: it may keep the files of a driver that is no longer used."""
    validated = gpu_operator.validated_driver_root(host)
    folders = (validated,) if validated else (gpu_operator.DRIVER, GKE_DRIVER, _SLASH)
    for root in map(host.below, folders):
        with contextlib.suppress(FileNotFoundError):
            return root, find_library(root.seen)
    raise FileNotFoundError(
        f"{LIBRARY} is in no library folder below the host's {' or '.join(map(str, folders))}: "
        "the NVIDIA driver is not installed yet, or --host-driver-root must name its folder"
    )


def _dev_root(driver: Root, host: Root | None, chosen: Path | None) -> Root:
    """A driver container has a dev/ of its own. A folder of libraries, as on GKE, has none."""
    if chosen == driver.on_host or (chosen is None and driver.has("dev")):
        return driver
    chosen = chosen or _SLASH
    return host.below(chosen) if host else Root(chosen, chosen)


def platform_of(settings: Settings, driver: Installation, toolkit: Toolkit | None) -> Platform:
    host = settings.host
    strategies = toolkit.strategies if toolkit else frozenset({Strategy.ENVVAR})
    mounts = {mount.container_path: mount for mount in settings.mounts}
    is_hosts = toolkit is not None and not toolkit.is_operators
    required: tuple[str, ...] = CONTROL_NODES[:1]
    if host and not toolkit and _is_gkes(driver):
        required = CONTROL_NODES[:2]
        mounts = {m.container_path: m for m in _GKE_MOUNTS if host.has(m.host_path)} | mounts
    features = enabled(settings.features, loaded_modules(settings.kernel_root) if host else ())
    sees_host = settings.driver_root and driver.root.on_host == _SLASH
    return Platform(
        driver=driver,
        host=host or (driver.root if sees_host else None),
        strategies=settings.strategies or strategies,
        pass_device_specs=settings.pass_device_specs,
        cdi_hook=settings.cdi_hook or (toolkit and toolkit.hook) or _DEFAULT_HOOK,
        mounts=tuple(mounts.values()),
        features=features,
        extras=extras_of(features, settings.imex_channels, driver.root, driver.dev),
        required_nodes=required if settings.pass_device_specs else (),
        is_detected=not settings.strategies,
        cdi_is_optional=not settings.strategies and Strategy.ENVVAR in strategies and is_hosts,
    )


def _is_gkes(driver: Installation) -> bool:
    inside = (driver.library or driver.root.seen).relative_to(driver.root.seen)
    return (driver.root.on_host / inside).is_relative_to(GKE_DRIVER)
