"""What the GPU Operator leaves on a node, and the wait for its container toolkit."""

import contextlib
import re
import time
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from pathlib import Path

from reslice.agent.hardware.driver_root import Root
from reslice.agent.runtime.toolkit import Toolkit
from reslice.model.records import Json

DRIVER = Path("/run/nvidia/driver")
VALIDATIONS = Path("/run/nvidia/validations")
TOOLKIT_READY = VALIDATIONS / "toolkit-ready"
"""Never wait for `plugin-ready` beside it: that one waits for the agent's devices."""
VALIDATOR_SECONDS = 120
"""An uninstalled Operator leaves its labels and folders behind, so without its pods they hold the
devices back only this long."""

_APPS = ("nvidia-operator-validator", "nvidia-container-toolkit-daemonset")
_LABELS = ("nvidia.com/gpu.deploy.operator-validator", "nvidia.com/gpu.deploy.container-toolkit")


class Presence(Enum):
    """What the API server shows of the Operator on a node."""

    UNKNOWN = auto()
    ABSENT = auto()
    LABELLED = auto()
    VALIDATING = auto()


def presence(labels: Mapping[str, str], pods: Iterable[Json]) -> Presence:
    apps = {pod["metadata"].get("labels", {}).get("app") for pod in pods}
    if _APPS[0] in apps:
        return Presence.VALIDATING
    labelled = any(labels.get(label, "false") != "false" for label in _LABELS)
    return Presence.LABELLED if labelled or _APPS[1] in apps else Presence.ABSENT


def validated_driver_root(host: Root) -> Path | None:
    """The driver's root, once the Operator's validator has recorded it."""
    found = re.search(r"(?m)^NVIDIA_DRIVER_ROOT=(/.*)$", host.text(VALIDATIONS / "driver-ready"))
    return Path(found[1]) if found else None


class ToolkitWait:
    """Holds devices back until the Operator has found its toolkit ready, once for each driver.

    A stopping validator deletes its file, so the end of the wait is kept, across restarts too.
    """

    def __init__(self, host: Root, record: Path | None) -> None:
        self.presence = Presence.UNKNOWN
        self._host = host
        self._record = record
        self._passed = ""
        self._begun: dict[str, float] = {}
        if record:
            with contextlib.suppress(OSError, ValueError):
                self._passed = record.read_text()

    def is_over(self, driver: str, toolkit: Toolkit | None) -> bool:
        """`driver` names the boot and the installed library."""
        if driver == self._passed:
            return True
        if not self._host.has(TOOLKIT_READY):
            if self.presence is Presence.VALIDATING:
                return False
            # The toolkit's folder outlasts a reboot, and an uninstall too.
            may_return = toolkit and toolkit.is_operators and self.presence is Presence.UNKNOWN
            has_traces = may_return or self._host.has(VALIDATIONS)
            if has_traces or self.presence is Presence.LABELLED:
                now = time.monotonic()
                if now < self._begun.setdefault(driver, now) + VALIDATOR_SECONDS:
                    return False
            elif self.presence is Presence.UNKNOWN or not toolkit:
                return True  # For now: the Operator may yet come, and bring the toolkit.
        self._passed = driver
        if self._record:
            with contextlib.suppress(OSError):
                self._record.write_text(driver)
        return True
