"""Signs that a pod would start without its devices, and with no error."""

import contextlib
import tomllib
from collections.abc import Iterator
from typing import Any

from reslice.agent.hardware.driver_root import Root
from reslice.model.dra.devices import Version
from reslice.model.durations import seconds_of
from reslice.model.records import Json

CONTAINERD_CONFIG = "/etc/containerd/config.toml"

_FIRST_WITH_CDI = {"containerd": Version(1, 7, 0), "cri-o": Version(1, 23, 0)}
_CDI_BY_DEFAULT = {"containerd": Version(2, 0, 0), "cri-o": Version(1, 23, 0)}


def has_cdi(runtime: str, host: Root | None) -> bool | None:
    """Whether the runtime acts on CDI devices, or None if that cannot be told.

    `runtime` is as the Node has it, such as containerd://1.7.24.
    """
    name, _, text = runtime.partition("://")
    if name not in _FIRST_WITH_CDI or not (version := Version.parse(text)):
        return None
    if version < _FIRST_WITH_CDI[name]:
        return False
    by_default = version >= _CDI_BY_DEFAULT[name]
    # K3s and RKE2 keep their configuration elsewhere.
    is_readable = host and name == "containerd" and "k3s" not in text
    config = _parsed(host.text(CONTAINERD_CONFIG)) if host and is_readable else {}
    if not config or config.get("imports"):
        return True if by_default or True in _settings(config) else None
    return next(_settings(config), by_default)


def started_at(pod: Json) -> float:
    """Returns when the last of its containers started, or 0 if none has."""
    return max((seconds_of(state.get("startedAt")) for _, state in _states(pod)), default=0)


def is_running(pod: Json) -> bool:
    return any(name == "running" for name, _ in _states(pod))


def _states(pod: Json) -> Iterator[tuple[str, Json]]:
    status = pod.get("status", {})
    for container in (
        *status.get("initContainerStatuses", ()),
        *status.get("containerStatuses", ()),
    ):
        yield from (container.get("state") or {}).items()


def _parsed(text: str) -> dict[str, Any]:
    with contextlib.suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(text)
    return {}


def _settings(config: dict[str, Any]) -> Iterator[bool]:
    """The section's name depends on the version of the format."""
    plugins = config.get("plugins")
    for section in plugins.values() if isinstance(plugins, dict) else ():
        if isinstance(section, dict) and "enable_cdi" in section:
            yield bool(section["enable_cdi"])
