"""Finds NVIDIA's container toolkit on the host, and the strategies that work with it."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from reslice.agent.hardware.driver_root import GKE_DRIVER, Root
from reslice.agent.runtime.settings import CDI, Strategy

_OPERATOR_FOLDERS = (Path("/usr/local/nvidia/toolkit"), GKE_DRIVER / "toolkit")
_OPERATOR_CONFIG = ".config/nvidia-container-runtime/config.toml"
_MANAGEMENT_SPEC = "management.nvidia.com-gpu.yaml"
"""The Operator's toolkit writes it only while CDI is on."""
_HOST_FOLDERS = (Path("/usr/bin"), Path("/usr/local/bin"))
_HOST_CONFIG = Path("/etc/nvidia-container-runtime/config.toml")
_HOOKS = ("nvidia-cdi-hook", "nvidia-ctk")
"""Before toolkit 1.16, the hooks are commands of the second."""
_RUNTIME_CONFIGS = (
    "/etc/containerd/*.toml",
    "/etc/containerd/conf.d/*.toml",
    "/etc/cri/conf.d/*.toml",
    "/etc/crio/crio.conf",
    "/etc/crio/crio.conf.d/*",
    "/etc/docker/daemon.json",
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
)
_NVIDIA_BY_DEFAULT = re.compile(r"""(?m)^[^#\n]*default[_-]runtime(_name)?"?\s*[=:]\s*["']nvidia""")


@dataclass(frozen=True)
class Toolkit:
    folder: Path
    hook: Path | None
    is_operators: bool
    runtime_mode: str
    accepts_envvar: bool
    accepts_volume_mounts: bool
    serves_every_pod: bool
    """NVIDIA's runtime sees pods that name no RuntimeClass."""

    @property
    def strategies(self) -> frozenset[Strategy]:
        if self.runtime_mode == "cdi" or not (self.accepts_envvar or self.accepts_volume_mounts):
            return CDI
        plain = Strategy.ENVVAR if self.accepts_envvar else Strategy.VOLUME_MOUNTS
        # Both are safe together: a runtime that applies the CDI spec voids the variable, and one
        # that ignores CDI leaves it for the pods that name NVIDIA's RuntimeClass.
        adds_cdi = self.hook and self.accepts_envvar and not self.serves_every_pod
        return frozenset({plain, Strategy.CDI_CRI} if adds_cdi else {plain})


def find_toolkit(host: Root, cdi_dir: Path) -> Toolkit | None:
    """The Operator's toolkit, which configures the runtime last, or else the host's own."""
    management = Root(cdi_dir).text(_MANAGEMENT_SPEC)
    for folder, config_file in _places(management):
        hook = next(filter(host.has, (folder / name for name in _HOOKS)), None)
        is_operators = config_file != _HOST_CONFIG
        has_runtime = host.has(folder / "nvidia-container-runtime-hook")
        if not (hook or has_runtime or (is_operators and host.has(config_file))):
            continue
        try:
            config = tomllib.loads(host.text(config_file))
        except tomllib.TOMLDecodeError as error:
            raise OSError(f"the host's {config_file} is garbled: {error}") from None
        runtime = config.get("nvidia-container-runtime")
        # With CDI off, the Operator makes NVIDIA's runtime the default, or a hook of CRI-O.
        cdi_is_off = is_operators and bool(config) and not management
        return Toolkit(
            folder,
            hook,
            is_operators,
            runtime.get("mode", "auto") if isinstance(runtime, dict) else "auto",
            config.get("accept-nvidia-visible-devices-envvar-when-unprivileged", True),
            config.get("accept-nvidia-visible-devices-as-volume-mounts", False),
            cdi_is_off or _is_default_runtime(host),
        )
    return None


def _places(management_spec: str) -> Iterator[tuple[Path, Path]]:
    """Folders and their configuration. The spec's hooks reveal a `toolkit.installDir`."""
    named = re.findall(r"path: (/.+)/nvidia-(?:cdi-hook|ctk)\n", management_spec)
    for folder in (*map(Path, named[:1]), *_OPERATOR_FOLDERS):
        yield folder, folder / _OPERATOR_CONFIG
    for folder in _HOST_FOLDERS:
        yield folder, _HOST_CONFIG


def _is_default_runtime(host: Root) -> bool:
    files = (file for pattern in _RUNTIME_CONFIGS for file in host.glob(pattern))
    return any(_NVIDIA_BY_DEFAULT.search(host.text(file)) for file in files)
